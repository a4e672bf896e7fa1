"""The declaration of an ONNX op: its conversion, and its row in the docs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxferry.converter_table import ConverterTable
from onnxferry.graph.schemas import is_standard
from onnxferry.lbann.from_onnx.values import Known

# Called with the node's context.
NodeConverter = Callable[[Any], Known | Sequence[Known]]


@dataclass(frozen=True)
class OpType:
    # None if the op is replaced by its definition in the ONNX standard.
    convert: NodeConverter | None
    # The places of the operands that are shapes, and so may count the batch.
    shapes: tuple[int, ...] = ()
    # Whether a node that reads constants alone is computed at once, without its converter.
    folds: bool = True
    note: str = ""


_TABLE = ConverterTable(OpType, "onnxferry.lbann.from_onnx.ops")
#: Declares the converter of some ops. Its keywords are the other fields of OpType.
converts, converters = _TABLE.converter, _TABLE.converters

# Why LBANN can have no form of these ops.
_IMPOSSIBLE = {
    "Loop Scan SequenceMap": "LBANN has no loops. Export the model with the loop unrolled.",
    "RNN LSTM GRU": "it is a loop over time, which LBANN lacks. Export the model with the steps unrolled.",
    "NonZero Unique Compress NonMaxSuppression": "the shape of its result depends on the data, and LBANN's are fixed.",
}


def by_definition(op_types: str) -> None:
    """Declares ops that the ONNX standard defines by simpler ones."""
    _TABLE.add(op_types, OpType(None))


def is_taken_as_it_is(node: ir.Node) -> bool:
    declared = converters().get(("", node.op_type))
    return is_standard(node) and (declared is None or declared.convert is not None)


def why_missing(name: str) -> str:
    reasons = (reason for names, reason in _IMPOSSIBLE.items() if name in names.split())
    return next(reasons, "the op has no form in LBANN's layers.")
