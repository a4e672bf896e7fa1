"""Joins the op library to the runtime that its ops are tested on."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxferry.graph.data import Data
from onnxferry.ops.definition import Op
from onnxferry.ops.testing import Judge, Verdict, examine
from onnxferry.runtime import ort


def examine_op(op: Op) -> list[Verdict]:
    """Tests each of the op's examples."""
    return [examine(op, example, Judge("ONNX Runtime", _run, ort.runs_custom_node)) for example in op.examples]


def _run(model: ir.Model, feeds: Mapping[str, Data]) -> dict[str, Data]:
    with ort.exact_session(model) as session:
        return session(feeds)
