"""Ops that work on each element: arithmetic, comparisons, logic and activations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from onnxferry.graph.expressions import GELU_CUBIC
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.reduction import opaque
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter, pointwise
from onnxferry.tensorflow.sizes import divide
from onnxferry.tensorflow.tensors import Reshaped, TensorOperand

# The ops that are one op of TensorFlow's. Those with more than two inputs apply it in turn.
_SAME_NAME = """Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Round Sin
    Sinh Sqrt Tan Sub Equal Greater Less BitwiseAnd BitwiseOr BitwiseXor"""
_KERNELS = {
    **{name: name for name in _SAME_NAME.split()},
    "Max": "Maximum",
    "Min": "Minimum",
    "GreaterOrEqual": "GreaterEqual",
    "LessOrEqual": "LessEqual",
    "IsNaN": "IsNan",
    "BitwiseNot": "Invert",
}
_SEVERAL_STEPS = "Sigmoid Softplus Softsign Tanh"


def _direct(kernel: str) -> Callable[..., TfTensor]:
    op = getattr(tf.raw_ops, kernel)

    def unary(x: TfTensor) -> TfTensor:
        return op(features=x) if kernel in ("Relu", "Softplus", "Softsign") else op(x=x)

    def compute(n: Call, *operands: TfTensor) -> TfTensor:
        if n.schema.max_input == 1:
            return n.kernel(kernel, unary, *operands)
        return n.kernel(kernel, lambda *xs: functools.reduce(lambda x, y: op(x=x, y=y), xs), *operands)

    return compute


for _op, _kernel in _KERNELS.items():
    pointwise(_op)(_direct(_kernel))
for _op in _SEVERAL_STEPS.split():
    pointwise(_op, precise=True)(_direct(_op))


@converter("Relu")
def relu(n: Call) -> TensorOperand:
    if isinstance(x := n.tensor(0), Reshaped):
        return Reshaped(tf.nn.relu(x.source), x.held_sizes, x.order)
    return n.pointwise(functools.partial(_direct("Relu"), n))


@pointwise("Shrink", precise=True)
def shrink(n: Call, x: TfTensor) -> TfTensor:
    """The standard's function would round the attributes to an integer input's type."""
    wide = tf.float64 if x.dtype.is_integer else x.dtype
    y, (bias, limit) = tf.cast(x, wide), (n.constant(n.attr(name), wide).get() for name in ("bias", "lambd"))
    return tf.cast(tf.where(y < -limit, y + bias, tf.where(y > limit, y - bias, tf.zeros([], wide))), x.dtype)


def add(x: TfTensor, y: TfTensor) -> TfTensor:
    """TensorFlow's optimizer takes a term of shape [1, N] for a bias, and fuses it into kernels that fail on it."""

    def trimmed(term: TfTensor, other: TfTensor) -> TfTensor:
        if term.shape.rank is None or not 1 < term.shape.rank <= (other.shape.rank or 0):
            return term
        leading = list(range(term.shape.rank - 1))
        return tf.squeeze(term, leading) if all(term.shape[axis] == 1 for axis in leading) else term

    y = trimmed(y, x)
    return tf.add(trimmed(x, y), y)


def _grouped(n: Call, operands: Sequence[TfTensor], *op_types: str) -> list[TfTensor]:
    """TensorFlow's optimizer would regroup a sum of sums or a product of products, which can cancel or overflow."""
    sources = [None if value is None else value.producer() for value in n.node.inputs]
    pairs = zip(operands, sources, strict=True)
    return [opaque(x) if source is not None and source.op_type in op_types else x for x, source in pairs]


@pointwise("Add Sum")
def total(n: Call, *terms: TfTensor) -> TfTensor:
    return functools.reduce(add, _grouped(n, terms, "Add", "Sum"))


@pointwise("Mul")
def times(n: Call, *factors: TfTensor) -> TfTensor:
    return n.kernel("Mul", tf.multiply, *_grouped(n, factors, "Mul"))


@pointwise("Gelu", precise=True)
def gelu(n: Call, x: TfTensor) -> TfTensor:
    if n.attr("approximate") == "none":
        return n.profile.hint(0.5 * x * (1 + tf.math.erf(x * math.sqrt(0.5))), "GELU", x)
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its digits where it is near 0.
    return x * tf.sigmoid(2 * math.sqrt(2 / math.pi) * (x + GELU_CUBIC * (x * x * x)))


@pointwise("Abs")
def absolute(n: Call, x: TfTensor) -> TfTensor:
    return x if x.dtype.is_unsigned else tf.abs(x)


@pointwise("Sign")
def sign(n: Call, x: TfTensor) -> TfTensor:
    return tf.minimum(x, 1) if x.dtype.is_unsigned else tf.sign(x)


@pointwise("Div")
def div(n: Call, x: TfTensor, y: TfTensor) -> TfTensor:
    # TensorFlow's optimizer would turn x / sqrt(y) into x * rsqrt(y), by which 3 / sqrt(9) can fall short of 1.
    return tf.truncatediv(x, y) if x.dtype.is_integer else tf.realdiv(x, opaque(y))


@pointwise("Reciprocal")
def reciprocal(n: Call, x: TfTensor) -> TfTensor:
    # TensorFlow's own kernel only approximates.
    return div(n, n.constant(1, x.dtype).get(), x)


@pointwise("Mod", precise=True)
def mod(n: Call, x: TfTensor, y: TfTensor) -> TfTensor:
    if x.dtype.is_floating:
        if n.attr("fmod"):
            return tf.truncatemod(x, y)
        rest = tf.math.floormod(x, y)
        return tf.where(rest == 0, tf.abs(rest) * tf.sign(y), rest)
    if x.dtype.is_unsigned:
        return tf.math.floormod(x, y)
    # The smallest integer over -1 overflows, which would end the process.
    y = tf.where(y == -1, tf.ones_like(y), y)
    return n.kernel("TruncateMod", tf.truncatemod, x, y) if n.attr("fmod") else tf.math.floormod(x, y)


@pointwise("Pow", precise=True)
def power(n: Call, x: TfTensor, y: TfTensor) -> TfTensor:
    exponent = n.const(1) if n.tensor(1).shape == () else None
    if exponent is not None and exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    if x.dtype.is_integer and y.dtype.is_integer:
        # TensorFlow refuses negative powers. All but those of 1 and -1 round to zero.
        base, y = tf.cast(x, tf.int64), tf.cast(y, tf.int64)
        result = tf.pow(base, tf.where(y < 0, y % 2, y))
        return tf.cast(tf.where((y < 0) & (tf.abs(base) != 1), tf.constant(0, tf.int64), result), x.dtype)
    common = x.dtype if x.dtype == y.dtype or (n.profile.built_in_only and x.dtype.is_floating) else tf.float64
    return tf.cast(tf.pow(tf.cast(x, common), tf.cast(y, common)), x.dtype)


@pointwise("Mean", precise=True)
def mean(n: Call, *operands: TfTensor) -> TfTensor:
    return divide(functools.reduce(tf.add, operands), len(operands))


@pointwise("Clip")
def clip(n: Call, x: TfTensor, low: TfTensor = None, high: TfTensor = None) -> TfTensor:
    x = x if low is None else tf.maximum(x, tf.reshape(low, []))
    return x if high is None else tf.minimum(x, tf.reshape(high, []))


@pointwise("LeakyRelu", precise=True)
def leaky_relu(n: Call, x: TfTensor) -> TfTensor:
    alpha = n.attr("alpha")
    if 0 < alpha < 1:
        return tf.nn.leaky_relu(x, alpha)
    return prelu(n, x, n.constant(alpha, x.dtype).get())


@pointwise("PRelu")
def prelu(n: Call, x: TfTensor, slope: TfTensor) -> TfTensor:
    return tf.where(x < 0, x * slope, x)


@pointwise("Where")
def where(n: Call, condition: TfTensor, x: TfTensor, y: TfTensor) -> TfTensor:
    return n.kernel("SelectV2", functools.partial(tf.where, condition), x, y)


@pointwise("IsInf")
def is_inf(n: Call, x: TfTensor) -> TfTensor:
    wanted = ((x > 0) & bool(n.attr("detect_positive"))) | ((x < 0) & bool(n.attr("detect_negative")))
    return tf.math.is_inf(x) & wanted


@pointwise("Not")
def negation(n: Call, x: TfTensor) -> TfTensor:
    # TensorFlow's optimizer turns LogicalNot(a < b) into a >= b, which is wrong for NaN.
    return tf.equal(x, False)


@pointwise("And Or Xor")
def logic(n: Call, x: TfTensor, y: TfTensor) -> TfTensor:
    return {"And": tf.logical_and, "Or": tf.logical_or, "Xor": tf.not_equal}[n.node.op_type](x, y)


@pointwise("BitShift")
def bit_shift(n: Call, x: TfTensor, y: TfTensor) -> TfTensor:
    # TensorFlow shifts by one bit less than the type has, at most.
    inside, zero = (y >= 0) & (y < 8 * x.dtype.size), tf.zeros([], x.dtype)
    if n.attr("direction") == "LEFT":
        return tf.where(inside, tf.bitwise.left_shift(x, y), zero)
    return tf.where(inside, tf.bitwise.right_shift(x, y), tf.where(x < 0, tf.bitwise.invert(zero), zero))


@converter("Identity")
def identity(n: Call) -> Any:
    return n.item(0)
