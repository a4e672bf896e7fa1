"""Whether two results agree, and whether their agreement shows anything.

Most agree within a tolerance that follows from each element's size. For those that do not, `rounding` measures how far
the original itself moves, and that is allowed too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.comparison import COARSE, RTOL, Difference, compare_arrays, default_atol, largest_finite
from onnxferry.data import Array, computable, storable
from onnxferry.graph.number_types import narrower
from onnxferry.graph.tensors import element_type

# Types that hold more digits than float32, or fewer.
_RTOLS = {"float64": 1e-9, "complex128": 1e-9, **COARSE}
_FLOAT32_ROUNDING = 2**-21
# An element near zero may be off by this share of what the relative tolerance allows the typical element around it.
_SHARE_OF_TYPICAL = 0.3
# What is typical is at most this many times the size that a tenth of the elements stay below. So a mask's -1e9 is not.
_MOST_ABOVE_SMALL, _LARGEST_TYPICAL = 30, 1e3
# The usual absolute tolerance is at most this share of an output's largest value.
_SHARE_OF_TINY = 0.02
# How many times its measured movement an element may differ.
_MARGIN = 4
# Where rounding moves most elements by more than this share of their size, agreement shows nothing.
_UNSTABLE_SHARE = 0.3
# There, a difference below this share of the largest value is no reason to refuse.
_VISIBLE_SHARE = 5e-4


@dataclass(frozen=True)
class Movement:
    """How one output moves under rounding: what it is, and what it was in runs that rounded in other ways."""

    center: Array
    runs: Sequence[Array]


@dataclass(frozen=True)
class Allowance:
    """What may differ in one output."""

    rtol: float | None = None
    #: The user's, which replaces the tolerance for elements near zero.
    atol: float | None = None
    #: For extreme inputs, the output's size on ordinary ones. Differences below its last bits do not count.
    ordinary_size: float = 0.0
    #: For made-up inputs, "nan" leaves out the elements that are NaN in the original, and "inf" infinite ones too.
    left_out: str = ""
    #: The narrowest type that the result may compute in, by the user's leave.
    narrowed_to: ir.DataType | None = None
    #: Whether the expected values may come from any program. They then get the usual absolute tolerance, unless tiny.
    is_recorded: bool = False
    #: How far the result's runtime keeps values away from zero.
    resolution: float = 0.0
    movement: Movement | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Agreement:
    difference: Difference
    #: Whether it took the measured movement to agree.
    is_measured: bool = False
    #: Whether rounding moves the output so far that any result would have agreed.
    is_unstable: bool = False
    #: How the two differ all the same, if that is more than ties or the last digits.
    lost_in_rounding: Difference | None = None


def judge(name: str, got: Array, expected: Array, allowance: Allowance) -> Agreement:
    """A recorded result gives no second draw, so a wide difference from it counts even if rounding may be to blame."""
    agreement = _judge(name, got, expected, allowance)
    if allowance.is_recorded and (lost := agreement.lost_in_rounding):
        return Agreement(Difference(name, lost.largest, f"{lost.problem}. Rounding alone changes this output as much"))
    return agreement


def _judge(name: str, got: Array, expected: Array, allowance: Allowance) -> Agreement:
    movement = allowance.movement
    reshaped = movement is not None and any(run.shape != movement.center.shape for run in movement.runs)
    if got.shape != expected.shape:
        # After no iterations, ONNX Runtime makes up the sizes of a stacked output that the body does not declare.
        if got.shape[:1] == expected.shape[:1] == (0,):
            return Agreement(Difference(name, 0.0), is_unstable=reshaped)
        plain = compare_arrays(name, got, expected)
        return _unstable(plain, expected) if reshaped else Agreement(plain)
    rtol = _RTOLS.get(got.dtype.name, RTOL) if allowance.rtol is None else allowance.rtol
    rtol = max(rtol, RTOL) if allowance.is_recorded and allowance.rtol is None else rtol
    if allowance.narrowed_to == ir.DataType.FLOAT and allowance.rtol is None:
        rtol = max(rtol, _FLOAT32_ROUNDING)
    is_float = computable(got).dtype.kind in "fc" and computable(expected).dtype.kind in "fc"
    if is_float and allowance.left_out:
        undefined = np.isnan(storable(expected)) if allowance.left_out == "nan" else ~np.isfinite(storable(expected))
        if allowance.narrowed_to is not None and allowance.narrowed_to.is_floating_point():
            undefined |= np.abs(storable(expected)) > allowance.narrowed_to.max
        got = np.where(undefined, expected, got).astype(got.dtype)
    plain = compare_arrays(name, got, expected, rtol, allowance.atol or 0.0)
    if plain.problem and is_float and allowance.atol is None:
        floor = _floor(got, expected, rtol, allowance)
        plain = compare_arrays(name, got, expected, rtol, floor)
    else:
        floor = np.asarray(allowance.atol or 0.0)
    rounds_integers = allowance.narrowed_to == ir.DataType.FLOAT and got.dtype.kind in "iu"
    if plain.problem and rounds_integers and got.dtype == expected.dtype:
        plain = compare_arrays(name, got.astype(float), expected.astype(float), _FLOAT32_ROUNDING, 0.0)
    if not plain.problem or movement is None or (got.dtype != expected.dtype and not is_float):
        return Agreement(plain)
    if reshaped or movement.center.shape != got.shape:
        return _unstable(plain, expected)
    if not is_float and (got.dtype.kind in "bOU" or got.dtype.itemsize > 1):
        tied = _judge_ties(name, got, expected, movement)
        return replace(tied, lost_in_rounding=plain) if tied.is_unstable and allowance.is_recorded else tied
    # Whole numbers of 8 bits are quantized ones, which one step early on moves by a few steps.
    have, want = (got, expected) if is_float else (storable(got).astype(float), storable(expected).astype(float))
    moved = _MARGIN * _spread(movement)
    sizes = np.abs(computable(want))
    counted = (sizes > 0) & np.isfinite(sizes)
    measured = compare_arrays(name, have, want, rtol if is_float else 0.0, floor + moved)
    if not measured.problem and counted.any() and np.mean(moved[counted] > _UNSTABLE_SHARE * sizes[counted]) > 0.5:
        return _unstable(plain, expected)
    return Agreement(measured, is_measured=True)


def _unstable(plain: Difference, expected: Array) -> Agreement:
    is_visible = plain.largest > max(default_atol(expected.dtype), _VISIBLE_SHARE * largest_finite(expected))
    lost = plain if is_visible and plain.problem else None
    rest = Difference(plain.name, 0.0 if is_visible else plain.largest)
    return Agreement(rest, is_unstable=True, lost_in_rounding=lost)


def why_it_shows_nothing(arrays: Sequence[Array]) -> str | None:
    """For what one output held in several runs: "empty", "all NaN" or "constant". None if it shows something."""
    filled = [array for array in arrays if array.size]
    if not filled:
        return "empty"
    first, count = None, 0
    for array in filled:
        numbers = computable(array)
        numbers = numbers[~np.isnan(numbers)] if numbers.dtype.kind in "fc" else numbers.ravel()
        first = numbers[0] if first is None and numbers.size else first
        count += numbers.size
        if (numbers != first).any():
            return None
    return "all NaN" if not count else "constant" if count > 1 else None


def _floor(got: Array, expected: Array, rtol: float, allowance: Allowance) -> NDArray[Any]:
    """The absolute tolerance of each element: from the typical size in the part of the output that it is in."""
    sizes = np.abs(computable(expected)).astype(float)
    counted = (sizes > 0) & np.isfinite(sizes)
    own, narrow = element_type(got), allowance.narrowed_to
    is_narrowed = narrow is not None and own.is_floating_point() and narrower(own, narrow) != own
    limits = ml_dtypes.finfo(narrow.numpy() if narrow and is_narrowed else got.dtype)  # type: ignore[no-untyped-call]
    # Some runtimes take numbers that are too small for a full mantissa for zero.
    least = min(float(limits.smallest_normal), 1e-7) + allowance.resolution
    least += 4 * min(float(limits.eps), 1e-3) * min(allowance.ordinary_size, 1)
    if allowance.is_recorded:
        least += min(default_atol(got.dtype), _SHARE_OF_TINY * largest_finite(expected) or math.inf)
    if not counted.any():
        return np.asarray(least)
    cap = min(_MOST_ABOVE_SMALL * float(np.quantile(sizes[counted], 0.1)), _LARGEST_TYPICAL)
    logs = np.log(np.minimum(np.where(counted, sizes, 1.0), np.where(counted, cap, 1.0)))
    typical = np.exp(_least_mean(logs, counted))
    return np.broadcast_to(least + _SHARE_OF_TYPICAL * min(rtol, RTOL * 10) * typical, sizes.shape)


def _least_mean(values: NDArray[Any], counted: NDArray[Any]) -> NDArray[Any]:
    """For each element, the least mean among the parts that it is in. A part is one row, column or channel."""
    least = np.asarray(values.sum() / counted.sum())
    for axis, size in enumerate(values.shape):
        if size > 1:
            others = tuple(other for other in range(values.ndim) if other != axis)
            counts = counted.sum(others, keepdims=True)
            means = values.sum(others, keepdims=True) / np.maximum(counts, 1)
            least = np.minimum(least, np.where(counts > 0, means, math.inf))
    return least


def _spread(movement: Movement) -> NDArray[Any]:
    """How far each element moves, or its part as a rule, since a few runs may leave one element still by chance."""
    wide = np.result_type(computable(movement.center).dtype, np.float64)
    center = computable(movement.center).astype(wide)
    own = np.zeros(center.shape)
    with np.errstate(invalid="ignore"):
        for run in movement.runs:
            own = np.maximum(own, np.nan_to_num(np.abs(computable(run).astype(wide) - center), nan=0, posinf=0))
    return np.asarray(np.maximum(own, _least_mean(own, np.ones(center.shape, bool))))


def _judge_ties(name: str, got: Array, expected: Array, movement: Movement) -> Agreement:
    """An element may differ only if rounding alone makes it differ, as at a tie."""
    seen = np.stack([movement.center, *movement.runs])
    if got.dtype.kind in "iu":
        low, high = seen.min(0), seen.max(0)
        is_tie = (low <= np.minimum(got, expected)) & (np.maximum(got, expected) <= high)
    else:
        is_tie = (seen == got).any(0) & (seen == expected).any(0)
    difference = compare_arrays(name, np.where(is_tie, expected, got), expected)
    return Agreement(difference, True, bool(np.mean((seen != seen[0]).any(0)) > 0.5))
