"""Writes a standard op in terms of others: by a formula of ours, or by the function that the standard gives it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxferry.errors import UnsupportedError, counted
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.editing import drop_imports, drop_unused_constants, replace_node
from onnxferry.graph.functions import inline_call
from onnxferry.graph.schemas import has_function, opset_of, qualified
from onnxferry.ops.body import OLDEST_OPSET, NewerOpsetNeededError
from onnxferry.ops.definition import FormError
from onnxferry.ops.replacing import replace_by_body
from onnxferry.opsets.moving import raise_opset
from onnxferry.opsets.standard_functions import standard_function
from onnxferry.rewrites.context import RewriteContext, restart
from onnxferry.rewrites.formulas import FORMULAS, BodyFormula, Formula, relu_as_max


def has_equivalent(node: ir.Node, opset: int) -> bool:
    formula = None if node.domain else FORMULAS.get(node.op_type)
    return bool(formula and formula.applies(node)) or has_function(node.op_type, opset, node.domain)


def replace_ops(context: RewriteContext) -> bool:
    """Writes the op in terms of other standard ops."""
    inlined = context.inline()
    marked = {node.op_type for node in scopes.nodes(context.model.graph) if context.is_marked(node)}
    if any(isinstance(FORMULAS.get(op_type), BodyFormula) for op_type in marked):
        inlined |= raise_for_bodies(context)
    replacer = Replacer(context)
    with context.analysed() as analysis:
        for node in context.marked():
            replacer.replace(node, analysis.opsets[node] or 1)
    return replacer.finish() or inlined


def raise_for_bodies(context: RewriteContext) -> bool:
    """Raises the opset to the first that a `Body` is written for."""
    old = opset_of(context.model)
    if raised := raise_opset(context.model, OLDEST_OPSET, context.infer):
        context.changes.append(f"opset raised from {old} to {OLDEST_OPSET}")
    return raised


def dodge_optimizer(context: RewriteContext) -> bool:
    """Puts equal ops in place of the nodes, which the optimizer leaves alone."""
    inlined = context.inline()
    replacer = Replacer(context)
    with context.analysed() as analysis:
        for node in context.marked():
            group = [*node.predecessors(), node]
            if relus := [each for each in group if each.op_type == "Relu" and not each.domain and each.graph]:
                replacer.apply(relus[0], relu_as_max)
            else:
                any(replacer.replace(each, analysis.opsets.get(each) or 1) for each in reversed(group) if each.graph)
    return replacer.finish() or inlined


class Replacer:
    """Replaces typed nodes of the context's graph, and lists what it did."""

    def __init__(self, context: RewriteContext) -> None:
        self._context = context
        self._taken = scopes.taken_names(context.model)
        self._b, self._body_for = Builder(self._taken), context.body_builders(self._taken)
        self._done = Counter[str]()

    def replace(self, node: ir.Node, opset: int) -> bool:
        """Returns whether the node had an equivalent. `opset` is the version of its domain."""
        formula = None if node.domain else FORMULAS.get(node.op_type)
        if formula is not None and formula.applies(node):
            return self.apply(node, formula)
        if not has_equivalent(node, opset):
            return False
        try:
            function = standard_function(node, opset)
        except UnsupportedError:
            return False
        model = self._context.model
        if function.opset_imports.get("", 0) > (opset_of(model) or math.inf):
            return False
        self._done[qualified(node.domain, node.op_type)] += 1
        inline_call(model, node, function, self._taken)
        if node.domain:
            drop_imports(model, [node.domain])
        return True

    def apply(self, node: ir.Node, formula: Formula | BodyFormula) -> bool:
        if node.graph is None or any(value is not None and value.dtype is None for value in node.inputs):
            return False
        if isinstance(formula, Formula):
            b = restart(self._b, node)
            drop_unused_constants(replace_node(node, b, formula.build(b, node)))
        elif not self.try_body(node, formula.build):
            return False
        self._done[node.op_type] += 1
        return True

    def try_body(
        self,
        node: ir.Node,
        build: Callable[..., ir.Value | Sequence[ir.Value]],
        accepts: Callable[[ir.Node], object] = lambda new: True,
    ) -> bool:
        """Replaces the node by what `build` makes of it, if that suits its form, the opset and `accepts`."""
        b = self._body_for(node)

        def accepted() -> ir.Value | Sequence[ir.Value]:
            b.require(OLDEST_OPSET)
            made = build(b, node, *node.inputs)
            if not all(map(accepts, b.nodes)):
                raise FormError("its other form is not accepted either.")
            return made

        try:
            replace_by_body(node, b, accepted)
        except (FormError, NewerOpsetNeededError):
            return False
        return True

    def finish(self) -> bool:
        """Brings the new nodes to the model's opset and lists them. Returns whether there are any."""
        context = self._context
        if self._done and (opset := opset_of(context.model)):
            context.move_nodes(opset)
        for name, count in self._done.items():
            context.changes.append(f"{name}: {counted(count, 'node')} written in other standard ops")
        return bool(self._done)
