"""Scales, zero points and rounding, once for the kernels and once for the bodies.

A result near the middle of two steps depends on the order of the float operations before it. The kernels and bodies
therefore keep the order of ONNX Runtime's x86-64 kernels, whose results they then equal.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.definition import Input

BYTES = ("uint8", "int8")
FLOAT, DOUBLE, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64


def quantization(tensor: str, integer_type: str = "T", *, optional: bool = True) -> list[Input]:
    """The scale and the zero point of a tensor, as inputs."""
    zero_doc = f"The integer that stands for 0 in {tensor}." + " 0 if absent." * optional
    return [
        Input(f"{tensor}_scale", "float", f"The size of one step of {tensor}."),
        Input(f"{tensor}_zero_point", integer_type, zero_doc, optional=optional),
    ]


def scattered(dtype: Any, *shape: int, low: int | None = None, high: int | None = None) -> Array:
    """Integers for an example, spread over `low` to `high`, or over the whole type."""
    limits = ir.DataType.from_numpy(np.dtype(dtype))
    low, high = int(limits.min) if low is None else low, int(limits.max) if high is None else high
    places = np.arange(1, int(np.prod(shape)) + 1)
    return np.asarray((places * (places + 89) % 65521 % (high - low + 1) + low).reshape(shape).astype(dtype))


def single(value: float, dtype: Any = np.float32) -> Array:
    return np.array(value, dtype)


def centred(x: Array, zero: Array | None) -> Array:
    """The number of steps from the zero point, which is one number."""
    return np.asarray(x.astype(np.int32) - (0 if zero is None else int(zero.item())))


def dequantized(x: Array, scale: Array, zero: Array | None) -> Array:
    return np.asarray(centred(x, zero).astype(np.float32) * scale.reshape(()))


def spread_array(parameter: Array, x: Array, axis: int, block: int = 0) -> Array:
    """A scale or zero point of QuantizeLinear or DequantizeLinear, so that it broadcasts to `x`."""
    if block:
        return parameter.take(np.arange(x.shape[axis]) // block, axis)
    return parameter.reshape(() if parameter.size == 1 else (-1, *[1] * (x.ndim - 1 - axis % x.ndim)))


def saturated(x: Array, dtype: Any) -> Array:
    """Rounds half to even, into the range of an integer type."""
    limits = ir.DataType.from_numpy(np.dtype(dtype))
    return np.asarray(np.clip(np.rint(x), int(limits.min), int(limits.max)).astype(np.int32).astype(dtype))


def offset(zero: Array | None) -> np.float32:
    return np.float32(0 if zero is None else zero.item())


def quantized(x: Array, scale: Array, zero: Array | None, dtype: Any) -> Array:
    return saturated(np.rint(x / scale.reshape(())) + offset(zero), dtype)


def zero_point(b: Body, zero: ir.Value | None, dtype: ir.DataType) -> ir.Value:
    """A zero point that may be absent, as a scalar of this type."""
    return b.constant(0, dtype) if zero is None else b.fold_cast(b.scalar(zero), dtype)


def dequantize(b: Body, x: ir.Value, scale: ir.Value, zero: ir.Value | None) -> ir.Value:
    return b.DequantizeLinear(x, b.scalar(scale), zero_point(b, zero, b.dtype(x)))


def quantize(b: Body, x: ir.Value, scale: ir.Value, zero: ir.Value | None, dtype: ir.DataType) -> ir.Value:
    return b.QuantizeLinear(x, b.scalar(scale), zero_point(b, zero, dtype))


def saturate(b: Body, whole: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Whole numbers, held as floats, in an integer type."""
    return b.cast(b.Clip(whole, dtype.min, dtype.max), dtype)


def requantize(b: Body, steps: ir.Value, zero: ir.Value | None, dtype: ir.DataType) -> ir.Value:
    """Rounds a number of steps, and counts them from the zero point."""
    return saturate(b, b.Add(b.Round(steps), zero_point(b, zero, FLOAT)), dtype)
