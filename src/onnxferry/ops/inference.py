"""The types and shapes of one custom node's outputs."""

import contextlib

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.types import TypeAndShape
from onnxferry.errors import OnnxferryError
from onnxferry.graph.constants import stand_in
from onnxferry.ops import calls
from onnxferry.ops.body import OLDEST_OPSET, Body, NewerOpsetNeededError, known_shape
from onnxferry.ops.definition import FormError, Node, Op, TensorInfo
from onnxferry.ops.sizes import from_definition, to_definition


def analysed_outputs(op: Op, node: ir.Node, analysis: Analysis) -> list[TypeAndShape]:
    """The outputs in the analysis's terms. Empty if the definition does not cover the node."""
    try:
        infos = infer_custom(op, node, analysis)
    except OnnxferryError:
        # A runtime's own kernel may take a form that the definition does not.
        return []
    return [
        TypeAndShape(ir.TensorType(info.dtype), None if info.shape is None else tuple(map(from_definition, info.shape)))
        if info and info.dtype
        else TypeAndShape()
        for info in infos
    ]


def infer_custom(op: Op, node: ir.Node, analysis: Analysis | None = None) -> list[TensorInfo | None]:
    """From the op's shape inference, or else its body, and its type constraints. None for an unwanted output."""
    bound = calls.bind(op, node)
    infos: list[TensorInfo | None] = [TensorInfo() if wanted else None for wanted in bound.outputs]
    if op.shapes_function is not None:
        inputs = [value and _info(value, analysis or Analysis()) for value in node.inputs]
        with calls.guarded("shape inference"):
            returned = op.shapes_function(bound, *calls.arguments(op, inputs))
        infos = calls.results(op, bound, returned, "shape inference", TensorInfo)
    elif op.body_function is not None:
        # A form that the body does not cover may still be a valid one.
        with contextlib.suppress(FormError):
            infos = _from_body(op, bound, node, OLDEST_OPSET)
    for place, (info, implied) in enumerate(zip(infos, calls.implied_types(op, node), strict=False)):
        if info is not None:
            infos[place] = TensorInfo(info.dtype or implied, info.shape)
    return infos


def _info(value: ir.Value, analysis: Analysis) -> TensorInfo:
    array = analysis.array(value)
    known = analysis.contents.get(value, array) if value.dtype in (ir.DataType.INT32, ir.DataType.INT64) else None
    elements = None if known is None else [to_definition(item) for item in known.ravel().tolist()]
    return TensorInfo(value.dtype, known_shape(value), array, elements)


def _from_body(op: Op, bound: Node, node: ir.Node, opset: int) -> list[TensorInfo | None]:
    inputs = [value and stand_in(value, f"input{place}") for place, value in enumerate(node.inputs)]
    try:
        outputs = calls.build_body(op, bound, inputs, Body(opset))
    except NewerOpsetNeededError as needed:
        return _from_body(op, bound, node, needed.opset)
    return [None if value is None else TensorInfo(value.dtype, known_shape(value)) for value in outputs]
