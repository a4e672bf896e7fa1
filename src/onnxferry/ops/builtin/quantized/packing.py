"""Numbers of under 8 bits that share bytes, the first in the lowest bits."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.quantized.arithmetic import INT32


def unpacked(packed: Array, bits: int) -> Array:
    """The numbers in the bytes along the last axis."""
    count = 8 // bits
    codes = np.empty((*packed.shape[:-1], packed.shape[-1] * count), np.uint8)
    for place in range(count):
        codes[..., place::count] = (packed >> place * bits) & (2**bits - 1)
    return codes


def packed(codes: Array, bits: int) -> Array:
    """Packs along the last axis, and fills each last byte with zeros."""
    count = 8 // bits
    result = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // count)), np.uint8)
    for place in range(count):
        part = codes[..., place::count]
        result[..., : part.shape[-1]] |= part << place * bits
    return result


def byte_table(bits: int) -> Array:
    """For each byte, the numbers in it."""
    return unpacked(np.arange(256, dtype=np.uint8)[:, None], bits)


def decode(b: Body, data: ir.Value, table: Array) -> ir.Value:
    """Puts each byte's row of the table in its place along the last axis. More runtimes have Gather than BitShift."""
    if table.shape[1] == 1:
        return b.Gather(table[:, 0], b.cast(data, INT32))
    rows = b.Gather(table, b.cast(data, INT32))
    length = b.fold("Mul", b.dim(data, -1), table.shape[1])
    if data.shape is None:
        return b.Reshape(rows, b.ints(b.Slice(b.Shape(data), [0], [-1]), length))
    return b.Reshape(rows, b.ints(*[0] * (b.rank(data) - 1), length))


def block_numbers(b: Body, length: ir.Value, block_size: int) -> ir.Value:
    """For each of `length` places, the block that it is in."""
    return b.Div(b.count_to(length), block_size)
