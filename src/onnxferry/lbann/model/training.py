"""What an experiment and its command line say of training: its length, what it loads, and where it saves weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from onnxferry.lbann.model.experiment_messages import Experiment, ModelMessage
from onnxferry.lbann.model.launches import Launch
from onnxferry.lbann.model.training_messages import (
    AlternateUpdates,
    Callback,
    Kfac,
    LocalAlgorithm,
    Ltfb,
    RandomPairwiseExchange,
    RegularizedEvolution,
    Sgd,
    TrainingAlgorithm,
)

_CHANGE_WEIGHTS = ("replace_weights", "set_weights_value", "perturb_weights", "alternate_updates")


@dataclass(frozen=True)
class Writer:
    """A callback that saves weights."""

    callback: str
    # Within the run's folder, where the files show that. Else as LBANN was given it.
    directory: PurePosixPath
    format: str | None = None


@dataclass(frozen=True)
class Loaded:
    """Weights that the run was told to start from."""

    directory: PurePosixPath
    source: str


@dataclass(frozen=True)
class Training:
    trains: bool = True
    # Where training ended, or else where it was to end, and the file that says so.
    epochs: int | None = None
    steps: int | None = None
    length_source: str = ""
    length_is_logged: bool = False
    # LTFB counts epochs and steps from zero in each round.
    restarts_counters: bool = False
    # The strategy by which LTFB changes layers.
    mutation: str | None = None
    # Whether the loser of a tournament takes over the winner's layers with its weights.
    exchanges_layers: bool = False
    writers: tuple[Writer, ...] = ()
    loaded: tuple[Loaded, ...] = ()
    # With a checkpoint callback, LBANN goes on from the checkpoint that it finds.
    may_have_resumed: bool = False
    # Why any weights, frozen or not, may differ from their initializers.
    weights_changed_by: str | None = None
    alternations: tuple[AlternateUpdates, ...] = ()
    dump_directories: tuple[PurePosixPath, ...] = ()
    # The model's, and then the trainer's.
    callbacks: tuple[Callback, ...] = ()
    is_plain_sgd: bool = True


def training_of(experiment: Experiment, launches: Sequence[Launch] = ()) -> Training:
    model, file = experiment.model or ModelMessage(), Path(experiment.place.file).name
    callbacks = [*model.callback, *(experiment.trainer.callback if experiment.trainer else ())]
    algorithm = experiment.trainer.training_algorithm if experiment.trainer else None
    method = _parameters(algorithm)
    strategy = (
        method.meta_learning_strategy.content if isinstance(method, Ltfb) and method.meta_learning_strategy else None
    )

    epochs, steps, source = model.num_epochs or None, None, file
    overrides = [(int(text), each.source) for each in launches if _is_count(text := each.flag("num_epochs") or "")]
    if algorithm is not None:
        epochs, steps = _length(algorithm)
    elif overrides:
        epochs, source = overrides[-1]
    trains = bool(algorithm or epochs or model.num_batches or model.super_steps or any(n for n, _ in overrides))
    logged = launches[-1].epochs_done if launches else None
    if logged and not steps:
        epochs, source, trains = logged, launches[-1].source, True

    paths = _RunPaths(launches)
    loaded = [*_loaded(callbacks, launches, file, paths), *_restored(callbacks, launches, file, paths)]
    changing = [name for each in callbacks for name in _CHANGE_WEIGHTS if trains and each.has(name)]
    changed_by = f"the {changing[0]} callback can change them" if changing else None
    if any(each.load_model for each in callbacks):
        changed_by = "the load_model callback can change them"
    elif loaded:
        changed_by = f"{loaded[0].source} loads others from {loaded[0].directory}"
    return Training(
        trains=trains,
        epochs=epochs,
        steps=steps,
        length_source=source,
        length_is_logged=bool(logged and not steps),
        restarts_counters=isinstance(method, Ltfb),
        mutation=_mutation(strategy),
        exchanges_layers=(isinstance(method, Ltfb) and _exchanges_layers(strategy))
        or any(each.ltfb and each.ltfb.communication_algorithm.startswith("checkpoint") for each in callbacks),
        writers=tuple(_writers(callbacks, launches, paths)),
        loaded=tuple(loaded),
        may_have_resumed=any(each.checkpoint for each in callbacks),
        weights_changed_by=changed_by,
        alternations=tuple(each.alternate_updates for each in callbacks if each.alternate_updates and trains),
        dump_directories=tuple(paths.of(each.dump_outputs.directory) for each in callbacks if each.dump_outputs),
        callbacks=tuple(callbacks),
        is_plain_sgd=not (algorithm and algorithm.parameters) or isinstance(method, Sgd),
    )


def frozen_after(steps: int, alternation: AlternateUpdates) -> dict[str, bool]:
    """Whether each layer of the callback is frozen after so many steps of training."""
    first, period = alternation.iters_1, alternation.iters_1 + alternation.iters_2
    if steps < 1 or period < 1:
        return {}
    # It swaps the two sets before each step whose remainder is 0 or iters_1. The first swap frees layers_1.
    swaps = len(range(0, steps, period)) + (len(range(first, steps, period)) if 0 < first < period else 0)
    free, frozen = alternation.layers_1, alternation.layers_2
    if swaps % 2 == 0:
        free, frozen = frozen, free
    return dict.fromkeys(frozen.split(), True) | dict.fromkeys(free.split(), False)


class _RunPaths:
    """Makes paths of the machine that trained relative to the run's folder, which the command line shows."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._folders = [PurePosixPath(path).parent for launch in launches if (path := launch.flag("prototext"))]

    def of(self, text: str) -> PurePosixPath:
        path = PurePosixPath(text)
        inside = (folder for folder in self._folders if folder.is_absolute() and path.is_relative_to(folder))
        return next((path.relative_to(folder) for folder in inside), path)


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 18


def _parameters(algorithm: TrainingAlgorithm | LocalAlgorithm | None) -> object:
    return algorithm.parameters.content if algorithm and algorithm.parameters else None


def _length(algorithm: TrainingAlgorithm) -> tuple[int | None, int | None]:
    """In epochs and in steps; for LTFB, of one round."""
    method = _parameters(algorithm)
    if isinstance(method, Ltfb):
        method = _parameters(method.local_training_algorithm)
    if isinstance(method, Kfac):
        method = method.sgd
    if isinstance(method, Sgd) and method.stopping_criteria:
        return method.stopping_criteria.max_epochs or None, method.stopping_criteria.max_batches or None
    return None, None


def _mutation(strategy: object) -> str | None:
    if isinstance(strategy, RandomPairwiseExchange | RegularizedEvolution) and strategy.mutation_strategy:
        return next((name for name in strategy.mutation_strategy.given() if name != "null_mutation"), None)
    return None


def _exchanges_layers(strategy: object) -> bool:
    if isinstance(strategy, RandomPairwiseExchange) and strategy.exchange_strategy:
        return strategy.exchange_strategy.sendrecv_weights is None
    return True


def _loaded(callbacks: list[Callback], launches: Sequence[Launch], file: str, paths: _RunPaths) -> Iterator[Loaded]:
    for callback in callbacks:
        for directory in callback.load_model.dirs.split() if callback.load_model else ():
            yield Loaded(paths.of(directory), file)
    for launch in launches:
        if directory := launch.flag("load_model_weights_dir") or "":
            yield Loaded(paths.of(directory), launch.source)


def _restored(callbacks: list[Callback], launches: Sequence[Launch], file: str, paths: _RunPaths) -> Iterator[Loaded]:
    for checkpoint in filter(None, (each.checkpoint for each in callbacks)):
        flagged = [Loaded(paths.of(path), each.source) for each in launches if (path := each.flag("restart_dir"))]
        if flagged or checkpoint.restart_dir:
            yield from flagged or [Loaded(paths.of(checkpoint.restart_dir), file)]


def _writers(callbacks: list[Callback], launches: Sequence[Launch], paths: _RunPaths) -> Iterator[Writer]:
    flagged = [path for each in launches if (path := each.flag("ckpt_dir") or each.flag("checkpoint_dir"))]

    def directory(declared: str) -> PurePosixPath:
        return paths.of(flagged[-1] if flagged else declared)

    for callback in callbacks:
        if dump := callback.dump_weights:
            # Up to 0.99 the callback is given the start of its file names.
            declared = dump.directory or dump.basename.rpartition("/")[0]
            yield Writer("dump_weights", directory(declared), dump.format or "text")
        if saver := callback.save_model or callback.save_topk_models:
            yield Writer("save_model", directory(saver.dir))
        if checkpoint := callback.checkpoint:
            yield Writer("checkpoint", directory(checkpoint.checkpoint_dir))
            if checkpoint.per_rank_dir:
                per_rank = f"{checkpoint.per_rank_dir}/{flagged[-1] if flagged else checkpoint.checkpoint_dir}"
                yield Writer("checkpoint", paths.of(per_rank))
