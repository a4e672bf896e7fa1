"""The options of the comparison that ends `adapt`, `to-tf` and `from-tf`."""

import argparse
from typing import TYPE_CHECKING

from onnxferry.cli.options import add_inputs, add_tolerances, check_inputs

if TYPE_CHECKING:
    from onnxferry.proof.crosscheck import Crosscheck


def add_comparison(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-compare", action="store_true", help="do not run both models and compare their results")
    add_inputs(parser)
    add_tolerances(parser, atol="by the size of each output")


def crosscheck(options: argparse.Namespace) -> "Crosscheck | None":
    check_inputs(options)
    if options.no_compare:
        if options.inputs or options.dims or options.rtol is not None or options.atol is not None:
            options.parser.error("--inputs, --dim, --rtol and --atol are for the comparison, which --no-compare omits")
        return None

    from onnxferry.proof.crosscheck import Crosscheck

    return Crosscheck(options.inputs, options.seed, options.dims or {}, options.rtol, options.atol)
