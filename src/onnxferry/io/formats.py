"""Tells LBANN's models from ONNX's."""

import os
import re
from pathlib import Path

import webencodings

from onnxferry.errors import OnnxferryError
from onnxferry.io.files import reading
from onnxferry.io.loading import read_proto
from onnxferry.io.text_formats import format_for

# A name that starts with "._" is the metadata that macOS adds to a copied file.
_MODEL_FILE = re.compile(
    r"[^.].*\.(prototext|protobin|prototxt|pbtext|pbtxt|textproto|txtpb)(\.trainer\d+)?", re.IGNORECASE
)
_MODEL_BLOCK = re.compile(r"\bmodel\s*:?\s*[{<]")


def is_lbann_name(name: str) -> bool:
    """Whether a file of this name in a run's folder is taken for a part of the experiment."""
    return _MODEL_FILE.fullmatch(name) is not None


def is_lbann(path: Path) -> bool:
    """Whether a path that the user names is that of an LBANN model or run, and not of an ONNX model."""
    if os.path.isdir(path):  # noqa: PTH112  is_dir raises for a long name.
        return True
    if not is_lbann_name(path.name) or format_for(path) is None:
        return is_lbann_name(path.name) or path.suffix.lower() == ".txt"
    # ONNX's text format has this suffix too.
    try:
        read_proto(path)
    except OnnxferryError:
        with reading(path):
            return path.is_file() and bool(_MODEL_BLOCK.search(webencodings.decode(path.read_bytes(), "utf-8")[0]))
    return False
