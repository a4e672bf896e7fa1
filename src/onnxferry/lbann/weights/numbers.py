"""Parses a block of whitespace-separated numbers, and tells where its lines end."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# What C++ streams and NumPy print. Python's float() alone would also take "1_0".
_NUMBER = re.compile(rb"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan(?:\(\w*\))?)", re.IGNORECASE)
_PLAIN_CHARACTERS = b"0123456789+-.eEnaif \t\r\n"
_TAB, _NEWLINE, _RETURN, _SPACE, _COMMA, _MINUS = b"\t\n\r ,-"
#: Up to this many lines of a block are looked at one by one, which beats the passes over the whole block.
_FEW_LINES = 24

Flags = NDArray[np.bool_]


class NotANumberError(Exception):
    def __init__(self, word: bytes, lines_before: int) -> None:
        self.word = word
        self.lines_before = lines_before


class Block(NamedTuple):
    values: NDArray[np.float64]
    #: How many newlines the block has.
    lines: int
    #: For each newline, how many of the values come before it. None if each value ends a line.
    line_ends: NDArray[np.int64] | None


class NumberParser:
    """Rewrites a block as a JSON array for simdjson, which is several times as fast as NumPy and as exact.

    The passes over a block share two buffers, so that they stay in the cache.
    """

    def __init__(self) -> None:
        try:
            import simdjson
        except ImportError:  # It has no wheels for the newest Pythons.
            self._json: Any = None
        else:
            self._json = simdjson.Parser()
        self._after_word = np.empty(0, np.bool_)
        self._scratch = np.empty(0, np.uint8)

    def parse(self, text: bytes, *, expect_column: bool) -> Block:
        """Parses text that ends in whitespace. `expect_column` tries a shortcut for one value a line."""
        characters = np.frombuffer(text, np.uint8)
        if len(text) > len(self._after_word):
            self._after_word, self._scratch = np.zeros(len(text), np.bool_), np.empty(len(text) + 3, np.uint8)
        after_word, flags = self._after_word[: len(text)], self._scratch[: len(text)].view(np.bool_)

        blank = np.less_equal(characters, _SPACE, out=flags)
        np.greater(blank[1:], blank[:-1], out=after_word[1:])
        controls = int(np.count_nonzero(np.less(characters, _SPACE, out=flags)))
        line_ends: NDArray[np.int64] | None
        if controls <= _FEW_LINES:
            lines, line_ends = _few_line_ends(text, after_word)
        else:
            lines, line_ends = _many_line_ends(np.equal(characters, _NEWLINE, out=flags), after_word, expect_column)
        for whitespace in (_RETURN, _TAB):
            if controls > lines:
                controls -= int(np.count_nonzero(np.equal(characters, whitespace, out=flags)))

        plain = self._json and controls == lines and b"[" not in text and b"," not in text
        values = self._parse_as_json(characters, after_word) if plain else None
        return Block(_parse_words(text) if values is None else values, lines, line_ends)

    def _parse_as_json(self, characters: NDArray[np.uint8], after_word: Flags) -> NDArray[np.float64] | None:
        """None for anything that JSON spells differently, such as `nan` or `.5`."""
        document = self._scratch[: len(characters) + 3].data
        document[:1], document[-2:] = b"[", b"1]"
        # Puts a comma after each word, with arithmetic because masked assignment is ten times slower.
        body = np.multiply(after_word.view(np.uint8), _COMMA, out=self._scratch[1 : len(characters) + 1])
        np.maximum(body, characters, out=body)
        try:
            values = np.frombuffer(self._json.parse(document).as_buffer(of_type="d"), np.float64)[:-1]
        except (ValueError, TypeError, RuntimeError):
            return None
        return _with_negative_zeros(values, characters, after_word) if (values == 0).any() else values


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


def _few_line_ends(text: bytes, after_word: Flags) -> tuple[int, NDArray[np.int64]]:
    ends = []
    start = count = 0
    while stop := text.find(b"\n", start) + 1:
        count += int(np.count_nonzero(after_word[start:stop]))
        ends.append(count)
        start = stop
    return len(ends), np.array(ends, np.int64)


def _many_line_ends(newline: Flags, after_word: Flags, expect_column: bool) -> tuple[int, NDArray[np.int64] | None]:
    """Counts 64 characters at a time, as a cumulative sum over all of them is slow."""
    words = _packed(after_word)
    if expect_column:
        newlines = _packed(newline)
        # The places of each newline and of the character before it.
        near = newlines | newlines >> 1
        near[:-1] |= newlines[1:] << 63
        if not (words & ~near).any():
            return int(np.count_nonzero(newline)), None
    positions = np.flatnonzero(newline)
    totals = np.cumsum(np.bitwise_count(words), dtype=np.int64)
    later = words[positions >> 6] >> (positions & 63).astype(np.uint64) >> 1
    return len(positions), totals[positions >> 6] - np.bitwise_count(later)


def _packed(flags: Flags) -> NDArray[np.uint64]:
    packed = np.zeros(len(flags) // 64 + 1, "<u8")
    bits = np.packbits(flags, bitorder="little")
    packed.view(np.uint8)[: len(bits)] = bits
    return packed
