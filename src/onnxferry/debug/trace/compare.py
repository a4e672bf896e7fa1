"""Holds a run to another, value by value. The other runs first, and its values wait on disk."""

import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import onnx_ir as ir

from onnxferry.debug.flat import Flat, Iteration
from onnxferry.debug.watcher import Watcher
from onnxferry.graph import scopes
from onnxferry.graph.comparison import compare_results
from onnxferry.graph.data import Data, flatten
from onnxferry.runtime.interpreter import Instruction, Scope, read_all

_CHUNK_ITEMS, _CHUNK_BYTES = 256, 2**16
_Item = tuple[Iteration, Data]


def counterparts(ours: Flat, theirs: Flat) -> dict[ir.Value, ir.Value]:
    """The values that both have at the same depth of loops: at one place, or else under a name that is unique."""
    names = Counter(value.name for value in scopes.values(ours.model))
    by_name = defaultdict(list)
    for value in scopes.values(theirs.model):
        by_name[value.name].append(value)
    pairs = {}
    for value in scopes.values(ours.model):
        other = theirs.values.get(ours.place(value))
        if other is None and names[value.name] == 1 and len(by_name[value.name]) == 1:
            other = by_name[value.name][0]
        if other is not None and len(ours.loops(value.graph)) == len(theirs.loops(other.graph)):
            pairs[value] = other
    return pairs


class Spool(Watcher):
    """Writes values to a scratch file that no one else can open, in chunks, and gives each back in order."""

    def __init__(self, flat: Flat, limit: int, wanted: set[ir.Value], file: IO[bytes]) -> None:
        super().__init__(flat, limit)
        self._wanted, self._file = wanted, file
        self._offsets: defaultdict[ir.Value, list[int]] = defaultdict(list)
        self._waiting: defaultdict[ir.Value, list[_Item]] = defaultdict(list)
        self._bytes: Counter[ir.Value] = Counter()
        #: The values that this run would have shown, had their bodies run.
        self.watched = {value for value in wanted if Watcher.wants(self, value)}

    def wants(self, value: ir.Value) -> bool:
        return value in self.watched

    def listen(self, originals: list[ir.Value], values: list[ir.Value]) -> Instruction:
        def step(scope: Scope) -> None:
            for value, data in zip(originals, read_all(scope, values), strict=True):
                waiting = self._waiting[value]
                waiting.append((self.iteration, data))
                self._bytes[value] += getattr(data, "nbytes", _CHUNK_BYTES)
                if len(waiting) == _CHUNK_ITEMS or self._bytes[value] >= _CHUNK_BYTES:
                    self._offsets[value].append(self._file.tell())
                    pickle.dump(self._waiting.pop(value), self._file, pickle.HIGHEST_PROTOCOL)
                    del self._bytes[value]

        return step

    def items(self, value: ir.Value) -> Iterator[_Item]:
        for offset in self._offsets[value]:
            self._file.seek(offset)
            chunk = deque(pickle.load(self._file))
            while chunk:
                yield chunk.popleft()
        yield from self._waiting.pop(value, ())


class Comparer:
    """A `Test` against what a `Spool` holds. `name` says whose values those are."""

    def __init__(
        self, pairs: dict[ir.Value, ir.Value], spool: Spool, name: str, rtol: float | None, atol: float | None
    ) -> None:
        self._streams = {ours: spool.items(theirs) for ours, theirs in pairs.items() if theirs in spool.watched}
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
            common = min(types, key=lambda dtype: dtype.itemsize) if floats else np.result_type(*map(_plain, types))
            with np.errstate(over="ignore"):
                got[key], expected[key] = got[key].astype(common), expected[key].astype(common)
    return got, expected


def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(np.float32)
