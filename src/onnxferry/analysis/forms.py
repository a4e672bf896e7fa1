"""Validates a node against its op's schema: attributes, the number of inputs and outputs, and types."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import onnx_ir as ir
from onnx.defs import OpSchema

from onnxferry.analysis.types import type_name, type_string
from onnxferry.errors import counted, did_you_mean, listed
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.exported_names import LBANN_ATTRIBUTES
from onnxferry.graph.schemas import attribute_type, parameter_at, standard_schema, versions_of

# onnx's checker lets this op have any attribute, which its schema does not tell.
_TAKE_ANY_ATTRIBUTE = (("", "LayerNormalization"),)
_T = TypeVar("_T")


def by_parameter(parameters: Sequence[Any], items: Sequence[_T | None]) -> Iterator[tuple[Any, _T]]:
    """Each item that is present, with the schema's parameter for its place."""
    for place, item in enumerate(items):
        if item is not None and parameters:
            yield parameter_at(parameters, place), item


def unknown_attributes(node: ir.Node, schema: OpSchema) -> Iterator[Diagnostic]:
    known = schema.attributes if node.attributes else {}
    for name in node.attributes:
        # onnx's checker and ONNX Runtime leave names that start with two underscores to the tools that write them.
        is_passed_over = (
            name.startswith("__") or name in LBANN_ATTRIBUTES or (schema.domain, schema.name) in _TAKE_ANY_ATTRIBUTE
        )
        if name not in known and not is_passed_over:
            later = (v for v in versions_of(schema.name, schema.domain) if v > schema.since_version)
            versions = (
                v for v in later if (s := standard_schema(schema.name, v, schema.domain)) and name in s.attributes
            )
            hint = f" It has it from opset {since} on." if (since := next(versions, 0)) else did_you_mean(name, known)
            yield Diagnostic(
                node, f"{node.op_type} has no attribute {name!r} at this opset.{hint}", "unknown-attribute"
            )


def form_problems(node: ir.Node, schema: OpSchema, *, with_spare_places: bool = False) -> Iterator[Diagnostic]:
    """What leaves the node without a meaning. With `with_spare_places`, empty places may follow the schema's last."""
    for name, declared in schema.attributes.items():
        if (given := node.attributes.get(name)) is None:
            if declared.required:
                yield Diagnostic(node, f"{node.op_type} needs the attribute {name!r}.", "bad-attribute")
        elif given.type != (wanted := attribute_type(declared)):
            yield Diagnostic(
                node, f"attribute {name!r} is of type {given.type.name}, not {wanted.name}.", "bad-attribute"
            )
    inputs, outputs = [value is not None for value in node.inputs], [bool(value.name) for value in node.outputs]
    for kind, present, parameters, least, most in [
        ("input", inputs, schema.inputs, schema.min_input, schema.max_input),
        ("output", outputs, schema.outputs, schema.min_output, schema.max_output),
    ]:
        is_spare = with_spare_places and not any(present[most:])
        if len(present) < least or (len(present) > most and not is_spare):
            limit = least if least == most else f"at least {least}" if len(present) < least else f"at most {most}"
            count = counted(len(present), kind)
            yield Diagnostic(node, f"it has {count}, but {node.op_type} has {limit} at this opset.", "wrong-arity")
            continue
        for parameter, there in zip(parameters, present, strict=False):
            if not there and parameter.option == OpSchema.FormalParameterOption.Single:
                yield Diagnostic(node, f"its {kind} {parameter.name} is left empty, but is required.", "wrong-arity")


def bound_types(node: ir.Node, schema: OpSchema) -> dict[str, Any]:
    """The type that each variable stands for, as far as the inputs tell."""
    given = [
        (parameter, value) for parameter, value in by_parameter(schema.inputs, node.inputs) if type_string(value.type)
    ]
    return {parameter.type_str: value.type for parameter, value in reversed(given) if parameter.is_homogeneous}


def type_problem(node: ir.Node, schema: OpSchema, *, outputs: bool | Sequence[Any] = False) -> Diagnostic | None:
    """The first of the inputs' types that the schema does not allow. With `outputs`, the first of the outputs' types.

    Those are the ones that the outputs have, unless a list gives others.
    """
    if outputs is not False:
        kinds = [value.type for value in node.outputs] if outputs is True else outputs
        return _disallowed(node, "output", by_parameter(schema.outputs, kinds))
    bound, given = bound_types(node, schema), list(by_parameter(schema.inputs, node.inputs))
    for parameter, value in given:
        first = bound.get(parameter.type_str) if parameter.is_homogeneous and "(" not in parameter.type_str else None
        if first is not None and type_string(value.type) not in (None, type_string(first)):
            other = next(item for each, item in given if each.type_str == parameter.type_str and item.type == first)
            types = f"{other.name!r} is {type_name(first)} and {value.name!r} is {type_name(value.type)}"
            return Diagnostic(node, f"{node.op_type} needs inputs of one type, but {types}.", "type-mismatch")
    return _disallowed(node, "input", ((parameter, value.type) for parameter, value in given))


def _disallowed(node: ir.Node, side: str, types: Iterable[tuple[Any, Any]]) -> Diagnostic | None:
    for parameter, given in types:
        if (kind := type_string(given)) is not None and kind not in parameter.types:
            allowed = listed(sorted(map(type_name, parameter.types)), 6)
            place = f"{side} {parameter.name} of {node.op_type}"
            return Diagnostic(node, f"{place} is {type_name(kind)}, but at this opset must be {allowed}.", "wrong-type")
    return None
