"""Activations, and the layers that pass their input on unchanged at inference."""

import math

import onnx_ir as ir

from onnxferry.graph import expressions
from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.devices import softmax_floor
from onnxferry.lbann.model.schema import Empty
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.layers.functions import softplus
from onnxferry.lbann.to_onnx.registry import converts, entrywise

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772848170429916717, 1.0507009873554804934193349852946

entrywise("relu", lambda c, x: c.Relu(x))
entrywise("softplus", softplus)
entrywise("log_sigmoid", lambda c, x: c.Neg(softplus(c, c.Neg(x))))
entrywise("softsign", lambda c, x: expressions.softsign(c, x) if _is_double(c) else c.Softsign(x))


@converts("identity", "stop_gradient", "dropout", "selu_dropout")
@converts("split", note="Copies. Every child reads output 0.")
@converts("evaluation", "dummy", note="A sink. Chosen as an output, it gives its input.")
def identity(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    return x


@converts("identity_zero", note="Zeros if the layer is frozen.")
def identity_zero(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    return c.for_each_sample(0.0, c.dims(x)) if c.layer.frozen else x


@converts("leaky_relu")
def leaky_relu(c: LayerContext, params: messages.LeakyRelu, x: ir.Value) -> ir.Value:
    slope = params.negative_slope or 0.01
    return expressions.leaky_relu(c, x, slope) if _is_double(c) else c.LeakyRelu(x, alpha=slope)


@converts("elu")
def elu(c: LayerContext, params: messages.Elu, x: ir.Value) -> ir.Value:
    alpha = params.alpha or 1.0
    return expressions.elu(c, x, alpha) if _is_double(c) else c.Elu(x, alpha=alpha)


@converts("selu", hint="shape")
def selu(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    return expressions.selu(c, x, _SELU_ALPHA, _SELU_SCALE) if _is_double(c) else c.Selu(x)


@converts("sigmoid", hint="shape", note="Kept within machine epsilon of 0 and 1, as in LBANN.")
def sigmoid(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    # Runtimes approximate Sigmoid to a fixed absolute error, which a following logarithm would magnify.
    y = expressions.precise_sigmoid(c, x)
    c.main_node = y.producer()
    return c.Clip(y, float(c.limits.eps), 1 - float(c.limits.eps))


@converts("softmax", note="Over the whole sample. `channel` mode is not compared with LBANN.")
def softmax(c: LayerContext, params: messages.Softmax, x: ir.Value) -> ir.Value:
    if params.softmax_mode not in ("", "instance", "channel"):
        c.refuse(f"softmax_mode must be instance or channel, not {params.softmax_mode!r}.")
    source = x if params.softmax_mode == "channel" else c.flat(x)
    y = c.main("Softmax", source, axis=1)
    if params.floor_on_cpu or not c.on_cpu:
        y = c.Clip(y, softmax_floor(c.dtype.numpy()))
    return c.reshape(c.shaped(y, c.dims(source)), c.dims(x))


@converts("log_softmax", note="Over the whole sample.")
def log_softmax(c: LayerContext, params: Empty, x: ir.Value) -> ir.Value:
    return c.reshape(c.shaped(c.main("LogSoftmax", c.flat(x), axis=1), [c.size(x)]), c.dims(x))


@converts("channelwise_softmax", note="Refused in the modes where LBANN's code mixes up its channels.")
def channelwise_softmax(c: LayerContext, params: messages.ChannelwiseSoftmax, x: ir.Value) -> ir.Value:
    dims = c.dims(x)
    c.expect(-len(dims) <= params.dim < len(dims), f"an input that has a dimension {params.dim}")
    dim = params.dim % len(dims)
    length = dims[dim] if params.single_dim_mode else c.size(x) // dims[dim]
    # LBANN takes each softmax over neighbouring entries, this far apart from one softmax to the next.
    stride = math.prod(dims[dim:]) if params.single_dim_mode else length if dim == 0 else 1
    if stride != length and length != c.size(x):
        c.refuse(
            "LBANN computes no true softmax with these settings: its groups of entries overlap or run past the "
            "sample. Only the default mode with dim 0, and single_dim_mode with the last dim, can be converted."
        )
    groups = [c.size(x) // length, length]
    return c.reshape(c.shaped(c.main("Softmax", c.reshape(x, groups), axis=2), groups), dims)


def _is_double(c: LayerContext) -> bool:
    """In double precision, activations are written out: ONNX's own take their constants in single precision."""
    return c.dtype == ir.DataType.DOUBLE
