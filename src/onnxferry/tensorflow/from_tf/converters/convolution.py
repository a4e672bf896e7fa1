"""Convolutions and their transposes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.tensorflow.from_tf.builder import TfBuilder
from onnxferry.tensorflow.from_tf.converters.windows import (
    Sliding,
    from_onnx_layout,
    is_channels_last,
    spatial_part,
    to_onnx_layout,
)
from onnxferry.tensorflow.from_tf.registry import converts


def _filter_window(b: TfBuilder, weights: ir.Value, data_format: str, *attributes: Any) -> Sliding:
    strides, dilations, padding, explicit = attributes
    sizes = b.fixed(b.sizes(weights), "filter's shape")
    strides, dilations = (spatial_part(b, numbers, data_format) for numbers in (strides, dilations))
    return Sliding(sizes[:-2], strides, dilations, padding, spatial_part(b, explicit, data_format, 2))


def _grouped_filters(b: TfBuilder, weights: ir.Value, channels: int | None) -> tuple[ir.Value, int]:
    """The filters as ONNX has them, and the number of groups in a convolution of so many channels."""
    *kernel, inputs, outputs = b.fixed(b.sizes(weights), "filter's shape")
    groups, axes = (channels or inputs) // inputs, len(kernel)
    if b.source.type.startswith("Depthwise"):
        weights, groups = b.reshape(weights, *kernel, 1, inputs * outputs), inputs
    return b.widened(b.transpose(weights, [axes + 1, axes, *range(axes)])), groups


@converts("Conv2D Conv3D DepthwiseConv2dNative")
def convolve(
    b: TfBuilder,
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
    channels = None if x.shape is None else b.size(x, -1 if is_channels_last(b, data_format) else 1)
    weights, groups = _grouped_filters(b, weights, channels)

    def apply(x: ir.Value, window: Sliding) -> ir.Value:
        x = to_onnx_layout(b, x, data_format, len(strides))
        if (attributes := window.attributes(b, x)) is None:
            x, attributes = window.padded(b, x, 0)
        return from_onnx_layout(
            b, b.Conv(x, weights, group=groups, dilations=window.dilations, **attributes), data_format
        )

    result = apply(x, window)
    whole, blocks = x.meta.get("in_space", (None, ()))
    is_plain = padding == "VALID" and {*strides, *dilations} == {1} and is_channels_last(b, data_format)
    if is_plain and len(blocks) == len(window.kernel):
        result.meta["in_space"] = apply(whole, replace(window, dilations=blocks)), blocks
    return result


@converts("Conv")
def convolve_any_rank(
    b: TfBuilder,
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
    b: TfBuilder,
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
    x, shape, count = to_onnx_layout(b, x, data_format, len(strides)), b.vector(shape), len(window.kernel)
    declared = b.source.outputs[0].shape
    weights, groups = _grouped_filters(b, weights, declared[-1 if is_channels_last(b, data_format) else 1])
    first = 0 if b.size(shape, 0) == count else 1 if is_channels_last(b, data_format) else 2
    axes = list(range(first, first + count))
    fixed: list[Any] = [declared[axis] for axis in axes] if first else [None]
    sizes = b.Gather(shape, axes) if None in fixed else b.ints(*fixed)
    start = window.pads(b, sizes)[0]
    end = b.Add(start, sizes)
    surplus = b.Sub(window.extents(b, x), end)
    attributes = {"strides": window.strides, "dilations": window.dilations, "group": groups}
    before, after = b.known(start), b.known(surplus)
    if before is not None and after is not None:
        attributes |= {"pads": [*before, *np.maximum(after, 0)], "output_padding": np.maximum(-after, 0)}
        return from_onnx_layout(b, b.ConvTranspose(x, weights, **attributes), data_format)
    whole = b.ConvTranspose(x, weights, **attributes)
    whole = b.pad(whole, b.ints(*[0] * (count + 2)), b.ints(0, 0, b.Max(b.Neg(surplus), 0)))
    result = b.Slice(whole, start, end, list(range(2, count + 2)))
    result.shape = ir.Shape([None] * (count + 2))
    return from_onnx_layout(b, result, data_format)
