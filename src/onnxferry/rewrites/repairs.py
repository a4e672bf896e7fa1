"""Repairs of a model's form. None changes what it computes."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxferry.analysis.forms import LBANN_ATTRIBUTES
from onnxferry.errors import counted
from onnxferry.graph import scopes
from onnxferry.graph.editing import sort_nodes
from onnxferry.graph.origins import inherit_origin
from onnxferry.graph.schemas import is_standard
from onnxferry.opsets.moving import raise_ir_version
from onnxferry.rewrites.context import RewriteContext, name_of

_NODE_METADATA_SINCE = 10


def sort(context: RewriteContext) -> bool:
    """Sorts the nodes."""
    if modified := sort_nodes(context.model):
        context.changes.append("nodes sorted")
    return modified


def rename_shadows(context: RewriteContext) -> bool:
    """Renames the inner value."""
    b, renamed = context.builder(), []
    for body, _, outer in scopes.nested(context.model):
        for value in scopes.defined(body):
            if value.name in outer:
                old, value.name = value.name, b.fresh_name(str(value.name))
                renamed.append(f"{old} to {value.name}")
    return context.note("shadowing names changed", renamed)


def return_through_identity(context: RewriteContext) -> bool:
    """Adds an Identity node."""
    b, returned = context.builder(), []
    for body, owner, outer in scopes.nested(context.model):
        for place, value in enumerate(list(body.outputs)):
            if scopes.is_undefined(value) and value.name in outer:
                node = b.node("Identity", [outer[value.name]])
                node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
                body.append(node)
                inherit_origin([node], owner)
                body.outputs[place] = node.outputs[0]
                returned.append(value.name)
    return context.note("outer values returned through Identity", returned)


def nodes_named_twice(model: ir.Model) -> Iterator[ir.Node]:
    for graph in scopes.graphs(model.graph):
        seen = set()
        for node in graph:
            if node.name and node.name in seen:
                yield node
            seen.add(node.name)


def rename_nodes(context: RewriteContext) -> bool:
    """Renames the later node."""
    b, nodes = context.builder(), list(nodes_named_twice(context.model))
    for node in nodes:
        node.name = b.fresh_name(str(node.name))
    return context.note("nodes whose names were taken, now", map(name_of, nodes))


def drop_data_keys(context: RewriteContext) -> bool:
    """Writes the weights anew, without the keys that a runtime refuses."""
    # Loading has dropped them already.
    context.changes.append("unknown keys of external data dropped")
    return True


def drop_placements(context: RewriteContext, source: ir.Model) -> None:
    """A plan that spreads the nodes over devices does not fit them once they are rewritten."""
    if source.device_configurations or any(node.device_configurations for node in scopes.nodes(source)):
        context.warnings.append(
            "the model's configurations for several devices are dropped. No result depends on them."
        )
        for holder in [context.model, *scopes.nodes(context.model)]:
            holder.device_configurations = ()  # type: ignore[attr-defined]


def name_graphs(context: RewriteContext) -> bool:
    """Names the graph."""
    unnamed = [
        graph
        for graph in [context.model.graph, *(body for body, _, _ in scopes.nested(context.model))]
        if not graph.name
    ]
    for graph in unnamed:
        graph.name = "main" if graph is context.model.graph else "body"
    if unnamed:
        context.changes.append(f"{counted(len(unnamed), 'graph')} named")
    return bool(unnamed)


def lbann_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, list[str]]]:
    for node in scopes.nodes(model):
        names = [name for name in LBANN_ATTRIBUTES if name in node.attributes]
        if names and is_standard(node):
            yield node, names


def move_lbann_attributes(context: RewriteContext) -> bool:
    """Moves the attributes to the node's metadata."""
    found = list(lbann_attributes(context.model))
    for node, names in found:
        node.metadata_props.update({name: str(node.attributes.pop(name).value) for name in names})
    context.note("LBANN's attributes moved to metadata", (name_of(node) for node, _ in found))
    if found and context.model.ir_version < _NODE_METADATA_SINCE:
        context.changes.append(
            f"IR version raised from {context.model.ir_version} to {_NODE_METADATA_SINCE}, for that metadata"
        )
        raise_ir_version(context.model, _NODE_METADATA_SINCE)
    return bool(found)
