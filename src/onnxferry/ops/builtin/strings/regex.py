"""Ops whose patterns are RE2's. Python's own `re` reads many of them differently, so the kernels use RE2 itself."""

import re
from typing import Any

import numpy as np

from onnxferry.data import Array
from onnxferry.ops.builtin.common import same_shape
from onnxferry.ops.builtin.strings.common import CONTRIB, decoded, each, only, texts
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output, TensorInfo

REPLACE = Op(
    CONTRIB,
    "StringRegexReplace",
    doc="Replaces the matches of a regular expression in each string.",
    inputs=[
        Input("input", "string"),
        Input("pattern", "string", "One string, in RE2's syntax."),
        Input("rewrite", "string", r"One string. `\0` is the match, `\1` to `\9` its groups, and `\\` a backslash."),
    ],
    outputs=[Output("output", "string")],
    attributes=[Attribute("global_replace", int, 1, "0 replaces only the first match.")],
    examples=[Example([texts("a, b!", "c"), texts("([[:punct:]])"), texts(r" \1")], outputs=[texts("a , b !", "c")])],
)
SPLIT = Op(
    CONTRIB,
    "StringRegexSplitWithOffsets",
    doc="Splits each string at the matches of a regular expression, and says where each token lies.",
    inputs=[
        Input("input", "string", "[strings]."),
        Input("pattern", "string", "One string, in RE2's syntax. Its first group is the delimiter."),
        Input("keep_pattern", "string", "At most one string. A delimiter that it matches in full is a token too."),
    ],
    outputs=[
        Output("tokens", "string", "[tokens]. None is empty."),
        Output("begin_offsets", "int64", "[tokens], in bytes from the start of the token's string."),
        Output("end_offsets", "int64", "[tokens]."),
        Output("row_offsets", "int64", "[strings + 1]: how many tokens come before each string, then how many in all."),
    ],
    examples=[
        Example(
            [texts("é, b"), texts(r"(\s|,)"), texts(",")],
            outputs=[texts("é", ",", "b"), np.array([0, 2, 4]), np.array([2, 3, 5]), np.array([0, 3])],
        )
    ],
)


def _compiled(node: Node, name: str, pattern: Array) -> Any:
    import re2

    text, options = only(node, name, pattern), re2.Options()
    options.log_errors = False
    if not text:
        node.refuse(name, "it must not be empty")
    try:
        return re2.compile(text.encode(), options)
    except re2.error as error:
        node.refuse(name, f"RE2 cannot read {text!r}: {error.args[0].decode(errors='replace')}")


REPLACE.shapes(same_shape)


@REPLACE.kernel
def _replace_kernel(node: Node, x: Array, pattern: Array, rewrite: Array) -> Array:
    expression = _compiled(node, "pattern", pattern)
    # Plain text at the even places, and what follows a backslash at the odd ones.
    template = re.split(rb"(?s)\\(.?)", only(node, "rewrite", rewrite).encode())
    if any(mark != b"\\" and not (mark.isdigit() and int(mark) <= expression.groups) for mark in template[1::2]):
        node.refuse("rewrite", "a backslash must be followed by another, or by the number of a group of the pattern")

    def replaced(text: str) -> str:
        data, result, place, last_end = text.encode(), bytearray(), 0, -1
        while place <= len(data) and (match := expression.search(data, place)):
            if match.end() == last_end:
                # An empty match right after another match does not count: step over one character.
                width = len(data[place : place + 4].decode(errors="ignore")[:1].encode()) or 1
                result += data[place : place + width]
                place += width
                continue
            result += data[place : match.start()]
            for number, part in enumerate(template):
                result += (match.group(int(part)) or b"") if number % 2 and part.isdigit() else part
            place = last_end = match.end()
            if not node["global_replace"]:
                break
        return decoded(node, "pattern", bytes(result) + data[place:])

    return each(replaced, x)


@SPLIT.shapes
def _split_shapes(node: Node, x: TensorInfo, *others: TensorInfo) -> list[TensorInfo]:
    count = x.dim(0)
    return [*[TensorInfo(None, [None])] * 3, TensorInfo(None, [count + 1 if isinstance(count, int) else None])]


@SPLIT.kernel
def _split_kernel(node: Node, x: Array, pattern: Array, keep_pattern: Array) -> list[Array]:
    if x.ndim != 1:
        node.refuse("input", f"it must have one axis, not {x.ndim}")
    expression = _compiled(node, "pattern", pattern)
    keep = _compiled(node, "keep_pattern", keep_pattern) if any(keep_pattern.ravel()) else None
    if not expression.groups:
        node.refuse("pattern", "it must have a group, which is the delimiter")
    tokens: list[str] = []
    spans: list[tuple[int, int]] = []
    rows = [0]
    for data in (text.encode() for text in x):
        found, place = [], 0
        while match := expression.search(data[place:]):
            if not match.group(1):
                node.refuse("pattern", "its first group matched no text")
            found.append((place, place + match.start(1)))
            if keep is not None and keep.fullmatch(match.group(1)):
                found.append((place + match.start(1), place + match.end(1)))
            place += match.end()
        found = [(begin, end) for begin, end in [*found, (place, len(data))] if begin < end]
        tokens += [decoded(node, "pattern", data[begin:end]) for begin, end in found]
        spans += found
        rows.append(len(spans))
    return [texts(*tokens), *np.array(spans, np.int64).reshape(-1, 2).T.copy(), np.array(rows, np.int64)]
