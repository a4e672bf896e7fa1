"""Turns a gather that only permutes axes into a Transpose.

LBANN's Python front end permutes a tensor by flattening it, gathering with a fixed table of indices, and reshaping the
result. Runtimes do a Transpose much faster, and can cancel two that undo each other.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.lbann.model.network import Dims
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
