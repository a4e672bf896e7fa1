"""Layers that have no ONNX form. They become custom ops, which a plug-in can define."""

import onnx_ir as ir

from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.schema import Empty
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.registry import converts

DOMAIN = "lbann"


@converts("uniform_hash", compared=False, note="The custom op `lbann::UniformHash`.")
def uniform_hash(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    return _custom_op(c, "UniformHash", [x], {})


@converts(
    "external",
    parents=None,
    hint="size",
    compared=False,
    note="The custom op `lbann::External`. Its library is never loaded.",
)
def external(c: LayerContext, params: messages.External, *operands: ir.Value) -> ir.Value:
    if c.layer.weights:
        c.refuse("only its library knows the shapes of its weights. Choose outputs before it with --output.")
    if not (params.filename + params.layer_name).isprintable():
        c.refuse("filename and layer_name must be printable UTF-8.")
    if c.layer.hint is None:
        c.remark("assumed to have one output, of its first parent's shape. If not, give it a hint_layer")
    y = _custom_op(c, "External", list(operands), {"filename": params.filename, "layer_name": params.layer_name})
    return c.shaped(y, c.output_dims(c.dims(operands[0])))


def _custom_op(c: LayerContext, op_type: str, operands: list[ir.Value], attributes: dict[str, str]) -> ir.Value:
    c.remark(f"written as the custom op {DOMAIN}::{op_type}, which no runtime has until it is defined")
    return c.node(op_type, operands, attributes, domain=DOMAIN).outputs[0]
