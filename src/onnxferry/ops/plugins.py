"""Loads the ops that users define. Code runs only if its package is installed or its file is named by the user."""

import functools
import hashlib
import logging
import os
import sys
import traceback
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from onnxferry.errors import InputError, OnnxferryError
from onnxferry.io.files import PathLike, reading
from onnxferry.ops.definition import Op
from onnxferry.ops.discovery import modules_below, ops_in

logger = logging.getLogger(__name__)

OpSource = Op | PathLike
ENTRY_POINT_GROUP = "onnxferry.ops"


@functools.cache
def installed_ops() -> list[tuple[Op, str]]:
    """The ops behind each entry point, which names a module, a package, an op or a list of ops.

    A broken plug-in is left out with a warning, since most work needs none of its ops.
    """
    found = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: (entry.name, entry.value)):
        origin = f"the plug-in {entry.name} ({entry.value})"
        try:
            loaded = entry.load()
            if isinstance(loaded, ModuleType):
                loaded = [op for module in modules_below(loaded) for op in ops_in(module)]
        except (Exception, SystemExit) as error:
            cause = describe_failure(error)
            logger.warning(f"{origin} fails to load, so its ops are left out: {cause}. Repair or uninstall it.")
            continue
        ops = loaded if isinstance(loaded, list | tuple) else [loaded]
        if ops and all(isinstance(op, Op) for op in ops):
            found += [(op, origin) for op in ops]
        else:
            logger.warning(f"{origin} defines no Op. Repair or uninstall it.")
    return found


def ops_from(sources: OpSource | Iterable[OpSource]) -> list[tuple[Op, str]]:
    found = []
    for source in [sources] if isinstance(sources, Op | str | os.PathLike) else sources:
        if isinstance(source, Op):
            found.append((source, "passed as an object"))
            continue
        path = Path(source)
        with reading(path):
            code = path.read_bytes()
        found += [(op, f"in {path}") for op in _run_file(path.resolve(), code)]
    return found


def describe_failure(error: BaseException) -> str:
    """An exception from a user's code, with the last line of that code that it passed."""
    package, libraries = str(Path(__file__).parents[1]), (sys.prefix, sys.base_prefix, "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(package)]
    frames = [frame for frame in frames if not frame.filename.startswith(libraries)] or frames
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    kind = "" if isinstance(error, OnnxferryError) else f"{type(error).__name__}: "
    return f"{kind}{str(error).rstrip('.')}{place}"


@functools.cache
def _run_file(path: Path, code: bytes) -> list[Op]:
    """Cached, so that a file named twice defines its ops once."""
    module = ModuleType(f"onnxferry_ops_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        exec(compile(code, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}: fails to load: {describe_failure(error)}.") from error
    if not (ops := ops_in(module)):
        raise InputError(f"{path}: it defines no Op at its top level. `onnxferry ops new` writes a starting file.")
    return ops
