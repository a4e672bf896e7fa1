"""Where a model rounds coarsely, so that two correct runs of it may differ by more than float32's last bits."""

import re

import onnx_ir as ir

from onnxferry.analysis.walk import in_order
from onnxferry.graph import scopes

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def coarse_outputs(model: ir.Model) -> set[str]:
    """Those that follow from values that are quantized or computed in 16 bits. A last bit's difference grows there."""
    in_functions = any(_rounds(node) for function in model.functions.values() for node in scopes.nodes(function))

    def is_source(node: ir.Node) -> bool:
        return _rounds(node) or (in_functions and node.op_identifier() in model.functions)

    return scopes.outputs_following(model.graph, in_order(model.graph), is_source)


def _rounds(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return _number(node, "to") in _HALVES
    if re.match(r"(Dynamic)?Quantize|Q[A-Z]", node.op_type):
        return True
    if node.op_type == "MatMulNBits" and _number(node, "accuracy_level") > 1:
        return True
    return any(v and isinstance(v.type, ir.TensorType) and v.dtype in _HALVES for v in [*node.inputs, *node.outputs])


def _number(node: ir.Node, name: str) -> int:
    """The node may be faulty, or take the attribute from a function's caller."""
    value = node.attributes[name].value if name in node.attributes else None
    return value if isinstance(value, int) else 0
