"""`onnxferry to-torch`."""

import argparse
from pathlib import Path

import onnxferry
from onnxferry.cli.from_lbann import add_run
from onnxferry.cli.options import add_ops, keywords
from onnxferry.cli.proof import add_proof, check_proof, print_proof
from onnxferry.cli.terminal import MOST_SHOWN, print_result, print_signature
from onnxferry.errors import listed

NAME = "to-torch"
SUMMARY = "convert an ONNX model or an LBANN run to PyTorch source"
EXAMPLES = """\
  onnxferry to-torch model.onnx -o model/
  onnxferry to-torch my_run/ -o model/"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL -o DIR [options]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file, or the folder or model file of an LBANN run")
    add("-o", dest="folder", type=Path, required=True, metavar="DIR", help="the folder to write")
    add_ops(parser)
    add_proof(parser)
    add_run(parser, shapes="input_shapes")


def execute(options: argparse.Namespace) -> int:
    check_proof(options)
    written = onnxferry.to_torch(**keywords(options))
    print_result(f"Wrote {written.folder}. `load()` in its model.py returns the module.")
    print_signature(written.inputs, written.outputs)
    if written.training_inputs is not None:
        print_result(f"`train_step` in its train.py takes a batch of {listed(written.training_inputs, MOST_SHOWN)}.")
    print_proof(written.proof, options)
    return 0
