"""Files of arrays: NumPy's .npz and .npy, ONNX's .pb, and JSON. Nothing is ever pickled.

In an .npz file, element i of a sequence is `name[i]`, an empty sequence is `name[]`, and an absent optional is left
out. A map is `name.keys` and `name.values`. Types that NumPy's files lack, such as bfloat16, are stored in a wider one.
"""

import json
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import numpy_helper

from onnxferry.data import Data, flatten, storable
from onnxferry.errors import InputError, OutputError, UnsupportedError, counted, listed
from onnxferry.graph.tensors import tensor_of
from onnxferry.io.files import check_output, reading, replacing
from onnxferry.io.npy import ARCHIVE_FAULTS, NpyError, read_array

NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK"


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    arrays = {}
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                key = member.filename.removesuffix(".npy")
                with archive.open(member) as file:
                    arrays[key] = _read_array(file, member.file_size, f"{path}: the array {key!r}")
    except ARCHIVE_FAULTS as error:
        raise InputError(f"{path}: this is not a whole .npz file. Write one with numpy.savez.") from error
    return arrays


def read_npy(path: Path) -> NDArray[Any]:
    with reading(path), path.open("rb") as file:
        return _read_array(file, path.stat().st_size, f"{path}: the array")


def read_json(path: Path) -> Any:
    """Python's own numbers, strings, lists and dicts."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InputError(f"{path}: it gives {repeated[0]!r} twice. Remove one.")
        return dict(pairs)

    try:
        with reading(path):
            return json.loads(path.read_bytes(), object_pairs_hook=unique)
    except ValueError as error:
        raise InputError(f"{path}: this is not valid JSON: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path}: its lists nest too deep to be arrays.") from error


def read_pb(path: Path, kind: ir.TypeProtocol | None) -> tuple[str, Data]:
    """The name and contents of a TensorProto, SequenceProto or OptionalProto. Only `kind` can tell which it is."""
    messages: dict[type, Any] = {ir.SequenceType: onnx.SequenceProto, ir.OptionalType: onnx.OptionalProto}
    message = messages.get(type(kind), onnx.TensorProto)
    try:
        with reading(path):
            proto = message.FromString(path.read_bytes())
        return proto.name, _contents(proto, path)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"{path}: this is not a whole {message.__name__}, or it declares more data than it holds."
        ) from error


def write_arrays(path: Path, values: Mapping[str, Data], sources: Iterable[Path] = (), *, comment: bytes = b"") -> None:
    """Writes the file whole or not at all, and never over one of `sources`. An unknown suffix gets an .npz file."""
    check_output(path, sources)
    arrays, suffix = flatten(values), path.suffix.lower()
    check_room_for(path, arrays)
    with replacing(path) as (draft,), draft.open("wb") as file:
        if suffix == ".npy":
            (array,) = arrays.values()
            np.lib.format.write_array(file, storable(array), allow_pickle=False)
        elif suffix == ".pb":
            ((name, array),) = arrays.items()
            file.write(ir.serde.serialize_tensor(tensor_of(array, name)).SerializeToString())
        elif suffix == ".json":
            file.write(json.dumps({key: _as_json(path, key, array) for key, array in arrays.items()}).encode())
        else:
            _write_npz(path, file, arrays, comment)


def comment_of(path: Path) -> bytes:
    """The comment that `write_arrays` gave an .npz file. Empty for any other file."""
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            return archive.comment
    except ARCHIVE_FAULTS:
        return b""


def check_room_for(path: Path, names: Iterable[object]) -> None:
    """Refuses a format of one array for any other number of them."""
    names = list(names)
    if path.suffix.lower() in (".npy", ".pb") and len(names) != 1:
        raise OutputError(
            f"{path}: such a file holds one array, but there are {counted(len(names), 'array')} to write: "
            f"{listed(names)}. Name an .npz or a .json file."
        )


def _read_array(file: IO[bytes], size: int, what: str) -> NDArray[Any]:
    try:
        array = read_array(file, size)
        if array.dtype.kind == "S":
            array = np.asarray(np.char.decode(array, "utf-8"))
    except NpyError as error:
        raise InputError(f"{what} {error}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{what} holds bytes that are not UTF-8, as ONNX's strings must be.") from error
    return array.astype(object) if array.dtype.kind == "U" else array


def _contents(proto: Any, path: Path) -> Data:
    if isinstance(proto, onnx.SequenceProto):
        if proto.elem_type not in (proto.UNDEFINED, proto.TENSOR, proto.SEQUENCE, proto.OPTIONAL):
            raise UnsupportedError(f"{path}: a sequence of maps or sparse tensors is not read. Give an .npz file.")
        items = [*proto.tensor_values, *proto.sequence_values, *proto.optional_values]
        return [_contents(item, path) for item in items]
    if isinstance(proto, onnx.OptionalProto):
        held = [value for field, value in proto.ListFields() if field.message_type is not None]
        return _contents(held[0], path) if held else None
    if not isinstance(proto, onnx.TensorProto) or min(proto.dims, default=0) < 0:
        raise ValueError("not a tensor")
    if proto.data_location == proto.EXTERNAL:
        raise UnsupportedError(f"{path}: its data is in another file, which is not read. Save it with its data.")
    return numpy_helper.to_array(proto)


def _as_json(path: Path, key: str, array: NDArray[Any]) -> Any:
    if array.dtype.kind == "c":
        raise OutputError(f"{path}: JSON cannot hold the complex numbers of {key!r}. Name an .npz file.")
    return storable(array).tolist()


def _write_npz(path: Path, file: IO[bytes], arrays: Mapping[str, NDArray[Any]], comment: bytes) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for key, array in arrays.items():
            if "\0" in key:
                raise OutputError(f"{path}: an .npz file cannot hold the name {key!r}. Rename it in the model.")
            # An entry of its own making has a fixed date, so equal results give equal files.
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, storable(array), allow_pickle=False)
