"""Reductions, running sums, and searches for the largest."""

import numpy as np
import onnx_ir as ir

from onnxferry.graph.expressions import END, reversed_along
from onnxferry.graph.number_types import whole_limits
from onnxferry.ops.whole_reductions import begun_with, extreme_exactly, reduce_exactly, running_products
from onnxferry.tensorflow.from_tf.builder import BOOL, INT32, INT64, TfBuilder
from onnxferry.tensorflow.from_tf.registry import converts


def extreme(dtype: ir.DataType, *, highest: bool) -> float:
    """What no value of the type exceeds, or falls below."""
    if dtype.is_floating_point():
        return np.inf if highest else -np.inf
    return whole_limits(dtype)[highest]


def _reduce_integers(b: TfBuilder, kind: str, x: ir.Value, axes: list[int]) -> ir.Value:
    if kind in ("Max", "Min"):
        own = ir.DataType.from_numpy(np.dtype(b.source.outputs[0].dtype.as_numpy_dtype))

        def reduce_padded(y: ir.Value, limit: int) -> ir.Value:
            # Older releases of ONNX Runtime fail on no elements, or give 0.
            for axis in axes:
                y = y if b.size(y, axis) else begun_with(b, y, axis, limit)
            return b.op(f"Reduce{kind}", y, axes=axes, keepdims=0)

        return extreme_exactly(b, f"Reduce{kind}", x, own, reduce_padded)
    if kind != "Mean":
        return b.cast(reduce_exactly(b, f"Reduce{kind}", x, axes), b.dtype(x))
    count = b.Max(b.scalar(b.product(b.sizes(x, axes))), 1)
    return b.Div(reduce_exactly(b, "ReduceSum", x, axes), count)


def _reduce_floats(b: TfBuilder, kind: str, x: ir.Value, axes: list[int], keep_dims: bool) -> ir.Value:
    if kind == "Mean" and not all(b.size(x, axis) for axis in axes):
        # The mean of nothing is NaN.
        count = b.cast(b.scalar(b.product(b.sizes(x, axes))), b.dtype(x := b.precise(x)))
        return b.Div(b.ReduceSum(x, axes=axes, keepdims=keep_dims), count)
    result = b.op(f"Reduce{kind}", x, axes=axes, keepdims=keep_dims)
    if kind in ("Max", "Min"):
        # ONNX leaves open whether NaN wins. The sum of the sizes is NaN only if one of them is.
        sizes = b.ReduceL1(x, axes=axes, keepdims=keep_dims)
        result = b.Where(b.IsNaN(sizes), sizes, result)
    return result


@converts("Sum Mean", widens=True, linear=True)
@converts("Prod Max Min", widens=True)
def reduce(b: TfBuilder, x: ir.Value, axis: ir.Value, *, keep_dims: bool) -> ir.Value:
    kind, axes = b.source.type, sorted(set(b.axes(axis, x)))
    if not axes or not b.rank(x):
        return x
    if not b.is_float(x):
        result = _reduce_integers(b, kind, x, axes)
        return b.Unsqueeze(result, axes=axes) if keep_dims else result
    if "channels_first" in x.meta and axes == list(range(1, b.rank(x) - 1)):
        result = _reduce_floats(b, kind, b.channels_first(x), [axis + 1 for axis in axes], keep_dims)
        return b.channels_last(result) if keep_dims else result
    return _reduce_floats(b, kind, x, axes, keep_dims)


@converts("All Any")
def reduce_logic(b: TfBuilder, x: ir.Value, axis: ir.Value, *, keep_dims: bool) -> ir.Value:
    axes = sorted(set(b.axes(axis, x)))
    if not axes or not b.rank(x):
        return x
    is_all = b.source.type == "All"
    found = b.cast(b.ReduceSum(b.cast(b.Not(x) if is_all else x, INT32), axes=axes, keepdims=keep_dims), BOOL)
    return b.Not(found) if is_all else found


@converts("EuclideanNorm", widens=True)
def norm(b: TfBuilder, x: ir.Value, axis: ir.Value, *, keep_dims: bool) -> ir.Value:
    if not b.is_float(x):
        b.refuse("it is converted only for floats.")
    axes = sorted(set(b.axes(axis, x)))
    return b.ReduceL2(x, axes=axes, keepdims=keep_dims) if axes else b.Abs(x)


@converts("L2Loss", widens=True)
def half_sum_of_squares(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.Mul(b.ReduceSumSquare(x, keepdims=0), 0.5)


@converts("ArgMax ArgMin", widens=True)
def place_of_extreme(b: TfBuilder, x: ir.Value, axis: ir.Value) -> ir.Value:
    (along,) = b.axes(axis, x)
    if b.is_float(x):
        # TensorFlow passes over NaN.
        x = b.Where(b.IsNaN(x), extreme(b.dtype(x), highest=b.source.type == "ArgMin"), x)
    return b.op(b.source.type, b.cast(x, INT32) if x.dtype == BOOL else x, axis=along, keepdims=0)


@converts("Cumsum", widens=True, linear=True)
def running_sum(b: TfBuilder, x: ir.Value, axis: ir.Value, *, exclusive: bool, reverse: bool) -> ir.Value:
    return b.CumSum(b.precise(x), axis, exclusive=exclusive, reverse=reverse)


@converts("Cumprod", widens=True)
def running_product(b: TfBuilder, x: ir.Value, axis: ir.Value, *, exclusive: bool, reverse: bool) -> ir.Value:
    def flipped(value: ir.Value) -> ir.Value:
        return reversed_along(b, value, [along]) if reverse else value

    (along,) = b.axes(axis, x)
    products = running_products(b, flipped(x), along)
    products = b.Slice(products, [0], [-1]) if exclusive else b.Slice(products, [1], [END])
    return flipped(b.move_axis(products, 0, along))


@converts("TopKV2", widens=True)
def top_k(b: TfBuilder, x: ir.Value, k: ir.Value, *, sorted: bool) -> list[ir.Value]:
    if not sorted:
        b.refuse("with sorted=False, TensorFlow leaves the order of the results open. Use sorted=True.")
    return list(b.outputs("TopK", 2, x, b.vector(k), axis=-1))


@converts("InTopKV2")
def in_top_k(b: TfBuilder, scores: ir.Value, targets: ir.Value, k: ir.Value) -> ir.Value:
    is_target = b.Equal(b.Unsqueeze(b.cast(targets, INT64), axes=[1]), b.count_to(b.dim(scores, 1)))

    def count(marks: ir.Value) -> ir.Value:
        return b.ReduceSum(b.cast(marks, INT64), axes=[1], keepdims=0)

    better = count(b.Greater(scores, b.ReduceSum(b.Where(is_target, scores, 0), axes=[1])))
    are_finite = b.Equal(count(b.Not(b.Less(b.Abs(scores), np.inf))), 0)
    return b.And(b.And(are_finite, b.Equal(count(is_target), 1)), b.Less(better, b.cast(k, INT64)))


@converts("LowerBound UpperBound", widens=True)
def search_sorted(b: TfBuilder, rows: ir.Value, values: ir.Value) -> ir.Value:
    """A binary search, in as many steps as the length of the rows has bits."""
    length = b.dim(rows, 1)
    rows = b.pad(rows, b.ints(0, 0), b.ints(0, 1))

    def step(_: ir.Value, low: ir.Value, high: ir.Value) -> list[ir.Value]:
        middle = b.Div(b.Add(low, high), 2)
        met = b.GatherElements(rows, middle, axis=1)
        is_after = b.Less(met, values) if b.source.type == "LowerBound" else b.Not(b.Less(values, met))
        is_after = b.And(is_after, b.Less(low, high))
        return [b.Where(is_after, b.Add(middle, 1), low), b.Where(is_after, high, middle)]

    bits = b.ReduceSum(b.cast(b.GreaterOrEqual(length, 2 ** np.arange(31)), INT64), keepdims=0)
    return b.loop(bits, [b.full(b.sizes(values), 0, INT64), b.Expand(length, b.sizes(values))], step)[0]


@converts("Unique UniqueWithCounts", widens=True)
def unique(b: TfBuilder, x: ir.Value) -> list[ir.Value]:
    keys = b.cast(x, INT64) if b.dtype(x).is_integer() or x.dtype == BOOL else x
    if b.is_float(x):
        # NaN equals nothing, and would upset the runtime's sorting: each gets a number of its own.
        is_nan = b.IsNaN(x)
        numbers = b.outputs("Unique", 3, b.Where(is_nan, 0, b.precise(x)))[2]
        keys = b.Where(is_nan, b.Sub(-1, b.count_to(b.dim(x, 0))), numbers)
    _, firsts, numbers, counts = b.outputs("Unique", 4, keys, sorted=0)
    return [b.Gather(x, firsts), numbers, counts]


@converts("NthElement", widens=True)
def nth_element(b: TfBuilder, x: ir.Value, n: ir.Value, *, reverse: bool) -> ir.Value:
    return b.Gather(b.outputs("TopK", 2, x, b.Add(b.vector(n), 1), largest=reverse)[0], np.int64(-1), axis=-1)
