"""The one reader of inputs and expected outputs: it finds, for each array that is given, the model's value."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir

from onnxferry.data import Data, unflatten, value_of_key
from onnxferry.errors import InputError, counted, did_you_mean, listed
from onnxferry.io.arrays import NPY_MAGIC, ZIP_MAGIC, read_json, read_npy, read_npz, read_pb
from onnxferry.io.coercion import from_python, may_be, narrowed
from onnxferry.io.files import first_bytes, reading
from onnxferry.io.images import IMAGE_SUFFIXES, read_image
from onnxferry.io.sources import Arrays, sources_in

logger = logging.getLogger(__name__)

InputOrOutput = Literal["input", "output"]

_UNNAMED_IN_NPZ = re.compile(r"arr_\d+")


@dataclass
class _GivenArray:
    """One array that was given."""

    #: None until the value is known for which it stands.
    key: str | None
    data: Any
    file: Path | None = None
    #: What messages call it while it has no key.
    title: str = "the array"
    is_json: bool = False


def read_values(arrays: Arrays, model: ir.Model, side: InputOrOutput = "input") -> dict[str, Data]:
    """The given inputs, or expected outputs, by the model's names. The caller checks that they fit, and are all there.

    An array without a name goes to the one value that it can be. Keys of a file that the model lacks are left out with
    a warning, unless one might be meant for a value that was not given. A float64 array is rounded to the model's type.
    """
    reader = _Reader(model, side)
    entries = [entry for name, source in sources_in(arrays) for entry in reader.entries(name, source)]
    reader.name_unnamed(entries)
    flat: dict[str, Data] = {}
    for entry in reader.without_extras(entries):
        key = str(entry.key)
        if key in flat:
            raise InputError(f"{entry.file or entry.title}: the {side} {key!r} is given twice. Leave one out.")
        flat[key] = reader.typed(entry)
    try:
        return unflatten(flat, reader.values)
    except InputError as error:
        raise InputError(f"{describe_sources(arrays, side)}: {error}") from error


def describe_sources(arrays: Arrays, side: InputOrOutput = "input") -> str:
    """What messages call the arrays: their files, if they have any."""
    files = [source for _, source in sources_in(arrays) if isinstance(source, Path)]
    return listed(dict.fromkeys(files)) or ("the given inputs" if side == "input" else "the expected values")


class _Reader:
    def __init__(self, model: ir.Model, side: InputOrOutput) -> None:
        graph = model.graph
        own, other = (graph.inputs, graph.outputs) if side == "input" else (graph.outputs, graph.inputs)
        self._model, self._side = model, side
        self.values = {str(value.name): value for value in own}
        self._other_side = {str(value.name) for value in other} - self.values.keys()
        #: Those that need an array, in the order by which test_data_set folders count.
        self._needed = [str(value.name) for value in own if side == "output" or not value.is_initializer()]

    def entries(self, name: str | None, source: Any) -> list[_GivenArray]:
        if not isinstance(source, Path):
            return [_GivenArray(name, source)]
        entries = list(self._in_path(source, name))
        if name is None:
            return entries
        if own := [entry for entry in entries if entry.key is not None and self._value_name(entry.key) == name]:
            return own
        if len(entries) != 1:
            raise InputError(f"{source}: it holds {counted(len(entries), 'array')}, and none is called {name!r}.")
        # The name comes from the user, so it is never an extra key of the file.
        if self._value_name(name) is None:
            raise InputError(f"{source}: {self._unknown(name)}")
        entries[0].key = name
        return entries

    def name_unnamed(self, entries: list[_GivenArray]) -> None:
        taken = {self._value_name(entry.key) for entry in entries if entry.key is not None}
        free = [name for name in dict.fromkeys(self._needed) if name not in taken]
        unnamed = [entry for entry in entries if entry.key is None]
        if len(unnamed) == len(free) == 1:
            unnamed.pop().key = free.pop()
        fitting = [[name for name in free if may_be(entry.data, self.values[name])] for entry in unnamed]
        # Each array that fits one value alone takes that value away from the others.
        while (names := next((names for names in fitting if len(names) == 1), None)) and fitting.count(names) == 1:
            place, name = fitting.index(names), names[0]
            unnamed.pop(place).key = name
            del fitting[place]
            fitting = [[other for other in each if other != name] for each in fitting]
        if unnamed:
            entry, names = unnamed[0], fitting[0]
            if len(names) > 1:
                cause = f"it could be any of the {self._side}s {listed(map(repr, names))}"
            elif names:
                cause = f"another array could be the {self._side} {names[0]!r} too"
            else:
                cause = f"its type and shape fit no {self._side} that is left"
            raise InputError(
                f"{f'{entry.file}: ' if entry.file else ''}{entry.title} has no name, and {cause}. Give it as "
                f"NAME=FILE, or name it as in numpy.savez(file, NAME=array). "
                f"The {self._side}s are {listed(self._needed)}."
            )

    def without_extras(self, entries: list[_GivenArray]) -> list[_GivenArray]:
        extras = [entry for entry in entries if entry.file and self._value_name(str(entry.key)) is None]
        given = {self._value_name(str(entry.key)) for entry in entries}
        absent = [name for name in self.values if name not in given]
        left_out = set()
        for entry in extras:
            key = str(entry.key)
            is_of_other_side = value_of_key(key, self._other_side) is not None
            if is_of_other_side or not any(name in self._needed or self._might_mean(entry, name) for name in absent):
                left_out.add(key)
        if left_out:
            files = listed(dict.fromkeys(entry.file for entry in extras if entry.key in left_out))
            keys = listed(map(repr, sorted(left_out)))
            logger.warning(f"{files}: left out, since the model has no such {self._side}: {keys}.")
        return [entry for entry in entries if not (entry.file and entry.key in left_out)]

    def typed(self, entry: _GivenArray) -> Any:
        key = str(entry.key)
        value, place = self.values.get(self._value_name(key) or ""), f"{entry.file}: " if entry.file else ""
        if value is None:
            return entry.data
        kind = value.type
        if key != value.name:
            dtype = value.dtype if key.endswith("]") and not isinstance(kind, ir.OpaqueType) else None
            kind = None if dtype is None else ir.TensorType(dtype)
        if entry.is_json:
            return from_python(entry.data, kind, f"{place}{key!r}")
        return narrowed(entry.data, kind, f"{place}{key!r}")

    def _in_path(self, path: Path, name: str | None) -> Iterator[_GivenArray]:
        with reading(path):
            if path.is_dir():
                yield from (self._in_pb(file, None) for file in self._test_data_files(path))
                return
        head = first_bytes(path)
        suffix, own_name = path.suffix.lower(), path.stem if path.stem in self.values else None
        if head.startswith(NPY_MAGIC):
            yield _GivenArray(own_name, read_npy(path), path)
        elif head.startswith(ZIP_MAGIC) or suffix == ".npz":
            for key, array in read_npz(path).items():
                is_unnamed = _UNNAMED_IN_NPZ.fullmatch(key) and key not in self.values
                yield _GivenArray(None if is_unnamed else key, array, path, f"the array {key}")
        elif suffix == ".pb":
            yield self._in_pb(path, name or own_name)
        elif suffix == ".json":
            content = read_json(path)
            is_by_name = isinstance(content, Mapping) and (name is None or any(map(self._value_name, content)))
            for own_key, data in content.items() if is_by_name else [(own_name, content)]:
                yield _GivenArray(own_key, data, path, is_json=True)
        elif suffix in IMAGE_SUFFIXES and self._side == "input":
            yield _GivenArray(*read_image(path, self._model, name), path)
        else:
            raise InputError(
                f"{path}: this is not a file of arrays. Give an .npz, .npy, .pb or .json file, "
                "or a test_data_set folder."
            )

    def _test_data_files(self, folder: Path) -> list[Path]:
        sets = sorted(folder.glob("test_data_set_*"))
        files = [file for file in (sets[0] if len(sets) == 1 else folder).iterdir() if self._number(file) is not None]
        if files:
            return sorted(files)
        if len(sets) > 1:
            raise InputError(f"{folder}: it holds {len(sets)} sets of data. Name one, such as {sets[0]}.")
        raise InputError(f"{folder}: this folder holds no {self._side}_0.pb, as a test_data_set folder does.")

    def _number(self, file: Path) -> int | None:
        match = re.fullmatch(rf"{self._side}_([0-9]+)\.pb", file.name, re.IGNORECASE)
        return None if match is None else int(match[1])

    def _in_pb(self, path: Path, name: str | None) -> _GivenArray:
        """The name inside counts if the model has it. Otherwise the number in the file's name does."""
        number = self._number(path)
        if name is None and number is not None and number < len(self._needed):
            name = self._needed[number]
        likely = self.values.get(name or (self._needed[0] if len(self._needed) == 1 else ""))
        inner, data = read_pb(path, None if likely is None else likely.type)
        return _GivenArray(inner if inner in self.values or inner in self._other_side else name, data, path)

    def _value_name(self, key: str) -> str | None:
        return value_of_key(key, self.values)

    def _might_mean(self, entry: _GivenArray, name: str) -> bool:
        return bool(did_you_mean(str(entry.key).lower(), [name.lower()])) or may_be(entry.data, self.values[name])

    def _unknown(self, name: str) -> str:
        hint = did_you_mean(name, self.values)
        return f"the model has no {self._side} {name!r}.{hint} It has {listed(self._needed)}."
