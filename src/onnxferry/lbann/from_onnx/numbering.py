"""Follows the numbers that `Range(batch)` gives the samples, up to the gather that picks each sample's own entries.

Exporters index a mask so. One sample does not know its number, but such a gather does not need it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.op_families import CASTS, RESHAPING, SHAPE_READERS
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.values import Batch, Const, Flow, Known

_RESHAPING = RESHAPING | CASTS


@dataclass(frozen=True, eq=False)
class Numbered(Flow):
    """Integers that are `first + step * n` in sample n of a batch. Its layer computes those of sample 0."""

    #: Both have the sample's dims. `first` is NaN where it follows from the data.
    first: Array
    step: Array


def numbered(y: Flow, first: Array, step: Array) -> Flow:
    if not step.any():
        return y
    return Numbered(y.sample, y.shape, y.dtype, y.batch, np.broadcast_to(first, y.dims), np.broadcast_to(step, y.dims))


def follow(c: NodeContext, results: Sequence[Known]) -> Sequence[Known]:
    """The results of the node that was just converted, with the numbers that its operands hand on."""
    op, places = c.node.op_type, [place for place, x in enumerate(c.operands) if isinstance(x, Numbered)]
    is_used_up = op in SHAPE_READERS or (op in ("Gather", "GatherND") and places == [1])
    if not places or is_used_up or all(map(_gives_only_its_shape, c.node.outputs)):
        return results
    y, operands = results[0], [x for x in c.operands if x is not None]
    if isinstance(y, Flow) and y.dtype in (ir.DataType.INT32, ir.DataType.INT64):
        if op in (*_RESHAPING, "Expand", "Transpose"):
            operands = operands[:1]
        firsts, steps = zip(*(_terms(c, x, y) for x in operands), strict=True)
        if op == "Mul" and isinstance(operands[other := 1 - places[0]], Const):
            return [numbered(y, firsts[0] * firsts[1], steps[places[0]] * firsts[other])]
        if (first := _linear(c, y, firsts)) is not None and (step := _linear(c, y, steps)) is not None:
            return [numbered(y, first, step)]
    return c.refuse("it computes with each sample's place in the batch, which one sample does not know.")


def as_numbered(c: NodeContext, indices: Known) -> Numbered:
    """The indices of a gather that reaches the batch. An exporter that knows its size makes a constant of them."""
    if isinstance(indices, Numbered):
        return indices
    for axis in (axis for axis, size in enumerate(indices.shape) if size == c.batch_size):
        if isinstance(indices, Const) and 0 not in indices.shape:
            values = indices.array()
            first, steps = values.take([0], axis), np.diff(values, axis=axis)
            if steps.any() and (steps == (step := steps.take([0], axis))).all():
                return Numbered(c.net.table(first), indices.shape, indices.dtype, Batch(axis), first, step)
    return c.refuse_mixing("its indices reach the axis that holds the batch.")


def _gives_only_its_shape(value: ir.Value) -> bool:
    readers = value.consumers()
    return bool(readers) and not value.is_graph_output() and all(node.op_type in SHAPE_READERS for node in readers)


def _terms(c: NodeContext, x: Known, y: Flow) -> tuple[Array, Array]:
    """The `first` and the `step` of any operand of `y`."""
    if isinstance(x, Numbered):
        return x.first, x.step
    if isinstance(x, Flow):
        return np.full(x.dims, np.nan), np.zeros(x.dims)
    assert isinstance(x, Const)
    batch = y.batch and y.batch._replace(axis=y.batch.axis + len(x.shape) - len(y.shape))
    values = c.one_samples_share(x, batch).array().astype(np.float64)
    return values, np.zeros(values.shape)


def _linear(c: NodeContext, y: Flow, arrays: Sequence[Array]) -> Array | None:
    """What the node makes of these operands, if it is linear in them."""
    match c.node.op_type:
        case op if op in _RESHAPING:
            return arrays[0].reshape(y.dims)
        case "Expand":
            return arrays[0]
        case "Transpose":
            return arrays[0].transpose(c.attribute("perm"))
        case "Concat":
            return np.concatenate(arrays, c.attribute("axis"))
        case "Add":
            return np.asarray(arrays[0] + arrays[1])
        case "Sub":
            return np.asarray(arrays[0] - arrays[1])
    return None
