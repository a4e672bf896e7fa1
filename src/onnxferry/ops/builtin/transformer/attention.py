"""Self-attention with its input projection."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import MICROSOFT, UP_TO_FLOAT, ramp, wide
from onnxferry.ops.builtin.transformer import core
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_PROJECTION = [ramp(2, 3, 4), ramp(4, 12), ramp(12)]

ATTENTION = Op(
    MICROSOFT,
    "Attention",
    doc="""Projects its input to queries, keys and values, and applies multi-head self-attention.

    `total` is the length of the past plus that of the sequence. `mask_index` takes these forms:

    | Shape | Meaning |
    |---|---|
    | (batch) | How many keys count, from the first |
    | (2 * batch) | Where each row's keys end, then where they start |
    | (3 * batch + 2) | As (batch); the rest is ignored |
    | (batch, total) or (batch, sequence, total) | Positive for each key that counts |

    A masked key has `mask_filter_value` added to its score, so a query whose keys are all masked still attends to
    them. The forms that only ONNX Runtime's GPU kernels compute are refused: a mask of four axes, `do_rotary`, and
    `past_present_share_buffer`.
    """,
    inputs=[
        Input("input", "T", "(batch, sequence, features)."),
        Input("weights", "T", "The projections to queries, keys and values, side by side: (features, 3 * hidden)."),
        Input("bias", "T", "Added to the projection: (3 * hidden).", optional=True),
        Input("mask_index", "int32", "Which keys count.", optional=True),
        Input("past", "T", "Earlier keys and values: (2, batch, heads, past, head).", optional=True),
        core.ATTENTION_BIAS,
        Input("past_sequence_length", "int32", "Read only with `past_present_share_buffer`.", optional=True),
    ],
    outputs=[
        Output("output", "T", "(batch, sequence, hidden)."),
        Output("present", "T", "All keys and values: (2, batch, heads, total, head).", optional=True),
    ],
    types={"T": UP_TO_FLOAT},
    attributes=[
        *core.ATTRIBUTES,
        Attribute("qkv_hidden_sizes", list[int], None, "The widths of queries, keys and values, if they differ."),
        Attribute("do_rotary", int, 0, "Must be 0."),
        Attribute("rotary_embedding_dim", int, 0, "Read only with `do_rotary`."),
        Attribute("past_present_share_buffer", int, 0, "Must be 0 if there is a past."),
    ],
    examples=[
        Example([*_PROJECTION, np.array([2, 3], np.int32)], {"num_heads": 2}, name="padded"),
        Example(
            [*_PROJECTION, None, ramp(2, 2, 2, 1, 2)], {"num_heads": 2, "unidirectional": 1}, outputs=2, name="past"
        ),
    ],
)


def _check_form(node: Node, past: object) -> None:
    if node["do_rotary"]:
        node.refuse("do_rotary", "it is not covered. Export with MultiHeadAttention and RotaryEmbedding instead")
    if node["past_present_share_buffer"] and past is not None:
        node.refuse("past_present_share_buffer", "it is not covered. Export with a past that grows")


@ATTENTION.shapes
def _shapes(node: Node, x: TensorInfo, weights: TensorInfo, *rest: TensorInfo | None) -> list[TensorInfo]:
    past = rest[2]
    output, present = core.self_attention_shapes(node, x, weights, past, x.dtype)
    return [output, present.with_shape(past.shape) if past and node["past_present_share_buffer"] else present]


@ATTENTION.kernel
def _kernel(node: Node, x: Array, weights: Array, *rest: Array | None) -> list[Array | None]:
    bias, mask, past, attention_bias, _ = rest
    _check_form(node, past)
    projected = wide(x) @ wide(weights) + (0 if bias is None else wide(bias))
    return core.self_attend_array(node, projected.astype(x.dtype), mask, past, attention_bias)


@ATTENTION.body
def _body(b: Body, node: Node, x: ir.Value, weights: ir.Value, *rest: ir.Value | None) -> list[ir.Value | None]:
    bias, mask, past, attention_bias, _ = rest
    _check_form(node, past)
    projected = b.MatMul(x, weights)
    return core.self_attend(b, node, projected if bias is None else b.Add(projected, bias), mask, past, attention_bias)
