"""Compares a run with another, value by value, up to the first that differs."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.comparison import compare_results
from onnxferry.data import Data, flatten, stored_type
from onnxferry.debug.flat import Iteration
from onnxferry.debug.trace.pairing import Pairs
from onnxferry.debug.trace.spool import Spooler
from onnxferry.debug.watcher import Watcher
from onnxferry.graph.number_types import narrower
from onnxferry.graph.tensors import element_type


class Comparer:
    """A `Test` against what a `Spool` holds. `name` says whose values those are."""

    def __init__(self, pairs: Pairs, other: Spooler, name: str, rtol: float | None, atol: float | None) -> None:
        self._streams = {ours: other.spool.items(theirs) for ours, theirs in pairs.items() if other.wants(theirs)}
        self._name, self._tolerances = name, (rtol, atol)
        #: Why the other run ended early, if it did.
        self.cut_short = ""
        self.compared: set[ir.Value] = set()
        self.largest = 0.0

    def __call__(self, value: ir.Value, iteration: Iteration, data: Data) -> str | None:
        if value not in self._streams:
            return None
        at, expected = next(self._streams[value], (None, None))
        if at is None and self.cut_short:
            return f"{self._name} did not get this far: {self.cut_short}\nThe first value that it lacks:"
        if at != iteration:
            what = "does not compute it" if at is None or at > iteration else f"also computes it at {list(at)}"
            return f"the first value to differ from {self._name}, which {what}:"
        if isinstance(data, np.ndarray) and isinstance(expected, np.ndarray):
            if (
                data.shape == expected.shape
                and data.dtype == expected.dtype != object
                and data.tobytes() == expected.tobytes()
            ):
                self.compared.add(value)
                return None
        elif isinstance(data, list) != isinstance(expected, list) and data is not None and expected is not None:
            # A rewrite has turned a sequence into a tensor of the same name.
            return None
        self.compared.add(value)
        comparison = compare_results(*in_one_type(flatten({"": data}), flatten({"": expected})), *self._tolerances)
        if comparison.agrees:
            self.largest = max(self.largest, comparison.largest)
            return None
        return f"the first value to differ from {self._name}: {comparison.problems[0].removeprefix(': ')}"

    def left_over(self, watched: Watcher) -> tuple[ir.Value, Iteration] | None:
        """A value that the other run computed in an iteration that this one never had."""
        items = ((value, next(stream, None)) for value, stream in self._streams.items() if watched.wants(value))
        return next(((value, item[0]) for value, item in items if item is not None), None)


def in_one_type(got: dict[str, Any], expected: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A rewrite may change a value's type and keep its name. Floats are then compared in the narrower one."""
    for key in got.keys() & expected.keys():
        types = got[key].dtype, expected[key].dtype
        if types[0] != types[1] and not any(dtype.kind in "OUS" for dtype in types):
            floats = all("float" in dtype.name for dtype in types)
            common = (
                narrower(element_type(got[key]), element_type(expected[key])).numpy()
                if floats
                else np.result_type(*map(stored_type, types))
            )
            with np.errstate(over="ignore"):
                got[key], expected[key] = got[key].astype(common), expected[key].astype(common)
    return got, expected
