"""`onnxferry to-tf`."""

import argparse
from pathlib import Path

import onnxferry
from onnxferry.cli.options import add_ops, keywords
from onnxferry.cli.proof import add_proof, check_proof, print_proof
from onnxferry.cli.terminal import print_result, print_signature
from onnxferry.errors import listed

NAME = "to-tf"
SUMMARY = "convert an ONNX model to a TensorFlow SavedModel"
EXAMPLES = """\
  onnxferry to-tf model.onnx -o serving/1
  onnxferry to-tf model.onnx --device gpu --inputs sample.npz -o serving/2"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL.onnx [--device {cpu,gpu}] -o DIR [options]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="the model")
    add("-o", dest="folder", type=Path, required=True, metavar="DIR", help="the folder to write")
    add("--device", choices=["cpu", "gpu"], default="cpu", help="channels-last or channels-first inside (default: cpu)")
    text = "refuse a type that TensorFlow has no kernel for, rather than cast it"
    add("--no-casts", dest="casts", action="store_false", help=text)
    add_channels_last(parser)
    add_ops(parser)
    add_proof(parser)


def add_channels_last(parser: argparse.ArgumentParser) -> None:
    text = "that input or output has its channels last, as in NHWC (repeatable)"
    parser.add_argument("--channels-last", action="append", default=[], metavar="NAME", help=text)


def execute(options: argparse.Namespace) -> int:
    check_proof(options)
    saved = onnxferry.to_tensorflow(**keywords(options))
    print_result(f"Wrote {saved.folder}, with the signature serving_default")
    print_signature(saved.inputs, saved.outputs)
    if saved.optional_inputs:
        print_result(
            f"It uses the default of {listed(saved.optional_inputs)}. To send another, use the signature all_inputs."
        )
    print_proof(saved.proof, options)
    return 0
