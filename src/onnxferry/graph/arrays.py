"""A model's inputs and outputs in .npz files. Nothing is ever pickled.

Element i of a sequence is `name[i]`, an empty sequence is `name[]`, and an absent optional is left out. A map is
`name.keys` and `name.values`. Types that NumPy's files lack, such as bfloat16, are stored in a wider one.
"""

import re
import zipfile
import zlib
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxferry.errors import OnnxferryError
from onnxferry.files import check_output, reading, replacing

#: A tensor (strings are objects), a sequence, a map, or an absent optional.
Data: TypeAlias = "NDArray[Any] | list[Data] | dict[Any, Any] | None"

_ELEMENT = re.compile(r"(.*)\[(0|[1-9][0-9]{0,8})?\]", re.DOTALL)


def read_arrays(path: Path, whole_names: Container[str | None] = ()) -> dict[str, Data]:
    """The values in a file. A key among `whole_names` is a tensor's name, even if it ends like an element's."""
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            flat = {}
            for member in archive.namelist():
                with archive.open(member) as file:
                    flat[member.removesuffix(".npy")] = np.lib.format.read_array(file, allow_pickle=False)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise OnnxferryError(f"{path}: this is not a whole .npz file. Write one with numpy.savez.") from error
    except ValueError as error:
        if "pickle" in str(error):
            raise OnnxferryError(
                f"{path}: {member.removesuffix('.npy')!r} holds Python objects, which are never loaded. "
                "Store strings as str arrays, and a sequence as name[0], name[1] and so on."
            ) from error
        raise OnnxferryError(f"{path}: {member!r} is not a whole NumPy array.") from error
    try:
        return unflatten({key: _native(array) for key, array in flat.items()}, whole_names)
    except UnicodeDecodeError as error:
        raise OnnxferryError(f"{path}: it holds bytes that are not UTF-8, as ONNX's strings must be.") from error
    except OnnxferryError as error:
        raise OnnxferryError(f"{path}: {error}") from error


def write_arrays(path: Path, values: Mapping[str, Data], sources: Iterable[Path] = ()) -> None:
    """Writes the file whole or not at all, and never over one of `sources`."""
    check_output(path, sources)
    with replacing(path) as (draft,), zipfile.ZipFile(draft, "x") as archive:
        for key, array in flatten(values).items():
            if "\0" in key:
                raise OnnxferryError(f"{path}: an .npz file cannot hold the name {key!r}. Rename it in the model.")
            # An entry of its own making has a fixed date, so equal results give equal files.
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as file:
                np.lib.format.write_array(file, storable(array), allow_pickle=False)


def flatten(values: Mapping[str, Data]) -> dict[str, NDArray[Any]]:
    """The tensors, under the keys that they have in a file."""
    flat: dict[str, NDArray[Any]] = {}
    for name, value in values.items():
        if isinstance(value, list):
            elements = {f"{name}[{place}]": item for place, item in enumerate(value)}
            parts = flatten(elements or {f"{name}[]": np.zeros(0, np.float32)})
        elif isinstance(value, dict):
            parts = {f"{name}.keys": np.array(list(value)), f"{name}.values": np.array(list(value.values()))}
        else:
            parts = {} if value is None else {name: np.asarray(value)}
        if clash := flat.keys() & parts.keys():
            raise OnnxferryError(f"two values would both be stored as {min(clash)!r}. Rename one in the model.")
        flat.update(parts)
    return flat


def unflatten(flat: Mapping[str, Data], whole_names: Container[str | None] = ()) -> dict[str, Data]:
    values: dict[str, Data] = {}
    sequences: dict[str, dict[int, Data]] = {}
    for key, array in flat.items():
        match = None if key in whole_names else _ELEMENT.fullmatch(key)
        if match is None:
            values[key] = array
        else:
            sequences.setdefault(match[1], {}).update({} if match[2] is None else {int(match[2]): array})
    for name, elements in sequences.items():
        if name in values:
            raise OnnxferryError(f"{name!r} is given both as a tensor and as a sequence.")
        if gaps := [place for place in range(len(elements)) if place not in elements]:
            raise OnnxferryError(f"the sequence {name!r} lacks its element {name}[{gaps[0]}].")
        values[name] = [elements[place] for place in range(len(elements))]
    return unflatten(values, whole_names) if sequences else values


def storable(array: NDArray[Any]) -> NDArray[Any]:
    """The same values in a type that NumPy's files have."""
    if array.dtype.kind == "O":
        return array.astype(str)
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype({"i": np.int8, "u": np.uint8}.get(array.dtype.name[0], np.float32))


def _native(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "S":
        return np.asarray(np.char.decode(array, "utf-8")).astype(object)
    return array.astype(object if array.dtype.kind == "U" else array.dtype.newbyteorder("="), copy=False)
