"""Finds the files of the run that a folder holds: the model that LBANN ran, its reader and its metadata."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from onnxferry.errors import InputError, OnnxferryError, listed
from onnxferry.io.files import reading
from onnxferry.io.formats import is_lbann_name
from onnxferry.lbann.model.experiment_messages import Experiment, ModelMessage
from onnxferry.lbann.model.files import read_experiment
from onnxferry.lbann.model.launches import Launch, read_launches
from onnxferry.lbann.model.owners import TRAINER, trainer_name

logger = logging.getLogger(__name__)

# With --generate_multi_proto, each trainer reads the file that ends in its own name.
_TRAINER_SUFFIX = re.compile(rf"\.({TRAINER.pattern})$", re.IGNORECASE)
# The source of a fact that nothing shows. Such a fact changes no result, unless only the structure was asked for.
ASSUMED = "assumed"
_COMMAND_LINE, _FOLDER = "the command line", "the run's folder"

Parts = Mapping[Path, Experiment]


@dataclass(frozen=True)
class RunFiles:
    """A run's experiment, joined from all its files."""

    experiment: Experiment
    model_file: Path
    # What shows that this is the model file, and the same for the file of the reader.
    model_source: str
    reader: tuple[Path, str] | None
    # The starts of LBANN with this model: in the model file's comments, in the script and in the log.
    launches: list[Launch]
    # The trainer whose own model file this is, and the other trainers' files.
    trainer: str | None
    other_trainers: list[Path]
    files: list[Path]


def read_run(
    model: Path,
    *,
    reader: Path | None = None,
    metadata: Path | None = None,
    model_name: str | None = None,
    trainer: str | None = None,
    any_trainer: bool = False,
) -> RunFiles:
    """Reads a model file, or the files in a run's folder. `reader` and `metadata` replace what those hold.

    Where each trainer has a model of its own and none is named, `any_trainer` takes the first.
    """
    with reading(model):
        if model.is_dir():
            launches = read_launches(model)
            parts = _read_folder(model, launches)
            model_file, source = _choose_model(model, parts, launches, model_name, trainer, any_trainer)
        else:
            parts, model_file, source = {model: read_experiment(model)}, model, _COMMAND_LINE
            launches = read_launches(model.parent)
        experiment = parts[model_file]
        launches = _launches_of(model_file, experiment, launches)
        own_trainer = _trainer_of(model_file)
        siblings = model_file.parent.iterdir() if own_trainer else ()
        others = [path for path in siblings if path != model_file and _shared_name(path) == _shared_name(model_file)]
    origins = {}
    for field, given, flag in (("data_reader", reader, "reader"), ("data_set_metadata", metadata, "metadata")):
        if given is not None:
            parts[given] = read_experiment(given)
            if getattr(parts[given], field) is None:
                raise InputError(f"{given}: --{flag} needs a file with a `{field}` block, and this has none.")
            origins[field] = given, f"--{flag}"
        elif getattr(experiment, field) is not None:
            origins[field] = model_file, source
        elif holder := _holder(field, flag, parts, launches):
            origins[field] = holder
    experiment = experiment.replace(**{field: getattr(parts[path], field) for field, (path, _) in origins.items()})
    if experiment.trainer is None:
        trainers = (part.trainer for part in parts.values() if part.trainer and not _has_layers(part))
        experiment = experiment.replace(trainer=next(trainers, None))
    optimizers = [part.optimizer for part in parts.values() if part.optimizer and not _has_layers(part)]
    if experiment.optimizer is None and len(optimizers) == 1:
        experiment = experiment.replace(optimizer=optimizers[0])
    reader_origin = origins.get("data_reader")
    return RunFiles(experiment, model_file, source, reader_origin, launches, own_trainer, others, list(parts))


def _holder(field: str, flag: str, parts: Parts, launches: Sequence[Launch]) -> tuple[Path, str] | None:
    """The separate file that holds the reader or the metadata, and what shows that."""
    holders = [path for path, part in parts.items() if getattr(part, field) and not _has_layers(part)]
    named = {PurePosixPath(path).name: launch for launch in launches if (path := launch.flag(flag))}
    if len(named) > 1 and holders:
        found = " and ".join(f"{launch.place} gives {name}" for name, launch in named.items())
        raise InputError(f"{holders[0].parent}: {found} as the {flag}. Choose one with --{flag}.")
    for name, launch in named.items():
        if matching := [path for path in holders if path.name.lower() == name.lower()]:
            return matching[0], launch.source
        if holders:
            logger.warning(f"{launch.place} ran with {name}, so {listed(holders)} is not used. Choose with --{flag}.")
        return None
    if len(holders) > 1:
        logger.warning(f"{listed(holders)} each hold a {field}, so none is used. Choose one with --{flag}.")
    return (holders[0], _FOLDER) if len(holders) == 1 else None


def _read_folder(folder: Path, launches: Sequence[Launch]) -> dict[Path, Experiment]:
    paths = [path for path in folder.iterdir() if is_lbann_name(path.name) or _is_named(path, launches)]
    paths = sorted(filter(Path.is_file, paths))
    launched = [path for path in paths if _is_named(path, launches)] or list(filter(_has_launchers_name, paths))
    parts = {}
    for path in paths:
        try:
            parts[path] = read_experiment(path)
        except OnnxferryError as error:
            # The unreadable file could be the model that is meant.
            if path in launched or not launched:
                raise
            logger.warning(f"left out {error}")
    return parts


def _choose_model(
    folder: Path, parts: Parts, launches: Sequence[Launch], name: str | None, trainer: str | None, any_trainer: bool
) -> tuple[Path, str]:
    models = [path for path, part in parts.items() if _has_layers(part)]
    if not models:
        raise InputError(
            f"{folder}: there is no model file (*.prototext or *.protobin with layers) directly in this folder. "
            "Name the model file itself, and give the weights with --weights."
        )
    source = _FOLDER
    if named := [path for path in models if _model(parts[path]).name == name]:
        models, source = named, "--model-name"
    if launched := _launched(folder, {path: parts[path] for path in models}, launches):
        models, source = launched
    else:
        models = list(filter(_has_launchers_name, models)) or models
    models = _of_trainer(folder, models, launches, trainer)
    # LBANN saves a merged copy of the files that it was started with. That copy says the most.
    saved = [path for path in models if _is_saved_copy(parts[path])]
    first = _model(parts[models[0]])
    same_layers = all(_model(parts[path]).layer == first.layer for path in models[1:])
    if same_layers and all(_model(parts[path]).weights == first.weights for path in models[1:]):
        rivals = saved or [path for path in models if parts[path].data_reader]
        if all(_settings(parts[path]) == _settings(parts[rivals[0]]) for path in rivals[1:]):
            return max(saved or models, key=lambda path: (len(parts[path].given()), _copy_number(path))), source
    names = listed(path.name for path in models)
    if all(map(_trainer_of, models)):
        if any_trainer:
            logger.warning(f"each trainer has its own model, and {models[0].name} is assumed. Pick with --trainer.")
            return models[0], ASSUMED
        raise InputError(f"{folder}: each trainer has its own model: {names}. Pick one, as in: --trainer trainer0")
    rerun = ""
    if len(saved) > 1:
        rerun = f" LBANN numbers the copy of each further run, so the last ran {max(saved, key=_copy_number).name}."
    raise InputError(
        f"{folder}: there are several models here: {names}.{rerun} "
        f"Name the file that the weights belong to instead, and add --weights {folder}"
    )


def _launched(folder: Path, models: Parts, launches: Sequence[Launch]) -> tuple[list[Path], str] | None:
    """The files that both the script and the log may have run, and which of the two tells."""
    by_source: dict[str, list[Launch]] = {}
    for launch in launches:
        if launch.model_files or launch.saved_as:
            by_source.setdefault(launch.source, []).append(launch)
    ran = {
        source: [path for path in models if _may_have_run(path, models[path], own)] for source, own in by_source.items()
    }
    told = " and ".join(
        f"{source} ran {listed(dict.fromkeys(name for launch in own for name in launch.model_files))}"
        for source, own in by_source.items()
    )
    if not any(ran.values()):
        # The only model here may have been renamed, but the launcher's own name is not one that people choose.
        if ran and any(map(_has_launchers_name, models)):
            raise InputError(
                f"{folder}: {told}, which is not here. If {listed(path.name for path in models)} is a copy of it, "
                f"name that file instead, and add --weights {folder}"
            )
        return None
    if not (agreed := [path for path in models if all(path in paths for paths in ran.values())]):
        raise InputError(
            f"{folder}: {told}. Name the file that the weights belong to instead, and add --weights {folder}"
        )
    return agreed, list(ran)[-1]


def _may_have_run(path: Path, experiment: Experiment, launches: Sequence[Launch]) -> bool:
    if saved_as := launches[-1].saved_as:
        copy = path.with_name(PurePosixPath(saved_as).name or path.name)
        if copy.exists():
            return path == copy
    from_parts = any(launch.flag("model") for launch in launches)
    return _is_named(path, launches) or (from_parts and _is_saved_copy(experiment))


def _of_trainer(folder: Path, models: list[Path], launches: Sequence[Launch], trainer: str | None) -> list[Path]:
    if not all(map(_trainer_of, models)):
        return models
    commands = [launch for launch in launches if launch.model_files]
    if commands and not any(launch.flag("generate_multi_proto") for launch in commands):
        trainer = "trainer0"
    if trainer is None:
        return models
    if own := [path for path in models if _trainer_of(path) == trainer_name(trainer, ())]:
        return own
    raise InputError(
        f"{folder}: the model file of trainer {trainer!r} is not here, only {listed(path.name for path in models)}. "
        "Check --trainer, or name the model file itself."
    )


def _launches_of(model_file: Path, experiment: Experiment, launches: list[Launch]) -> list[Launch]:
    """Those that are not of another model in the same folder."""

    def ran_another(launch: Launch) -> bool:
        return any(model_file.with_name(name).is_file() for name in launch.model_files if name != "..")

    own = [launch for launch in launches if not launch.model_files or _may_have_run(model_file, experiment, [launch])]
    if not any(launch.model_files for launch in own):
        own = [launch for launch in launches if launch in own or not ran_another(launch)]
    if not _is_saved_copy(experiment):
        return own
    return [_stated_launch(experiment), *own]


def _stated_launch(experiment: Experiment) -> Launch:
    """What the comments of a saved copy tell."""
    launch = Launch(Path(experiment.place.file).name, version=experiment.stated_release)
    if experiment.stated_command is not None:
        launch.take_command(experiment.stated_command.split())
    return launch


def _settings(experiment: Experiment) -> tuple[object, ...]:
    """What two files with the same layers must share to give the same conversion."""
    no_inplace = _stated_launch(experiment).flag("no_inplace")
    model = _model(experiment)
    readers = experiment.data_reader, experiment.data_set_metadata
    return *readers, model.disable_cuda, model.callback, experiment.stated_release, no_inplace


def _is_named(path: Path, launches: Sequence[Launch]) -> bool:
    return any(_shared_name(Path(name)) == _shared_name(path) for launch in launches for name in launch.model_files)


def _shared_name(path: Path) -> str:
    return _TRAINER_SUFFIX.sub(".trainer", path.name).lower()


def _trainer_of(path: Path) -> str | None:
    match = _TRAINER_SUFFIX.search(path.name)
    return match[1].lower() if match else None


def _has_launchers_name(path: Path) -> bool:
    return Path(_TRAINER_SUFFIX.sub("", path.name)).stem.lower() == "experiment"


def _is_saved_copy(experiment: Experiment) -> bool:
    return experiment.stated_release is not None or experiment.stated_command is not None


def _copy_number(path: Path) -> int:
    match = re.search(r"_(\d{1,9})$", path.stem)
    return int(match[1]) if match else 0


def _model(experiment: Experiment) -> ModelMessage:
    return experiment.model or ModelMessage()


def _has_layers(experiment: Experiment) -> bool:
    return bool(_model(experiment).layer)
