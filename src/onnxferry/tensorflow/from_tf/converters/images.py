"""Resizing and colours. Where ONNX's Resize would pick other pixels, they are computed as TensorFlow does."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxferry.graph.expressions import blend, clamped, cubic_weight, is_within, polynomial
from onnxferry.tensorflow.from_tf.builder import FLOAT, INT64, TfBuilder
from onnxferry.tensorflow.from_tf.custom_nodes import custom_node
from onnxferry.tensorflow.from_tf.registry import converts

# TensorFlow looks the weights of a cubic up in a table with this many steps from one pixel to the next.
_CUBIC_STEPS = 1024


def _lengths(b: TfBuilder, x: ir.Value, size: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
    return b.dim(x, axis), b.Gather(b.vector(size), [axis - 1])


def _steps(b: TfBuilder, old: ir.Value, new: ir.Value, align_corners: bool) -> tuple[ir.Value, ir.Value]:
    """The index of each new pixel, and how many old pixels one new pixel spans, as floats."""
    indices = b.cast(b.count_to(new), FLOAT)
    if align_corners:
        old, new = b.Sub(old, 1), b.Max(b.Sub(new, 1), 1)
    return indices, b.Div(b.cast(old, FLOAT), b.cast(new, FLOAT))


def _resize(b: TfBuilder, x: ir.Value, size: ir.Value, **attributes: str) -> ir.Value:
    x = b.channels_first(x)
    sizes = b.ints(b.sizes(x, [0, 1]), b.vector(size))
    old, new = b.known(b.sizes(x, [2, 3])), b.known(size)
    if old is not None and new is not None and not (new % old).any():
        return b.channels_last(b.Resize(x, None, np.array([1, 1, *(new // old)], np.float32), **attributes))
    result = b.Resize(x, None, None, sizes, **attributes)
    result.shape = ir.Shape([None] * 4)
    return b.channels_last(result)


@converts("ResizeBilinear")
def resize_linear(
    b: TfBuilder, x: ir.Value, size: ir.Value, *, align_corners: bool, half_pixel_centers: bool
) -> ir.Value:
    mode = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    return _resize(b, b.cast(x, FLOAT), size, mode="linear", coordinate_transformation_mode=mode)


@converts("ResizeNearestNeighbor")
def resize_nearest(
    b: TfBuilder, x: ir.Value, size: ir.Value, *, align_corners: bool, half_pixel_centers: bool
) -> ir.Value:
    old, new = b.known(b.sizes(x, [1, 2])), b.known(size)
    if (
        x.dtype == FLOAT
        and not align_corners
        and old is not None
        and new is not None
        and {*(new / old)} <= {1, 2, 4, 8}
    ):
        return _resize(b, x, size, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    for axis in (1, 2):
        length, count = _lengths(b, x, size, axis)
        indices, scale = _steps(b, length, count, align_corners)
        places = b.Mul(b.Add(indices, 0.5) if half_pixel_centers else indices, scale)
        nearest = b.cast(b.Floor(b.Add(places, 0.5) if align_corners else places), INT64)
        x = b.Gather(x, clamped(b, nearest, length), axis=axis)
    return x


def _blend(b: TfBuilder, x: ir.Value, axis: int, pixels: ir.Value, weights: ir.Value) -> ir.Value:
    return blend(b, x, axis, 4, clamped(b, b.cast(pixels, INT64), b.dim(x, axis)), weights)


def _inside_only(b: TfBuilder, pixels: ir.Value, weights: ir.Value, length: ir.Value) -> ir.Value:
    """Takes the weight off pixels outside the image, and makes each row add up to one."""
    weights = b.Where(is_within(b, pixels, b.cast(length, FLOAT)), weights, 0)
    total = b.ReduceSum(weights, axes=[1])
    return b.Where(b.Equal(total, 0), 0, b.Div(weights, total))


@converts("ResizeBicubic")
def resize_cubic(
    b: TfBuilder, x: ir.Value, size: ir.Value, *, align_corners: bool, half_pixel_centers: bool
) -> ir.Value:
    x, offsets = b.cast(x, FLOAT), np.arange(-1, 3, dtype=np.float32)
    for axis in (1, 2):
        length, count = _lengths(b, x, size, axis)
        indices, scale = _steps(b, length, count, align_corners)
        places = b.Sub(b.Mul(b.Add(indices, 0.5), scale), 0.5) if half_pixel_centers else b.Mul(indices, scale)
        whole = b.Floor(places := b.Unsqueeze(places, axes=[1]))
        fraction = b.Div(b.Round(b.Mul(b.Sub(places, whole), _CUBIC_STEPS)), _CUBIC_STEPS)
        pixels = b.Add(whole, offsets)
        weights = cubic_weight(b, b.Abs(b.Sub(fraction, offsets)), -0.5 if half_pixel_centers else -0.75)
        x = _blend(b, x, axis, pixels, _inside_only(b, pixels, weights, length) if half_pixel_centers else weights)
    return x


def _run_of(b: TfBuilder, first: ir.Value, width: ir.Value) -> ir.Value:
    """For each first pixel, enough pixels to cover this width."""
    return b.Add(first, b.cast(b.count_to(b.Add(b.cast(b.Ceil(width), INT64), 1)), FLOAT))


@converts("ResizeArea")
def resize_by_area(b: TfBuilder, x: ir.Value, size: ir.Value, *, align_corners: bool) -> ir.Value:
    x = b.cast(x, FLOAT)
    for axis in (1, 2):
        length, count = _lengths(b, x, size, axis)
        if align_corners:
            # One new pixel spans the whole image.
            length = b.Where(b.Equal(count, 1), b.Add(length, 1), length)
        indices, scale = _steps(b, length, count, align_corners)
        indices = b.Unsqueeze(indices, axes=[1])
        start, end = b.Mul(indices, scale), b.Mul(b.Add(indices, 1), scale)
        pixels = _run_of(b, b.Floor(start), scale)
        covered = b.Max(b.Sub(b.Min(b.Add(pixels, 1), end), b.Max(pixels, start)), 0)
        x = _blend(b, x, axis, pixels, b.Div(covered, scale))
    return x


def _lanczos(b: TfBuilder, distance: ir.Value, radius: float) -> ir.Value:
    angle = b.Mul(distance, math.pi)
    wave = b.Div(b.Mul(b.Mul(b.Sin(angle), b.Sin(b.Div(angle, radius))), radius), b.Mul(angle, angle))
    return b.Where(b.Greater(distance, 1e-3), wave, 1)


def _mitchell(b: TfBuilder, distance: ir.Value) -> ir.Value:
    near, far = polynomial(b, distance, [7 / 6, -2, 0, 8 / 9]), polynomial(b, distance, [-7 / 18, 2, -10 / 3, 16 / 9])
    return b.Where(b.Less(distance, 1), near, far)


# The radius of each filter, and its weight at a distance below that.
_FILTERS: dict[str, tuple[float, Callable[[TfBuilder, ir.Value], ir.Value]]] = {
    "triangle": (1, lambda b, distance: b.Sub(1, distance)),
    "keyscubic": (2, lambda b, distance: cubic_weight(b, distance, -0.5)),
    "mitchellcubic": (2, _mitchell),
    "gaussian": (1.5, lambda b, distance: b.Exp(b.Mul(b.Mul(distance, distance), -2))),
    "lanczos1": (1, lambda b, distance: _lanczos(b, distance, 1)),
    "lanczos3": (3, lambda b, distance: _lanczos(b, distance, 3)),
    "lanczos5": (5, lambda b, distance: _lanczos(b, distance, 5)),
}


@converts("ScaleAndTranslate")
def scale_and_translate(
    b: TfBuilder, x: ir.Value, size: ir.Value, scales: ir.Value, shifts: ir.Value, *, kernel_type: str, antialias: bool
) -> ir.Value:
    if kernel_type not in _FILTERS:
        b.refuse(f"the filter {kernel_type} is not converted.")
    x, (radius, weigh) = b.cast(x, FLOAT), _FILTERS[kernel_type]
    for axis in (1, 2):
        length, count = _lengths(b, x, size, axis)
        step = b.Reciprocal(b.Gather(scales, [axis - 1]))
        centres = b.Unsqueeze(b.Add(b.cast(b.count_to(count), FLOAT), 0.5), axes=[1])
        centres = b.Sub(b.Mul(centres, step), b.Mul(step, b.Gather(shifts, [axis - 1])))
        stretch = b.Max(step, 1) if antialias else b.constant([1], FLOAT)
        reach = b.Mul(stretch, radius)
        pixels = _run_of(b, b.Ceil(b.Sub(b.Sub(centres, reach), 0.5)), b.Mul(reach, 2))
        distance = b.Abs(b.Mul(b.Sub(b.Add(pixels, 0.5), centres), b.Reciprocal(stretch)))
        is_seen = b.And(b.GreaterOrEqual(centres, 0), b.LessOrEqual(centres, b.cast(length, FLOAT)))
        weights = b.Where(b.And(is_seen, b.Less(distance, radius)), weigh(b, distance), 0)
        x = _blend(b, x, axis, pixels, _inside_only(b, pixels, weights, length))
    return x


@converts("CropAndResize")
def crop_and_resize(
    b: TfBuilder,
    x: ir.Value,
    boxes: ir.Value,
    images: ir.Value,
    size: ir.Value,
    *,
    method: str,
    extrapolation_value: float,
) -> ir.Value:
    inputs = [b.channels_first(b.cast(x, FLOAT)), boxes, images, size]
    attributes = {"mode": method, "extrapolation_value": extrapolation_value}
    (crops,) = custom_node(b, "com.microsoft", "CropAndResize", inputs, attributes)
    crops.shape = ir.Shape([None] * 4)
    return b.channels_last(crops)


def _planes(b: TfBuilder, x: ir.Value) -> list[ir.Value]:
    return list(b.split(b.precise(x), [1, 1, 1], -1))


@converts("RGBToHSV", widens=True)
def to_hsv(b: TfBuilder, x: ir.Value) -> ir.Value:
    red, green, blue = _planes(b, x)
    value = b.Max(red, green, blue)
    spread = b.Sub(value, b.Min(red, green, blue))

    def hue_near(first: ir.Value, second: ir.Value, centre: float) -> ir.Value:
        return b.Add(b.Div(b.Sub(first, second), b.Mul(spread, 6)), centre)

    hue = b.Where(b.Equal(green, value), hue_near(blue, red, 1 / 3), hue_near(red, green, 2 / 3))
    hue = b.Where(b.Greater(spread, 0), b.Where(b.Equal(red, value), hue_near(green, blue, 0), hue), 0)
    saturation = b.Where(b.Greater(value, 0), b.Div(spread, value), 0)
    return b.Concat(b.Where(b.Less(hue, 0), b.Add(hue, 1), hue), saturation, value, axis=-1)


@converts("HSVToRGB", widens=True)
def to_rgb(b: TfBuilder, x: ir.Value) -> ir.Value:
    hue, saturation, value = _planes(b, x)
    distances = b.Abs(b.Sub(b.Mul(hue, 6), b.constant([3, 2, 4], hue.dtype)))
    shares = b.Add(b.Mul(distances, b.constant([1, -1, -1], hue.dtype)), b.constant([-1, 2, 2], hue.dtype))
    return b.Mul(b.Add(b.Sub(1, saturation), b.Mul(saturation, b.Clip(shares, 0, 1))), value)


@converts("AdjustSaturation")
def saturate(b: TfBuilder, x: ir.Value, factor: ir.Value) -> ir.Value:
    hue, saturation, value = _planes(b, to_hsv(b, x))
    return to_rgb(b, b.Concat(hue, b.Clip(b.Mul(saturation, factor), 0, 1), value, axis=-1))
