"""A matrix in LBANN's text format: one row a line, with no header."""

import io
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import webencodings

from onnxferry.data import Array
from onnxferry.errors import InputError, OnnxferryError
from onnxferry.io.files import scratch_folder
from onnxferry.lbann.weights.dense import DenseMatrix
from onnxferry.lbann.weights.matrix import FIRST_VALUES, Matrix
from onnxferry.lbann.weights.numbers import NotANumberError, RowLengthError, RowParser
from onnxferry.lbann.weights.reading import COPY_AGAIN, opened, read_at, size_of
from onnxferry.lbann.weights.tiles import bytes_of

logger = logging.getLogger(__name__)

#: Small enough for the parser's passes to stay in the cache.
BLOCK_BYTES = 1 << 17
#: A larger matrix is transposed by way of a temporary file.
IN_MEMORY_BYTES = 128 << 20
_LONGEST_WORD = 4096
_LONGEST_COLUMN_LINE = 64
_WHITESPACE = b" \t\r\n"
_NOT_WHITESPACE = bytes(byte for byte in range(256) if byte not in _WHITESPACE)


class TextMatrix(Matrix):
    def __init__(self, path: Path, height: int, width: int) -> None:
        super().__init__(height, width, None, (path,))
        self._path = path
        with opened(path) as file:
            size = size_of(file)
        # A small file is checked whole now, a large one's start.
        blocks = [values[:FIRST_VALUES] for _, values in zip(range(3), self._values(), strict=False)]
        self._first_values = np.concatenate([np.empty(0), *blocks])
        if size < 2 * height * width - 1:
            raise self._wrong_size(f"has only {size} bytes")
        if _ends(path)[1][-1:].strip():
            logger.warning(f"{path}: has no newline at its end. Check that its last number is whole.")

    def first_values(self) -> Array:
        return self._first_values

    def ordered(self, dtype: np.dtype[Any], *, column_major: bool) -> Array:
        matrix = np.empty((self.width, self.height) if column_major else (self.height, self.width), dtype)
        target = matrix.T.flat if column_major and min(matrix.shape) > 1 else matrix.reshape(-1)
        done = 0
        with self._casting_to(dtype):
            for values in self._values():
                target[done : done + len(values)] = values.astype(dtype)
                done += len(values)
        return matrix

    def write(
        self, file: BinaryIO, dtype: np.dtype[Any], *, column_major: bool, advance: Callable[[int], None]
    ) -> None:
        if not column_major or min(self.height, self.width) == 1:
            with self._casting_to(dtype):
                for values in self._values():
                    file.write(bytes_of(values.astype(dtype)))
                    advance(len(values) * dtype.itemsize)
        elif self.height * self.width * dtype.itemsize <= IN_MEMORY_BYTES:
            transposed = self.ordered(dtype, column_major=True)
            file.write(bytes_of(transposed))
            advance(transposed.nbytes)
        else:
            with scratch_folder() as folder:
                rows = Path(folder, "rows")
                with rows.open("wb") as spool:
                    self.write(spool, dtype, column_major=False, advance=lambda nbytes: advance(nbytes // 2))
                spooled = DenseMatrix(rows, 0, self.height, self.width, dtype, stored_by_column=False)
                spooled.write(file, dtype, column_major=True, advance=lambda nbytes: advance(nbytes // 2))

    def _values(self) -> Iterator[Array]:
        """The values row by row, in blocks. Never yields more than the matrix holds."""
        parser, total = RowParser(self.width), 0
        for text in _blocks(self._path):
            try:
                values = parser.parse(text)
            except NotANumberError as error:
                word = error.word[:40].decode(errors="replace")
                raise InputError(
                    f"{self._path}:{error.line}: {word!r} is not a number. {COPY_AGAIN} "
                    "If it was edited, save it as UTF-8."
                ) from None
            except RowLengthError as error:
                raise self._wrong_size(f"has {error.length} values on line {error.line}") from None
            total += len(values)
            if total > self.height * self.width:
                raise self._wrong_size(f"has more than {self.height * self.width} values")
            self._look_for_nan(values)
            yield values
        if total < self.height * self.width:
            raise self._wrong_size(f"ends after {total} values")

    def _wrong_size(self, finding: str) -> InputError:
        return InputError(
            f"{self._path}: {finding}, but the model needs {self.height} x {self.width}, one row a line. "
            "Check that the file is whole, that it belongs to this model, and the input's shape."
        )


def text_shape(path: Path) -> tuple[int, int]:
    """The number of rows, and of values in the first."""
    rows = width = 0
    in_row = False
    for block in _blocks(path):
        for line in block.splitlines(keepends=True):
            if line.strip():
                rows += not in_row
                width += len(line.split()) if rows == 1 else 0
                in_row = True
            if line.endswith(b"\n"):
                in_row = False
    return rows, width


def is_text_matrix(path: Path, *, as_lbann_writes: bool) -> bool:
    """Whether the file starts with numbers and, if `as_lbann_writes`, has a space at the end of its last line."""
    try:
        head, tail = _ends(path)
    except OnnxferryError:
        return False
    numeric = re.fullmatch(r"[-+.\deEnaif\s]+", head) and head.strip()
    return bool(numeric and (not as_lbann_writes or tail.rstrip("\r\n").endswith(" ")))


def _blocks(path: Path) -> Iterator[bytearray]:
    """The text as UTF-8, in blocks that end in whitespace. The last one is a newline, which a file may lack."""
    rest = bytearray()
    with opened(path) as file:
        continued = _reader(file)
        while len(block := continued(rest)) > len(rest):
            tail = block[-_LONGEST_WORD - 1 :]
            # A column is cut between its lines.
            rest = tail[tail.rfind(b"\n", -_LONGEST_COLUMN_LINE) + 1 or len(tail.rstrip(_NOT_WHITESPACE)) :]
            if len(rest) > _LONGEST_WORD:
                raise InputError(f"{path}: is not a text of numbers. {COPY_AGAIN}")
            del block[len(block) - len(rest) :]
            if block:
                yield _with_plain_newlines(block)
    yield _with_plain_newlines(rest + b"\n")


def _reader(file: io.FileIO) -> Callable[[bytearray], bytearray]:
    """Gives a function that puts the file's next bytes after those that it is given."""

    def read_in_place(start: bytearray) -> bytearray:
        block = start.ljust(len(start) + BLOCK_BYTES)
        del block[len(start) + file.readinto(memoryview(block)[len(start) :]) :]
        return block

    # Without a byte order mark it is UTF-8 already.
    is_utf8 = file.read(1).isascii()
    file.seek(0)
    if is_utf8:
        return read_in_place
    texts = webencodings.iter_decode(iter(lambda: file.read(BLOCK_BYTES), b""), "utf-8")[0]
    return lambda start: start + next(filter(None, texts), "").encode()


def _with_plain_newlines(text: bytearray) -> bytearray:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def _ends(path: Path) -> tuple[str, str]:
    """The file's first and last few characters."""
    with opened(path) as file:
        head, encoding = webencodings.decode(file.read(256), "utf-8")
        tail, _ = webencodings.decode(read_at(file, max(0, size_of(file) - 16), 16), encoding)
    return head, tail
