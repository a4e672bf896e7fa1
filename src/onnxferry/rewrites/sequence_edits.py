"""The parts of the sequence that a node makes or edits."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.types import Shape, dims
from onnxferry.graph.op_attributes import sequence_place
from onnxferry.rewrites.sequence_parts import MOST_UNROLLED, Parts, SequencePart, TensorOps


def parts_made_by(
    node: ir.Node, known: Mapping[ir.Value | None, Parts], analysis: Analysis, ops: TensorOps
) -> Parts | None:
    """None if they cannot be told. The nodes that the parts need are added to the builder of `ops`."""
    if node.op_type in ("SequenceEmpty", "SequenceConstruct"):
        return [SequencePart.of(value) for value in node.inputs]
    if node.op_type == "SplitToSequence":
        return _split(node, analysis, ops)
    if (parts := known.get(node.inputs[0])) is None or node.op_type == "Identity":
        return parts
    inserts = node.op_type == "SequenceInsert"
    new, where = ([SequencePart.of(node.inputs[1])], node.inputs[2:]) if inserts else ([], node.inputs[1:])
    if inserts and not any(where):
        return [*parts, *new]
    position = analysis.scalar(where[0]) if any(where) else -1
    place = None if position is None else sequence_place(position, len(parts), inserts=inserts)
    if place is None or not all(part.is_single for part in parts):
        return None
    return [*parts[:place], *new, *parts[place + (not inserts) :]]


def _split(node: ir.Node, analysis: Analysis, ops: TensorOps) -> Parts | None:
    x, shape, given = node.inputs[0], dims(node.inputs[0]), node.inputs[1] if any(node.inputs[1:]) else None
    split = np.array(1) if given is None else analysis.array(given)
    if x is None or not shape or split is None or (split.ndim == 0 and split < 1):
        return None
    axis = node.attributes.get_int("axis", 0) % len(shape)
    size, squeezes = shape[axis], given is None and not node.attributes.get_int("keepdims", 1)

    def element(length: int) -> Shape:
        return (*shape[:axis], *[length] * (not squeezes), *shape[axis + 1 :])

    if split.ndim == 0 and not (isinstance(size, int) and 0 < size <= MOST_UNROLLED * int(split)):
        if split != 1:
            return None
        stacked = ops.moved(x, len(shape), axis, 0)
        stacked = stacked if squeezes else ops.with_axes("Unsqueeze", stacked, axis + 1)
        return [SequencePart(stacked, element(1), stacked=True, count=size if isinstance(size, int) else None)]
    step, total = int(split.flat[0]), size if isinstance(size, int) else 0
    sizes = split.tolist() if split.ndim else [min(step, total - start) for start in range(0, total, step)]
    pieces = [ops.with_axes("Squeeze", piece, axis) if squeezes else piece for piece in ops.split(x, sizes, axis)]
    return [SequencePart(piece, element(length)) for piece, length in zip(pieces, sizes, strict=True)]
