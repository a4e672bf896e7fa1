"""StringSplit and StringJoin."""

import re

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import to_sparse
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.strings.common import CONTRIB, decoded, only, texts
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

_LONGEST_UNROLLED = 32

SPLIT = Op(
    CONTRIB,
    "StringSplit",
    doc="""Splits each string into words, and gives them as a sparse matrix with a row for each string.

    An empty string has no words. The body needs opset 20, and covers a constant separator of one ASCII character.

    This is what onnxruntime-extensions and `tf.compat.v1.string_split` compute. tf2onnx writes the same op for
    `tf.strings.split`, which differs: it gives an empty string one word, takes the separator as a whole, and splits at
    white space if it has none. The model does not tell which was meant.
    """,
    inputs=[
        Input("input", "string", "[strings]."),
        Input("separator", "string", "One string, each byte of which separates. If empty, each byte is a word."),
        Input("skip_empty", "bool", "One value: whether to leave empty words out."),
    ],
    outputs=[
        Output("indices", "int64", "[words, 2]: the string of each word, and its place there."),
        Output("values", "string", "[words]."),
        Output("shape", "int64", "The number of strings, and the most words that one has."),
    ],
    examples=[
        Example(
            [texts("a  b", "", "c"), texts(" "), np.array([True])],
            constants=["separator"],
            outputs=[np.array([[0, 0], [0, 1], [2, 0]]), texts("a", "b", "c"), np.array([3, 2])],
        )
    ],
)
JOIN = Op(
    CONTRIB,
    "StringJoin",
    doc=f"""Joins strings along an axis, with a separator between them.

    The body needs opset 20 and a constant axis. It is a Loop unless the model fixes the size of that axis at
    {_LONGEST_UNROLLED} or less.
    """,
    inputs=[
        Input("input", "string"),
        Input("separator", "string", "One string."),
        Input("axis", "int64", "One number. A negative one counts from the end."),
    ],
    outputs=[Output("output", "string", "Shaped as the input without that axis, or [1] if no axis would be left.")],
    attributes=[
        Attribute(name, kind, None, "Left by tf2onnx, and not read.")
        for name, kind in [("N", int), ("keep_dims", int), ("separator", str)]
    ],
    examples=[
        Example(
            [texts(["a", "b"], ["c", ""]), texts(", "), np.array([0])],
            constants=["axis"],
            outputs=[texts("a, c", "b, ")],
        )
    ],
)


@SPLIT.shapes
def _split_shapes(node: Node, *inputs: TensorInfo) -> list[TensorInfo]:
    return [TensorInfo(None, [None, 2]), TensorInfo(None, [None]), TensorInfo(None, [2])]


@SPLIT.kernel
def _split_kernel(node: Node, x: Array, separator: Array, skip_empty: Array) -> list[Array]:
    if x.ndim != 1:
        node.refuse("input", f"it must have one axis, not {x.ndim}")
    marks, skips = only(node, "separator", separator).encode(), only(node, "skip_empty", skip_empty)
    rows = []
    for data in (text.encode() for text in x):
        words = re.split(b"[%s]" % re.escape(marks), data) if marks else [bytes([byte]) for byte in data]
        rows.append([decoded(node, "separator", word) for word in words if data and (word or not skips)])
    indices = np.array([(row, place) for row, words in enumerate(rows) for place in range(len(words))], np.int64)
    shape = np.array([len(rows), max(map(len, rows), default=0)], np.int64)
    return [indices.reshape(-1, 2), texts(*(word for words in rows for word in words)), shape]


def pieces(b: Body, x: ir.Value, separator: str, most_cuts: int | None = None) -> tuple[ir.Value, ir.Value]:
    """A table of the pieces of each string of a vector, and which of its entries are in use."""
    # One more string keeps the table from being empty, which runtimes handle differently.
    padded = b.Concat(x, b.Constant(value_strings=["-"]), axis=0)
    table, counts = b.outputs("StringSplit", 2, padded, delimiter=separator, maxsplit=most_cuts)
    table, counts = b.Slice(table, [0], [-1]), b.Max(b.Slice(counts, [0], [-1]), 1)
    return table, b.Less(b.count_to(b.dim(table, 1)), b.Unsqueeze(counts, axes=[1]))


@SPLIT.body
def _split_body(b: Body, node: Node, x: ir.Value, separator: ir.Value, skip_empty: ir.Value) -> list[ir.Value]:
    fixed = b.value(separator)
    if fixed is None or len((mark := only(node, "separator", fixed)).encode()) != 1:
        node.refuse("separator", "standard ops cover only a constant separator of one ASCII character")
    nothing = b.Constant(value_string="")
    words, in_use = pieces(b, x, mark)
    is_empty = b.Or(b.Unsqueeze(b.Equal(x, nothing), axes=[1]), b.And(b.Equal(words, nothing), b.scalar(skip_empty)))
    return to_sparse(b, words, b.And(in_use, b.Not(is_empty)))


def _axis(node: Node, axis: Array, rank: int) -> int:
    number = int(only(node, "axis", axis))
    if rank and not -rank <= number < rank:
        node.refuse("axis", f"it is {number}, but the input has rank {rank}")
    return number % rank if rank else 0


@JOIN.shapes
def _join_shapes(node: Node, x: TensorInfo, separator: TensorInfo, axis: TensorInfo) -> TensorInfo:
    if x.shape is None or len(x.shape) < 2:
        return x.with_shape(None if x.shape is None else [1])
    if axis.value is None:
        return x.with_shape([None] * (len(x.shape) - 1))
    joined = _axis(node, axis.value, len(x.shape))
    return x.with_shape([size for place, size in enumerate(x.shape) if place != joined])


@JOIN.kernel
def _join_kernel(node: Node, x: Array, separator: Array, axis: Array) -> Array:
    rows = np.atleast_2d(np.moveaxis(np.atleast_1d(x), _axis(node, axis, x.ndim), -1))
    between = only(node, "separator", separator)
    return texts(*(between.join(rows[place]) for place in np.ndindex(*rows.shape[:-1]))).reshape(rows.shape[:-1])


@JOIN.body
def _join_body(b: Body, node: Node, x: ir.Value, separator: ir.Value, axis: ir.Value) -> ir.Value:
    fixed = b.value(axis)
    if fixed is None:
        node.refuse("axis", "standard ops cover only a constant axis")
    along, separator = _axis(node, fixed, b.rank(x)), b.Reshape(separator, [])
    if b.rank(x) < 2:
        x = b.Unsqueeze(x, axes=list(range(b.rank(x), 2)))
    # ONNX Runtime's Gather loses strings unless it gathers along the last axis.
    others = [other for other in range(b.rank(x)) if other != along]
    x = b.Transpose(x, perm=[*others, along])
    size = b.size(x, -1)
    if size and size <= _LONGEST_UNROLLED:
        result = b.Gather(x, np.int64(0), axis=-1)
        for place in range(1, size):
            result = b.StringConcat(b.StringConcat(result, separator), b.Gather(x, np.int64(place), axis=-1))
        return result

    def append(place: ir.Value, joined: ir.Value, between: ir.Value) -> list[ir.Value]:
        return [b.StringConcat(b.StringConcat(joined, between), b.Gather(x, place, axis=-1)), separator]

    nothing = b.Constant(value_string="")
    start = b.Expand(nothing, b.ints(*(b.dim(x, other) for other in range(len(others)))))
    return b.loop(b.scalar(b.dim(x, -1)), [start, nothing], append)[0]
