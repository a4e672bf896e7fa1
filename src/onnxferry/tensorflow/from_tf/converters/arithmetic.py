"""Arithmetic, comparisons, logic and bits."""

import numpy as np
import onnx_ir as ir

from onnxferry.graph.expressions import floor_quotient, is_above_floor
from onnxferry.tensorflow.from_tf.builder import BOOL, INT64, STRING, TfBuilder, element_type
from onnxferry.tensorflow.from_tf.registry import converts, pointwise

_SAME = "Abs Ceil Floor Sqrt Exp Log Reciprocal Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Sigmoid"
_RENAMED = {
    **{name: name for name in f"{_SAME} Softplus Elu Selu Mul Div Greater Less".split()},
    "Inv": "Reciprocal",
    "RealDiv": "Div",
    "Maximum": "Max",
    "Minimum": "Min",
    "IsNan": "IsNaN",
    "GreaterEqual": "GreaterOrEqual",
    "LessEqual": "LessOrEqual",
    "Equal": "Equal",
    "LogicalNot": "Not",
    "LogicalAnd": "And",
    "LogicalOr": "Or",
}


@pointwise(" ".join(_RENAMED))
def one_node(b: TfBuilder, *operands: ir.Value) -> ir.Value:
    return b.op(_RENAMED[b.source.type], *operands)


@pointwise("Add AddV2", linear=True)
def add(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.StringConcat(x, y) if x.dtype == STRING else b.Add(x, y)


@pointwise("Sub", linear=True)
def subtract(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.Sub(x, y)


@pointwise("Neg", linear=True)
def negative(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.Neg(x)


@pointwise("AddN", linear=True)
def add_all(b: TfBuilder, terms: list[ir.Value]) -> ir.Value:
    total = terms[0]
    if not isinstance(total, ir.Value):
        b.refuse("it adds lists.")
    for term in terms[1:]:
        total = b.Add(total, term)
    return total


@converts("BiasAdd BiasAddV1", widens=True)
def add_bias(b: TfBuilder, x: ir.Value, bias: ir.Value, *, data_format: str = "NHWC") -> ir.Value:
    if data_format == "NCHW":
        bias = b.reshape(bias, -1, *[1] * (b.rank(x) - 2))
    return b.keeping_layout(b.Add, [x, bias])


@pointwise("Square")
def square(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.Mul(x, x)


@pointwise("SquaredDifference")
def squared_difference(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return square(b, b.Sub(x, y))


@pointwise("Rsqrt")
def reciprocal_root(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.Reciprocal(b.Sqrt(x))


@pointwise("Round Rint")
def round_to_even(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.Round(x) if b.is_float(x) else x


@pointwise("Sign")
def sign(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.Where(b.IsNaN(x), x, b.Sign(x)) if b.is_float(x) else b.Sign(x)


@pointwise("Pow")
def power(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    if b.is_float(x):
        return b.Pow(x, y)

    # Runtimes raise integers to a power as floats, which loses digits. This squares and multiplies.
    def step(_: ir.Value, result: ir.Value, base: ir.Value, exponent: ir.Value) -> list[ir.Value]:
        is_odd = b.Equal(b.Mod(exponent, 2), 1)
        return [b.Where(is_odd, b.Mul(result, base), result), b.Mul(base, base), b.Div(exponent, 2)]

    known = b.known(y)
    bits = b.dtype(x).bitwidth if known is None else int(known.max(initial=0)).bit_length()
    return b.loop(bits, [b.Add(b.Mul(b.Add(x, y), 0), 1), x, y], step)[0]


@pointwise("Mod TruncateMod")
def truncated_remainder(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.Mod(x, y, fmod=1) if b.is_float(x) else b.Sub(x, b.Mul(b.Div(x, y), y))


@pointwise("FloorMod")
def floor_remainder(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    if not b.is_float(x):
        return b.Mod(x, y)
    remainder = b.Mod(x, y, fmod=1)
    return b.Where(is_above_floor(b, remainder, y), b.Add(remainder, y), remainder)


@pointwise("FloorDiv")
def floor_divide(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.Floor(b.Div(x, y)) if b.is_float(x) else floor_quotient(b, x, y)


@pointwise("TruncateDiv")
def truncated_divide(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    quotient = b.Div(x, y)
    return b.Where(b.Less(quotient, 0), b.Ceil(quotient), b.Floor(quotient)) if b.is_float(x) else quotient


@pointwise("DivNoNan")
def divide_no_nan(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.Where(b.Equal(y, 0), 0, b.Div(x, y))


@pointwise("MulNoNan")
def multiply_no_nan(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.Where(b.Equal(y, 0), 0, b.Mul(x, y))


@pointwise("ClipByValue")
def clip(b: TfBuilder, x: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    return b.Max(b.Min(x, high), low)


@pointwise("Relu")
def relu(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.Relu(x) if b.is_float(x) else b.Max(x, 0)


@pointwise("Relu6")
def relu6(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.Clip(x, 0, 6)


@pointwise("LeakyRelu")
def leaky_relu(b: TfBuilder, x: ir.Value, *, alpha: float) -> ir.Value:
    return b.LeakyRelu(x, alpha=alpha)


@pointwise("Softsign")
def softsign(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.Softsign(x)


@pointwise("NotEqual")
def not_equal(b: TfBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.Not(b.Equal(x, y))


@pointwise("ApproximateEqual")
def nearly_equal(b: TfBuilder, x: ir.Value, y: ir.Value, *, tolerance: float) -> ir.Value:
    return b.Less(b.Abs(b.Sub(x, y)), tolerance)


@pointwise("IsInf")
def is_infinite(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.IsInf(b.precise(x))


@pointwise("IsFinite")
def is_finite(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.Less(b.Abs(x), np.inf)


@converts("SelectV2", pointwise=True, linear=True)
def select(b: TfBuilder, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(condition, x, y)


@converts("Select", linear=True)
def select_rows(b: TfBuilder, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    if b.rank(condition) == 1 and b.rank(x) > 1:
        condition = b.Unsqueeze(condition, axes=list(range(1, b.rank(x))))
    return b.select(condition, x, y)


@converts("Cast")
def cast(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.cast(x, element_type(b.source.outputs[0].dtype))


@converts("ToBool")
def to_bool(b: TfBuilder, x: ir.Value) -> ir.Value:
    if x.dtype == STRING and not b.rank(x):
        return not_equal(b, x, b.zero(STRING))
    return b.Greater(b.Size(x), 0) if b.rank(x) else b.cast(x, BOOL)


@converts("Bucketize", widens=True)
def bucketize(b: TfBuilder, x: ir.Value, *, boundaries: list[float]) -> ir.Value:
    # TensorFlow keeps the boundaries as float and compares integers as float too. NaN lands in the last bucket.
    x = x if b.is_float(x) else b.cast(x, ir.DataType.FLOAT)
    if not boundaries:
        return b.full(b.sizes(x), 0, INT64)
    is_below = b.Less(b.Unsqueeze(x, axes=[-1]), b.constant(boundaries, b.dtype(x)))
    return b.Sub(len(boundaries), b.ReduceSum(b.cast(is_below, ir.DataType.INT32), axes=[-1], keepdims=0))


@converts("BitwiseAnd BitwiseOr BitwiseXor Invert", pointwise=True)
def bitwise(b: TfBuilder, *operands: ir.Value) -> ir.Value:
    return b.op("BitwiseNot" if b.source.type == "Invert" else b.source.type, *operands)


@converts("LeftShift RightShift", pointwise=True)
def shift(b: TfBuilder, x: ir.Value, count: ir.Value) -> ir.Value:
    """ONNX shifts only unsigned integers. TensorFlow clamps the count to the width of the type."""
    dtype, is_left = b.dtype(x), b.source.type == "LeftShift"
    unsigned = ir.DataType.UINT64 if dtype.bitwidth == 64 else ir.DataType.UINT32
    x, count = b.widened(x), b.widened(count)
    last = dtype.bitwidth - 1
    count = b.cast(b.Clip(count, 0, last), unsigned)
    if is_left or not dtype.is_signed():
        return b.BitShift(b.cast(x, unsigned), count, direction="LEFT" if is_left else "RIGHT")
    # The bits of a negative number are inverted before and after, so that ones are shifted in.
    is_negative = b.Less(x, 0)
    inverted = b.cast(b.Where(is_negative, b.Sub(-1, x), x), unsigned)
    shifted = b.cast(b.BitShift(inverted, count, direction="RIGHT"), b.dtype(x))
    return b.Where(is_negative, b.Sub(-1, shifted), shifted)


@converts("PopulationCount")
def count_bits(b: TfBuilder, x: ir.Value) -> ir.Value:
    places = np.arange(b.dtype(x).bitwidth, dtype=np.uint64)
    shifted = b.BitShift(b.Unsqueeze(b.cast(x, ir.DataType.UINT64), axes=[-1]), places, direction="RIGHT")
    return b.ReduceSum(b.cast(b.Mod(shifted, 2), ir.DataType.INT32), axes=[-1], keepdims=0)
