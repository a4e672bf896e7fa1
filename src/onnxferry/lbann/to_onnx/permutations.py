"""Turns a gather that only permutes axes into a Transpose.

LBANN's Python front end permutes a tensor by flattening it, gathering with a fixed table of indices, and reshaping the
result. Runtimes do a Transpose much faster, and can cancel two that undo each other.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.lbann.model.network import Dims, Layer
from onnxferry.lbann.to_onnx import marks
from onnxferry.lbann.to_onnx.context import LayerContext

# Runtimes and LBANN's other layers stay well within this rank.
_MOST_AXES = 7


class _Permutation(NamedTuple):
    source_dims: Dims
    axes: list[int]


def transposed(c: LayerContext, x: ir.Value) -> ir.Value | None:
    """The current gather layer's output, if its second parent is a fixed table that permutes the axes of `x`."""
    table = c.network.layers[c.layer.parents[1]]
    if len(c.dims(x)) != 1 or c.layer.overwritten or c.layer.dtype or table.dtype or table.kind != "weights_layer":
        return None
    indices = c.fixed_values(table)
    if indices is None or indices.size != c.size(x) or (found := _as_permutation(indices.ravel())) is None:
        return None
    moved = c.main("Transpose", c.reshape(x, found.source_dims), perm=[0, *(axis + 1 for axis in found.axes)])
    assert c.main_node is not None
    c.main_node.metadata_props[marks.INDICES] = f"{table.name} {table.weights[0]}"
    return c.flat(c.shaped(moved, [found.source_dims[axis] for axis in found.axes]))


def _as_permutation(indices: NDArray[Any]) -> _Permutation | None:
    """The result's last axis is the first run of evenly spaced indices, and so on outwards."""
    sizes: list[int] = []
    strides: list[float] = []
    rest = indices.astype(np.float64)
    if not np.isfinite(rest).all():
        return None
    while len(rest) > 1 and len(sizes) < _MOST_AXES:
        (breaks,) = np.nonzero(rest != np.arange(len(rest)) * rest[1])
        size = int(breaks[0]) if len(breaks) else len(rest)
        if size < 2 or len(rest) % size:
            return None
        sizes.insert(0, size)
        strides.insert(0, rest[1])
        rest = rest[::size]
    if len(rest) > 1 or len(sizes) < 2:
        return None
    order = np.argsort(strides)[::-1]
    found = _Permutation(tuple(sizes[axis] for axis in order), np.argsort(order).tolist())
    expected = np.arange(indices.size).reshape(found.source_dims).transpose(found.axes)
    return found if np.array_equal(expected.ravel(), indices) else None


def skip_flattening(
    c: LayerContext, nodes: list[ir.Node], layer_of: Mapping[ir.Node, Layer], outputs: Collection[ir.Value]
) -> bool:
    """Beside such a Transpose, Reshapes that end in the shape that they began with become Identity nodes.

    Each layer keeps its node, so that `to-lbann` finds it. Returns whether any node changed.
    """

    def is_plain_reshape(node: ir.Node | None) -> bool:
        layer = layer_of.get(node) if node and node.op_type == "Reshape" else None
        if layer is None or layer.hint or layer.overwritten or layer.sized_by_reader or layer.dtype:
            return False
        return layer.kind in ("reshape", "gather")

    def is_private(value: ir.Value) -> bool:
        return len(value.uses()) == 1 and value not in outputs

    def earlier(value: ir.Value) -> Iterator[tuple[ir.Node, ir.Value]]:
        while is_private(value) and (node := value.producer()) and is_plain_reshape(node) and node.inputs[0]:
            value = node.inputs[0]
            yield node, value

    def later(value: ir.Value) -> Iterator[tuple[ir.Node, ir.Value]]:
        while is_private(value) and is_plain_reshape(node := value.consumers()[0]):
            value = node.outputs[0]
            yield node, value

    modified = False
    for transpose in nodes:
        if marks.INDICES in transpose.metadata_props:
            for end, walk in ((transpose.inputs[0], earlier), (transpose.outputs[0], later)):
                assert end is not None
                dims, chain = c.dims(end), list(walk(end))
                length = max((place for place, (_, x) in enumerate(chain, 1) if c.dims(x) == dims), default=0)
                for node, _ in chain[:length]:
                    _make_identity(c, node, dims)
                    modified = True
    return modified


def _make_identity(c: LayerContext, node: ir.Node, dims: Dims) -> None:
    if node.name and node.name not in c.network.layers:
        node.name = c.fresh_name(f"{node.name.rpartition('.Reshape')[0]}.Identity")
    node.op_type = "Identity"
    node.resize_inputs(1)
    result = c.shaped(node.outputs[0], dims)
    if result.shape is not None:
        c.declare_shape(result)
