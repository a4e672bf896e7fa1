"""Ops that change the element type. A type that TensorFlow cannot compute with is held, rounded, in a wider one."""

import math

import ml_dtypes
import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import as_type
from onnxferry.tensorflow.tensors import Computed, TensorOperand, WholeFloats, onnx_type
from onnxferry.tensorflow.types import carrier, narrow

_NOTE = "Not to float8e8m0, and not from floats to strings."
_DOUBLE_MANTISSA, _DOUBLE_BIAS = 52, 1023


@converter("Cast CastLike", note=_NOTE)
def cast(n: Call) -> TensorOperand:
    x = n.tensor(0)
    to = onnx_type(n.tensor(1)) if n.node.op_type == "CastLike" else ir.DataType(n.attr("to"))
    if to == onnx_type(x):
        return x
    if n.node.op_type == "CastLike" and (given := x.array() if x.count == 1 else None) is not None:
        # The second input is rarely a constant, but only its type counts.
        with tf.init_scope():
            made: TensorOperand = n.constant(converted(n, tf.constant(given, x.dtype), to).numpy(), carrier(to))
        made.narrow = narrow(to)
        return made
    if to == ir.DataType.FLOAT and isinstance(x, WholeFloats):
        return Computed(x.cast(tf.float32, x.order), x.order)
    return Computed(converted(n, x.get(x.order), to), x.order, narrow=narrow(to))


def converted(n: Call, x: TfTensor, to: ir.DataType) -> TfTensor:
    """`x` as values of an ONNX type, in the type that carries it. The node may have an attribute `saturate`."""
    if to == ir.DataType.STRING:
        if not x.dtype.is_integer:
            raise UnsupportedError(f"runtimes differ in how they write {x.dtype.name} as text.")
        return tf.strings.as_string(x)
    if x.dtype == tf.string:
        whole = tf.uint64 if to == ir.DataType.UINT64 else tf.int64
        x = tf.strings.to_number(x, whole if to.is_integer() else tf.float64)
    if not narrow(to):
        return tf.cast(x, carrier(to))
    if to.is_integer():
        return tf.cast((tf.cast(x, tf.int64) - int(to.min)) % 2**to.bitwidth + int(to.min), carrier(to))
    if to == ir.DataType.FLOAT8E8M0:
        raise UnsupportedError("casts to float8e8m0 are not converted.")
    return tf.cast(_rounded(n, tf.cast(x, tf.float64), to), tf.float32)


def _rounded(n: Call, x: TfTensor, to: ir.DataType) -> TfTensor:
    """The nearest value of a float of 8 bits or fewer, ties to even."""
    info, unsigned_zero = ml_dtypes.finfo(to.numpy()), to.name.endswith("UZ")  # type: ignore[no-untyped-call]
    exponent = tf.bitwise.right_shift(tf.bitcast(tf.abs(x), tf.int64), _DOUBLE_MANTISSA) % 2048
    exponent = tf.maximum(exponent, int(info.minexp) + _DOUBLE_BIAS) - int(info.nmant)
    step = tf.bitcast(tf.bitwise.left_shift(exponent, _DOUBLE_MANTISSA), tf.float64)
    y, most = tf.math.rint(x / step) * step, as_type(float(info.max), tf.float64)
    nan, zero = as_type(math.nan, tf.float64), as_type(0.0, tf.float64)
    if to.bitwidth < 8:
        return tf.where(tf.math.is_nan(y), zero, tf.clip_by_value(y, -most, most))
    unsaturated = y * math.inf if to == ir.DataType.FLOAT8E5M2 else nan
    beyond = tf.sign(y) * most if n.attr("saturate", 1) else unsaturated
    y = tf.where(tf.abs(y) > most, beyond, y)
    return tf.where(y == 0, zero, y) if unsigned_zero else y


@converter("BitCast", note="Not between types of fewer than 8 bits, 8-bit floats or complex numbers.")
def bit_cast(n: Call) -> TensorOperand:
    x, to = n.tensor(0), ir.DataType(n.attr("to"))
    dtype, held = carrier(to), x.get(x.order)
    if x.narrow or narrow(to) or x.dtype.is_complex or dtype.is_complex or dtype.size != x.dtype.size:
        raise UnsupportedError(f"{onnx_type(x).name.lower()} cannot be read as {to.name.lower()}.")
    held = tf.cast(held, tf.uint8) if held.dtype == tf.bool else held
    return Computed(tf.cast(held, tf.bool) if dtype == tf.bool else tf.bitcast(held, dtype), x.order)
