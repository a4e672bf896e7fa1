"""Ops that treat each string by itself."""

import string
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.quantized.broadcasting import broadcast_shape
from onnxferry.ops.builtin.strings.common import CONTRIB, each, texts
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_UPPER = str.maketrans(string.ascii_lowercase, string.ascii_uppercase)
_CAPITALS = [(0x41, 0x5A), (0xC0, 0xD6), (0xD8, 0xDE), (0x410, 0x42F)]
_CAPITALS += [(0x399, 0x39D), (0x39F, 0x3A0), (0x1F08, 0x1F68)]
_LOWER = {code: code + 32 for first, last in _CAPITALS for code in range(first, last + 1)}
_SAMPLE = texts(" Café ", "ÉTÉ", "")


def _unary(name: str, doc: str, function: Callable[[str], Any], expected: Array) -> Op:
    op = Op(
        CONTRIB,
        name,
        doc=doc,
        inputs=[Input("input", "string")],
        outputs=[Output("output", "string" if expected.dtype == object else "int64")],
        examples=[Example([_SAMPLE], outputs=[expected])],
    )
    op.shapes(lambda node, x: TensorInfo(None, x.shape))
    op.kernel(lambda node, x: each(function, x, expected.dtype.type))
    return op


_NO_BODY = "\n\nIt has no body, since what StringNormalizer does to other letters depends on the runtime's locale."
UPPER = _unary(
    "StringUpper",
    "Turns the ASCII letters of each string to upper case." + _NO_BODY,
    lambda text: text.translate(_UPPER),
    texts(" CAFé ", "ÉTÉ", ""),
)
LOWER = _unary(
    "StringLower",
    "Turns to lower case the letters that onnxruntime-extensions does: those of ASCII and Latin-1, Cyrillic U+0410 to "
    "U+042F, and a part of Greek." + _NO_BODY,
    lambda text: text.translate(_LOWER),
    texts(" café ", "été", ""),
)
STRIP = _unary(
    "StringStrip",
    "Takes ASCII white space off both ends of each string. A string of nothing else stays as it is.",
    lambda text: text.strip(string.whitespace) or text,
    texts("Café", "ÉTÉ", ""),
)
LENGTH = _unary("StringLength", "Counts the code points of each string.", len, np.array([6, 3, 0], np.int64))
EQUAL = Op(
    CONTRIB,
    "StringEqual",
    doc="Compares two tensors of strings, with broadcasting. The body needs opset 19.",
    inputs=[Input("x", "string"), Input("y", "string")],
    outputs=[Output("z", "bool")],
    attributes=[Attribute("incompatible_shape_error", int, 1, "Left by tf2onnx. Shapes must broadcast all the same.")],
    examples=[Example([texts(["a", "b"], ["b", "b"]), texts("a", "b")], outputs=[np.array([[1, 1], [0, 1]], bool)])],
)
CONCAT = Op(
    CONTRIB,
    "StringConcat",
    doc="Appends each string of one tensor to the matching string of another. The body needs opset 20.",
    inputs=[Input("left", "string"), Input("right", "string")],
    outputs=[Output("output", "string")],
    examples=[Example([texts("a", ""), texts("b", "é")], outputs=[texts("ab", "é")])],
)


@EQUAL.shapes
@CONCAT.shapes
def _pair_shapes(node: Node, x: TensorInfo, y: TensorInfo) -> TensorInfo:
    return TensorInfo(None, broadcast_shape(x.shape, y.shape))


@EQUAL.kernel
def _equal_kernel(node: Node, x: Array, y: Array) -> Array:
    return np.asarray(x == y, bool)


@EQUAL.body
def _equal_body(b: Body, node: Node, x: ir.Value, y: ir.Value) -> ir.Value:
    b.require(19)
    return b.Equal(x, y)


@CONCAT.kernel
def _concat_kernel(node: Node, x: Array, y: Array) -> Array:
    return np.asarray(x + y, object)


@CONCAT.body
def _concat_body(b: Body, node: Node, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.StringConcat(x, y)
