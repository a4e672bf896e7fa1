"""GroupQueryAttention in NumPy."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.builtin.common import LOWEST, wide
from onnxferry.ops.builtin.transformer import heads
from onnxferry.ops.builtin.transformer.group_query import coding, declaration
from onnxferry.ops.builtin.transformer.normalize import standardize_array
from onnxferry.ops.builtin.transformer.rotary import rotate_array
from onnxferry.ops.definition import Node

ArrayInputs = declaration.Inputs[Array]


@declaration.GROUP_QUERY_ATTENTION.kernel
def _kernel(node: Node, *inputs: Array) -> list[Array]:
    return attend_array(node, ArrayInputs(*inputs))


def attend_array(node: Node, given: ArrayInputs) -> list[Array]:
    declaration.check_form(node, given)
    stored = None if given.past_key is None else ir.DataType.from_numpy(given.past_key.dtype)
    declaration.check_cache(node, ir.DataType.from_numpy(given.query.dtype), stored)
    length, total = given.query.shape[1], given.total_sequence_length.item()
    lengths = given.seqlens_k.reshape(-1).astype(np.int64) + 1
    prompt = length == total and given.query_seqlens is None
    starts = lengths - (lengths if prompt else length if given.query_seqlens is None else given.query_seqlens)
    if (starts < 0).any() or (lengths > total).any():
        node.refuse("input seqlens_k", f"it does not fit {length} new tokens and a total_sequence_length of {total}")
    places = starts[:, None] + np.arange(length)
    query, key, value = _embedded(node, given, places, lengths, prompt)
    key, value = coding.encode_array(node, key, given.k_scale), coding.encode_array(node, value, given.v_scale)
    caches = [
        _cache(node, given, *pair, starts, lengths) for pair in [(given.past_key, key), (given.past_value, value)]
    ]
    keys, values = (
        coding.decode_array(node, cache[:, :, :total], scale).repeat(query.shape[1] // key.shape[1], axis=1)
        for cache, scale in zip(caches, [given.k_scale, given.v_scale], strict=True)
    )

    if node["sliding_window_cache"] and given.past_key is not None:
        capacity = given.past_key.shape[2]
        slots = (_evicted(node, capacity, lengths)[:, None] + np.arange(capacity))[:, None, :, None]
        caches = [np.take_along_axis(cache, slots, 2) for cache in caches]

    scores = heads.scaled_scores_array(node, wide(query), keys)
    if node["softcap"] > 0:
        scores = node["softcap"] * np.tanh(scores / node["softcap"])
    if given.attention_bias is not None:
        scores = scores + wide(given.attention_bias)
    plain = declaration.is_plain(node, given, query.dtype == np.float32)
    columns, last = np.arange(total), lengths[:, None, None, None] - 1
    own = places[:, None, :, None]
    seen = columns <= (np.minimum(own, last) if node["causal"] else last)
    if node["local_window_size"] > 0:
        seen = seen & (columns > (own if plain else np.minimum(own, last)) - node["local_window_size"])
    if plain:
        seen = seen & ~(scores <= LOWEST)
    sink = np.array(0 if node["smooth_softmax"] == 1 else -np.inf, np.float32)
    if given.head_sink is not None:
        sink = wide(given.head_sink)[:, None, None]
    masked = np.where(seen, scores, -np.inf)
    top = np.maximum(masked.max(-1, keepdims=True), sink)
    powers = np.exp(masked - top)
    weights = np.where(seen, powers / (powers.sum(-1, keepdims=True) + np.exp(sink - top)), 0)
    shown = np.where(seen, scores, 0) if node["qk_output"] == 1 else weights
    return [heads.merge_heads_array(weights @ values).astype(query.dtype), *caches, shown.astype(query.dtype)]


def _embedded(node: Node, given: ArrayInputs, places: Array, lengths: Array, prompt: bool) -> list[Array]:
    """The queries, new keys and new values in heads, normalized and turned."""
    count, kv_count = node["num_heads"], node["kv_num_heads"]
    if given.key is None or given.value is None:
        parts = np.split(heads.split_heads_array(given.query, count + 2 * kv_count), [count, count + kv_count], 1)
    else:
        parts = [heads.split_heads_array(given.query, count)]
        parts += [heads.split_heads_array(part, kv_count) for part in (given.key, given.value)]
    if given.position_ids is not None:
        stated = given.position_ids.ravel()
        places = stated[0] + places if prompt else stated[: places.size].reshape(places.shape)
    elif given.query_seqlens is not None:
        places = np.minimum(places, lengths[:, None] - 1)
    for index, (letter, weight) in enumerate([("q", given.q_norm_weight), ("k", given.k_norm_weight)]):
        part = parts[index]
        if weight is not None:
            normal = standardize_array(part, declaration.norm_epsilon(node, letter), centre=False)[0]
            part = (normal * wide(weight)).astype(part.dtype)
        if node["do_rotary"] == 1 and given.cos_cache is not None and given.sin_cache is not None:
            interleaved = node["rotary_interleaved"] == 1
            part = rotate_array(part, places[:, : part.shape[2]], given.cos_cache, given.sin_cache, interleaved)
        parts[index] = part
    return parts


def _evicted(node: Node, capacity: int, tokens: Array) -> Array:
    """How many of so many tokens a sliding cache has let go."""
    if (gap := capacity - node["local_window_size"] + 1) < 1:
        node.refuse("sliding_window_cache", f"a cache of {capacity} rows is shorter than the window")
    return np.asarray(gap * np.ceil(np.maximum(tokens - capacity, 0) / gap), np.int64)


def _cache(node: Node, given: ArrayInputs, past: Array | None, new: Array, starts: Array, lengths: Array) -> Array:
    batch, count, length, head = new.shape
    capacity = max(given.total_sequence_length.item(), 0 if past is None else past.shape[2])
    if node["sliding_window_cache"] and past is not None:
        capacity += past.shape[2]
    cache = np.zeros((batch, count, capacity, head), new.dtype)
    for row in range(batch):
        kept = starts[row] if length else lengths[row]
        added = length if given.query_seqlens is None else given.query_seqlens[row]
        if past is not None:
            gone = _evicted(node, past.shape[2], kept) if node["sliding_window_cache"] else 0
            cache[row, :, gone:kept] = past[row, :, : kept - gone]
        cache[row, :, kept : kept + added] = new[row, :, :added]
    return cache
