"""The ways to say where inputs or expected outputs are: files, `NAME=FILE`, and arrays."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from onnxferry.io.files import PathLike

#: A file or a test_data_set folder, "NAME=FILE", one array, a mapping from names to arrays, or a list of these.
Arrays: TypeAlias = PathLike | Mapping[str, Any] | Sequence[Any] | Any

_WHOLE_SETS = (str, os.PathLike, Mapping, list)


def sources_in(arrays: Arrays | None) -> list[tuple[str | None, Any]]:
    """Each source, with the name that is given to it. A file is a `Path`."""
    if arrays is None:
        return []
    if isinstance(arrays, Mapping):
        return [(name, Path(item) if isinstance(item, os.PathLike) else item) for name, item in arrays.items()]
    if isinstance(arrays, list | tuple) and all(isinstance(item, str | os.PathLike | Mapping) for item in arrays):
        return [source for item in arrays for source in sources_in(item)]
    if isinstance(arrays, list | tuple) and all(hasattr(item, "dtype") for item in arrays):
        return [(None, item) for item in arrays]
    return [_split(os.fspath(arrays)) if isinstance(arrays, str | os.PathLike) else (None, arrays)]


def sets_in(arrays: Arrays | None) -> list[Arrays]:
    """For a function that runs a model several times, each item of a list is one set of arrays.

    Items of the form NAME=FILE that follow each other make one set, until a name comes again.
    """
    if not isinstance(arrays, list | tuple) or not all(isinstance(item, _WHOLE_SETS) for item in arrays):
        return [] if arrays is None else [arrays]
    sets: list[Any] = []
    names: set[str] = set()
    for item in arrays:
        name = _split(os.fspath(item))[0] if isinstance(item, str | os.PathLike) else None
        if name is None:
            sets.append(item)
            names = set()
        elif names and name not in names:
            sets[-1].append(item)
            names.add(name)
        else:
            sets.append([item])
            names = {name}
    return sets


def files_in(*given: Any) -> list[Path]:
    """The files that arguments name, which no output may replace. Models, ops and arrays in memory name none."""
    files = []
    for item in given:
        if isinstance(item, list | tuple):
            files += files_in(*(each for each in item if isinstance(each, str | os.PathLike | Mapping)))
        elif isinstance(item, str | os.PathLike | Mapping):
            for path in (source for _, source in sources_in(item) if isinstance(source, Path)):
                files.append(path)
                if os.path.isdir(path):  # noqa: PTH112  Path.is_dir raises for a long name.
                    files += [*path.glob("*put_*.pb"), *path.glob("test_data_set_*/*.pb")]
    return files


def _split(text: str) -> tuple[str | None, Path]:
    """Names and files may both hold an equals sign, so the file that exists decides."""
    if not os.path.lexists(text):
        for place in (place for place, character in enumerate(text) if character == "=" and place):
            # A shell leaves a tilde after an equals sign as it is.
            if os.path.lexists(file := os.path.expanduser(text[place + 1 :])):  # noqa: PTH111
                return text[:place], Path(file)
    return None, Path(text)
