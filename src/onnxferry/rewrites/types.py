"""Rewrites the nodes that the target lacks for their types. The model's inputs and outputs keep their types.

A node is computed in another type where that is exact, or else written in other ops that the target has for its type.
Only with --allow-lossy is it computed in a type that loses digits. The nodes between those that change their type may
change too, and a minimum cut tells which of them save casts.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.types import type_name
from onnxferry.errors import UnsupportedError, counted, listed
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.diagnostics import Diagnostic, format_refusal
from onnxferry.graph.labels import label
from onnxferry.graph.number_types import is_exact
from onnxferry.graph.op_families import TOTALS
from onnxferry.graph.origins import origin_path
from onnxferry.graph.schemas import opset_of
from onnxferry.ops.body import OLDEST_OPSET
from onnxferry.rewrites.context import RewriteContext
from onnxferry.rewrites.equivalents import Replacer, raise_for_bodies
from onnxferry.rewrites.exact_forms import exact_form
from onnxferry.rewrites.min_cut import SINK, SOURCE, source_side
from onnxferry.rewrites.ranges import Ranges, may_be_empty, whole_numbers_of
from onnxferry.rewrites.retyping import Retyper
from onnxferry.rewrites.type_plans import (
    Plan,
    ignores_sign,
    is_selecting,
    is_taken,
    may_change,
    misfit,
    plans_for,
    slots_of,
    stays_changed,
)

ALLOW_LOSSY = "If that does no harm, give --allow-lossy."
_Change = tuple[ir.DataType, ir.DataType]


def convert_types(context: RewriteContext) -> bool:
    """Computes the node exactly, in another type or by other ops, or else in a narrower type with --allow-lossy."""
    modified = context.inline()
    # Other types wait for the next round, since the casts for all of them are placed together.
    if _write_exact_forms(context):
        return True
    opset = opset_of(context.model) or 1
    with context.analysed() as analysis:
        planner = _Planner(context, analysis)
        plans, losses = {}, {}
        for node in planner.lacking():
            if plan := planner.exact_plan(node):
                plans[node] = plan
            elif plan := planner.lossy_plan(node):
                plans[node], losses[node] = plan, str(planner.loss(node, plan))
        _admit(context, losses, plans)
        for change in dict.fromkeys((slot.dtype, new) for plan in plans.values() for slot, new in plan.items()):
            plans.update(
                _cheaper_changed(context, [node for node in planner.nodes if node not in plans], plans, change)
            )
        retyper = Retyper(context, opset)
        casts = retyper.apply(plans)
    retyper.restore_names()
    _report(context, plans, casts)
    return modified or bool(plans)


def _write_exact_forms(context: RewriteContext) -> bool:
    """For the nodes that no other type computes exactly: a form of ours, or else the standard's function."""
    opset, replacer, written = opset_of(context.model) or 1, Replacer(context), Counter[str]()
    with context.analysed() as analysis:
        planner = _Planner(context, analysis)
        stuck = [node for node in planner.lacking() if not planner.exact_plan(node)]
        is_too_old = opset < OLDEST_OPSET and any(map(exact_form, stuck))
        if not is_too_old:
            for node in stuck:
                if (form := exact_form(node)) and replacer.try_body(node, form, planner.is_exactly_computable):
                    written[node.op_type] += 1
                else:
                    replacer.replace(node, opset)
    if is_too_old:
        raise_for_bodies(context)
        _write_exact_forms(context)
    for op_type, count in written.items():
        context.changes.append(f"{op_type}: {counted(count, 'node')} written in ops that the target has for that type")
    return replacer.finish() or bool(written) or is_too_old


class _Planner:
    def __init__(self, context: RewriteContext, analysis: Analysis) -> None:
        self._context, self._opset, self._ranges = context, opset_of(context.model) or 1, Ranges(analysis)
        self.nodes = [n for n in scopes.nodes(context.model.graph) if not n.domain and n not in analysis.problems]

    def lacking(self) -> list[ir.Node]:
        target, opset = self._context.target, self._opset
        return [n for n in self.nodes if target.has_op("", n.op_type, opset) and not target.takes(n, opset)]

    def exact_plan(self, node: ir.Node) -> Plan | None:
        return next((plan for plan in self._plans(node) if self.loss(node, plan) is None), None)

    def lossy_plan(self, node: ir.Node) -> Plan | None:
        context, obstacle = self._context, None
        for plan in self._plans(node):
            if (cause := misfit(node, plan)) is None:
                return plan
            obstacle = obstacle or cause
        if obstacle:
            raise UnsupportedError(
                f"{label(context.model)}: {context.target.title} has {node.op_type} only in other "
                f"types than {origin_path(node)} has, and {obstacle}. Change that constant, or the model around it."
            )
        return None

    def loss(self, node: ir.Node, plan: Plan) -> str | None:
        """How the node's result may differ under this plan. None if it cannot."""
        for slot, new in plan.items():
            old, change = slot.dtype, f"computing {type_name(slot.dtype)} in {type_name(new)}"
            if slot.writes and new.is_integer() and node.op_type in TOTALS and self._context.target.reduces_in_floats:
                total = self._ranges.proven(slot.value)
                if total is None or not all(
                    total.is_within(whole_numbers_of(each)) for each in (new, ir.DataType.DOUBLE)
                ):
                    return f"{change} gets a large result wrong"
            if node.op_type in ("EyeLike", "Shape", "Size") or ignores_sign(node, old, new):
                continue
            if old.is_floating_point():
                if not is_exact(old, new):
                    return f"{change} loses precision"
            elif not self._ranges.of(slot.value).is_within(held := whole_numbers_of(new)):
                return f"{change} gets numbers beyond {held.high:,} wrong"
            elif (
                slot.writes and new.is_floating_point() and not (is_selecting(node) or self._ranges.proven(slot.value))
            ):
                return f"{change} does not wrap a result that is out of range"
        return "another type gives another result for an empty input" if _differs_if_empty(node, plan) else None

    def is_exactly_computable(self, node: ir.Node) -> bool:
        """Whether the target takes the node as it is, or in a type that is exact."""
        return self._context.target.takes(node, self._opset) or bool(self.exact_plan(node))

    def _plans(self, node: ir.Node) -> Iterator[Plan]:
        context, opset = self._context, self._opset
        for plan in plans_for(node, opset, context.target.rounds_doubles):
            if is_taken(context.target, node, opset, plan) and all(
                _can_cast(context, opset, slot.dtype, new) for slot, new in plan.items()
            ):
                yield plan


def _differs_if_empty(node: ir.Node, plan: Plan) -> bool:
    """The largest or least of no whole numbers is the limit of their type."""
    if node.op_type not in ("ReduceMax", "ReduceMin") or all(slot.dtype.is_floating_point() for slot in plan):
        return False
    return may_be_empty(node.inputs[0])


def _admit(context: RewriteContext, losses: Mapping[ir.Node, str], plans: Mapping[ir.Node, Plan]) -> None:
    """Refuses these losses, or if they are allowed, tells the user and the proof."""
    if losses and not context.allow_lossy:
        heading = f"{label(context.model)} cannot be adapted to {context.target.name} exactly:"
        cause = f"{context.target.title} lacks it for this type, and"
        items = [Diagnostic(node, f"{cause} {loss}.", fix=ALLOW_LOSSY) for node, loss in losses.items()]
        raise UnsupportedError(format_refusal(heading, items))
    places = defaultdict(list)
    for node, loss in losses.items():
        places[loss].append(origin_path(node))
        for new in plans[node].values():
            context.narrow_to(new)
    context.warnings += [f"at {listed(names, 4)}, {loss}." for loss, names in places.items()]


def _can_cast(context: RewriteContext, opset: int, old: ir.DataType, new: ir.DataType) -> bool:
    def cast(source: ir.DataType, to: ir.DataType) -> bool:
        node = ir.Node("", "Cast", [ir.Value(name="x")], [ir.AttrInt64("to", int(to))], outputs=[ir.Value(name="y")])
        return context.target.takes(node, opset, [source], [to])

    return cast(old, new) and cast(new, old)


def _cheaper_changed(
    context: RewriteContext, free: list[ir.Node], plans: Mapping[ir.Node, Plan], change: _Change
) -> dict[ir.Node, Plan]:
    """Plans for those of the free nodes whose change saves casts."""
    old, new = change
    opset, optional = opset_of(context.model) or 1, {}
    for node in free if old.is_floating_point() or is_exact(old, new) else ():
        slots = [slot for slot in slots_of(node, opset) if slot.dtype == old]
        group = [slot for slot in slots if slot.variable == slots[-1].variable]
        harmless = not any(slot.writes for slot in group) or stays_changed(node, old, new)
        if group and harmless and may_change(node, opset, group, new):
            plan = dict.fromkeys(group, new)
            if is_taken(context.target, node, opset, plan) and not (
                misfit(node, plan) or _differs_if_empty(node, plan)
            ):
                optional[node] = plan
    sides: dict[tuple[object, str, int], Hashable] = {}
    for node, plan in [*plans.items(), *optional.items()]:
        for slot in (slot for slot, dtype in plan.items() if (slot.dtype, dtype) == change):
            fixed = SOURCE if not slot.writes or stays_changed(node, old, new) else SINK
            sides[node if slot.body is None else slot.body, slot.kind, slot.place] = node if node in optional else fixed
    groups = []
    for graph in scopes.graphs(context.model.graph):
        ends: dict[ir.Value, set[Hashable]] = defaultdict(set)
        for kind, values in (("body input", graph.inputs), ("body output", graph.outputs)):
            for place, value in enumerate(values):
                ends[value].add(sides.get((graph, kind, place), SINK))
        for value in scopes.defined(graph):
            if isinstance(value.type, ir.TensorType) and value.dtype == old and constant_tensor(value) is None:
                readers = {sides.get((use.node, "input", use.idx), SINK) for use in value.uses()}
                writer = (
                    {sides.get((value.producer(), "output", value.index() or 0), SINK)} if value.producer() else set()
                )
                groups.append(ends[value] | readers | writer)
    joined = source_side(groups)
    return {node: plan for node, plan in optional.items() if node in joined}


def _report(context: RewriteContext, plans: Mapping[ir.Node, Plan], casts: int) -> None:
    changed: dict[_Change, list[str]] = defaultdict(list)
    for node, plan in plans.items():
        for change in dict.fromkeys((slot.dtype, new) for slot, new in plan.items()):
            changed[change].append(origin_path(node))
    for (old, new), names in changed.items():
        what = f"{type_name(old)} computed in {type_name(new)}"
        context.changes.append(f"{what} at {counted(len(names), 'node')}: {listed(names, 4)}")
    if plans:
        context.changes.append(f"{counted(casts, 'Cast node')} added")
