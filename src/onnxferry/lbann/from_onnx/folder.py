"""Writes an experiment's folder, and recognises one that is still as it was written."""

import math
import re
import zlib
from pathlib import Path

import numpy as np

from onnxferry import progress
from onnxferry.data import Array
from onnxferry.errors import OutputError, listed
from onnxferry.io import npy
from onnxferry.io.files import changed_files, checksum
from onnxferry.lbann.from_onnx.experiment import WEIGHTS_FOLDER, ExperimentPlan
from onnxferry.lbann.from_onnx.net import plain_name
from onnxferry.lbann.model.files import WRITTEN_BY_TO_LBANN

MODEL_FILE = "experiment.prototext"
# The last line. It has a checksum for each file of weights, in the order in which the model names them.
_CHECKSUMS = b"# onnxferry weights:"


def write_folder(experiment: ExperimentPlan, folder: Path) -> None:
    """The folder exists, and is empty."""
    files, checksums = experiment.weights_files(), []
    with progress.task("Writing weights", sum(weights.size for weights in files)) as advance:
        for weights, name in files.items():
            (folder / WEIGHTS_FOLDER).mkdir(exist_ok=True)
            np.save(folder / name, np.ascontiguousarray(weights.read()), allow_pickle=False)
            checksums.append(checksum(folder / name).encode())
            advance(weights.size)
    body = experiment.text().encode() + b" ".join([_CHECKSUMS, *checksums]) + b"\n"
    (folder / MODEL_FILE).write_bytes(_first_line(body) + body)


def is_untouched_output(folder: Path, experiment: ExperimentPlan) -> bool:
    """Whether the experiment may replace the folder. What was edited is the user's work, as are the results of a run.

    Raises:
        OutputError: It is an earlier output whose weights were changed.
    """
    model = folder / MODEL_FILE
    if not model.is_file():
        return False
    first, _, body = model.read_bytes().partition(b"\n")
    if first + b"\n" != _first_line(body):
        return False
    names = [name.decode(errors="replace") for name in re.findall(rb'numpy_initializer \{ file: "(.*?)"', body)]
    found = set(folder.rglob("*"))
    if not found <= {folder / name for name in (MODEL_FILE, WEIGHTS_FOLDER, *names)}:
        return False
    _, has_checksums, last = body.rpartition(b"\n" + _CHECKSUMS)
    names_left = [name for name in names if folder / name in found]
    if has_checksums:
        changed = changed_files(folder, names_left, dict(zip(names, last.decode().split(), strict=False)))
        cause = "changed since they were written"
    else:
        # Release 0.1.0 wrote none.
        changed = [name for name in names_left if not _is_written_again(folder / name, experiment)]
        cause = "not those of this model, so they may have been edited"
    if changed:
        raise OutputError(
            f"{folder}: the weights in {listed(changed, 3)} are {cause}, and would be lost. "
            "Name a new folder, or move them away first."
        )
    return True


def _is_written_again(file: Path, experiment: ExperimentPlan) -> bool:
    try:
        with npy.open_array(file) as opened:
            values = npy.read_array(*opened)
    except npy.NpyError:
        return False
    if values.dtype.kind != "f":
        return False
    # A table is named after the first node that needs it, which may now be another.
    name = file.stem.partition("_")[2]
    if ".table" in name and _is_triangle_of_ones(values):
        return True
    named = [each for each in experiment.weights if each.trained and plain_name(each.name) == name]
    candidates = (each.read() for each in named or experiment.weights if each.size == values.size)
    return any(np.array_equal(np.atleast_1d(array), values, equal_nan=True) for array in candidates)


def _is_triangle_of_ones(values: Array) -> bool:
    """Release 0.1.0 wrote one for a CumSum, which now has other layers."""
    side = math.isqrt(values.size)
    triangles = (np.tri(side, k=diagonal) for diagonal in (0, -1))
    return any(np.array_equal(values.ravel(), form.ravel()) for each in triangles for form in (each, each.T))


def _first_line(body: bytes) -> bytes:
    return f"{WRITTEN_BY_TO_LBANN}, with the checksum {zlib.crc32(body):08x}.\n".encode()
