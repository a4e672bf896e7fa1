"""Pooling, unpooling and upsampling."""

import functools
import math

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.graph.padding import window_members
from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.devices import gives_no_negative
from onnxferry.lbann.model.network import Tensor
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.layers.windows import LayerWindow
from onnxferry.lbann.to_onnx.registry import converts


@converts("pooling", note="Padded max pooling depends on `--device`. `average_no_pad` is not compared with LBANN.")
def pooling(c: LayerContext, params: messages.Pooling, x: ir.Value) -> ir.Value:
    if params.pool_mode not in ("max", "average", "average_no_pad"):
        c.refuse(f"pool_mode must be max, average or average_no_pad, not {params.pool_mode!r}.")
    window, (channels, *source) = _window(params).checked(c, x), c.dims(x)
    dims = c.valid_dims([channels, *window.counts(tuple(source))])
    c.pooled[c.layer.name] = x
    pads_are_zeros = params.pool_mode == "average" or (params.pool_mode == "max" and c.on_cpu)
    if any(pad >= size for pad, size in zip(window.padding, window.size, strict=True)):
        if not pads_are_zeros:
            c.refuse("its padding is as wide as its window, which only LBANN's CPU code runs. Add --device cpu.")
        # Runtimes refuse such padding in a pooling node. The negations keep them from moving it there.
        x = c.Neg(c.Pad(c.Neg(x), [0, 0, *window.padding] * 2))
        window = LayerWindow(window.size, (0,) * len(source), window.stride, window.dilation)
    if params.pool_mode != "max":
        return c.shaped(c.AveragePool(x, count_include_pad=int(pads_are_zeros), **window.attributes), dims)
    y = c.main("MaxPool", x, **window.attributes)
    # Only the parent counts: `to-lbann` knows a layer by its nodes, and rebuilds those without the layers before it.
    parent = c.network.layers[c.layer.parents[0]]
    never_negative = gives_no_negative(parent.kind, parent.params, reads_none=False) and not c.layer.overwritten
    if pads_are_zeros and any(window.padding) and not never_negative:
        # A mask, because ONNX Runtime folds a Pad before MaxPool into padding that is ignored.
        c.check_table(math.prod(dims[1:]) + sum(dims[1:]) * max(window.size))
        outside = [((at < 0) | (at >= n)).any(1) for at, n in zip(window.positions(tuple(source)), source, strict=True)]
        y = c.Max(y, c.number(np.where(functools.reduce(np.logical_or.outer, outside), 0, -np.inf)))
    return c.shaped(y, dims)


@converts("unpooling", note="Overlapping windows combine by their maximum, as in LBANN.")
def unpooling(c: LayerContext, params: messages.Unpooling, x: ir.Value) -> ir.Value:
    pool = c.network.layers.get(c.layer.hint or "")
    if pool is None or not isinstance(pool.params, messages.Pooling) or pool.params.pool_mode != "max":
        c.refuse("it needs a max pooling layer, named by hint_layer or, up to LBANN 0.101, by pooling_layer.")
    pooled, original = c.dims(c.values[Tensor(pool.name)]), c.pooled[pool.name]
    c.expect(c.dims(x) == pooled, f"the shape {list(pooled)} of {pool.name!r}")
    (channels, *source), window = c.dims(original), _window(pool.params)
    places, windows, entries = math.prod(source), math.prod(pooled[1:]), math.prod(window.size)
    c.check_table(windows * entries + places * math.prod(map(_ceil_divide, window.size, window.stride)))
    # Padding reads the zero after the last place.
    members = window_members(window.positions(tuple(source)), source, places)
    winners = c.ArgMax(c.Gather(_with_zero(c, c.reshape(original, [channels, places])), members, axis=2), axis=3)
    shares = c.Where(c.Equal(winners, c.positions(entries)), c.reshape(x, [channels, windows, 1]), 0.0)
    shares = _with_zero(c, c.Reshape(shares, [0, channels, windows * entries]))
    y = c.main("ReduceMax", c.Gather(shares, _covering(members, places), axis=2), axes=[3], keepdims=0)
    return c.reshape(c.shaped(y, [channels, places]), c.dims(original))


@converts("upsample", compared=False)
def upsample(c: LayerContext, params: messages.Upsample, x: ir.Value) -> ir.Value:
    (channels, *source), factors = c.dims(x), params.scale_factors
    if params.upsample_mode != "nearest":
        c.refuse(f"upsample_mode must be nearest, not {params.upsample_mode!r}.")
    c.expect(len(source) == len(factors) > 0, f"a channel dimension and {len(factors)} more")
    dims = c.valid_dims([channels, *(n * factor for n, factor in zip(source, factors, strict=True))])
    # Sampling at pixel centres keeps rounding errors away from the borders between input pixels.
    scales = np.array([1, 1, *factors], np.float32)
    return c.shaped(c.Resize(x, None, scales, mode="nearest", coordinate_transformation_mode="half_pixel"), dims)


def _window(params: messages.Pooling) -> LayerWindow:
    return LayerWindow(params.pool_dims, params.pool_pads, params.pool_strides, (1,) * len(params.pool_dims))


def _ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def _with_zero(c: LayerContext, x: ir.Value) -> ir.Value:
    """Appends a zero to each channel, for the tables to point at."""
    return c.Pad(x, [0, 0, 0, 0, 0, 1])


def _covering(members: NDArray[np.int64], places: int) -> NDArray[np.int64]:
    """For each position, the flat indices in `members` that name it. A short row repeats its last."""
    flat = members.ravel()
    counts = np.bincount(flat, minlength=places + 1)[:places, None]
    starts = np.cumsum(counts)[:, None] - counts
    picks = starts + np.minimum(np.arange(max(counts.max(), 1)), counts - 1)
    return np.where(counts > 0, np.argsort(flat, kind="stable")[picks], flat.size).astype(np.int64)
