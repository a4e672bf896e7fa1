"""Normalization by running statistics, by a sample's own, or by neighbouring channels."""

import math

import numpy as np

from onnxferry.analysis.types import shape_text
from onnxferry.analysis.weights import is_neutral
from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.arithmetic import combine, pool_middle, reduce
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.net import Net, Sample
from onnxferry.lbann.from_onnx.registry import by_definition, converts
from onnxferry.lbann.from_onnx.values import Const, Flow

by_definition("GroupNormalization MeanVarianceNormalization RMSNormalization")

# To LBANN an epsilon of 0 means 1e-5. This one is 0 once it is a float.
_NO_EPSILON = 1e-300


@converts("BatchNormalization", note="In inference mode.")
def batch_normalization(c: NodeContext) -> Flow:
    x = c.flow()
    if c.attribute("training_mode") or any(map(c.is_used, range(1, len(c.node.outputs)))):
        c.refuse_mixing("it is in training mode. Export the model in inference mode.")
    count, channels = x.dims[0], x.dims[c.axis(1, x)]
    names = "scale", "bias", "mean", "variance"
    weights = [
        c.weights(_per_channel(c, place + 1, name, channels), name, is_statistic=place > 1)
        for place, name in enumerate(names)
    ]
    params = {"epsilon": c.attribute("epsilon") or _NO_EPSILON, "decay": c.attribute("momentum")}
    # LBANN wants the channels first, where several images or tokens of one sample may stand.
    source = x.sample.view(*x.dims[1:]) if count == 1 else _swapped(c.net, x.sample)
    y = c.net.add("batch_normalization", [source], source.dims, weights, **params)
    return c.result(y if count == 1 else _swapped(c.net, y), x.batch)


def _swapped(net: Net, x: Sample) -> Sample:
    return moves.transpose(net, x.view(*moves.around(x.dims, 1)), (1, 0, 2))


def _per_channel(c: NodeContext, place: int, name: str, channels: int) -> Const:
    if (values := c.const(place, name)).shape != (channels,):
        c.refuse(f"its {name} {shape_text(values.shape)} does not fit {channels} channels.")
    return values


@converts("InstanceNormalization")
def instance_normalization(c: NodeContext) -> Flow:
    net, x = c.net, c.flow()
    count, channels, places = moves.around(x.dims, c.axis(1, x))
    y = _standardized(c, x, 2).view(count, channels, places)
    scale, bias = _per_channel(c, 1, "scale", channels), _per_channel(c, 2, "bias", channels)
    if all(is_neutral(part.tensor, place) and not c.trains(part) for place, part in ((1, scale), (2, bias))):
        return c.result(y, x.batch)
    both = c.weights((scale, bias), "columns", lambda *parts: np.stack(parts, 1))
    y = y.view(channels, places) if count == 1 else _swapped(net, y)
    y = net.add("channelwise_scale_bias", [y], y.dims, [both])
    return c.result(y if count == 1 else _swapped(net, y), x.batch)


@converts("LayerNormalization", note="Without its statistics. LBANN's `start_dim` is avoided, since 0.104 lacks it.")
def layer_normalization(c: NodeContext) -> Flow:
    if c.is_used(1) or c.is_used(2):
        c.refuse("LBANN's normalization does not give its statistics.")
    x = c.flow()
    y = _standardized(c, x, c.axis(c.attribute("axis"), x))
    for kind, factor in (("multiply", c.operand(1)), ("add", c.operand(2))):
        if factor is not None:
            y = combine(c.net, kind, y, c.term(factor, c.common_batch([x, factor])))
    return c.result(y, x.batch)


def _standardized(c: NodeContext, x: Flow, first: int) -> Sample:
    """Brings the axes from `first` on to mean 0 and variance 1."""
    axes = [c.axis(axis, x) for axis in range(first, len(x.shape))]
    # LBANN takes the variance as the mean square less the squared mean, which loses every digit if the mean is large.
    mean = moves.repeat(c.net, reduce(c.net, x.sample, axes, "mean"), x.dims)
    rows = combine(c.net, "subtract", x.sample, mean).view(math.prod(x.dims[:first]), math.prod(x.dims[first:]))
    return c.net.add("instance_norm", [rows], rows.dims, epsilon=c.attribute("epsilon")).view(*x.dims)


@converts("LpNormalization")
def unit_norm(c: NodeContext) -> Flow:
    net, x, power = c.net, c.flow(), c.attribute("p")
    sizes = net.entrywise("abs" if power == 1 else "square", x.sample)
    total = reduce(net, sizes, [c.axis(c.attribute("axis"), x)], "sum")
    norm = moves.repeat(net, total if power == 1 else net.entrywise("sqrt", total), x.dims)
    return c.result(net.entrywise("safe_divide", x.sample, norm), x.batch)


@converts("LRN", note="LBANN's own layer if `--device` is given, since its CPU and GPU code differ.")
def local_response_normalization(c: NodeContext) -> Flow:
    net, x, size = c.net, c.flow(), c.attribute("size")
    count, channels, places = moves.around(x.dims, c.axis(1, x))
    alpha, beta, k = c.attribute("alpha"), c.attribute("beta"), c.attribute("bias")
    if size < 1:
        c.refuse(f"its size must be positive, not {size}.")
    cudnn_takes_it = len(x.dims) == 4 and size <= 16 and k >= 1e-5 and beta >= 0.01
    if count == 1 and size % 2 and (net.device == "cpu" or (net.device == "gpu" and cudnn_takes_it)):
        params = {"lrn_alpha": alpha / size if net.device == "cpu" else alpha, "lrn_beta": beta, "lrn_k": k}
        image = x.sample.view(*x.dims[1:])
        return c.result(
            net.add("local_response_normalization", [image], image.dims, window_width=size, **params), x.batch
        )
    squares = net.entrywise("square", x.sample).view(count, channels, places)
    squares = moves.pick(net, squares, {1: np.arange(channels + size - 1) - (size - 1) // 2})
    means = pool_middle(net, squares, size, "average")
    divisor = combine(net, "pow", combine(net, "add", combine(net, "multiply", means, alpha), k), beta)
    return c.result(combine(net, "divide", x.sample, divisor), x.batch)
