"""Edits of Loop and If nodes that several passes need."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.control_flow import loop_head_shapes
from onnxferry.graph.cutting import forget_computed_shapes
from onnxferry.graph.editing import drop_unused, replace_node
from onnxferry.graph.op_attributes import sequence_place
from onnxferry.rewrites.branches import copy_body, outermost
from onnxferry.rewrites.context import RewriteContext, restart
from onnxferry.rewrites.sequence_parts import MOST_UNROLLED, SequencePart, TensorOps

_GROWTH = {"SequenceInsert": 1, "SequenceErase": -1, "Identity": 0}


def is_passed_on(carried: ir.Value, result: ir.Value, through: Sequence[str]) -> bool:
    """Whether a body does nothing with a carried sequence but to pass it through these ops and return it."""
    value = carried
    while value is not result:
        if not scopes.is_read_once(value):
            return False
        ((user, place),) = value.uses()
        if user.op_type not in through or (user.op_type == "Loop") != bool(place):
            return False
        value = user.outputs[place - 2 if place else 0]
    return not value.uses()


def keeps_length(carried: ir.Value, result: ir.Value, length: int, analysis: Analysis) -> bool:
    """Whether a body returns a carried sequence of this length with as many elements, edited at constant positions."""
    edits, value = [], result
    while value is not carried:
        node = value.producer()
        if node is None or node.op_type not in _GROWTH or node.inputs[0] is None:
            return False
        edits.append(node)
        value = node.inputs[0]
    now = length
    for node in reversed(edits):
        growth = _GROWTH[node.op_type]
        where = [value for value in node.inputs[2 if growth > 0 else 1 :] if value is not None]
        position = analysis.scalar(where[0]) if where else 0
        if position is None or (growth and sequence_place(position, now, inserts=growth > 0) is None):
            return False
        now += growth
    return now == length


def rebuild(
    node: ir.Node, b: Builder, inputs: Sequence[ir.Value | None], places: Sequence[int | None], count: int
) -> ir.Node:
    """Replaces a node by one with the same bodies and `count` outputs. `places` tells where each old output goes."""
    made = b.node(node.op_type, inputs, dict(node.attributes), outputs=count)
    made.name, made.doc_string = node.name, node.doc_string
    for value in made.outputs:
        value.type = None
    node.attributes.clear()
    replace_node(node, b, [None if place is None else made.outputs[place] for place in places])
    return made


def fixed_trips(loop: ir.Node, analysis: Analysis) -> int:
    """0 if the Loop cannot be unrolled."""
    trips = analysis.scalar(loop.inputs[0]) if loop not in analysis.problems and analysis.counts_trips(loop) else None
    return int(trips) if trips is not None and 0 < trips <= MOST_UNROLLED else 0


def unroll(context: RewriteContext, is_wanted: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """Unrolls the wanted Loops that have a fixed trip count, but for those inside others, and returns them."""
    loops = [node for node in scopes.nodes(context.model.graph) if node.op_identifier()[:2] == ("", "Loop")]
    with context.analysed() as analysis:
        counts = {loop: trips for loop in loops if is_wanted(loop) and (trips := fixed_trips(loop, analysis))}
    chosen, ops = outermost(counts), TensorOps(context)
    for loop in chosen:
        _unroll(loop, counts[loop], ops)
    return chosen


def _unroll(loop: ir.Node, trips: int, ops: TensorOps) -> None:
    body, b = loop.attributes["body"].as_graph(), restart(ops.b, loop)
    # Each copy of the body may have other shapes.
    forget_computed_shapes(scopes.nodes(body))
    state, rows = [value for value in loop.inputs[2:] if value is not None], []
    index_shape, condition_shape = loop_head_shapes(loop)
    for index in range(trips):
        heads = b.constant(np.full(index_shape, index, np.int64)), b.constant(np.full(condition_shape, True))
        _, *results = copy_body(body, [*heads, *state], b)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    stacked = [ops.stack([SequencePart(value) for value in column]) for column in zip(*rows, strict=True)]
    read = replace_node(loop, b, [*state, *stacked])
    drop_unused([*read, *(value for node in b.nodes for value in node.outputs)])
