"""Convolutions, pooling and the normalizations of images."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.graph.padding import sliding_window
from onnxferry.tensorflow.from_tf.context import Context
from onnxferry.tensorflow.from_tf.registry import converts


@dataclass(frozen=True)
class Sliding:
    """Each list has one entry for each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    padding: str
    #: What goes before and after each axis, in turns.
    explicit: Sequence[int] = ()

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def pads(self, b: Context, sizes: ir.Value) -> tuple[ir.Value, ir.Value]:
        """What TensorFlow puts before and after axes of these sizes."""
        if self.padding != "SAME":
            sides = self.explicit or [0, 0] * len(self.kernel)
            return b.ints(*sides[::2]), b.ints(*sides[1::2])
        if (known := b.known(sizes)) is not None or set(self.strides) == {1}:
            # With a stride of one, the padding is the same for every size.
            lengths = self.strides if known is None else known.tolist()
            axes = zip(lengths, self.kernel, self.strides, self.dilations, strict=True)
            windows = [sliding_window(*axis, auto_pad="SAME_UPPER") for axis in axes]
            return b.ints(*(each.before for each in windows)), b.ints(*(each.after for each in windows))
        strides = list(self.strides)
        last_start = b.Mul(b.Div(b.Sub(sizes, 1), strides), strides)
        total = b.Max(b.Sub(b.Add(last_start, self.spans), sizes), 0)
        before = b.Div(total, 2)
        return before, b.Sub(total, before)

    def attributes(self, b: Context, x: ir.Value) -> dict[str, Any] | None:
        """ONNX's attributes for an input with its channels first. None if they cannot say how to pad."""
        common = {"kernel_shape": self.kernel, "strides": self.strides}
        if (pads := b.known(b.ints(*self.pads(b, _space(b, x))))) is not None:
            return {**common, "pads": pads.tolist()}
        # Runtimes differ where the padding would be negative, and take no dilation with automatic padding.
        if set(self.dilations) == {1} and all(np.greater_equal(self.kernel, self.strides)):
            return {**common, "auto_pad": "SAME_UPPER"}
        return None

    def padded(self, b: Context, x: ir.Value, filler: float) -> tuple[ir.Value, dict[str, Any]]:
        """The input after a Pad, and the attributes that go with that."""
        before, after = self.pads(b, _space(b, x))
        result = b.pad(x, b.ints(0, 0, before), b.ints(0, 0, after), b.constant(filler, x.dtype))
        return result, {"kernel_shape": self.kernel, "strides": self.strides}


def _space(b: Context, x: ir.Value) -> ir.Value:
    return b.sizes(x, range(2, b.rank(x)))


def _is_channels_last(b: Context, data_format: str) -> bool:
    if data_format.endswith("VECT_C"):
        b.refuse(f"the format {data_format} is not converted.")
    return data_format.endswith("C")


def _to_onnx(b: Context, x: ir.Value, data_format: str, rank: int) -> ir.Value:
    if x.shape is None:
        x = b.Identity(x)
        x.shape = ir.Shape([None] * rank)
    return b.widened(b.channels_first(x) if _is_channels_last(b, data_format) else x)


def _from_onnx(b: Context, y: ir.Value, data_format: str) -> ir.Value:
    return b.channels_last(y) if _is_channels_last(b, data_format) else y


def _spatial(b: Context, numbers: Sequence[int], data_format: str, each: int = 1) -> list[int]:
    """Of a list with `each` numbers for each axis, those of the spatial axes."""
    spatial = numbers[each:-each] if _is_channels_last(b, data_format) else numbers[2 * each :]
    if each == 1 and np.prod(spatial) != np.prod(numbers):
        b.refuse("its window also moves along the batch or the channels.")
    return list(spatial)


def _filter_window(b: Context, weights: ir.Value, data_format: str, *attributes: Any) -> Sliding:
    strides, dilations, padding, explicit = attributes
    sizes = b.fixed(b.sizes(weights), "filter's shape")
    strides, dilations = (_spatial(b, numbers, data_format) for numbers in (strides, dilations))
    return Sliding(sizes[:-2], strides, dilations, padding, _spatial(b, explicit, data_format, 2))


def _filters_first(b: Context, weights: ir.Value) -> ir.Value:
    rank = b.rank(weights)
    return b.widened(b.transpose(weights, [rank - 1, rank - 2, *range(rank - 2)]))


@converts("Conv2D Conv3D DepthwiseConv2dNative")
def convolve(
    b: Context,
    x: ir.Value,
    weights: ir.Value,
    *,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
    explicit_paddings: Sequence[int] = (),
) -> ir.Value:
    window = _filter_window(b, weights, data_format, strides, dilations, padding, explicit_paddings)
    *kernel, inputs, outputs = b.fixed(b.sizes(weights), "filter's shape")
    if b.source.type == "DepthwiseConv2dNative":
        weights, groups = b.reshape(weights, *kernel, 1, inputs * outputs), inputs
    else:
        channels = None if x.shape is None else b.size(x, -1 if _is_channels_last(b, data_format) else 1)
        groups = (channels or inputs) // inputs
    weights = _filters_first(b, weights)

    def apply(x: ir.Value, window: Sliding) -> ir.Value:
        x = _to_onnx(b, x, data_format, len(strides))
        if (attributes := window.attributes(b, x)) is None:
            x, attributes = window.padded(b, x, 0)
        return _from_onnx(b, b.Conv(x, weights, group=groups, dilations=window.dilations, **attributes), data_format)

    result = apply(x, window)
    whole, blocks = x.meta.get("in_space", (None, ()))
    is_plain = padding == "VALID" and {*strides, *dilations} == {1} and _is_channels_last(b, data_format)
    if is_plain and len(blocks) == len(kernel):
        result.meta["in_space"] = apply(whole, replace(window, dilations=blocks)), blocks
    return result


@converts("Conv")
def convolve_any_rank(
    b: Context,
    x: ir.Value,
    weights: ir.Value,
    *,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
    explicit_paddings: list[int],
    groups: int,
) -> ir.Value:
    attributes: dict[str, Any] = {"strides": strides, "padding": padding, "explicit_paddings": explicit_paddings}
    data_format = "NHWC" if data_format == "CHANNELS_LAST" else "NCHW"
    return convolve(b, x, weights, data_format=data_format, dilations=dilations or [1] * len(strides), **attributes)


@converts("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def convolve_transposed(
    b: Context,
    shape: ir.Value,
    weights: ir.Value,
    x: ir.Value,
    *,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
    explicit_paddings: Sequence[int] = (),
) -> ir.Value:
    window = _filter_window(b, weights, data_format, strides, dilations, padding, explicit_paddings)
    x, shape, count = _to_onnx(b, x, data_format, len(strides)), b.vector(shape), len(window.kernel)
    *kernel, inputs, outputs = b.fixed(b.sizes(weights), "filter's shape")
    declared = b.source.outputs[0].shape
    groups = (declared[-1 if _is_channels_last(b, data_format) else 1] or inputs) // inputs
    if b.source.type.startswith("Depthwise"):
        weights, groups = b.reshape(weights, *kernel, 1, inputs * outputs), inputs
    first = 0 if b.size(shape, 0) == count else 1 if _is_channels_last(b, data_format) else 2
    axes = list(range(first, first + count))
    fixed: list[Any] = [declared[axis] for axis in axes] if first else [None]
    sizes = b.Gather(shape, axes) if None in fixed else b.ints(*fixed)
    start = window.pads(b, sizes)[0]
    end = b.Add(start, sizes)
    surplus = b.Sub(b.Add(b.Mul(b.Sub(_space(b, x), 1), list(window.strides)), window.spans), end)
    attributes = {"strides": window.strides, "dilations": window.dilations, "group": groups}
    before, after = b.known(start), b.known(surplus)
    if before is not None and after is not None:
        attributes |= {"pads": [*before, *np.maximum(after, 0)], "output_padding": np.maximum(-after, 0)}
        return _from_onnx(b, b.ConvTranspose(x, _filters_first(b, weights), **attributes), data_format)
    whole = b.ConvTranspose(x, _filters_first(b, weights), **attributes)
    whole = b.pad(whole, b.ints(*[0] * (count + 2)), b.ints(0, 0, b.Max(b.Neg(surplus), 0)))
    result = b.Slice(whole, start, end, list(range(2, count + 2)))
    result.shape = ir.Shape([None] * (count + 2))
    return _from_onnx(b, result, data_format)


def _pool_window(b: Context, ksize: list[int], strides: list[int], padding: str, data_format: str) -> Sliding:
    kernel = _spatial(b, ksize, data_format)
    return Sliding(kernel, _spatial(b, strides, data_format), [1] * len(kernel), padding)


@converts("MaxPool MaxPool3D")
def max_pool(
    b: Context,
    x: ir.Value,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    data_format: str,
    explicit_paddings: Sequence[int] = (),
) -> ir.Value:
    window = _pool_window(b, ksize, strides, padding, data_format)
    window = replace(window, explicit=_spatial(b, explicit_paddings, data_format, 2))
    if not b.is_float(x):
        x = b.cast(x, ir.DataType.FLOAT if b.dtype(x).bitwidth < 32 else ir.DataType.DOUBLE)
        if b.source.outputs[0].dtype.size == 8:
            b.refuse("ONNX pools no 64-bit integers.")
    x = _to_onnx(b, x, data_format, len(ksize))
    if (attributes := window.attributes(b, x)) is None:
        x, attributes = window.padded(b, x, -np.inf)
    return _from_onnx(b, b.MaxPool(x, **attributes), data_format)


@converts("MaxPoolV2")
def max_pool_v2(
    b: Context, x: ir.Value, ksize: ir.Value, strides: ir.Value, *, padding: str, data_format: str
) -> ir.Value:
    sizes = {"ksize": b.fixed(ksize, "window"), "strides": b.fixed(strides, "strides")}
    return max_pool(b, x, **sizes, padding=padding, data_format=data_format)


@converts("MaxPoolWithArgmax")
def max_pool_with_places(
    b: Context, x: ir.Value, *, ksize: list[int], strides: list[int], padding: str, include_batch_in_index: bool
) -> list[ir.Value]:
    window, first = _pool_window(b, ksize, strides, padding, "NHWC"), _to_onnx(b, x, "NHWC", 4)
    if (attributes := window.attributes(b, first)) is None:
        b.refuse("with dynamic sizes, its strides may not exceed its window.")
    largest, places = b.outputs("MaxPool", 2, first, **attributes)
    places = b.Gather(b.reshape(b.channels_first(b.places(x)), -1), places)
    if not include_batch_in_index:
        places = b.Mod(places, b.product(b.sizes(x, [1, 2, 3])))
    return [b.channels_last(largest), b.channels_last(places)]


@converts("AvgPool AvgPool3D")
def average_pool(
    b: Context, x: ir.Value, *, ksize: list[int], strides: list[int], padding: str, data_format: str
) -> ir.Value:
    window, x = _pool_window(b, ksize, strides, padding, data_format), _to_onnx(b, x, data_format, len(ksize))
    if (attributes := window.attributes(b, x)) is not None:
        return _from_onnx(b, b.AveragePool(x, **attributes), data_format)
    ones, attributes = window.padded(b, b.full(b.ints(1, 1, _space(b, x)), 1, b.dtype(x)), 0)
    result = b.Div(b.AveragePool(window.padded(b, x, 0)[0], **attributes), b.AveragePool(ones, **attributes))
    result.shape = ir.Shape([None] * len(ksize))
    return _from_onnx(b, result, data_format)


def _taps(b: Context, x: ir.Value, window: Sliding, filler: float) -> list[ir.Value]:
    """For each place in the window, what all windows have there. `x` has its channels last."""
    space = list(range(1, len(window.kernel) + 1))
    before, after = window.pads(b, b.sizes(x, space))
    padded = b.pad(x, b.ints(0, before, 0), b.ints(0, after, 0), b.constant(filler, x.dtype))
    room = b.Max(b.Sub(b.Add(b.Add(b.sizes(x, space), before), after), [span - 1 for span in window.spans]), 0)
    starts = (np.multiply(place, window.dilations) for place in itertools.product(*map(range, window.kernel)))
    return [b.Slice(padded, start, b.Add(room, start), space, list(window.strides)) for start in starts]


@converts("ExtractImagePatches ExtractVolumePatches", widens=True)
def patches(
    b: Context, x: ir.Value, *, ksizes: list[int], strides: list[int], padding: str, rates: Sequence[int] = ()
) -> ir.Value:
    window = Sliding(ksizes[1:-1], strides[1:-1], (rates or [1] * len(ksizes))[1:-1], padding)
    return b.Concat(*_taps(b, x, window, 0), axis=-1)


@converts("Dilation2D", widens=True)
def dilate(
    b: Context, x: ir.Value, heights: ir.Value, *, strides: list[int], rates: list[int], padding: str
) -> ir.Value:
    if not b.is_float(x):
        b.refuse("it is converted only for floats.")
    window = Sliding(b.fixed(b.sizes(heights, [0, 1]), "filter's shape"), strides[1:3], rates[1:3], padding)
    rows = b.reshape(heights, -1, b.dim(heights, 2))
    sums = [b.Add(tap, b.Gather(rows, np.int64(place))) for place, tap in enumerate(_taps(b, x, window, -np.inf))]
    return b.Max(*sums, b.source.outputs[0].dtype.min.item())


@converts("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def batch_norm(
    b: Context,
    x: ir.Value,
    scale: ir.Value,
    offset: ir.Value,
    mean: ir.Value,
    variance: ir.Value,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> list[ir.Value]:
    x, dtype = b.cast(_to_onnx(b, x, data_format, len(data_format)), b.dtype(scale)), b.dtype(scale)
    statistics = [mean, variance]
    if is_training:
        axes = [0, *range(2, b.rank(x))]
        centred = b.Sub(x, b.ReduceMean(x, axes=axes))
        mean, variance = (b.ReduceMean(each, axes=axes, keepdims=0) for each in (x, b.Mul(centred, centred)))
        count = b.cast(b.product(b.sizes(x, axes)), dtype)
        fresh = [mean, b.Mul(variance, b.Div(count, b.Max(b.Sub(count, 1), 1)))]
        share = exponential_avg_factor
        blended = (b.Add(b.Mul(old, 1 - share), b.Mul(new, share)) for old, new in zip(statistics, fresh, strict=True))
        statistics = fresh if share == 1 else list(blended)
    result = b.BatchNormalization(x, scale, offset, mean, variance, epsilon=epsilon)
    return [_from_onnx(b, result, data_format), *statistics]


@converts("LRN")
def local_norm(b: Context, x: ir.Value, *, depth_radius: int, bias: float, alpha: float, beta: float) -> ir.Value:
    size = 2 * depth_radius + 1
    return b.channels_last(b.LRN(_to_onnx(b, x, "NHWC", 4), size=size, alpha=alpha * size, beta=beta, bias=bias))
