"""Asks onnx for the types and fixed sizes of one node's outputs, and whether the node is valid."""

import functools
import re
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnxferry.analysis.forms import bound_types, by_parameter
from onnxferry.analysis.operands import Operands
from onnxferry.analysis.result import SMALL
from onnxferry.analysis.symbolic import Expr, symbol
from onnxferry.analysis.types import TypeAndShape, declared_dims, type_from, type_string
from onnxferry.data import Array
from onnxferry.errors import one_line
from onnxferry.graph.schemas import ONNX_ERRORS

_NOISE = re.compile(r"\[\w+Error\]|Inference error\(s\):|\(op_type:[^)]*\):|==> Context.*", re.DOTALL)


def from_onnx(n: Operands, schema: OpSchema) -> list[TypeAndShape] | str:
    """What onnx infers, or its complaint."""
    node, bound = n.node, bound_types(n.node, schema)
    kinds = {
        value: type_string(value.type) or type_string(bound.get(parameter.type_str))
        for parameter, value in by_parameter(schema.inputs, node.inputs)
    }
    if None in kinds.values():
        return from_schema(node, schema)
    # onnx sees each symbolic size under a name of ours, so that nodes of the same form share an answer.
    stand_ins: dict[Expr, Expr] = {}
    inputs = []
    for place, (value, shape) in enumerate(zip(node.inputs, n.shapes, strict=True)):
        sizes = shape and tuple(
            stand_ins.setdefault(size, symbol(f"size{len(stand_ins)}")) if isinstance(size, Expr) else size
            for size in shape
        )
        inputs.append(value and (kinds[value], sizes, _serialized(n.array(place))))
    known = schema.attributes if node.attributes else {}
    attributes = [ir.serde.serialize_attribute(item) for name, item in node.attributes.items() if name in known]
    answer = _ask_onnx(
        schema,
        n.opset,
        tuple(attribute.SerializeToString() for attribute in attributes),
        tuple(inputs),
        tuple(bool(value.name) for value in node.outputs),
    )
    if isinstance(answer, str):
        return answer
    originals = {stand_in: size for size, stand_in in stand_ins.items()}
    outputs = from_schema(node, schema) if (None, None) in answer else [TypeAndShape()] * len(answer)
    for place, (kind, shape) in enumerate(answer):
        if kind:
            found = shape and tuple(originals.get(size) if isinstance(size, Expr) else size for size in shape)
            outputs[place] = TypeAndShape(type_from(kind), found)
    return outputs


def tidy(message: object) -> str:
    """One of onnx's messages, without its tags."""
    return one_line(_NOISE.sub("", str(message)), 400)


def _serialized(array: Array | None) -> bytes | None:
    return None if array is None or array.size > SMALL else onnx.numpy_helper.from_array(array).SerializeToString()


def from_schema(node: ir.Node, schema: OpSchema) -> list[TypeAndShape]:
    """The types that the schema alone settles."""
    if (node.domain, node.op_type) == ("", "Cast") and (to := node.attributes["to"].value) in set(ir.DataType) - {
        ir.DataType.UNDEFINED
    }:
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
    """Each output's type string and its shape, or the complaint. The layers of a model repeat their questions."""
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
    except ONNX_ERRORS as error:
        return tidy(error)
    return tuple(_read(found.get(name, onnx.TypeProto())) for name in node.output)


def type_proto(typed: TypeAndShape) -> onnx.TypeProto:
    value = ir.Value(name="value")
    typed.apply(value)
    return ir.serde.serialize_value(value).type


def _read(proto: onnx.TypeProto) -> tuple[Any, Any]:
    try:
        kind = ir.serde.deserialize_type_proto_for_type(proto)
        shape = ir.serde.deserialize_type_proto_for_shape(proto)
    except (ir.serde.SerdeError, NotImplementedError):
        # onnx-ir has no type for maps.
        return None, None
    return (type_string(kind), declared_dims(ir.Value(shape=shape))) if type_string(kind) else (None, None)
