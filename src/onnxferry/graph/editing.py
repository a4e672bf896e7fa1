"""Small edits that keep a graph whole."""

from collections.abc import Container, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxferry.errors import InputError
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.constants import fill_of
from onnxferry.graph.origins import inherit_origin, merge_values, origin_path
from onnxferry.graph.schemas import standard_schema
from onnxferry.graph.tensors import shared_copy

#: The attributes that set the type of an output.
TYPE_ATTRIBUTES = ("dtype", "output_datatype", "to")


def replace_node(node: ir.Node, b: Builder, outputs: Sequence[ir.Value | None]) -> list[ir.Value]:
    """Puts the builder's nodes in a node's place. `outputs` take over the names and users of the node's outputs.

    The new nodes inherit the node's origin and metadata. Returns what the node read, for `drop_unused`.
    """
    graph, read = node.graph, scopes.reads(node)
    assert graph is not None
    unclaimed = {value for made in b.nodes for value in made.outputs}
    for old, new in zip(node.outputs, outputs, strict=True):
        if not old.name or new is None:
            continue
        if new not in unclaimed:
            new = b.op("Identity", new)
        unclaimed.discard(new)
        new.name, new.doc_string = old.name, old.doc_string
        new.type = old.type or new.type
        new.shape = new.shape if old.shape is None else old.shape
        new.metadata_props.update(old.metadata_props)
        merge_values(new, old)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    for made in b.nodes:
        made.metadata_props.update({**node.metadata_props, **made.metadata_props})
    put_before(node, b)
    graph.remove(node)
    detach([node])
    return read


def put_before(node: ir.Node, b: Builder) -> None:
    """Inserts the builder's nodes, which inherit the node's origin, and its constants."""
    assert node.graph is not None
    inherit_origin(b.nodes, node)
    node.graph.insert_before(node, b.nodes)
    hold_constants(node.graph, b.constants)


def put_after(value: ir.Value, result: ir.Value, nodes: Sequence[ir.Node]) -> None:
    """Inserts the nodes that compute `result` from a value, whose name and other readers it takes over."""
    graph, own = put_at_source(value, nodes), set(nodes)
    for user, place in [use for use in value.uses() if use.node not in own]:
        user.replace_input_with(place, result)
    for place in [place for place, output in enumerate(graph.outputs) if output is value]:
        graph.outputs[place] = result
    value.name, result.name = result.name, value.name


def put_at_source(value: ir.Value, nodes: Sequence[ir.Node]) -> ir.Graph:
    """Inserts nodes right where a value is defined, and returns that graph."""
    node = value.producer()
    graph = value.graph if node is None else node.graph
    assert graph is not None
    if node is None:
        put_first(graph, nodes)
    else:
        graph.insert_after(node, nodes)
    return graph


def return_copy(b: Builder, owner: ir.Node, body: ir.Graph, place: int, value: ir.Value) -> ir.Value:
    """Has a body return the value through an Identity, since each of its outputs must be its own."""
    node = b.node("Identity", [value])
    body.append(node)
    inherit_origin([node], owner)
    body.outputs[place] = node.outputs[0]
    return node.outputs[0]


def put_first(graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
    if len(graph):
        graph.insert_before(graph[0], nodes)
    else:
        graph.extend(nodes)


def hold_constants(graph: ir.Graph, constants: Iterable[ir.Value]) -> None:
    """Makes initializers of those constants that are read and that no graph holds yet."""
    for value in constants:
        if value.uses() and not value.is_initializer():
            graph.register_initializer(value)


def constant_nodes(constants: Iterable[ir.Value]) -> list[ir.Node]:
    """Makes Constant nodes of those of a builder's constants that are read, as a function has no initializers."""
    nodes = []
    for value in constants:
        if value.uses() and value.const_value is not None:
            tensor, value.const_value = ir.AttrTensor("value", shared_copy(value.const_value)), None
            nodes.append(ir.Node("", "Constant", [], [tensor], outputs=[value], name=value.name))
    return nodes


def detach(nodes: Iterable[ir.Node]) -> None:
    """Makes nodes that are in no graph, and those in their bodies, stop counting as users of their inputs."""
    for node in scopes.nodes(nodes):
        for place in range(len(node.inputs)):
            node.replace_input_with(place, None)


def drop_unused_constants(values: Iterable[ir.Value | None]) -> None:
    """Removes those of these initializers and Constant nodes that nothing reads."""
    for value in values:
        if value is None or value.graph is None or scopes.is_used(value) or value.is_graph_input():
            continue
        producer = value.producer()
        if value.is_initializer():
            del value.graph.initializers[str(value.name)]
        elif producer is not None and producer.op_type == "Constant" and producer.graph is not None:
            producer.graph.remove(producer)


def drop_defaults(graph: ir.Graph, names: Iterable[str]) -> None:
    """Makes inputs of these that must be given."""
    for name in names:
        graph.initializers.pop(name).const_value = None


def fold_defaults(graph: ir.Graph, inputs: Iterable[ir.Value]) -> None:
    """Makes weights of these inputs, which have defaults."""
    folded = set(inputs)
    kept = [value for value in graph.inputs if value not in folded]
    graph.inputs.clear()
    graph.inputs.extend(kept)
    for value in folded:
        assert value.const_value is not None
        value.shape, value.dtype = ir.Shape(value.const_value.shape.numpy()), value.dtype or value.const_value.dtype


def state_result_type(node: ir.Node, opset: int) -> None:
    """Makes the attributes that set the type of a node's result say the type that this result has now."""
    schema, dtype = standard_schema(node.op_type, opset, node.domain), node.outputs[0].dtype
    if schema is None or dtype is None:
        return
    # Where one is left out it follows the input's type, which may have changed.
    for name in set(TYPE_ATTRIBUTES) & set(schema.attributes):
        node.attributes[name] = ir.AttrInt64(name, int(dtype))
    if (tensor := fill_of(node)) is not None:
        node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(tensor.numpy().astype(dtype.numpy())))


def late_reads(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Each node that is out of order, with the first value that it reads from itself or a later node."""
    later = set(graph)
    for node in graph:
        if late := [value for value in scopes.reads(node) if value.producer() in later]:
            yield node, late[0]
        later.remove(node)


def sort_nodes(model: ir.Model) -> bool:
    """Puts each node after those that it reads from. Returns whether any was out of order."""
    changed = False
    for graph in list(scopes.graphs(model)):
        if late := next(late_reads(graph), None):
            try:
                graph.sort()
            except ValueError as error:
                raise InputError(f"the graph has a cycle, at or after node {origin_path(late[0])!r}.") from error
            changed = True
    return changed


def drop_unused(values: Iterable[ir.Value | None]) -> None:
    """Removes what computes these values if nothing reads it, and so on for what that read."""
    pending = list(values)
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is None:
            drop_unused_constants([value])
        elif node.graph is not None and not any(map(scopes.is_used, node.outputs)):
            pending += scopes.reads(node)
            node.graph.remove(node)
            detach([node])


def unused_imports(model: ir.Model) -> list[str]:
    """Never the standard's own domain."""
    used = {"", *(node.domain for node in scopes.nodes(model)), *(f.domain for f in model.functions.values())}
    return [domain for domain in model.opset_imports if domain not in used]


def drop_imports(model: ir.Model, domains: Container[str]) -> list[str]:
    """Drops the imports of those of these domains that nothing uses, and returns them."""
    unused = [domain for domain in unused_imports(model) if domain in domains]
    for imports in [model.opset_imports, *(function.opset_imports for function in model.functions.values())]:
        for domain in unused:
            imports.pop(domain, None)
    return unused
