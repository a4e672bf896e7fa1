"""The search through a graph of any kind."""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

T = TypeVar("T")


def reached(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]], stop_at: Collection[T] = ()) -> set[T]:
    """The starts, their neighbours, and so on. The search enters nothing of `stop_at`."""
    found = set(starts)
    pending = list(found)
    while pending:
        for each in neighbours(pending.pop()):
            if each not in found and each not in stop_at:
                found.add(each)
                pending.append(each)
    return found
