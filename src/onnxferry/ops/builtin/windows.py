"""What the convolutions and pools share: their standard ops, their layouts, and their windows."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.built_sizes import as_operand
from onnxferry.graph.padding import AUTO_PADS, Window, may_start_in_padding
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import one_of
from onnxferry.ops.definition import Node

_STANDARD = ("auto_pad", "ceil_mode", "count_include_pad", "dilations", "group", "kernel_shape", "pads", "strides")


def auto_pad(node: Node) -> str:
    return str(one_of(node, "auto_pad", AUTO_PADS)) if node["auto_pad"] else "NOTSET"


def as_standard(b: Body, node: Node, op_type: str, *inputs: ir.Value | None) -> ir.Value:
    """The standard op with the node's windows."""
    attributes = {name: node.attributes.get(name) or None for name in _STANDARD}
    attributes["auto_pad" if auto_pad(node) == "NOTSET" else "pads"] = None
    if set(attributes["dilations"] or ()) == {1}:
        # AveragePool has the attribute only from opset 19 on.
        attributes["dilations"] = None
    if may_start_in_padding(node.attributes.get):
        b.require(22)
    return b.op(op_type, *inputs, **attributes)


def channels_first(b: Body, x: ir.Value, rank: int) -> ir.Value:
    return b.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)])


def channels_last(b: Body, x: ir.Value, rank: int) -> ir.Value:
    return b.Transpose(x, perm=[0, *range(2, rank), 1])


def window_places(b: Body, window: Window) -> ir.Value:
    """`Window.positions` as nodes, for sizes that are numbers or `BuiltSize`s."""
    starts = b.Sub(b.Mul(b.count_to(as_operand(window.count)), window.stride), as_operand(window.before))
    return b.Add(b.Unsqueeze(starts, axes=[1]), window.offsets())


def transposed_convolution(x: Array, w: Array, bias: Array | None, groups: int, windows: Sequence[Window]) -> Array:
    """ConvTranspose in NumPy, summed in float64."""
    grouped = x.astype(np.float64).reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    kernels = w.astype(np.float64).reshape(groups, len(w) // groups, *w.shape[1:]).swapaxes(1, 2)
    y = np.zeros((len(x), groups * w.shape[1], *(max(each.extent, each.before + each.size) for each in windows)))
    for element in np.ndindex(*w.shape[2:]):
        products = kernels[..., *element] @ grouped
        y[:, :, *map(Window.taps, windows, element)] += products.reshape(*y.shape[:2], *x.shape[2:])
    y = y[:, :, *(slice(each.before, each.before + each.size) for each in windows)]
    return (y if bias is None else y + bias.astype(np.float64).reshape(-1, *[1] * len(windows))).astype(x.dtype)
