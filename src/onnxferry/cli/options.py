"""Options that several commands share."""

import argparse
import math
from pathlib import Path

RUNTIMES = ("ort", "reference", "tensorflow")


def add_ops(parser: argparse.ArgumentParser) -> None:
    text = "a Python file that defines custom ops; it is run as code (repeatable)"
    parser.add_argument("--ops", type=Path, action="append", default=[], metavar="FILE.py", help=text)


def add_inputs(parser: argparse.ArgumentParser) -> None:
    """`--inputs`, and `--seed` and `--dim` for made-up ones. Pass them on as `inputs, seed, dict(dim)`."""
    add = parser.add_argument_group("inputs").add_argument
    add("--inputs", type=Path, metavar="IN.npz", help="arrays by input name (default: made up from the seed)")
    add("--seed", type=count, default=0, metavar="N", help="for made-up inputs (default: 0)")
    add("--dim", type=dim, action="append", default=[], metavar="NAME=N", help="the size of a named dimension in them")


def add_tolerances(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rtol", type=_tolerance, metavar="X", help="relative tolerance for floats (default: 1e-4)")
    parser.add_argument("--atol", type=_tolerance, metavar="X", help="absolute tolerance for floats (default: 1e-5)")


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a size, as in batch=4")
    return name, count(size)


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
