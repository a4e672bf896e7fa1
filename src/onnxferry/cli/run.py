"""`onnxferry run`."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, cast

import onnxferry
from onnxferry.api.targets import RUNTIMES
from onnxferry.cli.options import (
    add_inputs,
    add_ops,
    add_runtime,
    add_tolerances,
    check_inputs,
    keywords,
)
from onnxferry.cli.terminal import (
    print_result,
    print_table,
    shortened,
)
from onnxferry.errors import MismatchError

if TYPE_CHECKING:
    from onnxferry.data import Data

NAME = "run"
SUMMARY = "run a model, custom ops and sequences included"
EXAMPLES = """\
  onnxferry run model.onnx --inputs in.npz -o out.npz
  onnxferry run model.onnx --inputs in.npz --expect expected.npz
  onnxferry run model.onnx --inputs ids=ids.npy --inputs mask=mask.npy -o logits.npy
  onnxferry run model.onnx --inputs test_data_set_0 --expect test_data_set_0
  onnxferry run model.onnx --dim batch=4 --compare reference"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL.onnx [--inputs IN.npz] [-o OUT.npz] [options]"
    parser.add_argument("model", type=Path, metavar="MODEL.onnx", help="the model")
    parser.add_argument("-o", dest="out", type=Path, metavar="OUT", help="an .npz, .npy, .pb or .json file to write")
    add_runtime(parser)
    add_ops(parser)
    add_inputs(parser)
    parser.add_argument("--expect", action="append", metavar="[NAME=]FILE", help="fail unless the outputs match these")
    parser.add_argument("--compare", choices=RUNTIMES, help="fail unless this runtime gives the same outputs")
    add_tolerances(parser, atol="measured from the model")


def execute(options: argparse.Namespace) -> int:
    check_inputs(options)
    try:
        outputs = onnxferry.run(**keywords(options))
    except MismatchError as error:
        _print_outputs(cast("onnxferry.Outputs", error.result), options)
        raise
    _print_outputs(outputs, options)
    return 0


def _print_outputs(outputs: "onnxferry.Outputs", options: argparse.Namespace) -> None:
    if options.inputs is None and outputs.inputs:
        _print_values(f"Inputs, made up from seed {options.seed}:", outputs.inputs)
    _print_values("Outputs:", outputs)
    if options.out:
        print_result(f"Wrote {options.out}")
    for source, largest in outputs.matches.items():
        print_result(f"The results match {source}. The largest difference is {largest:.2g}.")


def _print_values(title: str, values: Mapping[str, "Data"]) -> None:
    from onnxferry.data import describe_data
    from onnxferry.debug.series import range_of

    print_result(title)
    rows = [(name, describe_data(data), str(range_of(data))) for name, data in values.items()]
    print_table(shortened(rows), indent="  ")
