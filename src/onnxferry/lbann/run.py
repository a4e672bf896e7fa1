"""Opens an LBANN run: its model, what its readers say, and the snapshot of weights to use."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxferry.errors import OnnxferryError
from onnxferry.lbann.data import DataSource
from onnxferry.lbann.facts import ASSUMED, LBANN_DEFAULT, Fact, RunFacts
from onnxferry.lbann.model import releases
from onnxferry.lbann.model.files import read_run
from onnxferry.lbann.model.in_place import as_run_in_place
from onnxferry.lbann.model.interpret import interpret
from onnxferry.lbann.model.network import Device, Network
from onnxferry.lbann.weights import Snapshot, choose_snapshot, find_snapshots

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    facts: RunFacts
    # As the model file describes it.
    network: Network
    data: DataSource
    # The chosen weights, or why there are none. A model may need none, so that is no error yet.
    snapshot: Snapshot | OnnxferryError
    folder: Path
    files: list[Path]

    def as_executed(self) -> Network:
        """The network with what its layers really read, where LBANN ran some in place."""
        return as_run_in_place(self.network, self.facts.device.value) if self.facts.in_place.value else self.network

    def with_facts(self, **facts: Fact[Any]) -> "Run":
        return replace(self, facts=replace(self.facts, **facts))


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


def open_run(location: RunLocation, flags: StatedFacts, *, with_weights: bool) -> Run:
    release = flags.release
    stated = None if release is None else releases.release_span(release)
    found = read_run(location.model, reader=location.reader, metadata=location.metadata, model_name=location.model_name)
    experiment = found.experiment
    own_name = experiment.model.name if experiment.model else ""
    snapshot = _snapshot(location, own_name) if with_weights else OnnxferryError("No weights were asked for.")
    span = marked = releases.span_of(experiment)
    if stated is not None:
        span = stated
        if marked.is_possible and not (marked & stated).is_possible:
            logger.warning(f"{found.model_file} has syntax that LBANN {release} does not read. Its meanings are used.")
    elif isinstance(snapshot, Snapshot):
        narrowed = marked & releases.span_of_releases(*snapshot.releases)
        span = narrowed if narrowed.is_possible else marked
    network = interpret(experiment, span)
    folder = found.model_file.parent
    folders = [folder, *([location.reader.parent] if location.reader else [])]
    modern = span.is_after(releases.TRANSFORMS)
    data = DataSource(
        experiment.data_reader,
        experiment.data_set_metadata,
        folders,
        before_0_100=None if modern is None else not modern,
    )
    device = Fact[Device]("cpu", found.model_file.name) if network.cpu_only else Fact[Device]("gpu", ASSUMED)
    in_place = Fact(bool(network.runs_in_place), ASSUMED if network.runs_in_place is None else LBANN_DEFAULT)
    facts = RunFacts(
        device=Fact(flags.device, "--device") if flags.device else device,
        release=Fact(span, "--lbann-version" if stated else found.model_file.name),
        data_type=Fact(np.dtype(np.float32), LBANN_DEFAULT),
        in_place=Fact(False, "--no-inplace") if flags.no_inplace else in_place,
        model_file=Fact(found.model_file, "the run's folder" if location.model.is_dir() else "the command line"),
    )
    return Run(facts, network, data, snapshot, folder, found.files)


def _snapshot(location: RunLocation, own_name: str) -> Snapshot | OnnxferryError:
    folder = location.weights or (location.model if location.model.is_dir() else None)
    if folder is None:
        if location.snapshot is not None:
            raise OnnxferryError("--snapshot chooses among the weights in a folder. Name that folder with --weights.")
        return OnnxferryError(
            "Name the folder of the trained weights with --weights, give the run's folder in place of the model "
            "file, or convert the structure alone with --no-weights."
        )
    try:
        snapshots = find_snapshots(folder)
        if not snapshots:
            raise OnnxferryError(
                f"{folder}: no weights were found here. Name the folder that dump_weights, save_model or a checkpoint "
                "wrote with --weights, or convert the structure alone with --no-weights."
            )
        model = location.model_name or (own_name if own_name in {each.model for each in snapshots} else None)
        chosen = choose_snapshot(snapshots, snapshot=location.snapshot, trainer=location.trainer, model=model)
    except OnnxferryError as error:
        if location.weights or location.snapshot or location.trainer:
            raise
        return error
    if own_name and chosen.model not in (None, own_name):
        logger.warning(f"the model is named {own_name!r}, but the weights are those of {chosen.model!r}.")
    return chosen
