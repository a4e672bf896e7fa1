"""Headers of LBANN's binary matrix files. None states its integer or element width: the file's size tells."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from onnxferry.errors import InputError, OnnxferryError
from onnxferry.io.files import refuse_lfs_pointer
from onnxferry.lbann.model.network import DTYPES
from onnxferry.lbann.weights.dense import DenseMatrix
from onnxferry.lbann.weights.reading import COPY_AGAIN, opened, size_of

_ELEMENT_TYPES = [dtype.newbyteorder("<") for dtype in DTYPES.values()]
# 32 bits come first: a 64-bit header read that way has width 0, which no file with values can match.
_SIZE_HEADERS = (struct.Struct("<2I"), struct.Struct("<2Q"))
_RANK_HEADER = struct.Struct("<6Q")


def open_binary(path: Path) -> DenseMatrix:
    """A file of height, width and the values column by column."""
    head, size = _head_and_size(path, _SIZE_HEADERS[-1].size)
    claims = [(header.size, *header.unpack_from(head)) for header in _SIZE_HEADERS if len(head) >= header.size]
    for offset, height, width in claims:
        if (dtype := _element_type(size - offset, height * width)) is not None:
            return DenseMatrix(path, offset, height, width, dtype)
    refuse_lfs_pointer(path, head)
    for offset, height, width in claims:
        if height * width:
            raise _wrong_length(path, height, width, size - offset)
    raise InputError(f"{path}: its {size} bytes do not start with a matrix's height and width. {COPY_AGAIN}")


def open_rank_piece(path: Path) -> tuple[DenseMatrix, tuple[int, int]]:
    """One rank's piece in a distributed checkpoint of 0.101 or older, and the shape of the whole matrix."""
    head, size = _head_and_size(path, _RANK_HEADER.size)
    if len(head) < _RANK_HEADER.size:
        raise InputError(f"{path}: is cut off inside its header, after {size} bytes. {COPY_AGAIN}")
    _rank, whole_width, whole_height, width, height, _leading_dimension = _RANK_HEADER.unpack(head)
    dtype = _element_type(size - len(head), height * width)
    if dtype is None:
        raise _wrong_length(path, height, width, size - len(head))
    return DenseMatrix(path, len(head), height, width, dtype), (whole_height, whole_width)


def check_element_type(matrix: DenseMatrix, declared: np.dtype[Any]) -> None:
    """Refuses elements narrower than the model declares, because a file cut in half looks just like that."""
    if matrix.height * matrix.width and matrix.dtype.itemsize < declared.itemsize:
        raise InputError(
            f"{matrix.files[0]}: has {matrix.dtype.itemsize} bytes for each of its {matrix.height} x {matrix.width} "
            f"values, but the model's weights are {declared.name}, so it is truncated or from another model. "
            f"{COPY_AGAIN}"
        )


def is_binary_matrix(path: Path) -> bool:
    try:
        matrix = open_binary(path)
    except OnnxferryError:
        return False
    return matrix.height * matrix.width > 0


def _head_and_size(path: Path, count: int) -> tuple[bytes, int]:
    with opened(path) as file:
        return file.read(count), size_of(file)


def _element_type(nbytes: int, count: int) -> np.dtype[Any] | None:
    return next((dtype for dtype in _ELEMENT_TYPES if nbytes == count * dtype.itemsize), None)


def _wrong_length(path: Path, height: int, width: int, nbytes: int) -> InputError:
    return InputError(
        f"{path}: is truncated or damaged: its header says {height} x {width} values, which take "
        f"{4 * height * width} bytes as float32, but {nbytes} bytes follow. {COPY_AGAIN}"
    )
