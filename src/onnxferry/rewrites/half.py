"""Computes a model in float16, but for the nodes that would overflow or lose too much. Its signature stays."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.errors import OnnxferryError, counted, listed
from onnxferry.graph import scopes
from onnxferry.graph.constants import FREE_INITIALIZERS, constant_tensor
from onnxferry.graph.origins import origin_path
from onnxferry.opsets.moving import raise_ir_version
from onnxferry.proof.trial import Terms
from onnxferry.rewrites.context import RewriteContext
from onnxferry.rewrites.half_rules import nodes_to_keep
from onnxferry.rewrites.half_simulation import HalfSimulation, OutputDeviation
from onnxferry.rewrites.retyping import Retyper
from onnxferry.rewrites.type_plans import Plan, Slot, is_selecting, is_taken, may_change, slots_of

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
#: The error that is allowed, as a share of the largest value in each part of an output.
ALLOWED_ERROR = 0.01
# Other inputs give other values, so those that were seen must fit this many times over.
_HEADROOM = 4
# After this many runs, groups of nodes that lose too much are kept whole, and no longer searched.
_MOST_RUNS = 300


def convert_to_float16(context: RewriteContext, terms: Terms) -> None:
    """For a model that the target takes. `terms` tell the inputs to measure on."""
    context.inline(lambda node: True)
    raise_ir_version(context.model, FREE_INITIALIZERS)
    with context.analysed() as analysis, ExitStack() as stack:
        nodes = list(scopes.nodes(context.model.graph))
        plans = _plans(context, nodes, analysis)
        kept = {node: reason for node, reason in nodes_to_keep(nodes).items() if node in plans}
        plans = {node: plan for node, plan in plans.items() if node not in kept}
        halved: list[ir.Node] = []
        if plans:
            simulation = _observed(HalfSimulation(context.model, plans, context.registry, terms, stack))
            kept |= _overflowing(plans, simulation)
            allowed = ALLOWED_ERROR if terms.settings.rtol is None else terms.settings.rtol
            lossy, deviation = _search({n: plan for n, plan in plans.items() if n not in kept}, simulation, allowed)
            kept |= dict.fromkeys(lossy, "they lose too much")
            halved = _worth_halving({node: plan for node, plan in plans.items() if node not in kept})
        retyper = Retyper(context, context.model.opset_imports.get("", 1))
        casts = retyper.apply({node: plans[node] for node in halved})
    retyper.restore_names()
    if halved:
        context.narrow_to(_HALF)
        context.changes.append(
            f"float32 computed in float16 at {counted(len(halved), 'node')}, with {counted(casts, 'Cast')}"
        )
    else:
        context.warnings.append("no node can be computed in float16, so the model keeps its precision.")
    _report_kept(context, [(node, kept[node]) for node in nodes if node in kept])
    if halved:
        context.changes.append(_remaining_error(deviation, simulation))


def _plans(context: RewriteContext, nodes: Sequence[ir.Node], analysis: Analysis) -> dict[ir.Node, Plan]:
    """For each node that the standard and the target have in float16. What Loops carry stays in float32."""
    plans = {}
    for node in nodes:
        opset = analysis.opsets.get(node)
        if opset is None or node in analysis.problems or any(scopes.bodies(node)):
            continue
        slots = [slot for slot in (_all_slots(node) if node.domain else slots_of(node, opset)) if slot.dtype == _FLOAT]
        if slots and (node.domain or node.op_type == "Cast" or may_change(node, opset, slots, _HALF)):
            plan = dict.fromkeys(slots, _HALF)
            is_defined = not node.domain or context.registry.find(context.model, node) is not None
            if is_defined and not _has_texts(node) and is_taken(context.target, node, opset, plan):
                plans[node] = plan
    return plans


def _all_slots(node: ir.Node) -> list[Slot]:
    """The floats of a custom op change together, if it reads any."""
    reads = [Slot("input", place, v, v.dtype, "") for place, v in enumerate(node.inputs) if v and v.dtype == _FLOAT]
    writes = [Slot("output", place, v, v.dtype, "") for place, v in enumerate(node.outputs) if v.name and v.dtype]
    is_typed = len(writes) == sum(bool(value.name) for value in node.outputs)
    return [*reads, *writes] if reads and is_typed else []


def _has_texts(node: ir.Node) -> bool:
    return any(value is not None and value.dtype == ir.DataType.STRING for value in [*node.inputs, *node.outputs])


def _observed(simulation: HalfSimulation) -> HalfSimulation:
    try:
        simulation.observe()
    except OnnxferryError as error:
        raise type(error)(f"--precision must run the model, to find the nodes that need float32. {error}") from error
    return simulation


def _overflowing(plans: Mapping[ir.Node, Plan], simulation: HalfSimulation) -> dict[ir.Node, str]:
    kept = {}
    for node, plan in plans.items():
        if not simulation.has_run(node):
            kept[node] = "no input reached them"
        elif any(simulation.largest(slot.value) * _HEADROOM > float(_HALF.max) for slot in plan):
            kept[node] = "their values overflow float16, or come near that"
    return kept


def _search(
    plans: Mapping[ir.Node, Plan], simulation: HalfSimulation, allowed: float
) -> tuple[set[ir.Node], OutputDeviation]:
    """The nodes to keep in float32, and the error with the others in float16.

    The group of nodes that does the most harm on its own is cut in two, until it is one node. That is kept.
    """
    kept: set[ir.Node] = set()
    deviation, runs = simulation.error(set(_worth_halving(plans))), 0
    groups = [(0.0, runs, list(plans))]
    while groups and deviation.share > allowed:
        *_, group = heapq.heappop(groups)
        if len(group) > 1 and runs < _MOST_RUNS:
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                runs += 1
                heapq.heappush(groups, (-simulation.error(set(half)).share, runs, half))
        else:
            kept.update(group)
            deviation = simulation.error(set(_worth_halving({n: p for n, p in plans.items() if n not in kept})))
    return kept, deviation


def _worth_halving(plans: Mapping[ir.Node, Plan]) -> list[ir.Node]:
    """Leaves out the nodes that only move or inspect float32 values. In float16 they would round them for nothing."""
    halved, halves = [], set[ir.Value]()
    for node, plan in plans.items():
        computed = [slot.value for slot in plan if not slot.writes and constant_tensor(slot.value) is None]
        computes = any(slot.writes for slot in plan) and not is_selecting(node) and node.op_type != "Cast"
        if computes or not computed or not halves.isdisjoint(computed):
            halved.append(node)
            halves.update(slot.value for slot in plan if slot.writes)
    return halved


def _report_kept(context: RewriteContext, kept: Collection[tuple[ir.Node, str]]) -> None:
    paths = defaultdict(list)
    for node, reason in kept:
        paths[reason].append(origin_path(node))
    for reason, names in paths.items():
        context.changes.append(
            f"{counted(len(names), 'node')} kept in float32, as {reason}: {listed(dict.fromkeys(names), 4)}"
        )
    if defaults := [
        value.name for value in context.model.graph.inputs if value.is_initializer() and value.dtype == _FLOAT
    ]:
        context.warnings.append(
            f"weights that are inputs too stay in float32: {listed(defaults, 4)}. Give --fold-defaults to convert them."
        )


def _remaining_error(deviation: OutputDeviation, simulation: HalfSimulation) -> str:
    sets = {"given": simulation.given, "made-up": simulation.made_up}
    inputs = " and ".join(f"{counted(count, 'set')} of {kind} inputs" for kind, count in sets.items() if count)
    where = f", in {deviation.output}" if deviation.output else ""
    return f"remaining error with every float16 result rounded, on {inputs}: {deviation.share:.2%}{where}"
