"""Compares two sets of results. Names, lengths of sequences, shapes and types must match; floats must be close."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxferry.data import Data, computable, flatten, storable

RTOL, ATOL = 1e-4, 1e-5
# Types that cannot hold that many digits, with both their tolerances.
COARSE = {"float16": 4e-3, "bfloat16": 3e-2}


@dataclass(frozen=True)
class Difference:
    """How one tensor differs from what was expected."""

    name: str
    #: The largest absolute difference. Infinite where there is none to take, as between shapes.
    largest: float
    #: What is wrong, or None if the two agree.
    problem: str | None = None


@dataclass(frozen=True)
class Comparison:
    differences: list[Difference]

    @property
    def agrees(self) -> bool:
        return not self.problems

    @property
    def largest(self) -> float:
        return max((difference.largest for difference in self.differences), default=0.0)

    @property
    def problems(self) -> list[str]:
        return [f"{item.name}: {item.problem}" for item in self.differences if item.problem]


def compare_results(
    got: Mapping[str, Data], expected: Mapping[str, Data], rtol: float | None = None, atol: float | None = None
) -> Comparison:
    """A float agrees within `atol + rtol * |expected|`. The defaults are wider for 16-bit floats."""
    have, want = flatten(got), flatten(expected)
    paired = [compare_arrays(name, have[name], array, rtol, atol) for name, array in want.items() if name in have]
    return Comparison([*unpaired(have, want), *paired])


def unpaired(got: Collection[str], expected: Collection[str]) -> list[Difference]:
    """The tensors that only one side has."""
    missing = [Difference(name, np.inf, "missing") for name in expected if name not in got]
    return missing + [Difference(name, np.inf, "not expected") for name in got if name not in expected]


def default_atol(dtype: np.dtype[Any]) -> float:
    return COARSE.get(dtype.name, ATOL)


def compare_arrays(
    name: str,
    got: NDArray[Any],
    expected: NDArray[Any],
    rtol: float | None = None,
    atol: float | NDArray[Any] | None = None,
) -> Difference:
    """`atol` may be an array with a tolerance for each element."""
    coarse = COARSE.get(got.dtype.name)
    rtol, atol = (coarse or RTOL) if rtol is None else rtol, default_atol(got.dtype) if atol is None else atol
    if got.shape != expected.shape:
        return Difference(name, np.inf, f"shape {list(got.shape)}, expected {list(expected.shape)}")
    have, want = (array.astype(object) if array.dtype.kind in "OU" else storable(array) for array in (got, expected))
    if got.dtype != expected.dtype and have.dtype != (want.dtype if expected.dtype.kind == "U" else expected.dtype):
        return Difference(name, np.inf, f"type {got.dtype.name}, expected {expected.dtype.name}")
    have, want = have.ravel(), want.ravel()
    wrong = have != want
    if not wrong.any():
        return Difference(name, 0.0)
    gaps = np.where(wrong, np.inf, 0)
    if have.dtype.kind != "O":
        gaps = absolute_errors(have, want)
        if have.dtype.kind in "fc":
            with np.errstate(invalid="ignore", over="ignore"):
                limits = np.ravel(atol) + rtol * np.abs(want.astype(np.result_type(have.dtype, np.float64)))
            wrong = (gaps > limits) | np.isinf(gaps)
    if not wrong.any():
        return Difference(name, float(gaps.max()))
    worst = int(np.where(wrong, gaps, -1).argmax())
    place = [int(index) for index in np.unravel_index(worst, got.shape)]
    problem = f"{have[worst]!s} at {place}, expected {want[worst]!s} ({wrong.sum():,} of {wrong.size:,} differ)"
    return Difference(name, float(gaps.max()), problem)


def absolute_errors(got: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.float64]:
    """Of numbers, element by element. Equal infinities and two NaNs have none, and a lone NaN an infinite one."""
    wide = np.result_type(got.dtype, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.nan_to_num(np.abs(got.astype(wide) - expected.astype(wide)), nan=np.inf, posinf=np.inf)
    return np.where((got == expected) | (np.isnan(got) & np.isnan(expected)), 0.0, errors)


def largest_finite(array: NDArray[Any]) -> float:
    """The largest finite magnitude of floats. 0 for anything else."""
    numbers = computable(array)
    return float(np.abs(numbers[np.isfinite(numbers)]).max(initial=0)) if numbers.dtype.kind == "f" else 0.0
