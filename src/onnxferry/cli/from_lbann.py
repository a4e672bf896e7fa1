"""`onnxferry from-lbann`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, cast

import onnxferry
from onnxferry.cli.lbann_parts import print_parts
from onnxferry.cli.options import Pairs, keywords, pair, shape
from onnxferry.cli.terminal import (
    print_result,
    print_sections,
    print_table,
    print_written,
    shortened,
    typed_rows,
)
from onnxferry.collector import unscanned
from onnxferry.errors import MismatchError, more_than

if TYPE_CHECKING:
    from onnxferry.lbann.verify.compare import Verification

NAME = "from-lbann"
SUMMARY = "convert a trained LBANN model to ONNX"
EXAMPLES = """\
  onnxferry from-lbann my_run/ -o model.onnx
  onnxferry from-lbann model.prototext --weights ckpt/ --input data=3,224,224 -o model.onnx
  onnxferry from-lbann my_run/ --verify my_run/outputs -o model.onnx"""

_VALUES_SHOWN = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL -o OUT.onnx [options]\n       %(prog)s MODEL --list [options]"
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model file, or the folder of a run")
    parser.add_argument("-o", dest="out", type=Path, metavar="OUT.onnx", help="the file to write")
    add = parser.add_argument
    add("--list", action="store_true", help="show the parts and candidate outputs, and write nothing")
    add("--no-weights", action="store_true", help="convert the structure alone, with the parameters as inputs")
    text = "write lbannOp and lbannDataLayout as attributes (invalid ONNX)"
    add("--lbann-attributes", action="store_true", help=text)
    add_run(parser)


def add_run(parser: argparse.ArgumentParser, shapes: str = "inputs") -> None:
    """The flags that say what to take of a run. `shapes` is the keyword of `--input`."""
    add = parser.add_argument_group("LBANN's weights").add_argument
    add("--weights", type=Path, metavar="PATH", help="what dump_weights, save_model or a checkpoint wrote")
    add("--snapshot", metavar="WHICH", help="an epoch, a hook or a label (default: the last that was saved)")
    add("--trainer", metavar="NAME", help="the trainer to take, if there are several")
    add("--model-name", metavar="NAME", help="the model to take, if there are several")
    add("--initial-weights", action="store_true", help="accept values in the model file that training would change")

    add = parser.add_argument_group("LBANN's inputs and outputs").add_argument
    add("--reader", type=Path, metavar="FILE", help="the data reader, which can tell shapes and preprocessing")
    add("--metadata", type=Path, metavar="FILE", help="the data set's metadata, for JAG models")
    add(
        "--input",
        dest=shapes,
        type=input_shape,
        action=Pairs,
        metavar="LAYER=D1,D2,...",
        help="one sample's shape, for an input layer, its tensor (data_1) or the child that reads it",
    )
    add("--fold-preprocessing", action="store_true", help="put the reader's scaling and layout into the graph")
    add(
        "--output",
        dest="outputs",
        action="append",
        metavar="LAYER",
        help="a layer to compute (default: the predictions)",
    )
    add("--with-losses", action="store_true", help="also compute the objective's and the metrics' layers")
    add("--from", dest="start", action="append", default=[], metavar="LAYER", help="make this layer's output an input")
    add("--rename", type=_renaming, action=Pairs, metavar="OLD=NEW", help="give an input or output another name")

    add = parser.add_argument_group("how LBANN ran").add_argument
    add("--device", choices=("cpu", "gpu"), help="what trained the model (default: the run's files tell)")
    add("--lbann-version", metavar="0.N", help="the release that ran it (default: the run's files tell)")
    add("--no-inplace", action="store_true", help="LBANN ran with --no_inplace, so no layer overwrote another's input")
    add("--mean-noise", action="store_true", help="replace noise that stays random at inference by its mean")

    add = parser.add_argument_group("the comparison with LBANN").add_argument
    add("--verify", type=Path, metavar="DIR", help="compare every layer with what dump_outputs wrote there")
    add("--tolerance", type=float, metavar="X", help="allowed error, as a share of a layer's largest value")


def execute(options: argparse.Namespace) -> int:
    if not options.list and options.out is None:
        options.parser.error("give either -o OUT.onnx or --list")
    if options.list:
        print_parts(onnxferry.from_lbann(list=True, **keywords(options, but=["list"])))
        return 0
    try:
        with unscanned():
            model = onnxferry.from_lbann(**keywords(options))
    except MismatchError as error:
        _print_verification(cast("Verification", error.result))
        raise
    if model.verification:
        _print_verification(model.verification)
    _print_summary(
        model, default_outputs=not options.outputs and not options.with_losses, may_assume=options.no_weights
    )
    return 0


def input_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, sizes = shape(text)
    if not sizes or 0 in sizes:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and positive sizes, as in data=3,224,224")
    return name, sizes


def _renaming(text: str) -> tuple[str, str]:
    return pair(text, "an old and a new name, as in prob_0=probabilities")


def _print_verification(verification: "Verification") -> None:
    print_result(f"Compared with {verification.dumps}, {verification.samples} samples:")
    rows = [
        (
            str(result.tensor) if result.layer.output_count > 1 else result.layer.name,
            result.layer.kind,
            f"{result.largest_error:.1e}",
            f"{result.relative_error:.1e}",
            "ok" if result.agrees else f"DIFFERS (over {result.tolerance:g})",
        )
        for result in verification.results
    ]
    print_table([("layer", "type", "largest error", "relative", ""), *rows], indent="  ")


def _print_summary(model: "onnxferry.LbannModel", *, default_outputs: bool, may_assume: bool) -> None:
    graph = model.graph
    inputs = [value for value in graph.inputs if value.name not in model.parameter_inputs]
    input_lines = [
        line
        for name, kind in typed_rows(inputs[:_VALUES_SHOWN])
        for line in (f"{name}  {kind}", *(f"  {note}" for note in model.input_notes.get(name, ())))
    ]
    output_lines = ["  ".join(row) for row in shortened(typed_rows(graph.outputs), _VALUES_SHOWN)]
    left_out = f" ({model.layers_left_out:,} more that no output needs)" if model.layers_left_out else ""
    # With weights, an unknown device or release that matters has been refused.
    harmless = [name for name in ("device", "release") if model.facts[name].is_assumed and not may_assume]
    sources = dict.fromkeys(harmless, "assumed; no layer here depends on it")
    facts = [f"{name.replace('_', ' ')}: {x.value} ({sources.get(name, x.source)})" for name, x in model.facts.items()]
    sections = {
        "inputs": [*input_lines, *more_than(_VALUES_SHOWN, inputs)] or ["none"],
        "outputs": output_lines,
        "layers": [f"{model.layer_count:,}{left_out}"],
        "parameters": [f"{model.parameter_count:,}"],
        "weights": [model.weights],
        "run": facts,
    }
    print_written(*model.written)
    print_sections({title: [(line,) for line in lines] for title, lines in sections.items()})
    if default_outputs:
        print_result("For other outputs, add --output LAYER or --with-losses. --list shows the candidates.")
