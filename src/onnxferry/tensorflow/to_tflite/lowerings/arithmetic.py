"""Ops on each element, casts and reductions."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.graph.number_types import whole_limits
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.litert import builtin_name
from onnxferry.tensorflow.to_tflite.graph import LiteQuantization, LiteTensor, constant, emit, emit_all, widened
from onnxferry.tensorflow.to_tflite.kernels import (
    as_index,
    cast,
    checked,
    elementwise,
    ints,
    kernel_dtype,
    narrowed,
    shape_of,
)
from onnxferry.tensorflow.to_tflite.walking import TfOp, blank_like, expands, is_quantized_weight, lowers


@lowers("Add AddV2 Atan2 BiasAdd BitwiseXor Ceil Cos Equal Exp Floor FloorMod Greater GreaterEqual Less LessEqual Log")
@lowers("LogicalAnd LogicalNot LogicalOr Maximum Minimum Neg NotEqual Rint Round Rsqrt SelectV2 Sigmoid Sin Sqrt")
@lowers("Square Tanh")
def direct(op: TfOp, *operands: LiteTensor) -> LiteTensor:
    return elementwise(builtin_name(op.type), *operands)


@lowers("FloorDiv Pow RealDiv TruncateDiv")
def without_int64(op: TfOp, x: LiteTensor, y: LiteTensor) -> LiteTensor:
    name = builtin_name(op.type)
    if name == "POW" and x.dtype.kind != "f":
        raise UnsupportedError("LiteRT's POW is not exact for integers.")
    if x.dtype == np.int64:
        return cast(elementwise(name, narrowed(x), narrowed(y)), np.int64)
    return elementwise(name, x, y)


@lowers("Cast")
def convert(op: TfOp, x: LiteTensor) -> LiteTensor:
    to = op.attr("DstT")
    if to == tf.bfloat16:
        raise UnsupportedError("LiteRT cannot round to bfloat16.")
    if to == tf.float16:
        exact = x.stored is not None and x.stored.dtype == np.float16
        return x if exact else cast(cast(x, np.float16), np.float32)
    if to == tf.float32 and is_quantized_weight(x):
        assert x.data is not None
        # Only int8 may have a scale for each channel.
        shift = 128 if x.dtype == np.uint8 else 0
        data = (x.data ^ np.uint8(shift)).view(np.int8) if shift else x.data
        return widened(constant(data, quantization=LiteQuantization(np.ones(1, np.float32), np.array([-shift]))))
    return cast(x, op.dtype)


@lowers("Sub Mul")
def subtract_or_multiply(op: TfOp, x: LiteTensor, y: LiteTensor) -> LiteTensor:
    """The zero point and the scale of a quantized weight go into its tensor, which stays quantized."""
    stored, given = x.stored, y.data
    old = None if stored is None or stored.data is None else stored.quantization
    if stored is None or old is None or given is None or op.shape != x.shape or np.any(old.scale != 1):
        return elementwise(op.type.upper(), x, y)
    axes = {x.rank - y.rank + axis for axis, size in enumerate(y.shape) if size != 1}
    axes |= {old.axis} if old.scale.size > 1 else set()
    scale, zero, given = np.broadcast_arrays(old.scale, old.zero_point, given.ravel() if len(axes) < 2 else np.nan)
    if op.type == "Mul" and np.all((given >= np.finfo(np.float32).tiny) & np.isfinite(given)):
        scale = given
    elif op.type == "Sub" and np.all(np.isin(zero + given, range(-128, 128))):
        zero = zero + given.astype(np.int64)
    else:
        return elementwise(op.type.upper(), x, y)
    return widened(replace(stored, quantization=LiteQuantization(scale, zero, min(axes, default=0))))


@lowers("Bitcast")
def bitcast(op: TfOp, x: LiteTensor) -> LiteTensor:
    if {op.attr("T"), op.attr("type")} & {tf.float16, tf.bfloat16}:
        raise UnsupportedError("LiteRT holds 16-bit floats in float32, so their bits cannot be read.")
    return emit("BITCAST", [x], op.shape, op.dtype)


@lowers("Relu")
def relu(op: TfOp, x: LiteTensor) -> LiteTensor:
    return elementwise("MAXIMUM", x, 0)


@lowers("LeakyRelu")
def leaky_relu(op: TfOp, x: LiteTensor) -> LiteTensor:
    return elementwise("LEAKY_RELU", x, alpha=op.attr("alpha"))


@lowers("Abs")
def absolute(op: TfOp, x: LiteTensor) -> LiteTensor:
    return elementwise("ABS", x) if x.dtype.kind == "f" else elementwise("MAXIMUM", x, elementwise("NEG", x))


@lowers("Softmax")
def softmax(op: TfOp, x: LiteTensor) -> LiteTensor:
    return elementwise("SOFTMAX", x, beta=1.0)


@lowers("DivNoNan")
def divide_or_zero(op: TfOp, x: LiteTensor, y: LiteTensor) -> LiteTensor:
    quotient = elementwise("DIV", x, y)
    if y.data is not None and y.data.all():
        return quotient
    return elementwise("SELECT_V2", elementwise("EQUAL", y, 0), 0, quotient)


@lowers("Erf")
def erf(op: TfOp, x: LiteTensor) -> LiteTensor:
    """Its Taylor series near zero. Elsewhere it follows from GELU(u) = u (1 + erf(u / sqrt(2))) / 2."""

    def from_gelu(x: TfTensor, u: TfTensor, gelu: TfTensor) -> TfTensor:
        terms = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(7)]
        series = x * tf.math.polyval([tf.constant(term, x.dtype) for term in reversed(terms)], x * x)
        far = tf.minimum(2 * gelu / u - 1, 1.0)
        return tf.where(tf.abs(x) >= 0.5, tf.where(x < 0, -far, far), series)

    u = elementwise("MUL", elementwise("MINIMUM", elementwise("ABS", x), 4), math.sqrt(2))
    (y,) = op.expanded(from_gelu, [x, u, elementwise("GELU", u)])
    return y


@expands("Sign")
def sign(op: TfOp, x: TfTensor) -> TfTensor:
    one = tf.ones([], x.dtype)
    return tf.where(x > 0, one, tf.where(x < 0, -one, x))


@expands("IsNan IsInf IsFinite")
def classify(op: TfOp, x: TfTensor) -> TfTensor:
    return x != x if op.type == "IsNan" else tf.abs(x) == math.inf if op.type == "IsInf" else tf.abs(x) < math.inf


def _log1p(x: TfTensor) -> TfTensor:
    """Near zero, it is the series of 2 atanh(x / (2 + x))."""
    u = x / (2 + x)
    series = u * tf.math.polyval([tf.constant(2 / k, x.dtype) for k in (11, 9, 7, 5, 3, 1)], u * u)
    return tf.where(tf.abs(x) < 0.4, series, tf.math.log(1 + x))


def _expm1(x: TfTensor) -> TfTensor:
    terms = [tf.constant(1 / math.factorial(k), x.dtype) for k in range(8, 0, -1)]
    return tf.where(tf.abs(x) < 0.5, x * tf.math.polyval(terms, x), tf.exp(x) - 1)


def _asinh(x: TfTensor) -> TfTensor:
    a = tf.abs(x)
    y = tf.where(a > 1e9, tf.math.log(a) + math.log(2), _log1p(a + a * a / (1 + tf.sqrt(1 + a * a))))
    return tf.where(x < 0, -y, y)


def _cosh(x: TfTensor) -> TfTensor:
    root = tf.exp(tf.abs(x) * 0.5)
    return 0.5 * root * root + 0.5 / root / root


_FORMULAS = {
    "Log1p": _log1p,
    "Expm1": lambda x: tf.where(x != x, x, _expm1(x)),
    "Softplus": lambda x: tf.maximum(x, 0.0) + _log1p(tf.exp(-tf.abs(x))),
    "Softsign": lambda x: x / (1 + tf.abs(x)),
    "Tan": lambda x: tf.sin(x) / tf.cos(x),
    "Atan": lambda x: tf.atan2(x, tf.ones_like(x)),
    "Asin": lambda x: tf.atan2(x, tf.sqrt((1 - x) * (1 + x))),
    "Acos": lambda x: tf.atan2(tf.sqrt((1 - x) * (1 + x)), x),
    "Cosh": _cosh,
    "Sinh": lambda x: tf.where(tf.abs(x) < 20, (_expm1(x) - _expm1(-x)) * 0.5, tf.sign(x) * _cosh(x)),
    "Asinh": _asinh,
    "Acosh": lambda x: tf.where(x < 1, math.nan, _asinh(tf.sqrt(x - 1) * tf.sqrt(x + 1))),
    "Atanh": lambda x: 0.5 * (_log1p(x) - _log1p(-x)),
    "Invert": lambda x: tf.constant(np.invert(x.dtype.as_numpy_dtype(0))) - x,
    "MulNoNan": lambda x, y: tf.where(y == 0, tf.zeros([], x.dtype), x * y),
    "TruncateMod": lambda x, y: tf.where(x < 0, -(-x % tf.abs(y)), x % tf.abs(y)),
}


@expands(" ".join(_FORMULAS))
def formula(op: TfOp, *operands: TfTensor) -> TfTensor:
    return _FORMULAS[op.type](*operands)  # type: ignore[operator]


@lowers("All Any Max Mean Min Prod Sum")
def reduce(op: TfOp, x: LiteTensor, axes: LiteTensor) -> LiteTensor:
    if axes.count == 0:
        return x
    axes = as_index(axes) if axes.data is None else ints(np.unique(axes.data % x.rank))
    y = checked(builtin_name(op.type), [x], [axes], op.shape, keepDims=op.attr("keep_dims"))
    if op.type in ("Max", "Min") and not x.count and x.dtype not in (np.bool_, np.int32, np.int64):
        # Of no elements, the kernels give the last finite number of the type that they compute in.
        low, high = (-math.inf, math.inf) if x.dtype.kind == "f" else whole_limits(ir.DataType.from_numpy(x.dtype))
        is_empty = elementwise("EQUAL", emit("REDUCE_MIN", [shape_of(x), ints([0])], (), keepDims=False), 0)
        return elementwise("SELECT_V2", is_empty, low if op.type == "Max" else high, y)
    return y


@lowers("ArgMax ArgMin")
def arg_extreme(op: TfOp, x: LiteTensor, axis: LiteTensor) -> LiteTensor:
    name = "ARG_MAX" if op.type == "ArgMax" else "ARG_MIN"
    x = narrowed(x) if x.dtype == np.int64 else x
    return emit(name, [cast(x, kernel_dtype(name, x.dtype)), as_index(axis)], op.shape, op.dtype, outputType=op.dtype)


@lowers("Cumsum")
def cumsum(op: TfOp, x: LiteTensor, axis: LiteTensor) -> LiteTensor:
    form = {"exclusive": op.attr("exclusive"), "reverse": op.attr("reverse")}
    return checked("CUMSUM", [x], [as_index(axis)], op.shape, **form)


@lowers("TopKV2")
def top_k(op: TfOp, x: LiteTensor, count: LiteTensor) -> list[LiteTensor]:
    wide = kernel_dtype("TOPK_V2", x.dtype)
    outputs = [LiteTensor(wide, op.shape), blank_like(op.raw.outputs[1])]
    values, places = emit_all("TOPK_V2", [cast(x, wide), count], outputs)
    return [cast(values, x.dtype), places]


@lowers("RandomUniform RandomStandardNormal")
def random(op: TfOp, shape: LiteTensor) -> LiteTensor:
    name = "RANDOM_UNIFORM" if op.type == "RandomUniform" else "RANDOM_STANDARD_NORMAL"
    seeds = {"seed": op.attr("seed"), "seed2": op.attr("seed2")}
    return emit(name, [as_index(shape)], op.shape, kernel_dtype(name, op.dtype), **seeds)
