"""QAttention and QEmbedLayerNormalization, which are their float forms with 8-bit weights."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import check_together, ramp
from onnxferry.ops.builtin.quantized import arithmetic as q
from onnxferry.ops.builtin.quantized.arithmetic import BYTES, FLOAT, scattered, single
from onnxferry.ops.builtin.quantized.integer_matmul import SATURATION, build_float_product, float_product
from onnxferry.ops.builtin.transformer import core, embed
from onnxferry.ops.builtin.transformer.normalize import layer_norm, standardize_array
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_T = TypeVar("_T")
_TABLES = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")
_IDS = scattered(np.int32, 2, 3, low=0, high=2)

ATTENTION = Op(
    "com.microsoft",
    "QAttention",
    doc="Attention whose input and weights are quantized. All that follows the projection is in floats." + SATURATION,
    inputs=[
        Input("input", "T1", "[batch, sequence, features]."),
        Input("weight", "T2", "[features, 3 * hidden]: the projections to queries, keys and values."),
        Input("bias", "T3", "[3 * hidden]."),
        Input("input_scale", "T3", "One number."),
        Input("weight_scale", "T3", "One number, or one for each column."),
        Input("mask_index", "int32", "Which keys count, in the forms that Attention takes.", optional=True),
        Input("input_zero_point", "T1", "One number. 0 if absent.", optional=True),
        Input("weight_zero_point", "T2", "One number, or one for each column. 0 if absent.", optional=True),
        Input("past", "T3", "Earlier keys and values: [2, batch, heads, past, head].", optional=True),
    ],
    outputs=[
        Output("output", "T3", "[batch, sequence, hidden]."),
        Output("present", "T3", "All keys and values: [2, batch, heads, total, head].", optional=True),
    ],
    types={"T1": BYTES, "T2": BYTES, "T3": ("float", "float16")},
    attributes=[
        *core.ATTRIBUTES,
        Attribute("do_rotary", int, 0, "Must be 0."),
        Attribute("past_present_share_buffer", int, 0, "Must be 0."),
    ],
    examples=[
        Example(
            [
                *(scattered(np.uint8, 2, 3, 4), scattered(np.int8, 4, 12, low=-64, high=63), ramp(12)),
                *(single(0.008), single(0.015), np.array([2, 3], np.int32), single(128, np.uint8)),
            ],
            {"num_heads": 2},
        )
    ],
)
EMBED = Op(
    "com.microsoft",
    "QEmbedLayerNormalization",
    doc="EmbedLayerNormalization with quantized tables, scale and shift. Only the chosen rows become floats.",
    inputs=[
        Input("input_ids", "int32", "[batch, sequence]."),
        Input("segment_ids", "int32", "[batch, sequence].", optional=True),
        Input("word_embedding_quant", "T", "[words, hidden]."),
        Input("position_embedding_quant", "T", "[positions, hidden]."),
        Input("segment_embedding", "T", "[segments, hidden]. Goes with `segment_ids`.", optional=True),
        Input("gamma_quant", "T", "[hidden]."),
        Input("beta_quant", "T", "[hidden]."),
        Input("mask", "int32", "[batch, sequence]: 1 for a token and 0 for padding.", optional=True),
        *(Input(f"{name}_scale", "float", "One number.", optional="segment" in name) for name in _TABLES),
        *(Input(f"{name}_zero_point", "T", "One number.", optional="segment" in name) for name in _TABLES),
    ],
    outputs=[
        Output("layernorm_out", "float", "[batch, sequence, hidden]."),
        Output("mask_index_out", "int32", "How many ones each row of `mask` has; zeros without a mask."),
    ],
    types={"T": BYTES},
    attributes=[Attribute("epsilon", float, 1e-12, "Added to the variance.")],
    examples=[
        Example(
            [
                *(_IDS, _IDS % 2, *(scattered(np.uint8, *shape) for shape in [(5, 4), (3, 4), (2, 4), (4,), (4,)])),
                np.array([[1, 1, 0], [1, 1, 1]], np.int32),
                *(single(0.003 * number) for number in range(1, 6)),
                *(single(40 * number, np.uint8) for number in range(1, 6)),
            ]
        )
    ],
)


def _check_attention(node: Node) -> None:
    for name in ("do_rotary", "past_present_share_buffer"):
        if node[name]:
            node.refuse(name, "only 0 is covered")


@ATTENTION.shapes
def _attention_shapes(
    node: Node, x: TensorInfo, w: TensorInfo, bias: TensorInfo, *rest: TensorInfo
) -> list[TensorInfo]:
    return core.self_attention_shapes(node, x, w, rest[-1], bias.dtype)


@ATTENTION.kernel
def _attention_kernel(node: Node, *inputs: Array) -> list[Array | None]:
    _check_attention(node)
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = inputs
    projected = float_product(x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return core.self_attend_array(node, projected, mask, past, None)


@ATTENTION.body
def _attention_body(b: Body, node: Node, *inputs: ir.Value) -> list[ir.Value | None]:
    _check_attention(node)
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = inputs
    projected = build_float_product(b, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return core.self_attend(b, node, projected, mask, past, None)


def _tables(node: Node, inputs: Sequence[_T]) -> list[tuple[_T, _T, _T]]:
    """Each of `_TABLES` with its scale and zero point."""
    tables = list(zip(inputs[2:7], inputs[8:13], inputs[13:], strict=True))
    names = "segment_embedding", "segment_embedding_scale", "segment_embedding_zero_point"
    check_together(node, segment_ids=inputs[1], **dict(zip(names, tables[2], strict=True)))
    return tables


@EMBED.shapes
def _embed_shapes(node: Node, *inputs: TensorInfo) -> list[TensorInfo]:
    return embed.embedding_shapes(inputs[0], inputs[2], FLOAT)[:2]


@EMBED.kernel
def _embed_kernel(node: Node, *inputs: Array) -> list[Array]:
    tables, rows = _tables(node, inputs), embed.chosen_rows_array(node, [inputs[0], None, inputs[1]], inputs[2:5])
    total = functools.reduce(np.add, (q.dequantized(each, *tables[at][1:]) for at, each in enumerate(rows)))
    result = standardize_array(total, node["epsilon"])[0] * q.dequantized(*tables[3]) + q.dequantized(*tables[4])
    return [result.astype(np.float32), embed.mask_lengths_array(inputs[0], inputs[7])]


@EMBED.body
def _embed_body(b: Body, node: Node, *inputs: ir.Value) -> list[ir.Value]:
    tables, rows = _tables(node, inputs), embed.chosen_rows(b, [inputs[0], None, inputs[1]], inputs[2:5])
    total = functools.reduce(b.Add, (q.dequantize(b, each, *tables[at][1:]) for at, each in enumerate(rows)))
    gamma, beta = (q.dequantize(b, *table) for table in tables[3:])
    return [layer_norm(b, total, gamma, beta, node["epsilon"]), embed.mask_lengths(b, inputs[0], inputs[7])]
