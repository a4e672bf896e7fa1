"""The group norms and the residual sum of optimized diffusion models."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import standardize
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import MICROSOFT, one_of, ramp, same_shape, sigmoid, wide
from onnxferry.ops.builtin.transformer.normalize import scale_and_shift, standardize_array
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output

_TYPES = {"T": ("float", "float16"), "M": ("float", "float16")}
_INPUTS = [
    Input("X", "T", "(batch, height, width, channels), or (batch, channels, height, width)."),
    Input("gamma", "M", "The scale: (channels)."),
    Input("beta", "M", "The shift: (channels)."),
]
_ATTRIBUTES = [
    Attribute("groups", int, None, "Into how many groups the channels fall.", required=True),
    Attribute("activation", int, None, "0 for none, 1 for SiLU.", required=True),
    Attribute("channels_last", int, 1, "If 0, the channels are the second axis."),
    Attribute("epsilon", float, 1e-5, "Added to the variance."),
]

GROUP_NORM = Op(
    MICROSOFT,
    "GroupNorm",
    doc="Normalizes each group of channels over the whole image, scales and shifts each channel, and may apply SiLU.",
    inputs=_INPUTS,
    outputs=[Output("Y", "T")],
    types=_TYPES,
    attributes=_ATTRIBUTES,
    examples=[Example([ramp(2, 3, 2, 4), ramp(4), -ramp(4)], {"groups": 2, "activation": 1})],
)
SKIP_GROUP_NORM = Op(
    MICROSOFT,
    "SkipGroupNorm",
    doc="GroupNorm of `X + skip + bias`.",
    inputs=[
        *_INPUTS,
        Input("skip", "T", "Shaped as `X`, or with a height and width of 1, or (batch, channels)."),
        Input("bias", "T", "(channels).", optional=True),
    ],
    outputs=[Output("Y", "T"), Output("S", "T", "The sum before it is normalized.", optional=True)],
    types=_TYPES,
    attributes=_ATTRIBUTES,
    examples=[Example([ramp(2, 3, 2, 4), ramp(4), -ramp(4), ramp(2, 4)], {"groups": 2, "activation": 0}, outputs=2)],
)
BIAS_ADD = Op(
    MICROSOFT,
    "BiasAdd",
    doc="The sum `X + bias + skip`.",
    inputs=[
        Input("X", "T", "(batch, sequence, channels)."),
        Input("bias", "T", "(channels)."),
        Input("skip", "T", "Shaped as `X`."),
    ],
    outputs=[Output("Y", "T")],
    types={"T": _TYPES["T"]},
    examples=[Example([ramp(2, 3, 4), ramp(4), ramp(2, 3, 4)])],
)


def _check_form(node: Node, channels: int | None) -> None:
    one_of(node, "activation", (0, 1))
    if node["groups"] < 1 or (channels or 0) % node["groups"]:
        node.refuse("groups", "it must divide the number of channels")


GROUP_NORM.shapes(same_shape)
SKIP_GROUP_NORM.shapes(same_shape)
BIAS_ADD.shapes(same_shape)


@GROUP_NORM.kernel
@SKIP_GROUP_NORM.kernel
def _norm_kernel(
    node: Node, x: Array, gamma: Array, beta: Array, skip: Array | None = None, bias: Array | None = None
) -> list[Array]:
    _check_form(node, len(gamma))
    axis = -1 if node["channels_last"] else 1
    total = np.moveaxis(wide(x), axis, -1)
    if skip is not None:
        total = total + (skip[:, None, None] if skip.ndim == 2 else np.moveaxis(skip, axis, -1))
    if bias is not None:
        total = total + bias
    grouped = total.reshape(len(x), -1, node["groups"], len(gamma) // node["groups"])
    output = standardize_array(grouped, node["epsilon"], [1, 3])[0].reshape(total.shape) * gamma + beta
    if node["activation"]:
        output = output * sigmoid(output)
    return [np.moveaxis(array, -1, axis).astype(x.dtype) for array in (output, total)][: len(node.outputs)]


@GROUP_NORM.body
@SKIP_GROUP_NORM.body
def _norm_body(
    b: Body,
    node: Node,
    x: ir.Value,
    gamma: ir.Value,
    beta: ir.Value,
    skip: ir.Value | None = None,
    bias: ir.Value | None = None,
) -> list[ir.Value | None]:
    _check_form(node, b.size(gamma, 0))
    last, groups = node["channels_last"], node["groups"]

    def by_channel(value: ir.Value) -> ir.Value:
        return b.precise(value if last else b.Reshape(value, [-1, 1, 1]))

    if x.shape is not None and len(x.shape) != 4:
        node.refuse("input X", "it must have four axes")
    total = b.precise(x)
    if skip is not None:
        total = b.Add(
            total, b.precise(b.Unsqueeze(skip, axes=[1, 2] if last else [2, 3]) if b.rank(skip) == 2 else skip)
        )
    if bias is not None:
        total = b.Add(total, by_channel(bias))
    members = (b.size(gamma, 0) or 0) // groups or b.Div(b.dim(gamma, 0), [groups])
    grouped = b.Reshape(total, b.ints(0, -1, groups, members) if last else [0, groups, -1])
    normal = b.Reshape(standardize(b, grouped, node["epsilon"], [1, 3] if last else [2])[0], b.Shape(x))
    output = scale_and_shift(b, normal, by_channel(gamma), by_channel(beta))
    if node["activation"]:
        output = b.Mul(output, b.Sigmoid(output))
    return [b.cast(output, b.dtype(x)), b.cast(total, b.dtype(x)) if node.wants(1) else None]


@BIAS_ADD.kernel
def _add_kernel(node: Node, x: Array, bias: Array, skip: Array) -> Array:
    return np.asarray(x + bias + skip)


@BIAS_ADD.body
def _add_body(b: Body, node: Node, x: ir.Value, bias: ir.Value, skip: ir.Value) -> ir.Value:
    return b.Add(b.Add(x, bias), skip)
