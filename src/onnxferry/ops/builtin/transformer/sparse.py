"""Block-sparse attention, as GroupQueryAttention with a bias that hides blocks."""

import dataclasses

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import INT64, MICROSOFT, UP_TO_FLOAT, ramp
from onnxferry.ops.builtin.transformer import heads
from onnxferry.ops.builtin.transformer.group_query import GROUP_QUERY_ATTENTION, body, kernel
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

# It swallows any score, so a query whose blocks are all hidden attends to the earlier keys evenly.
_HIDDEN = np.float32(-1e37)
_SHARED_ATTRIBUTES = ("num_heads", "kv_num_heads", "scale", "do_rotary", "rotary_interleaved")
_LAYOUT = [np.array([[0, 1, 2]], np.int32), np.array([[0, 1]], np.int32)]

SPARSE_ATTENTION = Op(
    MICROSOFT,
    "SparseAttention",
    doc="""Causal GroupQueryAttention in which each block of queries sees only some blocks of keys.

    A layout is a lower triangular matrix of blocks, in CSR format. The heads take the layouts in turn. The caches
    keep their size and all that the new tokens do not overwrite. The outputs at a prompt's padding are unspecified.

    ONNX Runtime's kernel runs only where the caller binds each past and its present to one buffer, so `run` uses the
    body. On the CPU that kernel is wrong for rows that are shorter than the batch's longest; the body gives what it
    gives for each row alone. The body computes every score, and so saves no work by the sparsity.
    """,
    inputs=[
        GROUP_QUERY_ATTENTION.inputs[0],
        Input("key", "T", "(batch, sequence, kv heads * head).", optional=True),
        Input("value", "T", "Shaped as `key`.", optional=True),
        Input("past_key", "T", "(batch, kv heads, capacity, head)."),
        Input("past_value", "T", "Shaped as `past_key`."),
        Input("block_row_indices", "int32", "Where each row starts in the next input: (layouts, blocks + 1)."),
        Input("block_col_indices", "int32", "The blocks of keys that are seen: (layouts, entries)."),
        Input("total_sequence_length", "int32", "The greatest of the next input's lengths: one number."),
        Input("key_total_sequence_lengths", "int32", "Each row's length with the new tokens: (batch)."),
        *GROUP_QUERY_ATTENTION.inputs[7:9],
    ],
    outputs=[
        GROUP_QUERY_ATTENTION.outputs[0],
        Output("present_key", "T", "The cache with the new keys."),
        Output("present_value", "T", "The cache with the new values."),
    ],
    types={"T": UP_TO_FLOAT},
    attributes=[
        *(GROUP_QUERY_ATTENTION.attributes[name] for name in _SHARED_ATTRIBUTES),
        Attribute("sparse_block_size", int, None, "The number of tokens in a block.", required=True),
    ],
    examples=[
        Example(
            [ramp(1, 1, 64), None, None, *ramp(2, 1, 1, 32, 16), *_LAYOUT, *[np.array([19], np.int32)] * 2],
            {"num_heads": 2, "kv_num_heads": 1, "sparse_block_size": 16},
        )
    ],
)


def _as_group_query(node: Node) -> Node:
    if node["sparse_block_size"] < 1:
        node.refuse("sparse_block_size", "it must be positive")
    defaults = {name: attribute.default for name, attribute in GROUP_QUERY_ATTENTION.attributes.items()}
    return dataclasses.replace(node, attributes={**defaults, **node.attributes})


@SPARSE_ATTENTION.shapes
def _shapes(node: Node, query: TensorInfo, key: TensorInfo | None, *rest: TensorInfo) -> list[TensorInfo]:
    head = heads.head_size(query.dim(2), node["num_heads"] + (0 if key else 2 * node["kv_num_heads"]))
    output = query.with_shape([query.dim(0), query.dim(1), head and head * node["num_heads"]])
    return [output, *(past.with_shape(past.shape) for past in rest[1:3])]


@SPARSE_ATTENTION.kernel
def _kernel(node: Node, *inputs: Array) -> list[Array]:
    query, key, value, past_key, past_value, bounds, columns, total, lengths, cos, sin = inputs
    node = _as_group_query(node)
    length, size, blocks = query.shape[1], node["sparse_block_size"], bounds.shape[1] - 1
    ends = np.full_like(lengths, length) if length == total.item() else lengths
    rows = (ends[:, None] - length + np.arange(length)) // size
    layouts = np.zeros((len(bounds), blocks, blocks), np.float32)
    for layout, row in np.ndindex(len(bounds), blocks):
        seen = columns[layout, bounds[layout, row] : bounds[layout, row + 1]]
        if len(seen) != row + 1 and 2 * bounds[layout, -1] < blocks * (blocks + 1):
            layouts[layout, row, np.setdiff1d(range(blocks), seen)] = _HIDDEN
    bias = layouts[:, rows][np.arange(node["num_heads"]) % len(bounds)][..., np.arange(total.item()) // size]
    given = kernel.ArrayInputs(query, key, value, past_key, past_value, lengths - 1, total, cos, sin)
    output, *caches, _ = kernel.attend_array(node, given._replace(attention_bias=bias.swapaxes(0, 1)))
    written = np.arange(past_key.shape[2])[:, None] < ends.reshape(-1, 1, 1, 1)
    return [
        output,
        *(np.where(written, cache, past) for cache, past in zip(caches, [past_key, past_value], strict=True)),
    ]


@SPARSE_ATTENTION.body
def _body(b: Body, node: Node, *inputs: ir.Value) -> list[ir.Value | None]:
    query, key, value, past_key, past_value, bounds, columns, total, lengths, cos, sin = inputs
    node = _as_group_query(node)
    given = body.ValueInputs(query, key, value, past_key, past_value, b.Sub(lengths, 1), total, cos, sin)
    rows = body.Rows(b, given)
    bias = _bias(b, node, rows, b.cast(bounds, INT64), b.cast(columns, INT64))
    output, *caches, _ = body.attend(b, node, given._replace(attention_bias=bias))
    written = b.Unsqueeze(b.Less(b.count_to(b.dim(past_key, 2)), b.Add(rows.starts, rows.sequence)), axes=[1, 3])
    return [
        output,
        *(b.Where(written, cache, past) for cache, past in zip(caches, [past_key, past_value], strict=True)),
    ]


def _bias(b: Body, node: Node, rows: body.Rows, bounds: ir.Value, columns: ir.Value) -> ir.Value:
    """(batch, heads, sequence, total). Until the end, the axes are (layouts, batch, sequence, blocks)."""
    size, blocks = node["sparse_block_size"], b.Sub(b.dim(bounds, 1), 1)
    row = b.Unsqueeze(b.Div(rows.places, size), axes=[2])
    first, end = b.Gather(bounds, row, axis=1), b.Gather(bounds, b.Add(row, 1), axis=1)
    entries = b.Add(first, b.count_to(blocks))
    listed = b.Less(entries, end)
    named = b.GatherElements(columns, b.Flatten(b.Where(listed, entries, 0), axis=1), axis=1)
    # What lies past the end of a row goes to a spare block.
    seen = b.Where(listed, b.Reshape(named, b.Shape(entries)), blocks)
    hidden = b.Expand(_HIDDEN, b.Add(b.Shape(entries), [0, 0, 0, 1]))
    bias = b.ScatterElements(hidden, seen, b.ConstantOfShape(b.Shape(entries)), axis=3)
    # ONNX Runtime takes a row or a layout for dense by its number of entries alone.
    counts = b.Reshape(b.Gather(bounds, blocks, axis=1), [-1, 1, 1, 1])
    dense = b.GreaterOrEqual(b.Mul(counts, 2), b.Mul(blocks, b.dim(bounds, 1)))
    bias = b.Where(b.Or(dense, b.Equal(b.Sub(end, first), b.Add(row, 1))), 0.0, bias)
    bias = b.Gather(b.Transpose(bias, perm=[1, 0, 2, 3]), b.Mod(np.arange(node["num_heads"]), b.dim(bounds, 0)), axis=1)
    return b.Gather(bias, b.Div(b.count_to(rows.total), size), axis=3)
