"""Puts the branch that is always taken in place of an If."""

from collections.abc import Collection, Iterable

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.copying import Copier
from onnxferry.graph.editing import drop_unused, replace_node
from onnxferry.graph.origins import origin_path
from onnxferry.rewrites.context import RewriteContext, restart


def fixed_conditions(nodes: Iterable[ir.Node], analysis: Analysis) -> dict[ir.Node, bool]:
    """The Ifs among these whose condition follows from constants and fixed sizes."""
    ifs = (node for node in nodes if node.op_identifier()[:2] == ("", "If") and node not in analysis.problems)
    return {node: bool(taken) for node in ifs if (taken := analysis.scalar(node.inputs[0])) is not None}


def fold_ifs(context: RewriteContext) -> bool:
    """Puts the branch that is taken in place of the If."""
    inlined = context.inline()
    b, folded = context.builder(), []
    while True:
        with context.analysed() as analysis:
            known = fixed_conditions(scopes.nodes(context.model.graph), analysis)
        for node in outermost(known):
            branch = node.attributes["then_branch" if known[node] else "else_branch"].as_graph()
            drop_unused(replace_node(node, b, copy_body(branch, [], restart(b, node))))
            folded.append(origin_path(node))
        if not known:
            break
    return context.note("Ifs whose condition is fixed replaced by their branch", folded) or inlined


def outermost(nodes: Collection[ir.Node]) -> list[ir.Node]:
    """Those to replace by their bodies now. An inner one is copied with its outer one, and waits for the next round."""
    inner = scopes.nodes_inside(nodes)
    return [node for node in nodes if node not in inner]


def copy_body(body: ir.Graph, inputs: list[ir.Value], b: Builder) -> list[ir.Value]:
    """Adds a copy of a body's nodes and weights to a builder, on these inputs, and returns its outputs."""
    values: dict[ir.Value, ir.Value | None] = {value: value for value in scopes.captured(body)}
    copier = Copier(values | dict(zip(body.inputs, inputs, strict=True)), lambda name: b.fresh_name(b.prefix + name))
    b.constants += [made for value in body.initializers.values() if (made := copier.value(value)) is not None]
    b.nodes += copier.nodes(body)
    return [made for value in body.outputs if (made := copier.value(value)) is not None]
