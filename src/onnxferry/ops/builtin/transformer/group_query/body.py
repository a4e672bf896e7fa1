"""GroupQueryAttention in standard ops, without control flow."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.graph.expressions import standardize
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import FLOAT, INT64, LOWEST
from onnxferry.ops.builtin.transformer import heads, rotary
from onnxferry.ops.builtin.transformer.group_query import coding, declaration
from onnxferry.ops.builtin.transformer.normalize import scale_and_shift
from onnxferry.ops.definition import Node

ValueInputs = declaration.Inputs[ir.Value]


class Rows:
    """Where each row's tokens lie. A number that differs between rows has the shape (batch, 1)."""

    def __init__(self, b: Body, given: ValueInputs) -> None:
        def column(value: ir.Value) -> ir.Value:
            return b.Reshape(b.cast(value, INT64), [-1, 1])

        self.sequence = b.dim(given.query, 1)
        self.total = b.Reshape(b.cast(given.total_sequence_length, INT64), [1])
        self.last = column(given.seqlens_k)
        self.lengths = b.Add(self.last, 1)
        #: True for a first prompt. None if `query_seqlens` makes that irrelevant.
        self.prompt = None
        #: How many tokens enter the cache. None for all.
        self.added = None
        if given.query_seqlens is None:
            self.prompt = b.Equal(self.sequence, self.total)
            self.starts = b.Where(self.prompt, np.int64(0), b.Sub(self.lengths, self.sequence))
        else:
            self.added = column(given.query_seqlens)
            self.starts = b.Sub(self.lengths, self.added)
        #: The position of each token: (batch, sequence).
        self.places = b.Add(self.starts, b.count_to(self.sequence))


@declaration.GROUP_QUERY_ATTENTION.body
def _body(b: Body, node: Node, *inputs: ir.Value) -> list[ir.Value | None]:
    return attend(b, node, ValueInputs(*inputs))


def attend(b: Body, node: Node, given: ValueInputs) -> list[ir.Value | None]:
    declaration.check_form(node, given)
    declaration.check_cache(node, b.dtype(given.query), None if given.past_key is None else given.past_key.dtype)
    dtype, rows = b.dtype(given.query), Rows(b, given)
    query, key, value = _embedded(b, node, given, rows)
    news = [coding.encode(b, node, key, given.k_scale), coding.encode(b, node, value, given.v_scale)]
    pasts = [given.past_key, given.past_value]
    caches = presents = _caches(b, node, rows, pasts, news)
    if node["sliding_window_cache"]:
        presents = _caches(b, node, rows, pasts, news, latest=True)
    keys = coding.decode(b, node, b.Slice(caches[0], [0], rows.total, [2]), given.k_scale)
    values = coding.decode(b, node, b.Slice(caches[1], [0], rows.total, [2]), given.v_scale)

    def regrouped(x: ir.Value, count: int, last: int | ir.Value) -> ir.Value:
        """Stacks the rows of heads that share keys, or parts them again, so that keys need no copy for each head."""
        return x if node["num_heads"] == node["kv_num_heads"] else b.Reshape(x, b.ints(0, count, -1, last))

    head = b.size(query, 3) or b.dim(query, 3)
    scores = heads.scaled_scores(b, node, regrouped(b.precise(query), node["kv_num_heads"], head), keys)
    scores = regrouped(scores, node["num_heads"], 0)
    if node["softcap"] > 0:
        scores = b.Mul(b.Tanh(b.Div(scores, node["softcap"])), node["softcap"])
    bias = None if given.attention_bias is None else b.precise(given.attention_bias)
    if bias is not None:
        scores = b.Add(scores, bias)
    plain = declaration.is_plain(node, given, dtype == FLOAT)
    seen = _seen(b, node, rows, plain)
    if plain and bias is not None:
        seen = b.And(seen, b.Not(b.LessOrEqual(bias, LOWEST)))
    weights = _softmax(b, node, b.Where(seen, scores, LOWEST if plain else -math.inf), given.head_sink)
    output = regrouped(b.MatMul(regrouped(weights, node["kv_num_heads"], 0), values), node["num_heads"], head)
    if plain and (bias is not None or node["local_window_size"] > 0):
        output = b.Mul(output, b.ReduceMax(b.cast(seen, FLOAT), axes=[-1]))
    shown = b.cast(b.Where(seen, scores if node["qk_output"] == 1 else weights, 0.0), dtype) if node.wants(3) else None
    return [b.cast(heads.merge_heads(b, output, node["num_heads"]), dtype), *presents, shown]


def _embedded(b: Body, node: Node, given: ValueInputs, rows: Rows) -> list[ir.Value]:
    """The queries, new keys and new values in heads, normalized and turned."""
    counts = [node["num_heads"], node["kv_num_heads"], node["kv_num_heads"]]
    if given.key is None or given.value is None:
        parts = list(b.split(heads.split_heads(b, given.query, sum(counts)), counts, axis=1))
    else:
        separate = [given.query, given.key, given.value]
        parts = [heads.split_heads(b, part, count) for part, count in zip(separate, counts, strict=True)]
    for index, (letter, weight) in enumerate([("q", given.q_norm_weight), ("k", given.k_norm_weight)]):
        if weight is not None:
            normal = standardize(b, b.precise(parts[index]), declaration.norm_epsilon(node, letter), centre=False)[0]
            parts[index] = b.cast(scale_and_shift(b, normal, weight), b.dtype(given.query))
    if node["do_rotary"] == 1 and given.cos_cache is not None and given.sin_cache is not None:
        interleaved, pairs = node["rotary_interleaved"] == 1, b.size(given.cos_cache, 1)
        cos, sin = rotary.angles(b, _positions(b, given, rows), [given.cos_cache, given.sin_cache], head_axis=1)
        parts[0] = rotary.rotate(b, parts[0], cos, sin, interleaved, pairs)
        if given.key is not None:
            # There may be no new keys.
            cos, sin = (b.Slice(table, [0], b.dim(given.key, 1), [2]) for table in (cos, sin))
        parts[1] = rotary.rotate(b, parts[1], cos, sin, interleaved, pairs)
    return parts


def _positions(b: Body, given: ValueInputs, rows: Rows) -> ir.Value:
    """The rows of the rotary caches: (batch, sequence)."""
    if given.position_ids is None:
        return rows.places if rows.added is None else b.Min(rows.places, rows.last)
    flat = b.Reshape(given.position_ids, [-1])
    layout = b.ints(b.dim(given.query, 0), rows.sequence)
    stated = b.Reshape(b.Slice(flat, [0], b.ReduceProd(layout)), layout)
    return stated if rows.prompt is None else b.Where(rows.prompt, b.Add(b.Gather(flat, [0]), rows.places), stated)


def _caches(
    b: Body, node: Node, rows: Rows, pasts: list[ir.Value | None], news: list[ir.Value], latest: bool = False
) -> list[ir.Value]:
    """The caches with the new keys and values. Each slot is gathered from the past, the new ones or a row of zeros.

    They start at the first token. With `latest`, they are what a sliding cache holds after this step.
    """
    count, length = node["kv_num_heads"], b.dim(news[0], 2)
    stored = b.ints(0) if pasts[0] is None else b.dim(pasts[0], 2)
    if latest:
        slots = b.Add(_evicted(b, node, stored, rows.lengths), b.count_to(stored))
    else:
        slots = b.count_to(b.Max(stored, rows.total))
    kept = b.Where(b.Equal(length, [0]), rows.lengths, rows.starts)
    since, zeros = b.Sub(slots, kept), b.Add(stored, length)
    fresh = b.Where(b.Less(since, length if rows.added is None else rows.added), b.Add(stored, since), zeros)
    # A token that is gone lies outside every window, so any row may stand in for it.
    old = b.Max(b.Sub(slots, _evicted(b, node, stored, kept)), 0) if node["sliding_window_cache"] else slots
    sources = b.Unsqueeze(b.Where(b.Less(slots, kept), old, fresh), axes=[1])
    tables = b.Reshape(b.count_to(b.Mul(b.dim(news[0], 0), [count])), [-1, count, 1])
    indices = b.Add(b.Mul(tables, b.Add(zeros, [1])), sources)
    caches = []
    for past, new in zip(pasts, news, strict=True):
        head = b.dim(new, 3)
        blank = b.Expand(b.constant(0, b.dtype(new)), b.ints(b.dim(new, 0), count, 1, head))
        joined = b.Concat(*([] if past is None else [past]), new, blank, axis=2)
        caches.append(b.Gather(b.Reshape(joined, b.ints(-1, head)), indices))
    return caches


def _evicted(b: Body, node: Node, capacity: ir.Value, tokens: ir.Value) -> ir.Value:
    """How many of so many tokens a sliding cache has let go."""
    gap = b.Sub(capacity, node["local_window_size"] - 1)
    # A cache that is shorter than the window makes this index fall outside, which stops the run.
    gap = b.Gather(gap, b.cast(b.Less(gap, 1), INT64))
    return b.Mul(b.Div(b.Max(b.Sub(tokens, node["local_window_size"]), 0), gap), gap)


def _seen(b: Body, node: Node, rows: Rows, plain: bool) -> ir.Value:
    """Which keys each query sees: (batch, 1, sequence or 1, total)."""
    columns = b.count_to(rows.total)
    newest = b.Unsqueeze(b.Min(rows.places, rows.last) if node["causal"] else rows.last, axes=[1, 3])
    seen = b.LessOrEqual(columns, newest)
    if node["local_window_size"] <= 0:
        return seen
    own = b.Unsqueeze(rows.places, axes=[1, 3]) if plain else newest
    return b.And(seen, b.Greater(columns, b.Sub(own, node["local_window_size"])))


def _softmax(b: Body, node: Node, scores: ir.Value, head_sink: ir.Value | None) -> ir.Value:
    if head_sink is None and node["smooth_softmax"] != 1:
        return b.Softmax(scores, axis=-1)
    sink = b.constant(0, FLOAT) if head_sink is None else b.Reshape(b.precise(head_sink), [-1, 1, 1])
    top = b.Max(b.ReduceMax(scores, axes=[-1]), sink)
    powers = b.Exp(b.Sub(scores, top))
    return b.Div(powers, b.Add(b.ReduceSum(powers, axes=[-1]), b.Exp(b.Sub(sink, top))))
