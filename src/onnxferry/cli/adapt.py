"""`onnxferry adapt`."""

import argparse
from pathlib import Path

from onnxferry.api.targets import TARGETS
from onnxferry.cli.crosscheck import add_comparison, crosscheck
from onnxferry.cli.options import add_ops, add_timeout, dim
from onnxferry.cli.terminal import print_result
from onnxferry.io.files import check_output

NAME = "adapt"
SUMMARY = "rewrite a model so that a target takes it"
EXAMPLES = """\
  onnxferry adapt model.onnx --target ort-cpu -o adapted.onnx
  onnxferry adapt model.onnx --target tensorrt --pin channels=1 --pin items=3 -o adapted.onnx
  onnxferry adapt optimized.onnx --target onnx --inputs in.npz -o standard.onnx
  onnxferry adapt model.onnx --target onnx --ops my_ops.py --as-functions -o portable.onnx"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL.onnx --target T -o OUT.onnx [options]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="the model")
    add("--target", required=True, choices=TARGETS, metavar="T", help=f"what must take it: {', '.join(TARGETS)}")
    add("-o", dest="out", type=Path, required=True, metavar="OUT.onnx", help="the file to write")
    pins = "fix a named dimension, or the length of a sequence input, in the result (repeatable)"
    add("--pin", type=dim, action="append", default=[], metavar="NAME=N", help=pins)
    add("--as-functions", action="store_true", help="keep custom ops, defined by functions in the file")
    add_ops(parser)
    add_comparison(parser)
    add_timeout(parser)


def execute(options: argparse.Namespace) -> int:
    check = crosscheck(options)
    check_output(options.out, [path for path in (options.model, options.inputs, *options.ops) if path])

    from onnxferry.api.adapt import adapt_model
    from onnxferry.io.saving import save_model

    adapted = adapt_model(
        options.model, options.target, options.ops, options.as_functions, dict(options.pin), check, options.timeout
    )
    print_result(f"Wrote {' and '.join(map(str, save_model(adapted.model, options.out)))}")
    for change in adapted.changes or ["nothing had to change"]:
        print_result(f"  {change}")
    for line in adapted.proof + ["The results were not compared."] * options.no_compare:
        print_result(line)
    return 0
