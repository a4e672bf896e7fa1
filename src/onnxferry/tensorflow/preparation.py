"""What the conversion to TensorFlow asks of the front end, and what it adds to it."""

import functools

import onnx
import onnx_ir as ir

from onnxferry.analysis.forms import form_problems, unknown_attributes
from onnxferry.converter_table import OLDEST_OPSET, why_not_converted
from onnxferry.graph import scopes
from onnxferry.graph.control_flow import body_misfit
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.schemas import standard_schema
from onnxferry.ops.registry import Registry
from onnxferry.prepare import Prepared, prepare
from onnxferry.runtime.control import is_control_flow
from onnxferry.tensorflow.registry import converters


def prepare_for_tensorflow(model: ir.Model, registry: Registry) -> Prepared:
    """A copy in which each node has a converter, or is refused."""
    prepared = prepare(model, registry, least_opset=OLDEST_OPSET, accepts=_has_converter)
    own = prepared.model
    _join_log_sums(own)
    for node in scopes.nodes(own):
        if node not in prepared.refused and (fault := _fault(own, node)):
            prepared.refused[node] = fault
    return prepared


def _has_converter(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in converters()


@functools.cache
def _tokenizer_schema() -> onnx.defs.OpSchema:
    """Of the one op outside the standard that scikit-learn's exporter writes. It has no body of standard ops."""
    schema, kinds = onnx.defs.OpSchema, onnx.defs.OpSchema.AttrType
    required = {"mark": kinds.INT, "mincharnum": kinds.INT, "pad_value": kinds.STRING}
    optional = {"tokenexp": kinds.STRING, "separators": kinds.STRINGS}
    attributes = [
        schema.Attribute(name, kind, required=name in required) for name, kind in (required | optional).items()
    ]
    texts = [schema.FormalParameter("text", "tensor(string)")]
    return schema("Tokenizer", "com.microsoft", 1, inputs=texts, outputs=texts, attributes=attributes)


def schema_of(model: ir.Model, node: ir.Node) -> onnx.defs.OpSchema | None:
    if (node.domain, node.op_type) == ("com.microsoft", "Tokenizer"):
        return _tokenizer_schema()
    return standard_schema(node.op_type, model.opset_imports.get(node.domain, 0), node.domain)


def _join_log_sums(model: ir.Model) -> None:
    """Makes one ReduceLogSum of each Log of a sum of exponentials. Apart, they round small log-probabilities to 0."""
    for log in [node for node in scopes.nodes(model) if _is(node, "Log")]:
        total = log.inputs[0]
        summing = total.producer() if total is not None and scopes.is_read_once(total) else None
        if summing is None or not _is(summing, "ReduceSum"):
            continue
        if summing.inputs[0] is not None and _is(summing.inputs[0].producer(), "Exp"):
            summing.op_type, log.op_type = "ReduceLogSum", "Identity"


def _is(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and (node.domain, node.op_type) == ("", op_type) and bool(node.inputs)


def _fault(model: ir.Model, node: ir.Node) -> Diagnostic | None:
    schema = schema_of(model, node)
    if cause := why_not_converted(schema, _has_converter(node)):
        return Diagnostic(node, cause)
    assert schema is not None
    if problems := [*unknown_attributes(node, schema), *form_problems(node, schema)]:
        return problems[0]
    cause = body_misfit(node, lists_weights=False) if is_control_flow(node) else None
    return None if cause is None else Diagnostic(node, cause)
