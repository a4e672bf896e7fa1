"""What the conversion to TensorFlow asks of the front end, and what it adds to it."""

import functools
import itertools
from collections.abc import Collection

import onnx
import onnx_ir as ir

from onnxferry.analysis.forms import form_problems, unknown_attributes
from onnxferry.converter_table import OLDEST_OPSET, why_not_converted
from onnxferry.graph import scopes
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.patterns import PatternMatcher
from onnxferry.graph.schemas import is_standard, standard_schema
from onnxferry.ops.registry import Registry
from onnxferry.prepare import Prepared, prepare
from onnxferry.tensorflow.registry import converters


def prepare_for_tensorflow(model: ir.Model, registry: Registry, overridden: Collection[str]) -> Prepared:
    """A copy in which each node has a converter, or is refused."""
    prepared = prepare(model, registry, least_opset=OLDEST_OPSET, accepts=_has_converter, overridden=overridden)
    own = prepared.model
    _join_log_sums(own)
    for node in scopes.nodes(own):
        if node not in prepared.refused and (fault := _unsupported(own, node)):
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
    matcher = PatternMatcher(lambda _: False, lambda _: True, lambda _: None)
    for log in [node for node in scopes.nodes(model) if node.op_type == "Log" and node.outputs]:
        for found in matcher.matches(("Log", ("ReduceSum:total", ("Exp", "x"))), log.outputs[0], {}):
            if scopes.is_read_once(found["total"]) and (summing := found["total"].producer()) is not None:
                summing.op_type, log.op_type = "ReduceLogSum", "Identity"


def _unsupported(model: ir.Model, node: ir.Node) -> Diagnostic | None:
    schema = schema_of(model, node)
    if cause := why_not_converted(schema, _has_converter(node)):
        return Diagnostic(node, cause)
    if schema is None or is_standard(node):
        return None
    # The analysis has no schema for Tokenizer.
    return next(itertools.chain(unknown_attributes(node, schema), form_problems(node, schema)), None)
