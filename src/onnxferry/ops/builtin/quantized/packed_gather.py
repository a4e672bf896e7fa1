"""Gathers from a table in one of the block formats of GGUF files."""

import dataclasses
import functools
import itertools

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import is_within
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import FLOAT, MICROSOFT, UP_TO_FLOAT, one_of
from onnxferry.ops.builtin.quantized.arithmetic import INT32
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

# Some bits of a number: where they start in the block, for each element or run of elements, and how many they are.
_Bits = tuple[Array, int]


@dataclasses.dataclass(frozen=True)
class _Code:
    """An index into `levels`. Its lowest bits come first."""

    parts: list[_Bits]
    levels: Array


@dataclasses.dataclass(frozen=True)
class _Float:
    """A little-endian float."""

    offset: int = 0
    dtype: ir.DataType = ir.DataType.FLOAT16


@dataclasses.dataclass(frozen=True)
class _Format:
    """An element is the product of `factors`, less that of `minimum`. Each broadcasts to (runs, elements of a run)."""

    elements: int
    size: int
    factors: list[_Code | _Float]
    minimum: list[_Code | _Float] = dataclasses.field(default_factory=list)


def _spread(offset: int, width: int, stride: int, runs: int, length: int = 1) -> _Bits:
    """Numbers of `width` bits that fill the lowest bits of `stride` bytes, then the next bits of those, and so on."""
    layer, column = np.divmod(np.arange(runs * length).reshape(runs, length), stride)
    group, place = np.divmod(layer, 8 // width)
    return 8 * (offset + group * stride + column) + width * place, width


def _six_bits(low: list[int], high: list[int]) -> _Code:
    """The scales or the minimums of Q5_K, each of whose halves starts at these bits."""
    low_bits, high_bits = ((np.array(starts)[:, None] + 8 * np.arange(4)).reshape(8, 1) for starts in (low, high))
    return _Code([(low_bits, 4), (high_bits, 2)], np.arange(64))


_INT8 = np.arange(256).astype(np.int8)
_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_Q5_K = _Code([_spread(48, 4, 32, 8, 32), _spread(16, 1, 32, 8, 32)], np.arange(32))
_Q6_K = _Code([_spread(0, 4, 64, 16, 16), _spread(128, 2, 32, 16, 16)], np.arange(-32, 32))
_IQ4_XS_SCALES = _Code([_spread(4, 4, 1, 8), _spread(2, 2, 1, 8)], np.arange(-32, 32))
_FORMATS = {
    0: _Format(1, 4, [_Float(0, FLOAT)]),
    1: _Format(1, 2, [_Float()]),
    2: _Format(32, 18, [_Float(), _Code([_spread(2, 4, 16, 1, 32)], np.arange(-8, 8))]),
    6: _Format(32, 22, [_Float(), _Code([_spread(6, 4, 16, 1, 32), _spread(2, 1, 1, 1, 32)], np.arange(-16, 16))]),
    8: _Format(32, 34, [_Float(), _Code([_spread(2, 8, 1, 1, 32)], _INT8)]),
    13: _Format(
        256, 176, [_Float(), _six_bits([32, 96], [36, 38]), _Q5_K], [_Float(2), _six_bits([64, 100], [68, 70])]
    ),
    14: _Format(256, 210, [_Float(208), _Code([_spread(192, 8, 1, 16)], _INT8), _Q6_K]),
    20: _Format(32, 18, [_Float(), _Code([_spread(2, 4, 16, 1, 32)], _NONLINEAR)]),
    23: _Format(256, 136, [_Float(), _IQ4_XS_SCALES, _Code([_spread(8, 4, 16, 8, 32)], _NONLINEAR)]),
    30: _Format(1, 2, [_Float(0, ir.DataType.BFLOAT16)]),
    42: _Format(64, 18, [_Float(), _Code([_spread(2, 2, 1, 1, 64)], np.arange(-1, 3))]),
}

GATHER_PACKED = Op(
    MICROSOFT,
    "GatherPacked",
    doc="""Gathers rows from a table in one of the block formats of GGUF files, and dequantizes them.

    `packed_type` is the format's number in ggml. These are covered: 0 (F32), 1 (F16), 30 (BF16), 2 (Q4_0), 6 (Q5_0),
    8 (Q8_0), 13 (Q5_K), 14 (Q6_K), 20 (IQ4_NL), 23 (IQ4_XS) and 42 (Q2_0). The IQ2 and IQ3 formats are refused: they
    index codebooks that are not in the model. The body keeps the table packed, and decodes the rows that are asked for.
    """,
    inputs=[
        Input("data", "uint8", "(rows, bytes of a row)."),
        Input("indices", "Tind", "One that is negative or too large gives row 0."),
    ],
    outputs=[Output("output", "T", "The shape of `indices`, then `K`.")],
    types={"Tind": ("int32", "int64"), "T": UP_TO_FLOAT},
    attributes=[
        Attribute("packed_type", int, required=True),
        Attribute("K", int, None, "The number of elements in a row: whole blocks.", required=True),
        Attribute("output_dtype", int, 16, "1 for float, 10 for float16, 16 for bfloat16."),
    ],
    examples=[
        Example(
            [np.arange(20, 74, dtype=np.uint8).reshape(3, 18), np.array([[2, 1, -1]])],
            {"packed_type": 2, "K": 32, "output_dtype": 1},
        )
    ],
)


def _format(node: Node, row_bytes: int | None) -> _Format:
    if node["packed_type"] not in _FORMATS:
        node.refuse(
            "packed_type", f"only {', '.join(map(str, _FORMATS))} are covered. Export the table in one of those"
        )
    found = _FORMATS[node["packed_type"]]
    blocks, rest = divmod(node["K"], found.elements)
    if rest or blocks < 1 or row_bytes not in (None, blocks * found.size):
        node.refuse("K", f"each row of data must be whole blocks of {found.elements} elements in {found.size} bytes")
    return found


def _output_type(node: Node) -> ir.DataType:
    one_of(node, "output_dtype", (1, 10, 16))
    return ir.DataType(node["output_dtype"])


@GATHER_PACKED.shapes
def _shapes(node: Node, data: TensorInfo, indices: TensorInfo) -> TensorInfo:
    return TensorInfo(_output_type(node), None if indices.shape is None else [*indices.shape, node["K"]])


@GATHER_PACKED.kernel
def _kernel(node: Node, data: Array, indices: Array) -> Array:
    found = _format(node, data.shape[1])
    blocks = data[np.where((indices >= 0) & (indices < len(data)), indices, 0)].reshape(-1, found.size)

    def product(fields: list[_Code | _Float]) -> Array:
        result = np.ones((), np.float32)
        for field in fields:
            if isinstance(field, _Float):
                stored = np.ascontiguousarray(blocks[:, field.offset :][:, : field.dtype.bitwidth // 8])
                result = result * stored.view(field.dtype.numpy()).astype(np.float32)[..., None]
            else:
                code = np.zeros((), np.int64)
                for starts, width in reversed(field.parts):
                    code = code << width | blocks[:, starts // 8] >> starts % 8 & 2**width - 1
                result = result * field.levels[code].astype(np.float32)
        return result

    values = product(found.factors) - product(found.minimum) if found.minimum else product(found.factors)
    return values.reshape(*indices.shape, node["K"]).astype(_output_type(node).numpy())


@GATHER_PACKED.body
def _body(b: Body, node: Node, data: ir.Value, indices: ir.Value) -> ir.Value:
    found, outer = _format(node, b.size(data, 1)), [0] * b.rank(indices)
    count = b.cast(b.scalar(b.dim(data, 0)), b.dtype(indices))
    rows = b.Gather(data, b.Where(is_within(b, indices, count), indices, 0))
    blocks = b.Reshape(b.cast(rows, INT32), [*outer, node["K"] // found.elements, found.size])

    def product(fields: list[_Code | _Float]) -> ir.Value:
        read = (_float(b, blocks, each) if isinstance(each, _Float) else _level(b, blocks, each) for each in fields)
        return functools.reduce(b.Mul, read)

    values = b.Sub(product(found.factors), product(found.minimum)) if found.minimum else product(found.factors)
    return b.cast(b.Reshape(values, [*outer, node["K"]]), _output_type(node))


def _number(b: Body, blocks: ir.Value, parts: list[_Bits]) -> ir.Value:
    """Joins bits by arithmetic, which more runtimes have than bitwise ops."""
    number = None
    for starts, width in reversed(parts):
        bits = b.Gather(blocks, starts // 8, axis=-1)
        if width < 8:
            bits = b.Mod(b.Div(bits, (2 ** (starts % 8)).astype(np.int32)), 2**width)
        number = b.Add(b.Mul(number, 2**width), bits) if number else bits
    assert number is not None
    return number


def _level(b: Body, blocks: ir.Value, code: _Code) -> ir.Value:
    return b.Gather(code.levels.astype(np.float32), _number(b, blocks, code.parts))


def _float(b: Body, blocks: ir.Value, field: _Float) -> ir.Value:
    """The sign and the exponent choose the least value that they allow, and a step. The mantissa counts the steps."""
    size, digits = field.dtype.bitwidth, field.dtype.mantissa_bitwidth

    def bits(start: int, end: int) -> ir.Value:
        cuts = [start, *range(start // 8 * 8 + 8, end, 8), end]
        parts = [(np.array([[8 * field.offset + cut]]), stop - cut) for cut, stop in itertools.pairwise(cuts)]
        return _number(b, blocks, parts)

    patterns = (np.arange(2 ** (size - digits))[:, None] << digits | [0, 1]).astype(f"u{size // 8}")
    with np.errstate(invalid="ignore"):
        least, following = patterns.view(field.dtype.numpy()).astype(np.float32).T
        steps = following - least
    head, mantissa = bits(digits, size), bits(0, digits)
    base = b.Gather(least, head)
    # The step from an infinity is NaN.
    return b.Where(b.Equal(mantissa, 0), base, b.Add(base, b.Mul(b.cast(mantissa, FLOAT), b.Gather(steps, head))))
