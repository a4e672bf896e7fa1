"""Edits of Loop and If nodes that several passes need."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.editing import drop_unused, hold_constants, replace_node
from onnxferry.rewrites.branches import copy_body
from onnxferry.rewrites.context import restart
from onnxferry.rewrites.sequence_parts import SequencePart, TensorOps

_GROWTH = {"SequenceInsert": 1, "SequenceErase": -1, "Identity": 0}


def is_passed_on(carried: ir.Value, result: ir.Value, through: Sequence[str]) -> bool:
    """Whether a body does nothing with a carried sequence but to pass it through these ops and return it."""
    value = carried
    while value is not result:
        if len(value.uses()) != 1 or value.is_graph_output():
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
        if position is None or (growth and not -now <= position < now + (growth > 0)):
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


def unroll(loop: ir.Node, trips: int, ops: TensorOps) -> None:
    """Puts a copy of the body for each iteration, of which there is at least one, in a Loop's place."""
    body, graph, reads, b = loop.attributes["body"].as_graph(), loop.graph, scopes.reads(loop), restart(ops.b, loop)
    assert graph is not None
    state, rows = [value for value in loop.inputs[2:] if value is not None], []
    index_shape = (1,) * len(body.inputs[0].shape or ())
    for index in range(trips):
        _, *results = copy_body(body, [b.constant(np.full(index_shape, index, np.int64)), b.constant(True), *state], b)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    replace_node(
        loop, b, [*state, *(ops.stack([SequencePart(value) for value in column]) for column in zip(*rows, strict=True))]
    )
    hold_constants(graph, b.constants)
    drop_unused([*reads, *(value for node in b.nodes for value in node.outputs)])


def outermost_of(loops: Collection[ir.Node]) -> list[ir.Node]:
    """Those to unroll now. An inner one is copied with its outer one, and waits for the next round."""
    inner = {node for loop in loops for node in scopes.nodes(loop.attributes["body"].as_graph())}
    return [loop for loop in loops if loop not in inner]
