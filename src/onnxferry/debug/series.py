"""What one value held over its iterations, in bounded memory."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxferry.debug.flat import Iteration
from onnxferry.graph.data import Data, describe_data, storable

# What went wrong is most often at the end, so these are always kept.
LAST_KEPT = 8


class Figures(NamedTuple):
    """Each is an array with one entry for each iteration. All but `nonfinite` are of the finite numbers."""

    low: NDArray[Any]
    high: NDArray[Any]
    total: NDArray[Any]
    finite: NDArray[Any]
    nonfinite: NDArray[Any]


@dataclass
class Range:
    """The finite numbers' extremes, and how many others there were."""

    low: float = math.inf
    high: float = -math.inf
    nonfinite: int = 0

    def widen(self, other: "Range") -> None:
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.nonfinite += other.nonfinite

    def __str__(self) -> str:
        ends = [number(end) for end in (self.low, self.high)] if self.low <= self.high else []
        parts = [" to ".join(dict.fromkeys(ends)), f"{self.nonfinite:,} NaN or infinite" if self.nonfinite else ""]
        return ", ".join(filter(None, parts))


@dataclass
class IterationSample:
    """One iteration."""

    #: How many came before it.
    ordinal: int
    iteration: Iteration
    form: str
    range: Range
    mean: float
    #: Over this iteration and those after it that were not kept.
    span: Range


class Series:
    """Totals over all iterations, and up to `keep` of them, evenly spaced, with the last few."""

    def __init__(self, keep: int) -> None:
        self.count, self.range = 0, Range()
        #: The type and shape in the first and the last iteration, and whether any two differed.
        self.first_form = self.last_form = ""
        self.changes_form = False
        self._total, self._numbers = 0.0, 0
        self._keep, self._stride = keep, 1
        self._spaced: list[IterationSample] = []
        self._last: deque[IterationSample] = deque(maxlen=LAST_KEPT)

    @property
    def mean(self) -> float:
        return self._total / self._numbers if self._numbers else math.nan

    @property
    def form(self) -> str:
        if not self.changes_form:
            return self.first_form
        return (
            f"{self.first_form}, changing"
            if self.first_form == self.last_form
            else f"{self.first_form} -> {self.last_form}"
        )

    @property
    def samples(self) -> list[IterationSample]:
        kept = {sample.ordinal: sample for sample in (*self._last, *self._spaced)}
        return [kept[ordinal] for ordinal in sorted(kept)]

    def extend(self, iterations: Sequence[Iteration], values: Sequence[Data] | None) -> None:
        """Without values it only notes the iterations, as for a body."""
        size = len(iterations)
        forms, figures = ([""] * size, _nothing(size)) if values is None else measure(values)
        self.first_form, self.last_form = self.first_form or forms[0], forms[-1]
        self.changes_form = self.changes_form or set(forms) != {self.first_form}
        self.range.widen(_range(figures, 0, size))
        self._total += sum(figures.total.tolist())
        self._numbers += int(figures.finite.sum())

        def sample(at: int, end: int) -> IterationSample:
            mean = float(figures.total[at] / figures.finite[at]) if figures.finite[at] else math.nan
            own = _range(figures, at, at + 1)
            return IterationSample(self.count + at, iterations[at], forms[at], own, mean, _range(figures, at, end))

        while self.count + size > self._keep * self._stride:
            self._stride *= 2
            for kept, dropped in zip(self._spaced[::2], self._spaced[1::2], strict=False):
                kept.span.widen(dropped.span)
            del self._spaced[1::2]
        if first := -self.count % self._stride:
            self._spaced[-1].span.widen(_range(figures, 0, first))
        self._spaced += [sample(at, at + self._stride) for at in range(first, size, self._stride)]
        if self.count + size > self._keep - LAST_KEPT:
            self._last.extend(sample(at, at + 1) for at in range(max(size - LAST_KEPT, 0), size))
        self.count += size


def measure(values: Sequence[Data]) -> tuple[list[str], Figures]:
    """Each value's form and figures. Tensors of one shape are measured together, which is many times faster."""
    first = values[0]
    if isinstance(first, np.ndarray) and len({getattr(value, "shape", None) for value in values}) == 1:
        rows = first if len(values) == 1 else np.array(values)
        return [describe_data(first)] * len(values), _figures(rows.reshape(len(values), first.size))
    each = [_figures(_numbers(value).reshape(1, -1)) for value in values]
    return list(map(describe_data, values)), Figures(*map(np.concatenate, zip(*each, strict=True)))


def summary(data: Data) -> str:
    """Such as `float32[2, 3], -1 to 0.5`."""
    return ", ".join(filter(None, [describe_data(data), str(range_of(data))]))


def range_of(data: Data) -> Range:
    return _range(measure([data])[1], 0, 1)


def number(value: float) -> str:
    if math.isnan(value):
        return ""
    return str(int(value)) if value.is_integer() and abs(value) < 1e9 else f"{value:.4g}"


def _numbers(data: Data) -> NDArray[Any]:
    if isinstance(data, list):
        parts = [_numbers(item) for item in data]
        return np.concatenate(parts) if parts else np.zeros(0)
    if isinstance(data, dict):
        return np.array(list(data.values()))
    return np.zeros(0) if data is None else data.ravel()


def _figures(rows: NDArray[Any]) -> Figures:
    if rows.dtype.kind in "OUS" or not rows.size:
        return _nothing(len(rows))
    rows = np.abs(rows) if rows.dtype.kind == "c" else storable(rows)
    count = np.full(len(rows), rows.shape[1])
    with np.errstate(all="ignore"):
        total = rows.sum(axis=1, dtype=np.float64)
        if np.isfinite(total).all():
            return Figures(rows.min(axis=1).astype(float), rows.max(axis=1).astype(float), total, count, count * 0)
        finite = np.isfinite(rows)
        low, high = rows.min(axis=1, where=finite, initial=np.inf), rows.max(axis=1, where=finite, initial=-np.inf)
        total = rows.sum(axis=1, dtype=np.float64, where=finite)
    return Figures(low.astype(float), high.astype(float), total, finite.sum(axis=1), count - finite.sum(axis=1))


def _nothing(size: int) -> Figures:
    zeros = np.zeros(size, np.int64)
    return Figures(np.full(size, np.inf), np.full(size, -np.inf), np.zeros(size), zeros, zeros)


def _range(figures: Figures, start: int, end: int) -> Range:
    if end - start == 1:
        return Range(float(figures.low[start]), float(figures.high[start]), int(figures.nonfinite[start]))
    part = slice(start, end)
    return Range(float(figures.low[part].min()), float(figures.high[part].max()), int(figures.nonfinite[part].sum()))
