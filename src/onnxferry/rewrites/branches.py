"""Puts the branch that is always taken in place of an If."""

import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.copying import Copier
from onnxferry.graph.editing import drop_unused, hold_constants, replace_node
from onnxferry.rewrites.context import RewriteContext, name_of, restart


def fold_ifs(context: RewriteContext) -> bool:
    """Puts the branch that is taken in place of the If."""
    inlined = context.inline()
    b, folded = context.builder(), []
    while True:
        with context.analysed() as analysis:
            ifs = [node for node in scopes.nodes(context.model.graph) if node.op_identifier()[:2] == ("", "If")]
            known = {
                node: taken
                for node in ifs
                if node not in analysis.problems and (taken := analysis.scalar(node.inputs[0])) is not None
            }
        inner = {each for node in known for _, body in scopes.bodies(node) for each in scopes.nodes(body)}
        for node in [node for node in known if node not in inner]:
            graph, reads = node.graph, scopes.reads(node)
            assert graph is not None
            branch = node.attributes["then_branch" if known[node] else "else_branch"].as_graph()
            replace_node(node, b, copy_body(branch, [], restart(b, node)))
            hold_constants(graph, b.constants)
            drop_unused(reads)
            folded.append(name_of(node))
        if not known:
            break
    return context.note("Ifs whose condition is fixed replaced by their branch", folded) or inlined


def copy_body(body: ir.Graph, inputs: list[ir.Value], b: Builder) -> list[ir.Value]:
    """Adds a copy of a body's nodes and weights to a builder, on these inputs, and returns its outputs."""
    values: dict[ir.Value, ir.Value | None] = {value: value for value in scopes.captured(body)}
    copier = Copier(values | dict(zip(body.inputs, inputs, strict=True)), lambda name: b.fresh_name(b.prefix + name))
    b.constants += [made for value in body.initializers.values() if (made := copier.value(value)) is not None]
    b.nodes += copier.nodes(body)
    return [made for value in body.outputs if (made := copier.value(value)) is not None]
