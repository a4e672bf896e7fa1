"""Refuses a conversion whose results depend on something that the run does not show, unless its test dumps do."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

from onnxferry.errors import InputError, OnnxferryError, UnsupportedError, listed
from onnxferry.lbann.evidence import contradiction
from onnxferry.lbann.facts import ASSUMED, LBANN_DEFAULT, Fact
from onnxferry.lbann.model import releases
from onnxferry.lbann.model.devices import device_difference, device_differences, never_negative
from onnxferry.lbann.model.files import read_experiment
from onnxferry.lbann.model.network import Device, Layer, Network, Tensor
from onnxferry.lbann.model.releases import Span
from onnxferry.lbann.run import Run
from onnxferry.lbann.to_onnx.convert import Converter
from onnxferry.lbann.verify.compare import agrees_with
from onnxferry.lbann.verify.dumps import Dumps, find_dumps

logger = logging.getLogger(__name__)

_DUMPS = "the test dumps"
_DAY = timedelta(days=1)
_IDEMPOTENT = frozenset({"relu", "round", "ceil", "floor", "sign"})
# What a layer reads in place of its own inputs.
_Overwritten = dict[int, Tensor | None]


@dataclass(frozen=True)
class _Doubt:
    # The field of RunFacts that is unknown, if it is one.
    fact: str | None
    layer: Layer
    cause: str
    remedy: str


def settle_doubts(converter: Converter, dumps: Dumps | None, tolerance: float | None, *, may_assume: bool) -> Converter:
    """A converter whose results rest on no guess. With `may_assume`, a guess is recorded in the facts instead."""
    if not may_assume:
        converter = _checked_against_dumps(converter, dumps, tolerance)
        _refuse_unclear_script(converter, dumps, tolerance)
    run = converter.run
    possible = _possible_runs(run)
    doubts = _doubts(run, converter, possible)
    if doubts and not may_assume and (dumps := dumps or _own_dumps(run)):
        agreeing = [each for each in possible if agrees_with(Converter(each, converter.settings), dumps, tolerance)]
        if agreeing:
            converter = Converter(_as_shown_by(agreeing, run), converter.settings)
            doubts = _doubts(run, converter, agreeing)
    if doubts and not may_assume:
        first = doubts[0]
        # One doubt of each fact, so that one further attempt is enough.
        others = {doubt.fact: doubt for doubt in reversed(doubts) if doubt.fact != first.fact}
        raise InputError("\n".join(f"{x.layer}: {x.cause}. {x.remedy}" for x in [first, *others.values()]))
    for doubt in {doubt.fact: doubt for doubt in reversed(doubts)}.values():
        logger.warning(f"{doubt.layer}: {doubt.cause}, so that is assumed. {doubt.remedy}")
        if doubt.fact == "release":
            converter.run = converter.run.with_facts(release=replace(run.facts.release, source=ASSUMED))
    return converter


def refuse_changed_layers(
    converter: Converter, dumps: Dumps | None, tolerance: float | None, *, may_assume: bool
) -> None:
    """LTFB can leave a trainer with other layers than its model file's. Only dumps of every output show otherwise."""
    run = converter.run
    if run.training.mutation:
        cause = f"LTFB mutates layers in this run ({run.training.mutation})"
        remedy = "write its final layers into the model file and remove mutation_strategy"
    elif run.training.exchanges_layers and (other := next(filter(None, _other_architectures(run)), None)):
        cause = f"LTFB lets this trainer take over the layers of {other.name}, which differ"
        remedy = "copy the model file of its final layers to a name without `.trainer`, and convert that"
    else:
        return
    cause = f"{run.found.model_file}: {cause}, so the file may not show the network that was trained."
    if may_assume:
        logger.warning(f"{cause} It is assumed to.")
    elif not ((dumps := dumps or _own_dumps(run)) and agrees_with(converter, dumps, tolerance, every_output=True)):
        raise UnsupportedError(f"{cause} Prove with --verify that this trainer kept its layers, or {remedy}.")


def _checked_against_dumps(converter: Converter, dumps: Dumps | None, tolerance: float | None) -> Converter:
    """Dumps that fit only the other device or in-place mode overrule LBANN's default, and contradict any file."""
    run = converter.run
    if not (dumps or run.training.dump_directories):
        return converter
    device = run.facts.device
    for flag, (fact, rival) in run.rivals(_DUMPS).items():
        if fact.source in ("--device", ASSUMED) and fact is device:
            continue
        # With an unknown device, dumps without the fault may as well be a GPU's.
        if device.is_assumed and _differ(converter, run.with_facts(device=Fact("cpu", ASSUMED))):
            continue
        if not _differ(converter, rival) or not (dumps := dumps or _own_dumps(run)):
            continue
        if agrees_with(converter, dumps, tolerance):
            break
        if agrees_with(varied := Converter(rival, converter.settings), dumps, tolerance):
            if fact.source == LBANN_DEFAULT:
                return varied
            shown, stated = f"the test dumps ({dumps.label}) agree only with {flag}", f"{fact.source} shows otherwise"
            raise contradiction(shown, stated, run.found, "If the dumps are right, add that flag.")
    return converter


def _refuse_unclear_script(converter: Converter, dumps: Dumps | None, tolerance: float | None) -> None:
    run = converter.run
    launch = next((launch for launch in run.found.launches if launch.unclear_no_inplace), None)
    if launch is None or run.facts.in_place.source != LBANN_DEFAULT:
        return
    readers = _overwritten(converter.network, converter.computed_layers())
    if readers and not ((dumps := dumps or _own_dumps(run)) and agrees_with(converter, dumps, tolerance)):
        reader = converter.network.layers[next(iter(readers))]
        raise InputError(
            f"{reader}: {_overwriting(reader, readers[reader.name])}, unless {launch.source}:"
            f"{launch.unclear_no_inplace} turned that off, which only running it would tell. If it did, add "
            "--no-inplace. If not, remove the setting from that line."
        )


def _differ(converter: Converter, rival: Run) -> bool:
    layers = converter.computed_layers()
    if rival.facts.device.value != converter.device and device_differences(
        converter.network, layers, converter.outputs
    ):
        return True
    return _overwritten(converter.network, layers) != _overwritten(rival.as_executed(), layers)


def _other_architectures(run: Run) -> Iterator[Path]:
    def architecture(path: Path) -> object:
        model = read_experiment(path).model
        # Trainers often differ in dropout alone, which does nothing at inference.
        return model and [layer.replace(dropout=None, selu_dropout=None) for layer in model.layer]

    if run.found.other_trainers:
        own = architecture(run.found.model_file)
        yield from (path for path in run.found.other_trainers if architecture(path) != own)


def _own_dumps(run: Run) -> Dumps | None:
    for directory in run.training.dump_directories:
        try:
            path = run.folder / (directory.name if directory.is_absolute() else directory)
            return find_dumps(path, *run.owner)
        except (OnnxferryError, ValueError):
            continue
    return None


def _possible_runs(run: Run) -> list[Run]:
    """One for each device that is possible, and each stretch of releases in which this model has one meaning."""
    span, layers = run.facts.release.value, run.network.order
    changes = {layer.doubt.change for layer in layers if layer.doubt and layer.doubt.change}
    if any(len(layer.children) > 1 for layer in layers):
        if run.facts.in_place.is_assumed:
            changes.add(releases.IN_PLACE_LAYERS)
        if any(layer.dtype for layer in layers) and span.is_after(releases.SPLITS_KEEP_TYPE) is None:
            changes.add(releases.SPLITS_KEEP_TYPE)
    runs = [run]
    if changes:
        # A file that mixes the syntax of several releases has a span that ends before it starts.
        first, last = min(span.start, span.end, min(changes) - _DAY), max(span.start, span.end, max(changes) + _DAY)
        days = sorted({first, last, *changes})
        runs = [run.with_release(Fact(Span(*ends), ASSUMED)) for ends in itertools.pairwise(days)]
    devices: tuple[Device, ...] = ("gpu", "cpu")
    if not run.facts.device.is_assumed:
        return runs
    return [each.with_facts(device=Fact(device, ASSUMED)) for each in runs for device in devices]


def _as_shown_by(agreeing: list[Run], run: Run) -> Run:
    """The run with the facts that the agreeing ones share. For any other, it takes the first one's."""
    chosen, spans = agreeing[0], [each.facts.release.value for each in agreeing]
    if run.facts.device.is_assumed and len({each.facts.device.value for each in agreeing}) == 1:
        chosen = chosen.with_facts(device=Fact(chosen.facts.device.value, _DUMPS))
    either = Span(min(span.start for span in spans), max(span.end for span in spans))
    release = run.facts.release
    chosen = chosen.with_facts(release=release if either == release.value else Fact(either, _DUMPS))
    if run.facts.in_place.is_assumed:
        is_shown = len({each.facts.in_place.value for each in agreeing}) == 1
        chosen = chosen.with_facts(in_place=Fact(chosen.facts.in_place.value, _DUMPS if is_shown else ASSUMED))
    return chosen


def _doubts(opened: Run, converter: Converter, runs: Sequence[Run]) -> list[_Doubt]:
    """Where the possible runs give different outputs."""
    executed = [(run, run.as_executed()) for run in runs] if len(runs) > 1 else []
    has_devices = len({run.facts.device.value for run in runs}) > 1
    if all(network is run.network for run, network in executed) and not any(
        layer.doubt or (has_devices and device_difference(layer.params, layer.dtype))
        for layer in (*opened.network.order, *converter.network.order)
    ):
        return []
    facts, layers = opened.facts, converter.computed_layers()
    read = {tensor for layer in layers for tensor in layer.inputs} | set(converter.outputs)
    release_cause = f"the run does not show which release of LBANN it is of{_known(facts.release)}"
    device_cause = "the run does not show whether a CPU or a GPU trained it"
    device_remedy = "Add --device cpu or --device gpu, or put the run's out.log beside the model file."
    doubts = []
    for layer in layers:
        doubt = opened.network.layers[layer.name].doubt
        on_cpu = layer.pinned_to_cpu or all(run.facts.device.value == "cpu" for run in runs)
        if (
            doubt is None
            or (doubt.only_on_gpu and on_cpu)
            or (layer.kind == "input" and Tensor(layer.name, 1) not in read)
        ):
            continue
        if doubt.change is None:
            doubts.append(_Doubt(None, layer, doubt.cause, doubt.remedy))
        elif len({run.facts.release.value.is_after(doubt.change) for run in runs}) > 1:
            doubts.append(_Doubt("release", layer, f"{doubt.cause}, and {release_cause}", doubt.remedy))
    if has_devices:
        differences = device_differences(converter.network, layers, converter.outputs)
        doubts += [
            _Doubt("device", x, f"{cause}, and {device_cause}", device_remedy) for x, cause in differences.items()
        ]
    readings = [(run, _overwritten(network, layers)) for run, network in executed]
    for (one, ones), (other, others) in itertools.combinations(readings, 2):
        if ones == others:
            continue
        name = next(name for name in ones | others if ones.get(name) != others.get(name))
        layer = converter.run.network.layers[name]
        fault = _overwriting(layer, ones.get(name) or others[name])
        if one.facts.release.value == other.facts.release.value:
            where = (one if name in ones else other).facts.device.value.upper()
            doubts.append(_Doubt("device", layer, f"on a {where}, {fault}, and {device_cause}", device_remedy))
        elif one.facts.device.value == other.facts.device.value:
            since = "0.105" if one.facts.in_place.value == other.facts.in_place.value else "0.104"
            cause = f"whether {fault} changed with LBANN {since}, and {release_cause}"
            doubts.append(_Doubt("release", layer, cause, "Add --lbann-version, or --no-inplace if it ran with that."))
        else:
            doubts.append(_Doubt("both", layer, f"{fault} on some devices and releases", device_remedy))
    # Runs that differ in both facts are told of only if no run differs in one alone.
    return [doubt for doubt in doubts if doubt.fact != "both"] or doubts


def _known(release: Fact[Span]) -> str:
    return "" if release.is_assumed else f" (from {release.source}: {release.value})"


def _overwritten(network: Network, layers: list[Layer]) -> dict[str, _Overwritten]:
    """By reader, the overwritten inputs that change its result."""
    readers = [network.layers[layer.name] for layer in layers if network.layers[layer.name].overwritten]
    positive = never_negative(network) if readers else set()

    def is_harmless(reader: Layer, index: int, tensor: Tensor | None) -> bool:
        writer = network.layers[tensor.layer] if tensor else None
        if writer is None or writer.overwritten or writer.inputs != [reader.inputs[index]]:
            return False
        changes_nothing = writer.kind in ("relu", "leaky_relu") and writer.parents[0] in positive
        return changes_nothing or (writer.kind == reader.kind and writer.kind in _IDEMPOTENT)

    found = {
        reader.name: {index: by for index, by in reader.overwritten.items() if not is_harmless(reader, index, by)}
        for reader in readers
    }
    return {name: inputs for name, inputs in found.items() if inputs}


def _overwriting(reader: Layer, overwritten: _Overwritten) -> str:
    index, writer = next(iter(overwritten.items()))
    culprit = "another layer" if writer is None else f"layer {writer.layer!r}"
    return f"{culprit} runs in place and overwrites {reader.parents[index]!r} before {reader.name!r} reads it"


def warn_of_overwriting(converter: Converter) -> None:
    if converter.network is converter.run.network:
        return
    if readers := _overwritten(converter.network, converter.computed_layers()):
        first, *others = readers
        more = f" (and so for {listed(map(repr, others), 4)})" if others else ""
        logger.warning(
            f"{_overwriting(converter.network.layers[first], readers[first])}{more}. That is a fault of LBANN 0.104 "
            "and 0.105, and the model repeats it to compute the same. If LBANN ran with --no_inplace, add --no-inplace."
        )
