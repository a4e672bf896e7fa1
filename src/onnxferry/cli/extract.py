"""`onnxferry extract`."""

import argparse
import shlex
from pathlib import Path

import onnxferry
from onnxferry.cli.options import add_ops, add_stepping, check_inputs, iteration, keywords
from onnxferry.cli.terminal import print_result, print_sections, print_written, shortened, typed_rows

NAME = "extract"
SUMMARY = "cut a body, or the part between values, out as a model that runs"
EXAMPLES = """\
  onnxferry extract model.onnx outer/body/inner/body -o body.onnx
  onnxferry extract model.onnx outer/body/inner/body --inputs in.npz --iteration 2,5 -o body.onnx
  onnxferry extract model.onnx outer/body --from state --to logits -o part.onnx"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL.onnx [PATH] -o OUT.onnx [options]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="the model")
    add("path", nargs="?", default="", metavar="PATH", help="a body, function or node, as `view` prints it")
    add("-o", dest="out", type=Path, required=True, metavar="OUT.onnx", help="the file to write")
    add("--from", dest="start", action="append", default=[], metavar="VALUE", help="make it an input (repeatable)")
    add("--to", dest="end", action="append", default=[], metavar="VALUE", help="make it an output (repeatable)")
    add("--iteration", type=iteration, metavar="I,J", help="write the inputs that it had then to OUT.inputs.npz")
    add_ops(parser)
    add_stepping(parser)


def execute(options: argparse.Namespace) -> int:
    check_inputs(options)
    part = onnxferry.extract(**keywords(options))

    from onnxferry.runtime.feeds import fed_inputs

    model = part.model
    print_written(*part.written)
    inputs, outputs = (shortened(typed_rows(side)) or [("none",)] for side in (fed_inputs(model), model.graph.outputs))
    counts = f"{len(model.graph):,}, with {len(model.graph.initializers):,} initializers"
    print_sections({"inputs": inputs, "outputs": outputs, "nodes": [(counts,)]})
    if part.inputs is not None:
        ops = [word for file in options.ops for word in ("--ops", str(file))]
        command = ["onnxferry", "trace", str(options.out), "--inputs", str(part.written[-1]), *ops]
        print_result(f"To replay it: {shlex.join(command)}")
    return 0
