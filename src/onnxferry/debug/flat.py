"""A model with its functions inlined, whose nodes and values know where they were."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from onnxferry.errors import InputError, OnnxferryError, UnsupportedError, UsageError, listed
from onnxferry.graph import scopes
from onnxferry.graph.origins import CALL_SEPARATOR, Origin, origin_of, origins_of, source_of
from onnxferry.graph.paths import Paths, Thing
from onnxferry.ops.registry import Registry
from onnxferry.prepare import prepare
from onnxferry.runtime.control import can_step_through

#: The index of each loop around a value, from 0, the outermost first.
Iteration = tuple[int, ...]

_T = TypeVar("_T", ir.Node, ir.Value)
_Found = TypeVar("_Found", bound=Thing)


class Flat:
    """`model` is sorted and has no functions. `paths` are those of the model that was given, which is unchanged."""

    def __init__(self, given: ir.Model) -> None:
        self.given, self.paths = given, Paths(given)
        self.model = prepare(given, Registry(), accepts=lambda node: True).model
        self.values: dict[Origin, ir.Value] = {}
        self.nodes: dict[Origin, ir.Node] = {}
        self.bodies: dict[Origin, ir.Graph] = {}
        self.owners: dict[ir.Graph, ir.Node] = {}
        self._places: defaultdict[ir.Value | ir.Node | ir.Graph, list[Origin]] = defaultdict(list)
        self._collect()

    def place(self, thing: ir.Value | ir.Node | ir.Graph) -> Origin:
        """Where a thing of the flat model was. A function's output goes by its caller's name for it."""
        return min(self.places(thing), key=lambda place: len(place.calls), default=Origin(thing.name or ""))

    def places(self, thing: ir.Value | ir.Node | ir.Graph) -> list[Origin]:
        return self._places.get(thing, [])

    def enclosing(self, graph: ir.Graph | None) -> list[ir.Node]:
        """The control flow around a graph, the outermost first."""
        owner = self.owners.get(graph) if graph is not None else None
        return [] if owner is None else [*self.enclosing(owner.graph), owner]

    def loops(self, graph: ir.Graph | None) -> list[ir.Node]:
        return [node for node in self.enclosing(graph) if node.op_type != "If"]

    def opaque_around(self, graph: ir.Graph | None) -> ir.Node | None:
        """The node around a graph that runs as a whole, so that nothing within it is seen."""
        return next((node for node in self.enclosing(graph) if not can_step_through(node)), None)

    def check_visible(self, graph: ir.Graph | None) -> None:
        if (node := self.opaque_around(graph)) is not None:
            raise UnsupportedError(
                f"{self.place(node)} runs as one node, so the values within it cannot be seen. "
                "Only If, Loop, SequenceMap, and Scan from opset 9 on are stepped through."
            )

    def short_name(self, node: ir.Node) -> str:
        """The last part of a node's path."""
        return self.paths.short_name(self.paths.node(self.place(node).path))

    def describe(self, graph: ir.Graph | None, iteration: Iteration) -> str:
        """Such as `outer 2, inner 5`."""
        pairs = zip(self.loops(graph), iteration, strict=False)
        return ", ".join(f"{self.short_name(loop)} {index}" for loop, index in pairs)

    def when(self, graph: ir.Graph | None, iteration: Iteration) -> str:
        """Such as ` at outer 2, inner 5`. Empty outside all loops."""
        return f" at {text}" if (text := self.describe(graph, iteration)) else ""

    def contexts(self, graph: ir.Graph | None) -> list[tuple[str, ...]]:
        """Each chain of calls by which a graph of the given model is reached."""
        while graph is not None and (owner := self.paths.owner(graph)) is not None:
            graph = owner.graph
        if graph is None or graph is self.given.graph:
            return [()]
        key = next(key for key, function in self.given.functions.items() if function.graph is graph)
        calls = [node for node in scopes.nodes(self.given) if node.op_identifier() == key]
        return [(*outer, self.paths.of(call)) for call in calls for outer in self.contexts(call.graph)]

    def find(self, value: ir.Value | None, calls: tuple[str, ...]) -> ir.Value | None:
        """The flat value that one of the given model stands for, in this call."""
        if value is None:
            return None
        if (found := self.values.get(Origin(self.paths.of(value), calls))) is not None or not calls:
            return found
        call = self.paths.node(calls[-1])
        parameters = list(self.given.functions[call.op_identifier()].inputs)
        if value not in parameters or parameters.index(value) >= len(call.inputs):
            return None
        return self.find(call.inputs[parameters.index(value)], calls[:-1])

    def locate(self, text: str, resolve: Callable[[str], _Found]) -> tuple[_Found, list[tuple[str, ...]]]:
        """What a path or a printed `Origin` names, and in which calls: all that reach it, unless it names one."""

        def contexts(thing: Thing) -> list[tuple[str, ...]]:
            return self.contexts(thing if isinstance(thing, ir.Graph) else thing.graph)

        try:
            thing = resolve(text)
            return thing, contexts(thing)
        except OnnxferryError as error:
            refusal = error
        # A name may hold the separator too, so each split is tried.
        for match in re.finditer(CALL_SEPARATOR, text):
            path = text[match.end() :]
            try:
                thing = resolve(path)
            except OnnxferryError:
                continue
            places = [Origin(path, calls) for calls in contexts(thing)]
            if named := [place.calls for place in places if str(place) == text]:
                return thing, named
            if places:
                refusal = InputError(
                    f"no call leads to {text!r}. Choose one of {listed(repr(str(p)) for p in places)}."
                )
        raise refusal

    def chosen(self, path: str) -> dict[Origin, ir.Value]:
        """The value at this path, a node's outputs, or all that a body or function computes; in each call."""
        thing, contexts = self.locate(path, self.paths.resolve)
        if isinstance(thing, ir.Graph):
            values = [value for value in scopes.defined(thing) if not value.is_initializer()]
        else:
            values = [thing] if isinstance(thing, ir.Value) else list(thing.outputs)
        found = {
            Origin(self.paths.of(value), calls): own
            for calls in contexts
            for value in values
            if (own := self.find(value, calls)) is not None
        }
        if not found:
            raise InputError(f"{path!r} has no value when the model runs.")
        for own in found.values():
            self.check_visible(own.graph)
        return found

    def _collect(self) -> None:
        for value in scopes.values(self.model):
            self._places[value] = list(origins_of(value))
            self.values.update(dict.fromkeys(origins_of(value), value))
        for node in scopes.nodes(self.model):
            if (place := origin_of(node)) is None or (source := flat_source(node)) is None:
                continue
            self.nodes[place], self._places[node] = node, [place]
            originals = dict(scopes.bodies(source))
            for label, body in scopes.bodies(node):
                self.owners[body] = node
                path = self.paths.of(originals[label]) if label in originals else f"{place.path}/{label}"
                self.bodies[Origin(path, place.calls)], self._places[body] = body, [Origin(path, place.calls)]


def bodies_as_shown(node: ir.Node) -> list[tuple[str, ir.Graph]]:
    return sorted(scopes.bodies(node), key=lambda pair: pair[0] != "then_branch")


def checked_iteration(iteration: Sequence[int] | int) -> Iteration:
    indices = tuple(iteration) if isinstance(iteration, Iterable) else (iteration,)
    if not all(isinstance(index, int | np.integer) and index >= 0 for index in indices):
        raise UsageError(f"an iteration is an index from 0 for each loop, such as (2, 5), not {iteration!r}.")
    return tuple(map(int, indices))


def checked_ranges(iteration: Sequence[int | range] | int | range) -> tuple[range, ...]:
    """For each loop, the indices to record."""
    items = iteration if isinstance(iteration, Iterable) and not isinstance(iteration, range) else (iteration,)
    ranges = []
    for item in items:
        if not isinstance(item, range):
            (index,) = checked_iteration([item])
            ranges.append(range(index, index + 1))
        elif item and item.start >= 0 and item.step == 1:
            ranges.append(item)
        else:
            raise UsageError(f"a range of iterations counts up by 1 from 0 or more, and is not empty, unlike {item!r}.")
    return tuple(ranges)


def flat_source(thing: _T) -> _T | None:
    """The node or value of which this is a copy, as a runtime's is of the flat model's. None for one that was added."""
    source = source_of(thing)
    is_rewritten = isinstance(thing, ir.Node) and isinstance(source, ir.Node) and source.op_type != thing.op_type
    return None if is_rewritten else source
