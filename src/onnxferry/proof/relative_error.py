"""How far one result is from another, as a single number."""

import math
from collections.abc import Callable

import numpy as np

from onnxferry.data import Array, Data, flatten, storable

# An attention mask holds the lowest number of its type, and in a narrower type any that is low enough.
_MASKED, _LOW_ENOUGH = -1e30, -1e4
# A row, column or channel of at least this many elements is judged by its own size, down to a share of the whole's.
_SMALLEST_PART, _LEAST_SHARE = 32, 1e-3


def relative_error(got: Data, expected: Data, measure: Callable[[Array, Array], float]) -> float:
    """Of floats it is their `measure`, and else the share of the elements that differ.

    It is infinite where shapes differ. Of a sequence, it is its worst element's.
    """
    if not (isinstance(got, np.ndarray) and isinstance(expected, np.ndarray)):
        have, want = flatten({"": got}), flatten({"": expected})
        if have.keys() != want.keys():
            return math.inf
        return max((relative_error(have[key], want[key], measure) for key in have), default=0.0)
    if got.shape != expected.shape:
        return math.inf
    a, b = storable(got), storable(expected)
    if np.array_equal(a, b):
        return 0.0
    if a.dtype.kind != "f" or b.dtype.kind != "f":
        return float(np.mean(a != b))
    return measure(a.astype(np.float64), b.astype(np.float64))


def by_norm(a: Array, b: Array) -> float:
    """The norm of the difference over the larger norm. It ranks nodes, which a single outlier must not do."""
    with np.errstate(invalid="ignore"):
        masked = (np.maximum(a, b) <= _LOW_ENOUGH) & np.logical_or(*((x <= _MASKED) & np.isfinite(x) for x in (a, b)))
        counts = ~(masked | (np.isinf(a) & (a == b)) | (np.isnan(a) & np.isnan(b)))
    a, b = a[counts], b[counts]
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return math.inf
    if not (largest := max(np.abs(a).max(initial=0), np.abs(b).max(initial=0))):
        return 0.0
    a, b = a / largest, b / largest
    return float(np.linalg.norm(a - b) / max(np.linalg.norm(a), np.linalg.norm(b)))


def by_worst_element(got: Array, expected: Array) -> float:
    """The largest error relative to its part of the tensor. It bounds a result, in which no element may be far off."""
    have, want = (np.where(np.isfinite(expected), array, 0) for array in (got, expected))
    sizes = np.abs(want)
    scale = np.asarray(sizes.max())
    for axis, length in enumerate(sizes.shape):
        if sizes.size // length >= _SMALLEST_PART:
            scale = np.minimum(scale, sizes.max(tuple(set(range(sizes.ndim)) - {axis}), keepdims=True))
    scale = np.maximum(scale, max(_LEAST_SHARE * sizes.max(), np.finfo(np.float32).tiny))
    return float(np.nan_to_num(np.abs(have - want) / scale, nan=math.inf, posinf=math.inf).max())
