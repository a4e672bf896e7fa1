"""Converts a model, and writes the folder."""

import importlib.util
import subprocess
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxferry.collector import collector_paused
from onnxferry.errors import MissingExtraError, OutputError, UnsupportedError
from onnxferry.graph.diagnostics import Diagnostic, format_diagnostics, format_refusal
from onnxferry.graph.labels import label
from onnxferry.io.files import changed_files, checksum
from onnxferry.ops.registry import Registry
from onnxferry.torch.program import StateEntry
from onnxferry.torch.translation import ProgramTranslation
from onnxferry.torch.writing.methods import LINE_LENGTH
from onnxferry.torch.writing.objective import OBJECTIVE_METHOD
from onnxferry.torch.writing.source import WEIGHTS_FILE, ModelFile, describe
from onnxferry.torch.writing.training import training_source
from onnxferry.torch.writing.weights import untouched_metadata, write_weights
from onnxferry.training import TrainingPlan

MODEL_FILE, TRAINING_FILE = "model.py", "train.py"
_DIGEST = "onnxferry.sha256."


@dataclass(frozen=True)
class MethodSignature:
    name: str
    #: By their ONNX names and in order: the arguments and the results, each with its type and shape in words.
    inputs: dict[str, str]
    outputs: dict[str, str]
    #: Each result's name and ONNX type, which PyTorch may hold in a wider one. A name may occur twice.
    results: list[tuple[str, ir.DataType | None]]


@dataclass(frozen=True)
class TorchSource:
    #: The text of each Python file, by name.
    files: dict[str, str]
    #: The state dict.
    tensors: dict[str, StateEntry]
    forward: MethodSignature
    objective: MethodSignature | None
    #: What the training had that has no counterpart.
    left_out: list[str]


def require_torch() -> None:
    for package in ("torch", "safetensors", "ruff"):
        if importlib.util.find_spec(package) is None:
            raise MissingExtraError(package, "torch")


def convert(
    model: ir.Model, registry: Registry, overridden: Collection[str] = (), plan: TrainingPlan | None = None
) -> TorchSource:
    """Refuses with all that cannot be converted. The model is left unchanged."""
    plan = plan or TrainingPlan()
    with collector_paused():
        translation = ProgramTranslation(plan.with_terms or model, registry, overridden)
        if translation.refusals and plan.with_terms is not None:
            cause = format_diagnostics(translation.refusals)[0]
            left_out = [*plan.left_out, f"There is no training step, since the objective is not converted: {cause}"]
            return convert(model, registry, overridden, TrainingPlan(left_out=left_out))
        if translation.refusals:
            heading = f"{label(model)} cannot be converted to PyTorch:"
            raise UnsupportedError(format_refusal(heading, translation.refusals))
        inputs, outputs = (
            {str(v.name): v for v in side} for side in (translation.model.graph.inputs, translation.model.graph.outputs)
        )
        taken = [inputs[str(value.name)] for value in model.graph.inputs if value.name in inputs]
        given = (
            [outputs[str(v.name)] for v in model.graph.outputs]
            if plan.with_terms
            else list(translation.model.graph.outputs)
        )
        terms = [outputs[name] for name in dict(plan.terms)]
        written = ModelFile(translation, taken, given, terms)
    files = {MODEL_FILE: written.text([] if plan.rules else plan.left_out)}
    if parameters := written.parameters(plan.rules):
        files[TRAINING_FILE] = training_source(plan, list(inputs), parameters)

    def signature(name: str, takes: Iterable[ir.Value], gives: list[ir.Value]) -> MethodSignature:
        sides = ({str(value.name): describe(translation, value) for value in side} for side in (takes, gives))
        return MethodSignature(name, next(sides), next(sides), [(str(value.name), value.dtype) for value in gives])

    objective = signature(OBJECTIVE_METHOD, inputs.values(), terms) if terms else None
    return TorchSource(files, written.tensors(), signature("forward", taken, given), objective, plan.left_out)


def unsupported(model: ir.Model, registry: Registry) -> list[Diagnostic]:
    """All that `to-torch` refuses. It needs no PyTorch."""
    return ProgramTranslation(model, registry).refusals


def write_folder(conversion: TorchSource, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    digests = {}
    for name, source in conversion.files.items():
        (folder / name).write_bytes(_formatted(source))
        digests[_DIGEST + name] = checksum(folder / name)
    write_weights(folder / WEIGHTS_FILE, conversion.tensors, digests)


def is_earlier_output(folder: Path) -> bool:
    """Whether the folder is as it was written. Edited code and trained weights are their owner's work."""
    written = {key.removeprefix(_DIGEST): value for key, value in untouched_metadata(folder / WEIGHTS_FILE).items()}
    names = {path.name for path in folder.iterdir()} - {WEIGHTS_FILE, "__pycache__", ".ruff_cache"}
    return MODEL_FILE in written and not changed_files(folder, names, written)


def _formatted(source: str) -> bytes:
    # -P keeps a ruff.py in the current folder from running.
    command = [
        sys.executable,
        "-P",
        "-m",
        "ruff",
        "format",
        "--isolated",
        "--no-cache",
        f"--line-length={LINE_LENGTH}",
        "-",
    ]
    done = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if done.returncode:
        raise OutputError(f"ruff could not format the source: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
