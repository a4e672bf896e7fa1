"""Searches through a graph of any kind."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable
from graphlib import CycleError
from typing import TypeVar

T = TypeVar("T")


def reached(
    starts: Iterable[T], neighbours: Callable[[T], Iterable[T]], stop_at: Collection[T] = (), enough: float = math.inf
) -> set[T]:
    """The starts, their neighbours, and so on, until it has found `enough`. It enters nothing of `stop_at`."""
    found = set(starts)
    pending = deque(found)
    while pending and len(found) < enough:
        for each in neighbours(pending.popleft()):
            if each not in found and each not in stop_at:
                found.add(each)
                pending.append(each)
    return found


def post_order(starts: Iterable[T], neighbours: Callable[[T], Collection[T]]) -> list[T]:
    """All that is reached, depth first, each after its neighbours. It does not recurse: models can be deep.

    Raises:
        CycleError: Its second argument lists the members. Each has the next as a neighbour, and the last the first.
    """
    order: list[T] = []
    done: set[T] = set()
    path: dict[T, None] = {}
    pending = [iter(starts)]
    while pending:
        for each in pending[-1]:
            if each in done:
                continue
            if not done.issuperset(ahead := neighbours(each)):
                if each in path:
                    raise CycleError("the graph has a cycle", [*path][[*path].index(each) :])
                path[each] = None
                pending.append(iter(ahead))
                break
            done.add(each)
            order.append(each)
        else:
            pending.pop()
            if path:
                order.append(path.popitem()[0])
                done.add(order[-1])
    return order
