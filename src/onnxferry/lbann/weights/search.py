"""Finds snapshots by the names that each of LBANN's writers gives to folders and files."""

import logging
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from onnxferry.errors import OnnxferryError, UnsupportedError
from onnxferry.io.files import reading
from onnxferry.io.formats import is_lbann_name
from onnxferry.lbann.weights.binary import is_binary_matrix
from onnxferry.lbann.weights.cereal import is_archive
from onnxferry.lbann.weights.snapshot import Moment, Snapshot
from onnxferry.lbann.weights.stores import (
    ARCHIVE_FILE,
    SIZED_FILE,
    ArchiveStore,
    EmptyStore,
    FileStore,
    RankFileStore,
    RankFolderStore,
    Store,
    list_folder,
    lower_suffix,
    sized_files,
)
from onnxferry.lbann.weights.text import is_text_matrix

logger = logging.getLogger(__name__)

#: How many folders deep, below the path given, a snapshot's own folder may lie.
MAX_DEPTH = 6
#: How many unrelated files and folders the search looks at before it gives up.
MAX_ENTRIES = 1_000_000
_FILES_SAMPLED = 16

_EPOCH_AND_STEP = r"epoch\.(?P<epoch>[0-9]+)\.step\.(?P<step>[0-9]+)"
_RANK = r"rank\.(?P<rank>[0-9]+)"
_FOLDER = re.compile(rf"(?P<algorithm>[^.]+)\.(?:shared|{_RANK}\.distributed)\.(?P<hook>\w+)\.{_EPOCH_AND_STEP}")
_FOLDER_098 = re.compile(rf"(?P<model>.+)\.(?P<trainer>[0-9]+)\.(?:shared|{_RANK})\.{_EPOCH_AND_STEP}")
_DUMP_0100 = re.compile(rf"(?P<stem>[^.]+\.(?P<hook>\w+)\.{_EPOCH_AND_STEP})-(?P<name>.+)-Weights\.(?i:txt)")
_DUMP_098 = re.compile(
    r"(?P<stem>(?P<basename>.*?)model(?P<trainer>[0-9]+)-(?:initial|epoch(?P<epoch>[0-9]+)))-(?P<name>.+)-Weights\.(?i:txt)"
)
_RANK_FILE = re.compile(r"(?P<name>.+)_rank(?P<rank>0|[1-9][0-9]*)\.(?i:bin)")
# Other callbacks write activations and gradients in the format of weights.
_OTHER_DUMP = re.compile(r"epoch\.?[0-9]+[-.]step\.?[0-9]+")


def find_snapshots(path: Path) -> list[Snapshot]:
    """Every snapshot at or below `path`, which may also be a model's folder in a snapshot, or a `model.bin`."""
    with reading(path):
        path.stat()
    # Names above the path tell what it is, also when it is "." or a link.
    path = _real(path)
    if not path.is_dir():
        return _of_file(path)
    if own := _enclosing(path):
        return own
    snapshots = _below(path)
    if len({snapshot.root for snapshot in snapshots if not snapshot.renamed}) > 1:
        return [replace(snapshot, location=_location_from(path, snapshot)) for snapshot in snapshots]
    return snapshots


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _location_from(path: Path, snapshot: Snapshot) -> str:
    if not snapshot.root.is_relative_to(path):
        return snapshot.location if path.is_relative_to(snapshot.root) else f"{snapshot.root}/{snapshot.location}"
    return (snapshot.root.relative_to(path) / snapshot.location).as_posix()


def _of_file(path: Path) -> list[Snapshot]:
    if not path.is_file():
        return []
    if lower_suffix(path.name) == ARCHIVE_FILE and (own := _enclosing(path.parent)):
        return [snapshot for snapshot in own if isinstance(snapshot.store, ArchiveStore)] or own
    if lower_suffix(path.name) != ARCHIVE_FILE and not is_archive(path):
        return []
    store = ArchiveStore({0: path}, distributed=False)
    return [Snapshot(store, "checkpoint", path.name, path.parent, ("0.102", "0.105"), named_by_path=True)]


def _enclosing(folder: Path) -> list[Snapshot]:
    """The snapshots of a snapshot's own folder, or of a model's folder in it."""
    if _folder_key(folder.name):
        own, model = folder, None
    elif _FOLDER.fullmatch(folder.parent.name):
        own, model = folder.parent, folder.name
    else:
        return []
    key = _folder_key(own.name)
    names = [name for name in list_folder(own.parent)[1] if _folder_key(name) == key] if ".rank." in own.name else []
    snapshots = _in_snapshot_folders(own.parent, names or [own.name])
    return [replace(snapshot, named_by_path=True) for snapshot in snapshots if model in (None, snapshot.model)]


def _folder_key(name: str) -> str | None:
    """What the folders of one snapshot's ranks have in common; None if it is not a snapshot's folder."""
    match = _FOLDER.fullmatch(name) or _FOLDER_098.fullmatch(name)
    if match and match["rank"]:
        return f"{name[: match.start('rank')]}*{name[match.end('rank') :]}"
    return name if match else None


def _below(top: Path) -> list[Snapshot]:
    """Searches breadth first. Beside LBANN's own names, a folder of plain files counts as a renamed snapshot."""
    found: list[Snapshot] = []
    plain: list[tuple[Path, list[str], Path | None]] = []
    queue: deque[tuple[Path, int, Path | None]] = deque([(top, 0, None)])
    seen = {top}
    entries = 0
    while queue:
        folder, depth, run = queue.popleft()
        try:
            files, folders = list_folder(folder)
        except OnnxferryError as error:
            if folder == top:
                raise
            logger.warning("Not searched for weights: %s", error)
            continue
        if any(map(is_lbann_name, files)):
            run = folder
        here = [*_text_dumps(folder, files), *_saved_models(folder, files)]
        if not here:
            entries += len(files)
            plain.append((folder, [file for file in files if file.lower().endswith((".txt", ".bin"))], run))

        ranks: defaultdict[tuple[Path, str], list[str]] = defaultdict(list)
        for name in folders if depth < MAX_DEPTH else ():
            child = folder / name
            # A link named as a snapshot keeps that name. Any other, such as "latest", takes its target's.
            if not _folder_key(name) and child.is_symlink():
                child = _real(child)
            if child in seen or top.is_relative_to(child):
                continue
            seen.add(child)
            if key := _folder_key(child.name):
                ranks[child.parent, key].append(child.name)
            else:
                entries += 1
                queue.append((child, depth + 1, run))
        for (parent, _), names in ranks.items():
            here += _in_snapshot_folders(parent, names)
        found += [replace(snapshot, run=run) for snapshot in here]
        if entries > MAX_ENTRIES:
            raise UnsupportedError(
                f"{top}: holds over {MAX_ENTRIES:,} files, too many to search for weights. "
                "Name the weights' own folder with --weights."
            )
    if found:
        return [*found, *_renamed(top, found, [(folder, files) for folder, files, _ in plain])]
    return [
        replace(snapshot, run=run)
        for folder, files, run in plain
        for snapshot in _plain_files(folder, files, strict=folder != top or run is not None)
    ]


def _renamed(top: Path, found: list[Snapshot], plain: list[tuple[Path, list[str]]]) -> Iterator[Snapshot]:
    """The folders that hold files with the same names as one of the snapshots that were found."""
    by_file = {each.store.some_file().name: each for each in found}
    trainers, models = {each.trainer for each in found}, {each.model for each in found}
    for folder, files in plain:
        if like := next((by_file[file] for file in files if file in by_file), None):
            root = next((each for each in (like.root, top) if folder.is_relative_to(each)), folder.parent)
            parts = folder.relative_to(root).parts
            for snapshot in _plain_files(folder, files, strict=True):
                yield replace(
                    snapshot,
                    location="/".join(parts) or ".",
                    root=root,
                    layout_releases=like.layout_releases,
                    trainer=next((part for part in parts if part in trainers), None),
                    model=folder.name if folder.name in models else None,
                    renamed=True,
                )


def _in_snapshot_folders(parent: Path, names: list[str]) -> list[Snapshot]:
    """The snapshots in a shared folder, or in the folders of all ranks."""
    matches = [match for name in names if (match := _FOLDER.fullmatch(name) or _FOLDER_098.fullmatch(name))]
    folders = {int(match["rank"] or 0): parent / match.string for match in matches}
    first, match, distributed = folders[min(folders)], matches[0], matches[0]["rank"] is not None
    moment = Moment(match.groupdict().get("hook"), int(match["epoch"]), int(match["step"]))
    location = _folder_key(first.name) or first.name

    if match.re is _FOLDER_098:
        # A checkpoint differs from save_model only by the files of the run's state.
        writer = "checkpoint" if distributed or (first / "train").exists() else "save_model"
        base = Snapshot(EmptyStore(first), writer, location, parent, ("0.98", "0.99"), moment)
        base = replace(base, trainer=f"trainer{match['trainer']}", model=match["model"])
        stores = [RankFolderStore(folders)] if distributed else _sized_stores(first, list_folder(first)[0])
        return [replace(base, store=store) for store in stores] or [base]

    # Before 0.102 the name holds an execution mode, such as "training", in place of a hook.
    releases = ("0.102", "0.105") if "_" in match["hook"] else ("0.100", "0.101")
    writer = "dump_weights" if moment.hook in ("epoch_end", "training_begin") else "checkpoint"
    # A restarted run begins with the weights that it restored.
    trained = moment.hook != "training_begin" or bool(moment.step)
    base = Snapshot(EmptyStore(first), writer, f"{parent.name}/{location}", parent.parent, releases, moment)
    base = replace(base, trainer=parent.name, trained=trained)
    snapshots = []
    for model in list_folder(first)[1]:
        own = replace(base, store=EmptyStore(first / model), location=f"{base.location}/{model}", model=model)
        stores = _model_stores({rank: folder / model for rank, folder in folders.items()}, distributed)
        snapshots += [replace(own, store=store) for store in stores]
        # An empty folder is a model that was not written. One with other files is the trainer's own state.
        if not stores and model != "rng_state" and not any(list_folder(first / model)):
            snapshots.append(own)
    return snapshots or [base]


def _model_stores(folders: Mapping[int, Path], distributed: bool) -> list[Store]:
    folder = folders[min(folders)]
    files = list_folder(folder)[0]
    if not distributed:
        return _sized_stores(folder, files) or _named_stores(folder, files)
    if archive := _archive_among(files):
        return [ArchiveStore({rank: path / archive for rank, path in folders.items()}, distributed=True)]
    return [RankFolderStore(folders)] if sized_files(files, "bin") else []


def _archive_among(files: list[str]) -> str | None:
    return next((file for file in files if lower_suffix(file) == ARCHIVE_FILE), None)


def _sized_stores(folder: Path, files: list[str]) -> list[Store]:
    by_suffix = {suffix: sized_files(files, suffix) for suffix in ("bin", "txt")}
    return [
        FileStore(folder, found, f"model_weights_<name>_<height>x<width>.{suffix}")
        for suffix, found in by_suffix.items()
        if found
    ]


def _named_stores(folder: Path, files: list[str]) -> list[Store]:
    """The stores whose files carry just the weights' names, and `model.bin` unless it is weights named "model"."""
    stores: list[Store] = []
    if (archive := _archive_among(files)) and not is_binary_matrix(folder / archive):
        stores.append(ArchiveStore({0: folder / archive}, distributed=False))
        files = [file for file in files if file != archive]
    pieces: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_RANK_FILE.fullmatch, files)):
        pieces[match["name"]][int(match["rank"])] = match.string
    for suffix in (".bin", ".txt"):
        whole = {file[: -len(suffix)]: [file] for file in files if file.lower().endswith(suffix)}
        if any(not _RANK_FILE.fullmatch(file) for (file,) in whole.values()):
            stores.append(FileStore(folder, whole, f"<name>{suffix}"))
    if pieces:
        stores.append(RankFileStore(folder, pieces))
    return stores


def _text_dumps(folder: Path, files: list[str]) -> Iterator[Snapshot]:
    """dump_weights up to 0.101, which puts all its snapshots in one folder."""
    groups: dict[str, tuple[re.Match[str], dict[str, list[str]]]] = {}
    for file in files:
        if lower_suffix(file).endswith("-Weights.txt") and (
            match := _DUMP_0100.fullmatch(file) or _DUMP_098.fullmatch(file)
        ):
            groups.setdefault(match["stem"], (match, {}))[1][match["name"]] = [file]
    for stem, (match, found) in groups.items():
        store = FileStore(folder, found, f"{stem}-<name>-Weights.txt")
        if match.re is _DUMP_0100:
            moment = Moment(match["hook"], int(match["epoch"]), int(match["step"]))
            moment = moment if moment.step else replace(moment, hook="training_begin")
            trainer, model = folder.parent.name, folder.name
            location, releases = f"{trainer}/{model}/{stem}", ("0.100", "0.101")
            root, trained = folder.parent.parent, bool(moment.step)
            yield Snapshot(store, "dump_weights", location, root, releases, moment, trainer, model, trained)
        else:
            trained = match["epoch"] is not None
            moment = Moment("epoch_end", int(match["epoch"])) if trained else Moment("training_begin")
            trainer = f"trainer{match['trainer']}"
            yield Snapshot(store, "dump_weights", stem, folder, ("0.98", "0.99"), moment, trainer, None, trained)


def _saved_models(folder: Path, files: list[str]) -> Iterator[Snapshot]:
    """save_model from 0.100 on, or a copy of any folder with its file names."""
    files = [file for file in files if file.startswith("model_weights_") and SIZED_FILE.fullmatch(file)]
    for store in _sized_stores(folder, files):
        trainer, model = folder.parent.name, folder.name
        # A copy of an older release's folder looks the same, but for the folders around it.
        releases = ("0.100" if trainer.startswith("trainer") else "0.98", "0.105")
        location = f"{trainer}/{model}"
        yield Snapshot(store, "save_model", location, folder.parent.parent, releases, trainer=trainer, model=model)


def _plain_files(folder: Path, files: list[str], *, strict: bool) -> Iterator[Snapshot]:
    """Files copied out of a snapshot. Where logs and data may lie too, `strict` wants LBANN's very format."""
    files = [file for file in files if not _OTHER_DUMP.search(file)]
    for store in _named_stores(folder, files):
        if isinstance(store, ArchiveStore):
            if not strict or is_archive(store.some_file()):
                yield Snapshot(store, "checkpoint", folder.name, folder.parent, ("0.102", "0.105"))
            continue
        suffix = ".txt" if store.format == "text" else ".bin"
        own = [file for file in files if file.lower().endswith(suffix) and lower_suffix(file) != ARCHIVE_FILE]
        sample = [folder / file for file in own[:_FILES_SAMPLED]]
        if any(is_text_matrix(p, as_lbann_writes=strict) if suffix == ".txt" else is_binary_matrix(p) for p in sample):
            yield Snapshot(store, "weights files", folder.name, folder.parent, ("0.98", "0.105"))
