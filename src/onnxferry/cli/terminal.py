"""What commands print: results on standard output; notes, warnings, errors and progress on standard error."""

import itertools
import logging
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from onnxferry import progress
from onnxferry.errors import more_than, printable

if TYPE_CHECKING:
    import onnx_ir as ir

# Work that ends sooner shows no bar.
_BAR_DELAY_SECONDS = 0.7
#: How many inputs, outputs or the like a result lists.
MOST_SHOWN = 24
_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36"}


def print_result(text: str = "") -> None:
    print(for_stream(text, sys.stdout))


def print_error(message: str) -> None:
    _print_labelled("error", message)


def print_table(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    """Prints rows with their columns aligned. A row may lack its last cells."""
    table = [[for_stream(printable(cell), sys.stdout) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 60) for column in itertools.zip_longest(*table, fillvalue="")]
    for row in table:
        print_result(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip())


def shortened(rows: Sequence[Sequence[str]], limit: int = MOST_SHOWN) -> list[Sequence[str]]:
    """The first rows, and one that counts the others."""
    return [*rows[:limit], *((line,) for line in more_than(limit, rows))]


def print_sections(sections: Mapping[str, Sequence[Sequence[str]]]) -> None:
    """One table, with each title beside the first of its rows."""
    rows = (("" if place else title, *row) for title, own in sections.items() for place, row in enumerate(own))
    print_table(rows, indent="  ")


def print_signature(inputs: Sequence[Sequence[str]], outputs: Sequence[Sequence[str]]) -> None:
    sides = ("input", inputs), ("output", outputs)
    rows = ((side if at < MOST_SHOWN else "", *row) for side, own in sides for at, row in enumerate(shortened(own)))
    print_table(rows, indent="  ")


def print_written(*files: object) -> None:
    print_result(f"Wrote {' and '.join(map(str, files))}")


def typed_rows(values: Iterable["ir.Value"]) -> list[tuple[str, str]]:
    from onnxferry.analysis.types import describe_type

    return [(str(value.name), describe_type(value)) for value in values]


@contextmanager
def attached() -> Iterator[None]:
    """Shows the library's log, and on a terminal its progress."""
    logger, handler = logging.getLogger("onnxferry"), _Handler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with ExitStack() as stack:
            if sys.stderr.isatty():
                stack.enter_context(progress.shown_by(_Bars().show))
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        # A command may load its plug-ins, or read its inputs, more than once.
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        # The command prints such a line with its result.
        if getattr(record, "in_result", False) or record.getMessage() in self._printed:
            return
        self._printed.add(record.getMessage())
        _print_labelled("warning" if record.levelno >= logging.WARNING else "note", record.getMessage())


class _Bars:
    """Draws the outermost task that is open."""

    def __init__(self) -> None:
        self._busy = False

    @contextmanager
    def show(self, description: str, total: int) -> Iterator[progress.Advance]:
        if self._busy:
            yield lambda amount: None
            return
        from rich import progress as bars
        from rich.console import Console

        columns: list[Any] = [bars.TextColumn("{task.description}", markup=False), bars.BarColumn()]
        columns += [bars.TaskProgressColumn(), bars.TimeRemainingColumn()]
        bar = bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        task = bar.add_task(for_stream(description, sys.stderr), total=total)
        timer = threading.Timer(_BAR_DELAY_SECONDS, bar.start)
        self._busy = True
        timer.start()
        try:
            yield lambda amount: bar.advance(task, amount)
        finally:
            timer.cancel()
            timer.join()
            if bar.live.is_started:
                bar.stop()
            self._busy = False


def _print_labelled(label: str, message: str) -> None:
    coloured = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    head = f"\x1b[{_COLOURS[label]}m{label}:\x1b[0m" if coloured else f"{label}:"
    print(head, for_stream(message, sys.stderr), file=sys.stderr)


def for_stream(text: str, stream: TextIO) -> str:
    """Text from a user's files must not steer the terminal, or fail in its encoding."""
    text = "\n".join(map(printable, text.split("\n")))
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
