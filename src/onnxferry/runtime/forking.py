"""Makes the worker by forking, which saves it the seconds that importing onnx or TensorFlow again would take."""

import contextvars
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import NoReturn

from onnxferry.runtime import worker


class ForkedProcess:
    """The part of `subprocess.Popen` that the worker's owner uses."""

    def __init__(self, pid: int, requests: int, answers: int) -> None:
        self.pid, self.stdin, self.stdout = pid, os.fdopen(requests, "wb"), os.fdopen(answers, "rb")
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:
                pid, status = self.pid, 0
            if pid and self.returncode is None:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self, timeout: float = float("inf")) -> int:
        end = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() > end:
                raise subprocess.TimeoutExpired("the worker", timeout)
            time.sleep(0.002)
        return status

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def forked_worker(lifeline: int, scratch: str) -> ForkedProcess | None:
    """None where forking is not safe: another thread may hold a lock, which the child would never get."""
    # ONNX Runtime starts a thread when it is imported.
    if sys.platform != "linux" or threading.active_count() > 1 or "onnxruntime" in sys.modules:
        return None
    (their_requests, requests), (answers, their_answers) = os.pipe(), os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if not pid:
        _serve(their_requests, their_answers, lifeline, scratch)
    os.close(their_requests)
    os.close(their_answers)
    process = ForkedProcess(pid, requests, answers)
    # Counted only now, since NumPy's threads end themselves for a fork.
    if len(list(Path("/proc/self/task").glob("*"))) == 1:
        return process
    process.kill()
    process.wait()
    process.stdin.close()
    process.stdout.close()
    return None


def _serve(requests: int, answers: int, lifeline: int, scratch: str) -> NoReturn:
    try:
        # What belongs to the parent is never collected here, and its files and sockets must not stay open.
        gc.freeze()
        gc.enable()
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {requests, answers, lifeline}:
            os.dup2(nothing, number)
        for each in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(each, signal.SIG_DFL)
        contextvars.Context().run(worker.serve, os.fdopen(requests, "rb"), os.fdopen(answers, "wb"), lifeline, scratch)
    finally:
        os._exit(0)
