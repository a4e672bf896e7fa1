"""Asks Graphviz for rows and for places within them. It is given numbers alone, never a model's text."""

import contextlib
import functools
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

#: The least room between two things in a row.
SPACING = 18
_POINTS = 72
_RANK = re.compile(rb"^\t+(\d+)\t\[[^\]]*?\brank=(-?\d+)", re.MULTILINE)
_PLACE = re.compile(rb"^node (\d+) (\S+)", re.MULTILINE)


def rows_of(count: int, edges: Iterable[tuple[int, int]], top: Sequence[int], bottom: Sequence[int]) -> list[int]:
    """The row of each of `count` things, from 0, such that edges are short and, but for cycles, point down."""
    if count == 1:
        return [0]
    parts = ["phase=1", *map(str, range(count)), *(f"{start}->{end}" for start, end in dict.fromkeys(edges))]
    parts += [f"{{rank={rank};{';'.join(map(str, ids))}}}" for rank, ids in (("source", top), ("sink", bottom)) if ids]
    ranks = {int(name): int(rank) for name, rank in _RANK.findall(_run(";".join(parts), "dot"))}
    dense = {rank: row for row, rank in enumerate(sorted(set(ranks.values())))}
    return [dense[ranks[index]] for index in range(count)]


def centres_of(
    widths: Sequence[float],
    rows: Sequence[int],
    edges: Mapping[tuple[int, int], int],
    in_order: Iterable[Sequence[int]],
) -> list[int]:
    """Each thing's x. `edges` join adjacent rows, with a weight. Each of `in_order` stays so from left to right."""
    by_row = defaultdict(list)
    for index, row in enumerate(rows):
        by_row[row].append(str(index))
    if len(by_row) == len(rows):
        return [0] * len(rows)
    # Without limits, the search for the best order and the best places takes minutes on a dense graph.
    effort = 1.0 if len(rows) < 600 else 0.1
    parts = [f"nodesep={SPACING / _POINTS};mclimit={effort};nslimit={20 * effort};splines=none"]
    parts += [f"{index}[width={width / _POINTS:.3f}]" for index, width in enumerate(widths)]
    parts += [f"{{rank=same;{';'.join(ids)}}}" for ids in by_row.values() if len(ids) > 1]
    parts += [f"{start}->{end}[weight={weight}]" for (start, end), weight in edges.items()]
    parts += ["->".join(map(str, ids)) for ids in in_order if len(ids) > 1]
    places = {int(name): round(float(x) * _POINTS) for name, x in _PLACE.findall(_run(";".join(parts), "plain"))}
    return [places[index] for index in range(len(rows))]


@functools.lru_cache(maxsize=256)
def _run(statements: str, output: str) -> bytes:
    import pygraphviz

    graph = pygraphviz.AGraph(string=f'digraph{{node[label="",shape=box,fixedsize=true];{statements}}}')
    try:
        # pygraphviz prints a warning for any graph of over 1,000 nodes.
        with contextlib.redirect_stderr(io.StringIO()):
            drawn: bytes = graph.draw(format=output, prog="dot")
    finally:
        graph.close()
    return drawn
