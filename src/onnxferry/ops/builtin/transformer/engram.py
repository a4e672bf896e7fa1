"""Engram, a memory of n-grams: the hashes that look it up, and the gate on what it returns."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import END, precise_sigmoid, standardize
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import FLOAT, MICROSOFT, UP_TO_FLOAT, ramp, same_shape, sigmoid, wide
from onnxferry.ops.builtin.transformer.normalize import scale_and_shift, standardize_array
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_LEAST_SCORE = 1e-6

NGRAM_HASH = Op(
    MICROSOFT,
    "NGramHashMapping",
    doc="""Hashes the n-grams that end at each token, for each n from 2 to `max_ngram_size`.

    The token that lies k places back is multiplied by `multipliers[k]`, with wraparound. A hash is the XOR of n such
    products, modulo its head's vocabulary size. The filler is `eos_token_id`, or else `pad_id`. It stands in for a
    token that lies before the start, in an earlier segment, or with `reset_on_eos` before an end of sequence.
    """,
    inputs=[
        Input("input_ids", "M", "(batch, sequence)."),
        Input("multipliers", "M", "At least `max_ngram_size` numbers."),
        Input("vocab_sizes", "M", "Positive: (heads), which are `n_head_per_ngram` for each n in turn."),
        Input("past_ids", "M", "The tokens before these: (batch, max_ngram_size - 1).", optional=True),
        Input("head_offsets", "M", "Added to the hashes: (heads).", optional=True),
        Input("eos_token_id", "M", "One number.", optional=True),
        Input("segment_ids", "int32", "(batch, sequence). The past belongs to the first segment.", optional=True),
    ],
    outputs=[
        Output("hash_ids", "M", "(batch, sequence, heads)."),
        Output("present_ids", "M", "The `past_ids` of the next call.", optional=True),
    ],
    types={"M": ("int32", "int64")},
    attributes=[
        Attribute("max_ngram_size", int, required=True),
        Attribute("n_head_per_ngram", int, required=True),
        Attribute("pad_id", int, required=True),
        Attribute("reset_on_eos", int, 0, "Read only with `eos_token_id`."),
    ],
    examples=[
        Example(
            [np.array([[3, 9, 4, 7]]), np.array([11, 2**62 + 1, 17]), np.array([101, 103, 107, 109])],
            {"max_ngram_size": 3, "n_head_per_ngram": 2, "pad_id": 1},
            outputs=2,
        )
    ],
)


def _reach(node: Node) -> int:
    """How many earlier tokens a hash can depend on."""
    for name, least in (("max_ngram_size", 2), ("n_head_per_ngram", 1)):
        if node[name] < least:
            node.refuse(name, f"it must be at least {least}")
    return int(node["max_ngram_size"] - 1)


@NGRAM_HASH.shapes
def _hash_shapes(node: Node, ids: TensorInfo, *rest: object) -> list[TensorInfo]:
    hashes = ids.with_shape([ids.dim(0), ids.dim(1), _reach(node) * node["n_head_per_ngram"]])
    return [hashes, ids.with_shape([ids.dim(0), _reach(node)])]


@NGRAM_HASH.kernel
def _hash_kernel(node: Node, ids: Array, factors: Array, sizes: Array, *rest: Array | None) -> list[Array]:
    (past, offsets, eos, segments), reach, (batch, length) = rest, _reach(node), ids.shape
    if (sizes < 1).any():
        node.refuse("input vocab_sizes", "each must be positive")
    filler = node["pad_id"] if eos is None else eos.item()
    seen = np.concatenate([np.full((batch, reach), filler, ids.dtype) if past is None else past, ids], 1)
    ends = (seen == filler) & bool(node["reset_on_eos"] and eos is not None)
    if segments is not None:
        ends[:, reach:-1] |= segments[:, 1:] != segments[:, :-1]
    places = np.arange(length)[:, None] + np.arange(reach, -1, -1)
    grams = seen[:, places]
    grams[..., 1:][np.logical_or.accumulate(ends[:, places[:, 1:]], 2)] = filler
    mixes = np.bitwise_xor.accumulate(grams * factors[: reach + 1], 2, ids.dtype)[..., 1:]
    return [mixes.repeat(node["n_head_per_ngram"], 2) % sizes + (0 if offsets is None else offsets), seen[:, length:]]


@NGRAM_HASH.body
def _hash_body(
    b: Body, node: Node, ids: ir.Value, factors: ir.Value, sizes: ir.Value, *rest: ir.Value | None
) -> list[ir.Value]:
    (past, offsets, eos, segments), reach, length = rest, _reach(node), b.dim(ids, 1)
    filler = eos or b.constant(node["pad_id"], b.dtype(ids))
    history = b.ints(b.dim(ids, 0), reach)
    seen = b.Concat(past or b.Expand(filler, history), ids, axis=1)
    # Each marks the tokens that later ones do not see past.
    ends = [b.Equal(seen, filler)] if eos and node["reset_on_eos"] else []
    if segments:
        same = b.Equal(b.Slice(segments, [1], [END], [1]), b.Slice(segments, [0], [-1], [1]))
        ends.append(b.Concat(b.Expand(np.False_, history), b.Not(same), axis=1))

    def earlier(x: ir.Value, steps: int) -> ir.Value:
        return b.Slice(x, [reach - steps], b.Add(length, reach - steps), [1])

    mixes, hidden = [b.Mul(ids, b.Gather(factors, [0]))], None
    for steps in range(1, reach + 1):
        for marks in ends:
            hidden = b.Or(hidden, earlier(marks, steps)) if hidden else earlier(marks, steps)
        tokens = b.Where(hidden, filler, earlier(seen, steps)) if hidden else earlier(seen, steps)
        mixes.append(b.BitwiseXor(mixes[-1], b.Mul(tokens, b.Gather(factors, [steps]))))
    stacked = b.Concat(*(b.Unsqueeze(mix, axes=[2]) for mix in mixes[1:]), axis=2)
    hashes = b.Mod(b.Gather(stacked, np.arange(reach).repeat(node["n_head_per_ngram"]), axis=2), sizes)
    return [b.Add(hashes, offsets) if offsets else hashes, b.Slice(seen, [-reach], [END], [1])]


ENGRAM_GATE = Op(
    MICROSOFT,
    "EngramGate",
    doc="""Gives each branch a share of `value`, by how well its key fits its query.

    The score is the dot product of the two, each after an RMS norm, over `sqrt(hidden)`. The share is
    `sigmoid(sign(score) * sqrt(max(abs(score), 1e-6)))`.
    """,
    inputs=[
        Input("key", "T", "(batch, sequence, branches, hidden)."),
        Input("query", "T", "Shaped as `key`."),
        Input("value", "T", "(batch, sequence, hidden)."),
        Input("key_norm_scale", "T", "(branches, hidden)."),
        Input("query_norm_scale", "T", "(branches, hidden)."),
        Input("conv_norm_scale", "T", "(branches, hidden). `gated_value_normed` needs it.", optional=True),
    ],
    outputs=[
        Output("output", "T", "Shaped as `key`."),
        Output("gated_value_normed", "T", "`output` after an RMS norm.", optional=True),
    ],
    types={"T": UP_TO_FLOAT},
    attributes=[Attribute("epsilon", float, 1e-5, "That of each RMS norm.")],
    examples=[Example([ramp(1, 2, 2, 3), ramp(1, 2, 2, 3) + 1, ramp(1, 2, 3), *ramp(3, 2, 3)], outputs=2)],
)


ENGRAM_GATE.shapes(same_shape)


@ENGRAM_GATE.kernel
def _gate_kernel(node: Node, key: Array, query: Array, value: Array, *scales: Array) -> list[Array | None]:
    def normed(x: Array, scale: Array) -> Array:
        return np.asarray(standardize_array(x, node["epsilon"], centre=False)[0] * wide(scale))

    score = (normed(key, scales[0]) * normed(query, scales[1])).sum(3, keepdims=True) / np.sqrt(key.shape[3])
    gated = sigmoid(np.sign(score) * np.sqrt(np.maximum(abs(score), _LEAST_SCORE))) * wide(value)[:, :, None]
    return [gated.astype(key.dtype), None if scales[2] is None else normed(gated, scales[2]).astype(key.dtype)]


@ENGRAM_GATE.body
def _gate_body(
    b: Body, node: Node, key: ir.Value, query: ir.Value, value: ir.Value, *scales: ir.Value
) -> list[ir.Value | None]:
    def normed(x: ir.Value, scale: ir.Value) -> ir.Value:
        return scale_and_shift(b, standardize(b, b.precise(x), node["epsilon"], [3], centre=False)[0], scale)

    dot = b.ReduceSum(b.Mul(normed(key, scales[0]), normed(query, scales[1])), axes=[3])
    score = b.Div(dot, b.Sqrt(b.cast(b.dim(key, 3), FLOAT)))
    share = precise_sigmoid(b, b.Mul(b.Sign(score), b.Sqrt(b.Max(b.Abs(score), _LEAST_SCORE))))
    gated, dtype = b.Mul(share, b.Unsqueeze(b.precise(value), axes=[2])), b.dtype(key)
    return [b.cast(gated, dtype), b.cast(normed(gated, scales[2]), dtype) if scales[2] and node.wants(1) else None]
