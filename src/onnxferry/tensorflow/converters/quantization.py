"""Quantizing, and the ops on quantized tensors. Integer products are summed in float64, which holds them exactly."""

import onnx_ir as ir

from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.casts import converted
from onnxferry.tensorflow.converters.convolution import convolve
from onnxferry.tensorflow.converters.linear import multiply
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import along, count_to, divide, positive
from onnxferry.tensorflow.tensors import Computed, TensorOperand, onnx_type
from onnxferry.tensorflow.types import DType, carrier, narrow


def _spread(n: Call, place: int, dtype: DType) -> TfTensor:
    """A scale or a zero point, in a form that broadcasts against input 0 as it is held."""
    given = n.tensor(place)
    if given.count == 1:
        return tf.cast(tf.reshape(given.get(), []), dtype)
    x = n.ranked(0)
    axis = 0 if x.rank == 1 else positive(n.attr("axis"), x.rank)
    if block := n.attr("block_size", 0):
        blocks = count_to(x.sizes()[axis]) // block
        return tf.gather(tf.cast(n.ranked(place, x.rank).get(x.order), dtype), blocks, axis=x.axes.index(axis))
    return along(tf.cast(tf.reshape(given.get(), [-1]), dtype), x.axes.index(axis), x.rank)


def _saturated(x: TfTensor, zero: TfTensor, to: ir.DataType) -> TfTensor:
    # NaN becomes the lowest value, as in ONNX Runtime.
    y = tf.math.rint(tf.cast(x, tf.float32)) + tf.cast(zero, tf.float32)
    return tf.cast(tf.where(y > float(to.min), tf.minimum(y, float(to.max)), float(to.min)), carrier(to))


@converter("QuantizeLinear")
def quantize(n: Call) -> TensorOperand:
    x, scale = n.tensor(0), n.tensor(1)
    to = onnx_type(n.tensor(2)) if n.has(2) else ir.DataType(n.attr("output_dtype") or ir.DataType.UINT8)
    precision = carrier(ir.DataType(n.attr("precision"))) if n.attr("precision") else scale.dtype
    precision = precision if precision.is_floating else tf.float64
    y = tf.cast(tf.cast(x.get(x.order), precision) / _spread(n, 1, precision), tf.float32)
    zero = _spread(n, 2, tf.float32) if n.has(2) else 0.0
    return Computed(
        _saturated(y, zero, to) if to.is_integer() else converted(n, y + zero, to), x.order, narrow=narrow(to)
    )


@converter("DequantizeLinear")
def dequantize(n: Call) -> TensorOperand:
    x = n.tensor(0)
    y = tf.cast(x.get(x.order), tf.float32)
    y = (y - _spread(n, 2, tf.float32) if n.has(2) else y) * _spread(n, 1, tf.float32)
    to = carrier(ir.DataType(n.attr("output_dtype"))) if n.attr("output_dtype") else n.tensor(1).dtype
    return Computed(tf.cast(y, to), x.order)


@converter("DynamicQuantizeLinear")
def dynamic_quantize(n: Call) -> tuple[TensorOperand, TfTensor, TfTensor]:
    x = n.tensor(0)
    held = x.get(x.order)
    low, high = tf.minimum(tf.reduce_min(held), 0.0), tf.maximum(tf.reduce_max(held), 0.0)
    scale = tf.where(high == low, 1.0, divide(high - low, 255.0))
    zero = _saturated(-low / scale, 0.0, ir.DataType.UINT8)
    return Computed(_saturated(held / scale, zero, ir.DataType.UINT8), x.order), scale, zero


def _centred(n: Call, place: int, zero: int, axis: int) -> TensorOperand:
    """An operand less its zero point, which is one number, a vector along `axis`, or of the operand's rank."""
    x = n.ranked(place)
    if n.has(zero) and n.tensor(zero).count != 1:
        return Computed(tf.cast(x.get(), tf.float64) - _lined_up(n, zero, axis, x.rank, tf.float64))
    held = tf.cast(x.get(x.order), tf.float64)
    return Computed(held - tf.cast(tf.reshape(n[zero], []), tf.float64) if n.has(zero) else held, x.order)


def _lined_up(n: Call, place: int, axis: int, rank: int, dtype: DType = tf.float32) -> TfTensor:
    given = tf.cast(n[place], dtype)
    if n.tensor(place).count == 1:
        return tf.reshape(given, [])
    return along(given, axis % rank, rank) if n.ranked(place).rank == 1 else given


def _to_int32(sums: TfTensor) -> TfTensor:
    return tf.cast(tf.cast(sums, tf.int64), tf.int32)


def _requantized(n: Call, sums: TfTensor, scale: TfTensor) -> TensorOperand:
    to, y = onnx_type(n.tensor(7)), tf.cast(sums, tf.float32) * (scale / _lined_up(n, 6, -1, 1))
    zero = _lined_up(n, 7, -1, 1)
    return Computed(_saturated(y, zero, to) if to.is_integer() else converted(n, y + zero, to))


@converter("MatMulInteger")
def matmul_integer(n: Call) -> TfTensor:
    return _to_int32(multiply(n, _centred(n, 0, 2, -2), _centred(n, 1, 3, -1)))


@converter("QLinearMatMul")
def qlinear_matmul(n: Call) -> TensorOperand:
    sums = multiply(n, _centred(n, 0, 2, -2), _centred(n, 3, 5, -1))
    return _requantized(n, sums, _lined_up(n, 1, -2, 2) * _lined_up(n, 4, -1, 1))


@converter("ConvInteger", note="Up to 3 spatial axes.")
def conv_integer(n: Call) -> TensorOperand:
    y = convolve(n, _centred(n, 0, 2, 1), _centred(n, 1, 3, 0), None)
    return Computed(_to_int32(y.get(y.order)), y.order)


@converter("QLinearConv", note="Up to 3 spatial axes.")
def qlinear_conv(n: Call) -> TensorOperand:
    y = convolve(n, _centred(n, 0, 2, 1), _centred(n, 3, 5, 0), tf.cast(n[8], tf.float64) if n.has(8) else None)
    scale = _lined_up(n, 1, 0, 1) * _lined_up(n, 4, y.axes.index(1), y.rank)
    return Computed(_requantized(n, y.get(y.order), scale).get(), y.order)
