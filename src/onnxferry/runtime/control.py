"""If, Loop, Scan and SequenceMap in Python, given a way to run a body."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.errors import RunError, UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.control_flow import (
    ScanAxis,
    body_layout,
    body_misfit,
    empty_stack_shape,
    loop_head_shapes,
    scan_axes,
)
from onnxferry.graph.origins import origin_path

RunBody = Callable[[ir.Graph, Sequence[Any]], list[Any]]

# An array of its own costs over 100 bytes, which a million iterations would feel.
_ROWS_A_BLOCK = 1024


class LoopBatch(NamedTuple):
    """Several iterations that have run at once."""

    iterations: int
    #: The body's outputs, each stacked.
    outputs: list[Any]


#: Takes the inputs of an iteration, and how many may follow from it on. None if it runs none of them.
RunBatch = Callable[[Sequence[Any], float], LoopBatch | None]


_LIKELY_SHAPE = "onnxferry.likely_shape"


def note_stacked_shapes(analysis: Analysis) -> None:
    """Keeps what the model says of a body's results, which is all that tells their shape after no iterations."""
    for node in analysis.opsets:
        for value in (value for _, body in scopes.bodies(node) for value in body.outputs):
            value.meta[_LIKELY_SHAPE] = analysis.likely_shape(value)


class _Stack:
    """Collects what a body gives in each iteration, for one of the node's stacked outputs."""

    def __init__(self, node: ir.Node, value: ir.Value) -> None:
        self._node, self._value = node, value
        self._blocks: list[Any] = []
        self._rows: list[Any] = []
        self._shape: tuple[int, ...] | None = None

    def add(self, row: Any) -> None:
        if not isinstance(row, np.ndarray):
            raise RunError(f"node {origin_path(self._node)!r}: {self._value.name!r} is no tensor, so it cannot stack.")
        if row.shape != self._shape:
            if self._shape is not None:
                raise RunError(
                    f"node {origin_path(self._node)!r}: {self._value.name!r} changes shape between iterations, "
                    "so it cannot stack."
                )
            self._shape = row.shape
        if len(self._rows) == _ROWS_A_BLOCK:
            self._blocks.append(np.stack(self._rows))
            self._rows = []
        self._rows.append(row)

    def extend(self, rows: Any) -> None:
        self.add(rows[0, ...])
        self._blocks += [np.stack(self._rows), rows[1:].copy()]
        self._rows = []

    def whole(self) -> Any:
        if blocks := [*self._blocks, np.stack(self._rows)] if self._rows else self._blocks:
            return np.concatenate(blocks) if blocks[1:] else blocks[0]
        value = self._value
        if value.dtype is None:
            raise RunError(
                f"node {origin_path(self._node)!r} ran no iteration, and the type of {value.name!r} is unknown."
            )
        return np.zeros(empty_stack_shape(value.meta.get(_LIKELY_SHAPE, value.shape)), value.dtype.numpy())


def _single(node: ir.Node, array: Any) -> Any:
    try:
        return array.item()
    except (ValueError, AttributeError):
        raise RunError(f"node {origin_path(node)!r}: a condition or a trip count must be one number.") from None


def _if(node: ir.Node, inputs: list[Any], run: RunBody) -> list[Any]:
    return run(node.attributes["then_branch" if _single(node, inputs[0]) else "else_branch"].as_graph(), [])


def run_loop(node: ir.Node, inputs: list[Any], run: RunBody, run_batch: RunBatch | None = None) -> list[Any]:
    body = node.attributes["body"].as_graph()
    trips, condition, carried = inputs[0], inputs[1] if len(inputs) > 1 else None, inputs[2:]
    (index_shape, condition_shape), split = loop_head_shapes(node), body_layout(node).first_stacked
    going = np.full(condition_shape, True) if condition is None else condition
    stacks = [_Stack(node, value) for value in list(body.outputs)[split:]]
    index, end = 0, math.inf if trips is None else _single(node, trips)
    # ONNX Runtime obeys the body's condition even where the node gives none.
    while index < end and _single(node, going):
        given = [np.full(index_shape, index, np.int64), going, *carried]
        if run_batch is not None and (batch := run_batch(given, end - index)) is not None:
            going, *carried = (rows[-1, ...].copy() for rows in batch.outputs[:split])
            for place, stack in enumerate(stacks, split):
                stack.extend(batch.outputs[place])
            index += batch.iterations
            continue
        results = run(body, given)
        going, carried = results[0], results[1:split]
        for place, stack in enumerate(stacks, split):
            stack.add(results[place])
        index += 1
    return [*carried, *(stack.whole() for stack in stacks)]


def _scan(node: ir.Node, inputs: list[Any], run: RunBody) -> list[Any]:
    body, split = node.attributes["body"].as_graph(), body_layout(node).carried

    def checked(side: str, along: ScanAxis, array: Any) -> int:
        if not -array.ndim <= along.axis < array.ndim:
            raise RunError(f"node {origin_path(node)!r}: its scan_{side}_axes do not fit its values.")
        return along.axis

    state, scanned = inputs[:split], []
    for array, along in zip(inputs[split:], scan_axes(node, "input"), strict=True):
        scanned.append(np.moveaxis(array, checked("input", along, array), 0)[:: -1 if along.is_reversed else 1])
    if len({len(array) for array in scanned}) > 1:
        raise RunError(f"node {origin_path(node)!r}: the inputs that it scans differ in length.")
    stacks = [_Stack(node, value) for value in list(body.outputs)[split:]]
    for index in range(len(scanned[0])):
        results = run(body, [*state, *(array[index, ...] for array in scanned)])
        state = results[:split]
        for place, stack in enumerate(stacks, split):
            stack.add(results[place])
    for stack, along in zip(stacks, scan_axes(node, "output"), strict=True):
        whole = stack.whole()[:: -1 if along.is_reversed else 1]
        state.append(np.moveaxis(whole, 0, checked("output", along, whole)))
    return state


def _sequence_map(node: ir.Node, inputs: list[Any], run: RunBody) -> list[Any]:
    body = node.attributes["body"].as_graph()
    if any(isinstance(item, list) and len(item) != len(inputs[0]) for item in inputs):
        raise RunError(f"node {origin_path(node)!r}: its sequences differ in length.")
    rows = [
        run(body, [item[at] if isinstance(item, list) else item for item in inputs]) for at in range(len(inputs[0]))
    ]
    return [[row[place] for row in rows] for place in range(len(body.outputs))]


CONTROL_FLOW: dict[str, Callable[[ir.Node, list[Any], RunBody], list[Any]]] = {
    "If": _if,
    "Loop": run_loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}


def is_control_flow(node: ir.Node) -> bool:
    return node.op_type in CONTROL_FLOW and not node.domain


def can_step_through(node: ir.Node) -> bool:
    """All control flow but the Scan of opset 8, which has a batch axis and an input for its lengths."""
    return is_control_flow(node) and (
        node.op_type != "Scan" or all(len(node.inputs) == len(body.inputs) for _, body in scopes.bodies(node))
    )


def check_form(node: ir.Node) -> None:
    """Refuses control flow whose bodies do not fit it."""
    if not can_step_through(node):
        raise UnsupportedError(f"node {origin_path(node)!r}: a Scan of opset 8 cannot be stepped through.")
    if cause := body_misfit(node, lists_weights=True, gives_more=True):
        raise RunError(f"node {origin_path(node)!r}: {cause}")
