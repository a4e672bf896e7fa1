"""Runs a model under a recorder, alone or against another run."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxferry.comparison import compare_results
from onnxferry.data import Data, flatten
from onnxferry.debug.flat import Flat
from onnxferry.debug.trace.compare import Comparer, in_one_type
from onnxferry.debug.trace.nonfinite import first_nonfinite
from onnxferry.debug.trace.pairing import paired_names, pairs_by_evidence, pairs_by_name
from onnxferry.debug.trace.profile import Deviation, Profiler, total_errors
from onnxferry.debug.trace.recorder import Recorder, TraceSettings
from onnxferry.debug.trace.result import Trace
from onnxferry.debug.trace.spool import Spool, Spooler, scratch_file
from onnxferry.debug.watcher import Stop
from onnxferry.errors import InputError, OnnxferryError, listed
from onnxferry.graph import scopes
from onnxferry.graph.labels import label
from onnxferry.graph.randomness import random_values
from onnxferry.io.saving import sources_of
from onnxferry.ops.registry import Registry
from onnxferry.proof.expected import compare_runs
from onnxferry.proof.trial import Terms
from onnxferry.runtime.feeds import checked_feeds, fed_inputs, in_types_of
from onnxferry.runtime.remote import Values
from onnxferry.runtime.sessions import Runtime, ort_session

logger = logging.getLogger(__name__)


class TracedModel(NamedTuple):
    """A model, what runs it, and on what."""

    flat: Flat
    runtime: Runtime
    feeds: Mapping[str, Data]
    #: What messages call it.
    name: str = ""


class _Recording(NamedTuple):
    recorder: Recorder
    outputs: dict[str, Data]
    stop: Stop | None
    agreement: str = ""
    profile: tuple[Deviation, ...] = ()
    errors: Mapping[ir.Value, float] = {}


def record(
    traced: TracedModel,
    registry: Registry,
    settings: TraceSettings,
    other: TracedModel | None,
    terms: Terms,
) -> Trace:
    depth = max(len(traced.flat.loops(graph)) for graph in scopes.graphs(traced.flat.model))
    if len(settings.iteration) > depth:
        raise InputError(f"the iteration has {len(settings.iteration)} indices, but loops nest only {depth} deep.")
    if other is None:
        recorder = Recorder(traced.flat, settings)
        run = _Recording(recorder, *recorder.run(traced.runtime, registry, traced.feeds))
    elif settings.profile:
        run = _profile(traced, other, registry, settings)
    else:
        run = _compare(traced, other, registry, settings, terms)
    recorder, outputs, stop = run.recorder, run.outputs, run.stop
    recorder.finish()
    if settings.iteration and not any(
        len(traced.flat.loops(body)) >= len(settings.iteration)
        for body in recorder.series
        if isinstance(body, ir.Graph)
    ):
        logger.warning(
            f"the run had no iteration {_written(settings.iteration)}, so none is recorded. "
            "Without --iteration, the table tells how often each body ran."
        )
    if stop is None and recorder.saw_float16 and traced.runtime is ort_session and traced.flat.owners:
        outputs = _as_in_one_piece(traced, registry, outputs)
    values = {str(place): by_iteration for place, by_iteration in recorder.saved.items()}
    chosen = {str(place): value for place, value in settings.chosen.items()}
    sources = [file for each in (traced, other) if each for file in sources_of(each.flat.given)]
    loops = [traced.flat.place(loop) for loop in traced.flat.loops(recorder.running[-1])]
    return Trace(
        outputs=outputs,
        values=values,
        stop=stop,
        agreement=run.agreement,
        profile=run.profile,
        errors={place: error for value, error in run.errors.items() for place in traced.flat.places(value)},
        nonfinite=first_nonfinite(traced.flat, recorder.series),
        _flat=traced.flat,
        _series=recorder.series,
        _chosen=chosen,
        sources=sources,
        last_loops=loops,
        settings=settings,
        reach={traced.flat.place(body): index for body, index in recorder.reach.items()},
    )


def _written(ranges: Sequence[range]) -> str:
    return ",".join(str(each[0]) if len(each) == 1 else f"{each[0]}-{each[-1]}" for each in ranges)


def _as_in_one_piece(traced: TracedModel, registry: Registry, stepped: dict[str, Data]) -> dict[str, Data]:
    """ONNX Runtime keeps a float16 value as float on its way past control flow, which stepping cannot repeat."""
    with traced.runtime(traced.flat.given, registry) as session:
        outputs = session(traced.feeds)
    if not (comparison := compare_results(stepped, outputs, rtol=0, atol=0)).agrees:
        logger.warning(
            "ONNX Runtime skips some roundings to float16 when it runs the model in one piece. The outputs are those "
            f"of such a run, from which the recorded ones differ by up to {comparison.largest:.2g}."
        )
    return outputs


def _profile(traced: TracedModel, other: TracedModel, registry: Registry, settings: TraceSettings) -> _Recording:
    with scratch_file() as file:
        ours, theirs = Spool(traced.flat, file), Spool(other.flat, file)
        _, its_stop = Spooler(theirs, settings.max_iterations).run(other.runtime, registry, other.feeds)
        recorder = Recorder(traced.flat, settings, ours.add)
        outputs, stop = recorder.run(traced.runtime, registry, traced.feeds)
        found = pairs_by_evidence(ours, theirs)
        pairs = {value: found[value] for value in ours if value in found}
        errors = total_errors(pairs, ours, theirs)
        profiler = Profiler(traced.flat, settings.max_iterations, pairs, theirs)
        _, last_stop = profiler.run(traced.runtime, registry, traced.feeds)
    if its_stop is not None:
        stop = stop or Stop("failure", "", (), f"{other.name} did not finish: {its_stop.message}")
    if last_stop is not None:
        message = f"the profile is incomplete. Given the values of {other.name}, the run ended: {last_stop.message}"
        stop = stop or dataclasses.replace(last_stop, message=message)
    ranking = profiler.ranking(errors)
    if not (ranking or stop):
        raise InputError(f"no value has a counterpart in {other.name}, so there is nothing to compare.")
    computed = [value for value in ours if value.producer() is not None]
    outs = traced.flat.model.graph.outputs
    ends = {value.name: f"{errors[value]:.2g}" if value in errors else "no counterpart" for value in outs}
    agreement = (
        f"{sum(value in errors for value in computed):,} of {len(computed):,} computed values have a counterpart in "
        f"{other.name}. The errors of the outputs: {listed(f'{name} {error}' for name, error in ends.items())}."
    )
    return _Recording(recorder, {} if stop else outputs, stop, "" if stop else agreement, ranking, errors)


def _compare(
    traced: TracedModel,
    other: TracedModel,
    registry: Registry,
    settings: TraceSettings,
    terms: Terms,
) -> _Recording:
    pairs = pairs_by_name(traced.flat, other.flat)
    if all(value.producer() is None for value in pairs):
        raise InputError(f"{other.name} computes no value of the same name, so there is nothing to compare.")
    random = random_values(traced.flat.model.graph)
    pairs = {value: twin for value, twin in pairs.items() if value not in random}
    with scratch_file() as file:
        spooler = Spooler(Spool(other.flat, file), settings.max_iterations, set(pairs.values()))
        its_outputs, its_stop = spooler.run(other.runtime, registry, other.feeds)
        comparer = Comparer(pairs, spooler, other.name, terms.settings.rtol, terms.settings.atol)
        comparer.cut_short = its_stop.message if its_stop else ""
        recorder = Recorder(traced.flat, settings, comparer)
        outputs, stop = recorder.run(traced.runtime, registry, traced.feeds)
        stop = stop or _unmatched(comparer, recorder, other.name, its_stop)
    if stop is not None:
        return _Recording(recorder, {}, stop)
    names, got, expected = _paired_outputs(outputs, its_outputs)
    comparison = compare_runs(traced.flat.given, dict(traced.feeds), got, expected, terms)
    if wrong := next((each for each in comparison.differences if each.problem), None):
        output = max(filter(wrong.name.startswith, names), key=len)
        message = f"the output {wrong.name} differs from the output {names[output]} of {other.name}: {wrong.problem}"
        return _Recording(recorder, {}, Stop("difference", output, (), message))
    alone = [name for name in outputs if name not in names and not flatten({name: outputs[name]}).keys() & names.keys()]
    doubts = [f"the output {name} has no counterpart" for name in alone]
    doubts += [f"{key} is {why}" for key, why in comparison.doubts.items()]
    comparer.compared.update(
        v for v in traced.flat.model.graph.outputs if v.name not in alone and v in recorder.series and v not in random
    )
    recorded = sum(isinstance(thing, ir.Value) for thing in recorder.series)
    unmatched = max(recorded - len(comparer.compared), 0)
    agreement = (
        f"{len(comparer.compared):,} values match {other.name} in every iteration. "
        f"The largest difference is {max(comparer.largest, comparison.largest):.2g}."
    )
    if unmatched:
        agreement += f" {unmatched:,} more {'are random or have' if random else 'have'} no counterpart there."
    if doubts:
        agreement += f" That shows little of the outputs: {listed(doubts, 4)}."
    return _Recording(recorder, outputs, None, agreement)


def _paired_outputs(ours: Values, theirs: Values) -> tuple[dict[str, str], Values, Values]:
    """Their name for each of our outputs, and the tensors of both under ours. Renamed ones are paired in order."""
    # A rewrite may have made a sequence the tensors `y[0]`, `y[1]` and so on.
    if ours.keys() != theirs.keys() and flatten(ours).keys() == flatten(theirs).keys():
        ours, theirs = {**flatten(ours)}, {**flatten(theirs)}
    names = paired_names(ours, theirs)
    got, expected = {name: ours[name] for name in names}, {name: theirs[other] for name, other in names.items()}
    return names, *in_one_type(flatten(got), flatten(expected))


def _unmatched(comparer: Comparer, recorder: Recorder, name: str, its_stop: Stop | None) -> Stop | None:
    """What is wrong although every value of our run has passed."""
    if (left_over := comparer.left_over(recorder)) is not None:
        value, iteration = left_over
        place, when = recorder.flat.place(value), recorder.flat.when(value.graph, iteration)
        message = f"{name} computes {place}{when}, which this run does not."
        return Stop("difference", place.path, iteration, message, place.calls)
    return its_stop and Stop("difference", "", (), f"{name} did not finish: {its_stop.message}")


def refitted_feeds(model: ir.Model, feeds: Mapping[str, Data]) -> dict[str, Data]:
    """The same inputs for a rewritten model, whose types may be narrower, and whose names may be others."""
    inputs = {str(value.name): value for value in model.graph.inputs}
    if not feeds.keys() <= inputs.keys():
        names = paired_names(feeds, (str(value.name) for value in fed_inputs(model)))
        feeds = {names.get(name, name): data for name, data in feeds.items()}
    try:
        return checked_feeds(model, in_types_of(inputs, feeds))
    except OnnxferryError as error:
        raise InputError(f"{label(model)}, to compare with: {error}") from error
