"""Matrices that a model file gives itself: listed values, one constant, or a NumPy file."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from onnxferry.data import Array
from onnxferry.errors import InputError
from onnxferry.io.npy_header import read_npy_header
from onnxferry.lbann.weights.dense import DenseMatrix
from onnxferry.lbann.weights.matrix import Matrix, SeekableMatrix
from onnxferry.lbann.weights.reading import opened, size_of


class _ArrayMatrix(SeekableMatrix):
    def __init__(self, values: Array) -> None:
        super().__init__(values.shape[0], values.shape[1], values.dtype, ())
        self._values = values

    def fill(self, block: Array, row: int, column: int) -> None:
        block[...] = self._values[row : row + block.shape[0], column : column + block.shape[1]]


def values_matrix(flat_column_major: Array, height: int, width: int) -> Matrix:
    """The matrix of a value_initializer."""
    if flat_column_major.size != height * width:
        raise InputError(
            f"the value_initializer lists {flat_column_major.size} values, but the model needs {height * width} "
            f"({height} x {width}). Check the list, and the input's shape."
        )
    return _ArrayMatrix(flat_column_major.reshape(width, height).T)


def constant_matrix(value: float, height: int, width: int) -> Matrix:
    """The matrix of a constant_initializer. It takes no memory until it is read."""
    if height * width >= 1 << 59:
        raise InputError(f"{height} x {width} weights fit in no file. Check the layer's and the input's sizes.")
    return _ArrayMatrix(np.broadcast_to(np.float64(value), (height, width)))


def numpy_matrix(path: Path, height: int, width: int) -> Matrix:
    """The matrix of a numpy_initializer. Refuses what LBANN refuses, and what it would misread."""
    shape, fortran_order, dtype, offset, size = _npy_layout(path)
    # LBANN looks at the item size alone, so it takes the bits of integers or big-endian floats for its own floats.
    if dtype not in (np.dtype("<f4"), np.dtype("<f8")):
        raise InputError(
            f"{path}: holds {dtype.str} values, which LBANN rejects or misreads. "
            "Save the array as little-endian float32 or float64."
        )
    if fortran_order:
        raise InputError(f"{path}: is in Fortran order, which LBANN rejects. Save numpy.ascontiguousarray of it.")
    if min(shape, default=1) < 0 or (math.prod(shape) != height if width == 1 else shape != (height, width)):
        needed = f"{height} values" if width == 1 else f"the shape ({height}, {width})"
        raise InputError(
            f"{path}: has the shape {shape}, but the model needs {needed}. "
            "Check that it belongs to this model, and the input's shape."
        )
    if size - offset < height * width * dtype.itemsize:
        raise InputError(
            f"{path}: is truncated: its shape {shape} takes {height * width * dtype.itemsize} bytes, "
            f"but {size - offset} follow the header. Copy it again."
        )
    return DenseMatrix(path, offset, height, width, dtype, stored_by_column=False)


def _npy_layout(path: Path) -> tuple[tuple[int, ...], bool, np.dtype[Any], int, int]:
    """The shape, whether it is in Fortran order, the type, where the values start, and the file's size."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Copy the numpy_initializer's file there.")
    with opened(path) as file:
        try:
            # LBANN's reader knows only the first version's 16-bit header length.
            shape, fortran_order, dtype = read_npy_header(file, newest=1)
        except ValueError as error:
            raise InputError(
                f"{path}: is not a .npy file that LBANN reads ({str(error)[:80]}). Write it with numpy.save."
            ) from error
        return shape, fortran_order, dtype, file.tell(), size_of(file)
