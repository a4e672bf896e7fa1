"""Finds the ops that modules define."""

import importlib
import pkgutil
from collections.abc import Iterator
from types import ModuleType

from onnxferry.ops.definition import Op


def ops_in(module: ModuleType) -> list[Op]:
    """Each `Op` at the module's top level, alone or in a list or tuple."""
    items = [item for value in vars(module).values() for item in (value if type(value) in (list, tuple) else [value])]
    return list(dict.fromkeys(item for item in items if isinstance(item, Op)))


def modules_below(package: ModuleType) -> Iterator[ModuleType]:
    """The module itself, then every module below it if it is a package."""
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", ())):
        if found.name != "__main__":
            yield from modules_below(importlib.import_module(f"{package.__name__}.{found.name}"))
