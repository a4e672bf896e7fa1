"""Products with weights that are quantized in blocks: MatMulNBits and MatMulBnb4."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import UP_TO_FLOAT, one_of
from onnxferry.ops.builtin.quantized.arithmetic import FLOAT, scattered
from onnxferry.ops.builtin.quantized.packing import block_numbers, byte_table, decode, packed, unpacked
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_SIZES = [
    Attribute("K", int, doc="The number of input features.", required=True),
    Attribute("N", int, doc="The number of output features.", required=True),
    Attribute("block_size", int, doc="How many weights share a scale: a power of 2, from 16 up.", required=True),
]
_A = scattered(np.int8, 2, 3, 24) / np.float32(128)
_SCALES = scattered(np.uint8, 5, 2) / np.float32(4000)
_FORM = {"K": 24, "N": 5, "block_size": 16}
# What the 16 codes of bitsandbytes stand for, as parts of a block's largest magnitude.
_FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]

N_BITS = Op(
    "com.microsoft",
    "MatMulNBits",
    doc="""Multiplies A by weights of 2, 4 or 8 bits, each block of which has its own scale and zero point.

    The body is a blocked DequantizeLinear (opset 21), a Transpose and a MatMul, so the weights stay quantized. Without
    the Transpose, ONNX Runtime would fuse the other two into a kernel that rounds A to 8 bits. 2-bit weights take 4
    bits each in a model below opset 25. With float zero points, `g_idx`, or weights that are not constants, the body
    keeps B as it is and unpacks it in the graph.

    Packed zero points count together with `g_idx` too, although ONNX Runtime's CPU kernel then ignores them. With
    `g_idx` and 2 bits that kernel is wrong altogether.
    """,
    inputs=[
        Input("A", "T1", "[..., K]."),
        Input("B", "uint8", "[N, blocks, block_size * bits / 8]. A byte's first weight is in its lowest bits."),
        Input("scales", "T1", "[N, blocks]."),
        Input(
            "zero_points",
            "T3",
            "Floats, [N, blocks]; or uint8, with each row packed as B is. `2 ** (bits - 1)` if absent.",
            optional=True,
        ),
        Input("g_idx", "int32", "[K]. The block of each input feature, if they are not in order.", optional=True),
        Input("bias", "T1", "[N].", optional=True),
    ],
    outputs=[Output("Y", "T1", "[..., N].")],
    types={"T1": UP_TO_FLOAT, "T3": ("uint8", *UP_TO_FLOAT)},
    attributes=[
        *_SIZES,
        Attribute("bits", int, 4, "2, 4 or 8."),
        Attribute("accuracy_level", int, 0, "How far a runtime may round A. The body and kernel do not round it."),
        Attribute("weight_prepacked", int, 0, "Only 0 is covered: other layouts belong to one kind of GPU."),
    ],
    examples=[
        Example(
            [_A, scattered(np.uint8, 5, 2, 8), _SCALES, scattered(np.uint8, 5, 1)],
            _FORM,
            constants=["B", "scales", "zero_points"],
        ),
        Example(
            [_A, scattered(np.uint8, 5, 2, 8), _SCALES, _SCALES * 200, None, _SCALES[:, 0]],
            _FORM,
            constants=["B", "scales", "zero_points"],
        ),
    ],
)
BNB4 = Op(
    "com.microsoft",
    "MatMulBnb4",
    doc="""Multiplies A by weights in one of the 4-bit formats of bitsandbytes.

    The body keeps B as it is, and looks its codes up in a table.
    """,
    inputs=[
        Input("A", "T1", "[..., K], or [..., N] if `transB` is 0."),
        Input("B", "uint8", "The codes of an [N, K] matrix, row after row. A byte's first code is in its high bits."),
        Input("absmax", "T1", "The largest magnitude in each block. Blocks run on from row to row."),
    ],
    outputs=[Output("Y", "T1", "[..., N], or [..., K] if `transB` is 0.")],
    types={"T1": UP_TO_FLOAT},
    attributes=[
        *_SIZES,
        Attribute("quant_type", int, doc="0 for FP4, 1 for NF4.", required=True),
        Attribute("transB", int, 1, "0 leaves the [N, K] matrix untransposed. ONNX Runtime's CPU kernel gets 0 wrong."),
        Attribute("training_mode", int, 0, "Does not change the result."),
    ],
    examples=[
        Example([_A, scattered(np.uint8, 60), _SCALES.ravel()[:8]], {**_FORM, "quant_type": kind}, constants=["B"])
        for kind in (0, 1)
    ],
)


def _blocks(node: Node) -> int:
    """The number of blocks in a row."""
    one_of(node, "bits", (2, 4, 8))
    if node["weight_prepacked"]:
        node.refuse("weight_prepacked", "weights laid out for a GPU are not covered. Quantize without prepacking")
    if node["block_size"] < 16 or node["block_size"].bit_count() != 1:
        node.refuse("block_size", "it must be a power of 2, from 16 up")
    return math.ceil(int(node["K"]) / int(node["block_size"]))


@N_BITS.shapes
@BNB4.shapes
def _shapes(node: Node, x: TensorInfo, *weights: TensorInfo) -> TensorInfo:
    features = node["N"] if node.attributes.get("transB", 1) else node["K"]
    return x.with_shape(None if x.shape is None else [*x.shape[:-1], features])


@N_BITS.kernel
def _n_bits_kernel(node: Node, x: Array, data: Array, scales: Array, *optional: Array | None) -> Array:
    zeros, groups, bias = optional
    blocks, rows, bits = _blocks(node), node["N"], node["bits"]
    result = np.zeros((*x.shape[:-1], rows), np.float32)
    if data.size:
        if zeros is None:
            zeros = np.full((rows, blocks), 2 ** (bits - 1))
        elif zeros.dtype == np.uint8:
            zeros = unpacked(zeros.reshape(rows, -1), bits)
        block = np.arange(node["K"]) // node["block_size"] if groups is None else groups[: node["K"]]
        steps = unpacked(data.reshape(rows, -1), bits)[:, : node["K"]].astype(np.float32)
        steps -= zeros.reshape(rows, -1).astype(np.float32)[:, block]
        steps *= scales.reshape(rows, blocks).astype(np.float32)[:, block]
        result = x.astype(np.float32) @ steps.T
    return np.asarray(result if bias is None else result + bias.astype(np.float32)).astype(x.dtype)


@N_BITS.body
def _n_bits_body(b: Body, node: Node, x: ir.Value, data: ir.Value, scales: ir.Value, *optional: ir.Value) -> ir.Value:
    zeros, groups, bias = optional
    blocks = _blocks(node)
    if 0 in (b.shape(data) or []):
        shape = b.ints(b.Slice(b.Shape(x), [0], [-1]), node["N"])
        return b.Expand(b.constant(0, b.dtype(x)) if bias is None else bias, shape)
    has_integer_zeros = zeros is None or b.dtype(zeros) == ir.DataType.UINT8
    _check_size(node, "B", data, blocks * node["block_size"] * node["bits"] // 8)
    _check_size(node, "scales", scales, blocks)
    _check_size(node, "zero_points", zeros, math.ceil(blocks * node["bits"] / 8) if has_integer_zeros else blocks)
    is_constant = all(value is None or b.is_constant(value) for value in (data, scales, zeros))
    if is_constant and has_integer_zeros and groups is None:
        weights = _dequantize_blocks(b, node, data, scales, zeros)
    else:
        weights = _unpack_in_graph(b, node, data, scales, zeros, groups)
    result = b.MatMul(x, weights)
    return result if bias is None else b.Add(result, bias)


def _check_size(node: Node, name: str, value: ir.Value | None, row_length: int) -> None:
    """Weights are read only when the file is written, too late to say which node is at fault."""
    if value is not None and value.shape is not None and value.shape.is_static():
        size, wanted = math.prod(value.shape.numpy()), node["N"] * row_length
        if size != wanted:
            node.refuse(name, f"it has {size} elements, but K, N, bits and block_size call for {wanted}")


def _dequantize_blocks(b: Body, node: Node, data: ir.Value, scales: ir.Value, zeros: ir.Value | None) -> ir.Value:
    """The [K, N] weights. They are stored as [N, K], which ONNX Runtime does not fuse into its inexact kernel."""
    b.require(21)
    blocks, rows, bits = _blocks(node), node["N"], node["bits"]
    stored_bits = 4 if bits == 2 and b.opset < 25 else bits
    dtype = ir.DataType[f"UINT{stored_bits}"]

    def without_padding(source: ir.Value, length: int) -> ir.Value:
        def repack(array: Array) -> Array:
            return packed(unpacked(array.reshape(rows, -1), bits)[:, :length].ravel(), stored_bits)

        return b.weight(dtype, [rows, length], repack, source, key=("rows", bits))

    def middle() -> Array:
        return packed(np.full(blocks * rows, 2 ** (bits - 1), np.uint8), stored_bits)

    scales = b.weight(b.dtype(scales), [rows, blocks], lambda array: array, scales, key="scales")
    if zeros is None:
        zeros = b.weight(dtype, [rows, blocks], middle, key=("middle", bits))
    else:
        zeros = without_padding(zeros, blocks)
    weights = b.DequantizeLinear(without_padding(data, node["K"]), scales, zeros, axis=1, block_size=node["block_size"])
    return b.Transpose(weights, perm=[1, 0])


def _unpack_in_graph(
    b: Body, node: Node, data: ir.Value, scales: ir.Value, zeros: ir.Value | None, groups: ir.Value | None
) -> ir.Value:
    by_row, table = [node["N"], -1], byte_table(node["bits"]).astype(np.float32)
    if groups is None:
        block = block_numbers(b, b.ints(node["K"]), node["block_size"])
    else:
        block = b.Slice(groups, [0], [node["K"]])

    def spread(values: ir.Value) -> ir.Value:
        values = b.Reshape(values, by_row)
        real = decode(b, values, table) if b.dtype(values) == ir.DataType.UINT8 else b.cast(values, FLOAT)
        return b.Gather(real, block, axis=1)

    codes = b.Slice(decode(b, b.Reshape(data, by_row), table), [0], [node["K"]], [1])
    weights = b.Mul(b.Sub(codes, 2 ** (node["bits"] - 1) if zeros is None else spread(zeros)), spread(scales))
    return b.Transpose(b.cast(weights, b.dtype(scales)), perm=[1, 0])


def _bnb4_table(node: Node) -> Array:
    if node["quant_type"] not in (0, 1):
        node.refuse("quant_type", "it must be 0 (FP4) or 1 (NF4)")
    return np.array(_NF4 if node["quant_type"] else _FP4, np.float32)[byte_table(4)[:, ::-1]]


@BNB4.kernel
def _bnb4_kernel(node: Node, x: Array, data: Array, largest: Array) -> Array:
    size = node["N"] * node["K"]
    weights = _bnb4_table(node)[data].ravel()[:size] * np.repeat(largest.astype(np.float32), node["block_size"])[:size]
    weights = weights.reshape(node["N"], node["K"])
    return np.asarray(x.astype(np.float32) @ (weights.T if node["transB"] else weights)).astype(x.dtype)


@BNB4.body
def _bnb4_body(b: Body, node: Node, x: ir.Value, data: ir.Value, largest: ir.Value) -> ir.Value:
    size = node["N"] * node["K"]
    parts = decode(b, b.Reshape(data, [math.ceil(size / 2)]), _bnb4_table(node).astype(b.dtype(x).numpy()))
    if missing := -(size + size % 2) % node["block_size"]:
        parts = b.Pad(parts, [0, missing])
    weights = b.Mul(b.Reshape(parts, [-1, node["block_size"]]), b.Reshape(largest, [-1, 1]))
    if size % node["block_size"]:
        weights = b.Slice(b.Reshape(weights, [-1]), [0], [size])
    weights = b.Reshape(weights, [node["N"], node["K"]])
    return b.MatMul(x, b.Transpose(weights, perm=[1, 0]) if node["transB"] else weights)
