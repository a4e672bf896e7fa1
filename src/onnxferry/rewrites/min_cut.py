"""A minimum cut: which of the nodes that are free to choose join the source, so that the fewest values are split."""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable

SOURCE, SINK = "source", "sink"
_UNLIMITED = 2**60


def source_side(groups: Iterable[Collection[Hashable]]) -> set[Hashable]:
    """Each group costs 1 if it has members on both sides. Of the cheapest choices, the one with the fewest joiners."""
    room: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)

    def connect(start: Hashable, end: Hashable, capacity: int) -> None:
        room[start][end] = capacity
        room[end].setdefault(start, 0)

    for number, group in enumerate(groups):
        if len(group) > 1 and not (SOURCE in group and SINK in group):
            connect((number, "in"), (number, "out"), 1)
            for member in group:
                connect(member, (number, "in"), _UNLIMITED)
                connect((number, "out"), member, _UNLIMITED)
    while True:
        came_from: dict[Hashable, Hashable] = {SOURCE: SOURCE}
        queue: deque[Hashable] = deque([SOURCE])
        while queue and SINK not in came_from:
            here = queue.popleft()
            for there, left in room[here].items():
                if left and there not in came_from:
                    came_from[there] = here
                    queue.append(there)
        if SINK not in came_from:
            return set(came_from)
        end: Hashable = SINK
        while end != SOURCE:
            room[came_from[end]][end] -= 1
            room[end][came_from[end]] += 1
            end = came_from[end]
