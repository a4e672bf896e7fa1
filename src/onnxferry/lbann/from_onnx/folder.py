"""Writes an experiment's folder, and recognises one that is still as it was written."""

import re
import zlib
from pathlib import Path

import numpy as np

from onnxferry import progress
from onnxferry.io.files import replacing_folder
from onnxferry.lbann.from_onnx.experiment import WEIGHTS_FOLDER, ExperimentPlan
from onnxferry.lbann.model.files import WRITTEN_BY_TO_LBANN

MODEL_FILE = "experiment.prototext"


def write_folder(experiment: ExperimentPlan, path: Path) -> None:
    files, body = experiment.weights_files(), experiment.text().encode()
    with replacing_folder(path, is_untouched_output) as draft:
        (draft / MODEL_FILE).write_bytes(_first_line(body) + body)
        with progress.task("Writing weights", sum(weights.size for weights in files)) as advance:
            for weights, name in files.items():
                (draft / WEIGHTS_FOLDER).mkdir(exist_ok=True)
                np.save(draft / name, np.ascontiguousarray(weights.read()), allow_pickle=False)
                advance(weights.size)


def is_untouched_output(folder: Path) -> bool:
    """A model file that was edited is the user's work, as are the results of a run."""
    model = folder / MODEL_FILE
    if not model.is_file():
        return False
    first, _, body = model.read_bytes().partition(b"\n")
    if first + b"\n" != _first_line(body):
        return False
    names = (name.decode(errors="replace") for name in re.findall(rb'numpy_initializer \{ file: "(.*?)"', body))
    return set(folder.rglob("*")) <= {folder / name for name in (MODEL_FILE, WEIGHTS_FOLDER, *names)}


def _first_line(body: bytes) -> bytes:
    return f"{WRITTEN_BY_TO_LBANN}, with the checksum {zlib.crc32(body):08x}.\n".encode()
