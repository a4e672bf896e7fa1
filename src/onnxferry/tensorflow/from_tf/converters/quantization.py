"""The simulated quantization of training, and the quantization of LiteRT's files."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.tensorflow.from_tf.builder import FLOAT, INT32, TfBuilder
from onnxferry.tensorflow.from_tf.registry import converts


def _fake_quantized(b: TfBuilder, x: ir.Value, low: Any, high: Any, bits: int, narrow: bool) -> ir.Value:
    """TensorFlow moves the range so that zero is a step, and rounds ties up where QuantizeLinear rounds to even."""
    low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
    if not (low < high).all():
        b.refuse("its range is empty.")
    first, last = np.float32(narrow), np.float32(2**bits - 1)
    scale, per_unit = (high - low) / (last - first), (last - first) / (high - low)
    zero = np.floor(np.clip(first - low / scale, first, last) + np.float32(0.5))
    low, high = (first - zero) * scale, (last - zero) * scale
    steps = b.Mul(b.Sub(b.Max(b.Min(x, high), low), low), per_unit)
    result = b.Mul(b.Floor(b.Add(b.Sub(steps, zero - first), 0.5)), scale)
    if bits > 8:
        return result
    # These two change nothing, but tell a runtime that it may compute with bytes.
    grid = scale, zero.astype(np.uint8)
    return b.DequantizeLinear(b.QuantizeLinear(result, *grid, axis=-1), *grid, axis=-1)


@converts("FakeQuantWithMinMaxArgs")
def fake_quantize(b: TfBuilder, x: ir.Value, *, min: float, max: float, num_bits: int, narrow_range: bool) -> ir.Value:
    return _fake_quantized(b, x, min, max, num_bits, narrow_range)


@converts("FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize_learned(
    b: TfBuilder, x: ir.Value, low: ir.Value, high: ir.Value, *, num_bits: int, narrow_range: bool
) -> ir.Value:
    return _fake_quantized(b, x, b.fixed(low, "range"), b.fixed(high, "range"), num_bits, narrow_range)


@converts("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4")
def quantize_symmetrically(
    b: TfBuilder,
    x: ir.Value,
    *limits: ir.Value,
    signed_input: bool,
    range_given: bool,
    narrow_range: bool,
    axis: int,
    num_bits: int = 0,
    round_mode: str = "HALF_TO_EVEN",
) -> ir.Value:
    if not range_given or x.dtype != FLOAT:
        b.refuse("it is converted only for float, and with a given range.")
    low, high = (np.array(b.fixed(limit, "range"), np.float32) for limit in limits[:2])
    bits = num_bits or b.fixed(limits[2], "number of bits")
    first, last = np.array(
        [narrow_range - 2 ** (bits - 1), 2 ** (bits - 1) - 1] if signed_input else [0, 2**bits - 1], np.float32
    )
    with np.errstate(all="ignore"):
        from_low, from_high = np.where(first * low > 0, first / low, np.inf), np.where(high > 0, last / high, np.inf)
        per_unit, scale = np.minimum(from_low, from_high), np.where(from_low < from_high, low / first, high / last)
    if not np.isfinite(per_unit).all():
        b.refuse("its range is empty.")
    shape = () if axis == -1 else (-1, *[1] * (b.rank(x) - axis - 1))
    steps = b.Mul(
        b.Max(b.Min(x, (last * scale).reshape(shape)), (first * scale).reshape(shape)), per_unit.reshape(shape)
    )
    result = b.Mul(b.Round(steps) if round_mode == "HALF_TO_EVEN" else b.Floor(b.Add(steps, 0.5)), scale.reshape(shape))
    if bits > 8:
        return result
    grid = scale, np.zeros(scale.shape, np.int8 if signed_input else np.uint8)
    return b.DequantizeLinear(b.QuantizeLinear(result, *grid, axis=axis), *grid, axis=axis)


@converts("UniformQuantize UniformDequantize")
def change_grid(
    b: TfBuilder,
    x: ir.Value,
    scales: ir.Value,
    zeros: ir.Value,
    *,
    quantization_axis: int,
    quantization_min_val: int,
    quantization_max_val: int,
) -> ir.Value:
    is_quantizing = b.source.type == "UniformQuantize"
    if not is_quantizing and x.dtype == INT32:
        return b.DequantizeLinear(
            b.Sub(x, zeros) if np.any(b.fixed(zeros, "zero")) else x, scales, axis=quantization_axis
        )
    if (quantization_min_val, quantization_max_val) != (-128, 127):
        b.refuse("it is converted only for the whole range of int8.")
    op_type = "QuantizeLinear" if is_quantizing else "DequantizeLinear"
    return b.op(op_type, x, scales, b.cast(zeros, ir.DataType.INT8), axis=quantization_axis)


@converts("Bitcast")
def reinterpret(b: TfBuilder, x: ir.Value) -> ir.Value:
    before, after = b.source.inputs[0].dtype, b.source.outputs[0].dtype
    are_integers = all(dtype.is_integer or dtype.is_quantized for dtype in (before, after))
    if before != after and (before.size != after.size or not are_integers):
        b.refuse("it is converted only between integers of one width.")
    return x
