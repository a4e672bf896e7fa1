"""A session of ONNX Runtime on a file as it is, which stays open in the worker.

A `RemoteSession` would rewrite the model so that it runs, and would import this whole package into the worker.
"""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxferry.runtime import isolation
from onnxferry.runtime.isolation import Failure

# Its status code, the model's file, and the place in its own source with the function's signature.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed: ?|Exception during initialization: "
    r"|This is an invalid model. (?:In Node, .*? , Error )?"
    r"|(?<![\w/])\w+\.(?:cc|h):\d+ \w+ (?![^()]*::)"
    r"|\S+\.(?:cc|h|cpp):\d+ [^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\])? "
)
_keys = itertools.count()


class FileSession:
    def __init__(self, file: Path, provider: str, optimize: bool) -> None:
        self._key, self._arguments = next(_keys), (str(file.absolute()), provider, optimize)
        self._worker: object = None

    def open(self) -> Failure | None:
        """Loads the model, unless it is loaded. A run does that too, since a crash takes the session with it."""
        if isolation.is_alive(self._worker):
            return None
        worker = isolation.current()
        failure: Failure | None = isolation.ask("ort_open", self._key, *self._arguments)
        self._worker = None if failure else worker
        return failure and Failure(failure.kind, without_noise(failure.message)[:600])

    def run(self, feeds: Mapping[str, Any]) -> list[Any] | Failure:
        """The outputs in the model's order."""
        answer: list[Any] | Failure = self.open() or isolation.ask("ort_feed", self._key, feeds)
        return Failure(answer.kind, without_noise(answer.message)) if isinstance(answer, Failure) else answer

    def close(self) -> None:
        if isolation.is_alive(self._worker):
            isolation.ask("ort_close", self._key)
        self._worker = None


def without_noise(message: str) -> str:
    return _NOISE.sub("", message)
