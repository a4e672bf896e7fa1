"""Convolution and its transpose.

Where LBANN's own layer lacks groups or dilation, the windows are gathered into a matrix and multiplied by the kernel.
That takes the same few layers however many groups there are.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from onnxferry.analysis.types import shape_text
from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.arithmetic import combine
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.net import Net, Sample, Stored
from onnxferry.lbann.from_onnx.ops.windows import Slide, for_device, images, slides, unfolding_table
from onnxferry.lbann.from_onnx.registry import converts
from onnxferry.lbann.from_onnx.values import Const, Flow


@converts("Conv", note="Groups and dilation are one layer with `--device gpu`, and else a gather and a product.")
def convolution(c: NodeContext) -> Flow:
    net, x, kernel, groups = c.net, images(c), c.const(1, "kernel"), c.attribute("group")
    channels, *counts = c.dims(x.batch)[1:]
    weights = _weights(c, kernel, channels)
    window = slides(c, x, kernel.shape[2:])

    def by_layer(image: Sample) -> Sample:
        own = [slide if slide.is_symmetric else _after_padding(slide) for slide in window]
        padding = {axis + 1: slide.covered() for axis, slide in enumerate(window) if not slide.is_symmetric}
        image, shaped = for_device(net, moves.pick(net, image, padding), own)
        return _layer(net, "convolution", image, [channels, *(s.count for s in shaped)], shaped, weights, groups=groups)

    def by_product(image: Sample) -> Sample:
        places = math.prod(counts)
        columns = moves.gather(net, image, 1, len(image.dims), unfolding_table(window))
        columns = columns.view(groups, columns.size // (groups * places), places)
        if groups == 1:
            pointwise = [Slide(size, 1, 1, 1, 0, 0, size) for size in (places, 1)]
            return _layer(
                net, "convolution", columns.view(*columns.dims[1:], 1), [channels, places, 1], pointwise, weights
            )
        matrices = net.held(weights[0], (groups, channels // groups, columns.dims[1]))
        y = net.add("matmul", [matrices, columns], (groups, channels // groups, places))
        return _biased(net, y.view(channels, places), weights[1:])

    is_plain = groups == 1 and all(slide.dilation == 1 for slide in window)
    if is_plain or net.device == "gpu":
        return _for_each_image(c, x, by_layer)
    net.faster_on_gpu += 1
    return _for_each_image(c, x, by_product)


@converts("ConvTranspose", note="With groups, dilation or uneven padding, a product and a scatter.")
def transposed_convolution(c: NodeContext) -> Flow:
    net, x, kernel, groups = c.net, images(c), c.const(1, "kernel"), c.attribute("group")
    channels, *lengths = c.dims(x.batch)[1:]
    weights = _weights(c, kernel, channels)
    # It is the gradient of the convolution that leads from its result to its operand.
    window = slides(c, x, kernel.shape[2:])
    if any(
        s.size + s.before + s.after - s.reach >= (s.count - 1) * s.stride + max(s.stride, s.dilation) for s in window
    ):
        c.refuse("its output_shape or output_padding reaches further than a stride beyond its last window.")

    def by_layer(image: Sample) -> Sample:
        image, shaped = for_device(net, image, window)
        extra = tuple(s.size + 2 * s.before - (s.count - 1) * s.stride - s.kernel for s in shaped)
        dims = [channels, *(slide.size for slide in shaped)]
        return _layer(net, "deconvolution", image, dims, shaped, weights, output_padding=extra if any(extra) else ())

    def by_product(image: Sample) -> Sample:
        table, places, each = unfolding_table(window), math.prod(image.dims[1:]), image.dims[0] // groups
        matrices = net.held(weights[0], (groups, each, weights[0].size // image.dims[0]))
        operands = [matrices, image.view(groups, each, places)]
        shares = net.add("matmul", operands, (groups, matrices.dims[2], places), transpose_a=True)
        dims = channels, math.prod(lengths)
        y = net.add("scatter", [shares.view(channels, table.size), net.table(table.ravel())], dims, dims=dims, axis=1)
        return _biased(net, y, weights[1:])

    is_plain = groups == 1 and all(slide.dilation == 1 and slide.is_symmetric for slide in window)
    return _for_each_image(c, x, by_layer if is_plain else by_product)


def _weights(c: NodeContext, kernel: Const, out_channels: int) -> list[Stored]:
    x, groups = c.flow(), c.attribute("group")
    if groups < 1 or x.dims[1] % groups or out_channels % groups:
        c.refuse(f"its kernel {shape_text(kernel.shape)} does not fit {shape_text(x.shape)} in {groups} groups.")
    if c.operand(2) is None:
        return [c.weights(kernel, "kernel")]
    if (bias := c.const(2, "bias")).shape != (out_channels,):
        c.refuse(f"its bias {shape_text(bias.shape)} does not fit {out_channels} channels.")
    return [c.weights(kernel, "kernel"), c.weights(bias, "bias")]


def _after_padding(slide: Slide) -> Slide:
    return replace(slide, size=len(slide.covered()), before=0, after=0)


def _layer(
    net: Net, kind: str, x: Sample, dims: list[int], window: Sequence[Slide], weights: list[Stored], **params: Any
) -> Sample:
    for field, name in (
        ("kernel_size", "kernel"),
        ("stride", "stride"),
        ("padding", "before"),
        ("dilation", "dilation"),
    ):
        params[field] = tuple(getattr(slide, name) for slide in window)
    return net.add(
        kind, [x], dims, weights, num_dims=len(window), out_channels=dims[0], has_bias=len(weights) > 1, **params
    )


def _biased(net: Net, y: Sample, bias: list[Stored]) -> Sample:
    return combine(net, "add", y, moves.repeat(net, net.held(bias[0], (y.dims[0], 1)), y.dims)) if bias else y


def _for_each_image(c: NodeContext, x: Flow, convert: Callable[[Sample], Sample]) -> Flow:
    """A sample may hold several images, such as a video's frames. Their layers share the weights."""
    pieces = moves.split(c.net, x.sample.view(x.dims[0], x.sample.size // x.dims[0]), 0, range(x.dims[0] + 1))
    results = [convert(piece.view(*x.dims[1:])) for piece in pieces]
    return c.result(moves.join(c.net, [y.view(1, y.size) for y in results], 0), x.batch)
