"""Puts the function that the standard defines for an op in the place of its nodes."""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.copying import Copier
from onnxferry.graph.diagnostics import UNKNOWN_INPUT, Diagnostic
from onnxferry.graph.editing import replace_node
from onnxferry.graph.schemas import opset_of, standard_schema
from onnxferry.opsets.raising import Infer, raise_opset


def has_schema_function(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def expand_schema_functions(model: ir.Model, select: Callable[[ir.Node], bool], infer: Infer) -> list[Diagnostic]:
    """Expands the nodes of the main graph and its bodies that `select` picks, and then those in the expansions.

    Types and shapes are inferred on the way, and stay. Returns the nodes that could not be expanded, with the reasons.
    """
    while pending := [node for node in scopes.nodes(model.graph) if _schema(model, node) and select(node)]:
        infer(model)
        taken, refused = scopes.taken_names(model), []
        # Inner nodes first, since an expansion copies a node's bodies.
        for node in reversed(pending):
            try:
                expand_node(model, node, taken)
            except OnnxferryError as error:
                untyped = any(value is not None and value.type is None for value in node.inputs)
                refused.append(Diagnostic(node, str(error), UNKNOWN_INPUT if untyped else ""))
        if len(refused) == len(pending):
            return refused
    return []


def expand_node(model: ir.Model, node: ir.Node, taken: set[str]) -> list[ir.Node]:
    """Replaces one node by its op's function, and returns the new nodes. `taken` is `scopes.taken_names`."""
    schema = _schema(model, node)
    if schema is None:
        raise OnnxferryError("the standard defines no function for the op.")
    if any(scopes.captured(body) for _, body in scopes.bodies(node)):
        raise OnnxferryError("its function cannot be expanded, because a body reads values from outside.")
    proto = _function(schema, node, model.opset_imports[node.domain])
    # A function declares all of its op's outputs, but computes only those that the node asks for.
    wanted = {name: place for place, name in enumerate(proto.output[: len(node.outputs)]) if node.outputs[place].name}
    if len(wanted) < sum(bool(value.name) for value in node.outputs) or not wanted.keys() <= _computed(proto):
        raise OnnxferryError("its function does not compute all of the node's outputs.")
    proto.output[:] = wanted
    function = ir.serde.deserialize_function(proto)
    defaults = [item.default_value for item in schema.attributes.values() if item.default_value.type]
    arguments = {**{item.name: ir.serde.deserialize_attribute(item) for item in defaults}, **node.attributes}
    body = Copier(arguments=arguments).graph(function.graph)
    inputs = dict(zip(body.inputs, [*node.inputs, *[None] * len(body.inputs)], strict=False))
    for formal, actual in inputs.items():
        if actual is not None:
            formal.type, formal.shape = actual.type, actual.shape
    # A function is written for the opset at which its op last changed.
    raise_opset(ir.Model(body, ir_version=model.ir_version), opset_of(model) or 0)
    if "" in body.opset_imports:
        model.opset_imports.setdefault("", body.opset_imports[""])
    b = Builder(taken)
    b.prefix = f"{node.name or node.op_type}."
    copier = Copier(inputs, lambda name: b.fresh_name(b.prefix + name))
    b.nodes += copier.nodes(body)
    results = dict(zip(wanted.values(), body.outputs, strict=True))
    replace_node(node, b, [copier.value(results.get(place)) for place in range(len(node.outputs))])
    return b.nodes


def _computed(function: onnx.FunctionProto) -> set[str]:
    return {name for node in function.node for name in node.output}


def _schema(model: ir.Model, node: ir.Node) -> onnx.defs.OpSchema | None:
    schema = standard_schema(node.op_type, model.opset_imports.get(node.domain, 0), node.domain)
    return schema if schema is not None and has_schema_function(schema) else None


def _function(schema: onnx.defs.OpSchema, node: ir.Node, opset: int) -> onnx.FunctionProto:
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]
    version = max((version for version in versions if version <= opset), default=None)
    if version is None:
        raise OnnxferryError(f"the standard defines its function only from opset {min(versions)} on.")
    if not schema.has_context_dependent_function:  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [_type_proto(value).SerializeToString() for value in node.inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version, ir.serde.serialize_node(node).SerializeToString(), types
            )
        except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError) as error:
            raise OnnxferryError(f"onnx cannot build its function: {' '.join(str(error).split())[:200]}") from error
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise OnnxferryError("onnx builds no function for these attributes and input types.")
    return function


def _type_proto(value: ir.Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if value.type is None:
        raise OnnxferryError(f"its function depends on the type of {value.name!r}, which is unknown.")
    return ir.serde.serialize_value(value).type
