"""Takes down every value in every iteration."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array, Data, flatten, storable
from onnxferry.debug.flat import Flat, Iteration, flat_source
from onnxferry.debug.series import Series, measure
from onnxferry.debug.trace.sampling import IterationChooser
from onnxferry.debug.watcher import MAX_ITERATIONS, Watcher
from onnxferry.errors import UnsupportedError
from onnxferry.graph.origins import Origin
from onnxferry.runtime.interpreter import Instruction, Scope, read_all

MOST_SAVED_ARRAYS, MOST_SAVED_BYTES = 100_000, 2**31
_BATCH_ROWS, _BATCH_BYTES = 1024, 2**18
# The series are thinned when this many figures wait, and this many more for each node in a loop.
_MOST_WAITING, _WAITING_PER_NODE = 4096, 256
# What a batch takes in memory apart from its rows, in rows.
_BATCH_OVERHEAD = 8

#: Looks at a value of the flat model as it is computed, and returns what is wrong with it, if anything.
Test = Callable[[ir.Value, Iteration, Data], str | None]


@dataclass(frozen=True)
class TraceSettings:
    #: The values to keep whole.
    chosen: Mapping[Origin, ir.Value] = field(default_factory=dict)
    #: Record only the iterations that begin so.
    iteration: tuple[range, ...] = ()
    stop_at_nan: bool = False
    allow_infinity: bool = False
    max_iterations: int = MAX_ITERATIONS
    #: The command-line arguments that repeat the run, without --iteration. The model comes first.
    arguments: tuple[str, ...] = ()
    profile: bool = False


class _Batch:
    """Iterations that wait to be measured together."""

    def __init__(self, graph: ir.Graph, series: list[Series]) -> None:
        self.graph, self.series = graph, series
        self.iterations: list[Iteration] = []
        self.rows: list[list[Data]] = []
        self.bytes = 0

    def flush(self) -> None:
        if self.iterations:
            columns: Sequence[Any] = list(zip(*self.rows, strict=True)) if self.rows else [None]
            for series, column in zip(self.series, columns, strict=True):
                series.extend(self.iterations, column)
        self.iterations, self.rows, self.bytes = [], [], 0


class Recorder(Watcher):
    """After `finish`, `series` has each value and each body that ran, in the order in which they first did."""

    def __init__(self, flat: Flat, settings: TraceSettings, differs: Test | None = None) -> None:
        super().__init__(flat, settings.max_iterations)
        self._settings, self._differs = settings, differs
        self.series: dict[ir.Value | ir.Graph, Series] = {}
        self.saved: dict[Origin, dict[Iteration, Data]] = {place: {} for place in settings.chosen}
        self._chosen: defaultdict[ir.Value, list[Origin]] = defaultdict(list)
        for place, value in settings.chosen.items():
            self._chosen[value].append(place)
        self._chosen_graphs = {value.graph for value in self._chosen}
        self._saved_arrays = self._saved_bytes = 0
        self._batches: dict[object, _Batch] = {}
        self._chooser, self._waiting = IterationChooser(flat), 0
        #: Where only some iterations are asked for, the highest index that each loop's body reached.
        self.reach: dict[ir.Graph, int] = {}

    def finish(self) -> None:
        for batch in self._batches.values():
            batch.flush()
        self._chooser.thin(self.series)
        self._waiting = 0

    def _flush(self, batch: _Batch) -> None:
        rows = len(batch.iterations)
        batch.flush()
        if self.iteration:
            self._wait(len(batch.series), rows)

    def _wait(self, series: int, rows: int) -> None:
        self._waiting += series * (rows + _BATCH_OVERHEAD)
        if self._waiting > _MOST_WAITING + _WAITING_PER_NODE * self._chooser.repeated:
            self.finish()

    def wants(self, value: ir.Value) -> bool:
        return super().wants(value) or value in self._chosen

    def entered(self, body: ir.Graph) -> None:
        if self._settings.iteration and self.iteration:
            self.reach[body] = max(self.reach.get(body, 0), self.iteration[-1])
            if not self._is_asked_for():
                return
        batch = self._batches.get(body) or self._start(body, [body])
        batch.iterations.append(self.iteration)
        if len(batch.iterations) == _BATCH_ROWS:
            self._flush(batch)

    def listen(self, originals: list[ir.Value], values: list[ir.Value]) -> Instruction:
        saving = [(at, place) for at, value in enumerate(originals) for place in self._chosen.get(value, ())]
        testing, filtering = self._settings.stop_at_nan or self._differs is not None, bool(self._settings.iteration)

        def step(scope: Scope) -> None:
            row = read_all(scope, values)
            if not filtering or self._is_asked_for():
                batch = self._batches.get(step) or self._start(step, originals)
                batch.iterations.append(self.iteration)
                batch.rows.append(row)
                for data in row:
                    batch.bytes += getattr(data, "nbytes", _BATCH_BYTES)
                if batch.bytes >= _BATCH_BYTES or len(batch.rows) == _BATCH_ROWS:
                    self._flush(batch)
                for at, place in saving:
                    self._save(place, row[at])
            if testing:
                self._test(originals, row, scope)

        return step

    def batch_limit(self, node: ir.Node) -> int:
        body = (flat_source(node) or node).attributes["body"].as_graph()
        return 0 if self._differs is not None or body in self._chosen_graphs else self.iterations_left

    def take_batch(self, node: ir.Node, indices: range, columns: Mapping[ir.Value, Array]) -> bool:
        settings, outer = self._settings, self.iteration
        body = (flat_source(node) or node).attributes["body"].as_graph()
        own = {
            source: rows for value, rows in columns.items() if (source := flat_source(value)) and source.graph is body
        }
        if settings.stop_at_nan and any(_nonfinite(rows, settings.allow_infinity) for rows in own.values()):
            return False
        self.count_iterations(len(indices))
        asked = indices
        if settings.iteration:
            self.reach[body] = max(self.reach.get(body, 0), indices[-1])
            if not self._is_asked_for():
                return True
            for wanted in settings.iteration[len(outer) :][:1]:
                asked = range(max(indices.start, wanted.start), min(indices.stop, wanted.stop))
        if asked:
            for batch in self._batches.values():
                if batch.graph is body:
                    self._flush(batch)
            iterations = [(*outer, index) for index in asked]
            part = slice(asked.start - indices.start, asked.stop - indices.start)
            self.series.setdefault(body, Series()).extend(iterations, None)
            for value in filter(self.wants, own):
                self.series.setdefault(value, Series()).extend(iterations, own[value][part])
            self._wait(len(own) + 1, len(iterations))
        return True

    def _start(self, key: object, things: Sequence[ir.Value | ir.Graph]) -> _Batch:
        if any(thing in self.series for thing in things):
            # A stretch that failed is run again in parts. Its earlier iterations must come first.
            self.finish()
        self._batches[key] = _Batch(self.running[-1], [self.series.setdefault(thing, Series()) for thing in things])
        return self._batches[key]

    def _is_asked_for(self) -> bool:
        return all(index in asked for asked, index in zip(self._settings.iteration, self.iteration, strict=False))

    def _save(self, place: Origin, data: Data) -> None:
        arrays = flatten({"": data}).values()
        self._saved_arrays += len(arrays) or 1
        self._saved_bytes += sum(array.nbytes for array in arrays)
        if self._saved_arrays > MOST_SAVED_ARRAYS or self._saved_bytes > MOST_SAVED_BYTES:
            raise UnsupportedError(
                f"the values to save pass the limit of {MOST_SAVED_ARRAYS:,} arrays or {MOST_SAVED_BYTES >> 30} GiB. "
                "Choose fewer values, or narrow them with --iteration."
            )
        self.saved[place][self.iteration] = data

    def _test(self, originals: list[ir.Value], row: list[Data], scope: Scope) -> None:
        settings = self._settings
        for value, data in zip(originals, row, strict=True):
            if settings.stop_at_nan and (found := _nonfinite(data, settings.allow_infinity)):
                raise self.stop_at("nonfinite", value, f"stopped at the first {found}:", scope)
            if self._differs is not None and (problem := self._differs(value, self.iteration, data)):
                raise self.stop_at("difference", value, problem, scope)


def _nonfinite(data: Data, allow_infinity: bool) -> str | None:
    if isinstance(data, list | dict):
        figures = measure([data])[1]
        return "NaN" if figures.has_nan[0] else "infinity" if figures.nonfinite[0] and not allow_infinity else None
    if data is None or data.dtype.kind in "biuOUS":
        return None
    array = storable(data)
    if np.count_nonzero(np.isfinite(array)) == array.size:
        return None
    return "NaN" if np.isnan(array).any() else None if allow_infinity else "infinity"
