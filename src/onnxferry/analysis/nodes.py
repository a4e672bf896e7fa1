"""Infers the outputs of one standard node that has no body: their types, their shapes, and small values.

onnx gives the types, and says whether the node is valid. The rules in `shapes` add the symbolic sizes.
"""

import contextlib
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx.defs import OpSchema

from onnxferry.analysis import values
from onnxferry.analysis.constraints import Constraint
from onnxferry.analysis.forms import form_problems, type_problem, unknown_attributes
from onnxferry.analysis.onnx_node import from_onnx, from_schema
from onnxferry.analysis.operands import Operands, UnknownOperandError
from onnxferry.analysis.result import SMALL, small_constant
from onnxferry.analysis.shapes import RULES
from onnxferry.analysis.size_checks import size_problem
from onnxferry.analysis.symbolic import Dim, Expr, never_negative
from onnxferry.analysis.types import Shape, TypeAndShape, dims, fixed_sizes, shape_text, type_string
from onnxferry.data import Array
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.op_families import SHAPE_READERS
from onnxferry.graph.schemas import op_names, standard_schema

# Floats are read only where they decide a shape, or where all of a node's inputs are known.
_SHAPED_BY_FLOATS = op_names("OneHot Range Resize Upsample")
_FLOATS = frozenset(dtype for dtype in ir.DataType if dtype.is_floating_point())
_PLAIN_ATTRIBUTES = frozenset(
    ir.AttributeType[kind + many] for kind in ("INT", "FLOAT", "STRING") for many in ("", "S")
)
# A size whose text is longer counts as unknown, so that expressions cannot grow with a model's depth.
_LONGEST_SIZE = 240
# No runtime can compute these on shapes that inference rejects. For other ops, some runtimes are more lenient.
_RIGID = op_names(
    "Add And BitwiseAnd BitwiseOr BitwiseXor Concat Div Equal Expand Greater GreaterOrEqual Less LessOrEqual MatMul "
    "Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"
)


class Inferred(NamedTuple):
    """What follows for one node. With a problem, there are no contents and no constraints."""

    outputs: Sequence[TypeAndShape] = ()
    #: An array for each output, or none at all.
    contents: Sequence[Array] = ()
    constraints: Sequence[Constraint] = ()
    problems: Sequence[Diagnostic] = ()


# The layers of a model repeat the same nodes on the same shapes, and a command analyses several forms of one model.
_answers: dict[Hashable, Inferred] = {}
_MOST_ANSWERS = 20_000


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
    for place, typed in enumerate(inputs):
        made.append(None if typed is None else ir.Value(name=f"input{place}"))
        if typed is not None and (value := made[-1]) is not None:
            typed.apply(value)
    count = max((place + 1 for place, value in enumerate(node.outputs) if value.name), default=1)
    outputs = [ir.Value(name=f"output{place}") for place in range(count)]
    return ir.Node(node.domain, node.op_type, made, list(node.attributes.values()), outputs=outputs)


def infer_node(node: ir.Node, opset: int, contents: Sequence[Array | None]) -> Inferred:
    """From the types and shapes that its inputs have, and their `contents`. The op must exist at this opset."""
    key = _inference_key(node, opset, contents)
    if (inferred := _answers.get(key)) is None:
        inferred = _infer(node, opset, contents)
        # A problem's message has the names of the node's own values.
        if key is not None and not inferred.problems:
            if len(_answers) >= _MOST_ANSWERS:
                _answers.clear()
            _answers[key] = inferred
    return inferred


def _infer(node: ir.Node, opset: int, contents: Sequence[Array | None]) -> Inferred:
    schema = standard_schema(node.op_type, opset, node.domain)
    assert schema is not None
    unknown = list(unknown_attributes(node, schema))
    if unsound := invalid_form(node, schema):
        return Inferred(problems=[*unknown, *unsound])
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        return Inferred(problems=unknown)
    has_no_axes = node.op_type == "Squeeze" and len(node.inputs) > 1 and dims(node.inputs[1]) == (0,)
    if has_no_axes and 1 in (fixed_sizes(dims(node.inputs[0])) or (1,)):
        # Empty axes are none to onnx's inference, and all to ONNX Runtime's kernel, which conversions follow.
        return Inferred(from_schema(node, schema), problems=unknown)
    n = Operands(node, opset, contents)
    outputs = _outputs(n, schema)
    if isinstance(outputs, Diagnostic):
        types = from_schema(node, schema)
        # ONNX Runtime also takes a signal without its last axis, and exporters write it so.
        return Inferred(_with_rule(n, types) if node.op_type == "STFT" else types, problems=[*unknown, outputs])
    if unknown:
        return Inferred(outputs, problems=unknown)
    if wrong := type_problem(node, schema, outputs=[typed.type for typed in outputs]):
        return Inferred(outputs, problems=[wrong])
    return Inferred(outputs, _small_values(n, outputs), n.constraints)


def _inference_key(node: ir.Node, opset: int, contents: Sequence[Array | None]) -> Hashable:
    """All that `infer_node` depends on, so that equal nodes can share its answer. None if they cannot."""
    parts: list[Hashable] = [node.domain, node.op_type, opset, tuple([bool(value.name) for value in node.outputs])]
    for name, attribute in node.attributes.items():
        content = attribute.value
        if node.op_type == "Constant" and attribute.type == ir.AttributeType.TENSOR and content is not None:
            content = content.dtype, content.shape.dims
        elif attribute.type not in _PLAIN_ATTRIBUTES:
            return None
        elif isinstance(content, list):
            content = tuple(content)
        parts.append((name, attribute.type, content))
    for value, array in zip(node.inputs, contents, strict=True):
        if array is None:
            elements: Hashable = None
        elif array.dtype == object:
            elements = tuple([_with_bounds(item) if isinstance(item, Expr) else repr(item) for item in array.flat])
        else:
            elements = array.tobytes()
        shape = dims(value)
        sizes = None if shape is None else tuple(map(_with_bounds, shape))
        parts.append(None if value is None else (type_string(value.type), sizes, elements))
    return tuple(parts)


def _with_bounds(size: Dim) -> Hashable:
    """Expressions are equal by their text alone."""
    return (size.text, size.low, size.high) if isinstance(size, Expr) else size


def invalid_form(node: ir.Node, schema: OpSchema) -> list[Diagnostic]:
    """What leaves a node without a meaning: its attributes, its numbers of inputs and outputs, or else its types."""
    return list(form_problems(node, schema)) or list(filter(None, [type_problem(node, schema)]))


def _outputs(n: Operands, schema: OpSchema) -> list[TypeAndShape] | Diagnostic:
    node = n.node
    is_constant = node.op_type == "Constant" and node.attributes.keys() <= schema.attributes.keys()
    if is_constant and (tensor := constant_tensor(node.outputs[0])) is not None:
        return [TypeAndShape.of_tensor(tensor)]
    if not node.domain and (problem := size_problem(n)):
        return problem
    outputs = from_onnx(n, schema)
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


def _merged(own: Shape, other: Shape | None) -> Shape:
    if other is None or len(other) != len(own):
        other = (None,) * len(own)
    sizes: list[Dim] = []
    for size, fallback in zip(own, other, strict=True):
        if isinstance(size, Expr) and not isinstance(fallback, int) and len(size.text) <= _LONGEST_SIZE:
            sizes.append(never_negative(size))
        else:
            sizes.append(size if isinstance(size, int) and 0 <= size < 2**63 else fallback)
    return tuple(sizes)


def _small_values(n: Operands, outputs: Sequence[TypeAndShape]) -> Sequence[Array]:
    if n.node.domain or n.node.op_type not in values.OPS or not isinstance(outputs[0].type, ir.TensorType):
        return ()
    if n.node.op_type not in SHAPE_READERS and all(array is None for array in n.contents):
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
