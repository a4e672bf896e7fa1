"""`onnxferry from-tf`."""

import argparse
from pathlib import Path

from onnxferry.cli.crosscheck import add_comparison, crosscheck
from onnxferry.cli.options import add_ops
from onnxferry.cli.terminal import print_result, print_table
from onnxferry.io.files import check_output

NAME = "from-tf"
SUMMARY = "convert a TensorFlow SavedModel or a Keras file to ONNX of standard ops"
EXAMPLES = """\
  onnxferry from-tf serving/1 -o model.onnx
  onnxferry from-tf classifier.keras --inputs sample.npz -o classifier.onnx"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL -o OUT.onnx [options]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a SavedModel's folder, or a .keras or .h5 file")
    add("-o", dest="out", type=Path, required=True, metavar="OUT.onnx", help="the file to write")
    add("--signature", metavar="NAME", help="the signature to convert (default: the only one, or serving_default)")
    add_ops(parser)
    add_comparison(parser)


def execute(options: argparse.Namespace) -> int:
    check = crosscheck(options)
    check_output(options.out, filter(None, [options.model, options.inputs, *options.ops]))

    from onnxferry.api.from_tensorflow import read_tensorflow
    from onnxferry.io.saving import save_model
    from onnxferry.runtime.feeds import describe_type

    model, changes, verdict = read_tensorflow(options.model, options.signature, options.ops, check)
    print_result(f"Wrote {' and '.join(map(str, save_model(model, options.out)))}")
    sides = ("input", model.graph.inputs), ("output", model.graph.outputs)
    print_table([(side, str(v.name), describe_type(v)) for side, values in sides for v in values], indent="  ")
    for change in changes:
        print_result(f"  {change}")
    if verdict:
        print_result(verdict)
    return 0
