"""A TensorArray that a loop fills row by row, as recurrent layers and tf.map_fn do, becomes a scan output of the Loop.

That needs no sequence, which few runtimes have, and where each write costs as much as the sequence is long.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxferry.graph.expressions import END
from onnxferry.tensorflow.from_tf.builder import TfBuilder
from onnxferry.tensorflow.from_tf.values import TensorList, Value
from onnxferry.tensorflow.library import tf


@dataclass(frozen=True)
class Collector:
    """One such array."""

    #: Its elements before the loop, as one tensor.
    unwritten: ir.Value
    #: Whether each iteration writes to the array's only element.
    overwrites: bool

    def filled(self, b: TfBuilder, rows: ir.Value, has_run: ir.Value) -> TensorList:
        """After no iterations, a runtime can only guess the shape of the rows."""
        if rows.shape is None:
            rows.shape = ir.Shape([None] * b.rank(self.unwritten))

        def written() -> list[ir.Value]:
            if self.overwrites:
                return [b.Slice(rows, [-1], [END])]
            return [b.pad_rows(rows, b.dim(self.unwritten, 0))]

        def unwritten() -> list[ir.Value]:
            sizes = b.ints(1, *(b.size(rows, axis) or 0 for axis in range(1, b.rank(rows))))
            if b.rank(self.unwritten) == b.rank(rows):
                sizes = b.Max(sizes, b.sizes(self.unwritten))
            rest = b.Gather(sizes, list(range(1, b.rank(rows))))
            return [b.Expand(b.zero(b.dtype(rows)), b.ints(b.dim(self.unwritten, 0), rest))]

        known = b.known(has_run)
        (items,) = written() if known is not None and known else b.branch(has_run, written, unwritten)
        return TensorList(items, b.dtype(rows), None)


def origin(tensor: Any) -> Any:
    """The tensor before any Identity."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def find_collectors(b: TfBuilder, op: Any, condition: Any, body: Any, inputs: Sequence[Value]) -> dict[int, Collector]:
    """By their places among the values of a While: new arrays that are written once an iteration, and then stacked."""
    collectors = {}
    for place, items in enumerate(inputs):
        if not isinstance(items, TensorList) or items.unwritten is None or condition.inputs[place].consumers():
            continue
        write = origin(body.outputs[place]).op
        if write.type != "TensorListSetItem" or write.inputs[0] is not body.inputs[place]:
            continue
        if body.inputs[place].consumers() != [write] or any(y is body.inputs[place] for y in body.outputs):
            continue
        has_rank = items.element_shape is not None or write.inputs[2].shape.rank is not None
        is_plain = not write.get_attr("resize_if_index_out_of_bounds") and has_rank
        if (
            not is_plain
            or _readers(write.outputs[0]) != ["output"]
            or set(_readers(op.outputs[place])) - {"TensorListStack"}
        ):
            continue
        index = origin(write.inputs[1])
        overwrites = _is_constant(index, 0) and b.size(items.unwritten, 0) == 1
        if overwrites or _counts_iterations(b, index, body, inputs):
            collectors[place] = Collector(items.unwritten, overwrites)
    return collectors


def _readers(tensor: Any) -> list[str]:
    """The types of the ops that read it, past any Identity, and "output" for each output of the graph that it is."""
    readers = ["output" for y in tensor.graph.outputs if y is tensor]
    for op in tensor.consumers():
        readers += _readers(op.outputs[0]) if op.type == "Identity" else [op.type]
    return readers


def _is_constant(tensor: Any, number: int) -> bool:
    return bool(tensor.op.type == "Const" and tf.make_ndarray(tensor.op.get_attr("value")).tolist() == number)


def _counts_iterations(b: TfBuilder, index: Any, body: Any, inputs: Sequence[Value]) -> bool:
    for x, y, start in zip(body.inputs, body.outputs, inputs, strict=True):
        if x is index and (known := b.known(start)) is not None and known.tolist() == 0:
            step = origin(y).op
            return bool(step.type == "AddV2" and step.inputs[0] is x and _is_constant(step.inputs[1], 1))
    return False
