"""The `onnxferry` command. Each subcommand is a module that parses, calls the API and prints.

Nothing heavy is imported until a subcommand runs, so that help and mistakes are answered at once.
"""

import argparse
import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from onnxferry.cli import (
    adapt,
    check,
    extract,
    from_lbann,
    from_tf,
    ops,
    run,
    terminal,
    to_lbann,
    to_tf,
    to_tflite,
    to_torch,
    trace,
    view,
)
from onnxferry.collector import imports_frozen
from onnxferry.errors import OnnxferryError, UsageError
from onnxferry.io.files import ENDING_SIGNALS
from onnxferry.version import __version__

_COMMANDS = (
    from_lbann,
    to_lbann,
    to_tf,
    to_tflite,
    to_torch,
    from_tf,
    check,
    adapt,
    run,
    view,
    extract,
    trace,
    ops,
)
_REFUSED, _INTERRUPTED = 1, 130

# Python's last collections would scan every module, which takes a fifth of a short command's time.
atexit.register(gc.freeze)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnxferry",
        description="Get a model from where it was trained to where it must run, through ONNX.",
        epilog="`onnxferry COMMAND --help` shows a command's options and an example.",
        allow_abbrev=False,
    )
    debug = "show the traceback of an error"
    parser.add_argument("--version", action="version", version=f"onnxferry {__version__}")
    parser.add_argument("--debug", action="store_true", help=debug)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        command = commands.add_parser(
            module.NAME,
            help=module.SUMMARY,
            description=f"{module.SUMMARY[0].upper()}{module.SUMMARY[1:]}.",
            epilog=f"examples:\n{module.EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help=debug)
        command.set_defaults(execute=module.execute, parser=command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 when done and 1 for a refusal. A wrong command line exits with 2."""
    options = build_parser().parse_args(arguments)
    parser: argparse.ArgumentParser = options.parser
    try:
        with terminal.attached(), _termination_as_interrupt(), imports_frozen():
            status: int = options.execute(options)
            sys.stdout.flush()
            return status
    except UsageError as error:
        parser.error(terminal.for_stream(str(error), sys.stderr))
    except KeyboardInterrupt:
        # After SIGHUP there is no terminal to print to.
        with suppress(OSError):
            terminal.print_error("interrupted.")
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _REFUSED
    except Exception as error:
        if options.debug:
            raise
        terminal.print_error(_message(error))
        return _REFUSED


def _message(error: Exception) -> str:
    if isinstance(error, OnnxferryError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory."
    return f"internal error ({type(error).__name__}: {error}). Please report it, with the output of --debug."


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """A batch system ends a job with SIGTERM, a closed terminal with SIGHUP. As Ctrl-C, they leave no draft."""

    def interrupt(*_: object) -> NoReturn:
        raise KeyboardInterrupt

    # Under nohup, SIGHUP must stay ignored.
    numbers = [number for number in ENDING_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
