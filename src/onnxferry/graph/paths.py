"""The one notation for a node, value or body at any depth.

    outer_loop/body/inner_if/then_branch/add    names of nodes and of their bodies, joined by `/`
    /encoder/Loop/body//cell/Add                a name that holds `/` is written as it is
    outer_loop/body/Add#3                       a node with no name, or not its own: its op and its place from 0
    outer_loop/body/sum                         a value; `%sum` if a node there is also called `sum`
    com.example::Block/add                      inside a function (`com.example::Block:overload` if it has one)

The forms with `#` and `%` are always accepted. No two things in a model share a path.
"""

from collections import Counter
from typing import TypeVar

import onnx_ir as ir

from onnxferry.errors import InputError, did_you_mean, listed
from onnxferry.graph import scopes

Thing = ir.Node | ir.Value | ir.Graph
_T = TypeVar("_T", ir.Node, ir.Value, ir.Graph)
_KINDS: dict[type, str] = {ir.Node: "node", ir.Value: "value", ir.Graph: "body"}


class Paths:
    """The paths of a model as it is now. They stay valid as labels when the model changes later."""

    def __init__(self, model: ir.Model) -> None:
        self._paths: dict[Thing, str] = {model.graph: ""}
        self._things: dict[str, Thing] = {"": model.graph}
        # Spellings that are accepted but not printed.
        self._spellings: dict[str, list[Thing]] = {}
        self._owners: dict[ir.Graph, ir.Node] = {}
        for function in model.functions.values():
            self._claim(function.graph, function_label(function))
        graphs = list(scopes.graphs(model))
        for graph in graphs:
            self._add_nodes(graph)
        for graph in graphs:
            prefix = self._prefix(graph)
            for value in scopes.defined(graph):
                self._claim(value, f"{prefix}{value.name}", f"{prefix}%{value.name}")

    def of(self, thing: Thing | ir.Function) -> str:
        """The path of a node, value, body or function. The main graph's is empty."""
        thing = thing.graph if isinstance(thing, ir.Function) else thing
        return self._paths.get(thing, thing.name or "")

    def short_name(self, node: ir.Node) -> str:
        """A node's path within its graph."""
        return self.of(node).removeprefix("" if node.graph is None else self._prefix(node.graph))

    def owner(self, body: ir.Graph) -> ir.Node | None:
        """The node that holds a body. None for the main graph and for a function's graph."""
        return self._owners.get(body)

    def resolve(self, path: str) -> Thing:
        """Whatever has this path. A function resolves to its graph."""
        return self._find(path, (ir.Node, ir.Value, ir.Graph))

    def node(self, path: str) -> ir.Node:
        return self._of_kind(path, ir.Node)

    def value(self, path: str) -> ir.Value:
        return self._of_kind(path, ir.Value)

    def body(self, path: str) -> ir.Graph:
        return self._of_kind(path, ir.Graph)

    def _of_kind(self, path: str, kind: type[_T]) -> _T:
        found = self._find(path, (kind,))
        assert isinstance(found, kind)
        return found

    def _find(self, path: str, kinds: tuple[type[Thing], ...]) -> Thing:
        if isinstance(thing := self._things.get(path), kinds):
            return thing
        matches = [thing for thing in self._spellings.get(path, ()) if isinstance(thing, kinds)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(f"{path!r} is ambiguous. Choose one of {listed(map(self.of, matches))}.")
        # Trees and tables print a body with a closing slash.
        if (
            ir.Graph in kinds
            and path[:-1]
            and path[-1] == "/"
            and isinstance(body := self._things.get(path[:-1]), ir.Graph)
        ):
            return body
        known = [known for known, thing in self._things.items() if known and isinstance(thing, kinds)]
        deeper = [other for other in known if other.endswith(f"/{path}") or other.startswith(f"{path}/")]
        hint = f" Did you mean {listed(deeper, 4)}?" if deeper else did_you_mean(path, known)
        raise InputError(f"the model has no {' or '.join(_KINDS[kind] for kind in kinds)} at {path!r}.{hint}")

    def _add_nodes(self, graph: ir.Graph) -> None:
        prefix, counts = self._prefix(graph), Counter(node.name for node in graph)
        for place, node in enumerate(graph):
            by_name, by_place = f"{prefix}{node.name}", f"{prefix}{node.op_type}#{place}"
            if not node.name:
                self._claim(node, by_place)
            elif counts[node.name] > 1 or not str(node.name).isprintable():
                self._claim(node, by_place, by_name)
            else:
                self._claim(node, by_name, by_place)
            for label, body in scopes.bodies(node):
                self._owners[body] = node
                self._claim(body, f"{self._paths[node]}/{label}", f"{by_place}/{label}")

    def _prefix(self, graph: ir.Graph) -> str:
        return f"{self._paths[graph]}/" if self._paths[graph] else ""

    def _claim(self, thing: Thing, *spellings: str) -> None:
        path = next((spelling for spelling in spellings if spelling not in self._things), spellings[-1])
        while path in self._things:
            path += "~"
        self._paths[thing], self._things[path] = path, thing
        for spelling in dict.fromkeys(spellings):
            if spelling != path:
                self._spellings.setdefault(spelling, []).append(thing)


def function_label(function: ir.Function) -> str:
    return f"{function.domain}::{function.name}" + (f":{function.overload}" if function.overload else "")
