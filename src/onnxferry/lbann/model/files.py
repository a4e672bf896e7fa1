"""Reads one model file."""

import re
from pathlib import Path

import webencodings

from onnxferry.errors import InputError, UnsupportedError
from onnxferry.io.files import reading, refuse_archive, refuse_lfs_pointer
from onnxferry.lbann.model.binary import parse_binary
from onnxferry.lbann.model.experiment_messages import Experiment
from onnxferry.lbann.model.limits import MAX_FILE_BYTES
from onnxferry.lbann.model.text import parse_text

# The comments with which LBANN starts the merged copy that it saves.
_STATED_COMMAND = re.compile(r"\s*# cmd line for original experiment:\s+# +\$ (.*)")
_STATED_RELEASE = re.compile(r"^# Experiment was run with lbann version: *\"?v?(0\.\d+)", re.MULTILINE)
WRITTEN_BY_TO_LBANN = "# Written by `onnxferry to-lbann`"
# Comments in which `to-lbann` names the layers that stand for an ONNX model's inputs, and the tensors for its outputs.
STATED_INPUTS, STATED_OUTPUTS = "# onnxferry inputs:", "# onnxferry outputs:"
# The inputs that LBANN reads in another form, as `<layer>=<type>`, with `[]` after it if a sample has no axes.
STATED_TYPES = "# onnxferry input types:"
# A JSON object, with the record of each input layer's preprocessing.
STATED_PREPROCESSING = "# onnxferry preprocessing:"
_STATED_ENDS = re.compile(
    rf"^({STATED_INPUTS}|{STATED_OUTPUTS}|{STATED_TYPES}|{STATED_PREPROCESSING}) (.*)", re.MULTILINE
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x19]")


def read_experiment(path: Path) -> Experiment:
    refuse_archive(path)
    with reading(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UnsupportedError(f"{path}: the file is larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
        data = path.read_bytes()
    refuse_lfs_pointer(path, data)
    if ".protobin" in map(str.lower, path.suffixes) or _CONTROL_CHARACTERS.search(_text(data[:4096]).partition("#")[0]):
        return _binary_experiment(data, path)
    text = _text(data)
    del data
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined with `cat` have a byte order mark at the start of each part.
    text = text.replace("\n\ufeff", "\n").rstrip("\x1a")
    experiment = parse_text(text, Experiment, str(path))
    if release := _STATED_RELEASE.search(text, 0, 100_000):
        experiment.stated_release = release[1]
    if command := _STATED_COMMAND.match(text):
        experiment.stated_command = command[1]
    experiment.written_by_to_lbann = text.startswith(WRITTEN_BY_TO_LBANN)
    ends = dict(_STATED_ENDS.findall(text, 0, 1_000_000))
    experiment.stated_inputs = tuple(ends.get(STATED_INPUTS, "").split())
    experiment.stated_outputs = tuple(ends.get(STATED_OUTPUTS, "").split())
    experiment.stated_types = tuple(ends.get(STATED_TYPES, "").split())
    experiment.stated_preprocessing = ends.get(STATED_PREPROCESSING, "")
    return experiment


def _text(data: bytes) -> str:
    """Bytes that are not UTF-8 are kept, because a string of protobuf may hold any."""
    try:
        return str(webencodings.decode(data, "utf-8", "surrogateescape")[0])
    except UnicodeDecodeError:
        # UTF-16 that is cut inside a character. The parser says where.
        return str(webencodings.decode(data, "utf-8")[0])


def _binary_experiment(data: bytes, path: Path) -> Experiment:
    try:
        return parse_binary(data, Experiment, str(path))
    except InputError as error:
        if "protobin" in path.name.lower():
            raise
        raise InputError(
            f"{path}: this does not look like an LBANN model file (.prototext or .protobin). It holds bytes that are "
            f"not text, and read as a protobin, {str(error).removeprefix(f'{path}: ')} If it is text, save it as UTF-8."
        ) from error
