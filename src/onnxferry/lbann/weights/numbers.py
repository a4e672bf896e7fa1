"""Parses a block of whitespace-separated numbers, and tells where its lines end."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# What C++ streams and NumPy print. Python's float() alone would also take "1_0".
_NUMBER = re.compile(rb"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan(?:\(\w*\))?)", re.IGNORECASE)
_PLAIN_CHARACTERS = b"0123456789+-.eEnaif \t\r\n"
_SPACE, _NEWLINE, _COMMA = b" \n,"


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
    """Rewrites a block as a JSON array for simdjson, which is several times as fast as NumPy and as exact."""

    def __init__(self) -> None:
        try:
            import simdjson
        except ImportError:  # It has no wheels for the newest Pythons.
            self._json: Any = None
        else:
            self._json = simdjson.Parser()

    def parse(self, text: bytes, *, expect_column: bool) -> Block:
        """Parses text that ends in whitespace. `expect_column` tries a shortcut for one value a line."""
        characters = np.frombuffer(text, np.uint8)
        blank = characters <= _SPACE
        newline = characters == _NEWLINE
        after_word = np.zeros(len(text), np.bool_)
        np.greater(blank[1:], blank[:-1], out=after_word[1:])
        count, lines = int(np.count_nonzero(after_word)), int(np.count_nonzero(newline))

        values = None
        if self._json and count and _only_whitespace_is_blank(characters, lines) and b"[" not in text:
            values = self._parse_as_json(text, after_word, count)
        if values is None:
            values = _parse_words(text)
        if expect_column and _count_ending_a_line(after_word, newline) == count:
            return Block(values, lines, None)
        return Block(values, lines, _count_up_to(after_word, np.flatnonzero(newline)))

    def _parse_as_json(self, text: bytes, after_word: NDArray[np.bool_], count: int) -> NDArray[np.float64] | None:
        """None for anything that JSON spells differently, such as `nan` or `.5`."""
        characters = np.frombuffer(text, np.uint8)
        document = bytearray(len(text) + 3)
        document[0], document[-2:] = ord("["), b"0]"
        body = np.frombuffer(document, np.uint8)[1:-2]
        # Puts a comma after each word, with arithmetic because masked assignment is ten times slower.
        np.subtract(_COMMA, characters, out=body)
        body *= after_word.view(np.uint8)
        body += characters
        try:
            values = np.frombuffer(self._json.parse(document).as_buffer(of_type="d"), np.float64)[:-1]
        except (ValueError, TypeError, RuntimeError):
            return None
        if len(values) != count:
            return None
        if not values.all():
            # JSON reads "-0" as the integer 0.
            ends = np.flatnonzero(after_word)
            zeros = np.flatnonzero(values == 0)
            zeros = zeros[(ends[zeros] >= 2) & (characters[ends[zeros] - 2] == ord("-"))]
            zeros = zeros[(ends[zeros] == 2) | (characters[ends[zeros] - 3] <= _SPACE)]
            values = values.copy()
            values[zeros] = -0.0
        return values


def _only_whitespace_is_blank(characters: NDArray[np.uint8], lines: int) -> bool:
    others = np.count_nonzero(characters < _SPACE) - lines
    return not others or others == np.count_nonzero((characters == ord("\r")) | (characters == ord("\t")))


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


def _count_ending_a_line(after_word: NDArray[np.bool_], newline: NDArray[np.bool_]) -> int:
    """How many words are followed by a newline at once or after one blank."""
    near = newline.copy()
    near[:-1] |= newline[1:]
    near &= after_word
    return int(np.count_nonzero(near))


def _count_up_to(flags: NDArray[np.bool_], positions: NDArray[np.intp]) -> NDArray[np.int64]:
    """How many flags are set at or before each position. Counts 64 at a time, as a cumulative sum is slow."""
    packed = np.zeros(len(flags) // 64 + 1, "<u8")
    bits = np.packbits(flags, bitorder="little")
    packed.view(np.uint8)[: len(bits)] = bits
    totals = np.cumsum(np.bitwise_count(packed), dtype=np.int64)
    words = positions >> 6
    later = packed[words] >> (positions & 63).astype(np.uint64) >> np.uint64(1)
    counts: NDArray[np.int64] = totals[words] - np.bitwise_count(later)
    return counts
