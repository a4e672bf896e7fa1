"""The images that the subtractor of LBANN 0.99 and earlier subtracts or divides by, pixel by pixel."""

import glob
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnxferry.lbann.data import steps
from onnxferry.lbann.data.file_shapes import find_files
from onnxferry.lbann.data.image_dims import ImageDims
from onnxferry.lbann.data.preprocessing import PreprocessingStep, StepKind

# The file has no header: its name gives rows, columns, channels and OpenCV's number for the type.
_RAW_NAME = re.compile(r"[^-]*-(\d{1,9})x(\d{1,9})x(\d{1,9})-([0256])\.bin", re.ASCII | re.IGNORECASE)
_TYPES = {"0": "u1", "2": "<u2", "5": "<f4", "6": "<f8"}


class _UnusableError(Exception):
    pass


def pixelwise_step(op_type: str, file: str, expected: ImageDims | None, folders: Sequence[Path]) -> PreprocessingStep:
    """`expected` is None when a crop or a resize follows. Nothing can be folded then, so the file is not read."""
    name = Path(file).name
    text = f"{'subtract' if op_type == 'Sub' else 'divide by'} the image {name!r} (as 0 to 1), pixel by pixel"
    if expected is None:
        return steps.manual("subtractor", text, file=name)
    try:
        image = _read(file, expected, folders)
        if op_type == "Div" and not image.all():
            raise _UnusableError("holds zeros, by which OpenCV's releases divide differently")
    except _UnusableError as error:
        return steps.unknown("subtractor", f"LBANN would {text}, but that file {error}")
    return PreprocessingStep(
        "subtractor", StepKind.ARITHMETIC, text, {"file": name}, lambda emit, x: emit(op_type, x, image)
    )


def _read(file: str, expected: ImageDims, folders: Sequence[Path]) -> np.ndarray:
    match = _RAW_NAME.fullmatch(Path(file).name)
    if match is None:
        raise _UnusableError("is not a raw image named like mean-256x256x3-5.bin, the only kind that is read")
    height, width, channels = map(int, match.groups()[:3])
    if (channels, height, width) != expected:
        raise _UnusableError(f"does not fit samples of shape {list(expected)}")
    paths = find_files(glob.escape(file), folders)
    if not paths:
        raise _UnusableError("was not found")
    dtype = np.dtype(_TYPES[match[4]])
    try:
        if paths[0].stat().st_size != math.prod(expected) * dtype.itemsize:
            raise _UnusableError("is not of the size that its name gives")
        pixels = np.fromfile(paths[0], dtype).reshape(height, width, channels)
    except OSError as error:
        raise _UnusableError(f"cannot be read ({error.strerror})") from error
    return (pixels if dtype.kind == "f" else pixels / np.iinfo(dtype).max).transpose(2, 0, 1).copy()
