"""Follows a run through its loops, and ends it when they go on too long."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from onnxferry import progress
from onnxferry.data import Data
from onnxferry.debug.flat import Flat, Iteration, flat_source
from onnxferry.debug.series import summary
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.tensors import array_of
from onnxferry.ops.registry import Registry
from onnxferry.runtime.control import can_step_through
from onnxferry.runtime.interpreter import Instruction, Scope
from onnxferry.runtime.sessions import Runtime, observed_session

#: Of all the model's Loop nodes together. Scan and SequenceMap always end.
MAX_ITERATIONS = 2_000_000
# All that a stretch of nodes computes is in memory at once.
_LONGEST_STRETCH = 256
_PROGRESS_STEP = 1024

Reason = Literal["nonfinite", "difference", "limit", "failure"]


@dataclass(frozen=True)
class Stop:
    """Why a trace ended early.

    Attributes:
        reason: "nonfinite", "difference", "limit", or "failure" if the runtime could not go on.
        path: The value or node that is at fault; else the loop, or the body that was running.
        iteration: The index of each loop around it, the outermost first.
        message: All this in words, with the node and its inputs.
        calls: Inside a function, the paths of the calls that lead there.
    """

    reason: Reason
    path: str
    iteration: Iteration
    message: str
    calls: tuple[str, ...] = ()


class StoppedError(Exception):
    """Ends the run. Without a `stop`, because the watcher has all that it wants."""

    def __init__(self, stop: Stop | None = None) -> None:
        self.stop = stop


class Watcher:
    """An `Observer` that knows the iteration. Subclasses say which values they want, and take them in `listen`."""

    def __init__(self, flat: Flat, limit: int) -> None:
        self.flat, self._limit = flat, limit
        self.iteration: Iteration = ()
        #: The flat model's graphs that are running.
        self.running = [flat.model.graph]
        self._bodies: dict[ir.Graph, tuple[ir.Graph, str]] = {}
        self.iterations_left, self._unreported = limit, 0
        self.saw_float16 = False
        self._advance: progress.Advance = lambda amount: None

    def run(
        self, runtime: Runtime, registry: Registry, feeds: Mapping[str, Data]
    ) -> tuple[dict[str, Data], Stop | None]:
        """The model's outputs, or none and why."""
        with (
            observed_session(runtime, self.flat.model, registry, self) as session,
            progress.task("Iterations, of the limit", self._limit) as self._advance,
        ):
            try:
                return session(feeds), None
            except StoppedError as stopped:
                return {}, stopped.stop
            except OnnxferryError as error:
                place = self.flat.place(self.running[-1]) if self.running[1:] else None
                message = (
                    f"in {place}{self.flat.when(self.running[-1], self.iteration)}: {error}" if place else str(error)
                )
                return {}, Stop(
                    "failure", place.path if place else "", self.iteration, message, place.calls if place else ()
                )

    def wants(self, value: ir.Value) -> bool:
        """By default all that is computed, and the constants that a graph returns."""
        return constant_tensor(value) is None or value.is_graph_output()

    def listen(self, originals: list[ir.Value], values: list[ir.Value]) -> Instruction:
        """`values` are the keys in the scope, and `originals` what they are in the flat model."""
        raise NotImplementedError

    def entered(self, body: ir.Graph) -> None:
        """A body of the flat model begins."""

    def stop_at(self, reason: Reason, thing: ir.Value | ir.Node, headline: str, scope: Scope) -> StoppedError:
        """Names a value or node of the flat model, the iteration, the node, and that node's inputs."""
        place, node = self.flat.place(thing), thing.producer() if isinstance(thing, ir.Value) else thing
        alive = {flat_source(own): data for own, data in scope.items()}
        rows = [("value", f"{place}: {summary(alive[thing])}")] if isinstance(thing, ir.Value) else []
        if self.iteration:
            rows.append(("iteration", self.flat.describe(self.running[-1], self.iteration)))
        if node is None:
            rows.append(("node", "none: it is an input"))
        else:
            rows.append(("node", f"{self.flat.place(node)} ({node.op_type})"))
            for given in filter(None, node.inputs):
                tensor = constant_tensor(given)
                held = summary(alive[given]) if given in alive else summary(array_of(tensor)) if tensor else "not kept"
                rows.append(("input", f"{self.flat.place(given)}: {held}"))
        message = "\n".join([headline, *(f"  {title:<9}  {text}" for title, text in rows)])
        return StoppedError(Stop(reason, place.path, self.iteration, message, place.calls))

    def steps_through(self, node: ir.Node) -> bool:
        return flat_source(node) is not None and can_step_through(node)

    def watches(self, value: ir.Value) -> bool:
        return (own := flat_source(value)) is not None and self.wants(own)

    def stretches(self, nodes: list[ir.Node]) -> list[list[ir.Node]]:
        stretches: list[list[ir.Node]] = [[]]
        for node in nodes:
            if stretches[-1] and self.cuts_after(stretches[-1]):
                stretches.append([])
            stretches[-1].append(node)
        return stretches

    def cuts_after(self, stretch: list[ir.Node]) -> bool:
        # A cut would round what ONNX Runtime keeps wider between float16 nodes.
        halves = (value.dtype == ir.DataType.FLOAT16 for node in stretch for value in node.outputs)
        return len(stretch) % _LONGEST_STRETCH == 0 and not any(halves)

    def listener(self, values: list[ir.Value]) -> Instruction:
        self.saw_float16 |= any(value.dtype == ir.DataType.FLOAT16 for value in values)
        return self.listen([own for value in values if (own := flat_source(value)) is not None], values)

    def enter(self, node: ir.Node, body: ir.Graph, index: int) -> None:
        own, kind = self._bodies.get(body) or self._look_up(node, body)
        self.running.append(own)
        if kind != "If":
            self.iteration = (*self.iteration, index)
        if kind == "Loop":
            self.count_iterations(1)
        self.entered(own)

    def _look_up(self, node: ir.Node, body: ir.Graph) -> tuple[ir.Graph, str]:
        label = next(label for label, graph in scopes.bodies(node) if graph is body)
        self._bodies[body] = dict(scopes.bodies(flat_source(node) or node))[label], node.op_type
        return self._bodies[body]

    def count_iterations(self, count: int) -> None:
        self.iterations_left -= count
        if self.iterations_left < 0:
            raise self._too_long()
        self._unreported += count
        if self._unreported >= _PROGRESS_STEP:
            self._advance(self._unreported)
            self._unreported = 0

    def leave(self, node: ir.Node) -> None:
        self.running.pop()
        if node.op_type != "If":
            self.iteration = self.iteration[:-1]

    def failed(self, node: ir.Node, error: OnnxferryError, scope: Scope) -> None:
        if (own := flat_source(node)) is not None:
            raise self.stop_at("failure", own, str(error), scope) from error

    def _too_long(self) -> StoppedError:
        loops = zip(self.flat.loops(self.running[-1]), self.iteration, strict=True)
        longest = max((pair for pair in loops if pair[0].op_type == "Loop"), key=lambda pair: pair[1])[0]
        place, when = self.flat.place(longest), self.flat.when(self.running[-1], self.iteration)
        message = (
            f"stopped{when}: the model's loops have run {self._limit:,} iterations, which is the limit. "
            f"The loop {place} may never end. To let it run longer, raise --max-iterations."
        )
        return StoppedError(Stop("limit", place.path, self.iteration, message, place.calls))
