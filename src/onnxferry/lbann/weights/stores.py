"""One class for each way in which a snapshot's files hold its matrices.

A weights name is only ever looked up among the names that a folder lists. It never becomes part of a path.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxferry.errors import InputError, did_you_mean, listed
from onnxferry.io.files import reading
from onnxferry.lbann.weights.binary import check_element_type, open_binary, open_rank_piece
from onnxferry.lbann.weights.cereal import Archive, Record
from onnxferry.lbann.weights.dense import DenseMatrix
from onnxferry.lbann.weights.grid import assemble
from onnxferry.lbann.weights.matrix import Matrix
from onnxferry.lbann.weights.reading import COPY_AGAIN
from onnxferry.lbann.weights.text import TextMatrix, text_shape

SIZED_FILE = re.compile(r"model_weights_(?P<name>.+)_(?P<height>[0-9]+)x(?P<width>[0-9]+)\.(?P<suffix>(?i:bin|txt))")
ARCHIVE_FILE = "model.bin"


class Store(ABC):
    """The weights of one model at one moment, in one format."""

    #: "text", "binary", "distributed_binary", "shared" or "distributed".
    format: str

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def open(self, name: str, height: int, width: int, declared: np.dtype[Any]) -> Matrix:
        """The matrix of one of `names`, checked against the size and type that the model gives it."""

    @abstractmethod
    def some_file(self) -> Path:
        """A file whose modification time stands for the snapshot's."""

    @abstractmethod
    def missing(self, name: str, height: int, width: int) -> InputError:
        """The refusal for a name that is not one of `names`."""

    def shape(self, name: str) -> tuple[int, int] | None:
        """The height and width of one of `names`, if the files tell them."""
        return None

    def narrow_releases(self, releases: tuple[str, str]) -> tuple[str, str]:
        """What the files' contents leave of the releases that their names allow."""
        return releases

    def devices(self) -> dict[str, str]:
        """By weights name, the device that held them, if the files tell."""
        return {}

    def _lacks(self, place: Path, what: str, name: str) -> InputError:
        names = sorted(self.names())
        return InputError(
            f"{place}: {what}. The snapshot has {listed(names) or 'no weights'}.{did_you_mean(name, names)} "
            "If it is incomplete, pick another with --snapshot; else check that it belongs to this model."
        )


class EmptyStore(Store):
    """A snapshot's folder without weights, as a run leaves it when it is killed."""

    format = "empty"

    def names(self) -> Collection[str]:
        raise self.missing("", 0, 0)

    def open(self, name: str, height: int, width: int, declared: np.dtype[Any]) -> Matrix:
        raise self.missing(name, height, width)

    def some_file(self) -> Path:
        return self.folder

    def missing(self, name: str, height: int, width: int) -> InputError:
        return InputError(
            f"{self.folder}: this snapshot is incomplete: it holds no weights. Pick an earlier one with --snapshot."
        )


class FileStore(Store):
    """One text or binary file for each matrix."""

    def __init__(self, folder: Path, files: Mapping[str, list[str]], template: str) -> None:
        """`template` spells a file's name from <name>, <height> and <width>."""
        super().__init__(folder)
        self.format = "text" if template.endswith(".txt") else "binary"
        self._files = files
        self._template = template

    def names(self) -> Collection[str]:
        return self._files.keys()

    def open(self, name: str, height: int, width: int, declared: np.dtype[Any]) -> Matrix:
        # Where file names hold the size, a run with other sizes leaves its files beside the new ones.
        wanted = self._file_name(name, height, width)
        file = next((file for file in self._files[name] if lower_suffix(file) == wanted), None)
        if file is None:
            path = self.folder / self._files[name][0]
            sized = SIZED_FILE.fullmatch(path.name)
            assert sized
            raise _wrong_shape(path, name, (int(sized["height"]), int(sized["width"])), (height, width))
        path = self.folder / file
        if self.format == "text":
            return TextMatrix(path, height, width)
        matrix = open_binary(path)
        if (matrix.height, matrix.width) != (height, width):
            raise _wrong_shape(path, name, (matrix.height, matrix.width), (height, width))
        check_element_type(matrix, declared)
        return matrix

    def shape(self, name: str) -> tuple[int, int] | None:
        file, *others = self._files[name]
        if others:
            return None
        if "<height>" in self._template and (sized := SIZED_FILE.fullmatch(file)):
            return int(sized["height"]), int(sized["width"])
        if self.format == "text":
            return text_shape(self.folder / file)
        matrix = open_binary(self.folder / file)
        return matrix.height, matrix.width

    def some_file(self) -> Path:
        return self.folder / next(iter(self._files.values()))[0]

    def missing(self, name: str, height: int, width: int) -> InputError:
        return self._lacks(self.folder, f"{self._file_name(name, height, width)} is missing", name)

    def _file_name(self, name: str, height: int, width: int) -> str:
        before, _, after = self._template.rpartition("<name>")
        return before + name + after.replace("<height>", str(height)).replace("<width>", str(width))


class RankFileStore(Store):
    """dump_weights' distributed_binary: a file for each rank that holds a piece of its own."""

    format = "distributed_binary"

    def __init__(self, folder: Path, files: Mapping[str, Mapping[int, str]]) -> None:
        super().__init__(folder)
        self._files = files

    def names(self) -> Collection[str]:
        return self._files.keys()

    def open(self, name: str, height: int, width: int, declared: np.dtype[Any]) -> Matrix:
        files = self._files[name]
        if (gap := _first_gap(files)) is not None:
            raise InputError(f"{self.folder}: {name}_rank{gap}.bin is missing. {COPY_AGAIN}")
        pieces = {rank: open_binary(self.folder / file) for rank, file in files.items()}
        for piece in pieces.values():
            check_element_type(piece, declared)
        # Without the copies, every distribution of weights deals like a full grid of the ranks that are left.
        place = self.folder / f"{name}_rank*.bin"
        return assemble(pieces, len(pieces), height, width, [("MC", "MR")], place=place, name=name)

    def shape(self, name: str) -> tuple[int, int] | None:
        # Several pieces do not show how they were dealt.
        if list(self._files[name]) != [0]:
            return None
        matrix = open_binary(self.folder / self._files[name][0])
        return matrix.height, matrix.width

    def some_file(self) -> Path:
        return self.folder / next(iter(next(iter(self._files.values())).values()))

    def missing(self, name: str, height: int, width: int) -> InputError:
        return self._lacks(self.folder, f"{name}_rank0.bin is missing", name)


class RankFolderStore(Store):
    """A distributed checkpoint of 0.101 or older: a folder for each rank, and no file for an empty piece."""

    format = "distributed"

    def __init__(self, folders: Mapping[int, Path]) -> None:
        super().__init__(folders[min(folders)])
        self._folders = folders
        self._listings: dict[int, dict[str, list[str]]] = {}

    def names(self) -> Collection[str]:
        _require_ranks(self._folders, everyone=False)
        return self._listing(0).keys()

    def open(self, name: str, height: int, width: int, declared: np.dtype[Any]) -> Matrix:
        first = self._piece(0, name, (height, width), declared)
        if (first.height, first.width) == (height, width):
            return first
        _require_ranks(self._folders, everyone=True)
        ranks = [rank for rank in self._folders if name in self._listing(rank)]
        pieces = {rank: self._piece(rank, name, (height, width), declared) for rank in ranks}
        distributions = [("MC", "MR"), ("MC", "STAR")]
        return assemble(pieces, len(self._folders), height, width, distributions, place=self.folder, name=name)

    def shape(self, name: str) -> tuple[int, int] | None:
        return open_rank_piece(self._folders[0] / self._listing(0)[name][0])[1]

    def some_file(self) -> Path:
        return self.folder

    def missing(self, name: str, height: int, width: int) -> InputError:
        return self._lacks(self.folder, f"model_weights_{name}_*.bin is missing", name)

    def _listing(self, rank: int) -> dict[str, list[str]]:
        if rank not in self._listings:
            self._listings[rank] = sized_files(list_folder(self._folders[rank])[0], "bin")
        return self._listings[rank]

    def _piece(self, rank: int, name: str, shape: tuple[int, int], declared: np.dtype[Any]) -> DenseMatrix:
        files = self._listing(rank)[name]
        if len(files) > 1:
            raise InputError(
                f"{self._folders[rank]}: {listed(files)} come from different runs. Remove those of the older run."
            )
        piece, whole = open_rank_piece(self._folders[rank] / files[0])
        if whole != shape:
            raise _wrong_shape(piece.files[0], name, whole, shape)
        check_element_type(piece, declared)
        return piece


class ArchiveStore(Store):
    """A checkpoint of 0.102 or newer: one `model.bin` if it is shared, else one for each rank."""

    def __init__(self, files: Mapping[int, Path], *, distributed: bool) -> None:
        super().__init__(files[min(files)].parent)
        self.format = "distributed" if distributed else "shared"
        self._files = files

    def names(self) -> Collection[str]:
        return self._first.records.keys()

    def open(self, name: str, height: int, width: int, declared: np.dtype[Any]) -> Matrix:
        first = self._record(self._first, name, (height, width))
        if (first.piece.height, first.piece.width) == first.shape:
            return first.piece
        if self.format == "shared":
            raise InputError(
                f"{self._first.path}: holds only one rank's piece of {name!r}. Pass the folder that holds the "
                "checkpoint folders of all ranks, under the names that LBANN gave them."
            )
        pieces = {rank: self._record(archive, name, first.shape).piece for rank, archive in self._all.items()}
        return assemble(pieces, len(pieces), height, width, [first.distribution], place=self._first.path, name=name)

    def shape(self, name: str) -> tuple[int, int] | None:
        return self._first.records[name].shape

    def some_file(self) -> Path:
        return self._files[min(self._files)]

    def missing(self, name: str, height: int, width: int) -> InputError:
        return self._not_in(self._first, name)

    def narrow_releases(self, releases: tuple[str, str]) -> tuple[str, str]:
        return {True: ("0.105", "0.105"), False: ("0.102", "0.104"), None: releases}[self._first.knows_sharding]

    def devices(self) -> dict[str, str]:
        return {name: "gpu" if record.on_gpu else "cpu" for name, record in self._first.records.items()}

    @cached_property
    def _first(self) -> Archive:
        _require_ranks(self._files, everyone=False)
        return Archive(self._files[0])

    @cached_property
    def _all(self) -> dict[int, Archive]:
        _require_ranks(self._files, everyone=True)
        return {rank: Archive(path) if rank else self._first for rank, path in self._files.items()}

    def _record(self, archive: Archive, name: str, shape: tuple[int, int]) -> Record:
        record = archive.records.get(name)
        if record is None:
            raise self._not_in(archive, name)
        if record.shape != shape:
            raise _wrong_shape(archive.path, name, record.shape, shape)
        return record

    def _not_in(self, archive: Archive, name: str) -> InputError:
        if archive.truncated or archive is not self._first:
            return InputError(f"{archive.path}: is truncated: it ends before the values of {name!r}. {COPY_AGAIN}")
        return self._lacks(archive.path, f"holds no weights named {name!r}", name)


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's regular files and of its folders, without hidden ones."""
    files: list[str] = []
    folders: list[str] = []
    with reading(folder), os.scandir(folder) as entries:
        for entry in entries:
            try:
                if not entry.name.startswith("."):
                    (files if entry.is_file() else folders if entry.is_dir() else []).append(entry.name)
            except OSError:  # A link that leads to itself, or out of reach.
                continue
    return sorted(files), sorted(folders)


def lower_suffix(file: str) -> str:
    """Copies by way of some file systems have their suffixes in capitals."""
    stem, dot, suffix = file.rpartition(".")
    return f"{stem}{dot}{suffix.lower()}" if dot else file


def sized_files(files: Collection[str], suffix: str) -> dict[str, list[str]]:
    """The files named `model_weights_<name>_<H>x<W>.<suffix>`, by weights name."""
    found: dict[str, list[str]] = {}
    for file in files:
        if (match := SIZED_FILE.fullmatch(file)) and match["suffix"].lower() == suffix:
            found.setdefault(match["name"], []).append(file)
    return found


def _first_gap(ranks: Collection[int]) -> int | None:
    return next((rank for rank in range(len(ranks)) if rank not in ranks), None)


def _require_ranks(paths: Mapping[int, Path], *, everyone: bool) -> None:
    """Requires rank 0, which has all replicated weights, or every rank up to the last."""
    gap = _first_gap(paths)
    if gap == 0 or (everyone and gap is not None):
        raise InputError(
            f"{paths[min(paths)]}: this distributed checkpoint is incomplete: the folder of rank {gap} is missing. "
            "Gather the folders of all ranks side by side, or pick another snapshot with --snapshot."
        )


def _wrong_shape(path: Path, name: str, found: tuple[int, int], needed: tuple[int, int]) -> InputError:
    return InputError(
        f"{path}: {name!r} is {found[0]} x {found[1]}, but the model needs {needed[0]} x {needed[1]}. "
        "Check that the weights belong to this model, and the input's shape."
    )
