"""Quantized ops for a target that has only QuantizeLinear and DequantizeLinear, signed and without a zero point."""

import functools

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.types import dims
from onnxferry.data import Array
from onnxferry.graph.constants import constant_array, constant_tensor
from onnxferry.graph.op_attributes import quantizing_precision, scale_axis
from onnxferry.graph.op_families import QDQ
from onnxferry.graph.schemas import stated_attributes
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.quantized.arithmetic import saturate, spread_array
from onnxferry.ops.builtin.quantized.packing import block_numbers
from onnxferry.targets.tensorrt_limits import quantized_value

_T = ir.DataType
_SIGNED = {_T.UINT8: _T.INT8, _T.UINT4: _T.INT4}
# So many products of two bytes add up to less than 2^24, which float32 holds exactly.
_EXACT_TERMS = 256


def dynamic_quantize(b: Body, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    low, high = b.Min(b.ReduceMin(x, keepdims=0), 0.0), b.Max(b.ReduceMax(x, keepdims=0), 0.0)
    scale = b.Where(b.Equal(low, high), 1.0, b.Div(b.Sub(high, low), 255.0))
    zero = b.Round(b.Clip(b.Div(b.Neg(low), scale), 0.0, 255.0))
    return [saturate(b, b.Add(b.Round(b.Div(x, scale)), zero), _T.UINT8), scale, b.cast(zero, _T.UINT8)]


def inner_size(node: ir.Node) -> int | None:
    """The length of the sums of a matrix product, if it is fixed."""
    left, right = dims(node.inputs[0]), dims(node.inputs[1])
    if not left or not right:
        return None
    return next((size for size in (left[-1], right[-2:][0]) if isinstance(size, int)), None)


def integer_matmul(
    b: Body, node: ir.Node, x: ir.Value, w: ir.Value, x_zero: ir.Value | None = None, w_zero: ir.Value | None = None
) -> ir.Value:
    """In floats, a few terms at a time, so that nothing is rounded."""
    if x_zero is not None and b.shape(x_zero) not in ([], [1]) and b.rank(x_zero) == 1:
        x_zero = b.Unsqueeze(_as_float(b, x_zero), axes=[1])
    x, w, length = _centred(b, x, x_zero), _centred(b, w, w_zero), inner_size(node) or 0
    if length <= _EXACT_TERMS:
        return b.cast(b.MatMul(x, w), _T.INT32)
    parts = [min(_EXACT_TERMS, length - start) for start in range(0, length, _EXACT_TERMS)]
    pairs = zip(b.split(x, parts, -1), b.split(w, parts, max(b.rank(w) - 2, 0)), strict=True)
    return functools.reduce(b.Add, (b.cast(b.MatMul(*pair), _T.INT32) for pair in pairs))


def has_plain_scales(node: ir.Node) -> bool:
    """Whether a QLinearConv or QLinearMatMul has one scale for each activation, and at most a row for its weights."""
    shapes = [dims(node.inputs[place]) for place in (1, 4, 6)]
    return {shapes[0], shapes[2]} <= {(), (1,)} and shapes[1] is not None and len(shapes[1]) <= 1


def quantized_product(b: Body, node: ir.Node, *inputs: ir.Value) -> ir.Value:
    """QLinearConv and QLinearMatMul, as the float op between DequantizeLinear and QuantizeLinear."""
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = (value for value in inputs if value is not None)
    is_conv = node.op_type == "QLinearConv"
    if b.shape(w_scale) == [1]:
        w_scale, w_zero = b.scalar(w_scale), b.scalar(w_zero)
    elif b.shape(w_scale) and (zero := b.value(w_zero)) is not None:
        w_zero = b.constant(np.broadcast_to(zero, [b.size(w_scale, 0) or 1]).copy())
    operands = [
        b.DequantizeLinear(x, b.scalar(x_scale), b.scalar(x_zero)),
        b.DequantizeLinear(w, w_scale, w_zero, axis=0 if is_conv else -1),
        *(b.Mul(b.fold_cast(each, b.dtype(x_scale)), b.Mul(x_scale, w_scale)) for each in bias),
    ]
    y = b.op("Conv" if is_conv else "MatMul", *operands, **stated_attributes(node))
    return b.QuantizeLinear(y, b.scalar(y_scale), b.scalar(y_zero))


def symmetric_group(node: ir.Node) -> list[ir.Node]:
    """The nodes that can change to the signed type with this one, since their zero point is the middle of the range.

    That is a DequantizeLinear of weights, or a QuantizeLinear with all that read it. Empty if there are none.
    """
    value = quantized_value(node)
    is_weight = constant_tensor(value) is not None
    group = [node] if is_weight else [value.producer(), *value.consumers()]

    def is_symmetric(each: ir.Node | None) -> bool:
        if each is None or each.domain or each.op_type not in QDQ:
            return False
        zero = constant_array(each.inputs[2]) if len(each.inputs) > 2 and quantized_value(each) is value else None
        return zero is not None and bool((zero.astype(np.int64) == _middle(value)).all())

    is_free = value.dtype in _SIGNED and not value.is_graph_output()
    return [each for each in group if each] if is_free and all(map(is_symmetric, group)) else []


def with_other_sign(b: Body, value: ir.Value) -> ir.Value:
    """Quantized numbers moved by half their range, from an unsigned type to its signed twin or back."""
    old = b.dtype(value)
    new = _SIGNED.get(old) or next(unsigned for unsigned, signed in _SIGNED.items() if signed == old)
    step = int(new.min) - int(old.min)
    if b.is_constant(value):
        return b.weight(new, _sizes(value), lambda array: array.astype(np.int32) + step, value, key="other sign")
    return b.cast(b.Add(b.cast(value, _T.INT32), step), new)


def to_signed(b: Body, node: ir.Node) -> None:
    """Changes one node of a `symmetric_group` in place."""
    value, zero = quantized_value(node), node.inputs[2]
    assert zero is not None
    node.replace_input_with(2, with_other_sign(b, zero))
    if b.is_constant(value):
        node.replace_input_with(0, with_other_sign(b, value))
    elif node.op_type == "QuantizeLinear":
        node.attributes.pop("output_dtype", None)


def in_floats(b: Body, node: ir.Node, x: ir.Value, scale: ir.Value, zero: ir.Value | None = None) -> ir.Value:
    """QuantizeLinear or DequantizeLinear of integers, as plain arithmetic. Constant weights become floats."""
    dtype, operands = b.dtype(node.outputs[0]), [value for value in (x, scale, zero) if value is not None]
    block = node.attributes.get_int("block_size", 0)
    is_single = not block and b.shape(scale) in ([], [1])
    axis = 0 if is_single else scale_axis(node.attributes.get_int, b.rank(x))
    if node.op_type == "DequantizeLinear" and all(map(b.is_constant, operands)):
        compute = functools.partial(_dequantized, axis, block)
        return b.weight(dtype, _sizes(x), compute, *operands, key=("floats", axis, block))

    def spread(value: ir.Value) -> ir.Value:
        value = _as_float(b, value)
        if is_single:
            return b.scalar(value)
        if block:
            return b.Gather(value, block_numbers(b, b.dim(x, axis), block), axis=axis)
        return b.Reshape(value, [-1, *[1] * (b.rank(x) - 1 - axis)])

    if node.op_type == "DequantizeLinear":
        return b.cast(b.Mul(_centred(b, x, zero and spread(zero)), spread(scale)), dtype)
    precision = quantizing_precision(node.attributes.get_int, b.dtype(scale), b.opset)
    steps = b.Round(b.cast(b.Div(b.cast(_as_float(b, x), precision), b.cast(spread(scale), precision)), _T.FLOAT))
    return saturate(b, steps if zero is None else b.Add(steps, spread(zero)), dtype)


def _dequantized(axis: int, block: int, x: Array, scale: Array, zero: Array | None = None) -> Array:
    def spread(array: Array) -> Array:
        return spread_array(array.astype(np.float32), x, axis, block)

    return np.asarray((x.astype(np.float32) - (0 if zero is None else spread(zero))) * spread(scale))


def _as_float(b: Body, value: ir.Value) -> ir.Value:
    if b.dtype(value) != _T.FLOAT and b.is_constant(value):
        return b.weight(_T.FLOAT, _sizes(value), lambda array: array.astype(np.float32), value, key="float")
    return b.cast(value, _T.FLOAT)


def _centred(b: Body, x: ir.Value, zero: ir.Value | None) -> ir.Value:
    return _as_float(b, x) if zero is None else b.Sub(_as_float(b, x), _as_float(b, zero))


def _middle(value: ir.Value) -> int:
    assert value.dtype is not None
    return (int(value.dtype.max) + 1) // 2


def _sizes(constant: ir.Value) -> tuple[int, ...]:
    tensor = constant_tensor(constant)
    assert tensor is not None
    return tuple(tensor.shape.numpy())
