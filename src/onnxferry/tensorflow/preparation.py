"""Rewrites a copy of a model until it has only ops with converters, and notes the nodes for which that fails."""

from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.copying import copy_model
from onnxferry.graph.editing import sort_nodes
from onnxferry.graph.functions import inline_functions
from onnxferry.graph.labels import label
from onnxferry.graph.paths import Paths
from onnxferry.graph.schemas import opset_of, standard_schema
from onnxferry.ops.lowering import lower_ops
from onnxferry.ops.registry import Registry, is_custom
from onnxferry.ops.schemas import infer_shapes
from onnxferry.opsets.raising import raise_opset
from onnxferry.opsets.schema_functions import expand_schema_functions
from onnxferry.tensorflow.registry import NEWEST_OPSETS, OLDEST_OPSET, converters

# Every rewrite hands a node's metadata on to the nodes that replace it.
_PATH = "onnxferry.path"
_DECLARED = "onnxferry.declared_shape"
_UNDEFINED = "the op has no definition. Start one with `onnxferry ops new`, and pass it with --ops FILE.py."


@dataclass
class Prepared:
    model: ir.Model
    #: The opset of the model as it was given.
    opset: int
    #: With the reason, or None for a node that is held up only by another.
    refused: dict[ir.Node, str | None] = field(default_factory=dict)


def prepare(given: ir.Model, registry: Registry) -> Prepared:
    if (opset := opset_of(given) or OLDEST_OPSET) > (newest := onnx.defs.onnx_opset_version()):
        raise OnnxferryError(
            f"{label(given)}: it has opset {opset}, but the installed onnx knows opsets up to {newest}."
        )
    model = copy_model(given)
    paths = Paths(model)
    for node in scopes.nodes(model):
        node.metadata_props[_PATH] = paths.of(node)
    prepared = Prepared(model, opset)
    inline_functions(model)
    sort_nodes(model)
    too_old: dict[ir.Node, str] = {}
    raise_opset(model, OLDEST_OPSET, too_old)
    prepared.refused |= {
        node: f"it cannot be upgraded from opset {prepared.opset}: {why}" for node, why in too_old.items()
    }
    refusals = lower_ops(model, registry, strict=False).refused
    undefined = any(refusal.reason is None for refusal in refusals)
    for refusal in refusals:
        prepared.refused[refusal.node] = None if undefined and refusal.uninformed else refusal.reason or _UNDEFINED

    def lacks_converter(node: ir.Node) -> bool:
        return (node.domain, node.op_type) not in converters() and node not in prepared.refused

    _set_declared_shapes_aside(model)
    for node, reason in expand_schema_functions(model, lacks_converter).items():
        # After a node that is refused, types are unknown.
        uninformed = bool(prepared.refused) and any(value and value.type is None for value in node.inputs)
        prepared.refused[node] = None if uninformed else reason
    _join_log_sums(model)
    infer_shapes(model, registry)
    for node in scopes.nodes(model):
        if node not in prepared.refused and (fault := _fault(model, node)):
            prepared.refused[node] = fault
    return prepared


def origin(node: ir.Node) -> str | None:
    """The path, in the model as it was given, of the node that this one comes from."""
    # An upgrade puts unmarked nodes beside the one that it changes.
    near = [node, *node.successors(), *node.predecessors()] if _PATH not in node.metadata_props else [node]
    return next((other.metadata_props[_PATH] for other in near if _PATH in other.metadata_props), None)


def declared_shape(value: ir.Value | None) -> ir.Shape | None:
    """The shape that onnx infers, or else the one that the model declares."""
    if value is None:
        return None
    return value.meta.get(_DECLARED) if value.shape is None else value.shape


def schema_of(model: ir.Model, node: ir.Node) -> onnx.defs.OpSchema | None:
    return standard_schema(node.op_type, model.opset_imports.get(node.domain, 0), node.domain)


def _set_declared_shapes_aside(model: ir.Model) -> None:
    """Exporters leave stale shapes behind, which runtimes overlook. Nothing may be computed from those."""
    for value in scopes.values(model):
        if not value.is_initializer() and not (value.is_graph_input() and value.graph is model.graph):
            value.meta[_DECLARED], value.shape = value.shape, None


def _join_log_sums(model: ir.Model) -> None:
    """Makes one ReduceLogSum of each Log of a sum of exponentials. Apart, they round small log-probabilities to 0."""
    for log in [node for node in scopes.nodes(model) if _is(node, "Log")]:
        total = log.inputs[0]
        summing = total.producer() if total is not None and len(total.uses()) == 1 else None
        if total is None or summing is None or total.is_graph_output() or not _is(summing, "ReduceSum"):
            continue
        if summing.inputs[0] is not None and _is(summing.inputs[0].producer(), "Exp"):
            summing.op_type, log.op_type = "ReduceLogSum", "Identity"


def _is(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and (node.domain, node.op_type) == ("", op_type) and bool(node.inputs)


def _fault(model: ir.Model, node: ir.Node) -> str | None:
    if is_custom(model, node):
        return _UNDEFINED
    if (schema := schema_of(model, node)) is None:
        return "the op does not exist at the model's opset."
    if (node.domain, node.op_type) not in converters():
        return "there is no converter for the op."
    if schema.since_version > NEWEST_OPSETS[node.domain]:
        return f"the op changed at opset {schema.since_version}, after its converter was written."
    if unknown := [name for name in node.attributes if name not in schema.attributes and not name.startswith("_")]:
        return f"the op has no attribute {unknown[0]}."
    if not schema.min_input <= len(node.inputs) <= schema.max_input or len(node.outputs) > schema.max_output:
        return f"the op does not take {len(node.inputs)} inputs and give {len(node.outputs)} outputs."
    return None
