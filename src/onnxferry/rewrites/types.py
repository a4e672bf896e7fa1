"""Computes nodes in types that the target has, with the fewest casts. The model's inputs and outputs keep theirs.

The nodes that the target lacks must change. Those between them may, and a minimum cut tells which of those save casts.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.result import type_name
from onnxferry.errors import UnsupportedError, counted, listed
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.editing import drop_unused_constants
from onnxferry.graph.labels import label
from onnxferry.graph.origins import inherit_origin, mark_rewritten
from onnxferry.graph.schemas import opset_of, standard_schema
from onnxferry.rewrites.context import RewriteContext, name_of
from onnxferry.rewrites.equivalents import Replacer
from onnxferry.rewrites.min_cut import SINK, SOURCE, source_side
from onnxferry.rewrites.type_plans import (
    TYPE_ATTRIBUTES,
    Plan,
    Slot,
    caveat,
    is_exact,
    is_selecting,
    may_change,
    misfit,
    plans_for,
    slots_of,
)

_Change = tuple[ir.DataType, ir.DataType]


def convert_types(job: RewriteContext) -> bool:
    """Computes the node in a type that the target has, between casts."""
    inlined = job.inline()
    opset, replacer = opset_of(job.model) or 1, Replacer(job)
    with job.analysed() as facts:
        nodes = [n for n in scopes.nodes(job.model.graph) if not n.domain and n not in facts.problems]
        lacking = [n for n in nodes if job.target.has_op("", n.op_type, opset) and not job.target.takes(n, opset)]
        plans = {node: plan for node in lacking if (plan := _best_plan(job, node, opset))}
        needed = dict(plans)
        for change in dict.fromkeys((slot.dtype, new) for plan in needed.values() for slot, new in plan.items()):
            plans.update(_cheaper_changed(job, [node for node in nodes if node not in plans], plans, change))
        _warn_of_caveats(job, plans)
        casts = _Converter(job, opset).apply(plans)
        for node in lacking:
            if node not in plans:
                replacer.replace(node, opset)
    _report(job, plans, casts)
    return replacer.finish() or bool(plans) or inlined


def _best_plan(job: RewriteContext, node: ir.Node, opset: int) -> Plan | None:
    obstacle = None
    for plan in plans_for(node, opset, job.target.rounds_doubles):
        if _is_taken(job, node, opset, plan) and all(_can_cast(job, opset, s.dtype, new) for s, new in plan.items()):
            if (cause := misfit(node, plan)) is None:
                return plan
            obstacle = obstacle or cause
    if obstacle:
        raise UnsupportedError(
            f"{label(job.model)}: {job.target.title} has {node.op_type} only in other types than {name_of(node)} has, "
            f"and {obstacle}. Change that constant, or the model around it."
        )
    return None


def _is_taken(job: RewriteContext, node: ir.Node, opset: int, plan: Plan) -> bool:
    new = {(slot.kind, slot.place): dtype for slot, dtype in plan.items()}
    inputs = [new.get(("input", place), value and value.type) for place, value in enumerate(node.inputs)]
    outputs = [
        new.get(("output", place), value.type if value.name else None) for place, value in enumerate(node.outputs)
    ]
    return job.target.takes(node, opset, inputs, outputs)


def _can_cast(job: RewriteContext, opset: int, old: ir.DataType, new: ir.DataType) -> bool:
    def cast(source: ir.DataType, to: ir.DataType) -> bool:
        node = ir.Node("", "Cast", [ir.Value(name="x")], [ir.AttrInt64("to", int(to))], outputs=[ir.Value(name="y")])
        return job.target.takes(node, opset, [source], [to])

    return cast(old, new) and cast(new, old)


def _stays_changed(node: ir.Node, old: ir.DataType, new: ir.DataType) -> bool:
    """Whether the next node may read a result as it is. Whole numbers must first wrap as their own type does."""
    return old.is_floating_point() or is_selecting(node) or not is_exact(old, new)


def _cheaper_changed(
    job: RewriteContext, free: list[ir.Node], plans: Mapping[ir.Node, Plan], change: _Change
) -> dict[ir.Node, Plan]:
    """Plans for those of the free nodes whose change saves casts."""
    old, new = change
    opset, optional = opset_of(job.model) or 1, {}
    for node in free if old.is_floating_point() or is_exact(old, new) else ():
        slots = [slot for slot in slots_of(node, opset) if slot.dtype == old]
        group = [slot for slot in slots if slot.variable == slots[-1].variable]
        harmless = not any(slot.writes for slot in group) or _stays_changed(node, old, new)
        if group and harmless and may_change(node, opset, group, new):
            plan = dict.fromkeys(group, new)
            if _is_taken(job, node, opset, plan) and not (misfit(node, plan) or caveat(node, plan)):
                optional[node] = plan
    sides: dict[tuple[object, str, int], Hashable] = {}
    for node, plan in [*plans.items(), *optional.items()]:
        for slot in (slot for slot, dtype in plan.items() if (slot.dtype, dtype) == change):
            fixed = SOURCE if not slot.writes or _stays_changed(node, old, new) else SINK
            sides[node if slot.body is None else slot.body, slot.kind, slot.place] = node if node in optional else fixed
    groups = []
    for graph in scopes.graphs(job.model.graph):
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


class _Converter:
    def __init__(self, job: RewriteContext, opset: int) -> None:
        self._b, self._opset = job.builder(), opset
        #: What holds a value in another type.
        self._stand_ins: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
        self._casts: list[ir.Node] = []

    def apply(self, plans: Mapping[ir.Node, Plan]) -> int:
        """Returns the number of casts added."""
        for node, plan in plans.items():
            first = len(self._casts)
            for slot, new in plan.items():
                if slot.writes:
                    self._retype(node, slot, new)
            self._set_attributes(node)
            mark_rewritten(node)
            inherit_origin(self._casts[first:], node)
        for node, plan in plans.items():
            first = len(self._casts)
            for slot, new in plan.items():
                if slot.kind == "input":
                    node.replace_input_with(slot.place, self._as_type(node.inputs[slot.place], new))
                elif slot.kind == "body output" and slot.body is not None:
                    self._return(node, slot.body, slot.place, new)
            inherit_origin(self._casts[first:], node)
            if node.op_type == "Cast" and node.inputs[0] is not None and node.inputs[0].dtype == node.outputs[0].dtype:
                node.op_type = "Identity"
                node.attributes.clear()
        for cast in self._casts:
            if cast.graph is not None and not cast.outputs[0].uses() and not cast.outputs[0].is_graph_output():
                cast.graph.remove(cast, safe=True)
        drop_unused_constants(dict.fromkeys(slot.value for plan in plans.values() for slot in plan if not slot.writes))
        return sum(cast.graph is not None for cast in self._casts)

    def _retype(self, node: ir.Node, slot: Slot, new: ir.DataType) -> None:
        """A cast back to the old type takes over the value's name and its readers."""
        value = slot.value
        back = self._cast(value, slot.dtype, new)
        cast = self._casts[-1]
        value.replace_all_uses_with(back, replace_graph_outputs=True)
        cast.replace_input_with(0, value)
        value.name, back.name, value.type = back.name, value.name, ir.TensorType(new)
        if _stays_changed(node, slot.dtype, new):
            self._stand_ins[back, new] = value

    def _set_attributes(self, node: ir.Node) -> None:
        schema, dtype = standard_schema(node.op_type, self._opset), node.outputs[0].dtype
        assert schema is not None
        assert dtype is not None
        # Where one is left out it follows the input's type, which may have changed.
        for name in set(TYPE_ATTRIBUTES) & set(schema.attributes):
            node.attributes[name] = ir.AttrInt64(name, int(dtype))
        if node.op_type == "ConstantOfShape" and (tensor := node.attributes.get_tensor("value")) is not None:
            node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(tensor.numpy().astype(dtype.numpy())))

    def _return(self, owner: ir.Node, body: ir.Graph, place: int, new: ir.DataType) -> None:
        value = self._as_type(body.outputs[place], new)
        if value.producer() is None or value.graph is not body or value.is_graph_output():
            shape, value = value.shape, self._b.op("Identity", value)
            value.shape = shape
            body.append(self._b.nodes[-1])
            inherit_origin([body[-1]], owner)
        body.outputs[place] = value

    def _as_type(self, value: ir.Value | None, new: ir.DataType) -> ir.Value:
        assert value is not None
        assert value.graph is not None
        if (value, new) not in self._stand_ins:
            if (tensor := constant_tensor(value)) is None:
                made = self._cast(value, new, new)
            else:
                name, shape = self._b.fresh_name(f"{value.name}.{type_name(new)}"), ir.Shape(tensor.shape.numpy())
                lazy = ir.LazyTensor(lambda: ir.Tensor(np.asarray(tensor.numpy(), new.numpy())), new, shape, name=name)
                made = ir.Value(name=name, type=ir.TensorType(new), shape=shape, const_value=lazy)
                value.graph.register_initializer(made)
            self._stand_ins[value, new] = made
        return self._stand_ins[value, new]

    def _cast(self, value: ir.Value, to: ir.DataType, new: ir.DataType) -> ir.Value:
        """Right where the value is defined, so that one cast serves every reader, in every iteration."""
        graph, producer = value.graph, value.producer()
        assert graph is not None
        self._b.restart(f"{value.name}.{type_name(new)}.")
        node = self._b.node("Cast", [value], {"to": int(to)})
        node.outputs[0].shape = value.shape
        if producer is not None:
            graph.insert_after(producer, node)
        elif len(graph):
            graph.insert_before(graph[0], node)
        else:
            graph.append(node)
        self._casts.append(node)
        return node.outputs[0]


def _warn_of_caveats(job: RewriteContext, plans: Mapping[ir.Node, Plan]) -> None:
    nodes = defaultdict(list)
    for node, plan in plans.items():
        if text := caveat(node, plan):
            nodes[text].append(name_of(node))
    job.warnings += [f"computed in another type at {listed(names, 4)}: {text}." for text, names in nodes.items()]


def _report(job: RewriteContext, plans: Mapping[ir.Node, Plan], casts: int) -> None:
    changed: dict[_Change, list[str]] = defaultdict(list)
    for node, plan in plans.items():
        for change in dict.fromkeys((slot.dtype, new) for slot, new in plan.items()):
            changed[change].append(name_of(node))
    for (old, new), names in changed.items():
        what = f"{type_name(old)} computed in {type_name(new)}"
        job.changes.append(f"{what} at {counted(len(names), 'node')}: {listed(names, 4)}")
        if not is_exact(old, new):
            job.narrowed_to = min(new, job.narrowed_to or new, key=lambda dtype: (dtype.is_integer(), dtype.itemsize))
            limit = f"{int(new.max):,}" if new.is_integer() else f"2^{np.finfo(new.numpy()).nmant + 1}"
            loss = "precision is lost" if old.is_floating_point() else f"numbers beyond {limit} come out wrong"
            job.warnings.append(f"{what} at {listed(names, 4)}: {loss}.")
    if plans:
        job.changes.append(f"{counted(casts, 'Cast node')} added")
