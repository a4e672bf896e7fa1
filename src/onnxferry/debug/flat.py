"""A model with its functions inlined, whose nodes and values know where they were."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import onnx_ir as ir

from onnxferry.errors import OnnxferryError, listed
from onnxferry.graph import scopes
from onnxferry.graph.copying import copy_model
from onnxferry.graph.editing import sort_nodes
from onnxferry.graph.functions import inline_functions
from onnxferry.graph.origins import track_origins
from onnxferry.graph.paths import Paths, Thing
from onnxferry.runtime.control import can_step_through

#: The index of each loop around a value, from 0, the outermost first.
Iteration = tuple[int, ...]

_T = TypeVar("_T", ir.Node, ir.Value)
_Found = TypeVar("_Found", bound=Thing)
_CALLS = " > "
_PLACE, _ORIGIN = "onnxferry.place", "onnxferry.origin"


class Place(NamedTuple):
    """A path, and for one inside a function the calls that lead there."""

    path: str
    calls: tuple[str, ...] = ()

    def __str__(self) -> str:
        return _CALLS.join([*self.calls, self.path])

    def inside(self) -> tuple[str, ...]:
        """The calls of all that is in the function which the node at this place calls."""
        return (*self.calls, self.path)


class Flat:
    """`model` is sorted and has no functions. `paths` are those of the model that was given, which is unchanged."""

    def __init__(self, given: ir.Model) -> None:
        self.given, self.paths, self.model = given, Paths(given), copy_model(given)
        track_origins(self.model)
        for graph, copied in zip(scopes.graphs(given), scopes.graphs(self.model), strict=True):
            for node, own in zip(graph, copied, strict=True):
                own.meta[_PLACE] = Place(self.paths.of(node))
        # A function's output and its caller's become one value, so each keeps its place under a key of its own.
        roots = [(_key(name), f.graph, self.model.functions[name].graph) for name, f in given.functions.items()]
        for key, root, own_root in [(_key(None), given.graph, self.model.graph), *roots]:
            for value, own_value in zip(scopes.values(root), scopes.values(own_root), strict=True):
                own_value.meta[key] = Place(self.paths.of(value))
        inline_functions(self.model, inlined=_note_call)
        sort_nodes(self.model)
        self.values: dict[Place, ir.Value] = {}
        self.nodes: dict[Place, ir.Node] = {}
        self.bodies: dict[Place, ir.Graph] = {}
        self.owners: dict[ir.Graph, ir.Node] = {}
        self._places: defaultdict[ir.Value | ir.Node | ir.Graph, list[Place]] = defaultdict(list)
        self._collect()

    def place(self, thing: ir.Value | ir.Node | ir.Graph) -> Place:
        """Where a thing of the flat model was. A function's output goes by its caller's name for it."""
        return min(self.places(thing), key=lambda place: len(place.calls), default=Place(thing.name or ""))

    def places(self, thing: ir.Value | ir.Node | ir.Graph) -> list[Place]:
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
            raise OnnxferryError(
                f"{self.place(node)} runs as one node, so the values within it cannot be seen. "
                "Only If, Loop, SequenceMap, and Scan from opset 9 on are stepped through."
            )

    def short_name(self, node: ir.Node) -> str:
        """The last part of a node's path."""
        path = self.place(node).path
        home = self.paths.of(self.paths.node(path).graph or self.given.graph)
        return path.removeprefix(f"{home}/") if home else path

    def describe(self, graph: ir.Graph | None, iteration: Iteration) -> str:
        """Such as `outer 2, inner 5`."""
        pairs = zip(self.loops(graph), iteration, strict=False)
        return ", ".join(f"{self.short_name(loop)} {index}" for loop, index in pairs)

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
        if (found := self.values.get(Place(self.paths.of(value), calls))) is not None or not calls:
            return found
        call = self.paths.node(calls[-1])
        parameters = list(self.given.functions[call.op_identifier()].inputs)
        if value not in parameters or parameters.index(value) >= len(call.inputs):
            return None
        return self.find(call.inputs[parameters.index(value)], calls[:-1])

    def locate(self, text: str, resolve: Callable[[str], _Found]) -> tuple[_Found, list[tuple[str, ...]]]:
        """What a path or a printed `Place` names, and in which calls: all that reach it, unless it names one."""

        def contexts(thing: Thing) -> list[tuple[str, ...]]:
            return self.contexts(thing if isinstance(thing, ir.Graph) else thing.graph)

        try:
            thing = resolve(text)
            return thing, contexts(thing)
        except OnnxferryError as error:
            refusal = error
        # A name may hold the separator too, so each split is tried.
        for match in re.finditer(_CALLS, text):
            path = text[match.end() :]
            try:
                thing = resolve(path)
            except OnnxferryError:
                continue
            places = [Place(path, calls) for calls in contexts(thing)]
            if named := [place.calls for place in places if str(place) == text]:
                return thing, named
            if places:
                refusal = OnnxferryError(
                    f"no call leads to {text!r}. Choose one of {listed(repr(str(p)) for p in places)}."
                )
        raise refusal

    def chosen(self, path: str) -> dict[Place, ir.Value]:
        """The value at this path, a node's outputs, or all that a body or function computes; in each call."""
        thing, contexts = self.locate(path, self.paths.resolve)
        if isinstance(thing, ir.Graph):
            values = [value for value in scopes.defined(thing) if not value.is_initializer()]
        else:
            values = [thing] if isinstance(thing, ir.Value) else list(thing.outputs)
        found = {
            Place(self.paths.of(value), calls): own
            for calls in contexts
            for value in values
            if (own := self.find(value, calls)) is not None
        }
        if not found:
            raise OnnxferryError(f"{path!r} has no value when the model runs.")
        for own in found.values():
            self.check_visible(own.graph)
        return found

    def _collect(self) -> None:
        for value in scopes.values(self.model):
            value.meta[_ORIGIN] = value
            for key in [key for key in value.meta if key.startswith(_PLACE)]:
                place = value.meta.pop(key)
                self.values[place] = value
                self._places[value].append(place)
        for node in scopes.nodes(self.model):
            if (place := node.meta.pop(_PLACE, None)) is None:
                continue
            node.meta[_ORIGIN], self.nodes[place], self._places[node] = node, node, [place]
            originals = dict(scopes.bodies(self.paths.node(place.path)))
            for label, body in scopes.bodies(node):
                self.owners[body] = node
                path = self.paths.of(originals[label]) if label in originals else f"{place.path}/{label}"
                self.bodies[Place(path, place.calls)], self._places[body] = body, [Place(path, place.calls)]


def origin(thing: _T) -> _T | None:
    """The flat model's node or value of which this is a copy. None for what a custom op's body has added."""
    found: _T | None = thing.meta.get(_ORIGIN)
    return found


def forget_origins(model: ir.Model) -> None:
    for value in scopes.values(model):
        value.meta.clear()
    for node in scopes.nodes(model):
        node.meta.clear()


def _key(function: ir.OperatorIdentifier | None) -> str:
    return f"{_PLACE}{function!r}"


def _note_call(call: ir.Node, made: Sequence[ir.Node]) -> None:
    calls, key = call.meta[_PLACE].inside(), _key(call.op_identifier())
    for node in scopes.nodes(made):
        inner = [value for _, body in scopes.bodies(node) for value in (*body.inputs, *body.initializers.values())]
        holders: list[tuple[ir.Node | ir.Value, str]] = [(value, key) for value in (*node.outputs, *inner)]
        for holder, name in [(node, _PLACE), *holders]:
            if name in holder.meta:
                holder.meta[name] = holder.meta[name]._replace(calls=calls)
