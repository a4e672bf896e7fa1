"""Computes the ops of shape arithmetic with NumPy: those that move elements, and those whose result is exact.

A tensor that is only partly known is an array of objects, each a number, a symbolic size or None.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.analysis import symbolic
from onnxferry.analysis.operands import HIGHEST_RANK, Operands, as_size
from onnxferry.analysis.shapes import product
from onnxferry.analysis.slices import slice_range, slices
from onnxferry.analysis.symbolic import Dim, Expr, Size, always_at_least
from onnxferry.analysis.types import fixed_sizes
from onnxferry.data import Array, is_native
from onnxferry.graph.constants import fill_of
from onnxferry.graph.op_families import CASTS, RESHAPING, SHAPE_READERS
from onnxferry.graph.schemas import op_names

# Types that hold a size exactly.
_SIZE_TYPES = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)


def compute_values(n: Operands, shapes: Sequence[tuple[int, ...]], dtype: ir.DataType) -> list[Array] | None:
    """The outputs of a valid node, given their shapes and type. None if they do not follow.

    Raises:
        ArithmeticError, IndexError, ValueError: The node fails on these values.
    """
    if n.node.op_type not in OPS or "broadcast" in n.node.attributes or dtype == ir.DataType.STRING:
        return None
    inputs = [_contents(n, place) for place in range(len(n.shapes))]
    with np.errstate(all="ignore"):
        if n.node.op_type == "Split":
            axis = n.attribute("axis", 0)
            ends = np.cumsum([shape[axis] for shape in shapes[:-1]], dtype=np.int64)
            results = [None] if inputs[0] is None else list(np.split(inputs[0], ends, axis))
        else:
            results = [_compute(n, inputs, shapes[0], dtype)]
        typed = [None if result is None else _typed(np.asarray(result), dtype) for result in results]
    arrays = [array.reshape(shape) for array, shape in zip(typed, shapes, strict=True) if array is not None]
    return arrays if len(arrays) == len(shapes) else None


def _contents(n: Operands, place: int) -> Array | None:
    """An input of which only the shape is known may still be joined with known sizes."""
    value, shape = n.node.inputs[place], fixed_sizes(n.shapes[place])
    if value is None or value.dtype == ir.DataType.STRING:
        return None
    if (
        n.contents[place] is None
        and shape is not None
        and math.prod(shape) <= HIGHEST_RANK
        and value.dtype in _SIZE_TYPES
    ):
        return np.full(shape, None, object)
    return n.contents[place]


def _typed(array: Array, dtype: ir.DataType) -> Array | None:
    if array.dtype != object:
        return array.astype(dtype.numpy(), copy=False)
    items = array.ravel().tolist()
    if dtype == ir.DataType.BOOL:
        items = [None if isinstance(item, Expr) else item for item in items]
    elif dtype.is_integer():
        items = [
            item if not isinstance(item, int | float) or dtype.min <= item < dtype.max + 1 else None for item in items
        ]
    if not any(item is None or isinstance(item, Expr) for item in items):
        return np.array(items, object).astype(dtype.numpy())
    if dtype not in _SIZE_TYPES or all(item is None for item in items):
        return None
    exact = np.dtype(dtype.numpy()).type
    return np.array([item if item is None or isinstance(item, Expr) else exact(item).item() for item in items], object)


def _compute(n: Operands, inputs: Sequence[Any], shape: tuple[int, ...], dtype: ir.DataType) -> Any:
    op, x = n.node.op_type, inputs[0]
    if op in SHAPE_READERS:
        if (sizes := n.shapes[0]) is None:
            return None
        return np.array(sizes[n.attribute("start") : n.attribute("end")] if op == "Shape" else product(sizes), object)
    if (fill := fill_of(n.node)) is not None:
        return np.full(shape, fill.numpy().reshape(()), dtype.numpy())
    if x is None:
        return None
    if op in RESHAPING:
        return x
    if op in CASTS:
        return x if is_plain_cast(x, dtype) else None
    if op == "Expand":
        return np.broadcast_to(x, shape).copy()
    if op == "Transpose":
        return x.transpose(n.attribute("perm"))
    if op == "Slice":
        for axis, start, end, step in slices(n, x.ndim):
            if (indices := slice_range(x.shape[axis], start, end, step)) is None:
                return None
            x = x.take(np.arange(indices.start, indices.stop, indices.step), axis)
        return x
    if op in _REDUCTIONS:
        if x.size == math.prod(shape) or math.prod(shape) != 1 or not x.size or not dtype.is_integer():
            return x if x.size == math.prod(shape) and not dtype.is_floating_point() else None
        join = functools.partial(_element, _REDUCTIONS[op], dtype)
        return np.array(functools.reduce(join, x.ravel().tolist()), object)
    if any(item is None for item in inputs):
        return None
    if op == "Gather":
        return None if inputs[1].dtype == object else np.array(x.take(inputs[1], n.attribute("axis", 0)), x.dtype)
    if op == "Concat":
        return np.concatenate(inputs, n.attribute("axis", 1))
    if op == "Range":
        numbers = dtype.is_integer() and all(item.dtype != object for item in inputs)
        return x.reshape(()) + np.arange(shape[0]) * inputs[2].reshape(()) if numbers else None
    if any(item.dtype == object for item in inputs):
        each = np.frompyfunc(functools.partial(_element, op, dtype), len(inputs), 1)
        return np.array(each(*(item.astype(object) for item in inputs)), object)
    return _ELEMENTWISE[op](*inputs) if all(map(_is_native_number, (item.dtype for item in inputs))) else None


def _is_native_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and is_native(dtype)


def is_plain_cast(x: Array, dtype: ir.DataType) -> bool:
    """Whether NumPy casts these elements as the standard does."""
    if x.dtype == object:
        return True
    if not _is_native_number(x.dtype) or not _is_native_number(dtype.numpy()):
        return False
    if x.dtype.kind == "f" and dtype.is_integer() and x.size:
        # The standard leaves open what becomes of a float that the integer type cannot hold.
        return bool(dtype.min <= x.min().item() and x.max().item() < dtype.max + 1)
    return True


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    if not b.all():
        raise ZeroDivisionError
    return (a - np.fmod(a, b)) // b


def _element(op: str, dtype: ir.DataType, *items: Any) -> Any:
    """One element of an op's result, from elements that may be symbolic or unknown."""
    if op == "Where":
        test, yes, no = items
        return None if test is None and yes != no else yes if test else no
    sizes = [size for size in map(as_size, items) if size is not None]
    if len(sizes) < len(items) or op not in _SYMBOLIC or (op == "Div" and not dtype.is_integer()):
        return None
    return _SYMBOLIC[op](*sizes)


def _truncated_quotient(a: Size, b: Size) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return a // b if always_at_least(a, 0) and always_at_least(b, 0) else symbolic.exact_quotient(a, b)


def _at_least(a: Size, b: Size) -> bool | None:
    return True if always_at_least(a, b) else False if always_at_least(b, a + 1) else None


def _equal(a: Size, b: Size) -> bool | None:
    return True if a == b else False if always_at_least(a, b + 1) or always_at_least(b, a + 1) else None


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Neg": np.negative,
    "Abs": np.abs,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sqrt": np.sqrt,
    "Min": lambda *items: functools.reduce(np.minimum, items),
    "Max": lambda *items: functools.reduce(np.maximum, items),
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    "Where": np.where,
}
_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _truncated_quotient,
    "Neg": operator.neg,
    "Abs": lambda a: symbolic.maximum(a, -a),
    "Floor": lambda a: a,
    "Ceil": lambda a: a,
    "Min": lambda *items: functools.reduce(symbolic.minimum, items),
    "Max": lambda *items: functools.reduce(symbolic.maximum, items),
    "Equal": _equal,
    "Less": lambda a, b: _at_least(b, a + 1),
    "LessOrEqual": lambda a, b: _at_least(b, a),
    "Greater": lambda a, b: _at_least(a, b + 1),
    "GreaterOrEqual": _at_least,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Not": operator.not_,
}
_REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMin": "Min", "ReduceMax": "Max"}

#: The ops that `compute_values` knows.
OPS = frozenset(
    {*RESHAPING, *_ELEMENTWISE, *_REDUCTIONS}
    | op_names("Cast CastLike Concat ConstantOfShape Expand Gather Range Shape Size Slice Split Transpose")
)
