"""A matrix whose values lie side by side somewhere in a binary file."""

import io
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np

from onnxferry.data import Array
from onnxferry.errors import InputError
from onnxferry.lbann.weights.matrix import SeekableMatrix
from onnxferry.lbann.weights.reading import COPY_AGAIN, opened
from onnxferry.lbann.weights.tiles import bytes_of

#: Values pass through a strip that stays in the cache while it is transposed.
_STRIP_BYTES = 4 << 20
_STRIP_LINES = 256
#: Lines shorter than this are read many at a time, where they are adjacent.
_SHORT_LINE_BYTES = 2048
_CACHE_LINE_BYTES = 64
#: Threads that both make short reads spend their time handing over the interpreter's lock. So they take turns,
#: and one transposes while the other reads.
_SHORT_READS = threading.Lock()


class DenseMatrix(SeekableMatrix):
    """Reads with plain reads: mapped pages would count as the process's memory, and crash it if the file shrank.

    A line is a column, or a row if the matrix is not stored by column.
    """

    dtype: np.dtype[Any]

    def __init__(
        self, path: Path, offset: int, height: int, width: int, dtype: np.dtype[Any], *, stored_by_column: bool = True
    ) -> None:
        super().__init__(height, width, dtype, (path,))
        self.stored_by_column = stored_by_column
        self._offset = offset

    def fill(self, block: Array, row: int, column: int) -> None:
        if block.size == 0:
            return
        with opened(self.files[0]) as file:
            if self.stored_by_column:
                self._fill_lines(file, block.T, column * self.height + row, self.height)
            else:
                self._fill_lines(file, block, row * self.width + column, self.width)

    def _fill_lines(self, file: io.FileIO, lines: Array, first: int, line_length: int) -> None:
        """Fills `lines`, whose corner is the element at index `first` of the stored buffer."""
        count, length = lines.shape
        itemsize = self.dtype.itemsize
        start, step = self._offset + first * itemsize, line_length * itemsize
        adjacent = length == line_length or count == 1
        if adjacent and lines.flags.c_contiguous and lines.dtype == self.dtype:
            self._read_into(file, bytes_of(lines), start)
        elif adjacent and length * itemsize < _SHORT_LINE_BYTES:
            strip = np.empty((min(count, _STRIP_BYTES // 16 // (length * itemsize)), length), self.dtype)
            for top in range(0, count, len(strip)):
                part = strip[: count - top]
                self._read_into(file, bytes_of(part), start + top * step)
                lines[top : top + len(part)] = part
        else:
            self._fill_line_by_line(file, lines, start, step)

    def _fill_line_by_line(self, file: io.FileIO, lines: Array, start: int, step: int) -> None:
        count, length = lines.shape
        itemsize = self.dtype.itemsize
        strip_lines = min(count, _STRIP_LINES)
        strip_length = min(length, _STRIP_BYTES // strip_lines // itemsize)
        # An odd number of cache lines keeps the strip's lines out of each other's cache sets.
        pitch = (-(-strip_length * itemsize // _CACHE_LINE_BYTES) | 1) * _CACHE_LINE_BYTES
        strip = np.empty((strip_lines, pitch), np.uint8)
        for left in range(0, length, strip_length):
            width = min(strip_length, length - left)
            targets = [line[: width * itemsize].data for line in strip]
            values = strip.view(self.dtype)[:, :width]
            for top in range(0, count, strip_lines):
                offset = start + top * step + left * itemsize
                with _SHORT_READS:
                    for target in targets[: count - top]:
                        self._read_into(file, target, offset)
                        offset += step
                lines[top : top + strip_lines, left : left + width] = values[: count - top]

    def _read_into(self, file: io.FileIO, target: memoryview, offset: int) -> None:
        while (done := os.preadv(file.fileno(), (target,), offset)) < len(target):
            if not done:
                raise InputError(f"{self.files[0]}: the file shrank while it was being read. {COPY_AGAIN}")
            target, offset = target[done:], offset + done
