"""Times whole processes and prints the results as a Markdown table. Linux and macOS."""

import compileall
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]

#: The command installed beside the running Python.
ONNXFERRY = Path(sys.executable).with_name("onnxferry")

# Linux starts a child's peak memory at its parent's, so a small process in between does the measuring.
_MEASURER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as report:
    print(time.perf_counter() - start, usage.ru_maxrss, file=report)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    #: Peak resident memory in MB (10^6 bytes), mapped pages included.
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_mb:.0f} MB"


def measure(command: Command, *, repeats: int = 3, before: Callable[[], object] | None = None) -> Measurement:
    """The best wall time and the worst peak memory of `repeats` runs. `before` runs ahead of each, untimed."""
    # pip compiles what it installs, but not a checkout.
    compileall.compile_dir(Path(importlib.util.find_spec("onnxferry").origin).parent, quiet=1)
    runs = []
    for _ in range(repeats):
        if before:
            before()
        # Otherwise one run pays for writing out the files of the run before it.
        os.sync()
        runs.append(_run(command))
    return _best(runs)


def measure_in_turns(
    commands: Sequence[Command], *, repeats: int, before: Callable[[], object] | None = None
) -> list[Measurement]:
    """The same for several commands. They take turns, so that all meet the same noise."""
    rounds = [[measure(command, repeats=1, before=before) for command in commands] for _ in range(repeats)]
    return [_best(runs) for runs in zip(*rounds, strict=True)]


def _best(runs: Sequence[Measurement]) -> Measurement:
    return Measurement(min(run.seconds for run in runs), max(run.peak_mb for run in runs))


def python(code: str, *arguments: str | Path) -> Command:
    """The command that runs `code` in a new interpreter."""
    return [sys.executable, "-c", code, *arguments]


def print_header() -> None:
    print("| Work | onnxferry | Baseline | Result | Target | Met |\n|---|---|---|---|---|---|", flush=True)


def print_row(work: str, ours: object, baseline: str, result: str, target: str, *, met: bool) -> bool:
    """Prints one row and returns `met`."""
    print(f"| {work} | {ours} | {baseline} | {result} | {target} | {'yes' if met else 'NO'} |", flush=True)
    return met


def _run(command: Command) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        done = subprocess.run([sys.executable, "-S", "-c", _MEASURER, report, *command], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
        seconds, peak = map(float, report.read_text().split())
    return Measurement(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6)
