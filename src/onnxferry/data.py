"""The values that a model takes and gives, and the flat names of the tensors in them."""

import re
from collections.abc import Container, Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxferry.errors import InputError, UnsupportedError

Array = NDArray[Any]
#: A tensor (strings are objects), a sequence, a map, or an absent optional.
Data: TypeAlias = "NDArray[Any] | list[Data] | dict[Any, Any] | None"

# What follows a value's name in the key of one of its parts.
_PART = re.compile(r"(\[\d*\]|\.keys|\.values)$")
_ELEMENT = re.compile(r"(.*)\[(0|[1-9][0-9]{0,8})?\]", re.DOTALL)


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
            raise UnsupportedError(f"two values would both be stored as {min(clash)!r}. Rename one in the model.")
        flat.update(parts)
    return flat


def covered_by(expected: Mapping[str, Data], results: Mapping[str, Data]) -> dict[str, Data]:
    """The results that have expected values, under their names or under their keys in a file."""
    keys = flatten(expected).keys()
    return {name: data for name, data in results.items() if name in expected or keys & flatten({name: data})}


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
            raise InputError(f"{name!r} is given both as a tensor and as a sequence.")
        if gaps := [place for place in range(len(elements)) if place not in elements]:
            raise InputError(f"the sequence {name!r} lacks its element {name}[{gaps[0]}].")
        values[name] = [elements[place] for place in range(len(elements))]
    return unflatten(values, whole_names) if sequences else values


def value_of_key(key: str, names: Container[str]) -> str | None:
    """The one of these values that a key of `flatten` stands for, as a whole or in part."""
    while key not in names and (shorter := _PART.sub("", key)) != key:
        key = shorter
    return key if key in names else None


def is_native(dtype: np.dtype[Any]) -> bool:
    """Whether NumPy itself has the type, unlike bfloat16 or int4."""
    return dtype.type.__module__ == "numpy"


def as_array(data: Any) -> Array:
    """As runtimes take it: strings are objects."""
    array = np.asarray(data)
    return array.astype(object) if array.dtype.kind == "U" else array


def storable(array: NDArray[Any]) -> NDArray[Any]:
    """The same values in a type that NumPy's files have."""
    if array.dtype.kind == "O":
        return array.astype(str)
    return array if is_native(array.dtype) else array.astype(stored_type(array.dtype))


def stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """That in which NumPy's files hold numbers of this type."""
    return dtype if is_native(dtype) else np.dtype({"i": np.int8, "u": np.uint8}.get(dtype.name[0], np.float32))


def computable(array: NDArray[Any]) -> NDArray[Any]:
    """Numbers in a type of NumPy's own. Strings stay objects."""
    return array if array.dtype.kind == "O" else storable(array)


def changed_by_cast(array: Array, dtype: DTypeLike) -> NDArray[np.bool_]:
    """Which of the numbers this type does not hold exactly."""
    with np.errstate(all="ignore"):
        before, after = storable(array), storable(array.astype(dtype))
        changed = (before != after) & ((before == before) | (after == after))
        for whole, other in ((before, after), (after, before)):
            if whole.dtype.kind in "iu" and other.dtype.kind == "f":
                # NumPy compares these as floats, which round 64-bit integers. A cast back may stop at the type's end.
                changed |= (other.astype(whole.dtype) != whole) | (other >= np.iinfo(whole.dtype).max + 1.0)
    return np.asarray(changed)


def describe_data(data: Data) -> str:
    if isinstance(data, np.ndarray):
        return f"{dtype_name(data.dtype)}{list(data.shape)}"
    return "absent" if data is None else f"{'sequence' if isinstance(data, list) else 'map'} of {len(data)}"


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "OUS" else dtype.name


def as_type(array: Array, dtype: np.dtype[Any], *, saturates: bool = False) -> Array:
    """For a value that a rewrite has given another type. A float overflows as in a Cast, unless it `saturates`."""
    if array.dtype == dtype:
        return array
    numbers = storable(array)
    if saturates and "float" in dtype.name:
        most = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        numbers = np.where(np.isfinite(numbers), numbers.astype(np.float64).clip(-most, most), numbers)
    with np.errstate(all="ignore"):
        return np.asarray(numbers).astype(dtype)
