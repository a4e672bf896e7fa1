"""Formulas that ONNX has no op for, or none of that precision, for any builder from opset 13 on.

`to-lbann` knows a layer by the nodes that `from-lbann` now writes for it. So a change to a formula that `from-lbann`
uses would hide that layer in the files of earlier releases.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.graph.builder import Builder
from onnxferry.graph.built_sizes import BuiltSize

#: As the end of a Slice, it reaches past any axis. A size can still be added to it.
END = 2**62
GELU_CUBIC = 0.044715


def expm1(b: Builder, x: ir.Value) -> ir.Value:
    """Near zero, the rounding error of exp(x) cancels against that of its logarithm."""
    u = b.Exp(x)
    plain = b.Sub(u, 1.0)
    corrected = b.Where(b.Equal(u, 1.0), x, b.Mul(plain, b.Div(x, b.Log(u))))
    return b.Where(b.Less(b.Abs(x), 0.5), corrected, plain)


def log1p(b: Builder, x: ir.Value) -> ir.Value:
    """Near zero, the rounding error of 1 + x is divided out again."""
    u = b.Add(1.0, x)
    plain = b.Log(u)
    corrected = b.Where(b.Equal(u, 1.0), x, b.Mul(plain, b.Div(x, b.Sub(u, 1.0))))
    return b.Where(b.Less(b.Abs(x), 0.5), corrected, plain)


def softplus(b: Builder, x: ir.Value) -> ir.Value:
    return b.Add(b.Relu(x), log1p(b, b.Exp(b.Neg(b.Abs(x)))))


def elu(b: Builder, x: ir.Value, alpha: float) -> ir.Value:
    return b.Where(b.Greater(x, 0.0), x, b.Mul(expm1(b, x), alpha))


def selu(b: Builder, x: ir.Value, alpha: float, gamma: float) -> ir.Value:
    return b.Mul(elu(b, x, alpha), gamma)


def leaky_relu(b: Builder, x: ir.Value, slope: float) -> ir.Value:
    return b.Where(b.Greater(x, 0.0), x, b.Mul(x, slope))


def softsign(b: Builder, x: ir.Value) -> ir.Value:
    return b.Div(x, b.Add(1.0, b.Abs(x)))


def precise_sigmoid(b: Builder, x: ir.Value) -> ir.Value:
    """Exact in small results too. ONNX Runtime's Sigmoid is off by up to 1e-7, and 0 below -18."""
    return b.Reciprocal(b.Add(1.0, b.Exp(b.Neg(x))))


def tanh_gelu(b: Builder, x: ir.Value) -> ir.Value:
    """In an order that ONNX Runtime fuses."""
    square = b.Mul(b.Mul(x, GELU_CUBIC), x)
    inner = b.Mul(b.Mul(x, math.sqrt(2 / math.pi)), b.Add(square, 1.0))
    return b.Mul(b.Mul(x, 0.5), b.Add(b.Tanh(inner), 1.0))


def polynomial(b: Builder, x: ir.Value, coefficients: Sequence[ir.Value | float]) -> ir.Value:
    """By Horner's rule. There are at least two coefficients, that of the highest power first."""
    total = b.Add(b.Mul(coefficients[0], x), coefficients[1])
    for coefficient in coefficients[2:]:
        total = b.Add(b.Mul(total, x), coefficient)
    return total


def is_above_floor(b: Builder, remainder: ir.Value, divisor: ir.Value) -> ir.Value:
    """Whether a division that rounds toward zero, and left this remainder, gave more than the floor."""
    return b.And(b.Not(b.Equal(remainder, 0)), b.Xor(b.Less(remainder, 0), b.Less(divisor, 0)))


def floor_quotient(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Of integers, which Div rounds toward zero."""
    quotient = b.Div(x, y)
    return b.Sub(quotient, b.Cast(is_above_floor(b, b.Sub(x, b.Mul(quotient, y)), y), to=x.dtype))


def is_within(b: Builder, places: ir.Value, size: ir.Value | float) -> ir.Value:
    """Whether they lie on an axis of this size. NaN does not."""
    return b.And(b.GreaterOrEqual(places, 0), b.Less(places, size))


def clamped(b: Builder, places: ir.Value, size: ir.Value | int) -> ir.Value:
    """The nearest places on an axis of this size."""
    return b.Max(b.Min(places, size - 1 if isinstance(size, int) else b.Sub(size, 1)), 0)


def reversed_along(b: Builder, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    return b.Slice(x, [-1] * len(axes), [-END] * len(axes), axes, [-1] * len(axes)) if axes else x


def triangle(b: Builder, x: ir.Value, k: ir.Value | None, upper: bool) -> ir.Value:
    """Trilu, which keeps the elements whose column is at least, or at most, `k` past their row."""
    shape = b.Shape(x)
    rows, columns = (b.Range(np.int64(0), b.Gather(shape, np.int64(axis)), 1) for axis in (-2, -1))
    dropped = b.op("Less" if upper else "Greater", b.Sub(columns, b.Reshape(rows, [-1, 1])), k or 0)
    return b.And(x, b.Not(dropped)) if x.dtype == ir.DataType.BOOL else b.Where(dropped, 0, x)


def to_sparse(b: Builder, table: ir.Value, is_kept: ir.Value) -> list[ir.Value]:
    """The kept entries of each row, moved to its front, as indices, values and shape."""
    sources = b.Transpose(b.NonZero(is_kept), perm=[1, 0])
    counts = b.GatherND(b.CumSum(b.cast(is_kept, ir.DataType.INT64), np.int64(1)), sources)
    indices = b.Concat(b.Slice(sources, [0], [1], [1]), b.Unsqueeze(b.Sub(counts, 1), [1]), axis=1)
    longest = b.ReduceMax(b.Concat(counts, [0], axis=0))
    return [indices, b.GatherND(table, sources), b.Concat(b.Gather(b.Shape(table), [0]), longest, axis=0)]


def cubic_weight(b: Builder, distance: ir.Value, a: float) -> ir.Value:
    """Keys' kernel, which is zero from a distance of 2 on."""
    near = b.Add(b.Mul(b.Sub(b.Mul(distance, a + 2), a + 3), b.Mul(distance, distance)), 1.0)
    rest = b.Max(b.Sub(2.0, distance), 0.0)
    return b.Where(b.Less(distance, 1.0), near, b.Mul(b.Mul(b.Sub(distance, 1.0), a), b.Mul(rest, rest)))


def followed_by(b: Builder, x: ir.Value, axes: int) -> ir.Value:
    """With this many more axes of size 1 at the end."""
    return b.Unsqueeze(x, list(range(-axes, 0))) if axes else x


def blend(b: Builder, x: ir.Value, axis: int, rank: int, pixels: ir.Value, weights: ir.Value) -> ir.Value:
    """Resamples an axis. `pixels` and `weights` have a row for each new pixel."""
    weights = followed_by(b, weights, rank - 1 - axis)
    # A pixel without weight must not count, even if it is infinite.
    parts = b.Where(b.Equal(weights, 0.0), 0.0, b.Mul(b.Gather(x, pixels, axis=axis), weights))
    return b.ReduceSum(parts, [axis + 1], keepdims=0)


def standardize(
    b: Builder, x: ir.Value, epsilon: float, axes: Sequence[int] = (-1,), *, centre: bool = True
) -> tuple[ir.Value, ir.Value | None, ir.Value]:
    """The normalized value, the mean that was taken off if `centre`, and the divisor. From opset 18 `b` is a Body."""
    mean = None
    if centre:
        mean = b.ReduceMean(x, axes=list(axes))
        x = b.Sub(x, mean)
    # Runtimes recognize a norm by this Pow, and fuse it again.
    deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, 2.0), axes=list(axes)), epsilon))
    return b.Div(x, deviation), mean, deviation


def local_response_norm(
    b: Builder, x: ir.Value, rank: int, channels: BuiltSize | int, *, size: int, alpha: float, beta: float, bias: float
) -> ir.Value:
    """LRN, in any type and with any attributes."""
    rest = [0] * (rank - 2)
    squares = b.Pad(b.Mul(x, x), [0, (size - 1) // 2, *rest, 0, size // 2, *rest])
    stops = (channels + start for start in range(size))
    ends = ([stop] if isinstance(stop, int) else stop.value for stop in stops)
    total = b.Sum(*(b.Slice(squares, [start], end, [1]) for start, end in enumerate(ends)))
    return b.Div(x, b.Pow(b.Add(b.Mul(total, alpha / size), bias), beta))
