"""`onnxferry view`."""

import argparse
from pathlib import Path

import onnxferry
from onnxferry.api.targets import TARGETS
from onnxferry.cli import trace
from onnxferry.cli.feeding import print_feeding
from onnxferry.cli.from_lbann import input_shape
from onnxferry.cli.options import Pairs, add_ops, keywords
from onnxferry.cli.terminal import print_result

NAME = "view"
SUMMARY = "draw a model with its loops and branches nested in place"
EXAMPLES = """\
  onnxferry view model.onnx
  onnxferry view model.onnx -o graph.html
  onnxferry view model.onnx --trace --inputs in.npz --stop-at-nan -o graph.html
  onnxferry view my_lbann_run/ -o graph.svg"""

# Every other flag is for a trace.
_OF_THE_DRAWING = {"model", "out", "target", "ops", "weights", "reader", "input_shapes"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [-o OUT.html | -o OUT.svg] [options]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file, an LBANN model file, or the folder of a run")
    add("-o", dest="out", type=Path, metavar="OUT", help="an .html page or an .svg picture (default: print a tree)")
    text = "mark what `check` finds for it (repeatable; default: ort-cpu)"
    add("--target", action="append", default=[], choices=TARGETS, metavar="T", help=text)
    add_ops(parser)
    text = "run the model as `trace` does, and put its iterations in the page"
    add("--trace", action="store_const", const=True, help=text)
    trace.add_tracing(parser)
    add = parser.add_argument_group("an LBANN model, as for from-lbann").add_argument
    add("--weights", type=Path, metavar="PATH", help="its weights, for their statistics")
    add("--reader", type=Path, metavar="FILE", help="the data reader, which can tell shapes")
    text = "one sample's shape"
    add("--input", dest="input_shapes", type=input_shape, action=Pairs, metavar="LAYER=D1,D2,...", help=text)


def execute(options: argparse.Namespace) -> int:
    trace.check_tracing(options)
    arguments, defaults = keywords(options), keywords(options.parser.parse_args(["MODEL"]))
    is_traced = any(arguments.get(name) != defaults.get(name) for name in arguments.keys() - _OF_THE_DRAWING)
    if is_traced and options.out is None:
        options.parser.error("a trace is shown in a page: add -o OUT.html, or use `onnxferry trace` for a table")
    drawn = onnxferry.view(**arguments)
    print_result(str(drawn) if options.out is None else f"Wrote {options.out}")
    print_feeding(drawn.feeding)
    return 0 if drawn.trace is None else trace.conclude(drawn.trace)
