"""Packs a sequence into the three vectors that a SavedModel's signature takes, and unpacks one. It needs only NumPy."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

#: What the three keys end in.
PARTS = ("_values", "_dims", "_ranks")


def pack_sequence(name: str, elements: Iterable[ArrayLike], dtype: DTypeLike) -> dict[str, NDArray[Any]]:
    """The signature's inputs for a sequence, whose elements may differ in shape and in rank."""
    arrays = [np.asarray(element).astype(dtype) for element in elements]
    values = np.concatenate([np.zeros(0, dtype), *(array.ravel() for array in arrays)])
    dims = np.array([size for array in arrays for size in array.shape], np.int64)
    ranks = np.array([array.ndim for array in arrays], np.int64)
    return {name + part: vector for part, vector in zip(PARTS, (values, dims, ranks), strict=True)}


def unpack_sequence(name: str, results: Mapping[str, ArrayLike]) -> list[NDArray[Any]]:
    """The elements of a sequence among a signature's results, which may be tensors, arrays or lists."""
    values, dims, ranks = (results[name + part] for part in PARTS)
    shapes = np.split(np.asarray(dims, np.int64), np.cumsum(np.asarray(ranks, np.int64)))[:-1]
    pieces = np.split(np.asarray(values), np.cumsum([math.prod(shape) for shape in shapes], dtype=np.int64))
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=False)]
