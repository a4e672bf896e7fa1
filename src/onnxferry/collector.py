"""Pauses Python's cycle collector while a large graph is built, where it would only rescan living objects."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

_may_freeze = ContextVar("may_freeze", default=False)


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def imports_frozen() -> Iterator[None]:
    """Within it, the collector never scans what `import_unscanned` loads, or what lived before that.

    Only a command may keep it so. In a user's program, their garbage would stay too.
    """
    # What the program has frozen must stay so.
    is_outermost = not _may_freeze.get() and not gc.get_freeze_count()
    token = _may_freeze.set(_may_freeze.get() or is_outermost)
    try:
        yield
    finally:
        _may_freeze.reset(token)
        if is_outermost:
            gc.unfreeze()


def import_unscanned(name: str) -> ModuleType:
    """What an import makes lives for good, so it joins the oldest generation without the two scans on the way there."""
    if name in sys.modules:
        return importlib.import_module(name)
    with collector_paused(), imports_frozen():
        module = importlib.import_module(name)
        if _may_freeze.get():
            gc.freeze()
    return module
