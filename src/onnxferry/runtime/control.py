"""If, Loop, Scan and SequenceMap in Python, given a way to run a body."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxferry.errors import RunError, UnsupportedError
from onnxferry.graph import scopes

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


class _Stack:
    """Collects what a body gives in each iteration, for one of the node's stacked outputs."""

    def __init__(self, node: ir.Node, value: ir.Value) -> None:
        self._node, self._value = node, value
        self._blocks: list[Any] = []
        self._rows: list[Any] = []
        self._shape: tuple[int, ...] | None = None

    def add(self, row: Any) -> None:
        if not isinstance(row, np.ndarray):
            raise RunError(f"node {self._node.name!r}: {self._value.name!r} is no tensor, so it cannot stack.")
        if row.shape != self._shape:
            if self._shape is not None:
                raise RunError(
                    f"node {self._node.name!r}: {self._value.name!r} changes shape between iterations, "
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
            raise RunError(f"node {self._node.name!r} ran no iteration, and the type of {value.name!r} is unknown.")
        sizes = [size if isinstance(size, int) else 0 for size in value.shape or ()]
        return np.zeros([0, *sizes], value.dtype.numpy())


def _single(node: ir.Node, array: Any) -> Any:
    try:
        return array.item()
    except (ValueError, AttributeError):
        raise RunError(f"node {node.name!r}: a condition or a trip count must be one number.") from None


def _if(node: ir.Node, inputs: list[Any], run: RunBody) -> list[Any]:
    return run(node.attributes["then_branch" if _single(node, inputs[0]) else "else_branch"].as_graph(), [])


def run_loop(node: ir.Node, inputs: list[Any], run: RunBody, run_batch: RunBatch | None = None) -> list[Any]:
    body = node.attributes["body"].as_graph()
    trips, condition, carried = inputs[0], inputs[1] if len(inputs) > 1 else None, inputs[2:]
    going = np.array(True, ndmin=len(body.inputs[1].shape or ())) if condition is None else condition
    index_rank, split = len(body.inputs[0].shape or ()), 1 + len(carried)
    stacks = [_Stack(node, value) for value in list(body.outputs)[split:]]
    index, end = 0, math.inf if trips is None else _single(node, trips)
    # ONNX Runtime obeys the body's condition even where the node gives none.
    while index < end and _single(node, going):
        given = [np.array(index, np.int64, ndmin=index_rank), going, *carried]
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
    body = node.attributes["body"].as_graph()
    count = node.attributes.get_int("num_scan_inputs") or 0
    split = len(inputs) - count
    if len(inputs) != len(body.inputs):
        raise UnsupportedError(f"node {node.name!r}: a Scan of opset 8 cannot be stepped through.")
    if not 0 < count <= len(inputs):
        raise RunError(f"node {node.name!r}: its num_scan_inputs is missing or does not fit its inputs.")

    def setting(name: str, place: int, limit: int = 2) -> int:
        listed = node.attributes.get_ints(name) or [0] * (place + 1)
        if place >= len(listed) or not -limit <= listed[place] < limit:
            raise RunError(f"node {node.name!r}: its {name} do not fit its values.")
        return listed[place]

    state, scanned = inputs[:split], []
    for place, array in enumerate(inputs[split:]):
        step = -1 if setting("scan_input_directions", place) else 1
        scanned.append(np.moveaxis(array, setting("scan_input_axes", place, array.ndim), 0)[::step])
    if len({len(array) for array in scanned}) > 1:
        raise RunError(f"node {node.name!r}: the inputs that it scans differ in length.")
    stacks = [_Stack(node, value) for value in list(body.outputs)[split:]]
    for index in range(len(scanned[0])):
        results = run(body, [*state, *(array[index, ...] for array in scanned)])
        state = results[:split]
        for place, stack in enumerate(stacks, split):
            stack.add(results[place])
    for place, stack in enumerate(stacks):
        step = -1 if setting("scan_output_directions", place) else 1
        whole = stack.whole()[::step]
        state.append(np.moveaxis(whole, 0, setting("scan_output_axes", place, whole.ndim)))
    return state


def _sequence_map(node: ir.Node, inputs: list[Any], run: RunBody) -> list[Any]:
    body = node.attributes["body"].as_graph()
    if any(isinstance(item, list) and len(item) != len(inputs[0]) for item in inputs):
        raise RunError(f"node {node.name!r}: its sequences differ in length.")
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
    bodies, is_loop = dict(scopes.bodies(node)), node.op_type == "Loop"
    taken = 0 if node.op_type == "If" else max(len(node.inputs), 2 * is_loop)
    given = max(len(node.outputs) + is_loop, (taken - 1) * is_loop)
    for label in ("then_branch", "else_branch") if node.op_type == "If" else ("body",):
        body = bodies.get(label)
        # The Scan of opset 8 has one input more, and is refused in words of its own.
        least = taken - (node.op_type == "Scan")
        fed = 0 if body is None else sum(not value.is_initializer() for value in body.inputs)
        if body is None or not node.inputs or len(body.inputs) < least or fed > taken or len(body.outputs) < given:
            raise RunError(f"node {node.name!r}: its {label} is missing or does not fit its inputs and outputs.")
