"""Keeps the values of a run on disk, for another run to be compared with."""

import os
import pickle
import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import IO

import onnx_ir as ir

from onnxferry.data import Data
from onnxferry.debug.flat import Flat, Iteration
from onnxferry.debug.watcher import Watcher
from onnxferry.errors import OutputError
from onnxferry.runtime.interpreter import Instruction, Scope, read_all

_CHUNK_ITEMS, _CHUNK_BYTES = 256, 2**16
_Item = tuple[Iteration, Data]


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """No one else can open it."""
    try:
        with tempfile.TemporaryFile(prefix="onnxferry-") as file:
            yield file
    except OSError as error:
        raise OutputError(
            f"the values to compare cannot be kept in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR."
        ) from error


class Spool:
    """Writes each value's iterations in chunks, and gives them back in order."""

    def __init__(self, flat: Flat, file: IO[bytes]) -> None:
        self.flat, self._file = flat, file
        self._offsets: defaultdict[ir.Value, list[int]] = defaultdict(list)
        self._waiting: defaultdict[ir.Value, list[_Item]] = defaultdict(list)
        self._bytes: Counter[ir.Value] = Counter()

    def __iter__(self) -> Iterator[ir.Value]:
        """The values, in the order in which they were first computed."""
        return iter(self._waiting)

    def __contains__(self, value: object) -> bool:
        return value in self._waiting

    def add(self, value: ir.Value, iteration: Iteration, data: Data) -> None:
        waiting = self._waiting[value]
        waiting.append((iteration, data))
        self._bytes[value] += getattr(data, "nbytes", _CHUNK_BYTES)
        if len(waiting) == _CHUNK_ITEMS or self._bytes[value] >= _CHUNK_BYTES:
            self._offsets[value].append(self._file.seek(0, os.SEEK_END))
            pickle.dump(waiting, self._file, pickle.HIGHEST_PROTOCOL)
            waiting.clear()
            del self._bytes[value]

    def items(self, value: ir.Value) -> Iterator[_Item]:
        for offset in self._offsets[value]:
            self._file.seek(offset)
            chunk = deque(pickle.load(self._file))
            while chunk:
                yield chunk.popleft()
        yield from self._waiting.get(value, ())


class Spooler(Watcher):
    """Fills a spool with the `wanted` values, by default all."""

    def __init__(self, spool: Spool, limit: int, wanted: Container[ir.Value] | None = None) -> None:
        super().__init__(spool.flat, limit)
        self.spool, self._wanted = spool, wanted

    def wants(self, value: ir.Value) -> bool:
        return (self._wanted is None or value in self._wanted) and super().wants(value)

    def listen(self, originals: list[ir.Value], values: list[ir.Value]) -> Instruction:
        def step(scope: Scope) -> None:
            for value, data in zip(originals, read_all(scope, values), strict=True):
                self.spool.add(value, self.iteration, data)

        return step
