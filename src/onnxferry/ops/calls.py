"""Validates a node against its op's declaration, and calls the op's kernel and body for it."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.forms import form_problems, type_problem, unknown_attributes
from onnxferry.analysis.onnx_node import from_schema
from onnxferry.data import Array, as_array
from onnxferry.errors import OnnxferryError, listed
from onnxferry.graph.schemas import parameter_at
from onnxferry.graph.tensors import element_type
from onnxferry.ops.body import Body, NewerOpsetNeededError
from onnxferry.ops.declared_schema import declared_schema
from onnxferry.ops.definition import FormError, Node, Op
from onnxferry.ops.plugins import describe_failure

_T = TypeVar("_T")
_schema = functools.lru_cache(maxsize=256)(declared_schema)


def bind(op: Op, node: ir.Node) -> Node:
    """The node as the op's functions see it. Raises FormError if it breaks the declaration."""
    schema = _schema(op)
    # A newer release of the op may have more optional inputs and outputs.
    problems = chain(unknown_attributes(node, schema), form_problems(node, schema, with_spare_places=True))
    if problem := next(problems, None) or type_problem(node, schema):
        raise FormError(problem.message)
    attributes = {name: declared.default for name, declared in op.attributes.items()}
    for name in attributes.keys() & node.attributes.keys():
        if (attribute := node.attributes[name]).is_ref():
            raise FormError(f"attribute {name}: its value depends on the caller of the function.")
        value = attribute.value.numpy() if attribute.type == ir.AttributeType.TENSOR else attribute.value
        attributes[name] = list(value) if isinstance(value, tuple) else value
    outputs = [bool(value.name) for value in node.outputs]
    return Node(attributes, outputs, node.domain, node.op_type, node)


def implied_types(op: Op, node: ir.Node) -> list[ir.DataType | None]:
    """The type of each output, where the declaration and the inputs' types settle it."""
    return [typed.type and typed.type.dtype for typed in from_schema(node, _schema(op))]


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
    sides = (tuple(None if array is None else element_type(array) for array in side) for side in (inputs, outputs))
    if cause := _type_fault(op, *sides):
        raise FormError(cause)


@functools.lru_cache(maxsize=256)
def _type_fault(op: Op, inputs: Sequence[ir.DataType | None], outputs: Sequence[ir.DataType | None]) -> str | None:
    taken = [None if dtype is None else ir.val(f"input{place}", dtype) for place, dtype in enumerate(inputs)]
    node = ir.Node(op.domain, op.name, taken, num_outputs=len(outputs))
    if problem := type_problem(node, _schema(op)):
        return problem.message
    for place, (given, implied) in enumerate(zip(outputs, implied_types(op, node), strict=False)):
        parameter = parameter_at(op.outputs, place)
        allowed = [implied] if implied else op.allowed_types(parameter)
        if given is not None and given not in allowed:
            names = listed(each.name.lower() for each in allowed)
            return f"output {parameter.name}: the op's kernel gives {given.name.lower()}, but it must be {names}."
    return None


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
