"""`onnxferry from-tf`."""

import argparse
from pathlib import Path

import onnxferry
from onnxferry.cli.options import add_ops, keywords
from onnxferry.cli.proof import add_proof, check_proof, print_proof
from onnxferry.cli.terminal import print_result, print_signature, print_written, typed_rows

NAME = "from-tf"
SUMMARY = "convert a TensorFlow SavedModel, a Keras file or a .tflite file to ONNX of standard ops"
EXAMPLES = """\
  onnxferry from-tf serving/1 -o model.onnx
  onnxferry from-tf classifier.keras --inputs sample.npz -o classifier.onnx"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL -o OUT.onnx [options]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a SavedModel's folder, or a .keras, .h5 or .tflite file")
    add("-o", dest="out", type=Path, required=True, metavar="OUT.onnx", help="the file to write")
    add("--signature", metavar="NAME", help="the signature to convert (default: the only one, or serving_default)")
    add_ops(parser)
    add_proof(parser)


def execute(options: argparse.Namespace) -> int:
    check_proof(options)
    model = onnxferry.from_tensorflow(**keywords(options))

    print_written(*model.written)
    print_signature(typed_rows(model.graph.inputs), typed_rows(model.graph.outputs))
    for change in model.changes:
        print_result(f"  {change}")
    print_proof(model.proof, options)
    return 0
