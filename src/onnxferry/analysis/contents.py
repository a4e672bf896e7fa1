"""Follows the small integer tensors that describe shapes. An element may be known, a size's name, or unknown."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.result import SMALL, Analysis, dims

_Array = NDArray[Any]
_ELEMENTWISE: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "Neg": operator.neg,
    "Min": lambda *items: min(items),
    "Max": lambda *items: max(items),
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Not": operator.not_,
}
_RESHAPING = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")


def follow_contents(node: ir.Node, facts: Analysis) -> None:
    """Records what a sound standard node's output holds, if that follows."""
    output = node.outputs[0]
    shape, dtype = dims(output), output.dtype if isinstance(output.type, ir.TensorType) else None
    if not _is_whole(dtype) or shape is None or "broadcast" in node.attributes:
        return
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < len(shape) or math.prod(sizes) > SMALL:
        return
    try:
        if (result := _compute(node, [contents_of(value, facts) for value in node.inputs], sizes, facts)) is None:
            return
        items = [_fitted(item, dtype) for item in np.asarray(result, object).flat]
        facts.contents[output] = np.array(items, object).reshape(sizes)
    except (ValueError, TypeError, IndexError, ZeroDivisionError):
        # The node fails on these values, or one that it needs is unknown.
        return


def contents_of(value: ir.Value | None, facts: Analysis) -> _Array | None:
    if value is None or value in facts.contents:
        return None if value is None else facts.contents[value]
    array = facts.array(value) if isinstance(value.type, ir.TensorType) and _is_whole(value.dtype) else None
    return None if array is None else array.astype(object)


def _is_whole(dtype: ir.DataType | None) -> bool:
    return dtype in (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)


def _fitted(item: Any, dtype: Any) -> Any:
    if dtype == ir.DataType.BOOL:
        return bool(item) if isinstance(item, int) else None
    if not isinstance(item, int):
        return item
    return int(item) if dtype.min <= item <= dtype.max else None


def _compute(node: ir.Node, inputs: Sequence[Any], shape: list[int], facts: Analysis) -> Any:
    op, get = node.op_type, node.attributes
    if op in ("Shape", "Size"):
        if (sizes := dims(node.inputs[0])) is None:
            return None
        if op == "Shape":
            return sizes[get.get_int("start", 0) : get.get_int("end", len(sizes))]
        return _product(sizes)
    if op == "ConstantOfShape" and (value := get.get_tensor("value")) is not None:
        return np.full(shape, value.numpy().item(), object)
    if not inputs or inputs[0] is None:
        return None
    if op in (*_RESHAPING, "Cast"):
        return inputs[0]
    if op == "ReduceProd" and math.prod(shape) == 1:
        return _product(list(inputs[0].flat))
    if op == "Slice":
        return _slice(node, inputs[0], facts)
    if any(item is None for item in inputs):
        return None
    if op == "Gather":
        return np.take(inputs[0], inputs[1].astype(np.int64), get.get_int("axis", 0))
    if op == "Concat":
        return np.concatenate(inputs, get.get_int("axis", 1))
    if op == "Where":
        return np.frompyfunc(lambda test, a, b: None if test is None else a if test else b, 3, 1)(*inputs)
    if op in _ELEMENTWISE:
        return np.frompyfunc(lambda *items: _element(op, items), len(inputs), 1)(*inputs)
    return None


def _element(op: str, items: Sequence[Any]) -> Any:
    if all(isinstance(item, int) for item in items):
        return _ELEMENTWISE[op](*items)
    # A size is never negative, which is how exporters test a shape for -1.
    negative = any(isinstance(item, int) and item < 0 for item in items)
    return False if op == "Equal" and negative and any(isinstance(item, str) for item in items) else None


def _product(items: Sequence[Any]) -> int | None:
    return math.prod(items) if all(isinstance(item, int) for item in items) else None


def _slice(node: ir.Node, data: _Array, facts: Analysis) -> _Array | None:
    if len(node.inputs) == 1:
        (start,), (end,), step = node.attributes["starts"].as_ints(), node.attributes["ends"].as_ints(), 1
    else:
        start, end = map(facts.scalar, node.inputs[1:3])
        step = facts.scalar(node.inputs[4]) if any(node.inputs[4:]) else 1
    return None if data.ndim != 1 or None in (start, end, step) else data[start:end:step]
