"""Tells the snapshots that a run left last from those that it started from, and from those of earlier runs."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import webencodings

from onnxferry.errors import InputError
from onnxferry.lbann.model.training import Training, Writer
from onnxferry.lbann.weights.snapshot import Moment, Snapshot, labels

logger = logging.getLogger(__name__)


def written_by_run(
    snapshots: Sequence[Snapshot], training: Training, run_folder: Path, *, folder_was_named: bool
) -> Sequence[Snapshot]:
    """Those that the experiment's own callbacks wrote, as far as that can be told. Folders may have been moved."""
    base = Path(os.path.realpath(run_folder))

    def is_in_place(snapshot: Snapshot, writer: Writer) -> bool:
        return _is_same_folder(snapshot.root, writer.directory, base)

    def is_loaded(snapshot: Snapshot) -> bool:
        folder = snapshot.store.folder
        holders = [folder, *(parent for parent in folder.parents if parent.is_relative_to(snapshot.root))]
        return any(
            (holder != base or not each.directory.is_absolute()) and _is_same_folder(holder, each.directory, base)
            for each in training.loaded
            for holder in holders
        )

    def matching(among: Sequence[Snapshot], test: Callable[[Snapshot, Writer], bool]) -> list[Snapshot]:
        return [x for x in among if any(x.writer == each.callback and test(x, each) for each in training.writers)]

    loaded = list(filter(is_loaded, snapshots))
    if not training.trains and loaded:
        return loaded
    if own := matching(snapshots, is_in_place):
        # A rerun with another format leaves the earlier run's files beside its own.
        return matching(own, lambda snapshot, writer: writer.format in (None, snapshot.store.format)) or own
    others = [each for each in snapshots if each not in loaded]
    if not others and not folder_was_named:
        raise InputError(
            f"{run_folder}: the only weights here are those that {training.loaded[0].source} starts training from. "
            f"Name the trained ones with --weights, or take these with --snapshot and a label:{labels(loaded)}"
        )
    return matching(others, lambda snapshot, writer: True) or others or snapshots


def _is_same_folder(folder: Path, declared: PurePosixPath, base: Path) -> bool:
    if "\0" in str(declared):
        return False
    if folder == Path(os.path.realpath(base / declared)):
        return True
    # An absolute path is of the machine that trained, so only its end can be compared.
    inner = folder.relative_to(base).parts if folder.is_relative_to(base) else None
    if inner is None or not declared.is_absolute():
        return False
    return declared.parts[-len(inner) :] == inner if inner else declared.name == base.name


def last_written(snapshots: Sequence[Snapshot], renamed: Sequence[Snapshot], training: Training) -> list[Snapshot]:
    """Of each series, the snapshots that may be its last. LBANN notes in a file which one it finished last."""
    series: defaultdict[Path | None, list[Snapshot]] = defaultdict(list)
    for snapshot in snapshots:
        series[None if snapshot.named_by_path else _note_file(snapshot)].append(snapshot)
    kept: list[Snapshot] = []
    for note, members in series.items():
        noted = _read_note(note) if note else None
        if last := [each for each in members if each.moment == noted]:
            _check_stale(last[0], members, training)
            kept += last
        else:
            _check_gap(max(members, key=lambda each: each.order), members, noted, renamed, training)
            kept += members if noted else _within_training(members, training)
    return kept


def _within_training(members: list[Snapshot], training: Training) -> list[Snapshot]:
    """Without a note, epochs past the end of training show that a longer run used the folder before."""
    furthest = max(members, key=lambda each: each.order)
    if not training.epochs or furthest.moment.epochs_done <= training.epochs or furthest.named_by_path:
        return members
    finding = f"{furthest.label} lies past epoch {training.epochs}, where training ends by {training.length_source}"
    if not training.length_is_logged:
        logger.warning(f"Using the furthest snapshot, but {finding}. If it is of an earlier run, add --snapshot.")
        return members
    if not (within := [each for each in members if each.trained and each.moment.epochs_done <= training.epochs]):
        raise InputError(f"{furthest.root}: {finding}, so it is of another run. To take it, name it with --snapshot.")
    logger.warning(f"{finding}, so it is of an earlier run, and is not used.")
    return within


def _check_stale(last: Snapshot, members: list[Snapshot], training: Training) -> None:
    furthest = max(members, key=lambda each: each.order)
    if not last.trained and furthest.trained:
        raise InputError(
            f"{last.root}: LBANN last wrote here when it began to train, so the trained snapshots are of an earlier "
            f"{'round' if training.restarts_counters else 'run'}, whose model may differ. To take one, give --snapshot "
            f"its label:{labels([each for each in members if each.trained])}"
        )
    is_expected = training.restarts_counters or last.moment.in_evaluation or furthest.moment.in_evaluation
    if furthest.order[:2] > last.order[:2] and not is_expected:
        logger.warning(
            f"Using {last.label}, which LBANN finished last. Later epochs here are unfinished or of an earlier run. "
            f"To take one, add --snapshot '{furthest.label}'."
        )


def _check_gap(
    furthest: Snapshot, members: list[Snapshot], noted: Moment | None, renamed: Sequence[Snapshot], training: Training
) -> None:
    """For a series whose last snapshot is not here, or has no note."""
    if not furthest.moment.known or furthest.named_by_path:
        return
    if noted is not None:
        ended = not noted.in_evaluation and furthest.order[:2] == (noted.epoch, noted.step)
    else:
        ended = training.epochs is not None and furthest.moment.epochs_done >= training.epochs
    if renamed and not ended:
        raise InputError(
            f"{furthest.root}: the last snapshot is not here under LBANN's name, and may have been renamed. "
            f"Give --snapshot one of these labels:{labels([*renamed, furthest])}"
        )
    if training.restarts_counters and len({each.moment for each in members if each.trained}) > 1:
        raise InputError(
            f"{furthest.root}: LTFB counts from zero in each round, so the highest epoch need not be the last, and "
            f"no *.last.*.checkpoint file names one of these. Give --snapshot one of the labels:{labels(members)}"
        )


def warn_if_training_went_on(chosen: Snapshot, training: Training) -> None:
    moment = chosen.moment
    if not moment.known or not chosen.trained or chosen.named_by_path:
        return
    note = _note_file(chosen)
    noted = _read_note(note) if note else None
    verb = "went on" if training.length_is_logged else "was set to go on"
    if training.epochs and moment.epochs_done < training.epochs:
        end = f"{verb} to epoch {training.epochs} ({training.length_source})"
    elif training.steps and moment.step is not None and moment.step < training.steps and not moment.in_evaluation:
        end = f"{verb} to step {training.steps} ({training.length_source})"
    elif noted and not noted.in_evaluation and noted.epochs_done > moment.epochs_done:
        end = f"went on to epoch {noted.epoch}"
    else:
        return
    logger.warning(f"Using {chosen.label}, the last snapshot here, but training {end}.")


def _note_file(snapshot: Snapshot) -> Path | None:
    kind = "distributed" if snapshot.store.format == "distributed" else "shared"
    if snapshot.moment.step is None or snapshot.trainer is None:
        return None
    if snapshot.moment.hook is None:
        return snapshot.root / f"{snapshot.model}.{snapshot.trainer.removeprefix('trainer')}.last.{kind}.checkpoint"
    algorithm = re.search(r"([^/.]+)\.(?:shared|rank)\.[^/]*step", snapshot.location)
    return snapshot.root / snapshot.trainer / f"{algorithm[1]}.last.{kind}.checkpoint" if algorithm else None


def _read_note(note: Path) -> Moment | None:
    try:
        note = note if note.is_file() else note.with_suffix(note.suffix.upper())
        data = note.read_bytes() if note.is_file() and note.stat().st_size < 1024 else b""
    except OSError:
        return None
    text = webencodings.decode(data, "utf-8")[0]
    match = re.match(r"(?:(?:hook|mode)=(\w+) )?epoch=([0-9]+) step=([0-9]+)", text)
    return Moment(match[1], int(match[2]), int(match[3])) if match else None
