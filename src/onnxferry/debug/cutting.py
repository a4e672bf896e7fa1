"""Finds the part of a model that a path, or the values at its ends, stand for."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxferry.debug.flat import Flat, Place
from onnxferry.errors import OnnxferryError, listed
from onnxferry.graph import scopes
from onnxferry.runtime.pieces import fixed_tensor


@dataclass(frozen=True)
class Cut:
    """All of the flat model."""

    #: Where the outputs are computed. The part has a value for each time that this graph runs.
    graph: ir.Graph
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    weights: list[ir.Value]
    outputs: list[ir.Value]


def find_cut(flat: Flat, path: str, starts: Sequence[str], ends: Sequence[str]) -> Cut:
    """Inside a function, the part is that of its first call."""
    thing = flat.paths.resolve(path)
    if isinstance(thing, ir.Value):
        raise OnnxferryError(f"{path!r} is a value. Give a body or a node, or ask for the value with --to.")
    if not (path or starts or ends):
        raise OnnxferryError("name a body, a node, or the values at the part's ends. `onnxferry view` lists them.")
    home = thing if isinstance(thing, ir.Graph) else thing.graph
    named = {name: _value_named(flat, name, flat.paths.of(home or flat.given.graph)) for name in (*starts, *ends)}
    calls = _first_call(flat, named[ends[0]].graph if ends else home)

    def own(values: Sequence[ir.Value | None]) -> list[ir.Value]:
        found = (flat.find(value, calls) or flat.find(value, ()) for value in values)
        return list(dict.fromkeys(value for value in found if value is not None))

    if missing := [name for name, value in named.items() if not own([value])]:
        raise OnnxferryError(f"{listed(map(repr, missing))} and the rest of the part are in different functions.")
    border, outputs = own(thing.inputs), own([named[name] for name in ends] or thing.outputs)
    if not outputs or (not ends and len(outputs) < len({value for value in thing.outputs if value.name}) and not calls):
        raise OnnxferryError(
            f"{path or 'the model'} returns a value that it does not compute. `onnxferry check` tells."
        )
    body = flat.bodies.get(Place(flat.paths.of(thing), calls)) if isinstance(thing, ir.Graph) else None
    graph = body if body is not None and not ends else outputs[0].graph
    if graph is None or any(value.graph is not graph for value in outputs):
        raise OnnxferryError(f"the values {listed(ends)} are in different bodies. Choose values of one.")
    given = own([named[name] for name in starts])
    cut = _walk_back(flat, graph, outputs, given, border, whole=not (starts or ends))
    if idle := [name for name in starts if own([named[name]])[0] not in cut.inputs]:
        raise OnnxferryError(f"the part's outputs do not depend on {listed(map(repr, idle))}.")
    return cut


def _value_named(flat: Flat, name: str, home: str) -> ir.Value:
    """By its name within the body, or by its whole path."""
    try:
        return flat.paths.value(f"{home}/{name}" if home else name)
    except OnnxferryError:
        return flat.paths.value(name)


def _first_call(flat: Flat, graph: ir.Graph | None) -> tuple[str, ...]:
    contexts = flat.contexts(graph)
    if not contexts:
        raise OnnxferryError("the model never calls that function, so its types and attributes are unknown.")
    return contexts[0]


def _walk_back(
    flat: Flat, graph: ir.Graph, outputs: list[ir.Value], starts: list[ir.Value], border: list[ir.Value], whole: bool
) -> Cut:
    """Takes the nodes of `graph` that the outputs need, and those of outer graphs that lie after `starts`."""
    graphs = [*(node.graph for node in flat.enclosing(graph) if node.graph is not None), graph]
    after = set(starts)
    for reader in (node for outer in graphs for node in outer) if starts else ():
        if after.intersection(scopes.reads(reader)):
            after.update(reader.outputs)
    nodes: set[ir.Node] = set()
    reached: dict[ir.Value, None] = {}
    pending = list(outputs)
    for value in pending:
        node = value.producer()
        inside = node is not None and value not in border and (node.graph is graph or value in after)
        if node is None or value in starts or not inside or fixed_tensor(flat.model, value) is not None:
            reached[value] = None
        elif node not in nodes:
            nodes.add(node)
            pending += scopes.reads(node)
    if loose := [value.name for value in reached if value.graph is None]:
        raise OnnxferryError(f"the part reads {listed(map(repr, loose))}, which nothing computes.")
    weights = [value for value in reached if value not in starts and fixed_tensor(flat.model, value) is not None]
    used_starts = [value for value in starts if value in reached]
    first = [value for value in border if value in reached or (whole and value.is_graph_input())]
    fixed = {*weights, *(value for value in first if value not in starts and fixed_tensor(flat.model, value))}
    inputs = [value for value in dict.fromkeys([*used_starts, *first, *reached]) if value not in fixed]
    return Cut(graph, [node for outer in graphs for node in outer if node in nodes], inputs, weights, outputs)
