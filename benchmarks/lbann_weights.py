"""Times `onnxferry from-lbann` on large weights, beside `cp` and `numpy.loadtxt`, and checks what it wrote.

usage: python benchmarks/lbann_weights.py [binary] [text] [--scale 0.1] [--folder DIR]

The full size needs 9 GB of disk, and 10 GB of memory for ONNX Runtime's check. Files are read from the page cache.
"""

import argparse
import math
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from measure import ONNXFERRY, Command, Measurement, measure_in_turns, print_header, print_row, python

SNAPSHOT = "weights/trainer0/sgd.shared.epoch_end.epoch.1.step.1/model0"


def start_run(folder: Path, layers: Sequence[str]) -> Path:
    """Writes a model of an input `x` and `layers`, and returns the folder for its weights."""
    lines = ['name: "x" input { data_field: "samples" }', *layers]
    (folder / SNAPSHOT).mkdir(parents=True)
    (folder / "model.prototext").write_text("model {\n" + "".join(f"  layer {{ {line} }}\n" for line in lines) + "}\n")
    return folder / SNAPSHOT


def fully_connected(name: str, parent: str, neurons: int) -> str:
    return f'name: "{name}" parents: "{parent}" fully_connected {{ num_neurons: {neurons} }}'


def convert_beside(baseline: Command, folder: Path, input_shape: str) -> list[Measurement]:
    """The baseline's measurement, then ours. Both may write to the folder `out`."""
    out = folder / "out"
    command = [ONNXFERRY, "from-lbann", folder / "model.prototext", "--weights", folder / "weights"]
    command += ["--input", f"x={input_shape}", "-o", out / "model.onnx"]
    return measure_in_turns([baseline, command], repeats=5, before=lambda: empty(out))


def empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


def write_binary(path: Path, height: int, width: int, vector: np.ndarray) -> np.ndarray:
    """Writes a random matrix, and returns its product with `vector`."""
    draw = np.random.default_rng(height)
    product = np.zeros(height)
    with path.open("wb") as file:
        np.array([height, width], "<i8").tofile(file)
        for first in range(0, width, 512):
            columns = (draw.random((min(512, width - first), height), np.float32) - 0.5) / math.sqrt(width)
            columns.tofile(file)
            product += vector[first : first + 512].astype(np.float32) @ columns
    return product


def binary_weights(folder: Path, scale: float) -> bool:
    inputs, hidden, outputs = (round(size * math.sqrt(scale)) for size in (20480, 32768, 12288))
    weights = start_run(folder, [fully_connected("fc1", "x", hidden), fully_connected("fc2", "fc1", outputs)])
    sample = np.random.default_rng(0).normal(size=inputs).astype(np.float32)
    expected = write_binary(weights / "fc1_linearity_weights.bin", hidden, inputs, sample)
    expected = write_binary(weights / "fc2_linearity_weights.bin", outputs, hidden, expected)

    # A file system that shares blocks between copies would make `cp` free.
    no_sharing = ["--reflink=never"] if sys.platform == "linux" else []
    baseline, ours = convert_beside(["cp", *no_sharing, *weights.iterdir(), folder / "out"], folder, str(inputs))

    session = onnxruntime.InferenceSession(folder / "out/model.onnx")
    np.testing.assert_allclose(session.run(None, {"x_0": sample[None]})[0][0], expected, atol=1e-4)
    ratio, gibibytes = ours.seconds / baseline.seconds, 4 * hidden * (inputs + outputs) / 2**30
    return print_row(
        f"{gibibytes:.1f} GiB of binary weights",
        ours,
        f"`cp`: {baseline.seconds:.2f} s",
        f"{ratio:.2f}x the time",
        "at most 3x, under 600 MB",
        met=ratio <= 3 and ours.peak_mb < 600,
    )


def write_text(path: Path, height: int, width: int) -> None:
    """Writes as LBANN does. Formatting is slow, so a block of a million values repeats."""
    block = np.random.default_rng(0).normal(0, 0.02, (min(height, 1_000_000 // width), width)).astype(np.float32)
    lines = [("%.8g " * width + "\n") % tuple(row) for row in block.tolist()]
    with path.open("w") as file:
        for first in range(0, height, len(lines)):
            file.write("".join(lines[: height - first]))
        file.write("\n")


def text_weights(folder: Path, scale: float, *, column: bool) -> bool:
    inputs, outputs = 4096, round((8900 if column else 9550) * scale)
    if column:
        kernel = f"num_dims: 1 out_channels: {outputs} kernel_size: 1 has_bias {{ value: false }}"
        path = start_run(folder, [f'name: "conv" parents: "x" convolution {{ {kernel} }}']) / "conv_kernel.txt"
        height, width, input_shape = outputs * inputs, 1, f"{inputs},1"
    else:
        path = start_run(folder, [fully_connected("fc", "x", outputs)]) / "fc_linearity_weights.txt"
        height, width, input_shape = outputs, inputs, str(inputs)
    write_text(path, height, width)

    load = python("import numpy, sys; numpy.loadtxt(sys.argv[1], numpy.float32)", path)
    baseline, ours = convert_beside(load, folder, input_shape)

    written = max(onnx.load(folder / "out/model.onnx").graph.initializer, key=lambda tensor: math.prod(tensor.dims))
    assert onnx.numpy_helper.to_array(written).tobytes() == np.loadtxt(path, np.float32).tobytes(), "values differ"
    speedup = baseline.seconds / ours.seconds
    return print_row(
        f"{path.stat().st_size / 1e6:.0f} MB of text weights, {height} x {width}",
        ours,
        f"`numpy.loadtxt`: {baseline}",
        f"{speedup:.2f}x as fast",
        "at least 2x",
        met=speedup >= 2,
    )


def main() -> int:
    benchmarks = [
        ("binary", binary_weights),
        ("text", lambda folder, scale: text_weights(folder, scale, column=False)),
        ("text", lambda folder, scale: text_weights(folder, scale, column=True)),
    ]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="binary|text", help="what to measure (default: both)")
    parser.add_argument("--scale", type=float, default=1, help="the fraction of the full size")
    parser.add_argument("--folder", type=Path, help="where the temporary files go")
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - {kind for kind, _ in benchmarks}:
        parser.error(f"unknown benchmark: {', '.join(sorted(unknown))}")
    print_header()
    met = []
    for kind, benchmark in benchmarks:
        if not arguments.kinds or kind in arguments.kinds:
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                met.append(benchmark(Path(folder), arguments.scale))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
