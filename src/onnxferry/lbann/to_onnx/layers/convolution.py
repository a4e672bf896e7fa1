"""Convolution and its transpose."""

import onnx_ir as ir

from onnxferry.graph.padding import node_windows
from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.layers import reader_sizes
from onnxferry.lbann.to_onnx.layers.windows import LayerWindow
from onnxferry.lbann.to_onnx.registry import converts


@converts("convolution", has_weights=True, note="Groups and dilation are not compared with LBANN.")
def convolution(c: LayerContext, params: messages.Convolution, x: ir.Value) -> ir.Value:
    window = LayerWindow(params.kernel_size, params.padding, params.stride, params.dilation).checked(c, x)
    channels, groups = c.dims(x)[0], params.groups or 0
    if groups < 1 or params.out_channels % groups:
        c.refuse(f"{params.out_channels} output channels cannot form {groups} groups.")
    c.expect(channels % groups == 0, f"input channels that form {groups} groups")
    dims = c.valid_dims([params.out_channels, *window.counts(c.dims(x)[1:])])
    kernel = c.parameter("_kernel", [params.out_channels, channels // groups, *window.size])
    bias = [c.parameter("_bias", [params.out_channels])] if params.has_bias else []
    return c.shaped(c.Conv(x, kernel, *bias, group=groups, dilations=window.dilation, **window.attributes), dims)


@converts("deconvolution", has_weights=True)
def deconvolution(c: LayerContext, params: messages.Deconvolution, x: ir.Value) -> ir.Value:
    window = LayerWindow(params.kernel_size, params.padding, params.stride, params.dilation).checked(c, x)
    if params.groups != 1 or set(window.dilation) != {1}:
        c.refuse("no release of LBANN runs a deconvolution with groups or dilation.")
    extra, (channels, *source) = params.output_padding, c.dims(x)
    if len(extra) != len(source) or not all(0 <= a < b for a, b in zip(extra, window.stride, strict=True)):
        c.refuse(f"output_padding {list(extra)} needs one value for each dimension, each below the stride.")
    out_channels = reader_sizes.sample_size(c) if c.layer.sized_by_reader else params.out_channels
    windows = node_windows({**window.attributes, "output_padding": extra}.get, source, window.size, transposed=True)
    dims = c.valid_dims([out_channels, *(each.size for each in windows)])
    kernel = c.parameter("_kernel", [channels, out_channels, *window.size])
    bias = [c.parameter("_bias", [out_channels])] if params.has_bias else []
    y = c.ConvTranspose(x, kernel, *bias, output_padding=extra if any(extra) else None, **window.attributes)
    return c.shaped(y, dims)
