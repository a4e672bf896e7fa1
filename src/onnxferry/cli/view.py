"""`onnxferry view`."""

import argparse
from pathlib import Path

from onnxferry.api.targets import TARGETS
from onnxferry.cli import trace
from onnxferry.cli.from_lbann import input_shape
from onnxferry.cli.options import add_ops
from onnxferry.cli.terminal import print_result
from onnxferry.errors import OnnxferryError
from onnxferry.io.files import check_output

NAME = "view"
SUMMARY = "draw a model with its loops and branches nested in place"
EXAMPLES = """\
  onnxferry view model.onnx
  onnxferry view model.onnx -o graph.html
  onnxferry view model.onnx --trace --inputs in.npz --stop-at-nan -o graph.html
  onnxferry view my_lbann_run/ -o graph.svg"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [-o OUT.html | -o OUT.svg] [options]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file, an LBANN model file, or the folder of a run")
    add("-o", dest="out", type=Path, metavar="OUT", help="an .html page or an .svg picture (default: print a tree)")
    text = "mark what `check` finds for it (repeatable; default: ort-cpu)"
    add("--target", action="append", default=[], choices=TARGETS, metavar="T", help=text)
    add_ops(parser)
    add("--trace", action="store_true", help="run the model as `trace` does, and put its iterations in the page")
    trace.add_tracing(parser)
    add = parser.add_argument_group("an LBANN model, as for from-lbann").add_argument
    add("--weights", type=Path, metavar="PATH", help="its weights, for their statistics")
    add("--reader", type=Path, metavar="FILE", help="the data reader, which can tell shapes")
    add("--input", type=input_shape, action="append", default=[], metavar="LAYER=D1,D2,...", help="one sample's shape")


def execute(options: argparse.Namespace) -> int:
    settings, suffix = trace.tracing(options), options.out.suffix.lower() if options.out else None
    if suffix not in (None, ".html", ".htm", ".svg"):
        options.parser.error("-o takes the name of an .html or .svg file")
    defaults = trace.tracing(options.parser.parse_args(["MODEL"])) | {"ops": options.ops}
    tracing = options.trace or settings != defaults
    if tracing and suffix in (None, ".svg"):
        options.parser.error("a trace is shown in a page: add -o OUT.html, or use `onnxferry trace` for a table")
    if options.out:
        check_output(options.out, trace.sources(options))

    from onnxferry.api.trace import trace as run_trace
    from onnxferry.api.view import draw, findings_for, is_lbann, open_model, title_of

    if tracing and (is_lbann(options.model) or options.weights or options.reader or options.input):
        raise OnnxferryError(f"{options.model}: to trace an LBANN model, convert it with `onnxferry from-lbann` first.")
    model = open_model(options.model, options.weights, options.reader, dict(options.input))
    # From the file, since the model to draw may have been mended.
    traced = run_trace(options.model, **settings) if tracing else None
    findings = findings_for(options.model, model, options.target, options.ops)
    drawn = draw(model, title_of(options.model), options.ops, findings, traced)
    if options.out is None:
        print_result(str(drawn))
        return 0
    drawn.save(options.out)
    print_result(f"Wrote {options.out}")
    return 0 if traced is None else trace.conclude(traced)
