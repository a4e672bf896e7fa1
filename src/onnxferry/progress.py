"""Lets long work report how far it is, without knowing whether anyone watches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int], AbstractContextManager[Advance]]


@contextmanager
def _silent(description: str, total: int) -> Iterator[Advance]:
    yield lambda amount: None


_display: ContextVar[Display] = ContextVar("display", default=_silent)


def task(description: str, total: int) -> AbstractContextManager[Advance]:
    """Opens a piece of work of `total` units. Call what it yields, from any thread, with the units just done."""
    return _display.get()(description, total)


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    """Sends the tasks opened inside to `display`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
