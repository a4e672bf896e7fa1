"""A sequence as a list of tensors that stand for its elements, and the tensor ops that read such a list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxferry.analysis.types import Shape, dims
from onnxferry.graph.builder import Operand, with_named_inputs
from onnxferry.graph.schemas import opset_of
from onnxferry.rewrites.context import RewriteContext

#: A longer sequence from SplitToSequence stays one stacked tensor, and no Loop or SequenceMap is unrolled further.
MOST_UNROLLED = 1024


@dataclass(frozen=True)
class SequencePart:
    """One element, or a run of elements that are stacked on a first axis."""

    #: None for whatever a Loop carried in.
    value: ir.Value | None
    #: Of an element.
    shape: Shape | None = None
    stacked: bool = False
    count: int | None = 1

    @staticmethod
    def of(value: ir.Value | None) -> "SequencePart":
        return SequencePart(value, dims(value))

    @property
    def is_single(self) -> bool:
        return self.value is not None and not self.stacked


Parts = list[SequencePart]


def is_settled(shape: Shape | None) -> bool:
    """Whether each size is fixed or has a name, which means that it cannot vary from one element to the next."""
    return shape is not None and all(isinstance(size, int) or (size and size.is_named) for size in shape)


def are_alike(parts: Sequence[SequencePart]) -> bool:
    return len(parts) == 1 or all(is_settled(part.shape) and part.shape == parts[0].shape for part in parts)


def length_of(parts: Sequence[SequencePart]) -> int | None:
    counts = [part.count for part in parts if part.count is not None]
    return sum(counts) if len(counts) == len(parts) else None


class TensorOps:
    """Builds for one opset, from 11 on."""

    def __init__(self, context: RewriteContext) -> None:
        self.b, self._opset = context.builder(), opset_of(context.model) or 11

    def with_axes(self, op_type: str, value: Operand, axis: int) -> ir.Value:
        return self._node(op_type, value, {"axes": [axis]}, 1)[0]

    def split(self, value: ir.Value, sizes: Sequence[int], axis: int) -> Sequence[ir.Value]:
        return self._node("Split", value, {"axis": axis, "split": list(sizes)}, len(sizes))

    def concat(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        return values[0] if len(values) == 1 else self.b.Concat(*values, axis=axis)

    def stack(self, parts: Sequence[SequencePart]) -> ir.Value:
        return self.concat(
            [
                part.value if part.stacked and part.value else self.with_axes("Unsqueeze", part.value, 0)
                for part in parts
            ],
            0,
        )

    def length(self, parts: Sequence[SequencePart]) -> ir.Value:
        total = self.b.constant(np.int64(sum(part.count or 0 for part in parts)))
        for part in parts:
            if part.count is None:
                total = self.b.Add(total, self.b.Gather(self.b.Shape(part.value), np.int64(0)))
        return total

    def moved(self, value: ir.Value, rank: int, source: int, target: int) -> ir.Value:
        order = [axis for axis in range(rank) if axis != source]
        order.insert(target, source)
        return value if source == target else self.b.Transpose(value, perm=order)

    def merged(self, value: ir.Value, rank: int, axis: int) -> ir.Value:
        """Makes one axis of this and the next."""
        sizes = self.b.Shape(value)
        both = self.b.Mul(self.b.Gather(sizes, [axis]), self.b.Gather(sizes, [axis + 1]))
        before, after = list(range(axis)), list(range(axis + 2, rank))
        pieces = [
            self.b.Gather(sizes, before) if before else None,
            both,
            self.b.Gather(sizes, after) if after else None,
        ]
        shape = self.concat([piece for piece in pieces if piece is not None], 0)
        return self.b.Reshape(value, shape, allowzero=1 if self._opset >= 14 else None)

    def joined(self, parts: Sequence[SequencePart], axis: int, new_axis: bool) -> ir.Value | None:
        """What ConcatFromSequence gives. None if that needs a rank that is unknown."""
        rank = next((len(part.shape) for part in parts if part.shape is not None), None)
        if not parts or (rank is None and any(part.stacked for part in parts) and (axis or not new_axis)):
            return None
        pieces = []
        for part in parts:
            assert part.value is not None
            if not part.stacked:
                pieces.append(self.with_axes("Unsqueeze", part.value, axis) if new_axis else part.value)
            elif rank is None:
                pieces.append(part.value)
            else:
                place = axis % max(rank + new_axis, 1)
                piece = self.moved(part.value, rank + 1, 0, place)
                pieces.append(piece if new_axis else self.merged(piece, rank + 1, place))
        return self.concat(pieces, axis)

    def _node(self, op_type: str, value: Operand, attributes: dict[str, Any], outputs: int) -> Sequence[ir.Value]:
        inputs = with_named_inputs(onnx.defs.get_schema(op_type, self._opset), [value], attributes)
        return self.b.node(op_type, inputs, attributes, outputs=outputs).outputs
