"""Runs a model under a recorder, alone or against another run."""

import logging
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxferry.debug.flat import Flat, Iteration
from onnxferry.debug.series import Series, number
from onnxferry.debug.trace.compare import Comparer, Spool, counterparts, in_one_type
from onnxferry.debug.trace.nonfinite import first_nonfinite
from onnxferry.debug.trace.recorder import Recorder, TraceSettings
from onnxferry.debug.watcher import Stop
from onnxferry.errors import InputError, OnnxferryError, OutputError, UsageError, listed
from onnxferry.graph import scopes
from onnxferry.graph.comparison import compare_results
from onnxferry.graph.data import Data, flatten
from onnxferry.graph.labels import label
from onnxferry.graph.origins import Origin
from onnxferry.io.saving import sources_of
from onnxferry.ops.registry import Registry
from onnxferry.proof.tolerance import Allowance, judge, size_of, why_it_shows_nothing
from onnxferry.runtime.feeds import checked_feeds
from onnxferry.runtime.sessions import Runtime, ort_session

logger = logging.getLogger(__name__)

# Values below this size would agree within the usual absolute tolerance, whatever they are.
_TINY = 1e-3


class TracedModel(NamedTuple):
    """A model, what runs it, and on what."""

    flat: Flat
    runtime: Runtime
    feeds: Mapping[str, Data]
    #: What messages call it.
    name: str = ""


@dataclass(frozen=True)
class Trace:
    """What a model did.

    Attributes:
        outputs: The model's outputs by name. Empty if the trace stopped.
        values: The chosen values by path, each by iteration. Outside all loops, that is the empty tuple.
        stop: Why the trace ended early. None if it did not.
        agreement: How closely the run matched the other, in words, if it was compared and did match.
        nonfinite: Where the first NaN or infinity was computed, and after an infinity the first NaN. Empty if nowhere.
    """

    outputs: dict[str, Data] = field(repr=False)
    values: dict[str, dict[Iteration, Data]] = field(repr=False)
    stop: Stop | None
    agreement: str
    nonfinite: tuple[Stop, ...]
    _flat: Flat = field(repr=False)
    _series: dict[ir.Value | ir.Graph, Series] = field(repr=False)
    _chosen: dict[str, ir.Value] = field(repr=False)
    #: The files that the models came from.
    sources: list[Path] = field(repr=False)
    #: The loops that were running when it stopped.
    last_loops: list[Origin] = field(repr=False)
    settings: TraceSettings = field(repr=False)
    #: If only some iterations were recorded, the highest index that each loop's body reached.
    reach: dict[Origin, int] = field(repr=False)

    def rows(self, value: str | None = None) -> list[tuple[str, ...]]:
        """A table of each value's shape, range and mean, and of how often each body ran. The first row is its head.

        With one of the keys of `values`, the same for each iteration of that value.
        """
        if value is not None:
            return self._iteration_rows(self._chosen[value])
        rows: list[tuple[str, ...]] = [("value", "times", "type and shape", "range", "mean")]
        self._add_rows(self._flat.model.graph, "", rows)
        return rows

    def arrays(self) -> dict[str, Data]:
        """The outputs, and each chosen value as `path@2,5`, or outside all loops as `path`."""
        return self.outputs | {
            f"{path}@{','.join(map(str, iteration))}" if iteration else path: data
            for path, by_iteration in self.values.items()
            for iteration, data in by_iteration.items()
        }

    def _iteration_rows(self, value: ir.Value) -> list[tuple[str, ...]]:
        samples = self._series[value].samples if value in self._series else []
        rows: list[tuple[str, ...]] = [("iteration", "type and shape", "range", "mean")]
        for before, sample in zip([None, *samples], samples, strict=False):
            if before is not None and (skipped := sample.ordinal - before.ordinal - 1):
                rows.append((f"({skipped:,} more)", "", "", ""))
            when = self._flat.describe(value.graph, sample.iteration) or "once"
            rows.append((when, sample.form, str(sample.range), number(sample.mean)))
        return rows

    def by_place(self) -> dict[Origin, tuple[Series, list[Origin]]]:
        """The series of each value and body that ran, with the loops around it."""
        flat = self._flat
        return {
            place: (series, [flat.place(loop) for loop in flat.loops(graph)])
            for thing, series in self._series.items()
            for graph in [thing if isinstance(thing, ir.Graph) else thing.graph]
            for place in flat.places(thing)
        }

    def is_of(self, model: ir.Model) -> bool:
        """Whether the model has the values of the one that was traced."""
        ours, theirs = ({value.name for value in scopes.values(each)} for each in (self._flat.given, model))
        return ours == theirs

    def _add_rows(self, graph: ir.Graph, indent: str, rows: list[tuple[str, ...]]) -> None:
        home = self._flat.place(graph) if indent else Origin("")

        def add(values: list[ir.Value]) -> None:
            for value in values:
                if (series := self._series.get(value)) is not None:
                    place = self._flat.place(value)
                    name = place.path.removeprefix(f"{home.path}/") if indent and place.calls == home.calls else place
                    rows.append(
                        (f"{indent}{name}", f"{series.count:,}", series.form, str(series.range), number(series.mean))
                    )

        add([value for value in scopes.defined(graph) if value.producer() is None])
        for node in graph:
            for _, body in sorted(scopes.bodies(node), key=lambda pair: pair[0] != "then_branch"):
                if self._flat.opaque_around(body) is not None:
                    rows.append((f"{indent}{self._flat.place(body)}/", "?", "not stepped through", "", ""))
                    continue
                count = self._series[body].count if body in self._series else 0
                note = "" if node.op_type != "If" else "taken" if count else "not taken"
                rows.append((f"{indent}{self._flat.place(body)}/", f"{count:,}", note, "", ""))
                if count:
                    self._add_rows(body, f"{indent}  ", rows)
            add(list(node.outputs))


def record(
    subject: TracedModel,
    registry: Registry,
    settings: TraceSettings,
    other: TracedModel | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Trace:
    depth = max(len(subject.flat.loops(graph)) for graph in scopes.graphs(subject.flat.model))
    if len(settings.iteration) > depth:
        raise InputError(f"the iteration has {len(settings.iteration)} indices, but loops nest only {depth} deep.")
    if other is None:
        recorder, agreement = Recorder(subject.flat, settings), ""
        outputs, stop = recorder.run(subject.runtime, registry, subject.feeds)
    else:
        recorder, outputs, stop, agreement = _compare(subject, other, registry, settings, (rtol, atol))
    recorder.finish()
    if settings.iteration and not any(
        len(subject.flat.loops(body)) >= len(settings.iteration)
        for body in recorder.series
        if isinstance(body, ir.Graph)
    ):
        logger.warning(
            f"the run had no iteration {_written(settings.iteration)}, so none is recorded. "
            "Without --iteration, the table tells how often each body ran."
        )
    if stop is None and recorder.saw_float16 and subject.runtime is ort_session and subject.flat.owners:
        outputs = _as_in_one_piece(subject, registry, outputs)
    values = {str(place): by_iteration for place, by_iteration in recorder.saved.items()}
    chosen = {str(place): value for place, value in settings.chosen.items()}
    sources = [file for each in (subject, other) if each for file in sources_of(each.flat.given)]
    loops = [subject.flat.place(loop) for loop in subject.flat.loops(recorder.running[-1])]
    return Trace(
        outputs=outputs,
        values=values,
        stop=stop,
        agreement=agreement,
        nonfinite=first_nonfinite(subject.flat, recorder.series),
        _flat=subject.flat,
        _series=recorder.series,
        _chosen=chosen,
        sources=sources,
        last_loops=loops,
        settings=settings,
        reach={subject.flat.place(body): index for body, index in recorder.reach.items()},
    )


def _written(ranges: Sequence[range]) -> str:
    return ",".join(str(each[0]) if len(each) == 1 else f"{each[0]}-{each[-1]}" for each in ranges)


def _as_in_one_piece(subject: TracedModel, registry: Registry, traced: dict[str, Data]) -> dict[str, Data]:
    """ONNX Runtime keeps a float16 value as float on its way past control flow, which stepping cannot repeat."""
    with subject.runtime(subject.flat.given, registry) as session:
        outputs = session(subject.feeds)
    if not (comparison := compare_results(traced, outputs, rtol=0, atol=0)).agrees:
        logger.warning(
            "ONNX Runtime skips some roundings to float16 when it runs the model in one piece. The outputs are those "
            f"of such a run, from which the recorded ones differ by up to {comparison.largest:.2g}."
        )
    return outputs


def _compare(
    subject: TracedModel,
    other: TracedModel,
    registry: Registry,
    settings: TraceSettings,
    tolerances: tuple[float | None, float | None],
) -> tuple[Recorder, dict[str, Data], Stop | None, str]:
    pairs = counterparts(subject.flat, other.flat)
    if all(value.producer() is None for value in pairs):
        raise InputError(f"{other.name} computes no value of the same name, so there is nothing to compare.")
    try:
        with tempfile.TemporaryFile(prefix="onnxferry-") as file:
            spool = Spool(other.flat, settings.max_iterations, set(pairs.values()), file)
            its_outputs, its_stop = spool.run(other.runtime, registry, other.feeds)
            comparer = Comparer(pairs, spool, other.name, *tolerances)
            comparer.cut_short = its_stop.message if its_stop else ""
            recorder = Recorder(subject.flat, settings, comparer)
            outputs, stop = recorder.run(subject.runtime, registry, subject.feeds)
            stop = stop or _unmatched(comparer, recorder, other.name, its_stop)
    except OSError as error:
        raise OutputError(
            f"the values to compare cannot be kept in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR."
        ) from error
    doubts: list[str] = []
    stop = stop or _compare_outputs(outputs, its_outputs, other.name, tolerances, doubts)
    if stop is not None:
        return recorder, {}, stop, ""
    recorded = sum(isinstance(thing, ir.Value) for thing in recorder.series)
    unmatched = max(recorded - len(comparer.compared), 0)
    agreement = (
        f"{len(comparer.compared):,} values match {other.name} in every iteration. "
        f"The largest difference is {comparer.largest:.2g}."
    ) + (f" {unmatched:,} more have no counterpart there." if unmatched else "")
    if doubts:
        agreement += f" That shows little of the outputs: {listed(doubts, 4)}."
    return recorder, outputs, None, agreement


def _compare_outputs(
    ours: dict[str, Data],
    theirs: dict[str, Data],
    name: str,
    tolerances: tuple[float | None, float | None],
    doubts: list[str],
) -> Stop | None:
    """Outputs that were renamed are paired in their order. Those whose agreement shows nothing go into `doubts`."""
    only_ours, only_theirs = ([key for key in a if key not in b] for a, b in ((ours, theirs), (theirs, ours)))
    renamed = dict(zip(only_ours, only_theirs, strict=True)) if len(only_ours) == len(only_theirs) else {}
    for output, data in ours.items():
        if (other := renamed.get(output, output)) not in theirs:
            doubts.append(f"the output {output} has no counterpart")
            continue
        got, expected = in_one_type(flatten({output: data}), flatten({output: theirs[other]}))
        for key in got.keys() & expected.keys():
            problem = judge(key, got[key], expected[key], Allowance(*tolerances, is_recorded=True)).difference.problem
            if problem and (other != output or size_of(expected[key]) < _TINY):
                message = f"the output {output} differs from the output {other} of {name}: {problem}"
                return Stop("difference", output, (), message)
        why = why_it_shows_nothing(list(expected.values()))
        if why in ("empty", "all NaN"):
            doubts.append(f"{output} is {why}")
    return None


def _unmatched(comparer: Comparer, recorder: Recorder, name: str, its_stop: Stop | None) -> Stop | None:
    """What is wrong although every value of our run has passed."""
    if (left_over := comparer.left_over(recorder)) is not None:
        value, iteration = left_over
        place, when = recorder.flat.place(value), recorder.flat.describe(value.graph, iteration)
        message = f"{name} computes {place}{f' at {when}' if when else ''}, which this run does not."
        return Stop("difference", place.path, iteration, message, place.calls)
    return its_stop and Stop("difference", "", (), f"{name} did not finish: {its_stop.message}")


def checked_iteration(iteration: Sequence[int] | int) -> Iteration:
    indices = tuple(iteration) if isinstance(iteration, Iterable) else (iteration,)
    if not all(isinstance(index, int | np.integer) and index >= 0 for index in indices):
        raise UsageError(f"an iteration is an index from 0 for each loop, such as (2, 5), not {iteration!r}.")
    return tuple(map(int, indices))


def checked_ranges(iteration: Sequence[int | range] | int | range) -> tuple[range, ...]:
    """For each loop, the indices to record."""
    items = iteration if isinstance(iteration, Iterable) and not isinstance(iteration, range) else (iteration,)
    ranges = []
    for item in items:
        if not isinstance(item, range):
            (index,) = checked_iteration([item])
            ranges.append(range(index, index + 1))
        elif item and item.start >= 0 and item.step == 1:
            ranges.append(item)
        else:
            raise UsageError(f"a range of iterations counts up by 1 from 0 or more, and is not empty, unlike {item!r}.")
    return tuple(ranges)


def refitted_feeds(model: ir.Model, feeds: Mapping[str, Data]) -> dict[str, Data]:
    """The same inputs for a rewritten model, whose types may be narrower."""
    types = {value.name: value.dtype for value in model.graph.inputs if isinstance(value.type, ir.TensorType)}
    given = {
        name: data.astype(dtype.numpy()) if isinstance(data, np.ndarray) and (dtype := types.get(name)) else data
        for name, data in feeds.items()
    }
    try:
        return checked_feeds(model, given)
    except OnnxferryError as error:
        raise InputError(f"{label(model)}, to compare with: {error}") from error
