"""Writes a conversion as a SavedModel, and loads one again as a server would."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnxferry.data import Array
from onnxferry.errors import RunError
from onnxferry.io.files import changed_files, checksum, scratch_folder
from onnxferry.tensorflow.conversion import TfConversion
from onnxferry.tensorflow.library import cause_of, tf, working
from onnxferry.tensorflow.signature import SIGNATURE, Port, argument_name

#: It also takes the inputs that have defaults.
FULL_SIGNATURE = "all_inputs"
# Gives clients the keys of each ONNX input and output, and marks the folder as one that may be replaced.
_KEYS = Path("assets.extra", "onnxferry.json")
_CHECKSUMS = "sha256"
# The index has a checksum of each weight, so the weights themselves need not be read.
_SUMMED = ("saved_model.pb", "variables/variables.index")
_WRITTEN = re.compile(r"(saved_model|fingerprint)\.pb|variables/variables\.(index|data-\d+-of-\d+)")


def is_earlier_output(folder: Path) -> bool:
    """Whether the folder is as it was written. A model that was tuned and saved there is its owner's work."""
    files = {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir() or path.is_symlink()}
    if _KEYS not in files or not all(_WRITTEN.fullmatch(path.as_posix()) for path in files - {_KEYS}):
        return False
    try:
        keys = json.loads((folder / _KEYS).read_bytes())
    except ValueError:
        return False
    # Release 0.1.0 wrote no checksums.
    if not isinstance(keys, dict) or _CHECKSUMS not in keys:
        return isinstance(keys, dict)
    return isinstance(keys[_CHECKSUMS], dict) and not changed_files(folder, _SUMMED, keys[_CHECKSUMS])


def write_saved_model(conversion: TfConversion, folder: Path) -> None:
    """Raises OSError if the files cannot be written."""
    root, full = tf.__internal__.tracking.AutoTrackable(), conversion.with_defaults
    root.weights = root.variables = conversion.variables
    root.trainable_variables = [variable for variable in conversion.variables if variable.trainable]
    signatures = {SIGNATURE: conversion.function} | ({} if full is None else {FULL_SIGNATURE: full.function})
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        with working():
            tf.saved_model.save(root, str(folder), signatures, options)
    except tf.errors.OpError as error:
        raise OSError(cause_of(error).rstrip(".")) from error
    sides = {"inputs": conversion.inputs, "outputs": conversion.outputs}
    keys: dict[str, Any] = {side: {port.name: port.keys for port in ports} for side, ports in sides.items()}
    if labels := {port.name: port.labels for port in conversion.outputs if port.labels is not None}:
        keys["labels"] = labels
    if full is not None:
        keys[FULL_SIGNATURE] = {port.name: port.keys for port in full.inputs}
        _note_defaults(folder / "saved_model.pb", full.inputs, conversion.defaults)
    keys[_CHECKSUMS] = {name: checksum(folder / name) for name in _SUMMED}
    (folder / _KEYS).parent.mkdir(exist_ok=True)
    (folder / _KEYS).write_text(json.dumps(keys, indent=2) + "\n", encoding="utf-8")


def _note_defaults(path: Path, inputs: list[Port], defaults: dict[str, Array]) -> None:
    """A server fills these in for the inputs that a request leaves out."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    saved = SavedModel.FromString(path.read_bytes())
    noted = saved.meta_graphs[0].signature_def[FULL_SIGNATURE].defaults
    for port in inputs:
        if port.name in defaults:
            noted[port.keys[0]].CopyFrom(tf.make_tensor_proto(port.encode(defaults[port.name])[0], port.dtype))
    path.write_bytes(saved.SerializeToString(deterministic=True))


def load_function(conversion: TfConversion, folder: Path, signature: str = SIGNATURE) -> Callable[..., Any]:
    """The saved signature, in the form of `Conversion.function`."""
    try:
        with working(), scratch_folder() as scratch:
            loaded = tf.saved_model.load(str(loadable(folder, Path(scratch))))
    except (tf.errors.OpError, OSError, ValueError) as error:
        raise RunError(f"TensorFlow cannot load the model that it saved: {cause_of(error)}") from error
    names = [argument_name(key) for port in conversion.inputs for key in port.keys]
    return lambda *tensors: loaded.signatures[signature](**dict(zip(names, tensors, strict=True)))


def is_pattern(folder: Path) -> bool:
    """Whether TensorFlow takes the path for a pattern, and so finds no variables there."""
    return any(mark in folder.absolute().as_posix() for mark in "[\\")


def loadable(folder: Path, scratch: Path) -> Path:
    """The folder, or a link to it by which TensorFlow can load it."""
    if not is_pattern(folder):
        return folder
    (link := scratch / "link").symlink_to(folder.absolute(), target_is_directory=True)
    return link


def sees_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))
