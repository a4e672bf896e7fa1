"""Pooling. On a CPU, LBANN's padding always counts as zeros."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxferry.data import Array
from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.arithmetic import combine, reduce
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.net import Net, Sample
from onnxferry.lbann.from_onnx.ops.windows import Slide, for_device, images, slides
from onnxferry.lbann.from_onnx.registry import converts
from onnxferry.lbann.from_onnx.values import Flow


@converts("MaxPool", note="Without its indices.")
def max_pool(c: NodeContext) -> Flow:
    if c.is_used(1):
        c.refuse("LBANN's pooling does not give the indices of the maxima.")
    x, window = _window(c)
    ignores_padding = c.net.device == "gpu" or x.step.never_negative
    if not all(_inside(slide).any(axis=1).all() for slide in window):
        c.refuse("one of its windows holds nothing but padding.")
    return c.result(_pooled(c.net, x, window, "max", pads_itself=ignores_padding), c.flow().batch)


@converts("AveragePool")
def average_pool(c: NodeContext) -> Flow:
    net, (x, window), with_padding = c.net, _window(c), c.attribute("count_include_pad")
    counts = [(slide.positions() < slide.size + slide.after if with_padding else _inside(slide)) for slide in window]
    if all(counted.all() for counted in counts):
        return c.result(_pooled(net, x, window, "average"), c.flow().batch)
    if net.device == "gpu" and not with_padding and all(map(_is_plain, window)):
        return c.result(_pooled(net, x, window, "average_no_pad"), c.flow().batch)
    y = _pooled(net, x, window, "average")
    shares = functools.reduce(np.multiply.outer, [counted.mean(axis=1) for counted in counts])
    if not shares.all():
        c.refuse("one of its windows holds nothing but padding.")
    factors = moves.repeat(net, net.table((1 / shares).astype(np.float32)), y.dims)
    return c.result(combine(net, "multiply", y, factors), c.flow().batch)


@converts("LpPool")
def norm_pool(c: NodeContext) -> Flow:
    net, (x, window), power = c.net, _window(c), c.attribute("p")
    means = _pooled(net, combine(net, "pow", net.entrywise("abs", x), power), window, "average")
    sums = combine(net, "multiply", means, math.prod(slide.kernel for slide in window))
    return c.result(combine(net, "pow", sums, 1 / power), c.flow().batch)


@converts("GlobalAveragePool GlobalMaxPool")
def global_pool(c: NodeContext) -> Flow:
    x = c.flow()
    axes = [c.axis(axis, x) for axis in range(2, len(x.shape))]
    return c.result(reduce(c.net, x.sample, axes, "max" if c.node.op_type == "GlobalMaxPool" else "mean"), x.batch)


def _window(c: NodeContext) -> tuple[Sample, list[Slide]]:
    x = images(c)
    window = slides(c, x, c.attribute("kernel_shape"))
    return x.sample.view(x.dims[0] * x.dims[1], *x.dims[2:]), window


def _inside(slide: Slide) -> Array:
    positions = slide.positions()
    return (positions >= 0) & (positions < int(slide.size))


def _is_plain(slide: Slide) -> bool:
    return slide.dilation == 1 and slide.is_symmetric and slide.before < slide.kernel


def _pooled(net: Net, x: Sample, window: Sequence[Slide], mode: str, *, pads_itself: bool = True) -> Sample:
    """Along an axis where the layer's own windows are not the right ones, the entries are laid out for it first."""
    dims, wanted, own = (x.dims[0], *(slide.count for slide in window)), {}, list(window)
    for axis, slide in enumerate(window):
        if _is_plain(slide) and (pads_itself or not slide.before):
            continue
        if slide.dilation == 1:
            indices, own[axis] = slide.covered(), replace(slide, before=0)
            # An entry that a window holds anyway does not change its maximum.
            wanted[axis + 1] = indices.clip(0, slide.size - 1) if mode == "max" else indices
        else:
            indices, inside = slide.positions(), _inside(slide)
            held = np.where(inside, indices, -1).max(axis=1, keepdims=True)
            wanted[axis + 1] = (np.where(inside, indices, held) if mode == "max" else indices).ravel()
            own[axis] = replace(slide, stride=slide.kernel, before=0)
    x, shaped = for_device(net, moves.pick(net, x, wanted), own)
    return net.add(
        "pooling",
        [x],
        (dims[0], *(slide.count for slide in shaped)),
        pool_mode=mode,
        num_dims=len(shaped),
        has_vectors=True,
        pool_dims=tuple(slide.kernel for slide in shaped),
        pool_pads=tuple(slide.before for slide in shaped),
        pool_strides=tuple(slide.stride for slide in shaped),
    ).view(*dims)
