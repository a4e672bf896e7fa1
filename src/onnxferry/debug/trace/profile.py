"""Tells the error that each node adds itself from the error that it inherits.

The model runs once more, and each value that has a counterpart is replaced by it as soon as it is measured. So each
node computes on what the other run had, and whatever then differs is its own doing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxferry.data import Data, as_type, storable
from onnxferry.debug.flat import Flat, Iteration, flat_source
from onnxferry.debug.trace.pairing import Pairs
from onnxferry.debug.trace.quantized import Quantization, dequantized, quantization_of
from onnxferry.debug.trace.spool import Spool
from onnxferry.debug.watcher import Watcher
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.cutting import upstream
from onnxferry.graph.op_families import CASTS, QDQ, SHAPE_READERS
from onnxferry.graph.origins import Origin
from onnxferry.ops.builtin.quantized.arithmetic import quantized
from onnxferry.proof.relative_error import by_norm, relative_error
from onnxferry.runtime.interpreter import Instruction, Scope, read_all

_CONVERSIONS = CASTS | QDQ | {"Identity", "DynamicQuantizeLinear"}


@dataclass(frozen=True)
class Deviation:
    """How far one node is from the other run.

    An error is the norm of the difference over the larger norm of the two, so from 0 to 2; for integers, the share that
    differ. It is infinite where shapes differ, or where only one side is finite. In a loop it is the worst iteration's.

    Attributes:
        path: The node.
        calls: Inside a function, the paths of the calls that lead there.
        op_type: Its op.
        added: The error of its result, when it is given the other run's inputs.
        total: The error of its result in the run as it is, with all that it inherits.
        iteration: Where it adds most.
        nodes: It and the nodes that are measured with it, since the values between them have no counterparts.
        counterpart: The node that does its work in the other model.
    """

    path: str
    calls: tuple[str, ...]
    op_type: str
    added: float
    total: float
    iteration: Iteration
    nodes: tuple[Origin, ...]
    counterpart: str


class Worst(NamedTuple):
    error: float
    iteration: Iteration


class _Gauge:
    """Measures one value against its counterpart, iteration by iteration."""

    def __init__(self, value: ir.Value, twin: ir.Value, theirs: Spool) -> None:
        self._ours, self._theirs = quantization_of(value), quantization_of(twin)
        self._items = theirs.items(twin)
        self._next: tuple[Iteration, Data] | None = None
        self.worst: Worst | None = None

    def measure(self, iteration: Iteration, data: Data) -> Data:
        """Returns the counterpart in the value's own type, or the value itself if the other run had none then."""
        item = self._next or next(self._items, None)
        while item is not None and item[0] < iteration:
            item = next(self._items, None)
        if item is None or item[0] != iteration:
            self._next = item
            return data
        self._next, expected = None, dequantized(item[1], self._theirs)
        error = relative_error(dequantized(data, self._ours), expected, by_norm)
        if self.worst is None or error > self.worst.error:
            self.worst = Worst(error, iteration)
        return _like(data, expected, self._ours) if error else data


def total_errors(pairs: Pairs, ours: Spool, theirs: Spool) -> dict[ir.Value, float]:
    errors = {}
    for value, twin in pairs.items():
        gauge = _Gauge(value, twin, theirs)
        for item in ours.items(value):
            gauge.measure(*item)
        if gauge.worst is not None:
            errors[value] = gauge.worst.error
    return errors


class Profiler(Watcher):
    def __init__(self, flat: Flat, limit: int, pairs: Pairs, theirs: Spool) -> None:
        super().__init__(flat, limit)
        self._pairs, self._other = pairs, theirs.flat
        self._gauges = {value: _Gauge(value, twin, theirs) for value, twin in pairs.items()}

    def wants(self, value: ir.Value) -> bool:
        return value in self._gauges

    def cuts_after(self, stretch: list[ir.Node]) -> bool:
        return any(flat_source(value) in self._gauges for value in stretch[-1].outputs)

    def listen(self, originals: list[ir.Value], values: list[ir.Value]) -> Instruction:
        def step(scope: Scope) -> None:
            for original, value, data in zip(originals, values, read_all(scope, values), strict=True):
                scope[value] = self._gauges[original].measure(self.iteration, data)

        return step

    def ranking(self, totals: Mapping[ir.Value, float]) -> tuple[Deviation, ...]:
        """After the run. Of nodes that add as much, the earlier comes first."""
        found: dict[ir.Node, Deviation] = {}
        twins = set(self._pairs.values())
        for value, total in totals.items():
            worst = self._gauges[value].worst
            if worst is None or not (nodes := _measured_with(value, self._pairs)):
                continue
            node, theirs = _main_node(nodes), _measured_with(self._pairs[value], twins)
            if node not in found or worst.error > found[node].added:
                place, places = self.flat.place(node), tuple(map(self.flat.place, reversed(nodes)))
                twin = str(self._other.place(_main_node(theirs))) if theirs else ""
                found[node] = Deviation(
                    place.path, place.calls, node.op_type, worst.error, total, worst.iteration, places, twin
                )
        return tuple(sorted(found.values(), key=lambda each: -each.added))


def _measured_with(value: ir.Value, paired: Pairs | set[ir.Value]) -> list[ir.Node]:
    """The nodes between a value and the paired ones before it, the last first."""

    def is_border(read: ir.Value) -> bool:
        node = read.producer()
        return node is None or node.op_type in SHAPE_READERS or any(made in paired for made in node.outputs)

    def stops_at(each: ir.Value) -> bool:
        return constant_tensor(each) is not None or (each is not value and is_border(each))

    return list(upstream([value], stops_at)[0])


def _main_node(nodes: list[ir.Node]) -> ir.Node:
    """Not a conversion, and of the others the one with the largest weight."""

    def weight_size(value: ir.Value | None) -> int:
        while value is not None and (node := value.producer()) is not None and node.op_type in _CONVERSIONS:
            value = node.inputs[0]
        return 0 if (tensor := constant_tensor(value)) is None else tensor.size

    return max(nodes, key=lambda node: (node.op_type not in _CONVERSIONS, max([1, *map(weight_size, node.inputs)])))


def _like(data: Data, expected: Data, quantization: Quantization | None) -> Data:
    """`expected` in the type of `data`, as closely as that holds it."""
    if isinstance(data, list) and isinstance(expected, list) and data:
        return [_like(data[0], item, None) for item in expected]
    if not (isinstance(data, np.ndarray) and isinstance(expected, np.ndarray)):
        return data
    if data.dtype == expected.dtype:
        return expected
    if quantization is not None and data.dtype.kind in "iu":
        return quantized(np.nan_to_num(storable(expected)), *quantization, data.dtype)
    return as_type(expected, data.dtype, saturates=True)
