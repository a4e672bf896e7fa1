"""The shapes of the readers that take them from their data files. Only a file's head is read."""

import glob
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from onnxferry.io import npy
from onnxferry.lbann.data.stated_shapes import not_delivered
from onnxferry.lbann.data.unknown import UnknownShapeError
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.model.reader_messages import Reader

_MAX_LINE_BYTES = 1 << 28
_NPZ_LIST = "numpy_npz_conduit_reader"
NPZ_FORMATS = ("numpy_npz", _NPZ_LIST)
_MERGERS = ("merge_samples", "multi_conduit", "merge_features")


def file_dims(reader: Reader, field: str, folders: Sequence[Path]) -> Dims:
    kind = file_format(reader)
    if reader.name in _MERGERS and kind not in ("numpy", "numpy_npz", "csv"):
        raise UnknownShapeError(f"the {reader.name} reader's shape depends on data files of the format {kind!r}")
    if field == "responses" and reader.disable_responses and kind != "nci":
        raise not_delivered(reader, field)
    if field == "labels":
        raise UnknownShapeError(f"the {reader.name} reader counts its labels by going through all of its data")
    if field == "responses" and (kind not in NPZ_FORMATS or reader.name == "merge_features"):
        return (1,)
    paths = data_files(reader, folders)
    if field == "responses":
        return (math.prod(array_header(paths[0], "responses").shape[1:]),)
    if reader.name == "merge_features":
        return (sum(_feature_count(reader, path) for path in paths),)
    return _SAMPLE_DIMS[kind](reader, paths[0])


def file_format(reader: Reader) -> str:
    return reader.format if reader.name in _MERGERS else reader.name


def data_files(reader: Reader, folders: Sequence[Path]) -> list[Path]:
    """At least one file, in the order in which LBANN reads them."""
    merges = reader.name in _MERGERS
    name = reader.data_file_pattern if merges else reader.data_filename
    if not name:
        raise UnknownShapeError(f"the {reader.name} reader names no data file")
    # The NumPy readers ignore data_filedir.
    if merges or (reader.name in ("csv", "nci") and reader.data_filedir):
        name = f"{reader.data_filedir.removesuffix('/')}/{name}"
    paths = find_files(name if merges else glob.escape(name), folders)
    if paths and reader.name == _NPZ_LIST:
        name = os.fsdecode(_line(paths[0], 0).strip())
        paths = find_files(glob.escape(name), folders)
    if not paths:
        raise UnknownShapeError(f"the {reader.name} reader takes its shape from {name[:200]!r}, which was not found")
    return paths


def find_files(pattern: str, folders: Sequence[Path]) -> list[Path]:
    """The regular files that match in the first folder that has any. An absolute pattern needs no folder."""
    for folder in [Path()] if pattern.startswith("/") else folders:
        try:
            # Unlike pathlib's, these two take absolute patterns, and paths that are too long or out of reach.
            matches = sorted(glob.glob(pattern, root_dir=folder))  # noqa: PTH207
            paths = [folder / match for match in matches if os.path.isfile(folder / match)]  # noqa: PTH113
        except (ValueError, RecursionError):
            return []
        if paths:
            return paths
    return []


def array_header(path: Path, key: str | None) -> npy.NpyHeader:
    try:
        with npy.open_array(path, key) as (stream, _):
            return npy.read_header(stream, only_numbers=True)
    except npy.NpyError as error:
        raise UnknownShapeError(f"the data file {path} {error}") from error


def _sample_shape(path: Path, key: str | None) -> Dims:
    shape = array_header(path, key).shape
    if len(shape) < 2:
        raise UnknownShapeError(f"the array in {path} has the shape {list(shape)}, with no axis beside the samples'")
    return shape[1:]


def _numpy(reader: Reader, path: Path) -> Dims:
    if not reader.disable_labels and not reader.disable_responses:
        raise UnknownShapeError("the numpy reader sets neither disable_labels nor disable_responses, as LBANN requires")
    *outer, last = _sample_shape(path, None)
    return (*outer, last - _target_columns(reader))


def _target_columns(reader: Reader) -> int:
    return 0 if reader.disable_labels and reader.disable_responses else 1


def _numpy_npz(reader: Reader, path: Path) -> Dims:
    return _sample_shape(path, "data")


def _line(path: Path, number: int) -> bytes:
    try:
        with path.open("rb") as stream:
            for _ in range(number + 1):
                line = stream.readline(_MAX_LINE_BYTES)
                if not line.endswith(b"\n"):
                    raise UnknownShapeError(f"the data file {path} has no complete line {number + 1}")
    except OSError as error:
        raise UnknownShapeError(f"the data file {path} cannot be read ({error.strerror})") from error
    return line[:-1]


def _nci(reader: Reader, path: Path) -> Dims:
    return _csv(Reader(separator=" ", skip_rows=1, skip_cols=5), path)


def _csv(reader: Reader, path: Path) -> Dims:
    separator = reader.separator.encode(errors="replace")[:1] or b"\0"
    # LBANN sets the last column aside even when labels and responses are both off.
    return (_line(path, max(reader.skip_rows, 0)).count(separator) - reader.skip_cols,)


def _feature_count(reader: Reader, path: Path) -> int:
    if reader.format == "numpy":
        # A flattened sample loses one entry to its target, not one in each row.
        _numpy(reader, path)
        return math.prod(_sample_shape(path, None)) - _target_columns(reader)
    return math.prod(_SAMPLE_DIMS[reader.format](reader, path))


_SAMPLE_DIMS: dict[str, Callable[[Reader, Path], Dims]] = {
    "numpy": _numpy,
    "numpy_npz": _numpy_npz,
    _NPZ_LIST: _numpy_npz,
    "csv": _csv,
    "nci": _nci,
}
FILE_READERS = frozenset({*_SAMPLE_DIMS, *_MERGERS})
