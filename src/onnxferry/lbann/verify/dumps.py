"""Finds and reads the layer outputs that LBANN's dump_outputs callback wrote."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import webencodings
from numpy.typing import NDArray

from onnxferry.errors import InputError, listed
from onnxferry.io import npy
from onnxferry.io.files import refuse_archive
from onnxferry.lbann.model.owners import EVALUATION_MODES, TRAINER, owned_by, require_one_owner

logger = logging.getLogger(__name__)

# When one output was dumped in several formats, the first of these is read.
_FORMATS = (".npy", ".npz", ".csv", ".tsv")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
# Every release leaves its streams at C++'s default precision.
_TEXT_DIGITS = 6
_MODE = f"(?P<mode>training|{'|'.join(EVALUATION_MODES)})"
_COUNT = r"[0-9]{1,18}"
_NAME_SINCE_0_100 = re.compile(
    rf"sgd\.{_MODE}\.epoch\.(?P<epoch>{_COUNT})\.step\.(?P<step>{_COUNT})_(?P<layer>.+)_output(?P<index>{_COUNT})"
)
_NAME_BEFORE_0_100 = re.compile(
    rf"(?P<model>.*?)-{_MODE}-epoch(?P<epoch>{_COUNT})-step(?P<step>{_COUNT})-(?P<layer>.+)-output(?P<index>{_COUNT})"
)
_HOW_TO_DUMP = 'Run LBANN with a reader of role "test" and `callback { dump_outputs { execution_modes: "test" } }`.'


@dataclass(frozen=True)
class DumpedBatch:
    """One mini-batch. Its files go by layer name and output index."""

    step: int
    files: dict[tuple[str, int], Path]

    def read(self, layer: str, index: int) -> NDArray[Any]:
        """The output as [samples, entries]. Text is read as doubles, and a binary dump keeps its type."""
        path = self._file(layer, index)
        if path.suffix.lower() in _DELIMITERS:
            return _read_text(path)
        with self._opened(layer, index) as (stream, size):
            array = npy.read_array(stream, size, only_numbers=True)
            if stream.read(1):
                raise npy.NpyError("holds more bytes than its header accounts for")
            if not array.ndim or not array.size:
                raise npy.NpyError(f"has the shape {list(array.shape)}, which holds no samples")
        return array.reshape(len(array), -1)

    def dims(self, layer: str, index: int) -> tuple[int, ...] | None:
        """The shape of one sample, or None for a text dump, which keeps only the number of entries."""
        if self.digits(layer, index):
            return None
        with self._opened(layer, index) as (stream, _):
            return npy.read_header(stream, only_numbers=True).shape[1:]

    def digits(self, layer: str, index: int) -> int | None:
        """How many significant digits the dump kept, or None if it is exact."""
        return _TEXT_DIGITS if self._file(layer, index).suffix.lower() in _DELIMITERS else None

    def _file(self, layer: str, index: int) -> Path:
        if (layer, index) not in self.files:
            raise InputError(
                f"Step {self.step} has no dump of output {index} of layer {layer!r}. "
                "Add the layer to dump_outputs' `layers`, or leave that field out."
            )
        if not os.path.isfile(path := self.files[layer, index]):  # noqa: PTH113
            raise _damaged(path, "is missing or is not a regular file")
        return path

    @contextmanager
    def _opened(self, layer: str, index: int) -> Iterator[tuple[IO[bytes], int]]:
        path = self._file(layer, index)
        try:
            with npy.open_array(path, f"{layer}_output{index}" if path.suffix.lower() == ".npz" else None) as opened:
                yield opened
        except npy.NpyError as error:
            raise _damaged(path, str(error)) from error


@dataclass(frozen=True)
class Dumps:
    """One pass of one model over its data, in step order."""

    label: str
    batches: list[DumpedBatch]


class _Owner(NamedTuple):
    folder: Path
    # Dumps of 0.99 and earlier name no trainer.
    trainer: str | None
    model: str

    def __str__(self) -> str:
        return self.model if self.trainer is None else f"{self.trainer}/{self.model}"


class _Dump(NamedTuple):
    mode: str
    epoch: int
    step: int
    output: tuple[str, int]
    path: Path


def find_dumps(path: Path, trainer: str | None = None, model: str | None = None) -> Dumps:
    """The last pass at or below `path` that ran in inference mode after the last weight update."""
    if path.suffix.lower() not in _FORMATS:
        refuse_archive(path)
    by_owner: dict[_Owner, list[_Dump]] = defaultdict(list)
    for owner, dump in _scan(path):
        by_owner[owner].append(dump)
    if not by_owner:
        raise InputError(f"{path}: there are no files of LBANN's dump_outputs callback here. {_HOW_TO_DUMP}")
    owner = _choose_owner(path, list(by_owner), trainer, model)
    dumps = _last_pass(owner, by_owner[owner])
    files: dict[int, dict[tuple[str, int], Path]] = defaultdict(dict)
    for dump in sorted(dumps, key=lambda dump: (dump.step, dump.output, _FORMATS.index(dump.path.suffix.lower()))):
        files[dump.step].setdefault(dump.output, dump.path)
    label = f"{dumps[0].mode} epoch {dumps[0].epoch}"
    # The label goes into the model, and dumps that were moved lie in folders of the user's own.
    if owner.trainer is None or TRAINER.fullmatch(owner.trainer):
        label = f"{owner}, {label}"
    return Dumps(label, [DumpedBatch(step, outputs) for step, outputs in files.items()])


def _scan(path: Path) -> Iterator[tuple[_Owner, _Dump]]:
    for folder, names in _folders(path):
        absolute = Path(os.path.abspath(folder))  # noqa: PTH100 (resolving links could change the folders' names)
        for name in sorted(names):
            stem, dot, extension = name.rpartition(".")
            # Archives made on macOS put a "._" twin beside every file.
            if dot + extension.lower() not in _FORMATS or name.startswith("._"):
                continue
            if match := _NAME_SINCE_0_100.fullmatch(stem):
                owner = _Owner(folder, absolute.parent.name, absolute.name)
            elif match := _NAME_BEFORE_0_100.fullmatch(stem):
                owner = _Owner(folder, None, match["model"])
            else:
                continue
            output = (match["layer"], int(match["index"]))
            yield owner, _Dump(match["mode"], int(match["epoch"]), int(match["step"]), output, folder / name)


def _folders(path: Path) -> Iterator[tuple[Path, list[str]]]:
    def refuse(error: OSError) -> None:
        if isinstance(error, NotADirectoryError):
            raise InputError(f"{path} is not a folder. Give the folder that holds the dumps.") from error
        raise InputError(f"{error.filename}: cannot look for dumps here ({error.strerror}).") from error

    if os.path.isfile(path):  # noqa: PTH113 (pathlib's raises on a path that is out of reach)
        yield path.parent, [path.name]
        return
    for folder, subfolders, names in os.walk(path, onerror=refuse):
        subfolders.sort()
        yield Path(folder), names


def _choose_owner(path: Path, owners: list[_Owner], trainer: str | None, model: str | None) -> _Owner:
    try:
        matching = owned_by(owners, trainer, model, "dumps")
    except InputError as error:
        if len(owners) > 1:
            raise InputError(f"{path}: {error}") from error
        # Owners are named by folders, which change when files are copied. The comparison shows a wrong one.
        wanted = " and ".join(f"{what} {name!r}" for what, name in [("trainer", trainer), ("model", model)] if name)
        logger.warning(f"{path}: the weights are named for {wanted}, and the only dumps for {owners[0]}.")
        return owners[0]
    require_one_owner(matching, path, "dumps")
    if len(matching) > 1:
        folders = listed(owner.folder for owner in matching)
        raise InputError(f"{path}: there are dumps of several runs, in {folders}. Give the folder of one.")
    return matching[0]


def _last_pass(owner: _Owner, dumps: list[_Dump]) -> list[_Dump]:
    last_epoch: dict[str, int] = {}
    for dump in dumps:
        last_epoch[dump.mode] = max(dump.epoch, last_epoch.get(dump.mode, 0))
    candidates = [mode for mode in ("testing", "validation") if mode in last_epoch]
    if not candidates:
        raise InputError(
            f"{owner.folder}: there are only dumps from {listed(sorted(last_epoch))}, which come from other weights "
            f"than the final ones. {_HOW_TO_DUMP}"
        )
    if owner.trainer is None:
        # These names count the finished training epochs, so they show whether training went on afterwards.
        # Builds from between 0.99 and 0.100 count test passes instead, and write 0.
        finished = max(last_epoch.get("training", -1) + 1, last_epoch.get("validation", 0))
        candidates = [
            mode for mode in candidates if last_epoch[mode] >= finished or (mode, last_epoch[mode]) == ("testing", 0)
        ]
        if not candidates:
            raise InputError(f"{owner.folder}: training went on after the last evaluation dumps. {_HOW_TO_DUMP}")
    mode = candidates[0]
    if mode == "validation":
        logger.warning(
            "%s: there are no testing dumps from after training, so the last validation pass is used. "
            "It matches only the weights from the end of its own epoch.",
            owner.folder,
        )
    return [dump for dump in dumps if (dump.mode, dump.epoch) == (mode, last_epoch[mode])]


def _damaged(place: object, cause: str) -> InputError:
    return InputError(f"{place}: the dump {cause}. Copy it again from LBANN's run, or dump it anew.")


def _read_text(path: Path) -> NDArray[np.float64]:
    delimiter = _DELIMITERS[path.suffix.lower()]
    lines = _lines(path)
    width = lines[0].count(delimiter) + 1
    rows = []
    for number, line in enumerate(lines, start=1):
        place = f"{path}:{number}"
        if not line.strip():
            raise _damaged(place, "has an empty line")
        if (count := line.count(delimiter) + 1) != width:
            raise _damaged(place, f"has {count:,} values on this line and {width:,} on the first")
        try:
            rows.append(np.loadtxt([line], delimiter=delimiter, comments=None, ndmin=1))
        except ValueError as error:
            finding = f"has something other than a number on this line, or another separator than {delimiter!r}"
            raise _damaged(place, finding) from error
    return np.stack(rows)


def _lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise _damaged(path, f"cannot be read ({error.strerror})") from error
    text: str = webencodings.decode(data, "utf-8")[0].replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise _damaged(path, "is empty")
    return text.rstrip("\n ").split("\n")
