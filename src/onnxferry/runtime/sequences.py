"""The ops that only pass a sequence's tensors on, in Python. A runtime would be handed every tensor in each call."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Data
from onnxferry.graph.op_attributes import sequence_place

_OPS = {"SequenceInsert", "SequenceErase", "SequenceAt", "SequenceLength", "Identity"}


class GrowingSequence(list[Data]):
    #: What an observer has noted of its first elements. A sequence that is made by appending to it inherits that.
    note: Any = None


def is_sequence_op(node: ir.Node) -> bool:
    first = node.inputs[0] if node.inputs else None
    return node.op_type in _OPS and not node.domain and first is not None and isinstance(first.type, ir.SequenceType)


def run_sequence_op(node: ir.Node, inputs: list[Any]) -> Data:
    """None if the inputs are in any way wrong, which is for the runtime to tell."""
    items, op = inputs[0], node.op_type
    if op == "Identity":
        return items  # type: ignore[no-any-return]
    if op == "SequenceLength":
        return np.array(len(items), np.int64)
    inserts = op == "SequenceInsert"
    position = [*inputs, None, None][1 + inserts]
    if position is not None and (position.shape or position.dtype.kind != "i"):
        return None
    if (at := sequence_place(None if position is None else int(position), len(items), inserts=inserts)) is None:
        return None
    if op == "SequenceAt":
        return None if position is None else items[at]
    made = GrowingSequence(items)
    if not inserts:
        del made[at]
        return made
    dtype = node.inputs[0] and node.inputs[0].dtype
    if not (dtype and isinstance(tensor := inputs[1], np.ndarray) and tensor.dtype == dtype.numpy()):
        return None
    made.insert(at, tensor)
    made.note = getattr(items, "note", None) if at == len(items) else None
    return made
