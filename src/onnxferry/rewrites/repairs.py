"""Repairs of a model's form. None changes what it computes."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxferry.errors import counted
from onnxferry.graph import scopes
from onnxferry.graph.editing import return_copy, sort_nodes
from onnxferry.graph.exported_names import LBANN_ATTRIBUTES
from onnxferry.graph.ir_versions import NODE_METADATA
from onnxferry.graph.origins import origin_path
from onnxferry.graph.schemas import is_standard
from onnxferry.opsets.moving import raise_ir_version
from onnxferry.rewrites.context import RewriteContext
from onnxferry.rewrites.declarations import is_in_signature


def sort(context: RewriteContext) -> bool:
    """Sorts the nodes."""
    if modified := sort_nodes(context.model):
        context.changes.append("nodes sorted")
    return modified


def shadows(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Value, ir.Value]]:
    """Each node whose body defines the name of an outer value, with the inner and the outer value."""
    for body, owner, outer in scopes.nested(model):
        # A custom op may demand the names of its body's inputs, and onnx's checker lets those pass.
        demanded = set(body.inputs) & scopes.bound_by_name([owner])
        for value in scopes.defined(body):
            if value.name in outer and value not in demanded:
                yield owner, value, outer[value.name]


def rename_shadows(context: RewriteContext) -> bool:
    """Renames the inner value, or the outer one if a custom op needs the inner name."""
    b, renamed = context.builder(), []
    for owner, inner, outer in shadows(context.model):
        value = outer if inner in scopes.bound_by_name([owner]) and not is_in_signature(context.model, outer) else inner
        old, value.name = value.name, b.fresh_name(str(value.name))
        renamed.append(f"{old} to {value.name}")
    return context.note("shadowing names changed", renamed)


def undefined_results(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Graph, int, ir.Value | None]]:
    """The places at which a node's body returns a name that it does not define, with the outer value of that name."""
    for body, owner, outer in scopes.nested(model):
        for place, value in enumerate(list(body.outputs)):
            if scopes.is_undefined(value):
                yield owner, body, place, outer.get(value.name)


def return_through_identity(context: RewriteContext) -> bool:
    """Adds an Identity node."""
    b, returned = context.builder(), []
    for owner, body, place, outer in undefined_results(context.model):
        if outer is not None:
            declared = body.outputs[place]
            copy = return_copy(b, owner, body, place, outer)
            copy.type, copy.shape = declared.type, declared.shape
            returned.append(outer.name)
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
    return context.note("nodes whose names were taken, now", map(origin_path, nodes))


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


def unnamed_graphs(model: ir.Model) -> list[tuple[ir.Node | None, ir.Graph]]:
    """Each after the node that holds it, if it is a body."""
    graphs = [(None, model.graph), *((owner, body) for body, owner, _ in scopes.nested(model))]
    return [(owner, graph) for owner, graph in graphs if not graph.name]


def name_graphs(context: RewriteContext) -> bool:
    """Names the graph."""
    unnamed = unnamed_graphs(context.model)
    for owner, graph in unnamed:
        graph.name = "main" if owner is None else "body"
    if unnamed:
        context.changes.append(f"{counted(len(unnamed), 'graph')} named")
    return bool(unnamed)


def lbann_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, list[str]]]:
    for node in scopes.nodes(model):
        names = [name for name in LBANN_ATTRIBUTES if name in node.attributes]
        if names and is_standard(node):
            yield node, names


def lbann_attributes_to_metadata(model: ir.Model) -> list[ir.Node]:
    """Returns the nodes that had any."""
    found = list(lbann_attributes(model))
    for node, names in found:
        node.metadata_props.update({name: str(node.attributes.pop(name).value) for name in names})
    return [node for node, _ in found]


def move_lbann_attributes(context: RewriteContext) -> bool:
    """Moves the attributes to the node's metadata."""
    found = lbann_attributes_to_metadata(context.model)
    context.note("LBANN's attributes moved to metadata", map(origin_path, found))
    if found and context.model.ir_version < NODE_METADATA:
        context.changes.append(
            f"IR version raised from {context.model.ir_version} to {NODE_METADATA}, for that metadata"
        )
        raise_ir_version(context.model, NODE_METADATA)
    return bool(found)
