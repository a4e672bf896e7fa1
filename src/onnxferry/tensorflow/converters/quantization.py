"""Quantizing, and the ops on quantized tensors. Integer products are summed in floats that hold them exactly."""

import functools
import itertools

import numpy as np
import onnx_ir as ir

from onnxferry.graph.op_attributes import quantizing_precision, scale_axis
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.casts import converted
from onnxferry.tensorflow.converters.convolution import convolve
from onnxferry.tensorflow.converters.linear import multiply
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import all_known, along, count_to, divide, product
from onnxferry.tensorflow.tensors import Computed, Order, TensorOperand, WholeFloats, onnx_type
from onnxferry.tensorflow.types import DType, carrier, narrow

# The largest difference of two 8-bit integers, and the number up to which float32 has every integer.
_WIDEST, _EXACT = 255, 2**24
_MOST_PARTS = 256


def _spread(n: Call, place: int, dtype: DType) -> TfTensor:
    """A scale or a zero point, in a form that broadcasts against input 0 as it is held."""
    given = n.tensor(place)
    if given.count == 1:
        return tf.cast(tf.reshape(given.get(), []), dtype)
    x = n.ranked(0)
    axis = scale_axis(n.attr, x.rank)
    if block := n.attr("block_size", 0):
        blocks = count_to(x.sizes()[axis]) // block
        return tf.gather(tf.cast(n.ranked(place, x.rank).get(x.order), dtype), blocks, axis=x.axes.index(axis))
    return along(tf.cast(tf.reshape(given.get(), [-1]), dtype), x.axes.index(axis), x.rank)


def _quantized(n: Call, x: TfTensor, zero: TfTensor, to: ir.DataType) -> TfTensor:
    if not to.is_integer():
        return converted(n, x + zero, to)
    # NaN becomes the lowest value, as in ONNX Runtime.
    y = tf.math.rint(tf.cast(x, tf.float32)) + tf.cast(zero, tf.float32)
    return tf.cast(tf.where(y > float(to.min), tf.minimum(y, float(to.max)), float(to.min)), carrier(to))


@converter("QuantizeLinear")
def quantize(n: Call) -> TensorOperand:
    x, scale = n.tensor(0), n.tensor(1)
    to = onnx_type(n.tensor(2)) if n.has(2) else ir.DataType(n.attr("output_dtype") or ir.DataType.UINT8)
    precision = carrier(quantizing_precision(n.attr, onnx_type(scale), n.opset))
    y = tf.cast(tf.cast(x.get(x.order), precision) / _spread(n, 1, precision), tf.float32)
    zero = _spread(n, 2, tf.float32) if n.has(2) else 0.0
    y = _quantized(n, y, zero, to)
    return Computed(_hinted(n, y, "QUANTIZE", to), x.order, narrow=narrow(to))


def _hinted(n: Call, y: TfTensor, built_in: str, stored: ir.DataType) -> TfTensor:
    """LiteRT has its own ops for 8 bits, with one constant scale and zero point."""
    x, scale = n.tensor(0), n.const(1) if n.tensor(1).count == 1 and n.tensor(1).dtype == tf.float32 else None
    zero = np.zeros(1) if not n.has(2) else n.const(2) if n.tensor(2).count == 1 else None
    if stored not in (ir.DataType.INT8, ir.DataType.UINT8) or scale is None or zero is None or not scale > 0:
        return y
    form = {"scale": scale.item(), "zero_point": int(zero.item()), "unsigned": stored == ir.DataType.UINT8}
    return n.profile.hint(y, built_in, x.get(x.order), **form)


@converter("DequantizeLinear")
def dequantize(n: Call) -> TensorOperand:
    x = n.tensor(0)
    y = tf.cast(x.get(x.order), tf.float32)
    y = (y - _spread(n, 2, tf.float32) if n.has(2) else y) * _spread(n, 1, tf.float32)
    to = carrier(ir.DataType(n.attr("output_dtype"))) if n.attr("output_dtype") else n.tensor(1).dtype
    return Computed(tf.cast(_hinted(n, y, "DEQUANTIZE", onnx_type(x)), to), x.order)


@converter("DynamicQuantizeLinear")
def dynamic_quantize(n: Call) -> tuple[TensorOperand, TfTensor, TensorOperand]:
    """It has no comparison and no cast, each of which would interrupt LiteRT's delegate."""
    x = n.tensor(0)
    held = x.get(x.order)
    low, high = tf.minimum(tf.reduce_min(held), 0.0), tf.maximum(tf.reduce_max(held), 0.0)
    scale = divide(high - low, 255.0)
    # A scale of 0 becomes 1.
    scale += tf.nn.relu(1 - tf.minimum(scale * 2.0**100, 1.0) * 2.0**100)
    zero = tf.minimum(tf.math.rint(tf.abs(low) / scale), 255.0)
    y = tf.minimum(tf.nn.relu(tf.math.rint(held / scale) + zero), 255.0)
    return WholeFloats(y, tf.uint8, x.order), scale, WholeFloats(zero, tf.uint8, None)


def _centred(n: Call, place: int, zero: int, axis: int, dtype: DType, order: Order = None) -> TensorOperand:
    """An operand less its zero point, which is one number, a vector along `axis`, or of the operand's rank."""
    x = n.ranked(place)
    if not n.has(zero) or ((known := n.const(zero)) is not None and not known.any()):
        return Computed(n.profile.widened(x, dtype, order or x.order), order or x.order)
    order = order or x.order if n.tensor(zero).count == 1 or n.ranked(zero).rank == 1 else None
    held_axis = order.index(axis % x.rank) if order else axis
    return Computed(n.profile.widened(x, dtype, order) - _lined_up(n, zero, held_axis, x.rank, dtype), order)


def _exact_parts(n: Call, places: tuple[int, int], is_matrix: bool) -> list[tuple[int, int]] | None:
    """Ranges of the axis that is summed over, within each of which float32 holds every partial sum.

    `places` are those of the weights and of their zero point. None if there are no such ranges.
    """
    w, zero = n.ranked(places[0]), n.const(places[1]) if n.has(places[1]) else np.zeros(1)
    axis = max(w.rank - 2, 0) if is_matrix else 1
    length, *others = (w.sizes()[axis], *w.sizes()[2:] * (not is_matrix))
    if not all_known((length, *others)) or n.tensor(0).narrow or w.narrow or not w.dtype.is_integer:
        return None
    if length * product(others) * _WIDEST**2 <= _EXACT or n.profile.weights.dry:
        return [(0, length)]
    loads = np.full((length, 1), product(others) * _WIDEST)
    if w.rank >= 2 and w.count and zero is not None and zero.ndim <= 1 and (weights := w.array()) is not None:
        lined_up = zero.astype(np.int16).reshape(-1, *[1] * (0 if is_matrix else w.rank - 1))
        sizes = np.abs(weights.astype(np.int16) - lined_up)
        loads = np.moveaxis(sizes if is_matrix else sizes.sum(tuple(range(2, w.rank))), axis, 0).reshape(length, -1)
    for count in range(1, 2 if n.attr("group", 1) > 1 else min(length, _MOST_PARTS) + 1):
        ends = np.linspace(0, length, count + 1).astype(int).tolist()
        if all(loads[start:end].sum(0).max() * _WIDEST <= _EXACT for start, end in itertools.pairwise(ends)):
            return list(itertools.pairwise(ends))
    return None


def _integer_sums(n: Call, first: tuple[int, int], second: tuple[int, int]) -> TensorOperand:
    """The exact product or convolution of two inputs, each given with its zero point. It is floats, or int32."""
    is_matrix = "MatMul" in n.node.op_type
    # A GPU's convolutions are not exact in float32.
    parts = _exact_parts(n, second, is_matrix) if is_matrix or n.profile.device == "cpu" else None
    dtype, rank = tf.float64 if parts is None else tf.float32, n.ranked(second[0]).rank
    x = _centred(n, *first, -2 if is_matrix else 1, dtype)
    w = _centred(n, *second, -1 if is_matrix else 0, dtype, None if is_matrix else (*range(2, rank), 1, 0))

    def summed(x: TensorOperand, w: TensorOperand) -> TensorOperand:
        return Computed(multiply(n, x, w)) if is_matrix else convolve(n, x, w, None)

    if parts is None or len(parts) == 1:
        y = summed(x, w)
        return _on_int8_kernel(n, y, first, second) if is_matrix and parts and n.profile.built_in_only else y
    lengths, axes = [end - start for start, end in parts], (x.rank - 1, max(rank - 2, 0)) if is_matrix else (1, 1)
    xs, ws = (
        [Computed(part, t.order) for part in tf.split(t.get(t.order), lengths, t.axes.index(axis))]
        for t, axis in zip((x, w), axes, strict=True)
    )
    sums = list(map(summed, xs, ws))
    return Computed(functools.reduce(tf.add, (tf.cast(y.get(y.order), tf.int32) for y in sums)), sums[0].order)


def _on_int8_kernel(n: Call, y: TensorOperand, first: tuple[int, int], second: tuple[int, int]) -> TensorOperand:
    """LiteRT multiplies floats by int8 weights after it has quantized each row by the row's range.

    Two more columns, whose weights are 0, make that range the whole type's. Then nothing is rounded.
    """
    x, weights = n.ranked(first[0]), n.const(second[0])
    zero = n.const(second[1]) if n.has(second[1]) else np.zeros(1)
    if weights is None or zero is None or zero.any() or (weights.dtype.name, weights.ndim) != ("int8", 2) or x.rank < 2:
        return y
    if weights.min(initial=0) < -127 or not weights.size or (n.has(first[1]) and n.tensor(first[1]).count != 1):
        return y
    ends = tf.constant([0] * len(weights) + [x.dtype.min, x.dtype.max], tf.float32)
    ends -= _lined_up(n, first[1], -1, 1) if n.has(first[1]) else 0
    rows = tf.pad(x.cast(tf.float32), [(0, 0)] * (x.rank - 1) + [(0, 2)]) + ends
    kernel = n.constant(np.pad(weights.T, [(0, 0), (0, 2)]), tf.int8).get()
    form = {"keepNumDims": True, "asymmetricQuantizeInputs": True}
    return Computed(n.profile.hint(y.get(), "FULLY_CONNECTED", rows, kernel, **form))


def _lined_up(n: Call, place: int, axis: int, rank: int, dtype: DType = tf.float32) -> TfTensor:
    given = n.tensor(place).cast(dtype)
    if n.tensor(place).count == 1:
        return tf.reshape(given, [])
    return along(given, axis % rank, rank) if n.ranked(place).rank == 1 else given


def _requantized(n: Call, sums: TfTensor, scale: TfTensor) -> TensorOperand:
    to, y = onnx_type(n.tensor(7)), tf.cast(sums, tf.float32) * (scale / _lined_up(n, 6, -1, 1))
    zero = _lined_up(n, 7, -1, 1)
    return Computed(_quantized(n, y, zero, to))


def _to_int32(sums: TfTensor) -> TfTensor:
    return tf.cast(tf.cast(sums, tf.int64) if sums.dtype == tf.float64 else sums, tf.int32)


@converter("MatMulInteger ConvInteger", note="Up to 3 spatial axes.")
def integer_product(n: Call) -> TensorOperand:
    y = _integer_sums(n, (0, 2), (1, 3))
    held = y.get(y.order)
    return WholeFloats(held, tf.int32, y.order) if held.dtype == tf.float32 else Computed(_to_int32(held), y.order)


@converter("QLinearMatMul")
def qlinear_matmul(n: Call) -> TensorOperand:
    sums = _integer_sums(n, (0, 2), (3, 5)).get()
    return _requantized(n, sums, _lined_up(n, 1, -2, 2) * _lined_up(n, 4, -1, 1))


@converter("QLinearConv", note="Up to 3 spatial axes.")
def qlinear_conv(n: Call) -> TensorOperand:
    y = _integer_sums(n, (0, 2), (3, 5))
    sums, channel = y.get(y.order), y.axes.index(1)
    sums = _to_int32(sums) + along(n[8], channel, y.rank) if n.has(8) else sums
    scale = _lined_up(n, 1, 0, 1) * _lined_up(n, 4, channel, y.rank)
    return Computed(_requantized(n, sums, scale).get(), y.order)
