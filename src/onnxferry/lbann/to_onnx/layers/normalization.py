"""Normalization by running statistics, by a sample's own, or by neighbouring channels."""

import math
from typing import Any

import onnx_ir as ir

from onnxferry.graph.expressions import local_response_norm
from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.registry import converts


@converts("batch_normalization", has_weights=True)
def batch_normalization(c: LayerContext, params: messages.BatchNormalization, x: ir.Value) -> ir.Value:
    channels = c.dims(x)[:1]
    scale, bias = c.parameter("_scale", channels), c.parameter("_bias", channels)
    return c.BatchNormalization(x, scale, bias, *_running_statistics(c, channels), epsilon=params.epsilon)


@converts("entrywise_batch_normalization", has_weights=True)
def entrywise_batch_normalization(
    c: LayerContext, params: messages.EntrywiseBatchNormalization, x: ir.Value
) -> ir.Value:
    mean, variance = _running_statistics(c, c.dims(x))
    return c.Div(c.Sub(x, mean), c.Sqrt(c.Add(variance, params.epsilon)))


@converts(
    "layer_norm",
    has_weights=lambda params: params.scale or params.bias,
    note="Up to 0.102 the variance divides by n - 1, which is not compared with LBANN.",
)
def layer_norm(c: LayerContext, params: messages.LayerNorm, x: ir.Value) -> ir.Value:
    dims = c.dims(x)
    c.expect(-len(dims) <= params.start_dim < len(dims), f"an input that has a dimension {params.start_dim}")
    start = params.start_dim % len(dims)
    scale = c.parameter("_scale_weights", dims[start:]) if params.scale else None
    bias = [c.parameter("_bias_weights", dims[start:])] if params.bias else []
    if _has_standard_op(c, params, dims[start:]):
        scale = scale or c.Expand(c.number(1), list(dims[start:]))
        return c.LayerNormalization(x, scale, *bias, axis=start + 1, epsilon=params.epsilon)
    y = _standardized(c, params, x, start)
    y = y if scale is None else c.Mul(y, scale)
    return c.Add(y, *bias) if bias else y


@converts("instance_norm", note="Up to 0.102 the variance divides by n - 1, which is not compared with LBANN.")
def instance_norm(c: LayerContext, params: messages.InstanceNorm, x: ir.Value) -> ir.Value:
    dims = c.dims(x)
    if not _has_standard_op(c, params, dims[1:]):
        return _standardized(c, params, x, 1)
    ones, zeros = (c.Expand(c.number(value), [dims[0]]) for value in (1, 0))
    return c.InstanceNormalization(x, ones, zeros, epsilon=params.epsilon)


@converts("local_response_normalization", note="Depends on `--device`. The GPU form is not compared with LBANN.")
def local_response_normalization(c: LayerContext, params: messages.LocalResponseNormalization, x: ir.Value) -> ir.Value:
    dims, width = c.dims(x), params.window_width
    if not 1 <= width <= 4096:
        c.refuse(f"window_width must be from 1 to 4096, not {width}.")
    # The CPU code centres its window, and does not divide alpha by its width. cuDNN does as ONNX does.
    width = width // 2 * 2 + 1 if c.on_cpu else width
    alpha = params.lrn_alpha * width if c.on_cpu else params.lrn_alpha
    attributes: dict[str, Any] = {"size": width, "alpha": alpha, "beta": params.lrn_beta, "bias": params.lrn_k}
    if width % 2 and alpha > 0 and params.lrn_beta > 0 and c.dtype != ir.DataType.DOUBLE:
        image = x if len(dims) == 3 else c.reshape(x, [dims[0], c.size(x) // dims[0], 1])
        y = c.main("LRN", image, **attributes)
        return c.reshape(c.shaped(y, c.dims(image)), dims)
    # ONNX Runtime's LRN takes none of the other cases.
    return local_response_norm(c, x, len(dims) + 1, dims[0], **attributes)


def _running_statistics(c: LayerContext, dims: Dims) -> list[ir.Value]:
    return [c.parameter(name, dims, changes_without_optimizer=True) for name in ("_running_mean", "_running_variance")]


def _has_standard_op(c: LayerContext, params: messages.InstanceNorm, dims: Dims) -> bool:
    """ONNX's ops divide by n, and compute in single precision."""
    return not params.unbiased and c.dtype != ir.DataType.DOUBLE and math.prod(dims) > 1


def _standardized(c: LayerContext, params: messages.InstanceNorm, x: ir.Value, start: int) -> ir.Value:
    dims = c.dims(x)
    count, axes = math.prod(dims[start:]), list(range(start + 1, len(dims) + 1))
    if count == 1:
        return c.for_each_sample(0.0, dims)
    centred = c.Sub(x, c.ReduceMean(x, axes=axes))
    variance = c.ReduceMean(c.Mul(centred, centred), axes=axes)
    if params.unbiased:
        variance = c.Mul(variance, count / (count - 1))
    return c.Div(centred, c.Sqrt(c.Add(variance, params.epsilon)))
