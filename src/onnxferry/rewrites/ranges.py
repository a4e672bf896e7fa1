"""Bounds on the whole numbers in a value, which tell whether a narrower type holds them."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.types import Shape, dims, fixed_sizes
from onnxferry.comparison import largest_finite
from onnxferry.data import Array
from onnxferry.graph.constants import constant_array, fill_of
from onnxferry.graph.number_types import whole_limits
from onnxferry.graph.op_attributes import gemm_order, whole_gemm_factors
from onnxferry.graph.op_families import CASTS, MOVED_INPUTS, REDUCTIONS, SHAPE_READERS
from onnxferry.graph.schemas import op_names

# No tensor that fits into memory has more elements.
_LARGEST_SIZE = 2**48
#: Each element of their first result is one of these inputs, or zero.
PICKED_INPUTS: dict[str, slice] = {
    **MOVED_INPUTS,
    **dict.fromkeys(CASTS | op_names("Dropout GlobalMaxPool MaxPool ReduceMax ReduceMin TopK Trilu Unique"), slice(1)),
    "OneHot": slice(2, 3),
    "Pad": slice(0, 3, 2),
    "ScatterND": slice(0, 3, 2),
}
_NUMBER_INPUTS = {**dict.fromkeys(REDUCTIONS | {"CumSum", "Resize"}, slice(1)), **PICKED_INPUTS, "Range": slice(2)}


class Interval(NamedTuple):
    low: int
    high: int

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def is_within(self, other: "Interval") -> bool:
        return other.low <= self.low and self.high <= other.high

    def times(self, other: "Interval") -> "Interval":
        return _hull(x * y for x in self for y in other)

    def summed(self, count: int) -> "Interval":
        """Bounds on a sum of so many terms, and on each partial sum."""
        return self.times(Interval(0, count))


class Bounded(NamedTuple):
    """What is known of a node's input."""

    #: None unless it holds whole numbers.
    interval: Interval | None
    shape: Shape | None


def whole_numbers_of(dtype: ir.DataType) -> Interval:
    """The whole numbers that a type holds, without a gap."""
    return Interval(*whole_limits(dtype))


def beyond_range(array: Array, dtype: ir.DataType) -> float:
    """The largest magnitude of a constant's floats, if it overflows this type or vanishes in it. Else 0.

    One weight among others may round to zero. A whole constant, such as an epsilon, may not.
    """
    largest = largest_finite(array)
    return largest if largest > float(dtype.max) or not dtype.numpy().type(largest) else 0.0


def may_be_empty(value: ir.Value | None) -> bool:
    return _may_be_empty(dims(value))


def _may_be_empty(shape: Shape | None) -> bool:
    sizes = fixed_sizes(shape)
    return sizes is None or 0 in sizes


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
                is_bound = not any(attribute.is_ref() for attribute in node.attributes.values())
                if is_bound and not node.domain and node not in self._analysis.problems:
                    self._follow(node, self._proven)
        if value not in self._proven and (array := constant_array(value)) is not None and array.size:
            self._proven[value] = Interval(int(array.min()), int(array.max()))
        return self._proven.get(value)

    def _follow(self, node: ir.Node, proven: dict[ir.Value, Interval]) -> None:
        for place, value in enumerate(node.outputs):
            if _is_whole(value) and value.dtype is not None:
                array = self._analysis.array(value) if node.op_type in SHAPE_READERS else None
                found = _hull([int(size) for size in array.ravel()] or [0]) if array is not None else None
                found = found or self._of_result(node, place)
                if found is not None and found.is_within(whole_numbers_of(value.dtype)):
                    proven[value] = found

    def _of_result(self, node: ir.Node, place: int) -> Interval | None:
        operands = {
            at: Bounded(self.of(x) if _is_whole(x) else None, dims(x))
            for at in number_inputs(node)
            if (x := node.inputs[at]) is not None
        }
        return interval_of_result(node, operands, dims(node.outputs[place]), place)


def number_inputs(node: ir.Node) -> range:
    """The places of the inputs that are numbers to compute with, and not shapes, axes or indices."""
    return range(len(node.inputs))[_NUMBER_INPUTS.get(node.op_type, slice(None))]


def interval_of_result(
    node: ir.Node, operands: Mapping[int, Bounded], shape: Shape | None, place: int = 0
) -> Interval | None:
    """Bounds on an output of whole numbers with this shape, and on the steps towards it, if nothing were to wrap.

    `operands` has the node's `number_inputs` by their places. None if no rule tells.
    """
    op, first = node.op_type, operands[0].shape if 0 in operands else None
    if (fill := fill_of(node)) is not None:
        return _hull([int(fill.numpy().item())])
    if op in ("ArgMax", "ArgMin"):
        return Interval(0, max(_count(first and (first[node.attributes.get_int("axis", 0)],)) - 1, 0))
    if op in ("Shape", "Size", "NonZero") or (op in ("TopK", "Unique") and place):
        return Interval(0, max(_count(first), *(fixed_sizes(first) or ()), 1))
    intervals = {at: x.interval for at, x in operands.items() if x.interval is not None}
    if not intervals or len(intervals) < len(operands) or (op == "MaxPool" and place):
        return None
    if op in ("ReduceMax", "ReduceMean", "ReduceMin") and _may_be_empty(first):
        # The result is then undefined, or the type's least or greatest.
        return None
    if op in PICKED_INPUTS or op in ("Range", "Resize"):
        return _picked(node, _hull(bound for interval in intervals.values() for bound in interval))
    if op in REDUCTIONS:
        results = 1 if _may_be_empty(shape) else _count(shape)
        return _reduced(op, intervals[0], _count(first) // results)
    return _computed(node, intervals, [x.shape for x in operands.values()])


def _picked(node: ir.Node, among: Interval) -> Interval | None:
    text = node.attributes.get_string
    match node.op_type:
        case "Pad" | "Trilu":
            return _hull([0, *among])
        case "MaxPool":
            # A window that covers padding alone gives the least number of its type, which has 8 bits.
            return Interval(0 if node.inputs[0] and node.inputs[0].dtype == ir.DataType.UINT8 else -128, among.high)
        case "ScatterND" if text("reduction") in ("add", "mul"):
            return None
        case "Resize" if text("mode", "nearest") != "nearest":
            return None
        case "Resize" if text("coordinate_transformation_mode") == "tf_crop_and_resize":
            return None
    return among


def _reduced(op: str, x: Interval, count: int) -> Interval | None:
    """Of this many elements, or of fewer."""
    match op:
        case "ReduceMean" | "ReduceSum":
            return x.summed(count)
        case "ReduceL1":
            return Interval(0, x.magnitude).summed(count)
        case "ReduceL2" | "ReduceSumSquare":
            return Interval(0, x.magnitude**2).summed(count)
        case "ReduceProd":
            return _power(x, count)
    return None


def _computed(node: ir.Node, operands: Mapping[int, Interval], shapes: list[Shape | None]) -> Interval | None:
    a, b, shape = operands[0], operands.get(1, operands[0]), shapes[0]
    lows, highs = zip(*operands.values(), strict=True)
    match node.op_type:
        case "Max":
            return Interval(max(lows), max(highs))
        case "Min":
            return Interval(min(lows), min(highs))
        case "Relu":
            return Interval(*(max(bound, 0) for bound in a))
        case "Clip":
            raised = Interval(*map(max, a, b))
            return Interval(*map(min, raised, operands.get(2, raised)))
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
        case "Pow":
            return None if may_be_infinite_power(a, b) else _power(a, b.high)
        case "CumSum":
            return a.summed(max(fixed_sizes(shape) or [_LARGEST_SIZE]))
        case "MatMul":
            return a.times(b).summed(_count(shape and shape[-1:]))
        case "Einsum":
            return functools.reduce(Interval.times, operands.values()).summed(math.prod(map(_count, shapes)))
        case "Gemm":
            if (factors := whole_gemm_factors(node)) is None:
                return None
            alpha, beta = factors
            inner = shape and (shape[gemm_order(node.attributes.get_int("transA"), len(shape))[-1]],)
            total = a.times(b).summed(_count(inner))
            addends = [0, *(beta * y for y in operands.get(2, ()))]
            return _hull([*total, *(alpha * x + y for x in total for y in addends)])
    return None


def may_be_infinite_power(base: Interval, exponent: Interval) -> bool:
    return exponent.low < 0 and base.low <= 0 <= base.high


def _power(base: Interval, exponent: int) -> Interval:
    """With this exponent, or a lesser one. Past 64, the power of any base but 0 and 1 fits no type anyway."""
    largest = max(base.magnitude, 1) ** min(max(exponent, 0), 64)
    return Interval(0 if base.low >= 0 else -largest, largest)


def _count(shape: Shape | None) -> int:
    """How many elements there can be."""
    sizes = fixed_sizes(shape)
    return _LARGEST_SIZE if sizes is None else math.prod(sizes)


def _hull(numbers: Iterable[int]) -> Interval:
    ordered = sorted(numbers)
    return Interval(ordered[0], ordered[-1])


def _is_whole(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and (
        value.type.dtype == ir.DataType.BOOL or value.type.dtype.is_integer()
    )
