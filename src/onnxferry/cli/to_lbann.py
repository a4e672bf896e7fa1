"""`onnxferry to-lbann`."""

import argparse
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import onnxferry
from onnxferry.cli.options import add_ops, keywords
from onnxferry.cli.proof import add_proof, check_proof, print_proof
from onnxferry.cli.terminal import print_result, print_sections, print_table
from onnxferry.errors import more_than

if TYPE_CHECKING:
    from onnxferry.lbann.from_onnx.experiment import ExperimentPlan
    from onnxferry.lbann.from_onnx.net import Sample

NAME = "to-lbann"
SUMMARY = "convert an ONNX model to an LBANN experiment, with its weights"
EXAMPLES = """\
  onnxferry to-lbann model.onnx -o experiment
  onnxferry to-lbann resnet.onnx --device gpu --objective classification -o fine_tuning
  onnxferry to-lbann encoder.onnx --dim sequence=128 -o experiment"""

_VALUES_SHOWN = 12
_BUILDS = {None: "a CPU or a GPU build", "cpu": "the CPU, in any build", "gpu": "a GPU build, and no other"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL.onnx [--device {cpu,gpu}] [--objective KIND] [--dim NAME=N] -o DIR [options]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="the model")
    add("-o", dest="folder", type=Path, required=True, metavar="DIR", help="the folder to write")
    add("--device", choices=("cpu", "gpu"), help="the build of LBANN to write for (default: one that runs on both)")
    add("--objective", choices=("classification", "regression"), help="add targets and a loss, for fine-tuning")
    add("--allow-lossy", action="store_true", help="let float32 round float64 values and integers past 16,777,216")
    add_ops(parser)
    add_proof(parser)


def execute(options: argparse.Namespace) -> int:
    # Here --dim sizes the experiment too, so it goes with any other flag.
    check_proof(argparse.Namespace(**vars(options) | {"dims": None}))
    file = onnxferry.to_lbann(**keywords(options))
    print_result(f"Wrote {file}")
    _print_summary(file.experiment)
    print_proof(file.proof, options)
    print_result(f"To start it: cd {shlex.quote(str(options.folder))} && lbann --prototext={file.name}")
    _print_replacements(file.experiment)
    return 0


def _print_summary(experiment: "ExperimentPlan") -> None:
    trained, fixed = (sum(each.size for each in experiment.weights if each.trained is kind) for kind in (True, False))
    sections = {
        "inputs": _described(experiment.inputs),
        "outputs": _described(experiment.outputs),
        "layers": [f"{len(experiment.steps):,}"],
        "weights": [f"{trained:,} trainable and {fixed:,} fixed values, in {len(experiment.weights):,} files"],
        "runs on": [_BUILDS[experiment.device]],
    }
    print_sections({title: [(line,) for line in lines] for title, lines in sections.items()})


def _described(values: Mapping[str, "Sample"]) -> list[str]:
    lines = [f"{name}: layer {x.step.name!r}, {list(x.dims)}" for name, x in values.items()]
    return [*lines[:_VALUES_SHOWN], *more_than(_VALUES_SHOWN, lines)]


def _print_replacements(experiment: "ExperimentPlan") -> None:
    rows = [(field, str(list(dims)), "") for field, dims in experiment.fields.items()]
    if experiment.packed:
        rows[0] = (*rows[0][:2], "the inputs above, flattened, one after another")
    if objective := experiment.objective:
        rows.append((objective.field, f"[{objective.size}]", objective.targets))
    print_result("For real data, replace the synthetic readers in `data_reader` by ones that deliver, for each sample:")
    print_table(rows, indent="  ")
    for name, lines in experiment.input_notes.items():
        print_result(f"The data for {name}:")
        print_table([(line,) for line in lines], indent="  ")
    if objective:
        print_result("Then set `mini_batch_size`, `num_epochs` and the `optimizer`. Weights are saved under trained/.")
    else:
        print_result("It only evaluates. To fine-tune, add --objective classification or --objective regression.")
