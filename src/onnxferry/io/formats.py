"""Tells LBANN's models from ONNX's, for the commands that take both."""

import os
from contextlib import suppress
from pathlib import Path

from onnxferry.errors import OnnxferryError
from onnxferry.io.loading import read_proto

_LBANN_SUFFIXES = (".prototext", ".protobin", ".pbtext", ".pbtxt", ".txt")


def is_lbann(path: Path) -> bool:
    """Whether a path is that of an LBANN model or run, and not of an ONNX model."""
    if path.suffix.lower() == ".pbtxt":
        # ONNX's text format has this suffix too.
        with suppress(OnnxferryError):
            read_proto(path)
            return False
    return path.suffix.lower() in _LBANN_SUFFIXES or os.path.isdir(path)  # noqa: PTH112  is_dir raises for a long name.
