"""The one walker over a model's graph, its nested bodies and its functions."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import onnx
import onnx_ir as ir

Root = ir.Model | ir.Graph | ir.Function
_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def bodies(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    """The graphs in a node's attributes, each with its label: `body`, `then_branch`, or `cases[2]` in a list."""
    for attribute in node.attributes.data.values():
        if attribute.type == _GRAPH and not attribute.is_ref():
            yield attribute.name, attribute.value
        elif attribute.type == _GRAPHS and not attribute.is_ref():
            yield from ((f"{attribute.name}[{place}]", graph) for place, graph in enumerate(attribute.value))


def bodies_in(attribute: onnx.AttributeProto) -> Iterable[onnx.GraphProto]:
    """The same for a serialized attribute, before a model is loaded or after it is serialized."""
    return [attribute.g] if attribute.HasField("g") else attribute.graphs


def nodes(root: Root | Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Every node at any depth, each before those in its bodies. A model's functions come after its graph."""
    tops = [root.graph, *root.functions.values()] if isinstance(root, ir.Model) else [root]
    for top in tops:
        for node in top:
            yield node
            if node.attributes.data:
                for _, body in bodies(node):
                    yield from nodes(body)


def nodes_inside(owners: Iterable[ir.Node]) -> set[ir.Node]:
    """Those in the bodies of these nodes, at any depth."""
    return {node for owner in owners for _, body in bodies(owner) for node in nodes(body)}


def graphs(root: Root) -> Iterator[ir.Graph]:
    """Every graph at any depth, the root's own included, outer ones first."""
    tops: list[ir.Graph | ir.Function] = (
        [root.graph, *root.functions.values()] if isinstance(root, ir.Model) else [root]
    )
    for top in tops:
        yield top.graph if isinstance(top, ir.Function) else top
        for node in nodes(top):
            if node.attributes.data:
                yield from (body for _, body in bodies(node))


def defined(graph: ir.Graph) -> list[ir.Value]:
    """The values that this graph itself defines: inputs, initializers and its nodes' named outputs."""
    outputs = (value for node in graph for value in node.outputs if value.name)
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs]))


def values(root: Root) -> Iterator[ir.Value]:
    """Every value that is defined at any depth."""
    return (value for graph in graphs(root) for value in defined(graph))


def captured(graph: ir.Graph) -> list[ir.Value]:
    """The values of outer scopes that a body, or a body within it, reads or returns, in order of first use."""
    own = set(defined(graph))
    used = [*(value for node in graph for value in reads(node)), *graph.outputs]
    return [value for value in dict.fromkeys(used) if value not in own]


def reads(node: ir.Node) -> list[ir.Value]:
    """All that a node depends on: its inputs, and what its bodies capture."""
    read = dict.fromkeys(node.inputs)
    if node.attributes.data:
        read.update((value, None) for _, body in bodies(node) for value in captured(body))
    return [value for value in read if value is not None]


def downstream(
    order: Iterable[ir.Node],
    start: Iterable[ir.Value],
    passes: Callable[[ir.Node, set[ir.Value]], bool] = lambda *_: True,
) -> set[ir.Value]:
    """These values, and all that follow from them in some sorted nodes and their bodies, through nodes that pass.

    A node with a body follows from that body's outputs. The inputs of a body follow from nothing.
    `passes` is asked of each node that reads a value reached so far, and gets those.
    """
    reached = set(start)

    def visit(sorted_nodes: Iterable[ir.Node]) -> None:
        for node in sorted_nodes:
            read = list(node.inputs)
            for _, body in bodies(node):
                visit(body)
                read.extend(body.outputs)
            if not reached.isdisjoint(read) and passes(node, reached):
                reached.update(node.outputs)

    if reached:
        visit(order)
    return reached


def outputs_following(graph: ir.Graph, is_source: Callable[[ir.Node], bool]) -> set[str]:
    """The names of a sorted graph's outputs that depend on such a node, at any depth."""
    reached = downstream(graph, (value for node in nodes(graph) if is_source(node) for value in node.outputs))
    return {str(value.name) for value in graph.outputs if value in reached}


def taken_names(root: Root) -> set[str]:
    """The names of all nodes and values, for a Builder to avoid."""
    names = {value.name for value in values(root)}
    for node in nodes(root):
        names.update([node.name, *(value.name for value in node.inputs if value is not None)])
    return {name for name in names if name}


def nested(model: ir.Model) -> Iterator[tuple[ir.Graph, ir.Node, Mapping[str | None, ir.Value]]]:
    """Every body with its node, and the outer values that are defined before that node, by name.

    The mapping holds only until the next body is asked for.
    """

    def walk(graph: ir.Graph, outer: ChainMap[str | None, ir.Value]) -> Iterator[Any]:
        visible = outer.new_child({value.name: value for value in [*graph.inputs, *graph.initializers.values()]})
        for node in graph:
            for _, body in bodies(node):
                yield body, node, visible
                yield from walk(body, visible)
            visible.update((value.name, value) for value in node.outputs if value.name)

    for top in [model.graph, *(function.graph for function in model.functions.values())]:
        yield from walk(top, ChainMap())


def bound_by_name(nodes: Iterable[ir.Node]) -> set[ir.Value]:
    """The inputs and outputs of the bodies of custom ops, such as BeamSearch, whose kernels look for their names."""
    held = (body for node in nodes if node.domain for _, body in bodies(node))
    return {value for body in held for value in [*body.inputs, *body.outputs]}


def is_used(value: ir.Value) -> bool:
    """Whether a node reads it, or its graph returns it."""
    return bool(value.uses()) or value.is_graph_output()


def is_read_once(value: ir.Value) -> bool:
    """Whether one input of one node is all that needs it."""
    return len(value.uses()) == 1 and not value.is_graph_output()


def is_undefined(value: ir.Value) -> bool:
    """Whether a value that is read or returned is no input, initializer or node's output."""
    return value.producer() is None and not value.is_graph_input() and not value.is_initializer()


def nodes_in_proto(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Every node of a message, at any depth and in its functions too."""
    for top in [proto.graph.node, *(function.node for function in proto.functions)]:
        yield from with_nested_protos(top)


def graphs_in_proto(proto: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    yield proto.graph
    yield from proto.functions
    yield from (body for node in nodes_in_proto(proto) for item in node.attribute for body in bodies_in(item))


def with_nested_protos(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in bodies_in(attribute):
                yield from with_nested_protos(graph.node)


def tensors_in_proto(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The initializers and tensor attributes at any depth. The main graph's initializers come first."""
    yield from proto.graph.initializer
    for node in nodes_in_proto(proto):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            for graph in bodies_in(attribute):
                yield from graph.initializer
