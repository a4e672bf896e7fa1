"""What GroupQueryAttention takes and gives, and the forms that are covered."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.symbolic import maximum
from onnxferry.ops.builtin.common import MICROSOFT, UP_TO_FLOAT, check_together, ramp
from onnxferry.ops.builtin.transformer import core, heads
from onnxferry.ops.builtin.transformer.group_query import coding
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo
from onnxferry.ops.sizes import combined

_T = TypeVar("_T")
_HEADS = {"num_heads": 2, "kv_num_heads": 1}
_STEP = [ramp(2, 1, 32), ramp(2, 1, 16), -ramp(2, 1, 16), ramp(2, 1, 4, 16), -ramp(2, 1, 4, 16)]

GROUP_QUERY_ATTENTION = Op(
    MICROSOFT,
    "GroupQueryAttention",
    doc="""Attention in which groups of query heads share a head of keys and values, kept in a cache.

    Each row of the batch has its own length. Its new keys and values go into the cache after its earlier ones, and
    the rest of the cache is zero. The cache grows to `total_sequence_length` if it is shorter. When the sequence is
    that long, it is a first prompt: it starts at position 0, and shorter rows are padded on the right. Keys and
    values of length 0 leave the cache as it is, for layers that share one.

    The scores are scaled, capped, and given `attention_bias`, in that order. A query that sees no key gives zeros.
    `local_window_size` counts the query's own position, as ONNX Runtime 1.32 does; early releases saw one key more.
    The past always counts, although the CPU kernel misreads it in a node with new keys and no present outputs.

    A quantized cache holds `round(x / scale)`: as int8, or with 8 added in the halves of a uint8, the low half first.
    Queries see the new keys and values as they are stored. A float8 cache is refused.

    With `sliding_window_cache` the cache keeps its capacity, which must hold the window. When it overflows, its
    oldest `capacity - local_window_size + 1` rows go. The rows after the newest token are unspecified.
    """,
    inputs=[
        Input("query", "T", "(batch, sequence, heads * head), or queries, keys and values side by side."),
        Input("key", "T", "(batch, sequence or 0, kv heads * head).", optional=True),
        Input("value", "T", "Shaped as `key`.", optional=True),
        Input("past_key", "T_CACHE", "(batch, kv heads, capacity, head).", optional=True),
        Input("past_value", "T_CACHE", "Shaped as `past_key`.", optional=True),
        Input("seqlens_k", "int32", "Each row's length with the new tokens, less one: (batch)."),
        Input("total_sequence_length", "int32", "The greatest of those lengths: one number, `total`."),
        Input("cos_cache", "T", "The cosines for `do_rotary`: (positions, pairs).", optional=True),
        Input("sin_cache", "T", "The sines.", optional=True),
        Input("position_ids", "int64", "(batch, sequence). A first prompt counts on from the first.", optional=True),
        core.ATTENTION_BIAS,
        Input("head_sink", "T", "For each head, one more score in the softmax, with no value.", optional=True),
        Input("k_scale", "float", "For a quantized cache: one number, or (kv heads * head).", optional=True),
        Input("v_scale", "float", "The same for the values.", optional=True),
        Input("q_norm_weight", "T", "Scales an RMS norm of each query before it turns: (head).", optional=True),
        Input("k_norm_weight", "T", "The same for each new key.", optional=True),
        Input("query_seqlens", "int32", "How many of each row's tokens are not padding: (batch).", optional=True),
    ],
    outputs=[
        Output("output", "T", "(batch, sequence, heads * head)."),
        Output("present_key", "T_CACHE", "The cache with the new keys.", optional=True),
        Output("present_value", "T_CACHE", "The cache with the new values.", optional=True),
        Output("output_qk", "T", "(batch, heads, sequence, total), zero at keys that are not seen.", optional=True),
    ],
    types={"T": UP_TO_FLOAT, "T_CACHE": (*UP_TO_FLOAT, "uint8", "int8", "float8e4m3fn")},
    attributes=[
        Attribute("num_heads", int, None, "The number of query heads.", required=True),
        Attribute("kv_num_heads", int, None, "The number of key and value heads.", required=True),
        heads.SCALE,
        Attribute("causal", int, 1, "If 0, a query also sees later tokens."),
        Attribute("local_window_size", int, -1, "How many of the latest keys a query sees. -1 stands for all."),
        Attribute("softcap", float, 0.0, "If positive, a score `s` becomes `softcap * tanh(s / softcap)`."),
        Attribute("smooth_softmax", int, -1, "If 1, acts as a `head_sink` of zeros."),
        Attribute("do_rotary", int, 0, "If 1, queries and new keys turn as in RotaryEmbedding."),
        Attribute("rotary_interleaved", int, 0, "As RotaryEmbedding's `interleaved`."),
        Attribute("qk_output", int, 0, "`output_qk` holds the scores before the softmax (1) or after it (2)."),
        Attribute("qk_norm_epsilon", float, 1e-6, "The epsilon of both RMS norms."),
        Attribute("q_norm_epsilon", float, None, "Replaces it for the queries."),
        Attribute("k_norm_epsilon", float, None, "Replaces it for the keys."),
        Attribute("sliding_window_cache", int, 0, "If 1, the cache holds only the latest tokens."),
        Attribute("k_quant_type", str, "NONE", "NONE, PER_TENSOR or PER_CHANNEL."),
        Attribute("v_quant_type", str, "NONE", "Must be the same."),
        Attribute("kv_cache_bit_width", int, 0, "8 or 4, for a quantized cache."),
    ],
    examples=[
        Example(
            [ramp(1, 4, 32), None, None, None, None, np.array([3], np.int32), np.array(4, np.int32)],
            {**_HEADS, "local_window_size": 2, "softcap": 2.0},
            outputs=3,
            name="packed_prompt",
        ),
        Example(
            [*_STEP, np.array([1, 2], np.int32), np.array(3, np.int32), ramp(4, 8), -ramp(4, 8)[::-1]],
            {**_HEADS, "do_rotary": 1},
            outputs=3,
            name="decoding_step",
        ),
    ],
)


class Inputs(NamedTuple, Generic[_T]):
    """The op's inputs, as arrays, values or what is known of them."""

    query: _T
    key: _T | None
    value: _T | None
    past_key: _T | None
    past_value: _T | None
    seqlens_k: _T
    total_sequence_length: _T
    cos_cache: _T | None = None
    sin_cache: _T | None = None
    position_ids: _T | None = None
    attention_bias: _T | None = None
    head_sink: _T | None = None
    k_scale: _T | None = None
    v_scale: _T | None = None
    q_norm_weight: _T | None = None
    k_norm_weight: _T | None = None
    query_seqlens: _T | None = None


def check_form(node: Node, given: Inputs[_T]) -> None:
    modes = [node[name].upper() for name in ("k_quant_type", "v_quant_type")]
    if modes[0] != modes[1] or modes[0] not in ("NONE", "PER_TENSOR", "PER_CHANNEL"):
        node.refuse("k_quant_type", "it must be NONE, PER_TENSOR or PER_CHANNEL, and the same as v_quant_type")
    if coding.is_quantized(node) and (given.k_scale is None or given.v_scale is None or given.past_key is None):
        node.refuse("k_quant_type", "it needs k_scale, v_scale and a past")
    if node["sliding_window_cache"] and (given.past_key is None or node["local_window_size"] < 1):
        node.refuse("sliding_window_cache", "it needs a past and a local_window_size")
    if node["sliding_window_cache"] and node.wants(3):
        node.refuse("sliding_window_cache", "it is not covered together with output_qk")
    if node["kv_num_heads"] < 1 or node["num_heads"] % node["kv_num_heads"]:
        node.refuse("kv_num_heads", "it must divide num_heads")
    if node["local_window_size"] == 0:
        node.refuse("local_window_size", "releases of ONNX Runtime disagree on what 0 means. For no window, use -1")
    if node["local_window_size"] > 0 and not node["causal"]:
        node.refuse("local_window_size", "a window needs causal=1")
    if node.wants(3) and node["qk_output"] not in (1, 2):
        node.refuse("qk_output", "it must be 1 or 2 for the output output_qk")
    check_together(node, key=given.key, value=given.value)
    check_together(node, past_key=given.past_key, past_value=given.past_value)
    check_together(node, cos_cache=given.cos_cache, sin_cache=given.sin_cache)
    if node["do_rotary"] == 1 and given.cos_cache is None:
        node.refuse("do_rotary", "it needs cos_cache and sin_cache")


def check_cache(node: Node, query_type: ir.DataType, cache_type: ir.DataType | None) -> None:
    wanted = coding.STORAGE.get(node["kv_cache_bit_width"]) if coding.is_quantized(node) else query_type
    if wanted is None:
        node.refuse("kv_cache_bit_width", "it must be 8 or 4")
    if cache_type not in (None, wanted):
        node.refuse("input past_key", f"only a cache of type {wanted.name.lower()} is covered with these attributes")


def norm_epsilon(node: Node, letter: str) -> float:
    return float(node[f"{letter}_norm_epsilon"] or node["qk_norm_epsilon"])


def is_plain(node: Node, given: Inputs[_T], is_float: bool) -> bool:
    """Whether ONNX Runtime takes its tiled path, which differs from its general one in rows that see no key.

    There, the window of a padding token moves on past the end of its row, and a bias of the lowest float hides a key.
    """
    extras = node["softcap"] > 0 or node["smooth_softmax"] == 1 or given.head_sink is not None or node.wants(3)
    return is_float and not extras


@GROUP_QUERY_ATTENTION.shapes
def _shapes(node: Node, *inputs: TensorInfo) -> list[TensorInfo]:
    given = Inputs(*inputs)
    query, count, kv_count = given.query, node["num_heads"], node["kv_num_heads"]
    head = heads.head_size(query.dim(2), count if given.key else count + 2 * kv_count)
    total, *_ = given.total_sequence_length.elements or [None]
    past = given.past_key or query.with_shape([None, None, 0, head])
    capacity = past.dim(2)
    if not node["sliding_window_cache"]:
        capacity = combined(maximum, capacity, total)
    cache = past.with_shape([query.dim(0), kv_count, capacity, past.dim(3)])
    output = query.with_shape([query.dim(0), query.dim(1), head and head * count])
    return [output, cache, cache, query.with_shape([query.dim(0), count, query.dim(1), total])]
