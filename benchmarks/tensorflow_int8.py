"""A dynamically quantized text encoder beside its float original, on TensorFlow and on LiteRT.

usage: python benchmarks/tensorflow_int8.py FLOAT.onnx INT8.onnx

Each gets one sequence of 128 tokens, on one thread. The two take turns. The figures are medians of processor time.
"""

import sys
import time
from contextlib import ExitStack

import numpy as np

from onnxferry.api.targets import runtime_named
from onnxferry.io.loading import load_model
from onnxferry.ops.registry import load_registry
from onnxferry.tensorflow.library import tf

ROUNDS, TOKENS = 30, 128


def main(*paths):
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    models, registry = [load_model(path) for path in paths], load_registry(())
    feeds = {value.name: np.ones((1, TOKENS), np.int64) for value in models[0].graph.inputs}
    feeds["input_ids"] = np.random.default_rng(0).integers(1000, 20000, (1, TOKENS))
    print("| Runtime | int8 | float | Ratio |\n|---|---|---|---|")
    for runtime in ("tensorflow", "tflite"):
        with ExitStack() as stack:
            sessions = [stack.enter_context(runtime_named(runtime)(model, registry)) for model in models]
            times = [[], []]
            for _ in range(ROUNDS):
                for session, own in zip(sessions, times, strict=True):
                    start = time.process_time()
                    session(feeds)
                    own.append(1000 * (time.process_time() - start))
        plain, quantized = map(np.median, times)
        ratio = np.median(np.divide(times[1], times[0]))
        print(f"| {runtime} | {quantized:.1f} ms | {plain:.1f} ms | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
