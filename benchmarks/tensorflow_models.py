"""Shows that an LBANN ResNet-50 and all-MiniLM-L6-v2, as SavedModels, match ONNX Runtime.

usage: python benchmarks/tensorflow_models.py

The ResNet has random weights. MiniLM (90 MB) is downloaded from Hugging Face. It exits with 1 if the results do not
match.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from measure import ONNXFERRY
from minilm import REPOSITORY, feeds_of, session, token_ids
from resnet50 import write_resnet50

# Of an output's largest magnitude.
LARGEST_ERROR = 1e-5


def converted_resnet(folder: Path) -> tuple[Path, list[dict[str, np.ndarray]]]:
    (model, weights, plain), out = write_resnet50(folder), folder / "resnet50.onnx"
    # The features and the logits too: the probabilities alone could hide an error.
    layers = [f"--output={node.output[0]}" for node in onnx.load(plain).graph.node[-3:]]
    flags = ["--weights", weights, "--input", "image=3,224,224", "--device", "cpu", *layers]
    subprocess.run([ONNXFERRY, "from-lbann", model, *flags, "-o", out], check=True)
    images = np.random.default_rng(0).normal(size=(2, 3, 224, 224)).astype(np.float32)
    return out, [{"image_0": images}, {"image_0": images[:1]}]


def largest_error(model: Path, batches: list[dict[str, np.ndarray]], saved: Path) -> float:
    """Loads the SavedModel with TensorFlow alone."""
    subprocess.run([ONNXFERRY, "to-tf", model, "-o", saved], check=True)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    loaded, runtime, errors = tf.saved_model.load(str(saved)), session(model), []
    for feeds in batches:
        results = loaded.signatures["serving_default"](**{name: tf.constant(array) for name, array in feeds.items()})
        for output, expected in zip(runtime.get_outputs(), runtime.run(None, feeds), strict=True):
            got = results[output.name].numpy()
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype), output.name
            errors.append(np.abs(got - expected).max() / np.abs(expected).max())
    return float(np.max(errors))


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder, ids = Path(scratch), token_ids()
        resnet = converted_resnet(folder)
        minilm = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")), [feeds_of(ids), feeds_of(ids[:1, :5])]
        models = {"ResNet-50": resnet, "all-MiniLM-L6-v2": minilm}
        errors = {name: largest_error(*model, folder / name) for name, model in models.items()}
    for name, error in errors.items():
        print(f"{name}: differs by {error:.1e} of the largest value: {'ok' if error <= LARGEST_ERROR else 'FAILED'}")
    return 0 if all(error <= LARGEST_ERROR for error in errors.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
