"""A matrix in LBANN's text format: one row a line, with no header."""

import codecs
import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onnxferry.errors import OnnxferryError
from onnxferry.lbann.weights.dense import DenseMatrix
from onnxferry.lbann.weights.matrix import Array, Matrix
from onnxferry.lbann.weights.numbers import Block, NotANumberError, NumberParser
from onnxferry.lbann.weights.reading import COPY_AGAIN, opened, read_at, size_of
from onnxferry.lbann.weights.second_core import SecondCore

#: Small enough for the parser's passes to stay in the cache.
BLOCK_BYTES = 1 << 19
#: A larger matrix is transposed by way of a temporary file.
IN_MEMORY_BYTES = 128 << 20
#: From this size on, a second process repays its start.
TWO_CORE_BYTES = 96 << 20
_LONGEST_WORD = 4096
_WHITESPACE = b" \t\r\n"
_NOT_WHITESPACE = bytes(byte for byte in range(256) if byte not in _WHITESPACE)
_BYTE_ORDER_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class TextMatrix(Matrix):
    def __init__(self, path: Path, height: int, width: int) -> None:
        super().__init__(height, width, None, (path,))
        self._path = path
        size, _, tail = _size_and_ends(path)
        self._size = size
        if size and tail[-1:] not in _WHITESPACE:
            raise self._cut_off()
        # A small file is checked whole now, a large one's start.
        for _ in zip(range(3), self._values(), strict=False):
            pass
        if size < 2 * height * width:
            raise self._wrong_size(f"has only {size} bytes")

    def ordered(self, dtype: np.dtype[Any], *, column_major: bool) -> Array:
        matrix = np.empty((self.width, self.height) if column_major else (self.height, self.width), dtype)
        target = matrix.T.flat if column_major and min(matrix.shape) > 1 else matrix.reshape(-1)
        done = 0
        with self._casting_to(dtype), self._all_values() as blocks:
            for values in blocks:
                target[done : done + len(values)] = values.astype(dtype)
                done += len(values)
        return matrix

    def write(
        self, file: BinaryIO, dtype: np.dtype[Any], *, column_major: bool, advance: Callable[[int], None]
    ) -> None:
        if not column_major or min(self.height, self.width) == 1:
            with self._casting_to(dtype), self._all_values() as blocks:
                for values in blocks:
                    file.write(values.astype(dtype).view(np.uint8).data)
                    advance(len(values) * dtype.itemsize)
        elif self.height * self.width * dtype.itemsize <= IN_MEMORY_BYTES:
            transposed = self.ordered(dtype, column_major=True)
            file.write(transposed.reshape(-1).view(np.uint8).data)
            advance(transposed.nbytes)
        else:
            with tempfile.TemporaryDirectory(prefix="onnxferry-") as folder:
                rows = Path(folder, "rows")
                with rows.open("wb") as spool:
                    self.write(spool, dtype, column_major=False, advance=lambda nbytes: advance(nbytes // 2))
                spooled = DenseMatrix(rows, 0, self.height, self.width, dtype, stored_by_column=False)
                spooled.write(file, dtype, column_major=True, advance=lambda nbytes: advance(nbytes // 2))

    def _values(self, second_core: SecondCore | None = None) -> Iterator[Array]:
        """The values row by row, in blocks. Never yields more than the matrix holds."""
        parser = NumberParser()
        lines = total = in_open_line = 0
        for index, text in enumerate(self._blocks()):
            parsed = second_core.parsed(index, text) if second_core else None
            block = Block(*parsed) if parsed else None
            try:
                if block is None or (in_open_line and block.line_ends is None):
                    block = parser.parse(text, expect_column=self.width == 1 and not in_open_line)
            except NotANumberError as error:
                word = error.word[:40].decode(errors="replace")
                raise OnnxferryError(
                    f"{self._path}:{lines + error.lines_before + 1}: {word!r} is not a number. {COPY_AGAIN}"
                ) from None
            in_open_line = self._check_lines(block, lines, in_open_line)
            lines += block.lines
            total += len(block.values)
            if total > self.height * self.width:
                raise self._wrong_size(f"has more than {self.height * self.width} values")
            yield block.values
        if total < self.height * self.width:
            raise self._wrong_size(f"ends after {total} values")

    @contextmanager
    def _all_values(self) -> Iterator[Iterator[Array]]:
        with opened(self._path) as file:
            shared = self._size >= TWO_CORE_BYTES and _encoding(file.read(3)) == ("utf-8", 0)
        with closing(SecondCore(self._path, BLOCK_BYTES, expect_column=self.width == 1)) as second_core:
            yield self._values(second_core if shared else None)

    def _check_lines(self, block: Block, lines_before: int, in_open_line: int) -> int:
        """Checks that each line is a row or is blank. Returns how many values follow the last newline."""
        if block.line_ends is None:
            return 0
        if not block.lines:
            return in_open_line + len(block.values)
        lengths = block.line_ends.copy()
        lengths[0] += in_open_line
        lengths[1:] -= block.line_ends[:-1]
        (wrong,) = ((lengths != self.width) & (lengths != 0)).nonzero()
        if len(wrong):
            raise self._wrong_size(f"has {lengths[wrong[0]]} values on line {lines_before + wrong[0] + 1}")
        return len(block.values) - int(block.line_ends[-1])

    def _blocks(self) -> Iterator[bytes]:
        """The text as UTF-8, in blocks that end in whitespace."""
        with opened(self._path) as file:
            encoding, start = _encoding(file.read(3))
            file.seek(start)
            decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
            rest = b""
            while data := file.read(BLOCK_BYTES):
                text = data if encoding == "utf-8" else decoder.decode(data).encode()
                tail = text[-_LONGEST_WORD - 1 :]
                end = len(text) - len(tail) + len(tail.rstrip(_NOT_WHITESPACE))
                block, rest = (b"".join((rest, memoryview(text)[:end])), text[end:]) if end else (b"", rest + text)
                if len(rest) > _LONGEST_WORD:
                    raise OnnxferryError(f"{self._path}: is not a text of numbers. {COPY_AGAIN}")
                if block:
                    yield block
        if rest:
            raise self._cut_off()

    def _cut_off(self) -> OnnxferryError:
        return OnnxferryError(
            f"{self._path}: is truncated: it ends inside a number, where LBANN ends with a blank line. {COPY_AGAIN} "
            "If it was edited and is whole, end it with a newline."
        )

    def _wrong_size(self, finding: str) -> OnnxferryError:
        return OnnxferryError(
            f"{self._path}: {finding}, but the model needs {self.height} x {self.width}, one row a line. "
            "Check that the file is whole, that it belongs to this model, and the input's shape."
        )


def text_shape(path: Path) -> tuple[int, int]:
    """The number of rows, and of values in the first."""
    with opened(path) as file:
        encoding, start = _encoding(file.read(3))
        file.seek(start)
        rows = filter(str.strip, io.TextIOWrapper(file, encoding, errors="replace"))
        width = len(next(rows, "").split())
        return 1 + sum(1 for _ in rows), width


def is_text_matrix(path: Path, *, as_lbann_writes: bool) -> bool:
    """Whether the file starts with numbers and, if `as_lbann_writes`, ends in a space and a blank line."""
    try:
        _, head, tail = _size_and_ends(path)
    except OnnxferryError:
        return False
    numeric = re.fullmatch(rb"[-+.\deEnaif\s]+", head) and head.strip()
    return bool(numeric and (not as_lbann_writes or tail.replace(b"\r", b"").endswith(b" \n\n")))


def _encoding(head: bytes) -> tuple[str, int]:
    """The encoding and where the text starts. The first character is ASCII, which gives UTF-16 away."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding, len(mark)
    zeros = [byte == 0 for byte in head[:2]]
    return "utf-16-le" if zeros == [False, True] else "utf-16-be" if zeros == [True, False] else "utf-8", 0


def _size_and_ends(path: Path) -> tuple[int, bytes, bytes]:
    """The file's size, and its first and last few characters as UTF-8."""
    with opened(path) as file:
        size = size_of(file)
        encoding, start = _encoding(file.read(3))
        ends = read_at(file, start, 256), read_at(file, max(start, size - 16), 16)
    head, tail = (end.decode(encoding, errors="replace").encode() for end in ends)
    return size, head, tail
