"""Convolutions with an activation fused in, or with their channels last."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.padding import Window, as_in_onnx_runtime, node_windows
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import MICROSOFT, ramp, wide
from onnxferry.ops.builtin.fused.activations import activate, activate_array
from onnxferry.ops.builtin.windows import as_standard, auto_pad, channels_first, channels_last
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output

_CONV = [
    Attribute("auto_pad", str, "NOTSET", "As in Conv."),
    Attribute("group", int, 1, "As in Conv."),
    *(Attribute(name, list[int], None, "As in Conv.") for name in ("dilations", "kernel_shape", "pads", "strides")),
]
_TYPES = {"T": ("float", "float16", "double")}
_BIAS = Input("B", "T", "(filters).", optional=True)

FUSED_CONV = Op(
    MICROSOFT,
    "FusedConv",
    doc="""Conv followed by a sum and an activation: `activation(Conv(X, W, B) + Z)`.

    The activation is Clip or one of FusedGemm's.
    """,
    inputs=[
        Input("X", "T", "(batch, channels, *space)."),
        Input("W", "T", "(filters, channels / group, *window)."),
        _BIAS,
        Input("Z", "T", "Shaped as `Y`.", optional=True),
    ],
    outputs=[Output("Y", "T")],
    types=_TYPES,
    attributes=[
        *_CONV,
        Attribute("activation", str, None, "The activation's name."),
        Attribute("activation_params", list[float], None, "Its parameters in order; for Clip, the two bounds."),
    ],
    examples=[
        Example(
            [ramp(1, 2, 4, 4), ramp(3, 2, 3, 3), ramp(3), ramp(1, 3, 4, 4)],
            {"pads": [1, 1, 1, 1], "activation": "Clip", "activation_params": [0.0, 1.5]},
        )
    ],
)
NHWC_CONV = Op(
    MICROSOFT,
    "NhwcConv",
    doc="Conv with the channels on the last axis of the input, the weights and the output.",
    inputs=[
        Input("X", "T", "(batch, *space, channels)."),
        Input("W", "T", "(filters, *window, channels / group)."),
        _BIAS,
    ],
    outputs=[Output("Y", "T", "(batch, *space, filters).")],
    types=_TYPES,
    attributes=_CONV,
    examples=[
        Example(
            [np.array([[[[1, 2], [3, 4], [5, 6]]]], np.float32), np.array([[[[1, 10], [100, 0]]]], np.float32)],
            outputs=[np.array([[[[321], [543]]]], np.float32)],
        )
    ],
)


def _conv_array(node: Node, x: Array, weights: Array, bias: Array | None) -> Array:
    mode, axes, groups = auto_pad(node), x.ndim - 2, node["group"]
    standard = node_windows(node.attributes.get, x.shape[2:], weights.shape[2:])
    windows = [as_in_onnx_runtime(window, mode, is_pool=False) for window in standard]
    padded = np.pad(wide(x), [(0, 0), (0, 0), *((window.before, window.after) for window in standard)])
    padded = padded[:, :, *(slice(max(-window.before, 0), None) for window in windows)]
    sizes = np.array([window.count for window in windows])
    filters = wide(weights).reshape(groups, -1, *weights.shape[1:])
    result = np.zeros((len(x), *filters.shape[:2], sizes.prod()), padded.dtype)
    for tap in np.ndindex(weights.shape[2:]):
        window = padded[:, :, *map(Window.taps, windows, tap)]
        result += filters[(..., *tap)] @ window.reshape(len(x), groups, weights.shape[1], sizes.prod())
    result = result.reshape(len(x), len(weights), *sizes)
    return result if bias is None else np.asarray(result + wide(bias).reshape(-1, *[1] * axes))


@FUSED_CONV.kernel
def fused_kernel(node: Node, x: Array, weights: Array, bias: Array | None, residual: Array | None) -> Array:
    result = _conv_array(node, x, weights, bias)
    return activate_array(node, result if residual is None else result + wide(residual)).astype(x.dtype)


@FUSED_CONV.body
def fused_body(
    b: Body, node: Node, x: ir.Value, weights: ir.Value, bias: ir.Value | None, residual: ir.Value | None
) -> ir.Value:
    result = as_standard(b, node, "Conv", x, weights, bias)
    return activate(b, node, result if residual is None else b.Add(result, residual))


@NHWC_CONV.kernel
def _nhwc_kernel(node: Node, x: Array, weights: Array, bias: Array | None) -> Array:
    result = _conv_array(node, np.moveaxis(x, -1, 1), np.moveaxis(weights, -1, 1), bias)
    return np.moveaxis(result, 1, -1).astype(x.dtype)


@NHWC_CONV.body
def _nhwc_body(b: Body, node: Node, x: ir.Value, weights: ir.Value, bias: ir.Value | None) -> ir.Value:
    rank = b.rank(x if weights.shape is None else weights)
    x, weights = (channels_first(b, value, rank) for value in (x, weights))
    return channels_last(b, as_standard(b, node, "Conv", x, weights, bias), rank)
