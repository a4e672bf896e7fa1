"""Attention over queries, keys and values that are already projected."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import END
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import INT64, MICROSOFT, UP_TO_FLOAT, check_together, ramp, wide
from onnxferry.ops.builtin.transformer import core, heads
from onnxferry.ops.definition import DeclaredDim, Example, Input, Node, Op, Output, TensorInfo

_QKV = [ramp(2, 2, 4), ramp(2, 3, 4), -ramp(2, 3, 4)]

MULTI_HEAD_ATTENTION = Op(
    MICROSOFT,
    "MultiHeadAttention",
    doc="""Multi-head attention of queries over keys and values, which may come from another sequence.

    | `query` | `key` | `value` |
    |---|---|---|
    | (batch, sequence, hidden) | (batch, new, hidden) | (batch, new, value hidden) |
    | (batch, sequence, hidden) | (batch, heads, new, head) | (batch, heads, new, value head) |
    | (batch, sequence, hidden) | (batch, new, heads, 2, head) | absent |
    | (batch, sequence, heads, 3, head) | absent | absent |

    Keys and values in the second form come from a cache, and get no bias. `total` is the length of the past plus
    `new`. Masks act as in Attention. In a beam search a single new token reads each earlier one from
    the beam that `cache_indirection` names.

    The past always counts, although ONNX Runtime's CPU kernel misreads it in a node that lacks a present output.
    """,
    inputs=[
        Input("query", "T"),
        Input("key", "T", optional=True),
        Input("value", "T", optional=True),
        Input("bias", "T", "Added to queries, keys and values: (2 * hidden + value hidden).", optional=True),
        Input("key_padding_mask", "int32", "Which keys count, as Attention's `mask_index`.", optional=True),
        core.ATTENTION_BIAS,
        Input("past_key", "T", "(batch, heads, past, head).", optional=True),
        Input("past_value", "T", "(batch, heads, past, value head).", optional=True),
        Input("past_sequence_length", "int32", "How much of the past is filled, if it is a buffer.", optional=True),
        Input("cache_indirection", "int32", "(batch / beams, beams, buffer). Read only with a past.", optional=True),
    ],
    outputs=[
        Output("output", "T", "(batch, sequence, value hidden)."),
        Output("present_key", "T", "(batch, heads, total, head), or the buffer with the new keys.", optional=True),
        Output("present_value", "T", "The same for the values.", optional=True),
        Output("qk", "T", "The masked scores: (batch, heads, sequence, total).", optional=True),
    ],
    types={"T": UP_TO_FLOAT},
    attributes=core.ATTRIBUTES,
    examples=[
        Example([*_QKV, ramp(12), np.array([[1, 1, 0], [0, 1, 1]], np.int32)], {"num_heads": 2}, name="cross"),
        Example([*_QKV, None, None, None, *[ramp(2, 2, 1, 2)] * 2], {"num_heads": 2}, outputs=3, name="past"),
    ],
)


def _check_form(node: Node, key: object, value: object, pasts: list[object]) -> None:
    if key is None and value is not None:
        node.refuse("input key", "it is required when value is given")
    check_together(node, past_key=pasts[0], past_value=pasts[1])


def _check_beams(node: Node, filled: object, mask_rank: int, bias_rows: int | None, same_heads: bool) -> None:
    if filled is None or mask_rank != 2 or not same_heads:
        needs = "past_sequence_length, heads of one size, and no mask but one of two axes"
        node.refuse("input cache_indirection", f"ONNX Runtime reads it only with {needs}")
    if bias_rows != 1:
        node.refuse("input attention_bias", "with beams ONNX Runtime mixes up its rows, so it must have a batch of 1")


@MULTI_HEAD_ATTENTION.shapes
def _shapes(node: Node, query: TensorInfo, *rest: TensorInfo | None) -> list[TensorInfo]:
    key, value, _, _, _, past_key, _, filled, _ = rest
    count, batch = node["num_heads"], query.dim(0)

    def length_and_head(info: TensorInfo) -> tuple[DeclaredDim, DeclaredDim]:
        if info.shape is None:
            return None, None
        if len(info.shape) == 3:
            return info.dim(1), heads.head_size(info.dim(2), count)
        return info.dim(2 if len(info.shape) == 4 else 1), info.dim(-1)

    total, key_head = length_and_head(key or query)
    value_head = length_and_head(value or key or query)[1]
    kept = total
    if past_key is not None:
        total = None if filled else core.add_dims(past_key.dim(2), total)
        kept = past_key.dim(2) if filled else total
    return [
        query.with_shape([batch, query.dim(1), value_head * count if isinstance(value_head, int) else None]),
        query.with_shape([batch, count, kept, key_head]),
        query.with_shape([batch, count, kept, value_head]),
        query.with_shape([batch, count, query.dim(1), total]),
    ]


@MULTI_HEAD_ATTENTION.kernel
def _kernel(node: Node, query: Array, *rest: Array | None) -> list[Array]:
    key, value, bias, mask, attention_bias, past_key, past_value, filled, indirection = rest
    _check_form(node, key, value, [past_key, past_value])
    parts = [part for part in (query, key, value) if part is not None]
    if value is None:
        packed = parts.pop()
        parts += [part.reshape(*packed.shape[:2], -1) for part in np.moveaxis(packed, 3, 0)]
    hidden = parts[0].shape[2]
    shifts = [0, 0, 0] if bias is None else np.split(wide(bias), [hidden, 2 * hidden])
    queries, *new = (
        part if part.ndim == 4 else heads.split_heads_array((wide(part) + shift).astype(part.dtype), node["num_heads"])
        for part, shift in zip(parts, shifts, strict=True)
    )
    seen, present = list(new), list(new)
    if indirection is not None and past_key is not None:
        rows = 1 if attention_bias is None else len(attention_bias)
        _check_beams(node, filled, 2 if mask is None else mask.ndim, rows, new[0].shape == new[1].shape)
    for place, past in enumerate([past_key, past_value]):
        if past is not None:
            used = past.shape[2] if filled is None else filled.item()
            seen[place] = np.concatenate([past[:, :, :used], new[place]], 2)
            present[place] = np.concatenate([seen[place], past[:, :, seen[place].shape[2] :]], 2)
            if indirection is not None and queries.shape[2] == 1 and (beams := indirection.shape[1]) > 1:
                for row, time in np.ndindex(len(past), used):
                    seen[place][row, :, time] = past[
                        row - row % beams + indirection[*divmod(row, beams), time], :, time
                    ]
    output, scores = core.attend_array(node, [queries, *seen, new[0]], mask, attention_bias)
    return [array.astype(query.dtype) for array in (output, *present, scores)]


@MULTI_HEAD_ATTENTION.body
def _body(b: Body, node: Node, query: ir.Value, *rest: ir.Value | None) -> list[ir.Value | None]:
    key, value, bias, mask, attention_bias, past_key, past_value, filled, indirection = rest
    _check_form(node, key, value, [past_key, past_value])
    parts = [part for part in (query, key, value) if part is not None]
    cached = False
    if key is None or value is None:
        packed = parts.pop()
        parts += [b.Reshape(part, [0, 0, -1]) for part in b.split(packed, 3 - len(parts), axis=3)]
    elif past_key is None and key.shape is None and value.shape is None:
        parts[1:] = [_heads_merged(b, key), _heads_merged(b, value)]
        if bias is not None:
            is_query = b.Less(b.count_to(b.dim(bias, 0)), b.dim(query, -1))
            is_cached = b.Equal(b.Size(b.Shape(key)), 4)
            bias = b.Where(b.And(is_cached, b.Not(is_query)), 0, bias)
    elif past_key is None:
        cached = b.rank(key if value.shape is None else value) == 4
    queries, *new = _in_heads(b, node, parts[:1] if cached else parts, bias)
    seen = list(parts[1:] if cached else new)
    new_key, present = seen[0], list(seen)
    if indirection is not None and past_key is not None:
        sizes = {past and b.size(past, 3) for past in (past_key, past_value)} - {None}
        rows = 1 if attention_bias is None else b.size(attention_bias, 0)
        _check_beams(node, filled, 2 if mask is None else b.rank(mask), rows, len(sizes) < 2)
    for place, past in enumerate([past_key, past_value]):
        if past is not None and filled is None:
            present[place] = seen[place] = b.Concat(past, seen[place], axis=2)
        elif past is not None and filled is not None:
            used = b.Slice(past, [0], b.Reshape(b.cast(filled, INT64), [1]), [2])
            latest, seen[place] = seen[place], b.Concat(used, seen[place], axis=2)
            if node.wants(1 + place):
                present[place] = b.Concat(seen[place], b.Slice(past, b.dim(seen[place], 2), [END], [2]), axis=2)
            if indirection is not None:
                seen[place] = b.Concat(_from_beams(b, used, indirection, b.dim(query, 1)), latest, axis=2)
    output, scores = core.attend(b, node, [queries, *seen, new_key], mask, attention_bias)
    dtype = b.dtype(query)
    return [b.cast(output, dtype), *present, b.cast(scores, dtype) if node.wants(3) else None]


def _from_beams(b: Body, past: ir.Value, indirection: ir.Value, length: ir.Value) -> ir.Value:
    beams, rows = b.dim(indirection, 1), b.Unsqueeze(b.count_to(b.dim(past, 0)), axes=[1])
    named = b.Slice(b.Flatten(b.cast(indirection, INT64), axis=2), [0], b.dim(past, 2), [1])
    applies = b.And(b.Equal(length, 1), b.Greater(beams, 1))
    sources = b.Where(applies, b.Add(b.Sub(rows, b.Mod(rows, beams)), named), rows)
    return b.GatherElements(past, b.Expand(b.Unsqueeze(sources, axes=[1, 3]), b.Shape(past)), axis=0)


def _heads_merged(b: Body, x: ir.Value) -> ir.Value:
    """(batch, new, hidden), whether `x` has that shape or comes from a cache."""
    return b.Reshape(heads.sequence_first(b, x), [0, 0, -1])


def _in_heads(b: Body, node: Node, parts: list[ir.Value], bias: ir.Value | None) -> list[ir.Value]:
    """The queries, and any keys and values after them, each with its share of the bias and split into heads."""
    if bias is not None:
        size = b.size(parts[0], -1)
        hidden = size or b.dim(parts[0], -1)
        bounds = [0, hidden, 2 * size if size else b.Add(hidden, hidden), END]
        parts = [
            b.Add(part, b.Slice(bias, b.ints(bounds[place]), b.ints(bounds[place + 1])))
            for place, part in enumerate(parts)
        ]
    return [heads.split_heads(b, part, node["num_heads"]) for part in parts]
