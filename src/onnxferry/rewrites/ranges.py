"""Bounds on the whole numbers in a value, which tell whether a narrower type holds them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.types import dims, fixed_sizes
from onnxferry.comparison import largest_finite
from onnxferry.data import Array
from onnxferry.graph.constants import constant_array, fill_of
from onnxferry.graph.op_families import CASTS, REARRANGING, SHAPE_READERS
from onnxferry.graph.schemas import op_names

# No tensor that fits into memory has more elements.
_LARGEST_SIZE = 2**48
# Each element of the first result of these is one of the first input.
_PICKING = REARRANGING | CASTS | op_names("TopK Unique")


class Interval(NamedTuple):
    low: int
    high: int

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def is_within(self, other: "Interval") -> bool:
        return other.low <= self.low and self.high <= other.high

    def times(self, other: "Interval") -> "Interval":
        return hull(x * y for x in self for y in other)

    def summed(self, count: int) -> "Interval":
        """Bounds on a sum of so many terms, and on each partial sum."""
        return self.times(Interval(0, count))


def whole_numbers_of(dtype: ir.DataType) -> Interval:
    """The whole numbers that a type holds, without a gap."""
    if dtype == ir.DataType.BOOL:
        return Interval(0, 1)
    if dtype.is_integer():
        return Interval(int(dtype.min), int(dtype.max))
    limit = 2 ** (dtype.mantissa_bitwidth + 1)
    return Interval(-limit, limit)


def is_exact(old: ir.DataType, new: ir.DataType) -> bool:
    """Whether the new type holds every value of the old."""
    if not old.is_floating_point():
        return whole_numbers_of(old).is_within(whole_numbers_of(new))
    return (
        new.is_floating_point()
        and old.mantissa_bitwidth <= new.mantissa_bitwidth
        and old.exponent_bitwidth <= new.exponent_bitwidth
    )


def beyond_range(array: Array, dtype: ir.DataType) -> float:
    """The largest magnitude of a constant's floats, if it overflows this type or vanishes in it. Else 0.

    One weight among others may round to zero. A whole constant, such as an epsilon, may not.
    """
    largest = largest_finite(array)
    return largest if largest > float(dtype.max) or not dtype.numpy().type(largest) else 0.0


def may_be_empty(value: ir.Value | None) -> bool:
    shape = fixed_sizes(dims(value))
    return shape is None or 0 in shape


class Ranges:
    """For the tensors of bools and integers in an analysed model."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._proven: dict[ir.Value, Interval] | None = None

    def of(self, value: ir.Value) -> Interval:
        assert value.dtype is not None
        return self.proven(value) or whole_numbers_of(value.dtype)

    def proven(self, value: ir.Value) -> Interval | None:
        """None if the value may be anything. Otherwise nothing wraps in its node, not even a partial sum."""
        if self._proven is None:
            self._proven = {}
            for node in self._analysis.opsets:
                if not node.domain and node not in self._analysis.problems:
                    self._follow(node, self._proven)
        if value not in self._proven and (array := constant_array(value)) is not None and array.size:
            self._proven[value] = Interval(int(array.min()), int(array.max()))
        return self._proven.get(value)

    def _follow(self, node: ir.Node, proven: dict[ir.Value, Interval]) -> None:
        for place, value in enumerate(node.outputs):
            if _is_whole(value) and value.dtype is not None:
                array = self._analysis.array(value) if node.op_type in SHAPE_READERS else None
                found = hull([int(size) for size in array.ravel()] or [0]) if array is not None else None
                found = found or self._of_result(node, place)
                if found is not None and found.is_within(whole_numbers_of(value.dtype)):
                    proven[value] = found

    def _of_result(self, node: ir.Node, place: int) -> Interval | None:
        op, first = node.op_type, next(iter(node.inputs), None)
        if op in ("Shape", "Size", "ArgMax", "ArgMin", "NonZero") or (op in ("TopK", "Unique") and place):
            shape = fixed_sizes(dims(first))
            return Interval(0, _LARGEST_SIZE if shape is None else max(math.prod(shape), *shape, 1))
        if (fill := fill_of(node)) is not None:
            return hull([int(fill.numpy().item())])
        if first is None or not _is_whole(first):
            return None
        if op in _PICKING:
            return self.of(first)
        if not all(value is None or _is_whole(value) for value in node.inputs):
            return None
        if op == "Clip" or op == "Relu":
            bounds = [None if x is None else self.of(x) for x in node.inputs[1:]]
            least, most = [*bounds, None, None][:2]
            return clipped(self.of(first), Interval(0, 0) if op == "Relu" else least, most)
        return interval_of_result(node, [self.of(value) for value in node.inputs if value is not None])


def clipped(x: Interval, least: Interval | None, most: Interval | None) -> Interval:
    if least is not None:
        x = Interval(max(x.low, least.low), max(x.high, least.high))
    return x if most is None else Interval(min(x.low, most.low), min(x.high, most.high))


def interval_of_result(node: ir.Node, operands: list[Interval]) -> Interval | None:
    a, b = operands[0], operands[-1]
    lows, highs = [each.low for each in operands], [each.high for each in operands]
    match node.op_type:
        case "Concat":
            return hull([*lows, *highs])
        case "Where":
            return hull([*lows[1:], *highs[1:]])
        case "Range":
            return hull([*lows[:2], *highs[:2]])
        case "Max":
            return Interval(max(lows), max(highs))
        case "Min":
            return Interval(min(lows), min(highs))
        case "Add":
            return Interval(a.low + b.low, a.high + b.high)
        case "Sub":
            return Interval(a.low - b.high, a.high - b.low)
        case "Mul":
            return a.times(b)
        case "Neg":
            return Interval(-a.high, -a.low)
        case "Abs":
            return Interval(0, a.magnitude)
        case "Sign":
            return Interval(-1 if a.low < 0 else 0, 1)
        case "Div":
            return Interval(0 if min(lows) >= 0 else -a.magnitude, a.magnitude)
        case "Mod":
            return Interval(0 if min(lows) >= 0 else -b.magnitude, b.magnitude)
        case "ReduceMax" | "ReduceMin":
            # Of no elements, the result is the type's least or greatest.
            return None if may_be_empty(node.inputs[0]) else a
        case "CumSum" | "ReduceSum":
            return _sum(a, fixed_sizes(dims(node.inputs[0])))
        case "MatMul":
            shape = dims(node.inputs[0])
            return _sum(a.times(b), fixed_sizes(shape and shape[-1:]))
    return None


def _sum(term: Interval, shape: tuple[int, ...] | None) -> Interval:
    return term.summed(_LARGEST_SIZE if shape is None else math.prod(shape))


def hull(numbers: Iterable[int]) -> Interval:
    ordered = sorted(numbers)
    return Interval(ordered[0], ordered[-1])


def _is_whole(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and (
        value.type.dtype == ir.DataType.BOOL or value.type.dtype.is_integer()
    )
