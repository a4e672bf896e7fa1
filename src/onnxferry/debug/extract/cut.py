"""Finds the part of a model that a path, or the values at its ends, stand for."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxferry.debug.flat import Flat
from onnxferry.errors import InputError, OnnxferryError, UsageError, listed
from onnxferry.graph import scopes
from onnxferry.graph.constants import fixed_tensor
from onnxferry.graph.cutting import upstream
from onnxferry.graph.origins import Origin

logger = logging.getLogger(__name__)

_Calls = tuple[str, ...]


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
    """Inside a function, the part is that of the call that is named, or else of the first."""
    thing, contexts = flat.locate(path, flat.paths.resolve)
    if isinstance(thing, ir.Value):
        raise InputError(f"{path!r} is a value. Give a body or a node, or ask for the value with --to.")
    if not (path or starts or ends):
        raise UsageError("give a PATH, or --from or --to. `onnxferry view MODEL` prints the paths.")
    home = thing if isinstance(thing, ir.Graph) else thing.graph
    located = {name: _value_named(flat, name, flat.paths.of(home or flat.given.graph)) for name in (*ends, *starts)}
    named = {name: value for name, (value, _) in located.items()}
    calls = _one_call([*(own for _, own in located.values()), contexts])

    def own(values: Sequence[ir.Value | None]) -> list[ir.Value]:
        found = (flat.find(value, calls) or flat.find(value, ()) for value in values)
        return list(dict.fromkeys(value for value in found if value is not None))

    if missing := [name for name, value in named.items() if not own([value])]:
        raise InputError(f"{listed(map(repr, missing))} and the rest of the part are in different functions.")
    read = scopes.reads(thing) if isinstance(thing, ir.Node) else thing.inputs
    border, outputs = own(read), own([named[name] for name in ends] or thing.outputs)
    lacks_outputs = not ends and not calls and len(outputs) < len({value for value in thing.outputs if value.name})
    returns_outer = not ends and isinstance(thing, ir.Graph) and not set(thing.outputs) <= set(scopes.defined(thing))
    if not outputs or lacks_outputs or returns_outer:
        raise InputError(f"{path or 'the model'} returns a value that it does not compute. `onnxferry check` tells.")
    body = flat.bodies.get(Origin(flat.paths.of(thing), calls)) if isinstance(thing, ir.Graph) else None
    graph = body if body is not None and not ends else outputs[0].graph
    if graph is None or any(value.graph is not graph for value in outputs):
        raise InputError(f"the values {listed(ends)} are in different bodies. Choose values of one.")
    given = own([named[name] for name in starts])
    cut = _walk_back(flat, graph, outputs, given, border, whole=not (starts or ends))
    if idle := [name for name in starts if own([named[name]])[0] not in cut.inputs]:
        hint = " What a loop hands to its body has another name there." if flat.loops(graph) else ""
        raise InputError(f"within the part, the outputs do not depend on {listed(map(repr, idle))}.{hint}")
    return cut


def _value_named(flat: Flat, name: str, home: str) -> tuple[ir.Value, list[_Calls]]:
    """By its name within the body, or by its whole path."""
    try:
        return flat.locate(f"{home}/{name}" if home else name, flat.paths.value)
    except OnnxferryError:
        return flat.locate(name, flat.paths.value)


def _one_call(choices: list[list[_Calls]]) -> _Calls:
    """The first call that suits all that was named. What is outside functions suits any."""
    first, *others = [contexts for contexts in choices if contexts != [()]] or [[()]]
    if not all([first, *others]):
        raise InputError("the model never calls that function, so its types and attributes are unknown.")
    shared = [calls for calls in first if all(calls in contexts for contexts in others)]
    if not shared:
        raise InputError("the path and the values are in different functions, or in different calls of one.")
    if len(shared) > 1:
        logger.info(
            f"the function is called in {len(shared):,} places, and this is the first. "
            f"For another, put its call before the path, as in {str(Origin('PATH', shared[1]))!r}."
        )
    return shared[0]


def _walk_back(
    flat: Flat, graph: ir.Graph, outputs: list[ir.Value], starts: list[ir.Value], border: list[ir.Value], whole: bool
) -> Cut:
    """Takes the nodes of `graph` that the outputs need, and those of outer graphs that lie after `starts`."""
    graphs = [*(node.graph for node in flat.enclosing(graph) if node.graph is not None), graph]
    after = scopes.downstream((node for outer in graphs for node in outer), starts)

    def is_outside(value: ir.Value) -> bool:
        inside = value not in border and (value.graph is graph or value in after)
        return value in starts or not inside or fixed_tensor(flat.model, value) is not None

    nodes, reached = upstream(outputs, is_outside)
    if loose := [value.name for value in reached if scopes.is_undefined(value)]:
        raise InputError(f"the part reads {listed(map(repr, loose))}, which nothing computes.")
    weights = [value for value in reached if value not in starts and fixed_tensor(flat.model, value) is not None]
    used_starts = [value for value in starts if value in reached]
    first = [value for value in border if value in reached or (whole and value.is_graph_input())]
    fixed = {*weights, *(value for value in first if value not in starts and fixed_tensor(flat.model, value))}
    inputs = [value for value in dict.fromkeys([*used_starts, *first, *reached]) if value not in fixed]
    return Cut(graph, [node for outer in graphs for node in outer if node in nodes], inputs, weights, outputs)
