"""Infers the outputs of one standard node that has no body: their types, their shapes, and small values.

onnx gives the types, and says whether the node is valid. The rules in `shapes` add the symbolic sizes.
"""

import contextlib
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnxferry.analysis import values
from onnxferry.analysis.constraints import Constraint
from onnxferry.analysis.forms import bound_types, by_parameter, form_problems, type_problem, unknown_attributes
from onnxferry.analysis.operands import Operands, UnknownOperandError
from onnxferry.analysis.result import (
    SMALL,
    Array,
    Shape,
    TypeAndShape,
    declared_dims,
    fixed_sizes,
    shape_text,
    small_constant,
    type_from,
    type_string,
)
from onnxferry.analysis.shapes import RULES
from onnxferry.analysis.size_checks import size_problem
from onnxferry.analysis.symbolic import Dim, Expr, never_negative
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.schemas import op_names, standard_schema

# Floats are read only where they decide a shape, or where all of a node's inputs are known.
_SHAPED_BY_FLOATS = op_names("OneHot Range Resize Upsample")
_FLOATS = frozenset(dtype for dtype in ir.DataType if dtype.is_floating_point())
# A size whose text is longer counts as unknown, so that expressions cannot grow with a model's depth.
_LONGEST_SIZE = 240
# No runtime can compute these on shapes that inference rejects. For other ops, some runtimes are more lenient.
_RIGID = op_names(
    "Add And BitwiseAnd BitwiseOr BitwiseXor Concat Div Equal Expand Greater GreaterOrEqual Less LessOrEqual MatMul "
    "Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"
)
_NOISE = re.compile(r"\[\w+Error\]|Inference error\(s\):|\(op_type:[^)]*\):|==> Context.*", re.DOTALL)


class Inferred(NamedTuple):
    """What follows for one node. With a problem, there are no contents and no constraints."""

    outputs: Sequence[TypeAndShape] = ()
    #: An array for each output, or none at all.
    contents: Sequence[Array] = ()
    constraints: Sequence[Constraint] = ()
    problems: Sequence[Diagnostic] = ()


def input_contents(node: ir.Node, known: Mapping[ir.Value, Array]) -> list[Array | None]:
    """The small inputs that bear on a node's outputs: constants, and those whose contents are `known`."""
    reads_floats = node.op_type in _SHAPED_BY_FLOATS or (
        node.op_type in values.OPS
        and all(value is None or value in known or _is_stored(value) for value in node.inputs)
    )
    contents: list[Array | None] = []
    for value in node.inputs:
        if value is None or not (value in known or _is_stored(value)):
            contents.append(None)
            continue
        is_read = value.dtype != ir.DataType.STRING and (reads_floats or value.dtype not in _FLOATS)
        contents.append(None if not is_read else known[value] if value in known else small_constant(value))
    return contents


def _is_stored(value: ir.Value) -> bool:
    producer = value.producer()
    return value.const_value is not None if producer is None else producer.op_type == "Constant"


def detached(node: ir.Node, inputs: Sequence[TypeAndShape | None]) -> ir.Node:
    """A copy of a node that belongs to no graph, and has inputs of these types and shapes."""
    made = []
    for place, typing in enumerate(inputs):
        made.append(None if typing is None else ir.Value(name=f"input{place}"))
        if typing is not None and (value := made[-1]) is not None:
            typing.apply(value)
    count = max((place + 1 for place, value in enumerate(node.outputs) if value.name), default=1)
    outputs = [ir.Value(name=f"output{place}") for place in range(count)]
    return ir.Node(node.domain, node.op_type, made, list(node.attributes.values()), outputs=outputs)


def infer_node(node: ir.Node, opset: int, contents: Sequence[Array | None]) -> Inferred:
    """From the types and shapes that its inputs have, and their `contents`. The op must exist at this opset."""
    schema = standard_schema(node.op_type, opset, node.domain)
    assert schema is not None
    unknown = list(unknown_attributes(node, schema))
    if unsound := invalid_form(node, schema):
        return Inferred(problems=[*unknown, *unsound])
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        return Inferred(problems=unknown)
    n = Operands(node, opset, contents)
    outputs = _outputs(n, schema)
    if isinstance(outputs, Diagnostic):
        types = _from_constraints(node, schema)
        # ONNX Runtime also takes a signal without its last axis, and exporters write it so.
        return Inferred(_with_rule(n, types) if node.op_type == "STFT" else types, problems=[*unknown, outputs])
    if unknown:
        return Inferred(outputs, problems=unknown)
    if wrong := type_problem(node, schema, outputs=[typing.type for typing in outputs]):
        return Inferred(outputs, problems=[wrong])
    return Inferred(outputs, _small_values(n, outputs), n.constraints)


def invalid_form(node: ir.Node, schema: OpSchema) -> list[Diagnostic]:
    """What leaves a node without a meaning: its attributes, its numbers of inputs and outputs, or else its types."""
    return list(form_problems(node, schema)) or list(filter(None, [type_problem(node, schema)]))


def _outputs(n: Operands, schema: OpSchema) -> list[TypeAndShape] | Diagnostic:
    node = n.node
    is_constant = node.op_type == "Constant" and node.attributes.keys() <= schema.attributes.keys()
    if is_constant and (tensor := constant_tensor(node.outputs[0])) is not None:
        return [TypeAndShape(ir.TensorType(tensor.dtype), tuple(tensor.shape.numpy()))]
    if not node.domain and (problem := size_problem(n)):
        return problem
    outputs = _from_onnx(n, schema)
    if isinstance(outputs, str):
        shapes = [shape for shape in n.shapes if shape is not None]
        given = f" Its inputs' shapes are {', '.join(map(shape_text, shapes[:6]))}." if shapes else ""
        rigid = node.op_type in _RIGID and not any(0 in shape for shape in shapes)
        return Diagnostic(node, f"{outputs.rstrip('.')}.{given}", "shape-mismatch" if rigid else "invalid-node")
    return _with_rule(n, outputs)


def _with_rule(n: Operands, outputs: list[TypeAndShape]) -> list[TypeAndShape]:
    if rule := RULES.get(n.node.op_type):
        # onnx lets some malformed nodes pass, such as one with too few strides.
        with contextlib.suppress(UnknownOperandError, ArithmeticError, IndexError, ValueError):
            found = rule(n)
            shapes = found if isinstance(found, list) else [found] * len(outputs)
            for place, (output, shape) in enumerate(zip(outputs, shapes, strict=False)):
                outputs[place] = TypeAndShape(output.type, _merged(shape, output.shape))
    return outputs


def _merged(own: Shape, from_onnx: Shape | None) -> Shape:
    if from_onnx is None or len(from_onnx) != len(own):
        from_onnx = (None,) * len(own)
    sizes: list[Dim] = []
    for size, other in zip(own, from_onnx, strict=True):
        if isinstance(size, Expr) and not isinstance(other, int) and len(size.text) <= _LONGEST_SIZE:
            sizes.append(never_negative(size))
        else:
            sizes.append(size if isinstance(size, int) and 0 <= size < 2**63 else other)
    return tuple(sizes)


def _small_values(n: Operands, outputs: Sequence[TypeAndShape]) -> Sequence[Array]:
    if n.node.domain or n.node.op_type not in values.OPS or not isinstance(outputs[0].type, ir.TensorType):
        return ()
    if n.node.op_type not in ("Shape", "Size") and all(array is None for array in n.contents):
        return ()
    shapes = [shape for output in outputs if (shape := fixed_sizes(output.shape)) is not None]
    if len(shapes) < len(outputs) or any(math.prod(shape) > SMALL for shape in shapes):
        return ()
    try:
        arrays = values.compute_values(n, shapes, outputs[0].type.dtype) or ()
    except (UnknownOperandError, ArithmeticError, IndexError, ValueError):
        return ()
    symbolic = (item for array in arrays if array.dtype == object for item in array.flat if isinstance(item, Expr))
    return () if any(len(size.text) > _LONGEST_SIZE for size in symbolic) else arrays


def _from_onnx(n: Operands, schema: OpSchema) -> list[TypeAndShape] | str:
    """What onnx infers, or its complaint."""
    node, bound = n.node, bound_types(n.node, schema)
    kinds = {
        value: type_string(value.type) or type_string(bound.get(parameter.type_str))
        for parameter, value in by_parameter(schema.inputs, node.inputs)
    }
    if None in kinds.values():
        return _from_constraints(node, schema)
    # onnx sees each symbolic size under a name of ours, so that nodes of the same form share an answer.
    names: dict[Dim, str] = {}
    inputs = []
    for place, (value, shape) in enumerate(zip(node.inputs, n.shapes, strict=True)):
        sizes = shape and tuple(names.setdefault(s, f"size{len(names)}") if isinstance(s, Expr) else s for s in shape)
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
    by_name = {name: size for size, name in names.items()}
    outputs = _from_constraints(node, schema) if (None, None) in answer else [TypeAndShape()] * len(answer)
    for place, (kind, shape) in enumerate(answer):
        if kind:
            found = shape and tuple(by_name.get(str(size)) if isinstance(size, Expr) else size for size in shape)
            outputs[place] = TypeAndShape(type_from(kind), found)
    return outputs


def tidy(message: object) -> str:
    """One of onnx's messages, without its tags."""
    return " ".join(_NOISE.sub("", str(message)).split())[:400]


def _serialized(array: Array | None) -> bytes | None:
    return None if array is None or array.size > SMALL else onnx.numpy_helper.from_array(array).SerializeToString()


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
    return (type_string(kind), declared_dims(ir.Value(shape=shape))) if type_string(kind) else (None, None)
