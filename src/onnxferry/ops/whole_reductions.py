"""Sums and products of integers that are exact and wrap. ONNX Runtime's own go by way of float64, and saturate."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.ops.body import Body


def reduce_exactly(b: Body, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """A ReduceSum or ReduceProd in int64, which has the low bits of any integer type. The axes count from 0, and go."""
    y = b.cast(x, ir.DataType.INT64)
    for axis in sorted(axes, reverse=True):
        if op_type == "ReduceSum":
            y = b.Gather(b.CumSum(begun_with(b, y, axis, 0), np.int64(axis)), np.int64(-1), axis=axis)
        else:
            y = b.Gather(running_products(b, y, axis), np.int64(-1))
    return y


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
