"""Standard ops in terms of others that runtimes have for float64 and 64-bit integers, so that no digit is lost.

A form takes a builder, the node and its inputs, and is written for opset 13 on.
It raises FormError where it does not apply.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.graph.expressions import (
    elu,
    expm1,
    followed_by,
    leaky_relu,
    local_response_norm,
    log1p,
    selu,
    softplus,
    softsign,
    standardize,
)
from onnxferry.graph.op_attributes import gemm_factors, gemm_order
from onnxferry.graph.op_families import TOTALS
from onnxferry.graph.schemas import attribute_value, standard_schema, stated_attributes
from onnxferry.ops.body import Body
from onnxferry.ops.definition import FormError
from onnxferry.ops.whole_reductions import extreme_exactly, from_signed_order, in_signed_order, reduce_exactly
from onnxferry.rewrites import exact_windows

ExactForm = Callable[..., ir.Value | Sequence[ir.Value]]

_T = ir.DataType
# Beyond this, erf rounds to 1. Up to it, a quadrature of that many points is right to the last bits.
_ERF_LIMIT, _ERF_POINTS = 6.0, 24
# Beyond this, adding 1 to the square of a number changes nothing.
_LARGE = 2.0**28
# Each channel of a window takes a node.
_WIDEST_LRN = 4096


def exact_form(node: ir.Node) -> ExactForm | None:
    dtype = next((value.dtype for value in node.inputs if value is not None), None)
    if node.domain or dtype is None:
        return None
    if dtype == _T.UINT64 and node.op_type in ("ArgMax", "ArgMin", "TopK", "Unique"):
        return _in_signed_order
    return _ANY_TYPE.get(node.op_type) or (_FLOAT64 if dtype == _T.DOUBLE else _INTEGERS).get(node.op_type)


def _clip(b: Body, node: ir.Node, x: ir.Value, low: ir.Value | None = None, high: ir.Value | None = None) -> ir.Value:
    x = x if low is None else b.Max(x, low)
    return x if high is None else b.Min(x, high)


def _gemm(b: Body, node: ir.Node, x: ir.Value, w: ir.Value, c: ir.Value | None = None) -> ir.Value:
    try:
        alpha, beta = gemm_factors(stated_attributes(node).get, b.dtype(x), has_addend=c is not None)
    except UnsupportedError as error:
        raise FormError(str(error)) from error

    def scaled(value: ir.Value, factor: float) -> ir.Value:
        return value if factor == 1 else b.Mul(value, factor)

    if node.attributes.get_int("transA", 0):
        x = b.Transpose(x, perm=gemm_order(True, b.rank(x) if b.opset >= 29 else 2))
    w = b.Transpose(w, perm=[1, 0]) if node.attributes.get_int("transB", 0) else w
    product = scaled(b.MatMul(x, w), alpha)
    return product if c is None or not beta else b.Add(product, scaled(c, beta))


def _one_hot(b: Body, node: ir.Node, indices: ir.Value, depth: ir.Value, values: ir.Value) -> ir.Value:
    if (indices.dtype, depth.dtype, values.dtype) == (_T.INT64, _T.INT64, _T.FLOAT):
        raise FormError("it has the plainest types already.")
    hot = b.OneHot(
        b.cast(indices, _T.INT64), b.cast(depth, _T.INT64), np.array([0, 1], np.float32), **stated_attributes(node)
    )
    return b.Gather(values, b.cast(hot, _T.INT64))


def _non_zero(b: Body, node: ir.Node, x: ir.Value) -> ir.Value:
    if x.dtype in (_T.BOOL, _T.STRING):
        raise FormError("it is no number.")
    return b.NonZero(b.cast(x, _T.BOOL))


def _resize(b: Body, node: ir.Node, x: ir.Value, *others: ir.Value | None) -> ir.Value:
    """The nearest neighbour only picks elements, so their positions can be resized in their place."""
    mode = node.attributes.get_string("coordinate_transformation_mode")
    if node.attributes.get_string("mode", "nearest") != "nearest" or mode == "tf_crop_and_resize":
        raise FormError("it computes new elements.")
    if x.dtype == _T.INT32:
        raise FormError("it has the type of positions already.")
    positions = b.Reshape(b.cast(b.count_to(b.Size(x)), _T.INT32), b.Shape(x))
    return b.Gather(b.Reshape(x, [-1]), b.Resize(positions, *others, **stated_attributes(node)))


def _extreme(b: Body, node: ir.Node, x: ir.Value, *axes: ir.Value | None) -> ir.Value:
    if (dtype := b.dtype(x)) in (_T.INT32, _T.INT64) or dtype.is_floating_point():
        raise FormError("no wider type is at hand.")
    return extreme_exactly(
        b, node.op_type, x, dtype, lambda y, _: b.op(node.op_type, y, *axes, **stated_attributes(node))
    )


def _total(b: Body, node: ir.Node, x: ir.Value, given: ir.Value | None = None) -> ir.Value:
    """One of `TOTALS` on integers."""
    axes = node.attributes.get_ints("axes", ()) if given is None else b.value(given)
    if axes is None:
        raise FormError("its axes are not constant.")
    is_all = not len(axes) and not stated_attributes(node).get("noop_with_empty_axes")
    chosen = sorted({int(axis) % b.rank(x) for axis in (range(b.rank(x)) if is_all else axes)})
    y = b.cast(x, _T.INT64)
    if node.op_type == "ReduceSumSquare":
        y = b.Mul(y, y)
    elif node.op_type == "ReduceL1" and b.dtype(x).is_signed():
        y = b.Abs(y)
    y = reduce_exactly(b, "ReduceProd" if node.op_type == "ReduceProd" else "ReduceSum", y, chosen)
    keeps_axes = node.attributes.get_int("keepdims", 1)
    return b.cast(b.Unsqueeze(y, axes=chosen) if chosen and keeps_axes else y, b.dtype(x))


def _in_signed_order(b: Body, node: ir.Node, x: ir.Value, *others: ir.Value | None) -> list[ir.Value]:
    signed = in_signed_order(b, x)
    results = list(b.outputs(node.op_type, len(node.outputs), signed, *others, **stated_attributes(node)))
    if not node.op_type.startswith("Arg"):
        results[0] = from_signed_order(b, results[0])
    return results


def _spatial_axes(b: Body, x: ir.Value) -> list[int]:
    return list(range(2, b.rank(x)))


def _global_lp_pool(b: Body, node: ir.Node, x: ir.Value) -> ir.Value:
    p = node.attributes.get_int("p", 2)
    return b.Pow(b.ReduceSum(b.Pow(b.Abs(x), p), axes=_spatial_axes(b, x)), 1 / p)


def _instance_norm(b: Body, node: ir.Node, x: ir.Value, scale: ir.Value, bias: ir.Value) -> ir.Value:
    axes = _spatial_axes(b, x)
    normal = standardize(b, x, _attribute(b, node, "epsilon"), axes)[0]
    return b.Add(b.Mul(normal, followed_by(b, scale, len(axes))), followed_by(b, bias, len(axes)))


def _lrn(b: Body, node: ir.Node, x: ir.Value) -> ir.Value:
    given = {name: _attribute(b, node, name) for name in ("size", "alpha", "beta", "bias")}
    if not 0 < (given["size"] or 0) <= _WIDEST_LRN:
        raise FormError(f"its size is not from 1 to {_WIDEST_LRN}.")
    return local_response_norm(b, x, b.rank(x), b.built_size(x, 1), **given)


def _hardmax(b: Body, node: ir.Node, x: ir.Value) -> ir.Value:
    axis = node.attributes.get_int("axis", -1)
    is_largest = b.Equal(x, b.ReduceMax(x, axes=[axis]))
    return b.cast(b.Hardmax(b.cast(is_largest, _T.FLOAT), axis=axis), _T.DOUBLE)


def _attribute(b: Body, node: ir.Node, name: str) -> Any:
    schema = standard_schema(node.op_type, b.opset)
    return schema and attribute_value(node, schema, name)


def _hard_sigmoid(b: Body, x: ir.Value, alpha: float, beta: float) -> ir.Value:
    return b.Min(b.Max(b.Add(b.Mul(x, alpha), beta), 0.0), 1.0)


def _cosh(b: Body, node: ir.Node, x: ir.Value) -> ir.Value:
    # The whole exponential would overflow a little before the result does.
    root = b.Exp(b.Mul(b.Abs(x), 0.5))
    return b.Add(b.Mul(b.Mul(root, 0.5), root), b.Mul(b.Exp(b.Neg(b.Abs(x))), 0.5))


def _sinh(b: Body, node: ir.Node, x: ir.Value) -> ir.Value:
    near = b.Mul(b.Sub(expm1(b, x), expm1(b, b.Neg(x))), 0.5)
    return b.Where(b.Less(b.Abs(x), 20.0), near, b.Mul(b.Sign(x), _cosh(b, node, x)))


def _asinh(b: Body, node: ir.Node, x: ir.Value) -> ir.Value:
    size, square = b.Abs(x), b.Mul(x, x)
    near = log1p(b, b.Add(size, b.Div(square, b.Add(b.Sqrt(b.Add(square, 1.0)), 1.0))))
    return b.Mul(b.Sign(x), b.Where(b.Less(size, _LARGE), near, b.Add(b.Log(size), math.log(2))))


def _acosh(b: Body, node: ir.Node, x: ir.Value) -> ir.Value:
    above = b.Sub(x, 1.0)
    near = log1p(b, b.Add(above, b.Mul(b.Sqrt(above), b.Sqrt(b.Add(x, 1.0)))))
    return b.Where(b.Less(x, _LARGE), near, b.Add(b.Log(x), math.log(2)))


def _angle(b: Body, node: ir.Node, x: ir.Value) -> ir.Value:
    """Asin, Acos and Atan. The float32 result is corrected twice by the tangent of its error, which cubes it."""
    angle = b.cast(b.op(node.op_type, b.cast(x, _T.FLOAT)), _T.DOUBLE)
    if node.op_type == "Atan":
        rise, run = b.Min(b.Max(x, -1e150), 1e150), b.constant(1.0, _T.DOUBLE)
    else:
        other = b.Sqrt(b.Mul(b.Sub(1.0, x), b.Add(1.0, x)))
        rise, run = (x, other) if node.op_type == "Asin" else (other, x)
    for _ in range(2):
        sine, cosine = b.Sin(angle), b.Cos(angle)
        across, along = b.Sub(b.Mul(rise, cosine), b.Mul(run, sine)), b.Add(b.Mul(run, cosine), b.Mul(rise, sine))
        angle = b.Add(angle, b.Div(across, along))
    return angle


def _erf(b: Body, node: ir.Node, x: ir.Value) -> ir.Value:
    """The integral that defines it, by Gauss-Legendre quadrature. Its integrand is even, so half the points do."""
    points, weights = (each[_ERF_POINTS:] for each in np.polynomial.legendre.leggauss(2 * _ERF_POINTS))
    bounded = b.Min(b.Max(x, -_ERF_LIMIT), _ERF_LIMIT)
    terms = b.Exp(b.Mul(b.Unsqueeze(b.Mul(bounded, bounded), axes=[-1]), -(points**2)))
    integral = b.ReduceSum(b.Mul(terms, weights / weights.sum() * 2 / math.sqrt(math.pi)), axes=[-1], keepdims=0)
    return b.Where(
        b.Less(b.Abs(x), _ERF_LIMIT), b.Min(b.Max(b.Mul(x, integral), -1.0), 1.0), b.Div(bounded, _ERF_LIMIT)
    )


_ANY_TYPE: dict[str, ExactForm] = {
    "Clip": _clip,
    "Gemm": _gemm,
    "NonZero": _non_zero,
    "OneHot": _one_hot,
    "PRelu": lambda b, node, x, slope: b.Where(b.Less(x, 0), b.Mul(x, slope), x),
    "Relu": lambda b, node, x: b.Max(x, 0),
    "Resize": _resize,
    "Sum": lambda b, node, *terms: functools.reduce(b.Add, terms),
}
_INTEGERS: dict[str, ExactForm] = {
    "Abs": lambda b, node, x: b.Max(x, b.Neg(x)) if b.dtype(x).is_signed() else x,
    "Neg": lambda b, node, x: b.Sub(0, x),
    **dict.fromkeys(TOTALS, _total),
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "Sign": lambda b, node, x: b.Sub(*(b.cast(test, b.dtype(x)) for test in (b.Greater(x, 0), b.Less(x, 0)))),
}
_FLOAT64: dict[str, ExactForm] = {
    "Acos": _angle,
    "Acosh": _acosh,
    "Asin": _angle,
    "Asinh": _asinh,
    "Atan": _angle,
    "Atanh": lambda b, node, x: b.Mul(b.Sub(log1p(b, x), log1p(b, b.Neg(x))), 0.5),
    "AveragePool": exact_windows.average_pool,
    "Conv": exact_windows.convolution,
    "ConvTranspose": exact_windows.convolution,
    "Cosh": _cosh,
    "Elu": lambda b, node, x: elu(b, x, _attribute(b, node, "alpha")),
    "Erf": _erf,
    "GlobalAveragePool": lambda b, node, x: b.ReduceMean(x, axes=_spatial_axes(b, x)),
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": lambda b, node, x: b.ReduceMax(x, axes=_spatial_axes(b, x)),
    "HardSigmoid": lambda b, node, x: _hard_sigmoid(b, x, _attribute(b, node, "alpha"), _attribute(b, node, "beta")),
    "HardSwish": lambda b, node, x: b.Mul(x, _hard_sigmoid(b, x, 1 / 6, 0.5)),
    "Hardmax": _hardmax,
    "InstanceNormalization": _instance_norm,
    "LRN": _lrn,
    "LeakyRelu": lambda b, node, x: leaky_relu(b, x, _attribute(b, node, "alpha")),
    "LpPool": exact_windows.lp_pool,
    "Mean": lambda b, node, *terms: b.Div(functools.reduce(b.Add, terms), len(terms)),
    "Selu": lambda b, node, x: selu(b, x, _attribute(b, node, "alpha"), _attribute(b, node, "gamma")),
    "Sinh": _sinh,
    "Softplus": lambda b, node, x: softplus(b, x),
    "Softsign": lambda b, node, x: softsign(b, x),
    "Tan": lambda b, node, x: b.Div(b.Sin(x), b.Cos(x)),
    "ThresholdedRelu": lambda b, node, x: b.Where(b.Greater(x, _attribute(b, node, "alpha")), x, 0.0),
}
