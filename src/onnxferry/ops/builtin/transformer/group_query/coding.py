"""How keys and values are stored in the cache: as they are, as int8, or as two 4-bit numbers in a byte."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import END
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import FLOAT, wide
from onnxferry.ops.builtin.quantized import packing
from onnxferry.ops.definition import Node

#: The type of a quantized cache, by bit width.
STORAGE = {8: ir.DataType.INT8, 4: ir.DataType.UINT8}


def is_quantized(node: Node) -> bool:
    return bool(node["k_quant_type"].upper() != "NONE")


def encode(b: Body, node: Node, x: ir.Value, scale: ir.Value | None) -> ir.Value:
    if scale is None or not is_quantized(node):
        return x
    bits, scale = node["kv_cache_bit_width"], _by_head(b, node, scale)
    # QuantizeLinear divides, and near a tie that rounds differently from ONNX Runtime's product.
    inverse = b.Where(b.Equal(scale, 0.0), 1.0, b.Div(1.0, scale))
    levels = b.Clip(b.Round(b.Mul(b.precise(x), inverse)), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    if bits == 4:
        low, high = (b.Slice(b.Add(levels, 8.0), [start], [END], [3], [2]) for start in (0, 1))
        levels = b.Add(low, b.Mul(high, 16.0))
    return b.cast(levels, STORAGE[bits])


def decode(b: Body, node: Node, cache: ir.Value, scale: ir.Value | None) -> ir.Value:
    """The cache's contents as float."""
    if scale is None or not is_quantized(node):
        return b.cast(cache, FLOAT)
    if node["kv_cache_bit_width"] == 4:
        levels = packing.decode(b, cache, packing.byte_table(4).astype(np.float32) - 8)
    else:
        levels = b.cast(cache, FLOAT)
    return b.Mul(levels, _by_head(b, node, scale))


def encode_array(node: Node, x: Array, scale: Array | None) -> Array:
    if scale is None or not is_quantized(node):
        return x
    bits, scale = node["kv_cache_bit_width"], scale.reshape(_layout(node))
    levels = np.rint(wide(x) * np.where(scale == 0, 1, 1 / scale)).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return np.asarray(levels, np.int8) if bits == 8 else packing.packed((levels + 8).astype(np.uint8), 4)


def decode_array(node: Node, cache: Array, scale: Array | None) -> Array:
    if scale is None or not is_quantized(node):
        return wide(cache)
    if node["kv_cache_bit_width"] == 4:
        cache = packing.unpacked(cache, 4).astype(np.int8) - 8
    return np.asarray(cache * scale.reshape(_layout(node)))


def _layout(node: Node) -> list[int]:
    return [node["kv_num_heads"], 1, -1] if node["k_quant_type"].upper() == "PER_CHANNEL" else [1]


def _by_head(b: Body, node: Node, scale: ir.Value) -> ir.Value:
    return b.Reshape(scale, _layout(node))
