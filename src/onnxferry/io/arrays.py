"""A model's inputs and outputs in .npz files. Nothing is ever pickled.

Element i of a sequence is `name[i]`, an empty sequence is `name[]`, and an absent optional is left out. A map is
`name.keys` and `name.values`. Types that NumPy's files lack, such as bfloat16, are stored in a wider one.
"""

import zipfile
import zlib
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxferry.errors import OnnxferryError
from onnxferry.graph.data import Data, flatten, storable, unflatten
from onnxferry.io.files import check_output, reading, replacing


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


def _native(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "S":
        return np.asarray(np.char.decode(array, "utf-8")).astype(object)
    return array.astype(object if array.dtype.kind == "U" else array.dtype.newbyteorder("="), copy=False)
