"""Parses whitespace-separated numbers block by block, and checks that each line is a row."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

# What C++ streams and NumPy print. Python's float() alone would also take "1_0".
_NUMBER = re.compile(rb"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan(?:\(\w*\))?)", re.IGNORECASE)
_PLAIN_CHARACTERS = b"0123456789+-.eEnaif \t\r\n"
_NEWLINE, _SPACE, _COMMA, _MINUS = b"\n ,-"
#: From this many values on, a loop over the lines costs less than listing where the words end.
_LONG_ROW = 200

Flags = NDArray[np.bool_]
Values = NDArray[np.float64]


class NotANumberError(Exception):
    def __init__(self, word: bytearray, line: int) -> None:
        self.word = word
        self.line = line


class RowLengthError(Exception):
    def __init__(self, length: int, line: int) -> None:
        self.length = length
        self.line = line


class RowParser:
    """Rewrites a block as a JSON array for simdjson, which is several times as fast as NumPy and as exact.

    Where the text is laid out as LBANN writes it, one kind of character becomes the commas, and JSON's grammar does
    most of the checking.
    """

    def __init__(self, width: int) -> None:
        """Each line must have `width` values, or none."""
        self._width = width
        self._line = 1
        self._in_open_line = 0
        # Kept from block to block, so that it stays in the cache.
        self._document = np.empty(0, np.uint8)
        try:
            import simdjson
        except ImportError:  # It has no wheels for the newest Pythons.
            self._json: Any = None
        else:
            self._json = simdjson.Parser()

    def parse(self, text: bytearray) -> Values:
        """Parses the next block, which ends in whitespace."""
        characters = np.frombuffer(text, np.uint8)
        values = None
        if self._width == 1:
            values = self._parse_column(text, characters == _NEWLINE)
        elif self._width >= _LONG_ROW:
            values = self._parse_long_rows(text, characters == _SPACE)
        return self._parse_any_layout(text, characters) if values is None else values

    def _parse_column(self, text: bytearray, newlines: Flags) -> Values | None:
        if self._in_open_line or not newlines[-1] or (values := self._parse_as_json(text, newlines)) is None:
            return None
        self._line += len(values)
        return values

    def _parse_long_rows(self, text: bytearray, spaces: Flags) -> Values | None:
        start, lines, length = 0, 0, self._in_open_line
        while (stop := text.find(b"\n", start)) >= 0:
            if not stop or not spaces[stop - 1] or length + np.count_nonzero(spaces[start:stop]) != self._width:
                return None
            start, lines, length = stop + 1, lines + 1, 0
        if (values := self._parse_as_json(text, spaces)) is not None:
            self._line += lines
            self._in_open_line += len(values) - lines * self._width
        return values

    def _parse_any_layout(self, text: bytearray, characters: NDArray[np.uint8]) -> Values:
        after_word, newlines = _after_words(characters), np.flatnonzero(characters == _NEWLINE)
        controls = np.count_nonzero(characters < _SPACE) - len(newlines)
        values = self._parse_as_json(text, after_word) if not controls or controls == text.count(b"\t") else None
        values = _parse_words(text, self._line) if values is None else values
        ends = np.searchsorted(np.flatnonzero(after_word), newlines, side="right")
        lengths = np.diff(ends, prepend=-self._in_open_line)
        (wrong,) = ((lengths != self._width) & (lengths != 0)).nonzero()
        if len(wrong):
            raise RowLengthError(lengths[wrong[0]], self._line + wrong[0])
        self._line += len(newlines)
        self._in_open_line += len(values) - int(lengths.sum())
        return values

    def _parse_as_json(self, text: bytearray, commas: Flags) -> Values | None:
        """None for anything that JSON spells differently, such as `nan` or `.5`. `commas` marks whitespace."""
        if self._json is None or b"[" in text or b"," in text:
            return None
        if len(self._document) < len(text) + 3:
            self._document = np.empty(2 * len(text) + 3, np.uint8)
        characters, document = np.frombuffer(text, np.uint8), self._document[: len(text) + 3]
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
    after_word = np.zeros_like(blank)
    np.greater(blank[1:], blank[:-1], out=after_word[1:])
    return after_word


def _with_negative_zeros(values: Values, characters: NDArray[np.uint8]) -> Values:
    """JSON reads "-0" as the integer 0."""
    ends = np.flatnonzero(_after_words(characters))
    zeros = np.flatnonzero(values == 0)
    # An index of -1 wraps around to the whitespace that ends the block.
    zeros = zeros[characters[ends[zeros] - 2] == _MINUS]
    zeros = zeros[characters[ends[zeros] - 3] <= _SPACE]
    values = values.copy()
    values[zeros] = -0.0
    return values


def _parse_words(text: bytearray, first_line: int) -> Values:
    if not text.translate(None, _PLAIN_CHARACTERS):
        try:
            return np.fromiter(map(float, text.split()), np.float64)
        except ValueError:
            pass
    values = []
    for number, line in enumerate(text.split(b"\n"), first_line):
        for word in line.split():
            if not _NUMBER.fullmatch(word):
                raise NotANumberError(word, number)
            values.append(float(word.partition(b"(")[0]))
    return np.array(values, np.float64)
