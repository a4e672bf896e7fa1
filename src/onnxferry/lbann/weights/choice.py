"""Chooses the snapshot to convert: the one asked for, else the latest trained one. Refuses rather than guesses."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from onnxferry.errors import OnnxferryError, did_you_mean, listed
from onnxferry.lbann.weights.snapshot import Snapshot

logger = logging.getLogger(__name__)

#: Among equally late snapshots, the first format wins. Text has only 8 digits.
_FORMATS = ("binary", "shared", "distributed_binary", "distributed", "text", "empty")
_EPOCH_BOUNDARIES = ("epoch_begin", "epoch_end", "training_begin", "training_end")
#: A checkpoint at the end of training may be written this long after save_model.
_SAME_TIME_SECONDS = 120
_LABELS_SHOWN = 12


def choose_snapshot(
    snapshots: Sequence[Snapshot], *, snapshot: str | None = None, trainer: str | None = None, model: str | None = None
) -> Snapshot:
    """`snapshot` is a label, a part of its path, an epoch number or a hook. The latest match is taken."""
    if not snapshots:
        raise OnnxferryError("No weights were found. Name their folder with --weights.")
    if trainer is not None and trainer.isdecimal() and all(each.trainer != trainer for each in snapshots):
        trainer = f"trainer{trainer}"
    candidates = _owned_by(snapshots, trainer, "trainer", lambda each: each.trainer)
    candidates = _owned_by(candidates, model, "model", lambda each: each.model)
    candidates = _trained(candidates) if snapshot is None else _matching(candidates, snapshot)
    _require_one_owner(candidates)
    _require_one_run(candidates)
    chosen = _latest(candidates)
    if not chosen.trained:
        logger.warning("Using %s, which is untrained: it was written before training began.", chosen.label)
    if snapshot is None:
        _warn_if_written_earlier(chosen, candidates)
    return chosen


def _owned_by(
    snapshots: Sequence[Snapshot], wanted: str | None, kind: str, owner: Callable[[Snapshot], str | None]
) -> Sequence[Snapshot]:
    """Those of one trainer or model, and those whose names do not say."""
    owners = _owners(map(owner, snapshots))
    if wanted is not None and owners and wanted not in owners:
        raise OnnxferryError(
            f"There are no weights of a {kind} named {wanted!r}, only of {listed(owners)}."
            f"{did_you_mean(wanted, owners)}"
        )
    return [each for each in snapshots if wanted is None or owner(each) in (wanted, None)]


def _owners(names: Iterable[str | None]) -> list[str]:
    return sorted({name for name in names if name is not None}, key=lambda name: (len(name), name))


def _trained(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    # Another trainer's or model's untrained dump still shows that there is a choice to make.
    _require_one_owner(snapshots)
    usable = [each for each in snapshots if each.trained or each.named_by_path]
    if not usable:
        raise OnnxferryError(
            f"{snapshots[0].store.folder}: the only weights here are untrained: they were dumped before training "
            f"began.{_labels(snapshots)}\nTo convert them anyway, add --snapshot training_begin."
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
    raise OnnxferryError(
        f"No snapshot matches {wanted!r}. Give --snapshot an epoch number, a hook or one of these labels:"
        f"{_labels(snapshots)}"
    )


def _prefer_trained(matches: list[Snapshot]) -> list[Snapshot]:
    return [each for each in matches if each.trained] or matches


def _require_one_owner(snapshots: Sequence[Snapshot]) -> None:
    trainers, models = _owners(each.trainer for each in snapshots), _owners(each.model for each in snapshots)
    choices = [("trainers", trainers, "--trainer"), ("models", models, "--model-name")]
    choices = [choice for choice in choices if len(choice[1]) > 1]
    if choices:
        found = " and ".join(f"{len(names)} {kind} ({listed(names, 32)})" for kind, names, _ in choices)
        flags = " ".join(f"{flag} {names[0]}" for _, names, flag in choices)
        raise OnnxferryError(f"{snapshots[0].root}: holds the weights of {found}. Pick one, as in: {flags}")


def _require_one_run(snapshots: Sequence[Snapshot]) -> None:
    """One run's callbacks may write to several folders, but two folders of one kind mean two runs."""
    series: defaultdict[tuple[str, str], dict[tuple[Path, str], Snapshot]] = defaultdict(dict)
    for each in sorted(snapshots, key=_order):
        if not each.moment.known:
            series["", ""][each.store.folder, ""] = each
        else:
            # Up to 0.99, dump_weights is given the start of its file names.
            basename = each.location.rpartition("model")[0] if each.moment.step is None else ""
            series[each.writer, each.store.format][each.root, basename] = each
    if len({each.run for each in snapshots} - {None}) > 1 or any(len(roots) > 1 for roots in series.values()):
        latest = [each for roots in series.values() for each in roots.values()]
        raise OnnxferryError(
            "The weights found seem to come from several runs. Name one run's folder with --weights, "
            f"or give --snapshot one of these labels:{_labels(latest)}"
        )


def _order(snapshot: Snapshot) -> tuple[int, int, int]:
    step = -1 if snapshot.moment.step is None else snapshot.moment.step
    return snapshot.moment.epochs_done, step, -_FORMATS.index(snapshot.store.format)


def _latest(snapshots: Sequence[Snapshot]) -> Snapshot:
    def best(group: Iterable[Snapshot]) -> Snapshot | None:
        return max(group, key=_order, default=None)

    numbered = [each for each in snapshots if each.moment.known]
    training = best(each for each in numbered if not each.moment.in_evaluation)
    evaluation = best(each for each in numbered if each.moment.in_evaluation)
    latest = _later(training, evaluation) if training and evaluation else training or evaluation
    final = best(each for each in snapshots if not each.moment.known)
    if final and latest:
        _require_not_older(final, latest)
    chosen = final or latest
    assert chosen
    return chosen


def _later(training: Snapshot, evaluation: Snapshot) -> Snapshot:
    """Up to 0.102 an evaluation counts its own steps, and its epoch E follows training's epoch E or E + 1."""
    if training.moment.epochs_done != evaluation.moment.epochs_done:
        return max(training, evaluation, key=_order)
    last_written = [each for each in (training, evaluation) if _last_written(each) == _numbers(each)]
    if len(last_written) == 1 and training.root == evaluation.root and training.store.format != "text":
        return last_written[0]
    if training.moment.hook in _EPOCH_BOUNDARIES or training.moment.step == evaluation.moment.step:
        return evaluation
    raise OnnxferryError(
        "Cannot tell which of these is later, because LBANN may have counted the steps of an evaluation in one. "
        f"Give --snapshot one of the labels:{_labels([training, evaluation])}"
    )


def _require_not_older(final: Snapshot, numbered: Snapshot) -> None:
    """save_model runs when training ends, so only a run that went on afterwards has anything later."""
    try:
        lead = numbered.store.some_file().stat().st_mtime - final.store.some_file().stat().st_mtime
    except OSError:
        lead = 0
    if lead > _SAME_TIME_SECONDS:
        raise OnnxferryError(
            "save_model records no epoch, and another snapshot's files are newer, so training may have gone on after "
            f"it. Give --snapshot one of the labels:{_labels([final, numbered])}"
        )
    logger.warning(
        "Using %s, which is written when training ends but records no epoch. If the run went on after that, "
        "add --snapshot '%s'.",
        final.label,
        numbered.label,
    )


def _numbers(snapshot: Snapshot) -> tuple[str | None, int | None, int | None]:
    return snapshot.moment.hook, snapshot.moment.epoch, snapshot.moment.step


def _last_written(snapshot: Snapshot) -> tuple[str | None, int, int] | None:
    """The hook, epoch and step in the file where LBANN notes the last snapshot that it finished."""
    kind = "distributed" if snapshot.store.format == "distributed" else "shared"
    if snapshot.moment.step is None or snapshot.trainer is None:
        return None
    if snapshot.moment.hook is None:
        note = snapshot.root / f"{snapshot.model}.{snapshot.trainer.removeprefix('trainer')}.last.{kind}.checkpoint"
    else:
        algorithm = re.search(r"([^/.]+)\.(?:shared|rank)\.[^/]*step", snapshot.location)
        if not algorithm:
            return None
        note = snapshot.root / snapshot.trainer / f"{algorithm[1]}.last.{kind}.checkpoint"
    try:
        text = note.read_bytes() if note.is_file() and note.stat().st_size < 1024 else b""
    except OSError:
        return None
    match = re.match(r"(?:(?:hook|mode)=(\w+) )?epoch=([0-9]+) step=([0-9]+)", text.decode(errors="replace"))
    return (match[1], int(match[2]), int(match[3])) if match else None


def _warn_if_written_earlier(chosen: Snapshot, candidates: Sequence[Snapshot]) -> None:
    """A shorter run into the same folder leaves the later epochs of the run before it in place."""
    last = _last_written(chosen)
    if last is None or chosen.named_by_path:
        return
    for each in candidates:
        comparable = each.root == chosen.root and not each.moment.in_evaluation and not chosen.moment.in_evaluation
        if comparable and _numbers(each) == last and _order(each)[:2] < _order(chosen)[:2]:
            logger.warning(
                "Using %s, the furthest trained, but the last snapshot that LBANN finished is an earlier one. If the "
                "folder was reused by a shorter run, add --snapshot '%s'.",
                chosen.label,
                each.label,
            )
            return
    if _order(chosen)[:2] < last[1:] and not chosen.moment.in_evaluation and (last[0] or "") in _EPOCH_BOUNDARIES:
        logger.warning("Using %s, but the run went on: its snapshot of epoch %d is not here.", chosen.label, last[1])


def _labels(snapshots: Sequence[Snapshot]) -> str:
    """One label a line, the latest last, without the middle of a long list."""
    labels = [each.label for each in sorted(snapshots, key=_order)]
    if len(labels) > _LABELS_SHOWN:
        labels[2 : 3 - _LABELS_SHOWN] = [f"... and {len(labels) - _LABELS_SHOWN + 1} more"]
    return "".join(f"\n  {label}" for label in labels)
