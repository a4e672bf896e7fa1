"""QLinearAveragePool and QLinearGlobalAveragePool."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.analysis import symbolic
from onnxferry.data import Array
from onnxferry.graph.built_sizes import BuiltSize, as_operand, at_least
from onnxferry.graph.expressions import clamped, followed_by
from onnxferry.graph.padding import Window, as_in_onnx_runtime, node_window, why_malformed
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.quantized import arithmetic as q
from onnxferry.ops.builtin.quantized.activations import unary_op
from onnxferry.ops.builtin.quantized.arithmetic import FLOAT, INT32, INT64
from onnxferry.ops.builtin.windows import auto_pad, window_places
from onnxferry.ops.definition import Attribute, DeclaredDim, FormError, Node, TensorInfo
from onnxferry.ops.sizes import from_definition, to_definition

_CHANNELS_LAST = Attribute("channels_last", int, 0, "1 if the channels are the last axis, not the second.")

GLOBAL_POOL = unary_op(
    "QLinearGlobalAveragePool",
    "The mean of each channel of a quantized image, quantized.",
    [_CHANNELS_LAST],
    0.007,
    {},
    {"channels_last": 1},
)
POOL = unary_op(
    "QLinearAveragePool",
    """The mean of each window of a quantized image, quantized.

    Means often lie on the middle of two steps. To round them as ONNX Runtime does, the body gathers each window and
    adds it up in order, and so needs memory for all windows.
    """,
    [
        Attribute("kernel_shape", list[int], doc="The size of a window.", required=True),
        Attribute("strides", list[int], doc="1 if absent."),
        Attribute("pads", list[int], doc="All the beginnings, then all the ends. 0 if absent."),
        Attribute("auto_pad", str, "NOTSET", "NOTSET, VALID, SAME_UPPER or SAME_LOWER."),
        Attribute("ceil_mode", int, 0, "1 keeps a last window that sticks out."),
        Attribute("count_include_pad", int, 0, "1 counts the padding as part of a window."),
        _CHANNELS_LAST,
    ],
    0.019,
    {"kernel_shape": [2, 2], "strides": [2, 2]},
    {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1], "ceil_mode": 1, "channels_last": 1},
)


def _axes(node: Node) -> range:
    """Those that are pooled, once the attributes have proved sound."""
    rank = len(node["kernel_shape"])
    if cause := why_malformed({**node.attributes, "auto_pad": auto_pad(node)}.get, rank):
        raise FormError(cause)
    return _image_axes(node, rank + 2)


def _window(node: Node, place: int, size: Any, maximum: Callable[[Any, Any], Any] = max) -> Window:
    """Along the pooled axis at this place."""
    kernel = node["kernel_shape"]
    window = node_window(node.attributes.get, place, len(kernel), size, kernel[place], maximum=maximum)
    return as_in_onnx_runtime(window, node["auto_pad"], is_pool=True, maximum=maximum)


def _image_axes(node: Node, rank: int) -> range:
    return range(1, rank - 1) if node["channels_last"] else range(2, rank)


@GLOBAL_POOL.shapes
def _global_shapes(node: Node, x: TensorInfo, *parameters: TensorInfo) -> TensorInfo:
    if x.shape is None:
        return x
    return x.with_shape([1 if axis in _image_axes(node, len(x.shape)) else size for axis, size in enumerate(x.shape)])


@GLOBAL_POOL.kernel
def _global_kernel(node: Node, x: Array, x_scale: Array, x_zero: Array, y_scale: Array, y_zero: Array) -> Array:
    axes = tuple(_image_axes(node, x.ndim))
    ratio = x_scale / (y_scale * np.float32(math.prod(x.shape[axis] for axis in axes)))
    total = q.centred(x, x_zero).sum(axes, keepdims=True).astype(np.float32)
    return q.saturated(np.rint(total * ratio) + q.offset(y_zero), x.dtype)


@GLOBAL_POOL.body
def _global_body(b: Body, node: Node, *inputs: ir.Value) -> ir.Value:
    x, first = inputs[0], 1 if node["channels_last"] else 2
    if x.shape is None:
        axes = b.Range(np.int64(first), b.Sub(b.Size(b.Shape(x)), 2 - first), 1)
        return q.saturate(b, _whole_image_mean(b, axes, *inputs), b.dtype(x))
    return q.saturate(b, _whole_image_mean(b, list(_image_axes(node, b.rank(x))), *inputs), b.dtype(x))


def _whole_image_mean(b: Body, axes: list[int] | ir.Value, *inputs: ir.Value) -> ir.Value:
    x, x_scale, x_zero, y_scale, y_zero = inputs
    if isinstance(axes, ir.Value):
        count = b.ReduceProd(b.Gather(b.Shape(x), axes))
    else:
        count = functools.reduce(functools.partial(b.fold, "Mul"), [b.dim(x, axis) for axis in axes])
    ratio = b.fold("Div", x_scale, b.fold("Mul", y_scale, b.fold_cast(count, FLOAT)))
    total = b.ReduceSum(b.Sub(b.cast(x, INT32), q.zero_point(b, x_zero, INT32)), axes=axes)
    return b.Add(b.Round(b.Mul(b.cast(total, FLOAT), ratio)), q.zero_point(b, y_zero, FLOAT))


@POOL.shapes
def _pool_shapes(node: Node, x: TensorInfo, *parameters: TensorInfo) -> TensorInfo:
    axes = _axes(node)
    shape: list[DeclaredDim] = [None] * (len(axes) + 2) if x.shape is None else list(x.shape)
    if len(shape) != len(axes) + 2:
        node.refuse("kernel_shape", f"it does not suit an input of rank {len(shape)}")
    for place, axis in enumerate(axes):
        size = from_definition(shape[axis])
        shape[axis] = None if size is None else to_definition(_window(node, place, size, symbolic.maximum).count)
    return x.with_shape(shape)


@POOL.kernel
def _pool_kernel(node: Node, x: Array, x_scale: Array, x_zero: Array, y_scale: Array, y_zero: Array) -> Array:
    axes = _axes(node)
    windows = [_window(node, place, x.shape[axis]) for place, axis in enumerate(axes)]
    if all((window.kernel, window.before, window.after) == (window.size, 0, 0) for window in windows):
        return _global_kernel(node, x, x_scale, x_zero, y_scale, y_zero)
    real = q.dequantized(x, x_scale, x_zero)
    total = count = q.single(0)
    for place in np.ndindex(*node["kernel_shape"]):
        part, inside = real, q.single(1)
        for axis, window, step in zip(axes, windows, place, strict=True):
            index = window.positions()[:, step]
            part = part.take(index, axis, mode="clip")
            inside = inside * ((index >= 0) & (index < window.size)).reshape(-1, *[1] * (x.ndim - 1 - axis))
        total, count = total + part * inside, count + (1 if node["count_include_pad"] else inside)
    return q.saturated(total / count / y_scale.reshape(()) + q.offset(y_zero), x.dtype)


@POOL.body
def _pool_body(b: Body, node: Node, *inputs: ir.Value) -> ir.Value:
    x, x_scale, x_zero, y_scale, y_zero = inputs
    axes = _axes(node)
    rank = len(axes) + 2
    windows = [_window(node, place, b.built_size(x, axis), at_least) for place, axis in enumerate(axes)]

    # ONNX Runtime has another formula for one window that is the whole image.
    gaps = [gap for window in windows for gap in (window.size - window.kernel, window.before, window.after)]
    open_gaps = [gap.value for gap in gaps if isinstance(gap, BuiltSize)]
    may_be_whole = not any(gap for gap in gaps if isinstance(gap, int))
    if may_be_whole and not open_gaps:
        return q.saturate(b, _whole_image_mean(b, list(axes), *inputs), b.dtype(x))

    members, count = q.dequantize(b, x, x_scale, x_zero), b.constant(1, FLOAT)
    for axis, window in reversed(list(zip(axes, windows, strict=True))):
        index = b.Transpose(window_places(b, window), perm=[1, 0])
        clipped = clamped(b, index, as_operand(window.size))
        members = b.Gather(members, clipped, axis=axis)
        if window.before or window.after or node["ceil_mode"]:
            inside, later = b.cast(b.Equal(index, clipped), FLOAT), rank - 1 - axis
            members = b.Mul(members, followed_by(b, inside, later + axes[-1] - axis))
            if not node["count_include_pad"]:
                count = b.Mul(count, followed_by(b, b.ReduceSum(inside, axes=[0], keepdims=0), later))
                continue
        count = b.fold("Mul", count, window.kernel)

    places = [axis + number for number, axis in enumerate(axes)]
    others = [axis for axis in range(rank + len(axes)) if axis not in places]
    shape = [0] * rank + [math.prod(node["kernel_shape"])]
    # CumSum adds from first to last, which ReduceSum does not promise.
    sums = b.CumSum(b.Reshape(b.Transpose(members, perm=others + places), shape), b.constant(rank, INT64))
    total = b.Gather(sums, b.constant(-1, INT64), axis=rank)
    result = b.Round(b.Add(b.Div(b.Div(total, count), b.scalar(y_scale)), q.zero_point(b, y_zero, FLOAT)))
    if may_be_whole:
        whole = functools.reduce(b.And, [b.Equal(gap, 0) for gap in open_gaps])
        result = b.Where(whole, _whole_image_mean(b, list(axes), *inputs), result)
    return q.saturate(b, result, b.dtype(x))
