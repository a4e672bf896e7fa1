"""Pooling, patches, and the normalizations of images."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxferry.tensorflow.from_tf.builder import TfBuilder
from onnxferry.tensorflow.from_tf.converters.windows import (
    Sliding,
    from_onnx_layout,
    spatial_part,
    spatial_sizes,
    to_onnx_layout,
)
from onnxferry.tensorflow.from_tf.registry import converts


def _pool_window(b: TfBuilder, ksize: list[int], strides: list[int], padding: str, data_format: str) -> Sliding:
    kernel = spatial_part(b, ksize, data_format)
    return Sliding(kernel, spatial_part(b, strides, data_format), [1] * len(kernel), padding)


@converts("MaxPool MaxPool3D")
def max_pool(
    b: TfBuilder,
    x: ir.Value,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    data_format: str,
    explicit_paddings: Sequence[int] = (),
) -> ir.Value:
    window = _pool_window(b, ksize, strides, padding, data_format)
    window = replace(window, explicit=spatial_part(b, explicit_paddings, data_format, 2))
    if not b.is_float(x):
        x = b.cast(x, ir.DataType.FLOAT if b.dtype(x).bitwidth < 32 else ir.DataType.DOUBLE)
        if b.source.outputs[0].dtype.size == 8:
            b.refuse("ONNX pools no 64-bit integers.")
    x = to_onnx_layout(b, x, data_format, len(ksize))
    if (attributes := window.attributes(b, x)) is None:
        x, attributes = window.padded(b, x, -np.inf)
    return from_onnx_layout(b, b.MaxPool(x, **attributes), data_format)


@converts("MaxPoolV2")
def max_pool_v2(
    b: TfBuilder, x: ir.Value, ksize: ir.Value, strides: ir.Value, *, padding: str, data_format: str
) -> ir.Value:
    sizes = {"ksize": b.fixed(ksize, "window"), "strides": b.fixed(strides, "strides")}
    return max_pool(b, x, **sizes, padding=padding, data_format=data_format)


@converts("MaxPoolWithArgmax")
def max_pool_with_places(
    b: TfBuilder, x: ir.Value, *, ksize: list[int], strides: list[int], padding: str, include_batch_in_index: bool
) -> list[ir.Value]:
    window, first = _pool_window(b, ksize, strides, padding, "NHWC"), to_onnx_layout(b, x, "NHWC", 4)
    if (attributes := window.attributes(b, first)) is None:
        b.refuse("with dynamic sizes, its strides may not exceed its window.")
    largest, places = b.outputs("MaxPool", 2, first, **attributes)
    places = b.Gather(b.reshape(b.channels_first(b.places(x)), -1), places)
    if not include_batch_in_index:
        places = b.Mod(places, b.product(b.sizes(x, [1, 2, 3])))
    return [b.channels_last(largest), b.channels_last(places)]


@converts("AvgPool AvgPool3D")
def average_pool(
    b: TfBuilder, x: ir.Value, *, ksize: list[int], strides: list[int], padding: str, data_format: str
) -> ir.Value:
    window, x = _pool_window(b, ksize, strides, padding, data_format), to_onnx_layout(b, x, data_format, len(ksize))
    if (attributes := window.attributes(b, x)) is not None:
        return from_onnx_layout(b, b.AveragePool(x, **attributes), data_format)
    ones, attributes = window.padded(b, b.full(b.ints(1, 1, spatial_sizes(b, x)), 1, b.dtype(x)), 0)
    result = b.Div(b.AveragePool(window.padded(b, x, 0)[0], **attributes), b.AveragePool(ones, **attributes))
    result.shape = ir.Shape([None] * len(ksize))
    return from_onnx_layout(b, result, data_format)


def _taps(b: TfBuilder, x: ir.Value, window: Sliding, filler: float) -> list[ir.Value]:
    """For each place in the window, what all windows have there. `x` has its channels last."""
    space = list(range(1, len(window.kernel) + 1))
    before, after = window.pads(b, b.sizes(x, space))
    padded = b.pad(x, b.ints(0, before, 0), b.ints(0, after, 0), b.constant(filler, x.dtype))
    room = b.Max(b.Sub(b.Add(b.Add(b.sizes(x, space), before), after), [span - 1 for span in window.spans]), 0)
    starts = (np.multiply(place, window.dilations) for place in itertools.product(*map(range, window.kernel)))
    return [b.Slice(padded, start, b.Add(room, start), space, list(window.strides)) for start in starts]


@converts("ExtractImagePatches ExtractVolumePatches", widens=True)
def patches(
    b: TfBuilder, x: ir.Value, *, ksizes: list[int], strides: list[int], padding: str, rates: Sequence[int] = ()
) -> ir.Value:
    window = Sliding(ksizes[1:-1], strides[1:-1], (rates or [1] * len(ksizes))[1:-1], padding)
    return b.Concat(*_taps(b, x, window, 0), axis=-1)


@converts("Dilation2D", widens=True)
def dilate(
    b: TfBuilder, x: ir.Value, heights: ir.Value, *, strides: list[int], rates: list[int], padding: str
) -> ir.Value:
    if not b.is_float(x):
        b.refuse("it is converted only for floats.")
    window = Sliding(b.fixed(b.sizes(heights, [0, 1]), "filter's shape"), strides[1:3], rates[1:3], padding)
    rows = b.reshape(heights, -1, b.dim(heights, 2))
    sums = [b.Add(tap, b.Gather(rows, np.int64(place))) for place, tap in enumerate(_taps(b, x, window, -np.inf))]
    return b.Max(*sums, b.source.outputs[0].dtype.min.item())


@converts("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def batch_norm(
    b: TfBuilder,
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
    x, dtype = b.cast(to_onnx_layout(b, x, data_format, len(data_format)), b.dtype(scale)), b.dtype(scale)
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
    return [from_onnx_layout(b, result, data_format), *statistics]


@converts("LRN")
def local_norm(b: TfBuilder, x: ir.Value, *, depth_radius: int, bias: float, alpha: float, beta: float) -> ir.Value:
    size = 2 * depth_radius + 1
    return b.channels_last(b.LRN(to_onnx_layout(b, x, "NHWC", 4), size=size, alpha=alpha * size, beta=beta, bias=bias))
