"""The options of the comparison that ends every conversion, and how its verdict is printed."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from onnxferry.cli.options import Pairs, add_timeout, add_tolerances, count, dim, shape
from onnxferry.cli.terminal import print_result

if TYPE_CHECKING:
    from onnxferry import Proof


def add_proof(parser: argparse.ArgumentParser) -> None:
    """Each `dest` is a field of `proof.settings.Settings`."""
    add = parser.add_argument_group("the comparison with the original").add_argument
    add("--no-compare", dest="compare", action="store_false", help="do not run both models and compare their results")
    add("--require-proof", action="store_true", help="write nothing unless all of the results could be compared")
    text = "a set of inputs, in any form that `run` takes (repeatable; default: made up from the seed)"
    add("--inputs", action="append", metavar="[NAME=]FILE", help=text)
    add("--expect", action="append", metavar="[NAME=]FILE", help="the right outputs, one for each --inputs")
    add("--shape", type=shape, action=Pairs, metavar="NAME=D1,D2,...", help="the whole shape of an input")
    add("--dim", dest="dims", type=dim, action=Pairs, metavar="NAME=N", help="the size of a named dimension")
    add("--seed", type=count, default=0, metavar="N", help="for made-up inputs (default: 0)")
    add("--proof-json", type=Path, metavar="FILE.json", help="write what was compared, and the verdict")
    add_tolerances(parser, atol="measured from the model")
    add_timeout(parser)


def check_proof(options: argparse.Namespace) -> None:
    """Refuses flags that would have no effect. Python callers have always been free to pass such keywords."""
    given = options.inputs, options.expect, options.dims, options.rtol, options.atol
    if not options.compare and any(value is not None for value in given):
        options.parser.error("--inputs, --dim, --rtol and --atol are for the comparison, which --no-compare omits")
    if options.inputs and options.dims:
        options.parser.error("--dim sizes made-up inputs, so it cannot be combined with --inputs")


def print_proof(proof: "Proof", options: argparse.Namespace) -> None:
    """Any other verdict has been logged as a warning."""
    if proof:
        print_result(str(proof))
    elif not options.compare:
        print_result("The results were not compared.")
