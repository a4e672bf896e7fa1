"""`to-tflite` beside onnx2tf: the time to convert, and the latency of each file in LiteRT on one thread.

usage: python benchmarks/tflite.py ONNX2TF MODEL.onnx INPUTS.npz [MODEL.onnx INPUTS.npz ...]

ONNX2TF is that tool's command, in an environment of its own. Both tools get the inputs' shapes. Our time includes the
proof, and onnx2tf's includes no check. All times are processor time, child processes included.
A model that onnx2tf does not convert is not given to to-tflite. An input whose channels onnx2tf moves last has
them last in our file too. ONNX Runtime is the judge. It exits with 1 if one of our files is wrong.
"""

import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from measure import ONNXFERRY

# A small model gets more rounds, to fill the seconds.
ROUNDS, LEAST_SECONDS = 50, 2
#: Of processor time, for each process of a conversion.
MOST_SECONDS = 90
#: Of an output's largest value. The second is for a model that rounds to 8 or 16 bits.
TOLERANCE, ROUGH_TOLERANCE = 5e-4, 0.04


def attempt(command):
    """The seconds of processor time that it takes, or else why it failed."""

    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def limit():
        resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))

    start = used()
    if subprocess.run(command, capture_output=True, preexec_fn=limit).returncode:
        return "refused" if used() - start < MOST_SECONDS - 1 else f"over {MOST_SECONDS} s"
    return used() - start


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
    """For each, the ms of each round. They take turns."""
    times = [[] for _ in interpreters]
    while times and (len(times[0]) < ROUNDS or sum(map(sum, times)) < 1000 * LEAST_SECONDS):
        for interpreter, own in zip(interpreters, times, strict=True):
            start = time.process_time()
            interpreter.invoke()
            own.append(1000 * (time.process_time() - start))
    return times


def compare(peer, name, model, inputs):
    session = onnxruntime.InferenceSession(model)
    expected = session.run(None, inputs)
    tolerance = ROUGH_TOLERANCE if re.search("int8|fp16", name) else TOLERANCE
    shapes = {name: ",".join(map(str, x.shape)) for name, x in inputs.items() if x.ndim}
    # onnx2tf writes to the model that it is given.
    onnx.save(onnx.load(model), "copy.onnx")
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
    their_cost = attempt([*command, "-o", "peer", "-ois", *(f"{k}:{v}" for k, v in shapes.items())])
    if isinstance(their_cost, str):
        print(f"| {name} | | {their_cost} | | | |", flush=True)
        return True
    theirs, moved = opened("peer/copy_float32.tflite", inputs, expected, tolerance)
    flags = [*(f"--shape={k}={v}" for k, v in shapes.items()), *(f"--channels-last={each}" for each in moved)]
    cost = attempt([ONNXFERRY, "to-tflite", model, *flags, "-o", "ours.tflite"])
    files = ["" if isinstance(cost, str) else opened("ours.tflite", inputs, expected, tolerance)[0], theirs]
    times = latencies([file for file in files if not isinstance(file, str)])
    # Neighbouring runs meet the same noise.
    ratio = f"{statistics.median(np.divide(*times)):.2f}x" if len(times) == len(files) else ""
    cells = [each if isinstance(each, str) else f"{each:.1f} s" for each in (cost, their_cost)]
    cells += [file if isinstance(file, str) else f"{statistics.median(times.pop(0)):.3g} ms" for file in files]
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
