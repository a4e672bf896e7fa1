"""Matrices that a model file gives itself: listed values, one constant, or a NumPy file."""

import math
from pathlib import Path

import numpy as np

from onnxferry.data import Array
from onnxferry.errors import InputError
from onnxferry.io import npy
from onnxferry.lbann.weights.dense import DenseMatrix
from onnxferry.lbann.weights.matrix import Matrix, SeekableMatrix


class _ArrayMatrix(SeekableMatrix):
    def __init__(self, values: Array) -> None:
        super().__init__(values.shape[0], values.shape[1], values.dtype, ())
        self._values = values

    def fill(self, block: Array, row: int, column: int) -> None:
        block[...] = self._values[row : row + block.shape[0], column : column + block.shape[1]]


def values_matrix(flat_column_major: Array, height: int, width: int) -> Matrix:
    """The matrix of a value_initializer. The caller puts the weights' name before a refusal."""
    if flat_column_major.size != height * width:
        raise InputError(
            f"have {flat_column_major.size:,} values, but the layer needs {height} x {width} = {height * width:,}. "
            "Check the input's shape."
        )
    return _ArrayMatrix(flat_column_major.reshape(width, height).T)


def constant_matrix(value: float, height: int, width: int) -> Matrix:
    """The matrix of a constant_initializer. It takes no memory until it is read."""
    if height * width >= 1 << 59:
        raise InputError(f"{height} x {width} weights fit in no file. Check the layer's and the input's sizes.")
    return _ArrayMatrix(np.broadcast_to(np.float64(value), (height, width)))


def numpy_matrix(path: Path, height: int, width: int) -> Matrix:
    """The matrix of a numpy_initializer. Refuses what LBANN refuses, and what it would misread."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Copy the numpy_initializer's file there.")
    try:
        with npy.open_array(path) as (stream, size):
            # LBANN's reader knows only the first version's 16-bit header length.
            header, offset = npy.read_header(stream, newest=1, only_numbers=True), stream.tell()
            npy.check_length(header, size - offset)
    except npy.NpyError as error:
        raise InputError(
            f"{path}: {error}, so LBANN rejects it. Copy it again, or write it with numpy.save."
        ) from error
    shape, fortran_order, dtype = header
    # LBANN looks at the item size alone, so it takes the bits of integers or big-endian floats for its own floats.
    if dtype not in (np.dtype("<f4"), np.dtype("<f8")):
        raise InputError(
            f"{path}: holds {dtype.str} values, which LBANN rejects or misreads. "
            "Save the array as little-endian float32 or float64."
        )
    if fortran_order:
        raise InputError(f"{path}: is in Fortran order, which LBANN rejects. Save numpy.ascontiguousarray of it.")
    if math.prod(shape) != height if width == 1 else shape != (height, width):
        needed = f"{height} values" if width == 1 else f"the shape ({height}, {width})"
        raise InputError(
            f"{path}: has the shape {shape}, but the model needs {needed}. "
            "Check that it belongs to this model, and the input's shape."
        )
    return DenseMatrix(path, offset, height, width, dtype, stored_by_column=False)
