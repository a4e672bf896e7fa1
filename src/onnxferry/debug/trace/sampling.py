"""Chooses the iterations of a long run that are kept, the same ones for every value of a loop.

So a value that has no sample in a kept iteration did not run then. With an iteration, the one around it is kept, and
the last of each loop within it.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from onnxferry.debug.flat import Flat, Iteration
from onnxferry.debug.series import Series
from onnxferry.graph import scopes

#: Evenly spaced iterations of one loop, and of all values in loops together.
MOST_SAMPLES, MOST_SAMPLES_IN_ALL = 256, 200_000
# What went wrong is most often at the end, so these are always kept.
LAST_KEPT = 8


class IterationChooser:
    def __init__(self, flat: Flat) -> None:
        # The bodies of the loops around each graph, the outermost first.
        self._around = {
            graph: [body for loop in flat.loops(graph) for _, body in scopes.bodies(loop)]
            for graph in scopes.graphs(flat.model)
        }
        #: How many nodes are in loops.
        self.repeated = sum(len(graph) for graph, bodies in self._around.items() if bodies)
        self._most = max(2 * LAST_KEPT, min(MOST_SAMPLES, MOST_SAMPLES_IN_ALL // (self.repeated or 1)))
        self._strides: defaultdict[ir.Graph, int] = defaultdict(lambda: 1)

    def thin(self, recorded: Mapping[ir.Value | ir.Graph, Series]) -> None:
        """Drops from each series the iterations that are not kept."""
        by_loop: defaultdict[ir.Graph, list[Series]] = defaultdict(list)
        for thing, series in recorded.items():
            graph = thing if isinstance(thing, ir.Graph) else thing.graph
            if graph is not None and (bodies := self._around[graph]):
                by_loop[bodies[-1]].append(series)
        landmarks: defaultdict[ir.Graph, set[Iteration]] = defaultdict(set)
        for body, members in by_loop.items():
            for iteration in sorted({each for series in members for each in series.landmarks})[: self._most]:
                for depth, outer in enumerate(self._around[body], 1):
                    landmarks[outer].add(iteration[:depth])
        kept: dict[ir.Graph | None, set[Iteration]] = {None: {()}}
        for body in sorted(by_loop, key=lambda body: len(self._around[body])):
            parents = kept.get([None, *self._around[body]][-2], set())
            candidates = [each for each in recorded[body].iterations() if each[:-1] in parents]
            kept[body] = self._choose(body, candidates) | landmarks[body]
            for series in by_loop[body]:
                series.thin(kept[body])

    def _choose(self, body: ir.Graph, candidates: list[Iteration]) -> set[Iteration]:
        """Evenly spaced iterations, the last of each run of the loop, and the last few of all."""
        ends = {before for before, after in itertools.pairwise(candidates) if before[:-1] != after[:-1]}
        while True:
            stride = self._strides[body]
            spaced = [each for each in candidates if each[-1] % stride == 0]
            if len(spaced) <= self._most:
                return {*spaced, *ends, *candidates[-LAST_KEPT:]}
            if not any(each[-1] for each in spaced):
                # There are too many runs of this loop to keep even the first iteration of each.
                return {*spaced[: self._most], *ends, *candidates[-LAST_KEPT:]}
            self._strides[body] *= 2
