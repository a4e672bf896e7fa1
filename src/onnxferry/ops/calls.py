"""Validates a node against its op's declaration, and calls the op's kernel and body for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array, as_array
from onnxferry.errors import OnnxferryError, did_you_mean, listed
from onnxferry.graph.schemas import parameter_at
from onnxferry.graph.tensors import element_type
from onnxferry.ops.body import Body, NewerOpsetNeededError
from onnxferry.ops.definition import FormError, Node, Op, Parameter
from onnxferry.ops.plugins import describe_failure

_T = TypeVar("_T")


def bind(op: Op, node: ir.Node) -> Node:
    """The node as the op's functions see it. Raises FormError if it breaks the declaration."""
    attributes = {name: declared.default for name, declared in op.attributes.items()}
    for name, attribute in node.attributes.items():
        if name not in op.attributes:
            raise FormError(f"attribute {name}: the definition has no such attribute.{did_you_mean(name, attributes)}")
        if attribute.is_ref():
            raise FormError(f"attribute {name}: its value depends on the caller of the function.")
        wanted = op.attributes[name].onnx_type
        if attribute.type != wanted:
            raise FormError(f"attribute {name}: it is of type {attribute.type.name}, but must be {wanted.name}.")
        value = attribute.value
        if wanted == ir.AttributeType.TENSOR:
            value = value.numpy()
        attributes[name] = list(value) if isinstance(value, tuple) else value
    for name, declared in op.attributes.items():
        if declared.required and name not in node.attributes:
            raise FormError(f"attribute {name}: it is required.")
    outputs = [bool(value.name) for value in node.outputs]
    _check_count("input", op.inputs, [value is not None for value in node.inputs])
    _check_count("output", op.outputs, outputs)
    bound_types(op, [None if value is None else value.dtype for value in node.inputs])
    return Node(attributes, outputs, node.domain, node.op_type, node)


def bound_types(op: Op, dtypes: Sequence[ir.DataType | None]) -> dict[str, ir.DataType]:
    """What each type variable stands for, given the inputs' types."""
    bound: dict[str, ir.DataType] = {}
    for place, dtype in enumerate(dtypes):
        if dtype is None:
            continue
        parameter = parameter_at(op.inputs, place)
        allowed = op.allowed_types(parameter)
        if dtype in allowed and not parameter.variadic:
            allowed = (bound.setdefault(parameter.type, dtype),)
        if dtype not in allowed:
            names = listed(each.name.lower() for each in allowed)
            raise FormError(f"input {parameter.name}: it is of type {dtype.name.lower()}, but must be {names}.")
    return bound


def arguments(op: Op, inputs: Sequence[_T | None]) -> list[_T | None]:
    """One argument for each declared input."""
    fixed = sum(not parameter.variadic for parameter in op.inputs)
    given = list(inputs) if fixed < len(op.inputs) else list(inputs[:fixed])
    return given + [None] * (fixed - len(given))


def results(op: Op, node: Node, returned: Any, part: str, kind: type = object) -> list[Any]:
    """What one of the op's functions returned, as one item for each of the node's outputs."""
    items = list(returned) if isinstance(returned, list | tuple) else [returned]
    items += [None] * (len(node.outputs) - len(items))
    for place, wanted in enumerate(node.outputs):
        if wanted and items[place] is None:
            raise FormError(f"output {parameter_at(op.outputs, place).name}: the op's {part} does not give it.")
        if wanted and not isinstance(items[place], kind):
            given, name = type(items[place]).__name__, parameter_at(op.outputs, place).name
            raise FormError(f"output {name}: the op's {part} gives a {given}, but must give a {kind.__name__}.")
    return [item if wanted else None for item, wanted in zip(items, node.outputs, strict=False)]


@contextmanager
def guarded(part: str) -> Iterator[None]:
    """Turns a failure inside one of an op's functions into a refusal of the node."""
    try:
        yield
    except (OnnxferryError, NewerOpsetNeededError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise FormError(f"the op's {part} fails on it: {describe_failure(error)}.") from error


def run_kernel(op: Op, node: Node, inputs: Sequence[Array | None]) -> list[Array | None]:
    if op.kernel_function is None:
        raise FormError("the op has no kernel.")
    with np.errstate(all="ignore"), guarded("kernel"):
        returned = op.kernel_function(node, *arguments(op, [_read_only(array) for array in inputs]))
    return [None if item is None else as_array(item) for item in results(op, node, returned, "kernel")]


def check_types(op: Op, inputs: Sequence[Array | None], outputs: Sequence[Array | None]) -> None:
    """Validates the arrays that a kernel took and gave against the declaration."""
    bound = bound_types(op, [None if array is None else element_type(array) for array in inputs])
    for place, array in enumerate(outputs):
        parameter = parameter_at(op.outputs, place)
        allowed = [bound[parameter.type]] if parameter.type in bound else op.allowed_types(parameter)
        if array is not None and element_type(array) not in allowed:
            names = listed(each.name.lower() for each in allowed)
            given = element_type(array).name.lower()
            raise FormError(f"output {parameter.name}: the op's kernel gives {given}, but it must be {names}.")


def build_body(op: Op, node: Node, inputs: Sequence[ir.Value | None], b: Body) -> list[ir.Value | None]:
    """Builds the body in `b`. Each output that is wanted is a value of its own, made by one of `b`'s nodes."""
    if op.body_function is None:
        raise FormError("the op has no body in standard ops.")
    with guarded("body"):
        returned = results(op, node, op.body_function(b, node, *arguments(op, inputs)), "body", ir.Value)
    made = iter(b.as_outputs(filter(None, returned)))
    return [value and next(made) for value in returned]


def _read_only(array: Array | None) -> Array | None:
    if array is None:
        return None
    view = array.view()
    view.flags.writeable = False
    return view


def _check_count(kind: str, parameters: Sequence[Parameter], present: Sequence[bool]) -> None:
    if any(present[len(parameters) :]) and not (parameters and parameters[-1].variadic):
        raise FormError(f"it has {len(present)} {kind}s, but the definition has at most {len(parameters)}.")
    for place, parameter in enumerate(parameters):
        if not parameter.optional and not any(present[place : place + 1]):
            raise FormError(f"{kind} {parameter.name}: it is required.")
