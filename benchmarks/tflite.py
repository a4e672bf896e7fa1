"""`to-tflite` beside onnx2tf: the time to convert, and the latency of each file in LiteRT on one thread.

usage: python benchmarks/tflite.py ONNX2TF MODEL.onnx INPUTS.npz [MODEL.onnx INPUTS.npz ...]

ONNX2TF is that tool's command, in an environment of its own. Both tools get the inputs' shapes. Our time includes the
proof, and onnx2tf's includes no check. An input whose channels onnx2tf moves last has them last in our file too.
ONNX Runtime is the judge. It exits with 1 if one of our files is wrong.
"""

import os
import re
import shutil
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from measure import ONNXFERRY, measure

ROUNDS = 15
#: Of an output's largest value. The second is for a model that rounds to 8 or 16 bits.
TOLERANCE, ROUGH_TOLERANCE = 5e-4, 0.04


def attempt(command):
    try:
        return measure(command, repeats=1)
    except SystemExit:
        return None


def key(name):
    return re.sub(r"[^a-z0-9]", "", re.sub(r"^serving_default_|:0$", "", name.lower()))


def loaded(path, inputs):
    """An interpreter that holds the inputs, and the names of those whose channels are last in it."""
    interpreter, moved = Interpreter(str(path), num_threads=1), []
    feeds = {}
    for port in interpreter.get_input_details():
        name = next(name for name in inputs if key(name) == key(port["name"]))
        x = inputs[name]
        if x.ndim > 2 and any(
            size not in (-1, own) for size, own in zip(port["shape_signature"], x.shape, strict=False)
        ):
            x, moved = np.moveaxis(x, 1, -1), [*moved, name]
        feeds[port["index"]] = x.astype(port["dtype"]).reshape(x.shape or port["shape"])
        interpreter.resize_tensor_input(port["index"], feeds[port["index"]].shape)
    interpreter.allocate_tensors()
    for index, x in feeds.items():
        interpreter.set_tensor(index, x)
    interpreter.invoke()
    return interpreter, moved


def error_of(interpreter, expected):
    """Each output is held to the nearest of the file's, in either layout."""
    got = [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]
    got += [np.moveaxis(y, -1, 1) for y in got if y.ndim > 2]

    def error(want):
        errors = (np.abs(y.ravel() - want.ravel().astype(float)).max(initial=0) for y in got if y.size == want.size)
        return min(errors, default=np.inf) / max(np.abs(want).max(initial=0), 1e-3)

    return max(map(error, expected))


def opened(path, inputs, expected, tolerance):
    """The interpreter if the file is right, or else what is the matter. Also the inputs that it moves."""
    try:
        interpreter, moved = loaded(path, inputs)
        return interpreter if error_of(interpreter, expected) <= tolerance else "wrong", moved
    except (RuntimeError, ValueError, StopIteration):
        return "fails to run", []


def latencies(interpreters):
    """The least processor time of each, in ms. They take turns."""
    times = [[] for _ in interpreters]
    for _ in range(ROUNDS):
        for interpreter, own in zip(interpreters, times, strict=True):
            start = time.process_time()
            interpreter.invoke()
            own.append(time.process_time() - start)
    return [1000 * min(own) for own in times]


def compare(peer, name, model, inputs):
    session = onnxruntime.InferenceSession(model)
    expected = session.run(None, inputs)
    tolerance = ROUGH_TOLERANCE if re.search("int8|fp16", name) else TOLERANCE
    shapes = {name: ",".join(map(str, x.shape)) for name, x in inputs.items() if x.ndim}
    # onnx2tf writes to the model that it is given.
    shutil.copy(model, "copy.onnx")
    # It calls onnxsim, which lies beside it, to fix the shapes.
    command = [
        "env",
        "-u",
        "PYTHONPATH",
        f"PATH={peer.parent}{os.pathsep}{os.environ['PATH']}",
        peer,
        "-i",
        "copy.onnx",
    ]
    costs = [None, attempt([*command, "-o", "peer", "-ois", *(f"{k}:{v}" for k, v in shapes.items())])]
    theirs, moved = opened("peer/copy_float32.tflite", inputs, expected, tolerance) if costs[1] else ("refused", [])
    flags = [*(f"--shape={k}={v}" for k, v in shapes.items()), *(f"--channels-last={each}" for each in moved)]
    costs[0] = attempt([ONNXFERRY, "to-tflite", model, *flags, "-o", "ours.tflite"])
    files = [opened("ours.tflite", inputs, expected, tolerance)[0] if costs[0] else "refused", theirs]
    times = latencies([file for file in files if not isinstance(file, str)])
    ratio = f"{times[0] / times[1]:.2f}x" if len(times) == len(files) else ""
    cells = [f"{cost.seconds:.1f} s" if cost else "" for cost in costs]
    cells += [file if isinstance(file, str) else f"{times.pop(0):.3g} ms" for file in files]
    print(f"| {name} | {' | '.join(cells)} | {ratio} |", flush=True)
    return files[0] not in ("wrong", "fails to run")


def main(peer, *paths):
    onnxruntime.set_default_logger_severity(4)
    print("| Model | to-tflite converts in | onnx2tf in | Our file | Its file | Ratio |\n|---|---|---|---|---|---|")
    peer, files, results = Path(shutil.which(peer)).absolute(), [Path(path).absolute() for path in paths], []
    for model, inputs in zip(files[::2], files[1::2], strict=True):
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            name = model.parent.name if model.stem == "model" else model.stem
            results.append(compare(peer, name, model, dict(np.load(inputs))))
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
