"""Shows that the LBANN zoo's ResNet-50 and all-MiniLM-L6-v2, as SavedModels, match ONNX Runtime.

usage: python benchmarks/tensorflow_models.py LBANN_CASES

LBANN_CASES is the folder that holds zoo/cases/resnet50 and seeded_weights.py. MiniLM (90 MB) is downloaded from
Hugging Face. It exits with 1 if the results do not match.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from measure import ONNXFERRY
from minilm import REPOSITORY, feeds_of, session, token_ids

# Of an output's largest magnitude.
LARGEST_ERROR = 1e-5


def zoo_resnet(cases: Path, folder: Path) -> tuple[Path, list[dict[str, np.ndarray]]]:
    case, out = cases / "zoo/cases/resnet50", folder / "resnet50.onnx"
    subprocess.run([sys.executable, "-B", cases / "seeded_weights.py", case / "weights.json", folder / "w"], check=True)
    arguments = [case / "model.prototext", "--reader", case / "reader.prototext", "--weights", folder / "w"]
    # The layers that the case records: the probabilities alone could hide an error.
    layers = [part for name in np.load(case / "expected.npz") for part in ("--output", name.removesuffix("_0"))]
    subprocess.run([ONNXFERRY, "from-lbann", *arguments, *layers, "--device", "cpu", "-o", out], check=True)
    recorded = np.load(case / "inputs.npz")
    feeds = {value.name: recorded[value.name] for value in session(out).get_inputs()}
    return out, [feeds, {name: array[:1] for name, array in feeds.items()}]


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
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        folder, ids = Path(scratch), token_ids()
        resnet = zoo_resnet(Path(sys.argv[1]), folder)
        minilm = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")), [feeds_of(ids), feeds_of(ids[:1, :5])]
        models = {"ResNet-50": resnet, "all-MiniLM-L6-v2": minilm}
        errors = {name: largest_error(*model, folder / name) for name, model in models.items()}
    for name, error in errors.items():
        print(f"{name}: differs by {error:.1e} of the largest value: {'ok' if error <= LARGEST_ERROR else 'FAILED'}")
    return 0 if all(error <= LARGEST_ERROR for error in errors.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
