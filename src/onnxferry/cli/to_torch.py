"""`onnxferry to-torch`."""

import argparse
from pathlib import Path

import onnxferry
from onnxferry.cli.from_lbann import add_run
from onnxferry.cli.options import add_ops, keywords
from onnxferry.cli.proof import add_proof, check_proof, print_proof
from onnxferry.cli.terminal import print_result, print_table
from onnxferry.errors import listed, more_than

NAME = "to-torch"
SUMMARY = "convert an ONNX model or an LBANN run to PyTorch source"
EXAMPLES = """\
  onnxferry to-torch model.onnx -o model/
  onnxferry to-torch my_run/ -o model/"""

_TENSORS_SHOWN = 24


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
    table = []
    for side, tensors in (("input", written.inputs), ("output", written.outputs)):
        table += [(side, *tensor) for tensor in tensors[:_TENSORS_SHOWN]]
        table += [("", line, "") for line in more_than(_TENSORS_SHOWN, tensors)]
    print_table(table, indent="  ")
    if written.training_inputs is not None:
        print_result(
            f"`train_step` in its train.py takes a batch of {listed(written.training_inputs, _TENSORS_SHOWN)}."
        )
    print_proof(written.proof, options)
    return 0
