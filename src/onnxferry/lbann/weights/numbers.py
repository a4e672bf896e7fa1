"""Parses a block of whitespace-separated numbers, and tells where its lines end."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# What C++ streams and NumPy print. Python's float() alone would also take "1_0".
_NUMBER = re.compile(rb"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan(?:\(\w*\))?)", re.IGNORECASE)
_PLAIN_CHARACTERS = b"0123456789+-.eEnaif \t\r\n"
_NEWLINE, _SPACE, _COMMA, _MINUS = b"\n ,-"

Flags = NDArray[np.bool_]


class NotANumberError(Exception):
    def __init__(self, word: bytes, lines_before: int) -> None:
        self.word = word
        self.lines_before = lines_before


class Block(NamedTuple):
    values: NDArray[np.float64]
    #: For each newline, how many of the values come before it.
    line_ends: NDArray[np.intp]


class NumberParser:
    """Rewrites a block as a JSON array for simdjson, which is several times as fast as NumPy and as exact."""

    def __init__(self) -> None:
        try:
            import simdjson
        except ImportError:  # It has no wheels for the newest Pythons.
            self._json: Any = None
        else:
            self._json = simdjson.Parser()

    def parse(self, text: bytes) -> Block:
        """Parses text that ends in whitespace."""
        characters = np.frombuffer(text, np.uint8)
        blank = characters <= _SPACE
        after_word = np.zeros_like(blank)
        np.greater(blank[1:], blank[:-1], out=after_word[1:])
        newlines = np.flatnonzero(characters == _NEWLINE)
        controls = np.count_nonzero(characters < _SPACE) - len(newlines)
        is_plain = not controls or controls == text.count(b"\t")
        values = None
        if self._json and is_plain and b"[" not in text and b"," not in text:
            values = self._parse_as_json(characters, after_word)
        return Block(_parse_words(text) if values is None else values, _words_before(newlines, after_word))

    def _parse_as_json(self, characters: NDArray[np.uint8], after_word: Flags) -> NDArray[np.float64] | None:
        """None for anything that JSON spells differently, such as `nan` or `.5`."""
        document = np.empty(len(characters) + 3, np.uint8)
        document.data[:1], document.data[-2:] = b"[", b"1]"
        # Puts a comma after each word, with arithmetic because masked assignment is ten times slower.
        body = np.multiply(after_word.view(np.uint8), _COMMA, out=document[1:-2])
        np.maximum(body, characters, out=body)
        try:
            values = np.frombuffer(self._json.parse(document.data).as_buffer(of_type="d"), np.float64)[:-1]
        except (ValueError, TypeError, RuntimeError):
            return None
        return _with_negative_zeros(values, characters, after_word) if (values == 0).any() else values


def _words_before(newlines: NDArray[np.intp], after_word: Flags) -> NDArray[np.intp]:
    # Most weights are a single column. There a word and a space precede each newline, so nothing need be searched.
    if 0 < len(newlines) == np.count_nonzero(after_word) and newlines[0] and after_word.take(newlines - 1).all():
        return np.arange(1, len(newlines) + 1)
    return np.searchsorted(np.flatnonzero(after_word), newlines, side="right")


def _with_negative_zeros(
    values: NDArray[np.float64], characters: NDArray[np.uint8], after_word: Flags
) -> NDArray[np.float64]:
    """JSON reads "-0" as the integer 0."""
    ends = np.flatnonzero(after_word)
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
