"""Turns sequences into tensors, where their length is static or a Loop only appends to them.

Each sequence is followed forward as a list of parts. A node that takes a tensor out of one is replaced, and the
sequence's own nodes go once nothing reads them. What cannot be followed stays, for the next check to report.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.types import TypeAndShape, dims, join_shapes
from onnxferry.errors import counted
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.editing import drop_unused, hold_constants, replace_node
from onnxferry.graph.origins import inherit_origin, origin_path
from onnxferry.graph.schemas import op_names
from onnxferry.rewrites.branches import copy_body
from onnxferry.rewrites.context import RewriteContext, restart
from onnxferry.rewrites.loops import is_passed_on, keeps_length, rebuild, unroll
from onnxferry.rewrites.sequence_edits import parts_made_by
from onnxferry.rewrites.sequence_parts import (
    MOST_UNROLLED,
    Parts,
    SequencePart,
    TensorOps,
    are_alike,
    is_settled,
    length_of,
)

SEQUENCE_OPS = op_names(
    "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength "
    "SequenceMap SplitToSequence"
)
_CARRIED = SequencePart(None, count=None)
_APPENDING = ("SequenceInsert", "Identity", "Loop")


def remove_sequences(context: RewriteContext) -> bool:
    """Turns the sequence into tensors, if its length is static or a Loop only appends to it."""
    inlined = context.inline(lambda node: node.op_type in SEQUENCE_OPS)

    def count() -> int:
        return sum(node.op_type in SEQUENCE_OPS for node in scopes.nodes(context.model))

    before = count()
    with context.analysed() as analysis:
        rewriter = _SequenceRewriter(context, analysis)
        rewriter.walk(context.model.graph)
        rewriter.split_outputs()
        rewriter.sweep()
    if rewriter.replaced or count() < before:
        context.changes.append(
            f"sequences turned into tensors at {counted(max(before - count(), rewriter.replaced), 'node')}"
        )
        return True
    # The last resort, as for a Loop over tensors of several shapes. Each copy of the body has a constant index.
    loops = unroll(context, lambda loop: any(node.op_type in SEQUENCE_OPS for node in scopes.nodes([loop])))
    return context.note("Loops over sequences unrolled", map(origin_path, loops)) or rewriter.split or inlined


class _SequenceRewriter:
    def __init__(self, context: RewriteContext, analysis: Analysis) -> None:
        self._context, self._analysis, self._ops = context, analysis, TensorOps(context)
        self._b = self._ops.b
        self._parts: dict[ir.Value | None, Parts] = {}
        #: All that was added or followed, to be dropped if nothing reads it.
        self._spare: list[ir.Value] = []
        self.replaced, self.split = 0, False
        #: The node for which the builder is making nodes.
        self._node: ir.Node | None = None

    def walk(self, graph: ir.Graph | Sequence[ir.Node]) -> None:
        for node in list(graph):
            if (
                node.domain
                or node in self._analysis.problems
                or node.op_type not in (*SEQUENCE_OPS, "Identity", "If", "Loop")
            ):
                for _, body in scopes.bodies(node):
                    self.walk(body)
            elif node.op_type == "If":
                self._if(node)
            elif node.op_type == "Loop":
                self._loop(node)
            elif node.op_type == "SequenceMap":
                self._map(node)
            elif node.op_type in ("SequenceAt", "SequenceLength", "ConcatFromSequence"):
                self._read(node)
            else:
                self._restart(node)
                if (parts := parts_made_by(node, self._parts, self._analysis, self._ops)) is not None:
                    self._parts[node.outputs[0]] = parts
                self._place(node.graph, after=node)

    def split_outputs(self) -> None:
        """A sequence output of static length becomes tensors, named as in an .npz file."""
        graph = self._context.model.graph
        for value in list(graph.outputs):
            if (parts := self._parts.get(value)) and all(part.is_single for part in parts):
                self._b.restart(f"{value.name}.")
                self._node, self.split = value.producer(), True
                place = graph.outputs.index(value)
                graph.outputs.pop(place)
                for number, part in enumerate(parts):
                    made = self._copy(part, value)
                    made.name = self._b.fresh_name(f"{value.name}[{number}]")
                    graph.outputs.insert(place + number, made)
                self._place(graph)
                self._context.changes.append(f"the sequence output {value.name} is now {counted(len(parts), 'tensor')}")

    def sweep(self) -> None:
        while True:
            drop_unused([*self._spare, *(value for value in self._parts if value is not None)])
            nodes = [node for node in scopes.nodes(self._context.model.graph) if node.op_type in ("If", "Loop")]
            if not [node for node in nodes if node.graph is not None and self._drop_dead_output(node)]:
                return

    def _restart(self, node: ir.Node) -> Builder:
        self._node = node
        return restart(self._b, node)

    def _place(self, graph: ir.Graph | None, after: ir.Node | None = None) -> None:
        """By default at the end."""
        assert graph is not None
        if after is None:
            graph.extend(self._b.nodes)
        else:
            graph.insert_after(after, self._b.nodes)
        hold_constants(graph, self._b.constants)
        if self._node is not None:
            inherit_origin(self._b.nodes, self._node)
        self._spare += [value for node in self._b.nodes for value in node.outputs]

    def _copy(self, part: SequencePart, sequence: ir.Value) -> ir.Value:
        made = self._b.Identity(part.value)
        TypeAndShape(_element_type(sequence), part.shape).apply(made)
        return made

    def _read(self, node: ir.Node) -> None:
        parts, graph = self._parts.get(node.inputs[0]), node.graph
        if parts is None or _CARRIED in parts or graph is None:
            return
        b, result = self._restart(node), None
        if node.op_type == "SequenceLength":
            result = self._ops.length(parts)
        elif node.op_type == "ConcatFromSequence":
            result = self._ops.joined(
                parts, node.attributes["axis"].as_int(), bool(node.attributes.get_int("new_axis", 0))
            )
        elif (position := self._analysis.scalar(node.inputs[1])) is not None and all(part.is_single for part in parts):
            result = parts[position].value if -len(parts) <= position < len(parts) else None
        elif parts and are_alike(parts):
            index = node.inputs[1] if dims(node.inputs[1]) == () else b.Reshape(node.inputs[1], np.zeros(0, np.int64))
            result = b.Gather(self._ops.stack(parts), index)
        if result is None:
            self._place(graph, after=node)
            return
        self._spare += replace_node(node, b, [result])
        self.replaced += 1

    def _map(self, node: ir.Node) -> None:
        body, graph = node.attributes["body"].as_graph(), node.graph
        lists = {
            value: self._parts.get(value) for value in node.inputs if value and isinstance(value.type, ir.SequenceType)
        }
        known = {
            value: parts for value, parts in lists.items() if parts is not None and all(p.is_single for p in parts)
        }
        lengths = {len(parts) for parts in known.values()}
        self.walk(body)
        if len(known) < len(lists) or len(lengths) != 1 or max(lengths) > MOST_UNROLLED:
            return
        b, rows = self._restart(node), []
        for place in range(max(lengths)):
            inputs = [known[value][place].value if value in known else value for value in node.inputs]
            rows.append(copy_body(body, [value for value in inputs if value is not None], b))
        self._place(graph, after=node)
        for place, output in enumerate(node.outputs):
            self._parts[output] = [SequencePart.of(row[place]) for row in rows]

    def _if(self, node: ir.Node) -> None:
        branches = [body for _, body in scopes.bodies(node)]
        for branch in branches:
            self.walk(branch)
        for place, output in enumerate(list(node.outputs)):
            first, second = (self._parts.get(branch.outputs[place]) for branch in branches)
            if (
                first is None
                or second is None
                or len(first) != len(second)
                or not all(p.is_single for p in first + second)
            ):
                continue
            for branch, parts in zip(branches, (first, second), strict=True):
                self._restart(node)
                branch.outputs.extend(self._copy(part, output) for part in parts)
                self._place(branch)
            shapes = [join_shapes(a.shape, b.shape) for a, b in zip(first, second, strict=True)]
            self._parts[output] = [SequencePart(self._add_output(node, output), shape) for shape in shapes]

    def _loop(self, node: ir.Node) -> None:
        body, appended, edited = node.attributes["body"].as_graph(), {}, {}
        for place, value in enumerate(node.inputs[2:]):
            start, carried, result = self._parts.get(value), body.inputs[2 + place], body.outputs[1 + place]
            if start is not None and is_passed_on(carried, result, _APPENDING):
                appended[place], self._parts[carried] = start, [_CARRIED]
            elif (
                start
                and all(part.is_single for part in start)
                and keeps_length(carried, result, len(start), self._analysis)
            ):
                kind = _element_type(carried)
                items = [ir.Value(name=self._b.fresh_name(f"{carried.name}.item"), type=kind) for _ in start]
                body.inputs.extend(items)
                edited[place], self._parts[carried] = start, [SequencePart(item) for item in items]
        self.walk(body)
        trips = self._analysis.scalar(node.inputs[0]) if self._analysis.counts_trips(node) else None
        for place, start in edited.items():
            node = self._carry_elements(node, place, start)
        self._stack_additions(node, appended, trips)

    def _carry_elements(self, node: ir.Node, place: int, start: Parts) -> ir.Node:
        """Each element becomes a carried value, after the others."""
        body, carried, count = node.attributes["body"].as_graph(), len(node.inputs) - 2, len(start)
        self._restart(node)
        for number, part in enumerate(self._parts[body.outputs[1 + place]]):
            body.outputs.insert(1 + carried + number, self._copy(part, node.outputs[place]))
        self._place(body)
        places = [old + count * (old >= carried) for old in range(len(node.outputs))]
        made = self._rebuild(node, [*node.inputs, *(part.value for part in start)], places, len(places) + count)
        self._parts[made.outputs[place]] = [SequencePart(value) for value in made.outputs[carried : carried + count]]
        return made

    def _stack_additions(self, node: ir.Node, starts: dict[int, Parts], trips: int | None) -> None:
        """What each iteration appends becomes an output that the Loop stacks."""
        body = node.attributes["body"].as_graph()
        for place, start in starts.items():
            sequence, parts = node.outputs[place], self._parts.get(body.outputs[1 + place])
            if not parts:
                continue
            if not (added := parts[1:]):
                self._parts[sequence] = start
                continue
            count, shape = length_of(added), added[0].shape
            single = len(added) == 1 and not added[0].stacked
            # A Loop can stack only what has one shape in every iteration.
            uniform = (is_settled(shape) and are_alike(added)) or _is_stacked(sequence)
            if count is None or not uniform or (shape is None and not single):
                continue
            self._restart(node)
            block = (
                SequencePart(added[0].value, shape)
                if single
                else SequencePart(self._ops.stack(added), (count, *(shape or ())))
            )
            body.outputs.append(self._copy(block, sequence))
            self._place(body)
            stacked = self._add_output(node, sequence)
            self._restart(node)
            if not single:
                stacked = self._ops.merged(stacked, len(shape or ()) + 2, 0)
                self._place(node.graph, after=node)
            total = max(trips, 0) * count if isinstance(trips, int) else None
            self._parts[sequence] = [*start, SequencePart(stacked, shape, stacked=True, count=total)]

    def _add_output(self, node: ir.Node, sequence: ir.Value) -> ir.Value:
        node.resize_outputs(len(node.outputs) + 1)
        made = node.outputs[-1]
        made.name, made.type = (
            self._b.fresh_name(f"{sequence.name}.tensor"),
            _element_type(sequence),
        )
        return made

    def _drop_dead_output(self, node: ir.Node) -> bool:
        """Removes one sequence output that was followed and that nothing reads, with what feeds it."""
        is_loop, inputs, bodies = node.op_type == "Loop", list(node.inputs), [body for _, body in scopes.bodies(node)]
        for place, output in enumerate(node.outputs):
            if output not in self._parts or scopes.is_used(output) or len(node.outputs) == 1:
                continue
            if is_loop and not is_passed_on(
                bodies[0].inputs[place + 2], bodies[0].outputs[place + 1], (*_APPENDING, "SequenceErase")
            ):
                continue
            self._spare += [body.outputs.pop(place + is_loop) for body in bodies]
            if is_loop:
                self._spare += [value for value in [inputs.pop(place + 2)] if value is not None]
                bodies[0].inputs.pop(place + 2)
            self._rebuild(
                node, inputs, [*range(place), None, *range(place, len(node.outputs) - 1)], len(node.outputs) - 1
            )
            return True
        return False

    def _rebuild(
        self, node: ir.Node, inputs: Sequence[ir.Value | None], places: Sequence[int | None], count: int
    ) -> ir.Node:
        made = rebuild(node, restart(self._ops.b, node), inputs, places, count)
        for old, place in zip(node.outputs, places, strict=True):
            if place is not None and old in self._parts:
                self._parts[made.outputs[place]] = self._parts[old]
        return made


def _element_type(sequence: ir.Value) -> ir.TensorType | None:
    return ir.TensorType(sequence.dtype) if sequence.dtype else None


def _is_stacked(sequence: ir.Value) -> bool:
    """Then its elements have one shape, or the model fails anyway."""
    users = [use.node for use in sequence.uses()]
    return any(user.op_type == "ConcatFromSequence" and user.attributes.get_int("new_axis", 0) for user in users)
