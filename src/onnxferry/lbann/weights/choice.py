"""Chooses the snapshot to convert: the one asked for, else the latest trained one. Refuses rather than guesses."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from onnxferry.errors import InputError
from onnxferry.lbann.model.owners import owned_by, require_one_owner
from onnxferry.lbann.model.training import Training
from onnxferry.lbann.weights import history
from onnxferry.lbann.weights.snapshot import Snapshot, labels

logger = logging.getLogger(__name__)

_EPOCH_BOUNDARIES = ("epoch_begin", "epoch_end", "training_begin", "training_end")
#: A checkpoint at the end of training may be written this long after save_model.
_SAME_TIME_SECONDS = 120
_UNKNOWN_TRAINING = Training()


def choose_snapshot(
    snapshots: Sequence[Snapshot],
    *,
    snapshot: str | None = None,
    trainer: str | None = None,
    model: str | None = None,
    training: Training = _UNKNOWN_TRAINING,
    run_folder: Path = Path(),
    folder_was_named: bool = True,
) -> Snapshot:
    """From one or more. `snapshot` is a label, a part of its path, an epoch number or a hook. The last match wins."""
    owned = owned_by(snapshots, trainer, model, "weights")
    if training.loaded and not training.trains:
        # What such a run dumps as it begins is what it loaded.
        owned = [replace(each, trained=True) for each in owned]
    renamed = [each for each in owned if each.renamed]
    candidates: Sequence[Snapshot] = [each for each in owned if not each.renamed] or owned
    if snapshot is not None:
        candidates = _matching(candidates, snapshot) or _matching(renamed, snapshot)
        if not candidates:
            raise InputError(
                f"No snapshot matches {snapshot!r}. Give --snapshot an epoch number, a hook or one of these labels:"
                f"{labels(owned)}"
            )
    was_named = folder_was_named or snapshot is not None
    candidates = history.written_by_run(candidates, training, run_folder, folder_was_named=was_named)
    # Another trainer's or model's untrained dump still shows that there is a choice to make.
    require_one_owner(candidates, candidates[0].root, "weights")
    _require_one_run([each for each in candidates if each.trained] or candidates)
    if snapshot is not None:
        chosen = _latest(candidates)
    else:
        # save_model writes when training ends, whatever became of the other snapshots.
        is_complete = any(not each.moment.known for each in candidates)
        chosen = _latest(_trained(candidates if is_complete else history.last_written(candidates, renamed, training)))
        history.warn_if_training_went_on(chosen, training)
        chosen = replace(chosen, alternatives=[each for each in owned if each.trained] or owned)
    if not chosen.trained:
        logger.warning("Using %s, which is untrained: it was written before training began.", chosen.label)
    return chosen


def _trained(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    usable = [each for each in snapshots if each.trained or each.named_by_path]
    if not usable:
        raise InputError(
            f"{snapshots[0].store.folder}: the only weights here are untrained: they were dumped before training "
            f"began.{labels(snapshots)}\nTo convert them anyway, add --snapshot training_begin."
        )
    return usable


def _matching(snapshots: Sequence[Snapshot], wanted: str) -> list[Snapshot]:
    path = wanted.strip("/")
    hook = "training_begin" if wanted == "initial" else wanted
    epoch = int(number[1]) if (number := re.fullmatch(r"(?:epoch\.?)?([0-9]{1,18})", wanted)) else -1
    tests: list[Callable[[Snapshot], bool]] = [
        lambda each: each.label == wanted,
        lambda each: each.moment.epoch == epoch and each.trained and not each.moment.in_evaluation,
        lambda each: each.moment.epoch == epoch,
        lambda each: each.moment.hook == hook,
        lambda each: f"/{path}/" in f"/{each.location}/",
        lambda each: wanted in (each.writer, each.store.format),
    ]
    for test in tests:
        if matches := [each for each in snapshots if test(each)]:
            if epoch >= 0:
                # "Epoch 3" is the state after three epochs, not a step in the fourth.
                return [each for each in matches if each.moment.hook in _EPOCH_BOUNDARIES] or matches
            return matches if path in {each.location for each in matches} else _prefer_trained(matches)
    return []


def _prefer_trained(matches: list[Snapshot]) -> list[Snapshot]:
    return [each for each in matches if each.trained] or matches


def _require_one_run(snapshots: Sequence[Snapshot]) -> None:
    """One run's callbacks may write to several folders, but two folders of one kind mean two runs."""
    series: defaultdict[tuple[str, str], dict[tuple[Path, str], Snapshot]] = defaultdict(dict)
    for each in sorted(snapshots, key=lambda each: each.order):
        if not each.moment.known:
            series["", ""][each.store.folder, ""] = each
        else:
            # Up to 0.99, dump_weights is given the start of its file names.
            basename = each.location.rpartition("model")[0] if each.moment.step is None else ""
            series[each.writer, each.store.format][each.root, basename] = each
    if len({each.run for each in snapshots} - {None}) > 1 or any(len(roots) > 1 for roots in series.values()):
        latest = [each for roots in series.values() for each in roots.values()]
        raise InputError(
            "The weights found seem to come from several runs. Name one run's folder with --weights, "
            f"or give --snapshot one of these labels:{labels(latest)}"
        )


def _latest(snapshots: Sequence[Snapshot]) -> Snapshot:
    def best(group: Iterable[Snapshot]) -> Snapshot | None:
        return max(group, key=lambda each: each.order, default=None)

    numbered = [each for each in snapshots if each.moment.known]
    training = best(each for each in numbered if not each.moment.in_evaluation)
    evaluation = best(each for each in numbered if each.moment.in_evaluation)
    latest = _later(training, evaluation) if training and evaluation else training or evaluation
    final = best(each for each in snapshots if not each.moment.known)
    if final and latest:
        _require_not_older(final, max(numbered, key=lambda each: (_written_at(each), each.order)), latest)
    chosen = final or latest
    assert chosen
    return chosen


def _later(training: Snapshot, evaluation: Snapshot) -> Snapshot:
    """Up to 0.102 an evaluation counts its own steps, and its epoch E follows training's epoch E or E + 1."""
    if training.moment.epochs_done != evaluation.moment.epochs_done:
        return max(training, evaluation, key=lambda each: each.order)
    if training.moment.hook in _EPOCH_BOUNDARIES or training.moment.step == evaluation.moment.step:
        return evaluation
    raise InputError(
        "Cannot tell which of these is later, because LBANN may have counted the steps of an evaluation in one. "
        f"Give --snapshot one of the labels:{labels([training, evaluation])}"
    )


def _written_at(snapshot: Snapshot) -> float:
    try:
        return snapshot.store.some_file().stat().st_mtime
    except OSError:
        return 0


def _require_not_older(final: Snapshot, newest: Snapshot, numbered: Snapshot) -> None:
    """save_model runs when training ends, so only a run that went on afterwards has anything later."""
    if _written_at(newest) - _written_at(final) > _SAME_TIME_SECONDS:
        raise InputError(
            "save_model records no epoch, and another snapshot's files are newer, so training may have gone on after "
            f"it. Give --snapshot one of the labels:{labels([final, newest])}"
        )
    logger.warning(
        "Using %s, which is written when training ends but records no epoch. If the run went on after that, "
        "add --snapshot '%s'.",
        final.label,
        numbered.label,
    )
