"""Looks up what the standard says of an op at an opset."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

_Parameter = TypeVar("_Parameter")
#: What onnx's checker and inference raise against a model.
ONNX_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError, IndexError)


def op_names(names: str) -> frozenset[str]:
    """A set of ops, written with spaces between them."""
    return frozenset(names.split())


def qualified(domain: str, name: str) -> str:
    return f"{domain}::{name}" if domain else name


def opset_of(model: ir.Model) -> int | None:
    """The version of the default domain, if the model imports it."""
    return model.opset_imports.get("")


@functools.cache
def standard_schema(op_type: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    """The schema of an op of the standard. None for any other op, even while its schema is registered."""
    if (domain, op_type) not in STANDARD_OPS or not onnx.defs.has(op_type, opset, domain):
        return None
    return onnx.defs.get_schema(op_type, opset, domain)


def since_version(op_type: str, opset: int, domain: str = "") -> int | None:
    """The opset in which the op became what it is at this one. None if the standard lacks it there."""
    schema = standard_schema(op_type, opset, domain)
    return None if schema is None else schema.since_version


def function_version(op_type: str, opset: int, domain: str = "") -> int | None:
    """The opset of the newest function that the op has at `opset`, or else of the oldest that came later."""
    schema: Any = standard_schema(op_type, opset, domain)
    versions: list[int] = [] if schema is None else schema.all_function_opset_versions
    return max((version for version in versions if version <= opset), default=min(versions, default=None))


def has_function(op_type: str, opset: int, domain: str = "") -> bool:
    """Whether the standard defines the op in terms of others, and that needs no later opset."""
    return (version := function_version(op_type, opset, domain)) is not None and version <= opset


@functools.cache
def versions_of(op_type: str, domain: str = "") -> list[int]:
    """The opsets in which an op of the standard came or changed."""
    schemas = (standard_schema(op_type, opset, domain) for opset in range(1, onnx.defs.onnx_opset_version() + 1))
    return sorted({schema.since_version for schema in schemas if schema is not None})


def attribute_type(declared: onnx.defs.OpSchema.Attribute) -> ir.AttributeType:
    return ir.AttributeType(declared.type.value)  # type: ignore[attr-defined]


@functools.cache
def default_attribute(schema: onnx.defs.OpSchema, name: str) -> ir.Attr | None:
    """What a node has that does not state the attribute."""
    declared = schema.attributes.get(name)
    return ir.serde.deserialize_attribute(declared.default_value) if declared and declared.default_value.type else None


def attribute_value(node: ir.Node, schema: onnx.defs.OpSchema, name: str, default: Any = None) -> Any:
    """A node's attribute, or else its default in the standard, or else `default`. Several values are a list."""
    found = node.attributes[name] if name in node.attributes else default_attribute(schema, name)
    if found is None:
        return default
    return list(found.value) if isinstance(found.value, tuple | list) else found.value


def attribute_at(node: ir.Node, opset: int | None, name: str, default: Any = None) -> Any:
    """The same by the schema of an opset, for a node that may be faulty in any way."""
    if (found := node.attributes.get(name)) is None and (
        schema := standard_schema(node.op_type, opset or 0, node.domain)
    ):
        found = default_attribute(schema, name)
    return default if found is None or found.is_ref() else found.value


def stated_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def least_ir_version(imports: Mapping[str, int]) -> int:
    """The oldest that has these opsets. A domain or version that onnx does not know asks for none."""
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid(*item) for item in imports.items()], True)


def default_attributes(schema: onnx.defs.OpSchema) -> dict[str, ir.Attr]:
    return {name: default for name in schema.attributes if (default := default_attribute(schema, name)) is not None}


def parameter_at(parameters: Sequence[_Parameter], place: int) -> _Parameter:
    """The last parameter may be variadic."""
    return parameters[min(place, len(parameters) - 1)]


@functools.cache
def type_source(op_type: str, place: int, domain: str = "") -> tuple[ir.DataType | None, int | None]:
    """The one type that an op's output can have, and the first input whose type it shares."""
    schema = standard_schema(op_type, onnx.defs.onnx_opset_version(), domain)
    if schema is None or not schema.outputs or not (output := parameter_at(schema.outputs, place)).is_homogeneous:
        return None, None
    only = next(iter(output.types)) if len(output.types) == 1 else ""
    fixed = ir.DataType[only[7:-1].upper()] if only.startswith("tensor(") else None
    return fixed, next((at for at, each in enumerate(schema.inputs) if each.type_str == output.type_str), None)


def attribute_key(attribute: ir.Attr) -> Hashable:
    """Equal for attributes that a file would hold alike. A body equals only itself."""
    kinds, value = ir.AttributeType, attribute.value
    if attribute.is_ref():
        return "reference", attribute.ref_attr_name
    if attribute.type in (kinds.FLOAT, kinds.FLOATS):
        with np.errstate(over="ignore"):
            return np.asarray(value, np.float32).tobytes()
    if attribute.type == kinds.TENSOR:
        return value.dtype, tuple(value.shape), hash(value.numpy().tobytes())
    if attribute.type in (kinds.GRAPH, kinds.INT, kinds.STRING):
        return value  # type: ignore[no-any-return]
    return tuple(value) if attribute.type in (kinds.GRAPHS, kinds.INTS, kinds.STRINGS) else repr(value)


def is_standard(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in STANDARD_OPS


@functools.cache
def known_opsets(domain: str) -> range | None:
    """The versions that onnx has of one of the standard's domains."""
    limits = onnx.defs.C.schema_version_map().get(domain)
    return range(limits[0], limits[1] + 1) if limits and any(domain == each for each, _ in STANDARD_OPS) else None


#: The domain and name of each op that onnx itself defines. The schemas that Python registers have no source file.
STANDARD_OPS = frozenset(
    (schema.domain, schema.name) for schema in onnx.defs.get_all_schemas() if schema.file.endswith((".cc", ".h"))
)
