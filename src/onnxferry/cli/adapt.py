"""`onnxferry adapt`."""

import argparse
from pathlib import Path

from onnxferry.cli.options import add_ops
from onnxferry.cli.terminal import print_result
from onnxferry.files import check_output

NAME = "adapt"
SUMMARY = "rewrite a model so that a target takes it"
EXAMPLES = """\
  onnxferry adapt optimized.onnx --target onnx -o standard.onnx
  onnxferry adapt model.onnx --target onnx --ops my_ops.py --as-functions -o portable.onnx"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx", help="the model")
    parser.add_argument("--target", required=True, choices=["onnx"], help="what must take the result")
    parser.add_argument("-o", dest="out", type=Path, required=True, metavar="OUT.onnx", help="the file to write")
    parser.add_argument("--as-functions", action="store_true", help="keep custom ops, defined by functions in the file")
    add_ops(parser)


def execute(options: argparse.Namespace) -> int:
    check_output(options.out, [options.model, *options.ops])

    from onnxferry.api.adapt import adapt_model
    from onnxferry.graph.saving import save_model

    model, changes = adapt_model(options.model, options.target, options.ops, options.as_functions)
    print_result(f"Wrote {' and '.join(map(str, save_model(model, options.out)))}")
    for change in changes or ["nothing had to change"]:
        print_result(f"  {change}")
    return 0
