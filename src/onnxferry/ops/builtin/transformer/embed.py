"""BERT's input layer. The functions without an underscore also serve its quantized form."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import MICROSOFT, check_together, ramp, wide
from onnxferry.ops.builtin.transformer.normalize import layer_norm, standardize_array
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_IDS = np.array([[1, 4, 0], [2, 2, 3]], np.int32)
_MASK = np.array([[1, 1, 0], [1, 1, 1]], np.int32)

EMBED_LAYER_NORMALIZATION = Op(
    MICROSOFT,
    "EmbedLayerNormalization",
    doc="Looks up each token's word, position and segment embeddings, adds them and normalizes the sum.",
    inputs=[
        Input("input_ids", "int32", "Rows of `word_embedding`: (batch, sequence)."),
        Input("segment_ids", "int32", "Rows of `segment_embedding`: (batch, sequence).", optional=True),
        Input("word_embedding", "T", "(words, hidden)."),
        Input("position_embedding", "T", "(positions, hidden)."),
        Input("segment_embedding", "T", "(segments, hidden). Goes with `segment_ids`.", optional=True),
        Input("gamma", "T", "The norm's scale: (hidden)."),
        Input("beta", "T", "The norm's shift: (hidden)."),
        Input("mask", "int32", "1 for a token and 0 for padding: (batch, sequence).", optional=True),
        Input("position_ids", "int32", "(batch or 1, sequence). By default 0, 1, 2 and so on.", optional=True),
    ],
    outputs=[
        Output("output", "T", "(batch, sequence, hidden)."),
        Output("mask_index", "int32", "How many ones each row of `mask` has; zeros without a mask.", optional=True),
        Output("embedding_sum", "T", "The sum before it is normalized.", optional=True),
    ],
    types={"T": ("float", "float16")},
    attributes=[
        Attribute("epsilon", float, 1e-12, "Added to the variance."),
        Attribute("mask_index_type", int, None, "A hint for GPU kernels that changes nothing here."),
    ],
    examples=[
        Example([_IDS, _IDS % 2, ramp(5, 4), ramp(3, 4), ramp(2, 4), ramp(4), -ramp(4), _MASK], outputs=3, name="bert")
    ],
)


def embedding_shapes(input_ids: TensorInfo, words: TensorInfo, dtype: ir.DataType | None) -> list[TensorInfo]:
    hidden = TensorInfo(dtype, [input_ids.dim(0), input_ids.dim(1), words.dim(1)])
    return [hidden, TensorInfo(ir.DataType.INT32, [input_ids.dim(0)]), hidden]


def mask_lengths(b: Body, input_ids: ir.Value, mask: ir.Value | None) -> ir.Value:
    """The output `mask_index`."""
    if mask is None:
        return b.Expand(np.int32(0), b.dim(input_ids, 0))
    return b.ReduceSum(b.cast(b.Equal(mask, 1), ir.DataType.INT32), axes=[1], keepdims=0)


def mask_lengths_array(input_ids: Array, mask: Array | None) -> Array:
    return np.zeros(len(input_ids), np.int32) if mask is None else np.asarray((mask == 1).sum(1), np.int32)


def chosen_rows(b: Body, ids: Sequence[ir.Value | None], tables: Sequence[ir.Value | None]) -> list[ir.Value]:
    """From the tables of the words, the positions and, if there is one, the segments. Positions may be left out."""
    words, positions, segments = ids
    assert words is not None
    pairs = zip((words, positions or b.count_to(b.dim(words, 1)), segments), tables, strict=True)
    return [b.Gather(table, rows) for rows, table in pairs if table is not None]


def chosen_rows_array(node: Node, ids: Sequence[Any], tables: Sequence[Array | None]) -> list[Array]:
    """`chosen_rows` in NumPy."""
    words, positions, segments = ids
    positions, chosen = np.arange(words.shape[1]) if positions is None else positions, []
    for name, rows, table in zip(("input", "position", "segment"), (words, positions, segments), tables, strict=True):
        if table is not None:
            if ((rows < 0) | (rows >= len(table))).any():
                node.refuse(f"input {name}_ids", f"it holds an index outside the {len(table)} rows of its table")
            chosen.append(table[rows])
    return chosen


@EMBED_LAYER_NORMALIZATION.shapes
def _shapes(node: Node, ids: TensorInfo, _: TensorInfo | None, words: TensorInfo, *rest: object) -> list[TensorInfo]:
    return embedding_shapes(ids, words, words.dtype)


@EMBED_LAYER_NORMALIZATION.kernel
def _kernel(
    node: Node,
    input_ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None,
    position_ids: Array | None,
) -> list[Array]:
    check_together(node, segment_ids=segment_ids, segment_embedding=segments)

    rows = chosen_rows_array(node, [input_ids, position_ids, segment_ids], [words, positions, segments])
    total = functools.reduce(np.add, map(wide, rows))
    output = standardize_array(total, node["epsilon"])[0] * gamma + beta
    return [output.astype(words.dtype), mask_lengths_array(input_ids, mask), total.astype(words.dtype)]


@EMBED_LAYER_NORMALIZATION.body
def _body(
    b: Body,
    node: Node,
    input_ids: ir.Value,
    segment_ids: ir.Value | None,
    words: ir.Value,
    positions: ir.Value,
    segments: ir.Value | None,
    gamma: ir.Value,
    beta: ir.Value,
    mask: ir.Value | None,
    position_ids: ir.Value | None,
) -> list[ir.Value | None]:
    check_together(node, segment_ids=segment_ids, segment_embedding=segments)
    rows = chosen_rows(b, [input_ids, position_ids, segment_ids], [words, positions, segments])
    total = functools.reduce(b.Add, map(b.precise, rows))
    return [
        b.cast(layer_norm(b, total, gamma, beta, node["epsilon"]), b.dtype(words)),
        mask_lengths(b, input_ids, mask) if node.wants(1) else None,
        b.cast(total, b.dtype(words)) if node.wants(2) else None,
    ]
