"""A weights matrix wherever it is stored, and its form as a lazy ONNX tensor."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from onnxferry.data import Array
from onnxferry.errors import InputError
from onnxferry.lbann.weights.tiles import write_in_tiles

FIRST_VALUES = 256


class Matrix(ABC):
    """The H x W matrix of one LBANN weights object. Values are read only when asked for."""

    def __init__(self, height: int, width: int, dtype: np.dtype[Any] | None, files: tuple[Path, ...]) -> None:
        self.height = height
        self.width = width
        #: The element type as stored; None for text.
        self.dtype = dtype
        self.files = files
        #: Called when a read meets NaN.
        self.on_nan: Callable[[], None] | None = None

    def read(self, dtype: DTypeLike) -> Array:
        """All values, as a new array of shape (H, W)."""
        return self.ordered(np.dtype(dtype), column_major=False)

    def tensor(self, shape: Sequence[int], dtype: DTypeLike, *, column_major: bool) -> ir.TensorProtocol:
        """A lazy tensor whose data is the matrix column by column, or else row by row."""
        if math.prod(shape) != self.height * self.width:
            raise ValueError(f"a {self.height} x {self.width} matrix does not fill the shape {list(shape)}")
        return _StreamedTensor(self, shape, np.dtype(dtype), column_major)

    @abstractmethod
    def first_values(self) -> Array:
        """Some values from the start, which cost one short read."""

    @abstractmethod
    def ordered(self, dtype: np.dtype[Any], *, column_major: bool) -> Array:
        """A new C-contiguous array: the matrix, or its transpose if `column_major`."""

    @abstractmethod
    def write(
        self, file: BinaryIO, dtype: np.dtype[Any], *, column_major: bool, advance: Callable[[int], None]
    ) -> None:
        """Writes the bytes of `ordered` with bounded memory, and leaves the file's position after them."""

    def _look_for_nan(self, values: Array) -> None:
        # The least of the values is NaN if any is, and finding it needs no memory.
        if self.on_nan is not None and values.size and np.isnan(values.min()):
            self.on_nan()

    @contextmanager
    def _casting_to(self, dtype: np.dtype[Any]) -> Iterator[None]:
        """Refuses a finite value that a narrower type would turn into infinity."""
        try:
            with np.errstate(over="raise", invalid="ignore", under="ignore"):
                yield
        except FloatingPointError:
            source = self.files[0] if self.files else "the initializer"
            raise InputError(
                f"{source}: holds a value too large for {dtype.name}. "
                "Check that the weights belong to this model, and the layer's datatype."
            ) from None


class SeekableMatrix(Matrix):
    """A matrix of which any block can be read without reading the rest."""

    stored_by_column = True

    @abstractmethod
    def fill(self, block: Array, row: int, column: int) -> None:
        """Copies the values from (row, column) on into `block`, which may have any strides and float type."""

    def first_values(self) -> Array:
        values = np.empty((min(self.height, FIRST_VALUES), min(self.width, 1)), np.float64)
        with self._casting_to(values.dtype):
            self.fill(values, 0, 0)
        return values

    def ordered(self, dtype: np.dtype[Any], *, column_major: bool) -> Array:
        values = np.empty(self._shape(column_major), dtype)
        self._fill_ordered(values, 0, 0, column_major)
        return values

    def write(
        self, file: BinaryIO, dtype: np.dtype[Any], *, column_major: bool, advance: Callable[[int], None]
    ) -> None:
        write_in_tiles(
            file,
            self._shape(column_major),
            dtype,
            lambda tile, top, left: self._fill_ordered(tile, top, left, column_major),
            transposing=column_major != self.stored_by_column,
            advance=advance,
        )

    def _shape(self, column_major: bool) -> tuple[int, int]:
        return (self.width, self.height) if column_major else (self.height, self.width)

    def _fill_ordered(self, tile: Array, top: int, left: int, column_major: bool) -> None:
        with self._casting_to(tile.dtype):
            if column_major:
                self.fill(tile.T, left, top)
            else:
                self.fill(tile, top, left)
            self._look_for_nan(tile)


class _StreamedTensor(ir.LazyTensor):
    def __init__(self, matrix: Matrix, shape: Sequence[int], dtype: np.dtype[Any], column_major: bool) -> None:
        dims = [int(dim) for dim in shape]
        super().__init__(
            lambda: ir.Tensor(matrix.ordered(dtype, column_major=column_major).reshape(dims)),
            ir.DataType.from_numpy(dtype),
            ir.Shape(dims, frozen=True),
        )
        self._matrix = matrix
        self._file_dtype = dtype.newbyteorder("<")
        self._column_major = column_major

    def tofile(self, file: BinaryIO) -> None:
        advance = getattr(file, "advance", lambda nbytes: None)
        self._matrix.write(file, self._file_dtype, column_major=self._column_major, advance=advance)
