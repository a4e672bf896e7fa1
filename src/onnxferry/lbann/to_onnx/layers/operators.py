"""Entry-wise arithmetic, comparisons and logic. Truth values are 0 and 1."""

import math
from collections.abc import Callable

import onnx_ir as ir

from onnxferry.graph import expressions
from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model import operator_messages
from onnxferry.lbann.model.schema import Empty
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.layers import functions
from onnxferry.lbann.to_onnx.registry import converts, entrywise

Expression = Callable[..., ir.Value]

# The operators that are one op of ONNX's, in both directions.
_LIKE_ONNX = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor log reciprocal sign sin sinh sqrt tan tanh"
)
UNARY_OPS = {kind: kind.capitalize() for kind in _LIKE_ONNX.split()} | {"negative": "Neg"}
_ARITHMETIC = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "pow": "Pow",
    "max": "Max",
    "min": "Min",
}
_COMPARISONS = {
    "equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
}
_LOGIC = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor"}
BINARY_OPS = _ARITHMETIC | _COMPARISONS | _LOGIC


def _op(op_type: str) -> Expression:
    return lambda c, *operands: c.op(op_type, *operands)


def _comparison(op_type: str) -> Expression:
    return lambda c, x, y: c.as_number(c.main(op_type, x, y))


def _not_equal(c: LayerContext, x: ir.Value, y: ir.Value | float) -> ir.Value:
    return c.as_number(c.Not(c.main("Equal", x, y)))


def _is_true(c: LayerContext, x: ir.Value) -> ir.Value:
    """NaN is false."""
    return c.Greater(c.Abs(x), 0.0)


def _logical(op_type: str) -> Expression:
    return lambda c, *operands: c.as_number(c.main(op_type, *(_is_true(c, x) for x in operands)))


def _finite_or_zero(c: LayerContext, y: ir.Value) -> ir.Value:
    return c.Where(c.Less(c.Abs(y), math.inf), y, 0.0)


def _square(c: LayerContext, x: ir.Value) -> ir.Value:
    return c.Mul(x, x)


def _gelu(c: LayerContext, x: ir.Value) -> ir.Value:
    if not c.as_first_release:
        return expressions.tanh_gelu(c, x)
    cube = c.Mul(c.Mul(c.Mul(x, expressions.GELU_CUBIC), x), x)
    inner = c.Mul(c.Add(x, cube), math.sqrt(2 / math.pi))
    return c.Mul(c.Mul(x, 0.5), c.Add(c.Tanh(inner), 1.0))


def _with_constant(kind: str, expression: Expression) -> None:
    @converts(kind, hint="shape")
    def convert(c: LayerContext, params: operator_messages.WithConstant, x: ir.Value) -> ir.Value:
        return expression(c, x, params.constant)


for _kind, _op_type in UNARY_OPS.items():
    entrywise(_kind, _op(_op_type))
entrywise("square", _square)
entrywise("rsqrt", lambda c, x: c.Reciprocal(c.Sqrt(x)))
entrywise("expm1", expressions.expm1)
entrywise("log1p", expressions.log1p)
entrywise("erf_inv", functions.erf_inv)
entrywise("round", functions.round_half_away, note="Halves go away from zero.")
entrywise("gelu", _gelu, note="The tanh approximation.")
entrywise("safe_reciprocal", lambda c, x: _finite_or_zero(c, c.main("Reciprocal", x)))
entrywise("logical_not", _logical("Not"))
entrywise("mod", lambda c, x, y: c.Mod(x, y, fmod=1), parents=2)
entrywise("safe_divide", lambda c, x, y: _finite_or_zero(c, c.main("Div", x, y)), parents=2)
entrywise("squared_difference", lambda c, x, y: _square(c, c.Sub(x, y)), parents=2)
for _ops, _form in ((_ARITHMETIC, _op), (_COMPARISONS, _comparison), (_LOGIC, _logical)):
    for _kind, _op_type in _ops.items():
        entrywise(_kind, _form(_op_type), parents=2)
        if _kind in operator_messages.CONSTANT_FORMS:
            _with_constant(operator_messages.CONSTANT_FORMS[_kind][0], _form(_op_type))
_with_constant("constant_subtract", lambda c, x, constant: c.Sub(constant, x))
_with_constant("not_equal_constant", _not_equal)


@converts("not_equal", parents=2, same_shapes=True, hint="shape", note="Inverted on a GPU up to 0.99, as in LBANN.")
def not_equal(c: LayerContext, params: operator_messages.NotEqual, x: ir.Value, y: ir.Value) -> ir.Value:
    if params.inverted_on_gpu and not c.on_cpu:
        c.remark("up to LBANN 0.99, the GPU code gives 1 for equal entries. The model repeats that fault")
        return c.as_number(c.main("Equal", x, y))
    return _not_equal(c, x, y)


@converts("clamp", hint="shape")
def clamp(c: LayerContext, params: operator_messages.Clamp, x: ir.Value) -> ir.Value:
    if not params.min <= params.max:
        c.refuse(f"min ({params.min}) is above max ({params.max}). An absent bound is 0.")
    return c.Clip(x, params.min, params.max)


@converts("select", parents=None, same_shapes=True, hint="shape")
def select(c: LayerContext, params: operator_messages.Select, x: ir.Value, *branches: ir.Value) -> ir.Value:
    wanted = 2 - params.constant_if_true - params.constant_if_false
    if len(branches) != wanted:
        c.mismatch(f"with these constants it needs {wanted + 1} parents, but has {len(branches) + 1}.")
    if_true = c.number(params.value_if_true) if params.constant_if_true else branches[0]
    if_false = c.number(params.value_if_false) if params.constant_if_false else branches[-1]
    return c.Where(c.Less(c.Abs(c.Sub(x, params.value)), params.epsilon), if_true, if_false)


@converts("sum", parents=None, same_shapes=True)
def total(c: LayerContext, params: Empty, *operands: ir.Value) -> ir.Value:
    # Runtimes fuse Add into a convolution before it, but not always Sum.
    return c.Add(*operands) if len(operands) == 2 else c.Sum(*operands)


@converts("weighted_sum", parents=None, same_shapes=True)
def weighted_sum(c: LayerContext, params: messages.WeightedSum, *operands: ir.Value) -> ir.Value:
    factors = params.scaling_factors
    if len(factors) != len(operands):
        c.mismatch(f"it has {len(factors)} scaling factors for {len(operands)} parents.")
    return c.Sum(*(x if factor == 1 else c.Mul(x, factor) for x, factor in zip(operands, factors, strict=True)))


@converts("hadamard", parents=None, same_shapes=True)
def hadamard(c: LayerContext, params: Empty, product: ir.Value, *others: ir.Value) -> ir.Value:
    for other in others:
        product = c.Mul(product, other)
    return product


@converts("cross_grid_sum", parents=None, same_shapes=True, compared=False, note="One parent for each subgrid.")
def cross_grid_sum(c: LayerContext, params: Empty, *operands: ir.Value) -> list[ir.Value]:
    return [_across_subgrids(c, operands)] * c.layer.output_count


@converts("cross_grid_sum_slice", parents=None, same_shapes=True, compared=False, note="One parent for each subgrid.")
def cross_grid_sum_slice(c: LayerContext, params: Empty, *operands: ir.Value) -> list[ir.Value]:
    *leading, last = c.dims(operands[0])
    c.expect(last % len(operands) == 0, f"a last dimension that {len(operands)} subgrids can share")
    summed, step = _across_subgrids(c, operands), last // len(operands)
    starts = range(0, step * c.layer.output_count, step)
    return [c.shaped(c.Slice(summed, [start], [start + step], [-1]), [*leading, step]) for start in starts]


def _across_subgrids(c: LayerContext, operands: tuple[ir.Value, ...]) -> ir.Value:
    if c.layer.output_count > len(operands):
        c.mismatch(f"it has {c.layer.output_count} children for {len(operands)} parents, and needs one each.")
    return c.shaped(c.main("Sum", *operands), c.dims(operands[0]))
