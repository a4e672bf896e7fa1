"""Gives a model plain names and a fixed order, and drops what no output needs."""

import itertools
import re
from collections.abc import Iterable

import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.reachability import post_order


def canonicalize(model: ir.Model) -> None:
    """Orders the nodes as the outputs need them, and numbers all names but those of the inputs and outputs."""
    graph = model.graph
    for values in (graph.inputs, graph.outputs):
        values[:] = sorted(values, key=_natural)
    public = {*graph.inputs, *graph.outputs}
    for value in scopes.values(model):
        if value.shape is not None:
            names = (f"{value.name}_{axis}" if value in graph.inputs else None for axis in itertools.count())
            pairs = zip(value.shape, names, strict=False)
            value.shape = ir.Shape([size if isinstance(size, int) else name for size, name in pairs])
    held = {each: list(each.initializers.values()) for each in scopes.graphs(model)}
    for each in held:
        each.initializers.clear()
    for node in list(scopes.nodes(model)):
        attributes = sorted(node.attributes.items())
        node.attributes.clear()
        node.attributes.update(attributes)
    _order_nodes(graph)
    taken, numbers = {value.name for value in public}, itertools.count()

    def numbered(stem: str) -> str:
        return next(name for number in numbers if (name := f"{stem}_{number}") not in taken)

    met: dict[ir.Value, None] = {}
    for each in scopes.graphs(model):
        each.name, each.doc_string = numbered("graph"), None
        for node in each:
            node.name = numbered(node.op_type)
        used = (value for node in each for value in [*node.inputs, *node.outputs] if value is not None and value.name)
        met |= dict.fromkeys([*each.inputs, *used, *each.outputs])
    owners = {value: each for each, values in held.items() for value in values}
    for value in met:
        if value not in public:
            value.name = numbered("weight" if value in owners else "value")
        if value in owners:
            owners[value].register_initializer(value)
    imports = sorted(model.opset_imports.items())
    model.opset_imports.clear()
    model.opset_imports.update(imports)


def _natural(value: ir.Value) -> str:
    """Puts output_2 before output_10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(value.name))


def _order_nodes(graph: ir.Graph) -> None:
    """Depth first from the outputs. Nodes that no output needs are dropped."""

    def sources(values: Iterable[ir.Value]) -> list[ir.Node]:
        return [node for value in values if (node := value.producer()) is not None and node.graph is graph]

    for node in graph:
        for _, body in scopes.bodies(node):
            _order_nodes(body)
    ordered = post_order(sources(graph.outputs), lambda node: sources(scopes.reads(node)))
    graph.remove(list(graph))
    graph.extend(ordered)
