"""Infers the outputs of one standard node that has no body."""

import functools
import re
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnxferry.analysis.forms import bound_types, by_parameter
from onnxferry.analysis.result import Analysis, TypeAndShape, dims, shape_text, type_from, type_string
from onnxferry.analysis.sizes import computed_shape, size_problem
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.schemas import op_names

# No runtime can compute these on shapes that inference rejects. For other ops, some runtimes are more lenient.
_RIGID = op_names(
    "Add And BitwiseAnd BitwiseOr BitwiseXor Concat Div Equal Expand Greater GreaterOrEqual Less LessOrEqual MatMul "
    "Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"
)
_NOISE = re.compile(r"\[\w+Error\]|Inference error\(s\):|\(op_type:[^)]*\):|==> Context.*", re.DOTALL)


def infer_outputs(node: ir.Node, schema: OpSchema, opset: int, facts: Analysis) -> list[TypeAndShape]:
    """For a node whose form is sound. A problem is noted, and leaves the outputs unknown."""
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        return []
    if node.op_type == "Constant" and (tensor := constant_tensor(node.outputs[0])) is not None:
        return [TypeAndShape(ir.TensorType(tensor.dtype), tuple(tensor.shape.numpy()))]
    if problem := size_problem(node, facts):
        facts.note(node, *problem)
        return _from_constraints(node, schema)
    bound = bound_types(node, schema)
    kinds = {
        v: type_string(v.type) or type_string(bound.get(p.type_str))
        for p, v in by_parameter(schema.inputs, node.inputs)
    }
    if None in kinds.values():
        return _from_constraints(node, schema)
    known = schema.attributes if node.attributes else {}
    attributes = [ir.serde.serialize_attribute(item) for name, item in node.attributes.items() if name in known]
    inferred = _ask_onnx(
        schema,
        opset,
        tuple(attribute.SerializeToString() for attribute in attributes),
        tuple(value and (kinds[value], dims(value), _data(value, facts)) for value in node.inputs),
        tuple(bool(value.name) for value in node.outputs),
    )
    if isinstance(inferred, str):
        shapes = [shape for value in node.inputs if (shape := dims(value)) is not None]
        given = f" Its inputs' shapes are {', '.join(map(shape_text, shapes[:6]))}." if shapes else ""
        rigid = node.op_type in _RIGID and not any(0 in shape for shape in shapes)
        facts.note(node, "shape-mismatch" if rigid else "invalid-node", f"{inferred.rstrip('.')}.{given}")
        return _from_constraints(node, schema)
    pairs = zip(inferred, _from_constraints(node, schema) if (None, None) in inferred else inferred, strict=True)
    results = [
        TypeAndShape(type_from(found[0]), found[1]) if found[0] else TypeAndShape(*other) for found, other in pairs
    ]
    if (shape := computed_shape(node, facts)) is not None:
        fixed = results[0].shape if results[0].shape is not None else shape
        merged = (a if isinstance(a, int) or b is None else b for a, b in zip(fixed, shape, strict=False))
        results[0] = TypeAndShape(results[0].type, tuple(merged))
    return results


def tidy(message: object) -> str:
    """One of onnx's messages, without its tags."""
    return " ".join(_NOISE.sub("", str(message)).split())[:400]


def _data(value: ir.Value, facts: Analysis) -> bytes | None:
    array = None if value.dtype == ir.DataType.STRING else facts.array(value)
    return None if array is None else onnx.numpy_helper.from_array(array).SerializeToString()


def _from_constraints(node: ir.Node, schema: OpSchema) -> list[TypeAndShape]:
    """The types that the schema alone settles."""
    if node.op_type == "Cast" and (to := node.attributes["to"].value) in set(ir.DataType) - {ir.DataType.UNDEFINED}:
        return [TypeAndShape(ir.TensorType(ir.DataType(to)))]
    bound, results = bound_types(node, schema), []
    for parameter, _ in by_parameter(schema.outputs, node.outputs):
        only = next(iter(parameter.types)) if len(parameter.types) == 1 else "map"
        results.append(TypeAndShape(bound.get(parameter.type_str) or (None if "map" in only else type_from(only))))
    return results


@functools.lru_cache(maxsize=4096)
def _ask_onnx(
    schema: OpSchema, opset: int, attributes: tuple[bytes, ...], inputs: tuple[Any, ...], outputs: tuple[bool, ...]
) -> tuple[Any, ...] | str:
    """Each output's spelled type and its shape, or the complaint. The layers of a model repeat their questions."""
    node = onnx.NodeProto(op_type=schema.name, domain=schema.domain)
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    node.input.extend(f"input{place}" if given else "" for place, given in enumerate(inputs))
    node.output.extend(f"output{place}" if wanted else "" for place, wanted in enumerate(outputs))
    types, data = {}, {}
    for name, given in zip(node.input, inputs, strict=True):
        if given:
            types[name] = type_proto(TypeAndShape(type_from(given[0]), given[1]))
            data.update({name: onnx.TensorProto.FromString(given[2])} if given[2] else {})
    imports = [
        onnx.helper.make_opsetid(*item) for item in {"": onnx.defs.onnx_opset_version(), schema.domain: opset}.items()
    ]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
        if not found and not schema.has_type_and_shape_inference_function and schema.has_function:  # type: ignore[attr-defined]
            given_types = [types.get(name, onnx.TypeProto()) for name in node.input]
            results = onnx.shape_inference.infer_function_output_types(
                schema.function_body,
                given_types,
                node.attribute,
            )
            found = dict(zip(node.output, results, strict=False))
    except (
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        ValueError,
        RuntimeError,
        IndexError,
    ) as error:
        return tidy(error)
    return tuple(_read(found.get(name, onnx.TypeProto())) for name in node.output)


def type_proto(typing: TypeAndShape) -> onnx.TypeProto:
    value = ir.Value(name="value")
    typing.apply(value)
    return ir.serde.serialize_value(value).type


def _read(proto: onnx.TypeProto) -> tuple[Any, Any]:
    try:
        kind = ir.serde.deserialize_type_proto_for_type(proto)
        shape = ir.serde.deserialize_type_proto_for_shape(proto)
    except (ir.serde.SerdeError, NotImplementedError):
        # onnx-ir has no type for maps.
        return None, None
    return (type_string(kind), dims(ir.Value(shape=shape))) if type_string(kind) else (None, None)
