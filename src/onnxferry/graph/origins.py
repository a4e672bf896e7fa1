"""Where a node or value of a rewritten model comes from.

Origins are kept in `meta`, which is copied with a node and never saved. Whatever puts new nodes in a node's place calls
`inherit_origin`, as `editing.replace_node` does.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.copying import copy_model
from onnxferry.graph.paths import Paths

_Thing = TypeVar("_Thing", bound=ir.Node | ir.Value)
_KEY = "onnxferry.origins"
#: Stands between a call and a path within the function that it calls.
CALL_SEPARATOR = " > "


@dataclass(frozen=True)
class Origin:
    """A place in the user's model. Two origins are equal if their paths and calls are."""

    path: str
    #: For a place within a function, the paths of the calls that lead there, the outermost first.
    calls: tuple[str, ...] = ()
    #: The node or value in the model of which `tracked_copy` made the copy.
    source: ir.Node | ir.Value | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return CALL_SEPARATOR.join(self.inside())

    def inside(self) -> tuple[str, ...]:
        """The `calls` of everything in the function that the node at this place calls."""
        return (*self.calls, self.path)


def tracked_copy(model: ir.Model) -> ir.Model:
    """A copy whose nodes and values know their origins. Paths that `model` remembers from an earlier model are kept."""
    copy = copy_model(model)
    _track(copy, model)
    return copy


def track_origins(model: ir.Model) -> None:
    """Makes the nodes and values of a model that is about to be changed in place remember where they are now.

    A model whose origins are tracked already keeps them.
    """
    if not any(map(origin_of, model.graph)):
        _track(model, model)


def forget_origins(model: ir.Model) -> None:
    for thing in _things(model):
        thing.meta.pop(_KEY, None)


def origin_of(thing: ir.Node | ir.Value) -> Origin | None:
    """None if origins are not tracked, and for a value that a rewrite has added."""
    return next(iter(origins_of(thing)), None)


def source_of(thing: _Thing) -> _Thing | None:
    """What a node or value of a `tracked_copy` is the copy of."""
    origin = origin_of(thing)
    return origin.source if origin is not None and isinstance(origin.source, type(thing)) else None


def origins_of(thing: ir.Node | ir.Value) -> tuple[Origin, ...]:
    """A function's output and its call's output become one value, which has both origins, the outer one first."""
    origins: tuple[Origin, ...] = thing.meta.get(_KEY, ())
    return origins


def origin_path(node: ir.Node) -> str:
    """What messages call the node."""
    return str(origin_of(node) or node.name or node.op_type)


def inherit_origin(nodes: Iterable[ir.Node], old: ir.Node) -> None:
    """Gives the origin of `old` to the nodes that are made for it. Those with an origin of their own keep it."""
    if (origin := origin_of(old)) is not None:
        for node in scopes.nodes(nodes):
            node.meta.setdefault(_KEY, (origin,))


def merge_values(new: ir.Value, old: ir.Value) -> None:
    """Hands on all that is noted on a value to the value that takes its place."""
    origins = (*origins_of(old), *origins_of(new))
    new.meta.update(old.meta)
    if origins:
        new.meta[_KEY] = origins


def enter_call(things: Iterable[ir.Node | ir.Value], call: ir.Node) -> None:
    """Notes on the copies of a function's nodes and values which call they are for."""
    if (caller := origin_of(call)) is None:
        return
    calls = caller.inside()
    for thing in things:
        if origins := origins_of(thing):
            thing.meta[_KEY] = tuple(Origin(o.path, (*calls, *o.calls), o.source) for o in origins)


def _track(model: ir.Model, original: ir.Model) -> None:
    paths = None
    for thing, source in zip(_things(model), _things(original), strict=True):
        if earlier := origin_of(source):
            thing.meta[_KEY] = (Origin(earlier.path, earlier.calls, source),)
        else:
            paths = paths or Paths(original)
            thing.meta[_KEY] = (Origin(paths.of(source), (), source),)


def _things(model: ir.Model) -> Iterator[ir.Node | ir.Value]:
    for graph in scopes.graphs(model):
        yield from graph
        yield from scopes.defined(graph)
