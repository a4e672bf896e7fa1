"""Opens an LBANN run: its facts, its model, what its readers say, and the snapshot of weights to use."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxferry.errors import InputError, OnnxferryError, UsageError
from onnxferry.io.files import refuse_archive
from onnxferry.lbann import evidence
from onnxferry.lbann.data import DataSource
from onnxferry.lbann.facts import Fact, RunFacts
from onnxferry.lbann.model import releases
from onnxferry.lbann.model.folder import RunFiles, read_run
from onnxferry.lbann.model.in_place import as_run_in_place
from onnxferry.lbann.model.interpret import interpret
from onnxferry.lbann.model.network import Device, Network
from onnxferry.lbann.model.owners import without_users_folders
from onnxferry.lbann.model.releases import Span
from onnxferry.lbann.model.training import Training, training_of
from onnxferry.lbann.weights import Snapshot, choose_snapshot, find_snapshots

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunLocation:
    """Where a run's parts are, and which to take where there are several."""

    model: Path
    weights: Path | None = None
    reader: Path | None = None
    metadata: Path | None = None
    snapshot: str | None = None
    trainer: str | None = None
    model_name: str | None = None


@dataclass(frozen=True)
class StatedFacts:
    """What the user says of a run. It overrides what the run left."""

    device: Device | None = None
    release: str | None = None
    no_inplace: bool = False


@dataclass(frozen=True)
class Run:
    facts: RunFacts
    # As the model file describes it.
    network: Network
    data: DataSource
    # The chosen weights, or why there are none. A model may need none, so that is no error yet.
    snapshot: Snapshot | OnnxferryError
    training: Training
    found: RunFiles
    location: RunLocation

    @property
    def folder(self) -> Path:
        return self.found.model_file.parent

    @property
    def files(self) -> list[Path]:
        """What an output must not replace."""
        return [*self.found.files, *(self.folder / launch.source for launch in self.found.launches)]

    @property
    def owner(self) -> tuple[str | None, str | None]:
        """The trainer and the model whose dumps go with the weights."""
        trainer, model = self.location.trainer, self.location.model_name
        if isinstance(self.snapshot, Snapshot):
            return self.snapshot.trainer or trainer, self.snapshot.model or model
        return trainer, model

    def as_executed(self) -> Network:
        """The network with what its layers really read, where LBANN ran some in place."""
        return as_run_in_place(self.network, self.facts.device.value) if self.facts.in_place.value else self.network

    def with_facts(self, **facts: Fact[Any]) -> "Run":
        """The same run with other facts. For the release, use `with_release`."""
        return replace(self, facts=replace(self.facts, **facts))

    def rivals(self, source: str) -> dict[str, tuple[Fact[object], "Run"]]:
        """By the flag that says otherwise: a fact that dumps can contradict, and the run with its opposite."""
        device, in_place = self.facts.device, self.facts.in_place
        other = "cpu" if device.value == "gpu" else "gpu"
        rivals: dict[str, tuple[Fact[object], Run]] = {
            f"--device {other}": (device, self.with_facts(device=Fact(other, source)))
        }
        if in_place.value:
            rivals["--no-inplace"] = in_place, self.with_facts(in_place=Fact(False, source))
        return rivals

    def with_release(self, release: Fact[Span]) -> "Run":
        """The same run, known to lie within a narrower span."""
        span = release.value
        if any(layer.doubt for layer in self.network.order):
            network = interpret(self.found.experiment, span, self.training, _steps(self.snapshot, self.training))
        else:
            network = replace(self.network, splits_keep_type=releases.splits_keep_type(span))
        in_place = evidence.default_in_place(span) if self.facts.in_place.is_assumed else self.facts.in_place
        return replace(self.with_facts(release=release, in_place=in_place), network=network)


def open_run(location: RunLocation, flags: StatedFacts, *, with_weights: bool, with_evidence: bool = True) -> Run:
    """Without evidence, the facts come from the flags and the model file alone."""
    found = read_run(
        location.model,
        reader=location.reader,
        metadata=location.metadata,
        model_name=location.model_name,
        trainer=location.trainer,
        any_trainer=not with_weights,
    )
    if not with_evidence:
        found = replace(found, launches=[])
    experiment, training = found.experiment, training_of(found.experiment, found.launches)
    snapshot = _snapshot(location, found, training) if with_weights else InputError("No weights were asked for.")
    chosen = snapshot if isinstance(snapshot, Snapshot) else None
    # Weights that the run only loaded say nothing of the LBANN that it ran in.
    written = chosen if with_evidence and (training.trains or not training.loaded) else None
    release = evidence.release_of(found, written, flags.release)
    network = interpret(experiment, release.value, training, _steps(snapshot, training))
    loaded = training.loaded[-1] if training.loaded else None
    facts = RunFacts(
        device=evidence.device_of(found, network, written, flags.device),
        release=release,
        data_type=evidence.data_type_of(found, release.value),
        in_place=evidence.in_place_of(found, release, flags.no_inplace) or evidence.default_in_place(release.value),
        model_file=Fact(found.model_file, found.model_source),
        reader=Fact(*found.reader) if found.reader else None,
        started_from=Fact(without_users_folders(loaded.directory.parts), loaded.source) if loaded else None,
    )
    modern = release.value.is_after(releases.TRANSFORMS)
    data = DataSource(
        experiment.data_reader,
        experiment.data_set_metadata,
        [found.model_file.parent, *([location.reader.parent] if location.reader else [])],
        before_0_100=None if modern is None else not modern,
    )
    return Run(facts, network, data, snapshot, training, found, location)


def _steps(snapshot: Snapshot | OnnxferryError, training: Training) -> int | None:
    """How many steps of one unbroken training lie before the snapshot, if that is known."""
    if isinstance(snapshot, OnnxferryError) or training.restarts_counters or training.may_have_resumed:
        return None
    return None if snapshot.moment.in_evaluation else snapshot.moment.step


def _snapshot(location: RunLocation, found: RunFiles, training: Training) -> Snapshot | OnnxferryError:
    folder = location.weights or (location.model if location.model.is_dir() else None)
    if folder is None:
        if location.snapshot is not None:
            raise UsageError("--snapshot chooses among the weights in a folder. Name that folder with --weights.")
        return InputError(
            "Name the folder of the trained weights with --weights, give the run's folder in place of the model "
            "file, or convert the structure alone with --no-weights."
        )
    own_name = found.experiment.model.name if found.experiment.model else ""
    try:
        refuse_archive(folder)
        snapshots = find_snapshots(folder)
        if not snapshots:
            raise InputError(
                f"{folder}: no weights were found here. Name the folder that dump_weights, save_model or a checkpoint "
                "wrote with --weights, or convert the structure alone with --no-weights."
            )
        has_one_model = not found.other_trainers or location.model.is_file()
        chosen = choose_snapshot(
            snapshots,
            snapshot=location.snapshot,
            trainer=location.trainer or (found.trainer if has_one_model else None),
            model=location.model_name or (own_name if own_name in {each.model for each in snapshots} else None),
            training=training,
            run_folder=found.model_file.parent,
            folder_was_named=location.weights is not None,
        )
    except OnnxferryError as error:
        if location.weights or location.snapshot or location.trainer:
            raise
        return error
    if own_name and chosen.model not in (None, own_name):
        logger.warning(f"the model is named {own_name!r}, but the weights are those of {chosen.model!r}.")
    return chosen
