"""Strings. TensorFlow works on bytes and ONNX on UTF-8, so an op that could cut a character in two is refused."""

import re
import string
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxferry.graph.expressions import to_sparse
from onnxferry.ops.builtin.strings.common import CONTRIB
from onnxferry.ops.builtin.strings.split_join import pieces
from onnxferry.ops.definition import FormError
from onnxferry.tensorflow.from_tf.builder import BOOL, INT64, STRING, TfBuilder, element_type
from onnxferry.tensorflow.from_tf.custom_nodes import custom_node
from onnxferry.tensorflow.from_tf.registry import converts
from onnxferry.tensorflow.library import tf

# One set of characters in brackets, which is not negated and names no class.
_CHARACTER_SET = re.compile(r"\[(?!\^)(\\\W|[^\\\[\]])+\]")


def _replaced(b: TfBuilder, x: ir.Value, pairs: Iterable[tuple[str, str]]) -> ir.Value:
    """Replaces each first text by the second."""
    texts = b.reshape(x, -1)
    for old, new in pairs:
        texts = _joined(b, *pieces(b, texts, old), new)
    return b.reshape(texts, b.sizes(x))


def _joined(b: TfBuilder, table: ir.Value, in_use: ir.Value, separator: str) -> ir.Value:
    table = b.StringConcat(b.Where(in_use, b.constant(separator), b.zero(STRING)), later := table)

    def append(index: ir.Value, joined: ir.Value) -> list[ir.Value]:
        return [b.StringConcat(joined, b.Gather(table, b.Add(index, 1), axis=1))]

    return b.loop(b.scalar(b.Sub(b.dim(later, 1), 1)), [b.Gather(later, np.int64(0), axis=1)], append)[0]


def _text(b: TfBuilder, value: ir.Value, what: str) -> str:
    data = b.fixed(value, what)
    try:
        return str(data.decode())
    except UnicodeDecodeError:
        b.refuse(f"its {what} is not UTF-8.")


def _split_at_any(b: TfBuilder, x: ir.Value, marks: str, skip_empty: bool) -> list[ir.Value]:
    table, in_use = pieces(b, _replaced(b, x, [(mark, marks[0]) for mark in marks[1:]]), marks[0])
    is_empty = b.Equal(table if skip_empty else b.Unsqueeze(x, axes=[1]), b.zero(STRING))
    return to_sparse(b, table, b.And(in_use, b.Not(is_empty)))


@converts("StringSplit")
def split_at_bytes(b: TfBuilder, x: ir.Value, delimiter: ir.Value, *, skip_empty: bool) -> list[ir.Value]:
    marks = _text(b, delimiter, "delimiter")
    if not marks or not marks.isascii():
        b.refuse("this split could cut a character in two, which ONNX's strings do not allow.")
    return _split_at_any(b, x, marks, skip_empty)


@converts("StringSplitV2")
def split(b: TfBuilder, x: ir.Value, separator: ir.Value, *, maxsplit: int) -> list[ir.Value]:
    if text := _text(b, separator, "separator"):
        return to_sparse(b, *pieces(b, x, text, maxsplit if maxsplit > 0 else None))
    if maxsplit > 0:
        b.refuse("a split at white space is converted only without maxsplit.")
    return _split_at_any(b, x, string.whitespace, skip_empty=True)


@converts("StringLower StringUpper")
def change_case(b: TfBuilder, x: ir.Value) -> ir.Value:
    """What StringNormalizer does to letters beyond ASCII depends on the runtime's locale."""
    letters = string.ascii_uppercase if b.source.type == "StringLower" else string.ascii_lowercase
    return _replaced(b, x, [(letter, letter.swapcase()) for letter in letters])


@converts("StaticRegexReplace")
def replace_matches(b: TfBuilder, x: ir.Value, *, pattern: str, rewrite: str) -> ir.Value:
    if "\\" not in rewrite and pattern and re.escape(pattern).replace("\\ ", " ") == pattern:
        return _replaced(b, x, [(pattern, rewrite)])
    if "\\" not in rewrite and pattern.isascii() and _CHARACTER_SET.fullmatch(pattern):
        characters = [chr(code) for code in range(1, 128)]
        matches = tf.strings.regex_full_match(characters, pattern).numpy()
        marks = [character for character, is_match in zip(characters, matches, strict=True) if is_match]
        if len(rewrite) == 1 or not set(marks) & set(rewrite):
            return _replaced(b, x, [(mark, rewrite) for mark in marks])
    raise FormError(
        "ONNX cannot replace the matches of a pattern, other than plain text or one set of ASCII characters."
    )


@converts("StaticRegexFullMatch")
def matches(b: TfBuilder, x: ir.Value, *, pattern: str) -> ir.Value:
    return b.RegexFullMatch(x, pattern=pattern)


@converts("StringJoin")
def join(b: TfBuilder, parts: list[ir.Value], *, separator: str) -> ir.Value:
    result = parts[0]
    for part in parts[1:]:
        result = b.StringConcat(b.StringConcat(result, b.constant(separator)) if separator else result, part)
    return result


@converts("ReduceJoin")
def join_along(b: TfBuilder, x: ir.Value, axis: ir.Value, *, keep_dims: bool, separator: str) -> ir.Value:
    axes = b.axes(axis, x)
    kept = [each for each in range(b.rank(x)) if each not in axes]
    # The first of the axes runs fastest.
    table = b.reshape(b.transpose(x, [*kept, *axes[::-1]]), b.product(b.sizes(x, kept)), b.product(b.sizes(x, axes)))
    table.shape = ir.Shape([None, None])
    (joined,) = custom_node(b, CONTRIB, "StringJoin", [table, b.constant([separator]), b.ints(1)])
    joined = b.reshape(joined, b.sizes(x, kept))
    return b.Unsqueeze(joined, axes=axes) if keep_dims else joined


@converts("AsString")
def to_text(b: TfBuilder, x: ir.Value) -> ir.Value:
    if b.is_float(x):
        b.refuse("ONNX leaves open how a float is written.")
    if x.dtype == BOOL:
        return b.Where(x, b.constant("true"), b.constant("false"))
    text = b.Cast(x, to=STRING)
    if x.dtype != ir.DataType.UINT64:
        text.meta["digits_of"] = x
    return text


@converts("StringToNumber")
def to_number(b: TfBuilder, x: ir.Value) -> ir.Value:
    dtype = element_type(b.source.outputs[0].dtype)
    return b.cast(x, dtype if dtype.is_floating_point() or dtype.bitwidth == 64 else INT64)
