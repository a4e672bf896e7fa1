"""`onnxferry trace`."""

import argparse
from pathlib import Path

import onnxferry
from onnxferry.api.targets import RUNTIMES
from onnxferry.cli.options import (
    add_ops,
    add_stepping,
    add_tolerances,
    check_inputs,
    iteration,
    keywords,
)
from onnxferry.cli.terminal import (
    print_error,
    print_result,
    print_table,
)
from onnxferry.errors import more_than, printable

NAME = "trace"
SUMMARY = "record the values inside nested loops, iteration by iteration"
EXAMPLES = """\
  onnxferry trace model.onnx --inputs in.npz --stop-at-nan
  onnxferry trace model.onnx --inputs in.npz --value outer/body/inner/body/state -o values.npz
  onnxferry trace model.onnx --inputs in.npz --compare reference
  onnxferry trace model.onnx --inputs in.npz --compare-model adapted.onnx
  onnxferry trace int8.onnx --inputs in.npz --compare-model model.onnx --profile"""

_NODES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL.onnx [--inputs IN.npz] [-o OUT.npz] [options]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="the model")
    add("-o", dest="out", type=Path, metavar="OUT.npz", help="where to write the outputs and the chosen values")
    add("--value", dest="values", action="append", metavar="PATH", help="show and save its iterations (repeatable)")
    add_ops(parser)
    add_tracing(parser)


def add_tracing(parser: argparse.ArgumentParser) -> None:
    """The options that `view` shares. `check_tracing` refuses those that do not go together."""
    add_stepping(parser)
    add = parser.add_argument_group("tracing").add_argument
    text = "record only this one, counted from 0, or a range such as 2,100-200"
    add("--iteration", type=_iterations, default=(), metavar="I,J", help=text)
    add("--stop-at-nan", action="store_true", help="stop at the first NaN or infinity")
    add("--allow-infinity", action="store_true", help="with --stop-at-nan, go on past infinities")
    add("--compare", choices=RUNTIMES, help="stop at the first value that differs on this runtime")
    add("--compare-model", type=Path, metavar="OTHER.onnx", help="stop at the first value that differs in this model")
    add("--profile", action="store_true", help="with either, go on, and rank the nodes by the error that each adds")
    add_tolerances(parser)


def _iterations(text: str) -> tuple[int | range, ...]:
    chosen: list[int | range] = []
    for part in text.split(","):
        first, dash, last = part.partition("-")
        if not (dash and first.strip()):
            chosen += iteration(part)
        elif span := range(iteration(first)[0], iteration(last)[0] + 1):
            chosen.append(span)
        else:
            raise argparse.ArgumentTypeError(f"{part!r} ends before it begins")
    return tuple(chosen)


def check_tracing(options: argparse.Namespace) -> None:
    check_inputs(options)
    if options.allow_infinity and not options.stop_at_nan:
        options.parser.error("--allow-infinity has a meaning only with --stop-at-nan")
    if (options.rtol, options.atol) != (None, None) and not (options.compare or options.compare_model):
        options.parser.error("--rtol and --atol have a meaning only with --compare or --compare-model")


def execute(options: argparse.Namespace) -> int:
    check_tracing(options)
    traced = onnxferry.trace(**keywords(options))
    if options.inputs is None:
        print_result(f"The inputs are made up from seed {options.seed}.")
    if options.values:
        for name in traced.values:
            print_result(name if traced.values[name] else f"{name} was not computed.")
            print_table(traced.rows(name) if traced.values[name] else [], indent="  ")
    else:
        print_table(traced.rows())
    if options.out and traced.arrays():
        print_result(f"Wrote {options.out}")
    return conclude(traced)


def conclude(traced: "onnxferry.Trace") -> int:
    if traced.profile:
        head, *rows = traced.profile_rows()
        print_result("\nThe relative error that each node adds itself:" if rows else "\nNo node adds any error.")
        print_table([head, *rows[:_NODES_SHOWN]] if rows else [], indent="  ")
        for line in more_than(_NODES_SHOWN, rows):
            print_result(f"  {line}")
    if traced.agreement:
        print_result(traced.agreement)
    if traced.stop is None or traced.stop.reason != "nonfinite":
        for first in traced.nonfinite:
            print_result(printable(f"T{first.message[1:]}"))
    if traced.stop is not None:
        print_error(traced.stop.message)
    return int(traced.stop is not None)
