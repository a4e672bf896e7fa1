"""Reordering, convolution, pooling and upsampling in the NCHWc layout."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.analysis import symbolic
from onnxferry.data import Array
from onnxferry.graph.nchwc import BLOCK_SIZES, NCHWC, plain_filters
from onnxferry.graph.padding import Window, as_in_onnx_runtime, node_window
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import LOWEST, one_of, ramp
from onnxferry.ops.builtin.fused import conv
from onnxferry.ops.builtin.nchwc.layout import block_size, blocked, blocked_array, plain, plain_array
from onnxferry.ops.builtin.windows import as_standard, auto_pad, channels_first, channels_last
from onnxferry.ops.definition import Attribute, DeclaredDim, Example, Input, Node, Op, Output, TensorInfo
from onnxferry.ops.sizes import combined, from_definition, to_definition

_X, _Y = Input("X", "float", "Blocked."), Output("Y", "float", "Blocked.")
_LAST = Attribute("channels_last", int, 0, "1 if the plain side is (batch, height, width, channels).")
_ALONE = "The node alone does not tell the block size."


def _example(x: Array, **attributes: Any) -> list[Example]:
    return [Example([x], attributes, not_on_ort=_ALONE)]


REORDER_INPUT = Op(
    NCHWC,
    "ReorderInput",
    doc="""Puts images into the NCHWc layout, and pads their channels with zeros to whole blocks.

    A blocked tensor has the shape (batch, channels, height, width), and the order of (batch, channels / block, height,
    width, block). The block is 8 or 16, by the machine that saved the file.
    """,
    inputs=[Input("X", "float")],
    outputs=[_Y],
    attributes=[_LAST],
    examples=_example(ramp(1, 12, 2, 2)),
)


@REORDER_INPUT.shapes
def _input_shapes(node: Node, x: TensorInfo) -> TensorInfo:
    batch, channels, *image = (x.dim(axis) for axis in ((0, 3, 1, 2) if node["channels_last"] else range(4)))
    padded = {channels + -channels % size for size in BLOCK_SIZES} if isinstance(channels, int) else set()
    return x.with_shape([batch, padded.pop() if len(padded) == 1 else None, *image])


@REORDER_INPUT.kernel
def _input_kernel(node: Node, x: Array) -> Array:
    x, block = np.moveaxis(x, 3, 1) if node["channels_last"] else x, block_size(node)
    return blocked_array(np.pad(x, [(0, 0), (0, -x.shape[1] % block), (0, 0), (0, 0)]), block)


@REORDER_INPUT.body
def _input_body(b: Body, node: Node, x: ir.Value) -> ir.Value:
    x, block = channels_first(b, x, 4) if node["channels_last"] else x, block_size(node)
    channels = b.size(x, 1)
    if channels is None or channels % block:
        spare = b.Mod(b.Neg(b.dim(x, 1)), [block]) if channels is None else -channels % block
        x = b.Pad(x, b.ints(0, 0, 0, 0, 0, spare, 0, 0))
    return blocked(b, x, block)


REORDER_OUTPUT = Op(
    NCHWC,
    "ReorderOutput",
    doc="Takes images out of the NCHWc layout, and drops the channels that padded the last block.",
    inputs=[_X],
    outputs=[Output("Y", "float")],
    attributes=[Attribute("channels", int, None, "How many to keep.", required=True), _LAST],
    examples=_example(ramp(1, 16, 2, 2), channels=12),
)


@REORDER_OUTPUT.shapes
def _output_shapes(node: Node, x: TensorInfo) -> TensorInfo:
    shape = [x.dim(0), x.dim(2), x.dim(3)]
    shape.insert(3 if node["channels_last"] else 1, node["channels"])
    return x.with_shape(shape)


@REORDER_OUTPUT.kernel
def _output_kernel(node: Node, x: Array) -> Array:
    kept = plain_array(x, block_size(node))[:, : node["channels"]]
    return np.moveaxis(kept, 1, 3) if node["channels_last"] else kept


@REORDER_OUTPUT.body
def _output_body(b: Body, node: Node, x: ir.Value) -> ir.Value:
    x = plain(b, x, block_size(node))
    if b.size(x, 1) != node["channels"]:
        x = b.Slice(x, [0], [node["channels"]], [1])
    return channels_last(b, x, 4) if node["channels_last"] else x


CONV = Op(
    NCHWC,
    "Conv",
    doc="FusedConv of images in the NCHWc layout, with filters whose order depends on the block size.",
    inputs=[
        Input("X", "float", "Blocked, unless there is one group of fewer channels than a block has."),
        Input("W", "float", "A constant, padded to whole blocks."),
        Input("B", "float", "(filters).", optional=True),
        Input("Sum", "float", "Blocked, and shaped as `Y`.", optional=True),
    ],
    outputs=[_Y],
    attributes=list(conv.FUSED_CONV.attributes.values()),
    examples=[
        Example([ramp(1, 3, 4, 4), ramp(8, 3, 3, 3)], {"activation": "Relu"}, constants=["W"], name="block_8"),
        Example([ramp(1, 12, 3, 3), ramp(32, 12, 2, 2), ramp(32)], constants=["W"], name="block_16"),
    ],
)


def _window(node: Node, axis: int, size: Any, kernel: int) -> Window:
    auto_pad(node)
    return node_window(node.attributes.get, axis, 2, size, kernel, maximum=symbolic.maximum)


def _slid(node: Node, x: TensorInfo, channels: DeclaredDim, kernel: Sequence[DeclaredDim]) -> TensorInfo:
    sizes = [(from_definition(x.dim(2 + axis)), kernel[axis]) for axis in (0, 1)]
    image = [
        to_definition(_window(node, axis, size, taps).count) if size is not None and isinstance(taps, int) else None
        for axis, (size, taps) in enumerate(sizes)
    ]
    return x.with_shape([x.dim(0), channels, *image])


@CONV.shapes
def _conv_shapes(node: Node, x: TensorInfo, w: TensorInfo, *rest: object) -> TensorInfo:
    return _slid(node, x, w.dim(0), [w.dim(2), w.dim(3)])


@CONV.kernel
def _conv_kernel(node: Node, x: Array, w: Array, bias: Array | None, residual: Array | None) -> Array:
    block = block_size(node)
    x = x if x.shape[1] < block else plain_array(x, block)
    residual = None if residual is None else plain_array(residual, block)
    return blocked_array(conv.fused_kernel(node, x, plain_filters(w, block), bias, residual), block)


@CONV.body
def _conv_body(
    b: Body, node: Node, x: ir.Value, w: ir.Value, bias: ir.Value | None, residual: ir.Value | None
) -> ir.Value:
    block, shape = block_size(node), [b.size(w, axis) or 0 for axis in range(b.rank(w))]
    filters = b.weight(np.float32, shape, functools.partial(plain_filters, block=block), w, key=NCHWC)
    x = x if shape[1] * node["group"] < block else plain(b, x, block)
    return blocked(b, conv.fused_body(b, node, x, filters, bias, residual and plain(b, residual, block)), block)


def _layer(
    name: str,
    doc: str,
    attributes: Sequence[Attribute],
    example: dict[str, Any],
    shapes: Callable[[Node, TensorInfo], TensorInfo],
    compute: Callable[[Node, Array], Array],
    build: Callable[[Body, Node, ir.Value], ir.Value],
) -> Op:
    """An op that treats all channels alike, from its kernel and body for the plain layout."""
    examples = _example(ramp(1, 16, 3, 4), **example)
    op = Op(NCHWC, name, doc=doc, inputs=[_X], outputs=[_Y], attributes=attributes, examples=examples)
    op.shapes(shapes)
    op.kernel(lambda node, x: blocked_array(compute(node, plain_array(x, block_size(node))), block_size(node)))
    op.body(lambda b, node, x: blocked(b, build(b, node, plain(b, x, block_size(node))), block_size(node)))
    return op


def _pool_array(node: Node, x: Array) -> Array:
    standard = [_window(node, axis, x.shape[2 + axis], node["kernel_shape"][axis]) for axis in (0, 1)]
    windows = [as_in_onnx_runtime(window, auto_pad(node), is_pool=True) for window in standard]
    pads = [(0, 0), (0, 0), *((max(w.before, 0), max(w.overhang, 0)) for w in windows)]

    def taps(array: Array, filler: float) -> Array:
        padded = np.pad(array, pads, constant_values=filler)
        rows, columns = (w.positions() + max(w.before, 0) for w in windows)
        return padded[:, :, rows[:, None, :, None], columns[:, None]]

    if node.op_type == "MaxPool":
        return np.asarray(taps(x, LOWEST).max((4, 5)))
    return np.asarray(taps(x, 0).sum((4, 5)) / taps(np.ones_like(x), node["count_include_pad"]).sum((4, 5)))


def _pool(b: Body, node: Node, x: ir.Value) -> ir.Value:
    if node.attributes.get("count_include_pad") and node["ceil_mode"]:
        node.refuse("ceil_mode", "with count_include_pad, it divides the last windows otherwise than the standard does")
    return as_standard(b, node, node.op_type, x)


_POOL = [
    dataclasses.replace(each, doc="As in MaxPool.", required=each.name == "kernel_shape")
    for each in (*conv.NHWC_CONV.attributes.values(), Attribute("ceil_mode", int, 0))
    if each.name != "group"
]
POOLS = [
    _layer(
        name,
        f"The standard {name}, in the NCHWc layout.",
        [*_POOL, Attribute(further, int, 0, f"As in {name}.")],
        {"kernel_shape": [2, 2], "pads": [0, 1, 0, 1]},
        lambda node, x: _slid(node, x, x.dim(1), node["kernel_shape"]),
        _pool_array,
        _pool,
    )
    for name, further in (("MaxPool", "storage_order"), ("AveragePool", "count_include_pad"))
]
GLOBAL_POOLS = [
    _layer(
        name,
        f"The standard {name}, in the NCHWc layout.",
        [],
        {},
        lambda node, x: x.with_shape([x.dim(0), x.dim(1), 1, 1]),
        lambda node, x: (x.max if node.op_type == "GlobalMaxPool" else x.mean)((2, 3), keepdims=True),
        lambda b, node, x: b.op(node.op_type, x),
    )
    for name in ("GlobalMaxPool", "GlobalAveragePool")
]


def _scales(node: Node) -> list[int]:
    is_linear = one_of(node, "mode", ("nearest", "linear")) == "linear"
    one_of(
        node, "coordinate_transformation_mode", ("asymmetric", "align_corners", "half_pixel")[: 3 if is_linear else 1]
    )
    if len(node["scales"]) != 4 or node["scales"][:2] != [1, 1] or min(node["scales"]) < 1:
        node.refuse("scales", "it must be 1, 1 and two positive numbers")
    return list(node["scales"])


def _upsample_array(node: Node, x: Array) -> Array:
    for axis, scale in enumerate(_scales(node)):
        size, places = x.shape[axis], np.arange(x.shape[axis] * scale)
        if node["mode"] == "nearest" or scale == 1:
            x = x.repeat(scale, axis)
            continue
        at = {
            "asymmetric": places / scale,
            "align_corners": places * (size - 1) / (size * scale - 1),
            "half_pixel": ((places + 0.5) / scale - 0.5).clip(0),
        }[node["coordinate_transformation_mode"]]
        low, high = (x.take(at.astype(int) + step, axis, mode="clip") for step in (0, 1))
        x = low + (high - low) * (at % 1).astype(np.float32).reshape(-1, *[1] * (3 - axis))
    return x


def _upsample(b: Body, node: Node, x: ir.Value) -> ir.Value:
    given = {name: node[name] for name in ("mode", "coordinate_transformation_mode")}
    return b.Resize(x, None, np.array(_scales(node), np.float32), nearest_mode="floor", **given)


UPSAMPLE = _layer(
    "Upsample",
    "The standard Resize by whole factors, in the NCHWc layout.",
    [
        Attribute("scales", list[int], None, "1, 1, and the factors of the height and the width.", required=True),
        Attribute("mode", str, "nearest", "Or linear."),
        Attribute("coordinate_transformation_mode", str, "asymmetric", "With linear, or align_corners or half_pixel."),
    ],
    {"scales": [1, 1, 2, 3], "mode": "linear"},
    lambda node, x: x.with_shape([combined(lambda p, q: p * q, x.dim(a), n) for a, n in enumerate(_scales(node))]),
    _upsample_array,
    _upsample,
)
