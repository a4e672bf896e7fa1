"""Parses a block of whitespace-separated numbers, and tells how many each line has."""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# What C++ streams and NumPy print. Python's float() alone would also take "1_0".
_NUMBER = re.compile(rb"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan(?:\(\w*\))?)", re.IGNORECASE)
_PLAIN_CHARACTERS = b"0123456789+-.eEnaif \t\r\n"
_NEWLINE, _SPACE, _COMMA, _MINUS = b"\n ,-"
#: Counting the words line by line beats listing them all, where lines are longer than this.
_LONG_LINE_BYTES = 1000

Flags = NDArray[np.bool_]


class NotANumberError(Exception):
    def __init__(self, word: bytes, lines_before: int) -> None:
        self.word = word
        self.lines_before = lines_before


class Block(NamedTuple):
    values: NDArray[np.float64]
    #: How many of the values each line has. The last entry counts those after the last newline.
    line_lengths: NDArray[np.intp]


class NumberParser:
    """Rewrites a block as a JSON array for simdjson, which is several times as fast as NumPy and as exact."""

    def __init__(self, *, expect_column: bool) -> None:
        """`expect_column` says that one value a line is likely, as LBANN writes all but a layer's matrix."""
        self._expect_column = expect_column
        try:
            import simdjson
        except ImportError:  # It has no wheels for the newest Pythons.
            self._json: Any = None
        else:
            self._json = simdjson.Parser()

    def parse(self, text: bytes) -> Block:
        """Parses text that ends in whitespace."""
        characters = np.frombuffer(text, np.uint8)
        # With commas for the newlines, JSON's own grammar demands one value a line.
        is_column = self._expect_column and text.endswith(b"\n")
        if is_column and (values := self._parse_as_json(text, characters == _NEWLINE)) is not None:
            lengths = np.ones(len(values) + 1, np.intp)
            lengths[-1] = 0
            return Block(values, lengths)
        after_word, controls = _after_words(characters), np.flatnonzero(characters < _SPACE)
        newlines = controls[characters[controls] == _NEWLINE]
        is_plain = len(controls) == len(newlines) or len(controls) == len(newlines) + text.count(b"\t")
        values = self._parse_as_json(text, after_word) if is_plain else None
        return Block(_parse_words(text) if values is None else values, _line_lengths(newlines, after_word))

    def _parse_as_json(self, text: bytes, commas: Flags) -> NDArray[np.float64] | None:
        """None for anything that JSON spells differently, such as `nan` or `.5`. `commas` marks whitespace."""
        if self._json is None or b"[" in text or b"," in text:
            return None
        characters, document = np.frombuffer(text, np.uint8), np.empty(len(text) + 3, np.uint8)
        document.data[:1], document.data[-2:] = b"[", b"1]"
        # With arithmetic, because masked assignment is ten times slower.
        body = np.multiply(commas.view(np.uint8), _COMMA, out=document[1:-2])
        np.maximum(body, characters, out=body)
        try:
            values = np.frombuffer(self._json.parse(document.data).as_buffer(of_type="d"), np.float64)[:-1]
        except (ValueError, TypeError, RuntimeError):
            return None
        return _with_negative_zeros(values, characters) if (values == 0).any() else values


def _after_words(characters: NDArray[np.uint8]) -> Flags:
    """Marks the character that follows each word."""
    blank = characters <= _SPACE
    after_word = np.empty_like(blank)
    after_word[0] = False
    np.greater(blank[1:], blank[:-1], out=after_word[1:])
    return after_word


def _line_lengths(newlines: NDArray[np.intp], after_word: Flags) -> NDArray[np.intp]:
    if len(after_word) > _LONG_LINE_BYTES * len(newlines):
        starts = [0, *(newlines + 1).tolist(), len(after_word)]
        return np.array([np.count_nonzero(after_word[a:b]) for a, b in itertools.pairwise(starts)], np.intp)
    ends = np.flatnonzero(after_word)
    return np.diff(np.searchsorted(ends, newlines, side="right"), prepend=0, append=len(ends))


def _with_negative_zeros(values: NDArray[np.float64], characters: NDArray[np.uint8]) -> NDArray[np.float64]:
    """JSON reads "-0" as the integer 0."""
    ends = np.flatnonzero(_after_words(characters))
    zeros = np.flatnonzero(values == 0)
    # An index of -1 wraps around to the whitespace that ends the block.
    zeros = zeros[characters[ends[zeros] - 2] == _MINUS]
    zeros = zeros[characters[ends[zeros] - 3] <= _SPACE]
    values = values.copy()
    values[zeros] = -0.0
    return values


def _parse_words(text: bytes) -> NDArray[np.float64]:
    if not text.translate(None, _PLAIN_CHARACTERS):
        try:
            return np.fromiter(map(float, text.split()), np.float64)
        except ValueError:
            pass
    values = []
    for lines_before, line in enumerate(text.split(b"\n")):
        for word in line.split():
            if not _NUMBER.fullmatch(word):
                raise NotANumberError(word, lines_before)
            values.append(float(word.partition(b"(")[0]))
    return np.array(values, np.float64)
