"""The deformable convolutions of mmdeploy and mmcv."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.padding import sliding_window
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import ramp
from onnxferry.ops.builtin.vision.sampling import sample
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_IMAGES = Input("input", "T", "[N, C, H, W].")
_OFFSET = Input("offset", "T", "[N, deform_groups * kH * kW * 2, height, width]: y and x for each tap, in pixels.")
_WEIGHT = Input("weight", "T", "[M, C / groups, kH, kW].")
_OUTPUTS = [Output("output", "T", "[N, M, height, width].")]
_TYPES = {"T": ("float", "float16", "double")}
_ATTRIBUTES = [
    Attribute("stride", list[int], [1, 1]),
    Attribute("padding", list[int], [0, 0], "For the height and the width. mmdeploy writes each of them twice."),
    Attribute("dilation", list[int], [1, 1]),
    Attribute("groups", int, 1),
    Attribute("deform_groups", int, 1, "Into how many groups all the channels fall, each with its own offsets."),
]
_BODY_DOC = "\n\nIt computes what mmcv's PyTorch layer computes. The body is DeformConv, which needs opset 19."


PLAIN = Op(
    "mmdeploy",
    "MMCVDeformConv2d",
    doc="A convolution whose taps each read the image at a learned offset." + _BODY_DOC,
    aliases=["mmcv::MMCVDeformConv2d"],
    inputs=[_IMAGES, _OFFSET, _WEIGHT],
    outputs=_OUTPUTS,
    types=_TYPES,
    attributes=[
        *_ATTRIBUTES,
        Attribute("bias", int, 0, "Always 0."),
        Attribute("im2col_step", int, 32, "Does not change the result."),
    ],
    examples=[Example([ramp(1, 2, 4, 5), ramp(1, 12, 5, 3), ramp(3, 2, 2, 3)], {"padding": [1, 1, 0, 0]})],
)
MODULATED = Op(
    "mmdeploy",
    "MMCVModulatedDeformConv2d",
    doc="A convolution whose taps each read the image at a learned offset, and with a learned factor." + _BODY_DOC,
    aliases=["mmcv::MMCVModulatedDeformConv2d"],
    inputs=[
        _IMAGES,
        _OFFSET,
        Input("mask", "T", "[N, deform_groups * kH * kW, height, width]: the factor of each tap."),
        _WEIGHT,
        Input("bias", "T", "[M].", optional=True),
    ],
    outputs=_OUTPUTS,
    types=_TYPES,
    attributes=_ATTRIBUTES,
    examples=[
        Example(
            [ramp(2, 2, 4, 4), ramp(2, 16, 3, 3), ramp(2, 8, 3, 3), ramp(3, 2, 2, 2), ramp(3)],
            {"stride": [2, 2], "padding": [1, 1], "deform_groups": 2},
        )
    ],
)


def _padding(node: Node) -> list[int]:
    """The padding of the height and the width, once the attributes have proved sound."""
    for name in ("stride", "dilation"):
        if len(node[name]) != 2:
            node.refuse(name, "it must be two numbers")
    if node.attributes.get("bias"):
        node.refuse("bias", "this op has no bias")
    padding: list[int] = node["padding"]
    if len(padding) == 4 and padding[::2] == padding[1::2]:
        return padding[::2]
    if len(padding) != 2:
        node.refuse("padding", "it must be [height, width] or [height, height, width, width]")
    return padding


@MODULATED.shapes
def _shapes(node: Node, x: TensorInfo, offset: TensorInfo, mask: object, w: TensorInfo, bias: object) -> TensorInfo:
    return x.with_shape([x.dim(0), w.dim(0), offset.dim(2), offset.dim(3)])


@MODULATED.kernel
def _kernel(node: Node, x: Array, offset: Array, mask: Array | None, w: Array, bias: Array | None) -> Array:
    padding, window, size = _padding(node), w.shape[2:], offset.shape[2:]
    parts = len(x) * node["deform_groups"]
    shifts, taps, outputs = offset.reshape(parts, *window, 2, *size), np.indices(window), np.indices(size)
    places = []
    for axis in (0, 1):
        stride, dilation = node["stride"][axis], node["dilation"][axis]
        wanted = sliding_window(x.shape[2 + axis], window[axis], stride, dilation, (padding[axis], padding[axis])).count
        if size[axis] != wanted:
            node.refuse("offset", f"axis {2 + axis} has size {size[axis]}, but the convolution gives {wanted}")
        regular = taps[axis][..., None, None] * dilation + outputs[axis] * stride - padding[axis]
        places.append(regular + shifts[:, :, :, axis])
    columns = sample(x.reshape(parts, -1, *x.shape[2:]), places, "bilinear")
    if mask is not None:
        columns = columns * mask.reshape(parts, 1, *window, *size)
    result = w.reshape(node["groups"], -1, w[0].size) @ columns.reshape(len(x), node["groups"], w[0].size, -1)
    result = result.reshape(len(x), len(w), *size)
    return np.asarray(result if bias is None else result + bias[:, None, None], x.dtype)


@MODULATED.body
def _body(
    b: Body, node: Node, x: ir.Value, offset: ir.Value, mask: ir.Value | None, w: ir.Value, bias: ir.Value | None
) -> ir.Value:
    geometry = {"pads": _padding(node) * 2, "strides": node["stride"], "dilations": node["dilation"]}
    return b.DeformConv(x, w, offset, bias, mask, group=node["groups"], offset_group=node["deform_groups"], **geometry)


PLAIN.shapes(lambda node, x, offset, w: _shapes(node, x, offset, None, w, None))
PLAIN.kernel(lambda node, x, offset, w: _kernel(node, x, offset, None, w, None))
PLAIN.body(lambda b, node, x, offset, w: _body(b, node, x, offset, None, w, None))
