"""ResNet-50 through `to-tf`, beside the ResNet50 that Keras builds and exports: time to convert, and latency.

usage: python benchmarks/tensorflow_resnet.py

Both are the first version of the network, with random weights. It exits with 1 if a target is missed.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import ONNXFERRY, measure, print_header, print_row, python
from resnet50 import write_resnet50

import onnxferry

KERAS = "import sys, keras; keras.applications.ResNet50(weights=None).export(sys.argv[1], verbose=False)"
ROUNDS, WARM_UP = 100, 5


def latencies(folders: dict[str, Path]) -> dict[str, float]:
    """The median seconds for one image. The models take turns."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    loaded, calls = {name: tf.saved_model.load(str(folder)) for name, folder in folders.items()}, {}
    for name, model in loaded.items():
        serve = model.signatures["serving_default"]
        ((key, spec),) = serve.structured_input_signature[1].items()
        calls[name] = serve, {key: tf.constant(np.random.default_rng(0).normal(size=(1, *spec.shape[1:])), tf.float32)}
    seconds = {name: [] for name in calls}
    for _ in range(WARM_UP + ROUNDS):
        for name, (serve, image) in calls.items():
            start = time.perf_counter()
            for result in serve(**image).values():
                result.numpy()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[WARM_UP:]) for name, times in seconds.items()}


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, weights, _ = write_resnet50(folder)
        source, saved = folder / "resnet50.onnx", {name: folder / name for name in ("ours", "keras")}
        onnxferry.save(
            onnxferry.from_lbann(model, weights=weights, inputs={"image": (3, 224, 224)}, device="gpu"), source
        )
        ours = measure([ONNXFERRY, "to-tf", source, "-o", saved["ours"]], repeats=2)
        keras = measure(python(KERAS, saved["keras"]), repeats=2)
        medians = latencies(saved)
    print_header()
    ratio = ours.seconds / keras.seconds
    work, baseline = "ResNet-50 to a SavedModel, compared", f"Keras builds and exports: {keras}"
    quick = print_row(work, ours, baseline, f"{ratio:.2f}x", "under 3x", met=ratio < 3)
    ratio, (mine, theirs) = medians["ours"] / medians["keras"], (f"{1000 * value:.1f} ms" for value in medians.values())
    work, baseline = "That SavedModel, one image", f"Keras's: {theirs}"
    fast = print_row(work, mine, baseline, f"{ratio:.2f}x", "within 1.15x", met=ratio <= 1.15)
    return 0 if quick and fast else 1


if __name__ == "__main__":
    sys.exit(main())
