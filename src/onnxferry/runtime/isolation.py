"""The one worker: a process that runs all that may crash or hang. It is replaced after either."""

import atexit
import contextlib
import itertools
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, ParamSpec, Self, TypeVar, cast

from onnxferry import onnx_runtime  # noqa: F401 - its logger drops what a later worker says again
from onnxferry.errors import OnnxferryError, RunError
from onnxferry.runtime.forking import ForkedProcess, forked_worker
from onnxferry.runtime.worker import begin_session, end_session, run_session

DEFAULT_SECONDS = 300.0
# A worker that has closed its pipes gets this long to end by itself, so that its status tells why.
_SECONDS_TO_END = 5.0
_T = TypeVar("_T")
_P = ParamSpec("_P")
_SCRIPT = Path(__file__).with_name("worker.py")
_seconds = ContextVar("seconds", default=DEFAULT_SECONDS)
_lock = threading.RLock()
_keys = itertools.count()


@dataclass(frozen=True)
class Failure:
    """Why a runtime did not load a model."""

    kind: Literal["refused", "crashed", "hung"]
    message: str
    #: For a refusal, the name of the runtime's exception class, such as "NotImplemented".
    code: str = ""


class WorkerLostError(RunError):
    """The worker crashed or ran out of time. All that it held is gone."""

    def __init__(self, failure: Failure, runtime: str = "the runtime") -> None:
        super().__init__(f"{runtime} {failure.kind}: {failure.message}.")
        self.failure = failure


class _Worker:
    def __init__(self, process: "subprocess.Popen[bytes] | ForkedProcess", lifeline: int, scratch: str) -> None:
        #: Its temporary files go into `scratch`, so that they can be removed after it was killed.
        self.process, self._lifeline, self.scratch = process, lifeline, scratch

    @staticmethod
    def started(start: Callable[[int, str], "subprocess.Popen[bytes] | ForkedProcess | None"]) -> "_Worker | None":
        scratch, (theirs, lifeline) = tempfile.mkdtemp(prefix="onnxferry-"), os.pipe()
        process = start(theirs, scratch)
        os.close(theirs)
        if process is None:
            os.close(lifeline)
            Path(scratch).rmdir()
            return None
        return _Worker(process, lifeline, scratch)

    def exchange(self, request: bytes) -> Any:
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        for part in (sys.path, str(Path.cwd())), request:
            pickle.dump(part, self.process.stdin, pickle.HIGHEST_PROTOCOL)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def end(self) -> None:
        self.process.kill()
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()
        self.process.wait()
        os.close(self._lifeline)
        shutil.rmtree(self.scratch, ignore_errors=True)


# By process id, since a forked child must not share its parent's.
_workers: dict[int, _Worker] = {}


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Inside, a request that takes longer counts as a hang."""
    token = _seconds.set(seconds)
    try:
        yield
    finally:
        _seconds.reset(token)


def call(function: Callable[_P, _T], *arguments: _P.args, **_: _P.kwargs) -> _T:
    """Calls a module's top-level function in the worker. Its log and its refusals arrive here.

    Raises:
        WorkerLostError: It crashed or hung.
    """
    request = pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)
    with _lock:
        worker, seconds, late = current(), _seconds.get(), threading.Event()

        def give_up() -> None:
            late.set()
            worker.process.kill()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), give_up)
        timer.start()
        try:
            error, result, records = worker.exchange(request)
        except (EOFError, OSError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(_SECONDS_TO_END)
            stop()
            if late.is_set():
                raise WorkerLostError(Failure("hung", f"no answer after {seconds:g} seconds")) from None
            status = worker.process.wait()
            cause = f"{signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
            raise WorkerLostError(Failure("crashed", cause)) from None
        except BaseException:
            stop()
            raise
        finally:
            timer.cancel()
        if late.is_set():
            stop()
    for name, level, message in records:
        logging.getLogger(name).log(level, message)
    if error is not None:
        raise error
    return cast(_T, result)


def ask(function: Callable[_P, _T], *arguments: _P.args, **keywords: _P.kwargs) -> _T | Failure:
    """The same with a `Failure` in place of an exception."""
    return or_failure(lambda: call(function, *arguments, **keywords))


def or_failure(asking: Callable[[], _T]) -> _T | Failure:
    """The result of a function that asks the worker, or why it has none."""
    try:
        return asking()
    except WorkerLostError as error:
        return error.failure
    except (OnnxferryError, RuntimeError, MemoryError) as error:
        return Failure("refused", str(error) or type(error).__name__, getattr(error, "code", ""))


@contextlib.contextmanager
def meanwhile(asking: Callable[[], _T]) -> Iterator[Callable[[], _T]]:
    """Starts a function that asks the worker, and yields one that waits for its result."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(copy_context().run, asking)
        try:
            yield future.result
        finally:
            while not future.done():
                if (worker := _workers.get(os.getpid())) is not None:
                    worker.process.kill()
                wait([future], 0.05)


@atexit.register
def stop() -> None:
    """Ends the worker, if there is one."""
    if (worker := _workers.pop(os.getpid(), None)) is not None:
        worker.end()


def current() -> _Worker:
    """The worker, which is started if there is none."""
    with _lock:
        if (worker := _workers.get(os.getpid())) is None or worker.process.poll() is not None:
            stop()
            worker = _Worker.started(_spawned_worker)
            assert worker is not None
            _workers[os.getpid()] = worker
        return worker


def start_early() -> None:
    """Call this when the libraries that a job needs are imported. The worker is forked now, if that is safe."""
    with _lock:
        if os.getpid() not in _workers and (worker := _Worker.started(forked_worker)) is not None:
            _workers[os.getpid()] = worker


def _spawned_worker(lifeline: int, scratch: str) -> "subprocess.Popen[bytes]":
    passed, pipe = [lifeline] if os.name == "posix" else [], subprocess.PIPE
    # -P keeps the script's neighbours from hiding the modules that it imports.
    command = [sys.executable, "-P", str(_SCRIPT), str(lifeline if passed else -1), scratch]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, pass_fds=passed)


class WorkerSession:
    """A function that stays open in the worker. After a crash or a hang it is opened again.

    `opener` is called there with the `arguments`, and gives it as a context manager.
    """

    def __init__(
        self, runtime: str, opener: Callable[..., contextlib.AbstractContextManager[Any]], *arguments: object
    ) -> None:
        self._runtime, self._opener, self._arguments, self._key = runtime, opener, arguments, next(_keys)
        self._worker: _Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        worker = self._worker
        return worker is not None and worker is _workers.get(os.getpid()) and worker.process.poll() is None

    def open(self) -> None:
        """Unless it is open. `ask` does that too."""
        if not self.is_open:
            worker = current()
            self._call(begin_session, self._opener, *self._arguments)
            self._worker = worker

    def ask(self, *arguments: object) -> Any:
        """Calls the function."""
        self.open()
        return self._call(run_session, *arguments)

    def close(self) -> None:
        if self.is_open:
            with contextlib.suppress(WorkerLostError):
                call(end_session, self._key)
        self._worker = None

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return call(function, self._key, *arguments)
        except WorkerLostError as error:
            raise WorkerLostError(error.failure, self._runtime) from None
