"""Scatters, segments and counts."""

import numpy as np
import onnx_ir as ir

from onnxferry.tensorflow.from_tf.builder import INT64, TfBuilder
from onnxferry.tensorflow.from_tf.registry import converts

_REDUCTIONS = {"Update": "none", "Add": "add", "Sub": "add", "Sum": "add", "Mean": "add", "SqrtN": "add"}
_REDUCTIONS |= {"Prod": "mul", "Mul": "mul", "Max": "max", "Min": "min"}


def scatter_rows(b: TfBuilder, x: ir.Value, rows: ir.Value, updates: ir.Value, reduction: str) -> ir.Value:
    """Puts each row of `updates` into `x`. ONNX Runtime's ScatterND would race on a row that is named twice."""
    if reduction in ("max", "min"):
        b.require(18)
    if b.rank(x) > 1:
        rows = b.Expand(b.Unsqueeze(rows, axes=list(range(1, b.rank(x)))), b.sizes(updates))
    if reduction != "none":
        x, updates = b.precise(b.widened(x)), b.precise(b.widened(updates))
    result = b.ScatterElements(x, rows, updates, axis=0, reduction=reduction)
    if reduction in ("max", "min") and b.is_float(x):
        # ONNX leaves open whether NaN wins. The sum of the sizes is NaN only if one of them is.
        sizes = b.ScatterElements(b.Abs(x), rows, b.Abs(updates), axis=0, reduction="add")
        return b.Where(b.IsNaN(sizes), sizes, result)
    return result


def scatter_nd(b: TfBuilder, x: ir.Value, indices: ir.Value, updates: ir.Value, kind: str) -> ir.Value:
    """`kind` is the end of the name of TensorFlow's op."""
    if b.rank(indices) == 1:
        indices = b.Unsqueeze(indices, axes=[1])
    depth = b.size(indices, -1)
    if depth is None:
        b.refuse("the last size of its indices must be fixed.")
    count, rest = b.product(b.sizes(indices, range(b.rank(indices) - 1))), b.sizes(x, range(depth, b.rank(x)))
    indices = b.reshape(b.cast(indices, INT64), count, depth)
    rows = b.full(count, 0, INT64)
    for axis in range(depth):
        rows = b.Add(b.Mul(rows, b.dim(x, axis)), b.Gather(indices, np.int64(axis), axis=1))
    updates = b.reshape(b.Neg(b.widened(updates)) if kind == "Sub" else updates, count, rest)
    flat = b.reshape(x, b.product(b.sizes(x, range(depth))), rest)
    return b.reshape(scatter_rows(b, flat, rows, updates, _REDUCTIONS[kind]), b.sizes(x))


@converts(" ".join(f"TensorScatter{kind}" for kind in ("Update", "Add", "Sub", "Max", "Min")))
def tensor_scatter(b: TfBuilder, x: ir.Value, indices: ir.Value, updates: ir.Value) -> ir.Value:
    return scatter_nd(b, x, indices, updates, b.source.type.removeprefix("TensorScatter"))


@converts("ScatterNd", linear=True)
def scatter_into_zeros(b: TfBuilder, indices: ir.Value, updates: ir.Value, shape: ir.Value) -> ir.Value:
    if updates.dtype == ir.DataType.BOOL:
        updates = b.cast(updates, INT64)
    return scatter_nd(b, b.Expand(b.zero(b.dtype(updates)), b.vector(shape)), indices, updates, "Add")


def count_of(b: TfBuilder, numbers: ir.Value) -> ir.Value:
    """One more than the largest of a vector of indices, and 0 if there are none."""
    return b.Add(b.ReduceMax(b.Concat(b.vector(numbers), [-1], axis=0), axes=[0]), 1)


def segments(b: TfBuilder, x: ir.Value, numbers: ir.Value, count: ir.Value, reduction: str, start: float) -> ir.Value:
    """Reduces the rows of each segment. Rows whose number is out of range go to a spare segment, which is cut off."""
    rest = b.sizes(x, range(b.rank(numbers), b.rank(x)))
    rows, numbers = b.reshape(x, b.product(b.sizes(numbers)), rest), b.vector(numbers)
    numbers = b.Where(b.Less(numbers, 0), count, b.Min(numbers, count))
    result = scatter_rows(b, b.full(b.ints(b.Add(count, 1), rest), start, b.dtype(x)), numbers, rows, reduction)
    return b.Slice(result, [0], [-1])


def segment_sizes(b: TfBuilder, numbers: ir.Value, count: ir.Value) -> ir.Value:
    return segments(b, b.full(b.sizes(numbers), 1, INT64), numbers, count, "add", 0)


def _start(b: TfBuilder, kind: str) -> float:
    dtype = b.source.outputs[0].dtype
    return {"Max": dtype.min, "Min": dtype.max, "Prod": 1}.get(kind, 0)  # type: ignore[no-any-return]


@converts(" ".join(f"UnsortedSegment{kind}" for kind in ("Sum", "Prod", "Max", "Min")), widens=True)
def unsorted_segments(b: TfBuilder, x: ir.Value, numbers: ir.Value, count: ir.Value) -> ir.Value:
    kind = b.source.type.removeprefix("UnsortedSegment")
    return segments(b, x, numbers, b.vector(count), _REDUCTIONS[kind], _start(b, kind))


@converts(" ".join(f"Segment{kind}" for kind in ("Sum", "Prod", "Max", "Min", "Mean")), widens=True)
def sorted_segments(b: TfBuilder, x: ir.Value, numbers: ir.Value, count: ir.Value | None = None) -> ir.Value:
    kind = b.source.type.removeprefix("Sparse").removeprefix("Segment").removesuffix("WithNumSegments")
    count, x = count_of(b, numbers) if count is None else b.vector(count), b.precise(x)
    start = _start(b, kind)
    if kind in ("Max", "Min") and b.is_float(x):
        start = -np.inf if kind == "Max" else np.inf
    result = segments(b, x, numbers, count, _REDUCTIONS[kind], start)
    if kind in ("Sum", "Prod"):
        return result
    members = segment_sizes(b, numbers, count)
    members = b.reshape(members, count, *[1] * (b.rank(x) - 1))
    if kind in ("Max", "Min"):
        return b.Where(b.Equal(members, 0), 0, result)
    divisor = b.cast(b.Max(members, 1), b.dtype(x))
    return b.Div(result, b.Sqrt(divisor) if kind == "SqrtN" else divisor)


@converts(
    " ".join(f"SparseSegment{kind}{end}" for kind in ("Sum", "Mean", "SqrtN") for end in ("", "WithNumSegments")),
    widens=True,
)
def sparse_segments(b: TfBuilder, x: ir.Value, rows: ir.Value, numbers: ir.Value, *count: ir.Value) -> ir.Value:
    return sorted_segments(b, b.Gather(x, rows), numbers, *count)


def bincount_rows(
    b: TfBuilder, x: ir.Value, rows: ir.Value, shape: ir.Value, weights: ir.Value, binary_output: bool
) -> ir.Value:
    """Counts each number in its row of a result of this shape, unless it is too large for that."""
    size, numbers = b.Gather(shape, [-1]), b.cast(x, INT64)
    numbers = b.vector(b.Where(b.Less(numbers, size), b.Add(numbers, b.Mul(rows, size)), -1))
    ones = b.full(b.dim(numbers, 0), 1, b.dtype(weights))
    # Without weights, each number counts as one.
    weights = b.Slice(b.Concat(b.reshape(weights, -1), ones, axis=0), [0], b.dim(numbers, 0))
    counts = b.reshape(segments(b, ones if binary_output else weights, numbers, b.product(shape), "add", 0), shape)
    return b.Min(counts, 1) if binary_output else counts


@converts("Bincount DenseBincount")
def bincount(b: TfBuilder, x: ir.Value, size: ir.Value, weights: ir.Value, *, binary_output: bool = False) -> ir.Value:
    if b.source.type == "Bincount" or b.rank(x) < 2:
        return bincount_rows(b, x, b.ints(0), b.vector(size), weights, binary_output)
    rows = b.Unsqueeze(b.count_to(b.dim(x, 0)), axes=[1])
    return bincount_rows(b, x, rows, b.ints(b.dim(x, 0), b.vector(size)), weights, binary_output)


@converts("HistogramFixedWidth")
def histogram(b: TfBuilder, x: ir.Value, limits: ir.Value, bins: ir.Value) -> ir.Value:
    double = ir.DataType.DOUBLE
    low, high = (b.Gather(limits, np.int64(side)) for side in (0, 1))
    count = b.cast(bins, double)
    step = b.Sub(b.Div(b.cast(high, double), count), b.Div(b.cast(low, double), count))
    places = b.Div(b.Sub(b.cast(b.Max(x, low), double), b.cast(low, double)), step)
    numbers = b.vector(b.Min(places, b.Sub(count, 1)))
    return segment_sizes(b, numbers, b.vector(bins))


@converts("DynamicStitch ParallelDynamicStitch")
def stitch(b: TfBuilder, indices: list[ir.Value], parts: list[ir.Value]) -> ir.Value:
    rest = b.sizes(parts[0], range(b.rank(indices[0]), b.rank(parts[0])))
    rows = [b.reshape(part, b.product(b.sizes(index)), rest) for index, part in zip(indices, parts, strict=True)]
    numbers = b.Concat(*map(b.vector, indices), axis=0)
    zeros = b.Expand(b.zero(b.dtype(parts[0])), b.ints(count_of(b, numbers), rest))
    return scatter_rows(b, zeros, numbers, b.Concat(*rows, axis=0), "none")


@converts("InvertPermutation")
def invert_permutation(b: TfBuilder, x: ir.Value) -> ir.Value:
    places = b.count_to(b.dim(x, 0))
    return b.ScatterElements(places, x, places)
