"""Functions that ONNX lacks, in forms that keep their relative accuracy, and the losses."""

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.graph import expressions
from onnxferry.tensorflow.from_tf.builder import DOUBLE, INT64, TfBuilder
from onnxferry.tensorflow.from_tf.registry import converts, pointwise

# Past this argument, erfc is below the smallest normal double.
_ERFC_END = 26.5
_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


@pointwise("Log1p")
def log1p(b: TfBuilder, x: ir.Value) -> ir.Value:
    return expressions.log1p(b, b.precise(x))


@pointwise("Expm1")
def expm1(b: TfBuilder, x: ir.Value) -> ir.Value:
    return expressions.expm1(b, b.precise(x))


@pointwise("Xlogy Xlog1py Xdivy")
def unless_zero(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    x, y = b.precise(x), b.precise(y)
    if b.source.type == "Xdivy":
        return b.Where(b.Equal(x, 0), 0, b.Div(x, y))
    return b.Where(b.Equal(x, 0), 0, b.Mul(x, b.Log(y) if b.source.type == "Xlogy" else log1p(b, y)))


@pointwise("Erfc")
def erfc(b: TfBuilder, x: ir.Value) -> ir.Value:
    """1 - Erf is zero from 4 on. This is t * exp(p(t) - x^2) with t = 2 / (2 + |x|), for a fitted polynomial p."""
    if _is_in_gelu(b.source):
        return b.Sub(1, b.Erf(x))
    size = b.Abs(x := b.precise(x))
    t = b.Div(2, b.Add(size, 2))
    centred = b.Sub(b.Mul(t, 2), 1)
    exponent = expressions.polynomial(b, centred, _erfc_polynomial(24 if x.dtype == DOUBLE else 10))
    tail = b.Mul(t, b.Exp(b.Sub(exponent, b.Mul(x, x))))
    return b.Where(b.Less(x, 0), b.Sub(2, tail), tail)


@functools.cache
def _erfc_polynomial(degree: int) -> list[float]:
    """The coefficients of p in 2t - 1, highest first."""
    least = 2 / (2 + _ERFC_END)
    t = least + (1 - least) * (np.polynomial.chebyshev.chebpts1(200) + 1) / 2
    x = 2 / t - 2
    exponents = np.log(np.array([math.erfc(each) for each in x]) / t) + x * x
    series = np.polynomial.chebyshev.chebfit(2 * t - 1, exponents, degree)
    return [float(coefficient) for coefficient in np.polynomial.chebyshev.cheb2poly(series)[::-1]]


def _is_in_gelu(op: Any) -> bool:
    """Whether this is the Erfc of 0.5 * x * erfc(-x / sqrt(2)), which ONNX itself defines by Erf."""
    scaled, users = op.inputs[0].op, op.outputs[0].consumers()
    if scaled.type != "Mul" or scaled.inputs[0].op.type != "Neg" or [user.type for user in users] != ["Mul"]:
        return False
    halved, x = users[0].inputs[0].op, scaled.inputs[0].op.inputs[0]
    return bool(halved.type == "Mul" and halved.inputs[1] is x)


@pointwise("Lgamma")
def log_gamma(b: TfBuilder, x: ir.Value) -> ir.Value:
    """Stirling's series at x + 10, and the reflection for negative x. In double, since its terms cancel."""
    x = b.cast(x, DOUBLE)
    is_reflected = b.Less(x, 0)
    z = b.Where(is_reflected, b.Sub(1, x), x)
    skipped = functools.reduce(b.Add, (b.Log(b.Add(z, step)) for step in range(10)))
    z = b.Add(z, 10)
    series = expressions.polynomial(b, b.Reciprocal(b.Mul(z, z)), _STIRLING)
    result = b.Add(b.Sub(b.Mul(b.Sub(z, 0.5), b.Log(z)), z), b.Add(b.Div(series, z), math.log(2 * math.pi) / 2))
    result = b.Sub(result, skipped)
    sine = b.Abs(b.Sin(b.Mul(b.Sub(x, b.Round(x)), math.pi)))
    result = b.Where(is_reflected, b.Sub(b.Sub(math.log(math.pi), b.Log(sine)), result), result)
    return b.Where(b.Equal(b.Abs(x), np.inf), np.inf, b.Where(b.Or(b.Equal(x, 1), b.Equal(x, 2)), 0, result))


@pointwise("Atan2")
def atan2(b: TfBuilder, y: ir.Value, x: ir.Value) -> ir.Value:
    y, x = b.precise(y), b.precise(x)

    def has_minus(value: ir.Value) -> ir.Value:
        """True for -0.0 too, whose reciprocal is negative."""
        return b.Or(b.Less(value, 0), b.Less(b.Reciprocal(value), 0))

    height, width = b.Abs(y), b.Abs(x)
    # The ratio of two zeros or of two infinities would be NaN.
    ratio = b.Where(b.Equal(height, width), b.Sign(height), b.Div(height, width))
    angle = b.Atan(ratio)
    angle = b.Where(has_minus(x), b.Sub(math.pi, angle), angle)
    return b.Where(has_minus(y), b.Neg(angle), angle)


@converts("Softmax LogSoftmax", widens=True)
def softmax(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.op(b.source.type, x, axis=-1)


@converts("SoftmaxCrossEntropyWithLogits", widens=True)
def cross_entropy(b: TfBuilder, logits: ir.Value, labels: ir.Value) -> list[ir.Value]:
    logits, labels = b.precise(logits), b.precise(labels)
    loss = b.ReduceSum(b.Mul(labels, b.Neg(b.LogSoftmax(logits, axis=-1))), axes=[-1], keepdims=0)
    return [loss, b.Sub(b.Softmax(logits, axis=-1), labels)]


@converts("SparseSoftmaxCrossEntropyWithLogits", widens=True)
def sparse_cross_entropy(b: TfBuilder, logits: ir.Value, labels: ir.Value) -> list[ir.Value]:
    logits, labels = b.precise(logits), b.Unsqueeze(b.cast(labels, INT64), axes=[1])
    loss = b.Neg(b.Squeeze(b.GatherElements(b.LogSoftmax(logits, axis=-1), labels, axis=1), axes=[1]))
    is_label = b.Equal(labels, b.count_to(b.dim(logits, 1)))
    return [loss, b.Sub(b.Softmax(logits, axis=-1), b.cast(is_label, b.dtype(logits)))]
