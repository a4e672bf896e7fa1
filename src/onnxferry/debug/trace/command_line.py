"""The command-line arguments that repeat a call, for a page to offer. They hold no absolute path."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onnxferry.io.sources import Arrays, files_in, sources_in


def command_line(model: object, inputs: Arrays | None, ops: object, other: object, **flags: Any) -> tuple[str, ...]:
    """The model comes first. What was given in memory gets a placeholder, and a flag of None or False is left out."""
    words = [file_name(model, "MODEL.onnx")]
    sources = sources_in(inputs)
    if all(isinstance(source, Path) for _, source in sources):
        for name, source in sources:
            words += ["--inputs", f"{name}={file_name(source)}" if name else file_name(source)]
    else:
        words += ["--inputs", "INPUTS.npz"]
    for file in files_in(ops):
        words += ["--ops", file_name(file)]
    if other is not None:
        words += ["--compare-model", file_name(other, "OTHER.onnx")]
    for keyword, given in flags.items():
        flag = f"--{keyword.replace('_', '-')}"
        if given is True:
            words.append(flag)
        elif isinstance(given, Mapping):
            for name, sizes in given.items():
                words += [flag, f"{name}={','.join(map(str, sizes)) if isinstance(sizes, Iterable) else sizes}"]
        elif given is not None and given is not False:
            words += [flag, str(given)]
    return tuple(words)


def file_name(source: object, placeholder: str = "") -> str:
    """A relative path as it was given, and of an absolute one the last part."""
    if not isinstance(source, str | os.PathLike):
        return placeholder
    path = Path(source)
    return path.name if path.is_absolute() else path.as_posix()
