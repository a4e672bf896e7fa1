"""`onnxferry to-tflite`."""

import argparse
from pathlib import Path

import onnxferry
from onnxferry.cli.options import add_ops, keywords
from onnxferry.cli.proof import add_proof, check_proof, print_proof
from onnxferry.cli.terminal import (
    print_result,
    print_signature,
)
from onnxferry.cli.to_tf import add_channels_last
from onnxferry.errors import counted

NAME = "to-tflite"
SUMMARY = "convert an ONNX model to a LiteRT (TensorFlow Lite) file of built-in ops"
EXAMPLES = """\
  onnxferry to-tflite model.onnx -o model.tflite
  onnxferry to-tflite model.onnx --shape images=1,3,320,320 --channels-last images -o model.tflite"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL.onnx -o OUT.tflite [options]"
    parser.add_argument("model", type=Path, metavar="MODEL.onnx", help="the model")
    parser.add_argument("-o", dest="out", type=Path, required=True, metavar="OUT.tflite", help="the file to write")
    add_channels_last(parser)
    add_ops(parser)
    add_proof(parser)


def execute(options: argparse.Namespace) -> int:
    check_proof(options)
    written = onnxferry.to_tflite(**keywords(options))
    ops = counted(sum(written.operators.values()), "built-in op")
    print_result(f"Wrote {written.path}, with {ops} and the signature serving_default")
    print_signature(written.inputs, written.outputs)
    print_proof(written.proof, options)
    return 0
