"""`onnxferry extract`."""

import argparse
import shlex
from pathlib import Path

from onnxferry.cli.options import add_ops, add_stepping, iteration, stepping
from onnxferry.cli.terminal import print_result, print_table
from onnxferry.io.files import check_output

NAME = "extract"
SUMMARY = "cut a body, or the part between values, out as a model that runs"
EXAMPLES = """\
  onnxferry extract model.onnx outer/body/inner/body -o body.onnx
  onnxferry extract model.onnx outer/body/inner/body --inputs in.npz --iteration 2,5 -o body.onnx
  onnxferry extract model.onnx outer/body --from state --to logits -o part.onnx"""

_VALUES_SHOWN = 24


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
    if not (options.path or options.start or options.end):
        options.parser.error("give a PATH, or --from or --to. `onnxferry view MODEL` prints the paths")
    settings = stepping(options)
    sources = [path for path in (options.model, options.inputs, *options.ops) if path]
    check_output(options.out, sources)
    arrays = options.out.with_name(f"{options.out.stem}.inputs.npz")
    if options.inputs or options.iteration is not None:
        check_output(arrays, sources)

    from onnxferry.api.extract import extract
    from onnxferry.io.arrays import write_arrays
    from onnxferry.io.saving import save_model, sources_of
    from onnxferry.runtime.feeds import describe_type, fed_inputs

    model, inputs = extract(
        options.model, options.path, start=options.start, end=options.end, iteration=options.iteration, **settings
    )
    written = save_model(model, options.out)
    if inputs is not None:
        write_arrays(arrays, inputs, [*sources, *sources_of(model)])
    print_result(f"Wrote {' and '.join(map(str, written + [arrays] * (inputs is not None)))}")
    rows = []
    for title, values in (("inputs", fed_inputs(model)), ("outputs", list(model.graph.outputs))):
        shown = [(str(value.name), describe_type(value)) for value in values[:_VALUES_SHOWN]]
        more = [(f"and {len(values) - _VALUES_SHOWN:,} more", "")] if len(values) > _VALUES_SHOWN else []
        rows += [("" if place else title, *row) for place, row in enumerate([*shown, *more] or [("none", "")])]
    counts = f"{len(model.graph):,}, with {len(model.graph.initializers):,} initializers"
    print_table([*rows, ("nodes", counts, "")], indent="  ")
    if inputs is not None:
        ops = [part for file in options.ops for part in ("--ops", str(file))]
        print_result(
            f"To replay it: {shlex.join(['onnxferry', 'trace', str(options.out), '--inputs', str(arrays), *ops])}"
        )
    return 0
