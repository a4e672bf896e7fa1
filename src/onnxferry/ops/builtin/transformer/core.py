"""Masked dot-product attention, which Attention, MultiHeadAttention and QAttention share. It works in float.

A masked key is not left out: `mask_filter_value` is added to its score. A row whose keys are all masked therefore
still attends to them, as it does in ONNX Runtime.
"""

import operator
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import INT64, LOWEST, softmax, wide
from onnxferry.ops.builtin.transformer import heads
from onnxferry.ops.definition import Attribute, DeclaredDim, Input, Node, TensorInfo
from onnxferry.ops.sizes import combined

#: The attributes that the functions here read.
ATTRIBUTES = (
    Attribute("num_heads", int, None, "The number of heads.", required=True),
    Attribute("unidirectional", int, 0, "If 1, no token attends to a later one."),
    Attribute("mask_filter_value", float, -10000.0, "Added to the score of a masked key."),
    heads.SCALE,
)
ATTENTION_BIAS = Input(
    "attention_bias", "T", "Added to the scores: (batch or 1, heads or 1, sequence, total).", optional=True
)


def attend(
    b: Body, node: Node, qkv: Sequence[ir.Value], mask: ir.Value | None, bias: ir.Value | None
) -> tuple[ir.Value, ir.Value]:
    """The merged heads and the masked scores.

    `qkv` holds the queries, the keys and the values, split into heads and with any past joined on, then the new
    keys alone.
    """
    query, key, value, new_key = qkv
    query, key, value = (b.precise(part) for part in (query, key, value))
    offsets = None
    if mask is not None:
        offsets = b.Where(_unmasked(b, node, mask, key), np.float32(0), np.float32(node["mask_filter_value"]))
    if node["unidirectional"] == 1:
        future = _future(b, b.dim(query, 2), b.dim(new_key, 2), b.dim(key, 2))
        offsets = b.Where(future, np.float32(LOWEST), np.float32(0) if offsets is None else offsets)
    if bias is not None:
        offsets = b.precise(bias) if offsets is None else b.Add(b.precise(bias), offsets)
    scores = heads.scaled_scores(b, node, query, key)
    if offsets is not None:
        scores = b.Add(scores, offsets)
    return heads.merge_heads(b, b.MatMul(b.Softmax(scores, axis=-1), value), node["num_heads"]), scores


def attend_array(node: Node, qkv: Sequence[Array], mask: Array | None, bias: Array | None) -> tuple[Array, Array]:
    """`attend` in NumPy."""
    query, key, value, new_key = (wide(part) for part in qkv)
    batch, _, length, _ = query.shape
    total = key.shape[2]
    offsets = np.zeros((batch, length, total), np.float32)
    if mask is not None:
        offsets[...] = np.where(_unmasked_array(node, mask, batch, total), 0, node["mask_filter_value"])
    if node["unidirectional"] == 1:
        for row in range(length - 1):
            offsets[:, row, total - new_key.shape[2] + row + 1 :] = LOWEST
    scores = heads.scaled_scores_array(node, query, key) + (offsets[:, None] + (0 if bias is None else wide(bias)))
    return heads.merge_heads_array(softmax(scores) @ value), scores


def self_attend(
    b: Body,
    node: Node,
    projected: ir.Value,
    mask: ir.Value | None,
    past: ir.Value | None,
    bias: ir.Value | None = None,
) -> list[ir.Value | None]:
    """The outputs of Attention, from its queries, keys and values side by side: (batch, sequence, 3 * hidden)."""
    dtype, width = b.dtype(projected), b.size(projected, -1)
    parts = b.split(projected, _hidden_sizes(node, width) or 3, axis=-1)
    query, new_key, value = (heads.split_heads(b, part, node["num_heads"]) for part in parts)
    key = new_key
    if past is not None:
        key = b.Concat(b.Gather(past, np.int64(0)), key, axis=2)
        value = b.Concat(b.Gather(past, np.int64(1)), value, axis=2)
    output, _ = attend(b, node, [query, key, value, new_key], mask, bias)
    present = b.Concat(b.Unsqueeze(key, axes=[0]), b.Unsqueeze(value, axes=[0]), axis=0) if node.wants(1) else None
    return [b.cast(output, dtype), present]


def self_attend_array(
    node: Node, projected: Array, mask: Array | None, past: Array | None, bias: Array | None = None
) -> list[Array | None]:
    """`self_attend` in NumPy."""
    parts = np.split(projected, np.cumsum(_hidden_sizes(node, projected.shape[-1]))[:2], axis=-1)
    query, new_key, value = (heads.split_heads_array(part, node["num_heads"]) for part in parts)
    key = new_key
    if past is not None:
        key, value = np.concatenate([past[0], key], 2), np.concatenate([past[1], value], 2)
    output, _ = attend_array(node, [query, key, value, new_key], mask, bias)
    return [output.astype(projected.dtype), np.stack([key, value]) if node.wants(1) else None]


def self_attention_shapes(
    node: Node, x: TensorInfo, weights: TensorInfo, past: TensorInfo | None, dtype: ir.DataType | None
) -> list[TensorInfo]:
    sizes = _hidden_sizes(node, weights.dim(1))
    hidden = sizes[2] if sizes else None
    total = x.dim(1) if past is None else add_dims(past.dim(3), x.dim(1))
    present = [2, x.dim(0), node["num_heads"], total, heads.head_size(hidden, node["num_heads"])]
    return [TensorInfo(dtype, [x.dim(0), x.dim(1), hidden]), TensorInfo(dtype, present)]


def add_dims(first: DeclaredDim, second: DeclaredDim) -> DeclaredDim:
    return combined(operator.add, first, second)


def _hidden_sizes(node: Node, width: DeclaredDim) -> list[int]:
    """Those of the queries, keys and values. Empty if they are equal and unknown."""
    sizes: list[int] | None = node.attributes.get("qkv_hidden_sizes")
    if sizes:
        if len(sizes) != 3 or sizes[0] != sizes[1] or (isinstance(width, int) and sum(sizes) != width):
            node.refuse("qkv_hidden_sizes", "it needs three sizes, the first two equal, that sum to the weights' width")
        return sizes
    if isinstance(width, int) and width % 3:
        node.refuse("input weights", f"its {width} columns do not divide among queries, keys and values")
    return [width // 3] * 3 if isinstance(width, int) else []


def _future(b: Body, length: ir.Value, new: ir.Value, total: ir.Value) -> ir.Value:
    """Which keys each query may not see. The last query sees all, even if there are more new keys than queries."""
    rows = b.Unsqueeze(b.count_to(length), axes=[1])
    later = b.Greater(b.count_to(total), b.Add(rows, b.Sub(total, new)))
    return b.And(later, b.Less(rows, b.Sub(length, [1])))


def _unmasked(b: Body, node: Node, mask: ir.Value, key: ir.Value) -> ir.Value:
    """Which keys count, in a shape that broadcasts to the scores'."""
    rank = b.rank(mask)
    _check_mask_rank(node, rank)
    if rank == 3:
        return b.Unsqueeze(b.Greater(mask, 0), axes=[1])
    if rank == 2:
        kept = b.Greater(mask, 0)
        if b.size(mask, 1) in (None, 1):
            # A single column says the same of every key, and ONNX Runtime ignores it.
            kept = b.Or(kept, b.Equal(b.dim(mask, 1), [1]))
        return b.Unsqueeze(kept, axes=[1, 2])
    batch, columns = b.dim(key, 0), b.count_to(b.dim(key, 2))
    bounds = b.Reshape(b.cast(mask, INT64), [-1, 1, 1, 1])
    has_starts = b.cast(b.Equal(b.dim(mask, 0), b.Mul(batch, [2])), INT64)
    first = b.Mul(batch, has_starts)
    starts = b.Mul(b.Slice(bounds, first, b.Add(first, batch), [0]), has_starts)
    return b.And(b.Less(columns, b.Slice(bounds, [0], batch, [0])), b.Not(b.Less(columns, starts)))


def _unmasked_array(node: Node, mask: Array, batch: int, total: int) -> Array:
    _check_mask_rank(node, mask.ndim)
    if mask.ndim == 3:
        return mask > 0
    if mask.ndim == 2:
        return np.asarray((mask > 0) | (mask.shape[1] == 1))[:, None]
    if len(mask) not in (batch, 2 * batch, 3 * batch + 2):
        node.refuse("the mask", f"{len(mask)} lengths do not fit a batch of {batch}")
    columns, bounds = np.arange(total), mask.reshape(-1, 1, 1)
    return np.asarray((columns < bounds[:batch]) & (columns >= (bounds[batch:] if len(mask) == 2 * batch else 0)))


def _check_mask_rank(node: Node, rank: int) -> None:
    if rank not in (1, 2, 3):
        name = "key_padding_mask" if node.op_type == "MultiHeadAttention" else "mask_index"
        node.refuse(f"input {name}", f"it has {rank} axes, and only masks of 1, 2 or 3 are covered")
