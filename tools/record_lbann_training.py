"""Has a real LBANN train each network of tests/data/lbann-training for five steps, and keeps the weights that it dumps.

usage: LBANN_EXE=/path/to/lbann python -m tools.record_lbann_training

The batches are the 50 images of the digits example, ten at a time and in order.
"""

import os
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]


def write_mnist_files(folder):
    arrays = np.load(ROOT / "examples/digits/inputs.npz")
    images, labels = np.rint(arrays["image_0"] * 255).astype(np.uint8), arrays["label_0"].argmax(1).astype(np.uint8)
    (folder / "images").write_bytes(struct.pack(">4i", 2051, len(images), 28, 28) + images.tobytes())
    (folder / "labels").write_bytes(struct.pack(">2i", 2049, len(labels)) + labels.tobytes())


def write_trained_digits(folder):
    """The example's weights, under the names that the load_model callback looks for."""
    folder.mkdir()
    for path in ROOT.glob("examples/digits/weights/*/*epoch_end*/model0/*.bin"):
        height, width = struct.unpack_from("<2q", path.read_bytes())
        shutil.copyfile(path, folder / f"model_weights_{path.stem}_{height}x{width}.bin")


def main():
    for experiment in sorted(ROOT.glob("tests/data/lbann-training/*/experiment.prototext")):
        with tempfile.TemporaryDirectory() as scratch:
            write_mnist_files(Path(scratch))
            write_trained_digits(Path(scratch, "trained"))
            subprocess.run([os.environ["LBANN_EXE"], f"--prototext={experiment}"], cwd=scratch, check=True)
            shutil.rmtree(experiment.parent / "weights", ignore_errors=True)
            # The digits start from the example's weights, which need no second copy.
            unneeded = ["*.checkpoint", *(["*training_begin*"] if experiment.parent.name == "digits" else [])]
            shutil.copytree(
                Path(scratch, "weights"), experiment.parent / "weights", ignore=shutil.ignore_patterns(*unneeded)
            )


if __name__ == "__main__":
    main()
