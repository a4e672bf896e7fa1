"""Activations and softmaxes."""

import math
from collections.abc import Collection

import numpy as np

from onnxferry.graph.reachability import reached
from onnxferry.graph.schemas import default_attributes, op_names
from onnxferry.lbann.from_onnx import moves
from onnxferry.lbann.from_onnx.arithmetic import combine, reduce
from onnxferry.lbann.from_onnx.context import NodeContext
from onnxferry.lbann.from_onnx.net import Net, Sample
from onnxferry.lbann.from_onnx.registry import by_definition, converts
from onnxferry.lbann.from_onnx.values import Flow

# These make much of a tiny difference from 0 or 1, and those drown it in a sum.
_MAGNIFYING = op_names(
    "Log Reciprocal Div Pow Sqrt Sign Floor Ceil Cast Equal Less LessOrEqual Greater GreaterOrEqual Atanh IsNaN"
)
_DROWNING = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Shape"})
_NODES_SEARCHED = 64
_LARGEST_FLOAT = float(np.finfo(np.float32).max)

by_definition("Mish Shrink Swish ThresholdedRelu")


@converts("LeakyRelu")
def leaky_relu(c: NodeContext) -> Flow:
    x, slope = c.flow(), c.attribute("alpha")
    if slope > 0:
        return c.result(c.net.entrywise("leaky_relu", x.sample, negative_slope=slope), x.batch)
    # To LBANN a slope of 0 means 0.01, and its gradient takes the output's sign for the input's.
    return c.result(_two_slopes(c.net, x.sample, slope) if slope else c.net.entrywise("relu", x.sample), x.batch)


@converts("PRelu")
def parametric_relu(c: NodeContext) -> Flow:
    x, slope = c.flow(), c.known(1)
    batch = c.common_batch([x, slope])
    if math.prod(slope.shape) == 1:
        slopes = moves.repeat(c.net, c.sample(slope, None).view(), x.dims)
    else:
        slopes = c.spread(slope, batch, x.dims)
    return c.result(_two_slopes(c.net, x.sample, slopes), batch)


def _two_slopes(net: Net, x: Sample, slope: Sample | float) -> Sample:
    return combine(net, "add", combine(net, "max", x, 0), combine(net, "multiply", combine(net, "min", x, 0), slope))


@converts("Elu")
def elu(c: NodeContext) -> Flow:
    return c.result(_elu(c.net, c.flow().sample, c.attribute("alpha")), c.flow().batch)


@converts("Celu")
def celu(c: NodeContext) -> Flow:
    net, x, alpha = c.net, c.flow(), c.attribute("alpha")
    if not alpha:
        c.refuse("its alpha is 0, by which it divides.")
    if alpha > 0:
        y = combine(net, "multiply", _elu(net, combine(net, "divide", x.sample, alpha), 1.0), alpha)
    else:
        # Dividing by alpha swaps the signs, so the form above would bend the wrong half.
        bent = net.entrywise("expm1", combine(net, "divide", combine(net, "min", x.sample, 0), alpha))
        y = combine(net, "add", combine(net, "max", x.sample, 0), combine(net, "multiply", bent, alpha))
    return c.result(y, x.batch)


@converts("Selu")
def selu(c: NodeContext) -> Flow:
    x, alpha, scale = c.flow(), c.attribute("alpha"), c.attribute("gamma")
    if all(c.attribute(name) == usual.value for name, usual in default_attributes(c.schema).items()):
        return c.result(c.net.entrywise("selu", x.sample), x.batch)
    return c.result(combine(c.net, "multiply", _elu(c.net, x.sample, alpha), scale), x.batch)


def _elu(net: Net, x: Sample, alpha: float) -> Sample:
    # To LBANN an alpha of 0 means 1.
    return net.entrywise("elu", x, alpha=alpha) if alpha else net.entrywise("relu", x)


@converts("Gelu", note="LBANN's `gelu` is the tanh approximation, so the exact form is written out.")
def gelu(c: NodeContext) -> Flow:
    net, x = c.net, c.flow()
    if c.attribute("approximate") == "tanh":
        return c.result(net.entrywise("gelu", x.sample), x.batch)
    gate = combine(net, "add", net.entrywise("erf", combine(net, "multiply", x.sample, math.sqrt(0.5))), 1)
    return c.result(combine(net, "multiply", x.sample, combine(net, "multiply", gate, 0.5)), x.batch)


@converts("HardSigmoid HardSwish")
def hard_sigmoid(c: NodeContext) -> Flow:
    net, x, is_swish = c.net, c.flow(), c.node.op_type == "HardSwish"
    alpha, beta = (1 / 6, 0.5) if is_swish else (c.attribute("alpha"), c.attribute("beta"))
    scaled = combine(net, "multiply", x.sample, alpha)
    gate = net.entrywise("clamp", combine(net, "add", scaled, beta), min=0.0, max=1.0)
    return c.result(combine(net, "multiply", x.sample, gate) if is_swish else gate, x.batch)


@converts("Sigmoid", note="LBANN's `sigmoid` stays 1.2e-7 away from 0 and 1. Before a Mul or a Log, it is avoided.")
def sigmoid(c: NodeContext) -> Flow:
    x = c.flow()
    # In x * Sigmoid(x), the floor would grow with x.
    if _is_magnified(c, {*_MAGNIFYING, "Mul"}):
        return c.result(c.net.entrywise("exp", c.net.entrywise("log_sigmoid", x.sample)), x.batch)
    return c.result(c.net.entrywise("sigmoid", x.sample), x.batch)


@converts("Softmax")
def softmax(c: NodeContext) -> Flow:
    x = c.flow()
    outer, count, inner = moves.around(x.dims, c.axis(c.attribute("axis"), x))
    # On a GPU, `softmax` has a floor.
    if outer == inner == 1 and not _is_magnified(c, _MAGNIFYING):
        return c.result(c.net.entrywise("softmax", x.sample), x.batch)
    rows = moves.transpose(c.net, x.sample.view(outer, count, inner), (0, 2, 1)).view(outer * inner, count)
    y = c.net.add("channelwise_softmax", [rows], rows.dims).view(outer, inner, count)
    return c.result(moves.transpose(c.net, y, (0, 2, 1)), x.batch)


@converts("LogSoftmax")
def log_softmax(c: NodeContext) -> Flow:
    net, x = c.net, c.flow()
    axis = c.axis(c.attribute("axis"), x)
    if x.dims[axis] == x.sample.size:
        return c.result(net.entrywise("log_softmax", x.sample), x.batch)
    shifted, _ = below_maximum(net, x.sample, [axis])
    total = net.entrywise("log", reduce(net, net.entrywise("exp", shifted), [axis], "sum"))
    return c.result(combine(net, "subtract", shifted, moves.repeat(net, total, x.dims)), x.batch)


def below_maximum(net: Net, x: Sample, axes: list[int]) -> tuple[Sample, Sample]:
    """The sample less its maximum along the axes, so that no exponential overflows; and that maximum."""
    # An infinite maximum would make NaN of itself.
    finite = net.entrywise("clamp", reduce(net, x, axes, "max"), min=-_LARGEST_FLOAT, max=_LARGEST_FLOAT)
    largest = net.entrywise("stop_gradient", finite)
    return combine(net, "subtract", x, moves.repeat(net, largest, x.dims)), largest


def _is_magnified(c: NodeContext, magnifying: Collection[str]) -> bool:
    """Whether a nearby op would turn a tiny error in the node's result into a large one."""
    nearby = reached(
        [c.node], lambda node: () if node.op_type in _DROWNING else node.successors(), enough=_NODES_SEARCHED
    )
    return any(node.op_type in magnifying for node in nearby)
