"""The process in which runtimes load and run models, so that a crash or a hang costs that process alone.

It is forked, or else run as a script, and imports only what a request needs. `isolation` is the other end.
"""

import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, BinaryIO

# Each with what closes it.
_sessions: dict[int, tuple[Callable[..., Any], ExitStack]] = {}


def begin_session(key: int, opener: Callable[..., AbstractContextManager[Any]], *arguments: object) -> None:
    stack = ExitStack()
    _sessions[key] = stack.enter_context(opener(*arguments)), stack


def run_session(key: int, *arguments: object) -> Any:
    return _sessions[key][0](*arguments)


def end_session(key: int) -> None:
    _sessions.pop(key)[1].close()


class _Records(logging.Handler):
    """Keeps what is logged here, for the asker to log."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[tuple[str, int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.kept.append((record.name, record.levelno, record.getMessage()))


def serve(requests: BinaryIO, answers: BinaryIO, lifeline: int, scratch: str) -> None:
    """Answers requests until the asker goes.

    A request is the asker's module path and folder, then a function with its arguments.
    An answer is the exception or None, the result, and the log.
    """
    _end_with_the_asker(lifeline)
    # A terminal sends Ctrl-C to both processes. The asker decides what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tempfile.tempdir = scratch
    logger, records = logging.getLogger("onnxferry"), _Records()
    logger.handlers, logger.propagate = [records], False
    logger.setLevel(logging.INFO)
    while True:
        try:
            sys.path[:], folder = pickle.load(requests)
        except EOFError:
            return
        request = pickle.load(requests)
        error, result, records.kept = None, None, []
        try:
            os.chdir(folder)
            function, arguments = pickle.loads(request)
            del request
            result = function(*arguments)
        except Exception as raised:
            error = _sendable(raised)
        pickle.dump((error, result, records.kept), answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


def _sendable(error: Exception) -> Exception:
    """The error as its public kind. That of a library might not unpickle, or would make the asker import it."""
    kinds = (kind for kind in type(error).__mro__ if kind.__module__ == "onnxferry.errors" or kind is MemoryError)
    if kind := next(kinds, None):
        sendable: Exception = kind(str(error))
    else:
        sendable = RuntimeError(" ".join(str(error).split()) or type(error).__name__)
    vars(sendable)["code"] = type(error).__name__
    sendable.add_note("In the worker:\n" + "".join(traceback.format_exception(error)))
    return sendable


def _end_with_the_asker(lifeline: int) -> None:
    """The asker holds the other end of this pipe, and writes nothing. It closes however the asker ends."""

    def watch() -> Any:
        os.read(lifeline, 1)
        os._exit(1)

    if lifeline < 0:
        return
    if sys.platform == "linux":
        import fcntl

        # The kernel then ends this process with SIGIO, even while a runtime holds Python's lock and no thread can act.
        signal.signal(signal.SIGIO, signal.SIG_DFL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    # Whatever a runtime prints must stay out of the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    serve(os.fdopen(0, "rb"), answers, int(sys.argv[1]), sys.argv[2])


if __name__ == "__main__":
    main()
