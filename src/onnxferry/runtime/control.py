"""If, Loop, Scan and SequenceMap in Python, given a way to run a body."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.errors import OnnxferryError

RunBody = Callable[[ir.Graph, Sequence[Any]], list[Any]]


def _if(node: ir.Node, inputs: list[Any], run: RunBody) -> list[Any]:
    return run(node.attributes["then_branch" if inputs[0].item() else "else_branch"].as_graph(), [])


def _loop(node: ir.Node, inputs: list[Any], run: RunBody) -> list[Any]:
    body = node.attributes["body"].as_graph()
    trips, condition, carried = inputs[0], inputs[1] if len(inputs) > 1 else None, inputs[2:]
    going = np.array(True) if condition is None else condition
    index_shape = (1,) * len(body.inputs[0].shape or ())
    rows = []
    for index in itertools.count() if trips is None else range(trips.item()):
        # ONNX Runtime obeys the body's condition even where the node gives none.
        if not going.item():
            break
        going, *results = run(body, [np.full(index_shape, index, np.int64), going, *carried])
        carried, row = results[: len(carried)], results[len(carried) :]
        if row:
            rows.append(row)
    stacked = list(body.outputs)[1 + len(carried) :]
    return [*carried, *(_stack(node, [row[place] for row in rows], value) for place, value in enumerate(stacked))]


def _scan(node: ir.Node, inputs: list[Any], run: RunBody) -> list[Any]:
    body = node.attributes["body"].as_graph()
    split = len(inputs) - node.attributes["num_scan_inputs"].as_int()
    if len(inputs) != len(body.inputs):
        raise OnnxferryError(f"node {node.name!r}: a Scan of opset 8 cannot be stepped through.")

    def setting(name: str, place: int) -> int:
        listed = node.attributes.get_ints(name)
        return listed[place] if listed else 0

    state, scanned = inputs[:split], []
    for place, array in enumerate(inputs[split:]):
        step = -1 if setting("scan_input_directions", place) else 1
        scanned.append(np.moveaxis(array, setting("scan_input_axes", place), 0)[::step])
    if len({len(array) for array in scanned}) > 1:
        raise OnnxferryError(f"node {node.name!r}: the inputs that it scans differ in length.")
    rows = []
    for index in range(len(scanned[0])):
        results = run(body, [*state, *(array[index, ...] for array in scanned)])
        state = results[:split]
        rows.append(results[split:])
    for place, value in enumerate(list(body.outputs)[split:]):
        step = -1 if setting("scan_output_directions", place) else 1
        stacked = _stack(node, [row[place] for row in rows[::step]], value)
        state.append(np.moveaxis(stacked, 0, setting("scan_output_axes", place)))
    return state


def _sequence_map(node: ir.Node, inputs: list[Any], run: RunBody) -> list[Any]:
    body = node.attributes["body"].as_graph()
    if any(isinstance(item, list) and len(item) != len(inputs[0]) for item in inputs):
        raise OnnxferryError(f"node {node.name!r}: its sequences differ in length.")
    rows = [
        run(body, [item[at] if isinstance(item, list) else item for item in inputs]) for at in range(len(inputs[0]))
    ]
    return [[row[place] for row in rows] for place in range(len(body.outputs))]


def _stack(node: ir.Node, arrays: list[Any], value: ir.Value) -> Any:
    if len({array.shape for array in arrays}) > 1:
        raise OnnxferryError(
            f"node {node.name!r}: {value.name!r} changes shape between iterations, so it cannot stack."
        )
    if arrays:
        return np.stack(arrays)
    if value.dtype is None:
        raise OnnxferryError(f"node {node.name!r} ran no iteration, and the type of {value.name!r} is unknown.")
    return np.zeros([0, *(size if isinstance(size, int) else 0 for size in value.shape or ())], value.dtype.numpy())


CONTROL_FLOW: dict[str, Callable[[ir.Node, list[Any], RunBody], list[Any]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
