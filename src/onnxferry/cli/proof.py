"""The options of the comparison that ends every conversion, and how its verdict is printed."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from onnxferry.cli.options import add_inputs, add_timeout, add_tolerances, check_inputs
from onnxferry.cli.terminal import print_result

if TYPE_CHECKING:
    from onnxferry import Proof


def add_proof(parser: argparse.ArgumentParser) -> None:
    """Each `dest` is a field of `proof.settings.Settings`."""
    group = parser.add_argument_group("the comparison with the original")
    add = group.add_argument
    add("--no-compare", dest="compare", action="store_false", help="do not run both models and compare their results")
    add("--require-proof", action="store_true", help="write nothing unless all of the results could be compared")
    add_inputs(parser, group)
    add("--expect", action="append", metavar="[NAME=]FILE", help="the right outputs, one for each --inputs")
    add("--proof-json", type=Path, metavar="FILE.json", help="write what was compared, and the verdict")
    add_tolerances(parser, atol="measured from the model")
    add_timeout(parser)


def check_proof(options: argparse.Namespace) -> None:
    """Refuses flags that would have no effect. A program may pass them, and switch only `compare`."""
    given = options.inputs, options.dims, options.rtol, options.atol
    if not options.compare and any(value is not None for value in given):
        options.parser.error("--inputs, --dim, --rtol and --atol are for the comparison, which --no-compare omits")
    check_inputs(options)


def print_proof(proof: "Proof", options: argparse.Namespace) -> None:
    """Any other verdict has been logged as a warning."""
    if proof:
        print_result(str(proof))
    elif not options.compare:
        print_result("The results were not compared.")
