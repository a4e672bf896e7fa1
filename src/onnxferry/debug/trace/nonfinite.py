"""Finds, after a run, where its first NaN or infinity was computed."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnxferry.debug.flat import Flat, Iteration
from onnxferry.debug.series import Series
from onnxferry.debug.watcher import Stop


def first_nonfinite(flat: Flat, recorded: Mapping[ir.Value | ir.Graph, Series]) -> tuple[Stop, ...]:
    """The first NaN or infinity. After an infinity, which a mask holds on purpose, the first NaN too."""
    found = [
        (value, iteration, "NaN" if iteration == series.first_nan else "infinity")
        for value, series in recorded.items()
        for iteration in (series.first_nonfinite, series.first_nan)
        if iteration is not None and isinstance(value, ir.Value)
    ]
    if not found:
        return ()
    places = {node: at for graph in (flat.model.graph, *flat.owners) for at, node in enumerate(graph)}

    def moment(value: ir.Value, iteration: Iteration) -> list[float]:
        """Sorts as the run went: the place of each node around the value, and after a loop's place its index."""
        steps: list[float] = []
        indices = iter(iteration)
        for node in flat.enclosing(value.graph):
            steps += [places[node], 0 if node.op_type == "If" else next(indices)]
        producer = value.producer()
        return [*steps, -1 if producer is None else places[producer], math.inf]

    found.sort(key=lambda each: moment(each[0], each[1]))
    firsts = found[:1] if found[0][2] == "NaN" else found[:1] + [each for each in found if each[2] == "NaN"][:1]
    return tuple(_described(flat, *each) for each in firsts)


def _described(flat: Flat, value: ir.Value, iteration: Iteration, kind: str) -> Stop:
    place, when = flat.place(value), flat.when(value.graph, iteration)
    message = f"the first {kind} is in {place}{when}."
    return Stop("nonfinite", place.path, iteration, message, place.calls)
