"""Writes a conversion as a SavedModel, and loads one again as a server would."""

import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnxferry.errors import RunError
from onnxferry.tensorflow.conversion import TfConversion
from onnxferry.tensorflow.library import cause_of, tf, working
from onnxferry.tensorflow.signature import argument_name

SIGNATURE = "serving_default"
# Gives clients the keys of each ONNX input and output, and marks the folder as one that may be replaced.
_KEYS = Path("assets.extra", "onnxferry.json")
_WRITTEN = re.compile(r"(saved_model|fingerprint)\.pb|variables/variables\.(index|data-\d+-of-\d+)")


def is_earlier_output(folder: Path) -> bool:
    files = {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir() or path.is_symlink()}
    return _KEYS in files and all(_WRITTEN.fullmatch(path.as_posix()) for path in files - {_KEYS})


def write_saved_model(conversion: TfConversion, folder: Path) -> None:
    """Raises OSError if the files cannot be written."""
    root = tf.Module()
    root.weights = conversion.variables
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        with working():
            tf.saved_model.save(root, str(folder), {SIGNATURE: conversion.function}, options)
    except tf.errors.OpError as error:
        raise OSError(cause_of(error).rstrip(".")) from error
    sides = {"inputs": conversion.inputs, "outputs": conversion.outputs}
    keys = {side: {port.name: port.keys for port in ports} for side, ports in sides.items()}
    (folder / _KEYS).parent.mkdir()
    (folder / _KEYS).write_text(json.dumps(keys, indent=2) + "\n", encoding="utf-8")


def load_function(conversion: TfConversion, folder: Path) -> Callable[..., Any]:
    """The saved signature, in the form of `Conversion.function`."""
    try:
        with working(), tempfile.TemporaryDirectory(prefix="onnxferry-") as scratch:
            loaded = tf.saved_model.load(str(loadable(folder, Path(scratch))))
    except (tf.errors.OpError, OSError, ValueError) as error:
        raise RunError(f"TensorFlow cannot load the model that it saved: {cause_of(error)}") from error
    names = [argument_name(key) for port in conversion.inputs for key in port.keys]
    return lambda *tensors: loaded.signatures[SIGNATURE](**dict(zip(names, tensors, strict=True)))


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
