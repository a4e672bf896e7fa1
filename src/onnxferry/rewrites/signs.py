"""Moves the int8 operands of a quantized op to uint8, which every runtime has.

A quantized number is its distance from its zero point. So adding 128 to both changes nothing, and a result that
saturates does so at the same place.
"""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from onnxferry.graph.builder import Builder
from onnxferry.graph.origins import origin_path
from onnxferry.ops.body import Body
from onnxferry.ops.replacing import replace_by_body
from onnxferry.rewrites.context import RewriteContext
from onnxferry.rewrites.quantization import with_other_sign

_INT8, _UINT8, _INT32 = ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT32
# The place of each quantized operand with that of its zero point. The result's zero point has no operand.
_QLINEAR, _INTEGER = ((0, 2), (3, 5), (None, 7)), ((0, 2), (1, 3))
_PLACES = {"QLinearConv": _QLINEAR, "QLinearMatMul": _QLINEAR, "ConvInteger": _INTEGER, "MatMulInteger": _INTEGER}
# The same for ONNX Runtime's own ops, whose quantized values must all have one type.
_UNARY = "QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"
_CONTRIB_PLACES = {
    **dict.fromkeys(["QLinearAdd", "QLinearMul"], _QLINEAR),
    **dict.fromkeys(_UNARY, ((0, 2), (None, 4))),
    "QLinearWhere": ((1, 3), (4, 6), (None, 8)),
}


def _places(node: ir.Node) -> Sequence[tuple[int | None, int]]:
    if node.domain != "com.microsoft":
        return () if node.domain else _PLACES.get(node.op_type, ())
    places = _CONTRIB_PLACES.get(node.op_type, ())
    if node.op_type == "QLinearConcat":
        places = *((place, place + 2) for place in range(2, len(node.inputs), 3)), (None, 1)
    # Only its zero point tells the type of the result.
    is_mixed = {_INT8, _UINT8} <= {value.dtype for value in node.inputs if value is not None}
    return places if places and is_mixed and any(node.inputs[places[-1][1] :][:1]) else ()


def unsigned_types(node: ir.Node) -> tuple[list[object], list[object]] | None:
    """The types of the inputs and outputs of a quantized node with uint8 for int8. None for any other node."""
    if not _places(node) or all(v is None or v.dtype != _INT8 for v in node.inputs):
        return None
    inputs, outputs = (
        [value and (ir.TensorType(_UINT8) if value.dtype == _INT8 else value.type) for value in side]
        for side in (node.inputs, node.outputs)
    )
    return list(inputs), list(outputs)


def unify_signs(context: RewriteContext) -> bool:
    """Moves its int8 operands and their zero points by 128 to uint8, which keeps every number."""
    inlined, body_for = context.inline(), context.body_builders()
    with context.analysed():
        nodes = list(filter(unsigned_types, context.marked()))
        for node in nodes:
            replace_by_body(node, b := body_for(node), functools.partial(_in_uint8, b, node))
    return context.note("int8 operands moved to uint8", map(origin_path, nodes)) or inlined


def _in_uint8(b: Body, node: ir.Node) -> ir.Value:
    inputs: list[ir.Value | None] = list(node.inputs)
    is_signed_result = False
    for operand, zero in _places(node):
        inputs += [None] * (zero + 1 - len(inputs))
        if (value := inputs[zero if operand is None else operand]) is None or value.dtype != _INT8:
            continue
        if operand is None:
            is_signed_result = True
        else:
            inputs[operand] = with_other_sign(b, value)
        inputs[zero] = with_other_sign(b, inputs[zero] or b.constant(0, _INT8))
    while inputs[-1] is None:
        inputs.pop()
    # The node itself may be a custom one, which a body's own method refuses.
    (result,) = Builder.node(b, node.op_type, inputs, dict(node.attributes), domain=node.domain).outputs
    result.dtype = _UINT8 if node.op_type.startswith("QLinear") else _INT32
    return with_other_sign(b, result) if is_signed_result else result
