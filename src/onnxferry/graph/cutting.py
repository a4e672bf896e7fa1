"""Cuts nodes out of a model, as a model of their own."""

from collections.abc import Callable, Iterable, KeysView, Mapping, Sequence

import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.constants import FREE_INITIALIZERS
from onnxferry.graph.copying import Copier
from onnxferry.graph.names import UniqueNames
from onnxferry.graph.tensors import shared_copy


def upstream(
    outputs: Iterable[ir.Value], stops_at: Callable[[ir.Value], bool] = lambda value: False
) -> tuple[KeysView[ir.Node], list[ir.Value]]:
    """The nodes that compute these values, and the values at which the way back ends, each the nearest first."""
    nodes: dict[ir.Node, None] = {}
    border: dict[ir.Value, None] = {}
    pending = list(outputs)
    for value in pending:
        if (node := value.producer()) is None or stops_at(value):
            border[value] = None
        elif node not in nodes:
            nodes[node] = None
            pending += scopes.reads(node)
    return nodes.keys(), list(border)


def needed_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that a graph's outputs depend on, in its order. Converters pass over the others."""
    needed, _ = upstream(graph.outputs, lambda value: value.graph is not graph)
    return [node for node in graph if node in needed]


def submodel(
    source: ir.Model,
    nodes: Sequence[ir.Node],
    inputs: Sequence[ir.Value],
    weights: Mapping[ir.Value, ir.TensorProtocol | None],
    outputs: Sequence[ir.Value],
    name: str = "part",
) -> ir.Model:
    """A copy of sorted nodes that read nothing but each other, `inputs` and `weights`. An input may be a weight too."""
    copier = Copier()
    given = {value: own for value in [*inputs, *weights] if (own := copier.value(value)) is not None}
    copies = []
    for node in nodes:
        # A node may compute one of the inputs beside a value that is needed. That result goes unused.
        shadowed = {value: given[value] for value in node.outputs if value in given}
        for value in shadowed:
            del copier.values[value]
        copies += copier.nodes([node])
        copier.values.update(shadowed)
    graph = ir.Graph([], [], nodes=copies, opset_imports=dict(source.opset_imports), name=name)
    graph.inputs.extend(given[value] for value in inputs)
    _make_names_unique(list(given.values()), graph)
    for value, own in given.items():
        own.const_value = None
        if (tensor := weights.get(value)) is not None:
            own.const_value = shared_copy(tensor)
            own.const_value.name, own.type = own.name, ir.TensorType(tensor.dtype)
            if own.shape is None or not own.is_graph_input():
                own.shape = ir.Shape(tensor.shape.numpy())
            graph.register_initializer(own)
    graph.outputs.extend(own for value in outputs if (own := copier.value(value)) is not None)
    ir_version = max(source.ir_version, FREE_INITIALIZERS)
    return ir.Model(graph, ir_version=ir_version, functions=list(source.functions.values()), producer_name="onnxferry")


def forget_computed_shapes(nodes: Iterable[ir.Node]) -> None:
    """A runtime would rely on the shapes of the nodes' outputs. Those in bodies stay."""
    for node in nodes:
        for value in node.outputs:
            value.shape = None


def forget_untyped_shapes(model: ir.Model) -> None:
    """A file cannot hold a shape without a type."""
    for value in scopes.values(model):
        value.shape = value.shape if value.type else None


def _make_names_unique(given: list[ir.Value], graph: ir.Graph) -> None:
    """Values that were in different scopes are now in one. The inputs keep their names if they can."""
    names, used = UniqueNames(scopes.taken_names(graph)), set()
    for value in [*given, *(value for node in graph for value in node.outputs if value.name)]:
        if value.name in used:
            value.name = names.fresh(str(value.name))
        used.add(value.name)
