"""Options that several commands share."""

import argparse
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from onnxferry.api.targets import RUNTIMES

# What the namespace holds beside the function's arguments.
_NOT_KEYWORDS = ("debug", "execute", "parser")


def keywords(options: argparse.Namespace, *, but: Collection[str] = ()) -> dict[str, Any]:
    """The arguments of the command's function. Each flag's `dest` is a keyword, and None leaves it at its default.

    Args:
        options: The parsed command line.
        but: The flags that only say how to print.
    """
    given = {name: value for name, value in vars(options).items() if value is not None}
    return {name: value for name, value in given.items() if name not in _NOT_KEYWORDS and name not in but}


class Pairs(argparse.Action):
    """Collects a repeated NAME=VALUE flag in a dict. Its `type` returns the pair."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, pair: Any, flag: str | None = None
    ) -> None:
        name, value = pair
        pairs = dict(getattr(namespace, self.dest) or {})
        if pairs.setdefault(name, value) != value:
            parser.error(f"{flag} gives two values for {name!r}")
        setattr(namespace, self.dest, pairs)


def add_ops(parser: argparse.ArgumentParser) -> None:
    text = "a Python file that defines custom ops; it is run as code (repeatable)"
    parser.add_argument("--ops", type=Path, action="append", default=[], metavar="FILE.py", help=text)


def add_inputs(parser: argparse.ArgumentParser, group: Any = None) -> None:
    """`--inputs`, and `--seed`, `--dim` and `--shape` for made-up ones. By default they get a group of their own."""
    add = (group or parser.add_argument_group("inputs")).add_argument
    text = ".npz, .npy, .pb, .json, an image or a test_data_set folder (repeatable; default: made up from the seed)"
    add("--inputs", action="append", metavar="[NAME=]FILE", help=text)
    add("--seed", type=count, default=0, metavar="N", help="for made-up inputs (default: 0)")
    add("--dim", dest="dims", type=dim, action=Pairs, metavar="NAME=N", help="the size of a named dimension")
    add("--shape", type=shape, action=Pairs, metavar="NAME=D1,D2,...", help="the whole shape of an input")


def check_inputs(options: argparse.Namespace) -> None:
    if options.inputs and options.dims:
        options.parser.error("--dim sizes made-up inputs, so it cannot be combined with --inputs")


def add_runtime(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runtime", choices=RUNTIMES, default="ort", help="what runs it (default: ort)")


def add_stepping(parser: argparse.ArgumentParser) -> None:
    """How a model is run iteration by iteration."""
    add_inputs(parser)
    add_runtime(parser)
    text = "stop when its loops have run this many in all (default: 2000000)"
    parser.add_argument("--max-iterations", type=count, metavar="N", help=text)


def add_tolerances(parser: argparse.ArgumentParser, atol: str = "1e-5") -> None:
    parser.add_argument("--rtol", type=_tolerance, metavar="X", help="relative tolerance for floats (default: 1e-4)")
    parser.add_argument("--atol", type=_tolerance, metavar="X", help=f"absolute tolerance for floats (default: {atol})")


def add_timeout(parser: argparse.ArgumentParser) -> None:
    text = "how long a runtime may take before it counts as hung (default: 300)"
    parser.add_argument("--timeout", type=_seconds, metavar="SECONDS", help=text)


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def iteration(text: str) -> tuple[int, ...]:
    try:
        return tuple(count(index.strip()) for index in text.split(","))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an index from 0 for each loop, as in 2,5") from None


def pair(text: str, what: str, *, may_be_empty: bool = False) -> tuple[str, str]:
    """NAME=VALUE, where the name may hold an equals sign."""
    name, _, value = text.rpartition("=")
    if not name or not (value or may_be_empty):
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
    return name, value


def dim(text: str) -> tuple[str, int]:
    name, size = pair(text, "a name and a size, as in batch=4")
    return name, count(size)


def shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, sizes = pair(text, "a name and a shape, as in image=1,3,224,224", may_be_empty=True)
    sizes = sizes.strip(" []()").removesuffix(",")
    return name, tuple(map(count, re.split(r"\s*[,x\s]\s*", sizes))) if sizes else ()


def _seconds(text: str) -> float:
    if not (seconds := _tolerance(text)):
        raise argparse.ArgumentTypeError("the time must be above 0")
    return seconds


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
