"""Looks inside a model while it runs: which values are computed, whether they vary, and what some of them hold."""

import enum
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.comparison import largest_finite
from onnxferry.data import Data, computable, storable
from onnxferry.errors import OnnxferryError
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.op_families import CASTS, MOVED_INPUTS
from onnxferry.graph.schemas import op_names
from onnxferry.ops.registry import Registry
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.tolerance import why_it_shows_nothing
from onnxferry.runtime.control import can_step_through
from onnxferry.runtime.interpreter import Instruction, Scope
from onnxferry.runtime.remote import Side, Values

_SAMPLE_SIZE = 1021
# Loops are stepped through in Python. A survey ends after this many iterations in all.
_MOST_ITERATIONS = 3000
# The results of these ops tell nothing of their inputs when they are this near to 0 or 1.
_SQUASHING, _SATURATED = ("Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softmax"), 1e-3
# Every runtime does the same with a NaN in these: it stays in its own element, or is not chosen.
_KEEPING_NAN = {*MOVED_INPUTS, *op_names("Abs Add Div Exp Log Mul Neg Sqrt Sub")}


class Shown(enum.IntEnum):
    """The most that a value has shown."""

    NEVER_COMPUTED = 0
    EMPTY = 1
    CONSTANT = 2
    VARIED = 3


@dataclass
class Sighting:
    """What one run showed, by the names of values."""

    shown: dict[str, Shown] = field(default_factory=dict)
    #: The truth values that each tensor of them has held.
    truths: set[tuple[str, bool]] = field(default_factory=set)
    #: What the values that were asked for held, when the first of their readers could run on something.
    captured: Values = field(default_factory=dict)
    #: The values with a NaN for an op that may drop it, or with a float for a cast to a type that cannot hold it.
    undefined: set[str] = field(default_factory=set)
    #: The largest finite magnitude of each tensor of floats. It is looked for together with undefined values.
    largest: dict[str, float] = field(default_factory=dict)
    is_complete: bool = True


def survey_side(analysed: AnalysedModel) -> Side:
    """Ask its session with the inputs, the names of the values to capture, and whether to look for undefined values."""
    return Side.onnx(analysed.runnable_copy()).opened_by(_open)


@contextmanager
def _open(opener: Callable[..., Any], model: ir.Model, registry: Registry) -> Iterator[Callable[..., Sighting]]:
    watcher = _SurveyObserver()
    with opener(model, registry, watcher) as session:

        def survey(feeds: Values, captured: Collection[str], looks_for_undefined: bool) -> Sighting:
            watcher.start(captured, looks_for_undefined)
            try:
                session(feeds)
            except _EnoughError:
                watcher.sighting.is_complete = False
            return watcher.sighting

        yield survey


class _EnoughError(Exception):
    pass


class _SurveyObserver:
    """An `Observer` of every value."""

    def __init__(self) -> None:
        self.start((), False)

    def start(self, captured: Collection[str], looks_for_undefined: bool) -> None:
        self.sighting, self._wanted, self._looks, self._iterations = Sighting(), set(captured), looks_for_undefined, 0

    def steps_through(self, node: ir.Node) -> bool:
        return can_step_through(node)

    def watches(self, value: ir.Value) -> bool:
        return not value.is_initializer() and constant_tensor(value) is None

    def stretches(self, nodes: list[ir.Node]) -> list[list[ir.Node]]:
        return [nodes]

    def listener(self, values: list[ir.Value]) -> Instruction:
        def listen(scope: Scope) -> None:
            sighting = self.sighting
            for value in values:
                name, data = str(value.name), scope.get(value)
                if (earlier := sighting.shown.get(name, Shown.NEVER_COMPUTED)) < Shown.VARIED:
                    sighting.shown[name] = max(earlier, _shown_by(value, data))
                if name in self._wanted and earlier <= Shown.EMPTY:
                    sighting.captured[name] = data
                if isinstance(data, np.ndarray) and data.dtype == bool:
                    sighting.truths.update((name, truth) for truth in (False, True) if (data == truth).any())
                if self._looks and isinstance(data, np.ndarray):
                    sighting.undefined.update([name] if _is_undefined(value, data) else ())
                    sighting.largest[name] = max(sighting.largest.get(name, 0.0), largest_finite(data))

        return listen

    def enter(self, node: ir.Node, body: ir.Graph, index: int) -> None:
        self._iterations += 1
        if self._iterations > _MOST_ITERATIONS:
            raise _EnoughError

    def leave(self, node: ir.Node) -> None:
        pass

    def failed(self, node: ir.Node, error: OnnxferryError, scope: Scope) -> None:
        pass


def _shown_by(value: ir.Value, data: Data) -> Shown:
    if not isinstance(data, np.ndarray):
        return Shown.VARIED if data else Shown.EMPTY
    if not data.size:
        return Shown.EMPTY
    sample = data.ravel()
    if sample.size > _SAMPLE_SIZE:
        sample = sample[np.linspace(0, sample.size - 1, _SAMPLE_SIZE).astype(int)]
    if (producer := value.producer()) is not None and producer.op_type in _SQUASHING:
        sizes = np.abs(storable(sample))
        if not ((sizes > _SATURATED) & (sizes < 1 - _SATURATED)).any():
            return Shown.CONSTANT
    why = why_it_shows_nothing([sample]) and why_it_shows_nothing([data])
    return Shown.VARIED if why is None else Shown.CONSTANT if why == "constant" else Shown.EMPTY


def _is_undefined(value: ir.Value, data: np.ndarray[tuple[int, ...], np.dtype[np.generic]]) -> bool:
    if (numbers := computable(data)).dtype.kind != "f" or not data.size:
        return False
    low, high = float(numbers.min()), float(numbers.max())
    targets = (user.outputs[0].dtype for user in value.consumers() if user.op_type in CASTS)
    if not np.isfinite(high - low) and (producer := value.producer()) is not None and producer.op_type == "Inverse":
        # Which elements of a singular matrix's inverse stay finite depends on the method.
        return True
    if np.isnan(low):
        return any(user.domain or user.op_type not in _KEEPING_NAN for user in value.consumers())
    return any(t and t.is_integer() and not t.min - 1 < low <= high < t.max + 1 for t in targets)
