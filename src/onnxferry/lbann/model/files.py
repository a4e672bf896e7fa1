"""Reads model files, and finds those of a run in its folder."""

import codecs
import logging
import re
from dataclasses import dataclass
from pathlib import Path

from onnxferry.errors import OnnxferryError, listed
from onnxferry.io.files import reading
from onnxferry.lbann.model.binary import parse_binary
from onnxferry.lbann.model.experiment_messages import Experiment
from onnxferry.lbann.model.limits import MAX_FILE_BYTES
from onnxferry.lbann.model.text import parse_text

logger = logging.getLogger(__name__)

_SUFFIXES = (".prototext", ".protobin", ".prototxt", ".pbtxt", ".textproto", ".txtpb")
_STATED_RELEASE = re.compile(r"^# Experiment was run with lbann version: *\"?v?(0\.\d+)", re.MULTILINE)
# Comments in which `to-lbann` names the layers that stand for an ONNX model's inputs, and the tensors for its outputs.
STATED_INPUTS, STATED_OUTPUTS = "# onnxferry inputs:", "# onnxferry outputs:"
# The inputs that LBANN reads in another form, as `<layer>=<type>`, with `[]` after it if a sample has no axes.
STATED_TYPES = "# onnxferry input types:"
_STATED_ENDS = re.compile(rf"^({STATED_INPUTS}|{STATED_OUTPUTS}|{STATED_TYPES}) (.*)", re.MULTILINE)
_NO_IN_PLACE = re.compile(r"^[^#\n]*(?:--no_inplace|LBANN_NO_INPLACE=[\"']?(?:[1-9]|true))", re.MULTILINE)
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x19]")


@dataclass(frozen=True)
class RunFiles:
    """A run's experiment, joined from all its files."""

    experiment: Experiment
    model_file: Path
    files: list[Path]


def read_run(
    model: Path, *, reader: Path | None = None, metadata: Path | None = None, model_name: str | None = None
) -> RunFiles:
    """Reads a model file, or the files in a run's folder. `reader` and `metadata` replace what those hold."""
    with reading(model):
        parts = _read_folder(model) if model.is_dir() else {model: read_experiment(model)}
    model_file = _choose_model(model, parts, model_name) if model.is_dir() else model
    experiment = parts[model_file]
    for field, given, flag in (("data_reader", reader, "--reader"), ("data_set_metadata", metadata, "--metadata")):
        if given is not None:
            parts = {given: read_experiment(given), **parts}
            if getattr(parts[given], field) is None:
                raise OnnxferryError(f"{given}: {flag} needs a file with a `{field}` block, and this has none.")
            experiment = experiment.replace(**{field: getattr(parts[given], field)})
        elif getattr(experiment, field) is None:
            holders = [path for path, part in parts.items() if getattr(part, field) and not _has_layers(part)]
            if len(holders) == 1:
                experiment = experiment.replace(**{field: getattr(parts[holders[0]], field)})
            elif holders:
                logger.warning(f"{listed(holders)} each hold a {field}, so none is used. Choose one with {flag}.")
    if experiment.trainer is None:
        trainers = (part.trainer for part in parts.values() if part.trainer and not _has_layers(part))
        experiment = experiment.replace(trainer=next(trainers, None))
    script = model_file.with_name("batch.sh")
    with reading(script):
        if script.is_file() and script.stat().st_size < 2**20 and _NO_IN_PLACE.search(script.read_text("latin-1")):
            experiment = experiment.replace(states_no_in_place=True)
    return RunFiles(experiment, model_file, list(parts))


def read_experiment(path: Path) -> Experiment:
    with reading(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise OnnxferryError(f"{path}: the file is larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
        data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise OnnxferryError(f"{path}: this is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if data.startswith(b"\x1f\x8b"):
        raise OnnxferryError(f"{path}: the file is compressed. Unpack it with gunzip.")
    encoding = _wide_encoding(data)
    if encoding is None and (".protobin" in path.suffixes or _CONTROL_BYTES.search(data.partition(b"#")[0][:4096])):
        return _binary_experiment(data, path)
    text = data.decode(encoding, "replace") if encoding else data.decode("utf-8-sig", "surrogateescape")
    del data
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined with `cat` have a byte order mark at the start of each part.
    text = text.replace("\n\ufeff", "\n").rstrip("\x1a")
    experiment = parse_text(text, Experiment, str(path))
    if stated := _STATED_RELEASE.search(text, 0, 100_000):
        experiment.stated_release = stated[1]
        experiment.states_no_in_place = "--no_inplace" in text[: stated.start()]
    ends = dict(_STATED_ENDS.findall(text, 0, 1_000_000))
    experiment.stated_inputs = tuple(ends.get(STATED_INPUTS, "").split())
    experiment.stated_outputs = tuple(ends.get(STATED_OUTPUTS, "").split())
    experiment.stated_types = tuple(ends.get(STATED_TYPES, "").split())
    return experiment


def _binary_experiment(data: bytes, path: Path) -> Experiment:
    try:
        return parse_binary(data, Experiment, str(path))
    except OnnxferryError as error:
        if "protobin" in path.name:
            raise
        raise OnnxferryError(
            f"{path}: this does not look like an LBANN model file (.prototext or .protobin). It holds bytes that are "
            f"not text, and read as a protobin, {str(error).removeprefix(f'{path}: ')}"
        ) from error


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by a zero beside each ASCII character.
    even, odd = data[0:16:2], data[1:16:2]
    if len(odd) == 8 and not any(odd) and all(even):
        return "utf-16-le"
    if len(odd) == 8 and not any(even) and all(odd):
        return "utf-16-be"
    return None


def _read_folder(folder: Path) -> dict[Path, Experiment]:
    # A name that starts with "._" is the metadata that macOS adds to a copied file.
    paths = sorted(p for p in folder.iterdir() if p.suffix in _SUFFIXES and not p.name.startswith(".") and p.is_file())
    launched = [path for path in paths if path.stem == "experiment"]
    parts = {}
    for path in paths:
        try:
            parts[path] = read_experiment(path)
        except OnnxferryError as error:
            # The unreadable file could be the model that is meant.
            if path in launched or not launched:
                raise
            logger.warning(f"left out {error}")
    return parts


def _choose_model(folder: Path, parts: dict[Path, Experiment], name: str | None) -> Path:
    models = {path: part.model for path, part in parts.items() if part.model and part.model.layer}
    if not models:
        raise OnnxferryError(
            f"{folder}: there is no model file (*.prototext or *.protobin with layers) directly in this folder. "
            "Name the model file itself, and give the weights with --weights."
        )
    named = {path: model for path, model in models.items() if model.name == name}
    launched = {path: model for path, model in models.items() if path.stem == "experiment"}
    models = named or launched or models
    # LBANN saves a merged copy of the files that it was started with. That copy says the most.
    first = next(iter(models.values()))
    if all(model.layer == first.layer and model.weights == first.weights for model in models.values()):
        return max(models, key=lambda path: (parts[path].stated_release is not None, len(parts[path].given())))
    raise OnnxferryError(
        f"{folder}: there are several models here: {listed(path.name for path in models)}. "
        f"Name one of these files instead, and add --weights {folder}"
    )


def _has_layers(experiment: Experiment) -> bool:
    return experiment.model is not None and bool(experiment.model.layer)
