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
    """Within it, the collector never scans what is made `unscanned`, or what lived before that.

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


@contextmanager
def unscanned() -> Iterator[None]:
    """For what lives until the program ends: it joins the oldest generation without the two scans on the way there."""
    with collector_paused(), imports_frozen():
        yield
        if _may_freeze.get():
            gc.freeze()


def import_unscanned(name: str) -> ModuleType:
    if name in sys.modules:
        return importlib.import_module(name)
    with unscanned():
        return importlib.import_module(name)
