"""Exact reductions of integers. ONNX Runtime's own sums and products go by way of float64, and saturate."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.graph.number_types import whole_limits, wider_types
from onnxferry.ops.body import Body

_SIGN_BIT = np.int64(-(2**63))


def reduce_exactly(b: Body, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """A ReduceSum or ReduceProd in int64, which has the low bits of any integer type. The axes count from 0, and go."""
    y = b.cast(x, ir.DataType.INT64)
    for axis in sorted(axes, reverse=True):
        if op_type == "ReduceSum":
            y = b.Gather(b.CumSum(begun_with(b, y, axis, 0), np.int64(axis)), np.int64(-1), axis=axis)
        else:
            y = b.Gather(running_products(b, y, axis), np.int64(-1))
    return y


def extreme_exactly(
    b: Body, op_type: str, x: ir.Value, own: ir.DataType, reduce: Callable[[ir.Value, int], ir.Value]
) -> ir.Value:
    """A ReduceMax or ReduceMin of numbers of the type `own`, in int32 or int64. Of none, it is that type's limit.

    `reduce` gets the numbers in the type to compute in, and that limit.
    """
    is_min = op_type == "ReduceMin"
    if own == ir.DataType.UINT64:
        return from_signed_order(b, reduce(in_signed_order(b, x), whole_limits(ir.DataType.INT64)[is_min]))
    wide = next(each for each in (own, *wider_types(own)) if each in (ir.DataType.INT32, ir.DataType.INT64))
    y = reduce(b.cast(x, wide), limit := whole_limits(own)[is_min])
    return y if wide == own else b.cast(b.op("Min" if is_min else "Max", y, limit), own)


def in_signed_order(b: Body, x: ir.Value) -> ir.Value:
    """Adding 2^63, which wraps, turns the order of uint64 into that of int64."""
    return b.Add(b.cast(x, ir.DataType.INT64), _SIGN_BIT)


def from_signed_order(b: Body, x: ir.Value) -> ir.Value:
    return b.cast(b.Add(x, _SIGN_BIT), ir.DataType.UINT64)


def running_products(b: Body, x: ir.Value, axis: int) -> ir.Value:
    """Of no element along the axis, of the first, the first two and so on, along a new first axis in its place."""
    factors = begun_with(b, x, axis, 1)

    def step(index: ir.Value, product: ir.Value) -> list[ir.Value]:
        return [b.Mul(product, b.Gather(factors, index, axis=axis))] * 2

    return b.loop(b.scalar(b.dim(factors, axis)), [b.Gather(factors, np.int64(0), axis=axis)], step)[1]


def begun_with(b: Body, x: ir.Value, axis: int, neutral: float) -> ir.Value:
    """With one more element at the start of an axis, so that this is never empty."""
    pads = [int(place == axis) for place in range(2 * b.rank(x))]
    return b.Pad(x, pads, b.constant(neutral, b.dtype(x)))
