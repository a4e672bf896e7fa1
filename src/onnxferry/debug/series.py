"""What one value held over its iterations, in bounded memory."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxferry.data import Array, Data, describe_data, storable
from onnxferry.debug.flat import Iteration
from onnxferry.runtime.sequences import GrowingSequence


class Figures(NamedTuple):
    """Each is an array with one entry for each iteration. All but the last two are of the finite numbers."""

    low: NDArray[Any]
    high: NDArray[Any]
    total: NDArray[Any]
    finite: NDArray[Any]
    nonfinite: NDArray[Any]
    has_nan: NDArray[Any]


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


class _Chunk(NamedTuple):
    """Iterations of which it is not yet known whether they are kept."""

    first_ordinal: int
    iterations: Sequence[Iteration]
    forms: list[str]
    figures: Figures

    def sample(self, at: int, end: int) -> IterationSample:
        figures = self.figures
        mean = float(figures.total[at] / figures.finite[at]) if figures.finite[at] else math.nan
        own, span = _range(figures, at, at + 1), _range(figures, at, end)
        return IterationSample(self.first_ordinal + at, self.iterations[at], self.forms[at], own, mean, span)


class Series:
    """Totals over all iterations, and the figures of each iteration that `thin` has not dropped."""

    def __init__(self) -> None:
        self.count, self.range = 0, Range()
        #: The type and shape in the first and the last iteration, and whether any two differed.
        self.first_form = self.last_form = ""
        self.changes_form = False
        self.first: Iteration | None = None
        self.first_nonfinite: Iteration | None = None
        self.first_nan: Iteration | None = None
        self._total, self._numbers = 0.0, 0
        self._kept: list[IterationSample] = []
        self._chunks: list[_Chunk] = []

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
    def landmarks(self) -> set[Iteration]:
        """The iterations that are never dropped."""
        return {each for each in (self.first, self.first_nonfinite, self.first_nan) if each is not None}

    @property
    def samples(self) -> list[IterationSample]:
        waiting = (chunk.sample(at, at + 1) for chunk in self._chunks for at in range(len(chunk.iterations)))
        return [*self._kept, *waiting]

    def iterations(self) -> list[Iteration]:
        """Those of `samples`."""
        waiting = itertools.chain.from_iterable(chunk.iterations for chunk in self._chunks)
        return [*(sample.iteration for sample in self._kept), *waiting]

    def extend(self, iterations: Sequence[Iteration], values: Sequence[Data] | Array | None) -> None:
        """Without values it only notes the iterations, as for a body."""
        size = len(iterations)
        forms, figures = ([""] * size, _nothing(size)) if values is None else measure(values)
        self.first_form, self.last_form = self.first_form or forms[0], forms[-1]
        self.changes_form = self.changes_form or set(forms) != {self.first_form}
        self.range.widen(whole := _range(figures, 0, size))
        self._total += sum(figures.total.tolist())
        self._numbers += int(figures.finite.sum())
        if self.first is None:
            self.first = iterations[0]
        if whole.nonfinite and self.first_nonfinite is None:
            self.first_nonfinite = iterations[int(np.argmax(figures.nonfinite > 0))]
        if whole.nonfinite and self.first_nan is None and figures.has_nan.any():
            self.first_nan = iterations[int(np.argmax(figures.has_nan > 0))]
        self._chunks.append(_Chunk(self.count, iterations, forms, figures))
        self.count += size

    def thin(self, kept: set[Iteration]) -> None:
        """Drops all but these iterations and the landmarks. The span of the sample before takes each one in."""
        kept, samples = kept if self.landmarks <= kept else kept | self.landmarks, []
        for sample in self._kept:
            if sample.iteration in kept:
                samples.append(sample)
            else:
                samples[-1].span.widen(sample.span)
        for chunk in self._chunks:
            places = list(itertools.compress(itertools.count(), map(kept.__contains__, chunk.iterations)))
            bounds = [*places, len(chunk.iterations)]
            if bounds[0]:
                samples[-1].span.widen(_range(chunk.figures, 0, bounds[0]))
            samples += [chunk.sample(at, end) for at, end in itertools.pairwise(bounds)]
        self._kept, self._chunks = samples, []


def measure(values: Sequence[Data] | Array) -> tuple[list[str], Figures]:
    """Each value's form and figures. Tensors of one shape are measured together, which is many times faster."""
    if not isinstance(values, np.ndarray):
        first = values[0]
        if isinstance(first, np.ndarray) and len({getattr(value, "shape", None) for value in values}) == 1:
            values = first[None] if len(values) == 1 else np.array(values)
    if isinstance(values, np.ndarray):
        first = values[0, ...]
        return [describe_data(first)] * len(values), _figures(values.reshape(len(values), first.size))
    each = [_figures_of(value) for value in values]
    figures = Figures(*map(np.concatenate, zip(*each, strict=True))) if each[1:] else each[0]
    return list(map(describe_data, values)), figures


def _figures_of(data: Data) -> Figures:
    """Of a sequence that grows, only the new elements are measured."""
    if not isinstance(data, GrowingSequence):
        return _figures(_numbers(data).reshape(1, -1))
    count, known = data.note or (0, _nothing(1))
    if count < len(data):
        new = _figures_of(data[count:])
        sums = (a + b for a, b in zip(known[2:], new[2:], strict=True))
        known = Figures(np.minimum(known.low, new.low), np.maximum(known.high, new.high), *sums)
        data.note = len(data), known
    return known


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
            zeros = count * 0
            return Figures(rows.min(axis=1).astype(float), rows.max(axis=1).astype(float), total, count, zeros, zeros)
        finite = np.isfinite(rows)
        low, high = rows.min(axis=1, where=finite, initial=np.inf), rows.max(axis=1, where=finite, initial=-np.inf)
        total = rows.sum(axis=1, dtype=np.float64, where=finite)
    numbers = finite.sum(axis=1)
    return Figures(low.astype(float), high.astype(float), total, numbers, count - numbers, np.isnan(rows).any(axis=1))


def _nothing(size: int) -> Figures:
    zeros = np.zeros(size, np.int64)
    return Figures(np.full(size, np.inf), np.full(size, -np.inf), np.zeros(size), zeros, zeros, zeros)


def _range(figures: Figures, start: int, end: int) -> Range:
    if end - start == 1:
        return Range(float(figures.low[start]), float(figures.high[start]), int(figures.nonfinite[start]))
    part = slice(start, end)
    return Range(float(figures.low[part].min()), float(figures.high[part].max()), int(figures.nonfinite[part].sum()))
