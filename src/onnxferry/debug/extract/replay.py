"""Runs a model up to one iteration, and takes the values that a part of it then read."""

import contextlib
import logging
from collections.abc import Callable, Mapping

import onnx_ir as ir

from onnxferry.data import Data
from onnxferry.debug.extract.cut import Cut
from onnxferry.debug.flat import Flat, Iteration, flat_source
from onnxferry.debug.watcher import StoppedError, Watcher
from onnxferry.errors import InputError, OnnxferryError, RunError, listed
from onnxferry.graph import scopes
from onnxferry.graph.randomness import is_random
from onnxferry.ops.registry import Registry
from onnxferry.runtime.interpreter import Instruction, Scope, read_all
from onnxferry.runtime.sessions import Runtime

logger = logging.getLogger(__name__)

#: A run that only has to show some ranks is not worth waiting for.
SAMPLE_ITERATIONS = 10_000


class Replayer(Watcher):
    """It stops before the part runs, so a part that fails gets its inputs too. No `iteration` means the first."""

    def __init__(self, flat: Flat, cut: Cut, iteration: Iteration | None, limit: int) -> None:
        super().__init__(flat, limit)
        self._cut, self._target, self._wanted = cut, iteration, set(cut.inputs)
        self._arrived = cut.graph is flat.model.graph
        self._last_run: Iteration | None = None
        #: What each of the part's inputs held last.
        self.latest: dict[ir.Value, Data] = {}
        loops = [flat.short_name(loop) for loop in flat.loops(cut.graph)]
        if iteration is not None and len(iteration) != len(loops):
            wanted = f"one index for each loop around it: {listed(loops)}" if loops else "none: it is in no loop"
            raise InputError(f"the iteration has {len(iteration)} indices, but the part needs {wanted}.")

    def inputs(self, runtime: Runtime, registry: Registry, feeds: Mapping[str, Data]) -> dict[ir.Value, Data]:
        self.flat.check_visible(self._cut.graph)
        _, stop = self.run(runtime, registry, feeds)
        if self._is_complete():
            return self.latest
        if stop is not None:
            raise RunError(f"the run did not reach that iteration: {stop.message}")
        flat, graph = self.flat, self._cut.graph
        if self._last_run is None or self._target is None:
            raise InputError(f"with these inputs, {flat.place(graph)} never runs. Give others, or none.")
        raise InputError(
            f"with these inputs, {flat.place(graph)} does not run at {flat.describe(graph, self._target)}. "
            f"It runs last at {flat.describe(graph, self._last_run)}."
        )

    def wants(self, value: ir.Value) -> bool:
        return value in self._wanted

    def cuts_after(self, stretch: list[ir.Node]) -> bool:
        return any(flat_source(value) in self._wanted for value in stretch[-1].outputs) or super().cuts_after(stretch)

    def entered(self, body: ir.Graph) -> None:
        if body is self._cut.graph:
            self._last_run, self._arrived = self.iteration, self._target in (None, self.iteration)
            if self._arrived:
                self.latest = {value: data for value, data in self.latest.items() if value.graph is not body}
                self._stop_if_complete()

    def listen(self, originals: list[ir.Value], values: list[ir.Value]) -> Instruction:
        def step(scope: Scope) -> None:
            self.latest.update(zip(originals, read_all(scope, values), strict=True))
            self._stop_if_complete()

        return step

    def _is_complete(self) -> bool:
        return self._arrived and len(self.latest) == len(self._wanted)

    def _stop_if_complete(self) -> None:
        if self._is_complete():
            raise StoppedError


class _Timekeeper(Watcher):
    def wants(self, value: ir.Value) -> bool:
        return False


def run_bounded(
    runtime: Runtime, registry: Registry, limit: int, model: ir.Model, feeds: Mapping[str, Data]
) -> dict[str, Data]:
    """A plain run, except that an endless loop ends."""
    outputs, stop = _Timekeeper(Flat(model), limit).run(runtime, registry, feeds)
    if stop is not None:
        raise RunError(stop.message)
    return outputs


def warn_if_random(flat: Flat, cut: Cut) -> None:
    """A generator's state is no input, so not even a seed makes a later iteration repeat."""
    if drawing := [str(flat.place(node)) for node in scopes.nodes(cut.nodes) if is_random(node)]:
        logger.warning(
            f"the part draws random numbers, at {listed(drawing)}. A replay may draw others than the run did."
        )


def sample_values(
    flat: Flat, cut: Cut, runtime: Runtime, registry: Registry, feeds: Callable[[], Mapping[str, Data]]
) -> Mapping[ir.Value, Data]:
    """What the part's inputs hold in a short run of the whole model, as far as that run gets."""
    sampler = Replayer(flat, cut, None, SAMPLE_ITERATIONS)
    with contextlib.suppress(OnnxferryError):
        sampler.inputs(runtime, registry, feeds())
    return sampler.latest
