"""QLinearAveragePool and QLinearGlobalAveragePool."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.analysis import symbolic
from onnxferry.data import Array
from onnxferry.graph.built_sizes import BuiltSize, at_least
from onnxferry.graph.padding import AUTO_PADS, sliding_window
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.quantized import arithmetic as q
from onnxferry.ops.builtin.quantized.activations import unary_op
from onnxferry.ops.builtin.quantized.arithmetic import FLOAT, INT32, INT64, fold, fold_cast
from onnxferry.ops.definition import Attribute, DeclaredDim, Node, TensorInfo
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


@dataclass(frozen=True)
class _Axis:
    """How the windows lie along one axis."""

    index: int
    kernel: int
    stride: int
    before: int
    after: int
    auto_pad: str
    ceil: bool

    def layout(self, size: Any, maximum: Callable[[Any, Any], Any] = max) -> tuple[Any, Any, Any]:
        """The number of windows, and the padding before and after."""
        pads = self.before, self.after
        window = sliding_window(
            size, self.kernel, self.stride, 1, pads, self.auto_pad, ceil_mode=self.ceil, maximum=maximum
        )
        if not self.auto_pad.startswith("SAME") or self.kernel >= self.stride:
            return window.count, window.before, window.after
        # Where the windows do not cover the input, ONNX Runtime's kernel centres them by a negative padding.
        total = window.extent - size
        before = window.before - maximum(total * -1 - int(self.auto_pad == "SAME_LOWER"), 0) // 2
        return window.count, before, total - before

    def build_layout(self, b: Body, size: ir.Value) -> list[ir.Value]:

        layout = self.layout(BuiltSize(functools.partial(fold, b), size), at_least)
        return [b.constant(item, INT64) if isinstance(item, int) else item.value for item in layout]


def _axes(node: Node) -> list[_Axis]:
    kernel, mode = node["kernel_shape"], node["auto_pad"]
    rank = len(kernel)
    if mode not in AUTO_PADS:
        node.refuse("auto_pad", "it must be NOTSET, VALID, SAME_UPPER or SAME_LOWER")
    strides, pads = node["strides"] or [1] * rank, (mode == "NOTSET" and node["pads"]) or [0] * 2 * rank
    if len(strides) != rank or min(strides) < 1:
        node.refuse("strides", f"it must be {rank} positive numbers")
    if len(pads) != 2 * rank:
        node.refuse("pads", f"it must be {2 * rank} numbers")
    first = 1 if node["channels_last"] else 2
    ceil = bool(node["ceil_mode"])
    return [_Axis(first + i, kernel[i], strides[i], pads[i], pads[rank + i], mode, ceil) for i in range(rank)]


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
        count = functools.reduce(functools.partial(fold, b, "Mul"), [b.dim(x, axis) for axis in axes])
    ratio = fold(b, "Div", x_scale, fold(b, "Mul", y_scale, fold_cast(b, count, FLOAT)))
    total = b.ReduceSum(b.Sub(b.cast(x, INT32), q.zero_point(b, x_zero, INT32)), axes=axes)
    return b.Add(b.Round(b.Mul(b.cast(total, FLOAT), ratio)), q.zero_point(b, y_zero, FLOAT))


@POOL.shapes
def _pool_shapes(node: Node, x: TensorInfo, *parameters: TensorInfo) -> TensorInfo:
    axes = _axes(node)
    shape: list[DeclaredDim] = [None] * (len(axes) + 2) if x.shape is None else list(x.shape)
    if len(shape) != len(axes) + 2:
        node.refuse("kernel_shape", f"it does not suit an input of rank {len(shape)}")
    for axis in axes:
        size = from_definition(shape[axis.index])
        shape[axis.index] = None if size is None else to_definition(axis.layout(size, symbolic.maximum)[0])
    return x.with_shape(shape)


@POOL.kernel
def _pool_kernel(node: Node, x: Array, x_scale: Array, x_zero: Array, y_scale: Array, y_zero: Array) -> Array:
    axes = _axes(node)
    layouts = [axis.layout(x.shape[axis.index]) for axis in axes]
    if all(axis.kernel == x.shape[axis.index] and at[1:] == (0, 0) for axis, at in zip(axes, layouts, strict=True)):
        return _global_kernel(node, x, x_scale, x_zero, y_scale, y_zero)
    real = q.dequantized(x, x_scale, x_zero)
    total = count = q.single(0)
    for place in np.ndindex(*node["kernel_shape"]):
        part, inside = real, q.single(1)
        for axis, (windows, before, _), step in zip(axes, layouts, place, strict=True):
            index = np.arange(windows) * axis.stride + step - before
            part = part.take(index, axis.index, mode="clip")
            within = (index >= 0) & (index < x.shape[axis.index])
            inside = inside * within.reshape(-1, *[1] * (x.ndim - 1 - axis.index))
        total, count = total + part * inside, count + (1 if node["count_include_pad"] else inside)
    return q.saturated(total / count / y_scale.reshape(()) + q.offset(y_zero), x.dtype)


@POOL.body
def _pool_body(b: Body, node: Node, *inputs: ir.Value) -> ir.Value:
    x, x_scale, x_zero, y_scale, y_zero = inputs
    axes = _axes(node)
    rank = len(axes) + 2
    sizes = [q.scalar(b, b.dim(x, axis.index)) for axis in axes]
    layouts = [axis.build_layout(b, size) for axis, size in zip(axes, sizes, strict=True)]
    # ONNX Runtime has another formula for one window that is the whole image.
    gaps = [fold(b, "Sub", size, axis.kernel) for axis, size in zip(axes, sizes, strict=True)]
    gaps += [pad for layout in layouts for pad in layout[1:]]
    known = [b.value(gap) for gap in gaps]
    if all(gap is not None and gap == 0 for gap in known):
        return q.saturate(b, _whole_image_mean(b, [axis.index for axis in axes], *inputs), b.dtype(x))

    windows, count = q.dequantize(b, x, x_scale, x_zero), b.constant(1, FLOAT)
    for axis, size, (number, before, _) in reversed(list(zip(axes, sizes, layouts, strict=True))):
        starts = b.Range(b.constant(0, INT64), fold(b, "Mul", number, axis.stride), axis.stride)
        index = b.Add(b.Sub(starts, before), np.arange(axis.kernel, dtype=np.int64)[:, None])
        clipped = b.Max(b.Min(index, fold(b, "Sub", size, 1)), 0)
        inside = b.cast(b.Equal(index, clipped), FLOAT)
        windows = b.Gather(windows, clipped, axis=axis.index)
        if axis.before or axis.after or axis.ceil or axis.auto_pad.startswith("SAME"):
            later = (rank - 1 - axis.index) + (axes[-1].index - axis.index)
            windows = b.Mul(windows, b.Reshape(inside, [axis.kernel, -1] + [1] * later))
            if not node["count_include_pad"]:
                within = b.Reshape(b.ReduceSum(inside, axes=[0]), [-1] + [1] * (rank - 1 - axis.index))
                count = fold(b, "Mul", count, within)
                continue
        count = fold(b, "Mul", count, axis.kernel)
    places = [axis.index + number for number, axis in enumerate(axes)]
    others = [axis for axis in range(rank + len(axes)) if axis not in places]
    shape = [0] * rank + [math.prod(node["kernel_shape"])]
    # CumSum adds from first to last, which ReduceSum does not promise.
    sums = b.CumSum(b.Reshape(b.Transpose(windows, perm=others + places), shape), b.constant(rank, INT64))
    total = b.Gather(sums, b.constant(-1, INT64), axis=rank)
    result = b.Round(b.Add(b.Div(b.Div(total, count), q.scalar(b, y_scale)), q.zero_point(b, y_zero, FLOAT)))
    if all(gap is None or gap == 0 for gap in known):
        whole = functools.reduce(b.And, [b.Equal(gap, 0) for gap in gaps if not b.is_constant(gap)])
        result = b.Where(whole, _whole_image_mean(b, [axis.index for axis in axes], *inputs), result)
    return q.saturate(b, result, b.dtype(x))
