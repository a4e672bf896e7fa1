"""Runs one side of a comparison, on the first of its runtimes that takes it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from onnxferry.errors import OnnxferryError
from onnxferry.ops.plugins import OpSource
from onnxferry.runtime.isolation import WorkerLostError
from onnxferry.runtime.remote import RemoteSession, Side, Values

_T = TypeVar("_T")


class Runner:
    def __init__(self, side: Side, ops: Sequence[OpSource], stack: ExitStack) -> None:
        self._sessions = [stack.enter_context(RemoteSession(each, ops)) for each in side.with_fallbacks()]
        self._has_run = False
        #: Whether a run has crashed or hung. The next runtime is the same for most nodes, and would too.
        self.is_lost = False

    @property
    def side(self) -> Side:
        return self._sessions[0].side

    def open(self) -> None:
        """Drops the runtimes that do not load it. If none does, the error is that of the first."""
        self._on_any(RemoteSession.open, self._sessions)

    def __call__(self, feeds: Values) -> Values:
        """Until a run has succeeded, the other runtimes are tried too: some refusals come only with a run."""
        return self._run(lambda session: session(feeds))

    def ask(self, *arguments: object) -> Any:
        return self._run(lambda session: session.ask(*arguments))

    def on_this_runtime(self, feeds: Values) -> Values:
        try:
            results = self._sessions[0](feeds)
        except WorkerLostError:
            self.is_lost = True
            raise
        self._has_run = True
        return results

    def move_on(self) -> bool:
        """Drops the runtime in use. Returns whether there is another."""
        if len(self._sessions) == 1:
            return False
        self._sessions.pop(0).close()
        return True

    def _run(self, action: Callable[[RemoteSession], _T]) -> _T:
        self.open()
        result = self._on_any(action, self._sessions[:1] if self._has_run else self._sessions)
        self._has_run = True
        return result

    def _on_any(self, action: Callable[[RemoteSession], _T], sessions: list[RemoteSession]) -> _T:
        errors = []
        for session in list(sessions):
            try:
                result = action(session)
            except OnnxferryError as error:
                errors.append(error)
                if isinstance(error, WorkerLostError) and error.failure.kind == "hung":
                    break
            else:
                while self._sessions[0] is not session:
                    self.move_on()
                return result
        raise errors[0]
