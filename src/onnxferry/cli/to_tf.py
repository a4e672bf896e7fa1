"""`onnxferry to-tf`."""

import argparse
from pathlib import Path

from onnxferry.cli.crosscheck import add_comparison, crosscheck
from onnxferry.cli.options import add_ops
from onnxferry.cli.terminal import print_result, print_table
from onnxferry.io.files import check_output_folder

NAME = "to-tf"
SUMMARY = "convert an ONNX model to a TensorFlow SavedModel"
EXAMPLES = """\
  onnxferry to-tf model.onnx -o serving/1
  onnxferry to-tf model.onnx --device gpu --inputs sample.npz -o serving/2"""

_PORTS_SHOWN = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL.onnx [--device {cpu,gpu}] -o DIR [options]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="the model")
    add("-o", dest="out", type=Path, required=True, metavar="DIR", help="the folder to write")
    add("--device", choices=["cpu", "gpu"], default="cpu", help="channels-last or channels-first inside (default: cpu)")
    add("--no-casts", action="store_true", help="refuse a type that TensorFlow has no kernel for, rather than cast it")
    add_ops(parser)
    add_comparison(parser)


def execute(options: argparse.Namespace) -> int:
    check = crosscheck(options)
    check_output_folder(options.out, lambda _: True, filter(None, [options.model, options.inputs, *options.ops]))

    from onnxferry.api.to_tensorflow import write_tensorflow

    arguments = options.model, options.out, options.device, options.ops, not options.no_casts
    conversion, verdict = write_tensorflow(*arguments, check)
    print_result(f"Wrote {options.out}, with the signature serving_default")
    table = []
    for side, ports in (("input", conversion.inputs), ("output", conversion.outputs)):
        rows = [(side, *row) for port in ports for row in port.describe()]
        more = [("", f"and {len(rows) - _PORTS_SHOWN:,} more", "", "")] if len(rows) > _PORTS_SHOWN else []
        table += [*rows[:_PORTS_SHOWN], *more]
    print_table(table, indent="  ")
    if verdict:
        print_result(verdict)
    return 0
