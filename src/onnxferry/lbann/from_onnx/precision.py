"""Finds the integers and the float64 values that LBANN's float32 would round.

An integer that comes from the data has no bound of its own. So each node is examined for the largest such integers
that keep it exact, and the least of those limits is the model's.
"""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxferry.data import changed_by_cast
from onnxferry.graph.constants import fill_of
from onnxferry.graph.op_families import COMPARISONS, EXACT
from onnxferry.graph.schemas import op_names
from onnxferry.lbann.from_onnx.values import Const, Flow, Known, NodeInput
from onnxferry.lbann.model.limits import FLOAT_LIMIT
from onnxferry.rewrites.ranges import (
    Bounded,
    Interval,
    interval_of_result,
    may_be_infinite_power,
    number_inputs,
    whole_numbers_of,
)

#: A model is refused unless it is exact for all integers below this one in its data.
LEAST_LIMIT = 2**16

# These only compare, so rounding a constant that lies beyond the other operands changes nothing.
_COMPARING = COMPARISONS | op_names("Clip Max Min")
# LBANN takes these two only in the forms that move elements.
_NEVER_ROUNDING = EXACT | op_names("Dropout ScatterND")

FLOAT64 = "LBANN would round its float64 values to float32."


@dataclass(frozen=True)
class _Computation:
    node: ir.Node
    operands: Sequence[Known | None]
    results: Sequence[Flow]

    @functools.cached_property
    def by_place(self) -> dict[int, Flow | Const]:
        """The numbers that LBANN computes with. The end of a Range over the batch is none: a sample has its start."""
        if (fill := fill_of(self.node)) is not None:
            return {0: Const(fill)}
        chosen = {place: self.operands[place] for place in number_inputs(self.node)}
        return {place: x for place, x in chosen.items() if isinstance(x, Flow | Const) and 0 not in x.shape}

    @property
    def values(self) -> Collection[Flow | Const]:
        return self.by_place.values()


@dataclass(frozen=True)
class Precision:
    #: The nodes whose results LBANN would round, and those in which an integer would not wrap around, with the causes.
    rounded: dict[ir.Node, str]
    wrapping: dict[ir.Node, str]
    #: The other nodes are exact if the integers in the data stay below this.
    integer_limit: int


class PrecisionLog:
    """Is told of each converted node in turn."""

    def __init__(self) -> None:
        self._on_integers: list[_Computation] = []
        self._rounded: dict[ir.Node, str] = {}
        # What is exact in float32, though its type is float64. Other such values have been reported.
        self._narrow: set[Flow] = set()

    def add(self, node: ir.Node, operands: Sequence[Known | None], results: Sequence[NodeInput]) -> None:
        if not (flows := [y for y in results if isinstance(y, Flow)]):
            return
        computation = _Computation(node, operands, flows)
        types = {x.dtype for x in (*computation.values, *flows)}
        if any(dtype.is_integer() for dtype in types):
            self._on_integers.append(computation)
        if ir.DataType.DOUBLE in types:
            self._add_doubles(computation)

    def add_layer(self, place: ir.Node, operands: Sequence[NodeInput], results: Sequence[Flow]) -> None:
        """One of a model's own LBANN layers. With a `datatype`, it computes in that."""
        is_reported = any(isinstance(x, Flow) and self._is_reported(x) for x in operands)
        if not is_reported and any(map(self._is_reported, results)):
            self._rounded[place] = FLOAT64

    def finish(self) -> Precision:
        rounded, wrapping = dict(self._rounded), dict[ir.Node, str]()
        faults = list(self._integer_faults(LEAST_LIMIT))
        for place, cause, wraps in faults:
            (wrapping if wraps else rounded).setdefault(place, cause)
        limit = FLOAT_LIMIT
        while limit > LEAST_LIMIT and len(list(self._integer_faults(limit))) > len(faults):
            limit //= 2
        return Precision(rounded, wrapping, limit)

    def _is_reported(self, x: Flow) -> bool:
        return x.dtype == ir.DataType.DOUBLE and x not in self._narrow and x.sample.step.datatype != "DOUBLE"

    def _add_doubles(self, computation: _Computation) -> None:
        op, flows = computation.node.op_type, [x for x in computation.values if isinstance(x, Flow)]
        if any(map(self._is_reported, flows)):
            return
        if any(x.sample.step.datatype == "DOUBLE" for x in flows):
            is_exact = op == "Identity" or (op == "Cast" and computation.results[0].dtype == ir.DataType.FLOAT)
        else:
            constants = (x for x in computation.values if isinstance(x, Const))
            is_exact = op in _NEVER_ROUNDING and all(_first_rounded(x) is None for x in constants)
            self._narrow.update(computation.results if is_exact else ())
        if not is_exact:
            self._rounded.setdefault(computation.node, FLOAT64)

    def _integer_faults(self, limit: int) -> Iterator[tuple[ir.Node, str, bool]]:
        """With integers below `limit` in the data: each node at fault, the cause, and whether that is a wrap."""
        known: dict[Flow, Interval] = {}

        def interval(x: Flow | Const) -> Interval:
            if isinstance(x, Const):
                return _interval_of_constant(x)
            whole = whole_numbers_of(x.dtype if not x.dtype.is_floating_point() else ir.DataType.INT64)
            return known.get(x) or Interval(max(whole.low, 1 - limit), min(whole.high, limit - 1))

        for each in self._on_integers:
            operands, dtype = [interval(x) for x in each.values], each.results[0].dtype
            result = _interval_of_result(each, operands) if dtype.is_integer() else None
            if cause := _why_it_is_rounded(each, operands, result):
                yield each.node, cause, False
            elif result is not None and not result.is_within(whole_numbers_of(dtype)):
                yield each.node, f"{dtype.name} wraps around, which LBANN's floats cannot do.", True
            elif result is not None:
                known.update(dict.fromkeys(each.results, result))


def _why_it_is_rounded(computation: _Computation, operands: Sequence[Interval], result: Interval | None) -> str | None:
    op, values, dtype = computation.node.op_type, computation.values, computation.results[0].dtype
    if dtype.is_floating_point() and dtype != ir.DataType.DOUBLE:
        return None
    if op == "Pow" and dtype.is_integer() and may_be_infinite_power(*operands):
        return "its base can be 0 and its exponent negative. LBANN then gives infinity, which no integer holds."
    computed = [interval for x, interval in zip(values, operands, strict=True) if isinstance(x, Flow)]
    largest = max((interval.magnitude for interval in [*computed, result] if interval is not None), default=0)
    holds = f"LBANN's floats hold whole numbers up to {FLOAT_LIMIT:,}"
    if largest >= FLOAT_LIMIT or op not in _COMPARING:
        for x in values:
            if isinstance(x, Const) and x.dtype.is_integer() and (number := _first_rounded(x)) is not None:
                return f"{holds}, and would round its constant {number:,}."
    if largest >= FLOAT_LIMIT and op not in _NEVER_ROUNDING:
        return f"{holds}, and its own can be larger."
    return None


def _interval_of_result(computation: _Computation, operands: Sequence[Interval]) -> Interval | None:
    """For one sample. None if it is as unbounded as the data."""
    node, bounded = computation.node, {}
    for (place, x), interval in zip(computation.by_place.items(), operands, strict=True):
        is_bounded = not x.dtype.is_floating_point() or (node.op_type, place) == ("Pow", 1)
        bounded[place] = Bounded(interval if is_bounded else None, x.dims if isinstance(x, Flow) else x.shape)
    return interval_of_result(node, bounded, computation.results[0].dims)


def _interval_of_constant(x: Const) -> Interval:
    """A float counts only as an exponent, or as what a Cast makes an integer of."""
    values = x.array()
    if x.dtype.is_floating_point():
        values = np.nan_to_num(values.astype(np.float64))
    return Interval(math.floor(values.min().item()), math.ceil(values.max().item()))


def _first_rounded(x: Const) -> int | float | None:
    """An entry that float32 does not hold."""
    values = x.array()
    differs = changed_by_cast(values, np.float32)
    return values[differs].flat[0].item() if differs.any() else None
