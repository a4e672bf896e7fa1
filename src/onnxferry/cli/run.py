"""`onnxferry run`."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from onnxferry.api.targets import RUNTIMES
from onnxferry.cli.options import add_inputs, add_ops, add_tolerances, check_inputs
from onnxferry.cli.terminal import print_result, print_table
from onnxferry.errors import OnnxferryError
from onnxferry.io.files import check_output

if TYPE_CHECKING:
    from onnxferry.graph.data import Data

NAME = "run"
SUMMARY = "run a model, custom ops and sequences included"
EXAMPLES = """\
  onnxferry run model.onnx --inputs in.npz -o out.npz
  onnxferry run model.onnx --inputs in.npz --expect expected.npz
  onnxferry run model.onnx --dim batch=4 --compare reference"""

_VALUES_SHOWN = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL.onnx [--inputs IN.npz] [-o OUT.npz] [options]"
    parser.add_argument("model", type=Path, metavar="MODEL.onnx", help="the model")
    parser.add_argument("-o", dest="out", type=Path, metavar="OUT.npz", help="where to write the outputs")
    parser.add_argument("--runtime", choices=RUNTIMES, default="ort", help="what runs it (default: ort)")
    add_ops(parser)
    add_inputs(parser)
    parser.add_argument("--expect", type=Path, metavar="FILE.npz", help="fail unless the outputs match these")
    parser.add_argument("--compare", choices=RUNTIMES, help="fail unless this runtime gives the same outputs")
    add_tolerances(parser)


def execute(options: argparse.Namespace) -> int:
    check_inputs(options)
    if options.compare == options.runtime:
        options.parser.error(f"--compare needs another runtime than {options.runtime}, which runs the model")
    sources = [path for path in (options.model, options.inputs, options.expect, *options.ops) if path]
    if options.out:
        check_output(options.out, sources)

    from onnxferry.api.run import references_for, require_agreement, run_model
    from onnxferry.graph.comparison import compare_results
    from onnxferry.io.arrays import write_arrays
    from onnxferry.io.loading import load_model
    from onnxferry.io.saving import sources_of
    from onnxferry.proof.inputs import feeds_for

    model = load_model(options.model)
    feeds = feeds_for(model, options.inputs, options.seed, options.dims)
    references = references_for(model, options.ops, feeds, options.expect, options.compare)
    if options.inputs is None and feeds:
        _print_values(f"Inputs, made up from seed {options.seed}:", feeds)
    try:
        results = run_model(model, options.ops, feeds, options.runtime)
    except OnnxferryError as error:
        if options.inputs or not feeds or "cannot run the model" not in str(error):
            raise
        raise OnnxferryError(
            f"{error}\nThe made-up inputs may not fit each other. Size them with --dim NAME=SIZE, or give --inputs."
        ) from error
    _print_values("Outputs:", results)
    if options.out:
        write_arrays(options.out, results, [*sources, *sources_of(model)])
        print_result(f"Wrote {options.out}")
    for name, reference in references.items():
        comparison = compare_results(*reference(results), options.rtol, options.atol)
        require_agreement(name, comparison)
        print_result(f"The results match {name}. The largest difference is {comparison.largest:.2g}.")
    return 0


def _print_values(title: str, values: Mapping[str, "Data"]) -> None:
    from onnxferry.debug.series import range_of
    from onnxferry.runtime.feeds import describe_data

    print_result(title)
    rows = [(name, describe_data(data), str(range_of(data))) for name, data in list(values.items())[:_VALUES_SHOWN]]
    more = [(f"and {len(values) - _VALUES_SHOWN:,} more", "", "")] if len(values) > _VALUES_SHOWN else []
    print_table([*rows, *more], indent="  ")
