"""Converts a model, and writes the folder."""

import hashlib
import importlib.util
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxferry.errors import MissingExtraError, OnnxferryError, OutputError, UnsupportedError
from onnxferry.graph.collector import collector_paused
from onnxferry.graph.diagnostics import Diagnostic, format_refusal
from onnxferry.graph.labels import label
from onnxferry.ops.registry import Registry
from onnxferry.torch.program import StateEntry
from onnxferry.torch.translation import ProgramTranslation
from onnxferry.torch.writing.methods import LINE_LENGTH
from onnxferry.torch.writing.source import WEIGHTS_FILE, describe, model_source
from onnxferry.torch.writing.weights import read_metadata, write_weights

MODEL_FILE = "model.py"
_DIGEST = "onnxferry.sha256."


@dataclass(frozen=True)
class TorchSource:
    source: str
    #: The state dict.
    tensors: dict[str, StateEntry]
    #: By their ONNX names and in order: the arguments of `forward` and its results, each with its type and shape.
    inputs: list[tuple[str, str]]
    outputs: list[tuple[str, str]]
    #: The ONNX type of each output, which PyTorch may hold in a wider one.
    output_dtypes: list[ir.DataType | None]


def require_torch() -> None:
    for package in ("torch", "safetensors", "ruff"):
        if importlib.util.find_spec(package) is None:
            raise MissingExtraError(package, "torch")


def convert(
    model: ir.Model, registry: Registry, overridden: Collection[str] = (), notes: Sequence[str] = ()
) -> TorchSource:
    """Refuses with all that cannot be converted. The model is left unchanged."""
    with collector_paused():
        translation = ProgramTranslation(model, registry, overridden)
        if translation.refusals:
            raise UnsupportedError(
                format_refusal(f"{label(model)} cannot be converted to PyTorch:", translation.refusals)
            )
        source, tensors = model_source(translation, notes)
    graph = translation.model.graph
    inputs, outputs = (
        [(str(v.name), describe(translation, v)) for v in side] for side in (graph.inputs, graph.outputs)
    )
    return TorchSource(source, tensors, inputs, outputs, [value.dtype for value in graph.outputs])


def unsupported(model: ir.Model, registry: Registry) -> list[Diagnostic]:
    """All that `to-torch` refuses. It needs no PyTorch."""
    try:
        return ProgramTranslation(model, registry).refusals
    except OnnxferryError as error:
        return [Diagnostic(None, str(error))]


def write_folder(conversion: TorchSource, folder: Path, further: Mapping[str, str] | None = None) -> None:
    """`further` has the source of more Python files, by name."""
    folder.mkdir(exist_ok=True)
    digests = {}
    for name, source in {MODEL_FILE: conversion.source, **(further or {})}.items():
        (folder / name).write_bytes(text := _formatted(source))
        digests[_DIGEST + name] = hashlib.sha256(text).hexdigest()
    write_weights(folder / WEIGHTS_FILE, conversion.tensors, digests)


def is_earlier_output(folder: Path) -> bool:
    """Whether the folder is as it was written. Edited code and trained weights are their owner's work."""
    digests = read_metadata(folder / WEIGHTS_FILE)
    files = [path for path in folder.iterdir() if path.name not in (WEIGHTS_FILE, "__pycache__", ".ruff_cache")]
    return _DIGEST + MODEL_FILE in digests and all(
        path.is_file() and digests.get(_DIGEST + path.name) == hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
    )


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
