"""Sums, extremes and their places, along any axes but the batch."""

import numpy as np

from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.arithmetic import ReductionName, combine, reduce, truncated
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.net import Sample
from onnxferry.lbann.from_onnx.ops.activations import below_maximum
from onnxferry.lbann.from_onnx.registry import converts
from onnxferry.lbann.from_onnx.values import Flow

# What is done to each entry, how they are reduced, and what is done to the result.
_REDUCTIONS: dict[str, tuple[str, ReductionName, str]] = {
    "ReduceSum": ("", "sum", ""),
    "ReduceMean": ("", "mean", ""),
    "ReduceMax": ("", "max", ""),
    "ReduceMin": ("", "min", ""),
    "ReduceProd": ("", "product", ""),
    "ReduceL1": ("abs", "sum", ""),
    "ReduceL2": ("square", "sum", "sqrt"),
    "ReduceSumSquare": ("square", "sum", ""),
    "ReduceLogSum": ("", "sum", "log"),
}


@converts(" ".join(_REDUCTIONS))
def reduction(c: NodeContext) -> Flow:
    net, x, axes = c.net, c.flow().sample, _axes(c)
    before, how, after = _REDUCTIONS[c.node.op_type]
    if c.is_integer and how == "mean":
        total = reduce(net, x, axes, "sum")
        return _reduced(c, truncated(net, combine(net, "divide", total, x.size // total.size)), axes)
    y = reduce(net, net.entrywise(before, x) if before else x, axes, how)
    y = net.entrywise(after, y) if after else y
    return _reduced(c, truncated(net, y) if after and c.is_integer else y, axes)


@converts("ReduceLogSumExp")
def log_sum_exp(c: NodeContext) -> Flow:
    net, axes = c.net, _axes(c)
    shifted, largest = below_maximum(net, c.flow().sample, axes)
    y = combine(net, "add", net.entrywise("log", reduce(net, net.entrywise("exp", shifted), axes, "sum")), largest)
    return _reduced(c, truncated(net, y) if c.is_integer else y, axes)


@converts("ArgMax ArgMin")
def place_of_extreme(c: NodeContext) -> Flow:
    net, x, last = c.net, c.flow(), c.attribute("select_last_index")
    count = x.dims[axis := c.axis(c.attribute("axis"), x)]
    moves.check_table(count, count)
    extreme = reduce(net, x.sample, [axis], "max" if c.node.op_type == "ArgMax" else "min")
    hits = combine(net, "equal", x.sample, moves.repeat(net, extreme, x.dims))
    # Of equal entries, the wanted one gets the highest rank.
    ranks = net.table(np.arange(count) if last else np.arange(count)[::-1]).view(count, *[1] * len(x.dims[axis + 1 :]))
    best = reduce(net, combine(net, "multiply", hits, moves.repeat(net, ranks, x.dims)), [axis], "max")
    return _reduced(c, best if last else combine(net, "subtract", count - 1, best), [axis])


@converts("CumSum", note="Adds shifted copies, each twice as far as the last.")
def running_sum(c: NodeContext) -> Flow:
    x, (axis,) = c.flow(), c.ints(1, "axis")
    outer, count, inner = moves.around(x.dims, c.axis(axis, x))
    moves.check_table(count, count)

    def shifted(y: Sample, distance: int) -> Sample:
        return moves.pick(c.net, y, {1: np.arange(count) + (distance if c.attribute("reverse") else -distance)})

    # A product with a triangle of ones would be shorter, but its zeros make NaN of an infinite entry.
    total = shifted(x.sample.view(outer, count, inner), 1 if c.attribute("exclusive") else 0)
    for power in range((count - 1).bit_length()):
        total = combine(c.net, "add", total, shifted(total, 2**power))
    return c.result(total, x.batch)


def _axes(c: NodeContext) -> list[int]:
    x = c.flow()
    everything = () if c.attribute("noop_with_empty_axes") else range(len(x.shape))
    return [c.axis(axis, x) for axis in c.ints(1, "axes") or everything]


def _reduced(c: NodeContext, y: Sample, axes: list[int]) -> Flow:
    batch = c.flow().batch
    if batch and not c.attribute("keepdims"):
        batch = batch._replace(axis=batch.axis - len({axis for axis in axes if axis < batch.axis}))
    return c.result(y, batch)
