"""Keeps runtimes in other processes. One worker loads every model, and is replaced after a crash or a hang."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any, TypeVar

from onnxferry.targets.base import Failure

DEFAULT_SECONDS = 300.0
_T = TypeVar("_T")
_SCRIPT = Path(__file__).with_name("worker.py")
_seconds = ContextVar("seconds", default=DEFAULT_SECONDS)
_lock = threading.Lock()
# By process id, since a forked child must not share its parent's.
_workers: dict[int, subprocess.Popen[bytes]] = {}


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Inside, a load that takes longer counts as a hang."""
    token = _seconds.set(seconds)
    try:
        yield
    finally:
        _seconds.reset(token)


def ask(function: str, *arguments: object) -> Any:
    """What a function of `worker` returns, or a `Failure`."""
    with _lock:
        worker, seconds, late = _worker(), _seconds.get(), threading.Event()
        assert worker.stdin is not None
        assert worker.stdout is not None

        def give_up() -> None:
            late.set()
            worker.kill()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), give_up)
        timer.start()
        try:
            pickle.dump((function, arguments), worker.stdin)
            worker.stdin.flush()
            returned, result = pickle.load(worker.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = worker.wait()
            stop()
            if late.is_set():
                return Failure("hung", f"no answer after {seconds:g} seconds")
            return Failure("crashed", f"{signal.strsignal(-status)}" if status < 0 else f"exit status {status}")
        except BaseException:
            stop()
            raise
        finally:
            timer.cancel()
        if late.is_set():
            stop()
        return result if returned else Failure("refused", result)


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
                    worker.kill()
                wait([future], 0.05)


@atexit.register
def stop() -> None:
    """Ends the worker, if there is one."""
    if (worker := _workers.pop(os.getpid(), None)) is not None:
        worker.kill()
        with contextlib.suppress(OSError), worker:
            pass


def _worker() -> subprocess.Popen[bytes]:
    if (worker := _workers.get(os.getpid())) is None or worker.poll() is not None:
        stop()
        # -P keeps the script's neighbours from hiding the modules that it imports.
        command, pipe = [sys.executable, "-P", str(_SCRIPT)], subprocess.PIPE
        worker = _workers[os.getpid()] = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    return worker
