"""The functions by which the standard defines some of its ops in terms of others."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxferry.errors import UnsupportedError, one_line
from onnxferry.graph import scopes
from onnxferry.graph.diagnostics import UNKNOWN_INPUT, Diagnostic
from onnxferry.graph.functions import inline_call
from onnxferry.graph.schemas import ONNX_ERRORS, default_attributes, function_version, opset_of, standard_schema
from onnxferry.opsets.moving import Infer, move_opset


def standard_function(node: ir.Node, opset: int, types: Sequence[onnx.TypeProto] | None = None) -> ir.Function:
    """A function of which the node is a call. `opset` is the version of its domain.

    Some functions depend on the types of the node's inputs. `types` replaces those that the inputs have.
    """
    schema: Any = standard_schema(node.op_type, opset, node.domain)
    if (version := function_version(node.op_type, opset, node.domain)) is None:
        raise UnsupportedError("the standard defines no function for the op.")
    if any(scopes.captured(body) for _, body in scopes.bodies(node)):
        raise UnsupportedError("its function cannot be expanded, because a body reads values from outside.")
    if version in schema.context_dependent_function_opset_versions:
        call = ir.serde.serialize_node(node).SerializeToString()
        kinds = [kind.SerializeToString() for kind in types or map(_type_proto, node.inputs)]
        try:
            data = schema.get_context_dependent_function_with_opset_version(version, call, kinds)
        except ONNX_ERRORS as error:
            raise UnsupportedError(f"onnx cannot build its function: {one_line(error, 200)}") from error
    else:
        data = schema.get_function_with_opset_version(version)
    proto = onnx.FunctionProto.FromString(data)
    if not proto.node or len(proto.input) < len(node.inputs):
        raise UnsupportedError("onnx builds no function for these attributes and input types.")
    function = _with_outputs_of(node, proto)
    for inner in scopes.nodes(function):
        # With a name, each copy tells in its path which node it stands for.
        inner.name = inner.name or inner.op_type
        if (node.op_type, inner.op_type) == ("Bernoulli", "Greater") and inner.inputs[1] is function.inputs[0]:
            # onnx's function gives 1 with the probability 1 - p, where the standard says p.
            inner.op_type = "Less"
    function.attributes.update(default_attributes(schema))
    return function


def expand_standard_functions(model: ir.Model, select: Callable[[ir.Node], bool], infer: Infer) -> list[Diagnostic]:
    """Expands the nodes of the main graph and its bodies that `select` picks, and then those in the expansions.

    Types and shapes are inferred on the way, and stay. Returns the nodes that could not be expanded.
    """

    def version(node: ir.Node) -> int:
        return model.opset_imports.get(node.domain, 0)

    def is_expanded(node: ir.Node) -> bool:
        return select(node) and function_version(node.op_type, version(node), node.domain) is not None

    unmoved: list[Diagnostic] = []
    while pending := list(filter(is_expanded, scopes.nodes(model.graph))):
        infer(model)
        taken, refused = scopes.taken_names(model), []
        # Inner nodes first, since an expansion copies a node's bodies.
        for node in reversed(pending):
            try:
                inline_call(model, node, standard_function(node, version(node)), taken)
            except UnsupportedError as error:
                untyped = any(value is not None and value.type is None for value in node.inputs)
                refused.append(Diagnostic(node, str(error), UNKNOWN_INPUT if untyped else ""))
        if len(refused) == len(pending):
            return unmoved + refused
        # A function is written for an opset of its own.
        unmoved += move_opset(model, opset_of(model) or 1, infer)
    return unmoved


def _with_outputs_of(node: ir.Node, proto: onnx.FunctionProto) -> ir.Function:
    """A function declares all of its op's outputs, but computes only those that the node asks for."""
    computed = {name for inner in proto.node for name in inner.output}
    wanted = [name for name, value in zip(proto.output, node.outputs, strict=False) if value.name and name in computed]
    if len(wanted) < sum(bool(value.name) for value in node.outputs):
        raise UnsupportedError("its function does not compute all of the node's outputs.")
    proto.output[:] = wanted
    function = ir.serde.deserialize_function(proto)
    for place, value in enumerate(node.outputs):
        if not value.name:
            function.outputs.insert(place, ir.Value(name=""))
    return function


def _type_proto(value: ir.Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if value.type is None:
        raise UnsupportedError(f"its function depends on the type of {value.name!r}, which is unknown.")
    return ir.serde.serialize_value(value).type
