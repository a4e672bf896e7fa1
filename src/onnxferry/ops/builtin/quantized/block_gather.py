"""GatherBlockQuantized: an embedding table that is quantized in blocks."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import clamped, followed_by
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import axis_of, one_of
from onnxferry.ops.builtin.quantized.arithmetic import FLOAT, INT64, scattered
from onnxferry.ops.builtin.quantized.packing import block_numbers, byte_table, decode, packed, unpacked
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_SMALL_FLOATS = ("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "float4e2m1")
_INDICES, _SCALES = np.array([[0, 4], [-2, 1]]), scattered(np.uint8, 5, 2) / np.float32(1000)

GATHER = Op(
    "com.microsoft",
    "GatherBlockQuantized",
    doc="""Gathers from a table that is quantized in blocks, and dequantizes what it took.

    The body gathers bytes and looks them up in a table of 256 rows, so the weights stay quantized and only the chosen
    rows become floats. 4-bit weights take a byte each if `gather_axis` is their last axis.
    """,
    inputs=[
        Input("data", "T1", "If uint8, each byte along the last axis holds `8 / bits` numbers, lowest bits first."),
        Input("indices", "Tind", "Negative ones count from the end. One that is out of range gives zeros."),
        Input("scales", "T2", "Shaped as the data, but with one place for each block along `quantize_axis`."),
        Input(
            "zero_points",
            "T1",
            "Shaped as the scales, and packed as the data. If absent, `2 ** (bits - 1)` for uint8, otherwise 0.",
            optional=True,
        ),
    ],
    outputs=[Output("output", "T2")],
    types={
        "T1": ("uint8", "int4", "uint4", *_SMALL_FLOATS),
        "T2": ("float", "float16", "bfloat16"),
        "Tind": ("int32", "int64"),
    },
    attributes=[
        Attribute("gather_axis", int, 0, "0 for uint8 data."),
        Attribute("quantize_axis", int, 1, "The axis that is cut into blocks. The last, for uint8 data."),
        Attribute("block_size", int, 128, "How many numbers share a scale. 0 is the whole axis."),
        Attribute("bits", int, 4, "2, 4 or 8, for uint8 data."),
    ],
    examples=[
        Example([data, _INDICES, _SCALES, zeros], {"block_size": 16}, constants=["data", "scales", "zero_points"])
        for data, zeros in [
            (scattered(np.uint8, 5, 16), scattered(np.uint8, 5, 1)),
            (scattered(ir.DataType.INT4.numpy(), 5, 21), None),
        ]
    ],
)


def _axes(node: Node, rank: int, is_bytes: bool) -> tuple[int, int]:
    """The axis to gather from, and the axis of the blocks."""
    gather, blocked = axis_of(node, "gather_axis", rank), axis_of(node, "quantize_axis", rank)
    if is_bytes:
        one_of(node, "bits", (2, 4, 8))
    if is_bytes and (blocked != rank - 1 or blocked == gather):
        node.refuse("quantize_axis", "for uint8 data it must be the last axis, and not gather_axis")
    return gather, blocked


@GATHER.shapes
def _shapes(node: Node, data: TensorInfo, indices: TensorInfo, scales: TensorInfo, zeros: TensorInfo) -> TensorInfo:
    if data.shape is None or indices.shape is None:
        return TensorInfo(scales.dtype)
    shape, is_bytes = list(data.shape), data.dtype == ir.DataType.UINT8
    gather, _ = _axes(node, len(shape), is_bytes)
    if is_bytes:
        shape[-1] = shape[-1] * 8 // node["bits"] if isinstance(shape[-1], int) else None
    return TensorInfo(scales.dtype, [*shape[:gather], *indices.shape, *shape[gather + 1 :]])


@GATHER.kernel
def _kernel(node: Node, data: Array, indices: Array, scales: Array, zeros: Array | None) -> Array:
    is_bytes = data.dtype == np.uint8
    gather, blocked = _axes(node, data.ndim, is_bytes)
    valid = (indices >= -data.shape[gather]) & (indices < data.shape[gather])
    chosen = (indices % data.shape[gather]).ravel()

    def taken(table: Array, places: Array) -> Array:
        rows = table.take(places, gather, mode="clip")
        return (unpacked(rows, node["bits"]) if rows.dtype == np.uint8 else rows).astype(np.float32)

    def spread(table: Array) -> Array:
        block_size = node["block_size"] or data.shape[blocked]
        if gather == blocked:
            return taken(table, chosen // block_size)
        return np.asarray(taken(table, chosen).take(np.arange(steps.shape[blocked]) // block_size, blocked))

    steps = taken(data, chosen)
    steps -= is_bytes * 2 ** (node["bits"] - 1) if zeros is None else spread(zeros)
    real = np.where(valid.reshape(-1, *[1] * (data.ndim - 1 - gather)), steps * spread(scales), np.float32(0))
    return np.asarray(real, scales.dtype).reshape((*real.shape[:gather], *indices.shape, *real.shape[gather + 1 :]))


@GATHER.body
def _body(b: Body, node: Node, data: ir.Value, indices: ir.Value, scales: ir.Value, zeros: ir.Value | None) -> ir.Value:
    rank, is_bytes = b.rank(data), b.dtype(data) == ir.DataType.UINT8
    gather, blocked = _axes(node, rank, is_bytes)
    size, indices = b.scalar(b.dim(data, gather)), b.cast(indices, INT64)
    wanted = b.Where(b.Less(indices, 0), b.Add(indices, size), indices)
    chosen = clamped(b, wanted, size)
    # Counted from the end where it lies behind the indices' axes, whose number may be unknown.
    result_axis = blocked if blocked < gather else blocked - rank
    steps = _gather_floats(b, node, data, chosen, gather)

    def spread(table: ir.Value) -> ir.Value:
        # Scales of small floats may be shared along any axis, and block_size 0 is one block.
        block_size = node["block_size"] or 2**31 - 1
        places = b.Div(chosen, block_size) if gather == blocked else chosen
        if b.size(table, gather) is None or b.size(table, gather) == 1:
            places = b.Min(places, b.fold("Sub", b.scalar(b.dim(table, gather)), 1))
        rows = _gather_floats(b, node, table, places, gather)
        if gather == blocked:
            return rows
        return b.Gather(rows, block_numbers(b, b.dim(steps, result_axis), block_size), axis=result_axis)

    centred = steps
    if zeros is not None or is_bytes:
        centred = b.Sub(steps, 2 ** (node["bits"] - 1) if zeros is None else spread(zeros))
    valid = followed_by(b, b.Equal(wanted, chosen), rank - 1 - gather)
    return b.cast(b.Where(valid, b.Mul(centred, spread(scales)), 0), b.dtype(scales))


def _gather_floats(b: Body, node: Node, table: ir.Value, places: ir.Value, axis: int) -> ir.Value:
    dtype = b.dtype(table)
    if dtype == ir.DataType.UINT8:
        return decode(b, b.Gather(table, places, axis=axis), byte_table(node["bits"]).astype(np.float32))
    if dtype.bitwidth > 8:
        return b.cast(b.Gather(table, places, axis=axis), FLOAT)
    if not b.is_constant(table) or table.shape is None:
        return b.Gather(b.cast(table, FLOAT), places, axis=axis)
    # Gather takes no 4-bit or 8-bit float type, so their bits are stored as uint8.
    *outer, length = table.shape.numpy()
    bits = 8 if axis == len(outer) else dtype.bitwidth
    mask = 2**dtype.bitwidth - 1
    shape = [*outer, math.ceil(length * bits / 8)]
    stored = b.weight(
        ir.DataType.UINT8, shape, lambda array: packed(array.view(np.uint8) & mask, bits), table, key=("bytes", bits)
    )
    with np.errstate(invalid="ignore"):
        meanings = (byte_table(bits) & mask).view(dtype.numpy()).astype(np.float32)
    rows = decode(b, b.Gather(stored, places, axis=axis), meanings)
    return b.Slice(rows, [0], [length], [-1]) if length * bits % 8 else rows
