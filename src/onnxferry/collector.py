"""Pauses Python's cycle collector while a large graph is built, where it would only rescan living objects."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def import_unscanned(name: str) -> ModuleType:
    """What an import makes lives for good, so it joins the oldest generation without the two scans on the way there."""
    is_new = name not in sys.modules
    with collector_paused():
        module = importlib.import_module(name)
        # What the program has frozen must stay so.
        if is_new and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
    return module
