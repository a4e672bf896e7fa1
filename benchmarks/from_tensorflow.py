"""`from-tf` beside plain tf2onnx: on the tests' small functions with edge values, and on whole Keras models.

usage: python benchmarks/from_tensorflow.py [functions | models]

TensorFlow is the judge of both. It exits with 1 if one of our results is not right.
"""

import collections
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
from measure import ONNXFERRY, measure, python

from onnxferry import OnnxferryError
from onnxferry.ops.lowering import lower_ops
from onnxferry.ops.registry import load_registry
from onnxferry.tensorflow.from_tf.conversion import convert_function
from onnxferry.tensorflow.library import tf

sys.path.insert(0, str(Path(__file__).parent.parent))

# The newest that tf2onnx has handlers for.
PEER_OPSET = 18
OUTCOMES = ("right", "wrong", "fails to run", "refused")
ROUNDS = 30


def ours(case, name, function):
    registry = load_registry(())
    try:
        model, _ = convert_function(function, name, registry)
    except OnnxferryError:
        return None
    return None if lower_ops(model, registry, early_ops=True).refused else ir.to_proto(model)


def plain_tf2onnx(case, name, function):
    import onnx
    import tf2onnx.convert

    try:
        flat = tf.function(case.flat, autograph=False)
        model, _ = tf2onnx.convert.from_function(flat, list(case.specs(name)), opset=PEER_OPSET)
    except Exception:
        return None
    # It logs an op that it lacks, and leaves it in the model.
    return model if all(onnx.defs.has(node.op_type, node.domain) for node in model.graph.node) else None


def outcome(case, name, function, model):
    from tests.tensorflow.from_tf_cases import assert_equal_to_tensorflow

    if model is None:
        return "refused"
    try:
        assert_equal_to_tensorflow(case, name, function, model)
    except AssertionError:
        return "wrong"
    except Exception:
        return "fails to run"
    return "right"


def functions() -> bool:
    from tests.tensorflow.from_tf_cases import CASES

    logging.disable(logging.CRITICAL)
    tools = {"onnxferry": ours, "tf2onnx": plain_tf2onnx}
    counts, seconds = {tool: collections.Counter() for tool in tools}, dict.fromkeys(tools, 0.0)
    for name, case in CASES.items():
        for tool, convert in tools.items():
            # tf2onnx traces the function again, so tracing counts for both.
            start = time.process_time()
            model = convert(case, name, case.traced(name) if convert is ours else None)
            seconds[tool] += time.process_time() - start
            result = outcome(case, name, case.traced(name), model)
            counts[tool][result] += 1
            if result != "right":
                print(f"{tool}: {name}: {result}", file=sys.stderr)
    print(f"| {len(CASES)} functions | {' | '.join(OUTCOMES)} | CPU time |\n|---|---|---|---|---|---|")
    for tool in tools:
        print(f"| {tool} | {' | '.join(str(counts[tool][each]) for each in OUTCOMES)} | {seconds[tool]:.1f} s |")
    return counts["onnxferry"]["right"] == len(CASES)


def networks():
    import keras

    layers = keras.layers
    keras.utils.set_random_seed(0)
    image = keras.Input((224, 224, 3), name="x")
    yield "ResNet-50", keras.applications.ResNet50(weights=None, input_tensor=image, classifier_activation=None)
    x = tokens = keras.Input((128, 256), name="x")
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, "gelu")(x)))
    yield "A transformer of 4 layers", keras.Model(tokens, x)
    steps = keras.Input((500, 32), name="x")
    yield "Two LSTMs over 500 steps", keras.Model(steps, layers.LSTM(64)(layers.LSTM(64, return_sequences=True)(steps)))


def verdict(path, x, expected):
    """Whether the file is right, and how long ONNX Runtime takes for it."""
    try:
        session = onnxruntime.InferenceSession(path)
        (got,) = session.run(None, {"x": x})
    except Exception:
        return "fails to run"
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        session.run(None, {"x": x})
        times.append(time.perf_counter() - start)
    is_right = np.abs(got - expected).max() <= 1e-4 * np.abs(expected).max()
    return f"{'right' if is_right else 'wrong'}, {1000 * statistics.median(times):.1f} ms"


def models() -> bool:
    print("\n| Model | from-tf converts in | tf2onnx in | Our file | Its file |\n|---|---|---|---|---|")
    all_right = True
    for name, network in networks():
        with tempfile.TemporaryDirectory() as scratch:
            saved, mine, theirs = (Path(scratch, each) for each in ("saved", "ours.onnx", "theirs.onnx"))
            network.export(str(saved), verbose=False)
            peer = python("import tf2onnx.convert; tf2onnx.convert.main()", "--saved-model", saved, "--output", theirs)
            commands = [ONNXFERRY, "from-tf", saved, "-o", mine, "--no-compare"], [*peer, f"--opset={PEER_OPSET}"]
            costs = [measure(command, repeats=1) for command in commands]
            x = np.random.default_rng(0).normal(size=(1, *network.input_shape[1:])).astype("f")
            verdicts = [verdict(path, x, network(x).numpy()) for path in (mine, theirs)]
        print(f"| {name} | {' | '.join(map(str, [*costs, *verdicts]))} |", flush=True)
        all_right &= verdicts[0].startswith("right")
    return all_right


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(4)
    parts = [part for part in (functions, models) if part.__name__ in sys.argv[1:] or not sys.argv[1:]]
    results = [part() for part in parts]
    sys.exit(not all(results))
