"""QLinearConv and NhwcMaxPool, which ONNX Runtime's optimizer writes at its highest level."""

import numpy as np
import onnx_ir as ir

from onnxferry.ops.body import Body
from onnxferry.ops.builtin.quantized import arithmetic as q
from onnxferry.ops.builtin.quantized.arithmetic import BYTES, scattered, single
from onnxferry.ops.builtin.windows import as_standard, channels_first, channels_last
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output

_WINDOW = [
    Attribute("auto_pad", str, "NOTSET", "As in the standard op."),
    *(Attribute(name, list[int], None, "As in the standard op.") for name in ("dilations", "pads", "strides")),
]
_IMAGE = scattered(np.uint8, 1, 4, 5, 2)

CONV = Op(
    "com.microsoft",
    "QLinearConv",
    doc="The standard QLinearConv, on images whose channels may be their last axis.",
    inputs=[
        *(Input("x", "T1"), *q.quantization("x", "T1", optional=False)),
        Input("w", "T2", "[filters, channels / group, ...], wherever the channels of x are."),
        *q.quantization("w", "T2", optional=False),
        *q.quantization("y", "T3", optional=False),
        Input("B", "int32", "[filters].", optional=True),
    ],
    outputs=[Output("y", "T3")],
    types={"T1": BYTES, "T2": BYTES, "T3": BYTES},
    attributes=[
        *_WINDOW,
        Attribute("kernel_shape", list[int], None, "That of w."),
        Attribute("group", int, 1),
        Attribute("channels_last", int, 0, "1 if the channels of x and y are the last axis, not the second."),
    ],
    examples=[
        Example(
            [
                *(_IMAGE, single(0.02), single(120, np.uint8)),
                *(scattered(np.uint8, 3, 2, 2, 2), single(0.01), single(130, np.uint8)),
                *(single(0.05), single(100, np.uint8)),
            ],
            {"channels_last": 1, "pads": [1, 0, 0, 1]},
        )
    ],
)
MAX_POOL = Op(
    "com.microsoft",
    "NhwcMaxPool",
    doc="The standard MaxPool, on quantized images whose channels are their last axis.",
    inputs=[Input("x", "T")],
    outputs=[Output("y", "T")],
    types={"T": BYTES},
    attributes=[
        *_WINDOW,
        Attribute("kernel_shape", list[int], doc="The size of a window.", required=True),
        Attribute("ceil_mode", int, 0, "1 keeps a last window that sticks out."),
    ],
    examples=[Example([_IMAGE], {"kernel_shape": [2, 2], "strides": [2, 2]})],
)


@CONV.body
def _conv_body(b: Body, node: Node, x: ir.Value, *others: ir.Value) -> ir.Value:
    if not node["channels_last"]:
        return as_standard(b, node, "QLinearConv", x, *others)
    rank = b.rank(others[2])
    return channels_last(b, as_standard(b, node, "QLinearConv", channels_first(b, x, rank), *others), rank)


@MAX_POOL.body
def _pool_body(b: Body, node: Node, x: ir.Value) -> ir.Value:
    rank = len(node["kernel_shape"]) + 2
    return channels_last(b, as_standard(b, node, "MaxPool", channels_first(b, x, rank)), rank)
