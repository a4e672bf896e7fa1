"""Times `onnxferry check` with its trial, beside onnx's full check and one load and run in ONNX Runtime.

usage: python benchmarks/check.py [--quick]

It checks all-MiniLM-L6-v2 (90 MB, from Hugging Face). Then, without --quick, it checks a model of BERT-base's size, and
one over 2 GB, sound and with one NaN near its end, which needs 3 GB of disk. It exits with 1 if a target is missed.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
from huggingface_hub import hf_hub_download
from measure import ONNXFERRY, measure, measure_in_turns, print_header, print_row, python

import onnxferry
from onnxferry.graph.builder import Builder

MOST_RATIO = 3.0
BASELINE = """
import sys, numpy, onnx, onnxruntime
onnx.checker.check_model(sys.argv[1], full_check=True)
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
session.run(None, {value.name: numpy.ones((2, 3), "int64") for value in session.get_inputs()})
"""


def encoder(layers: int, width: int) -> ir.Model:
    """BERT as PyTorch exports it: shapes are computed in the graph, and normalization and GELU are spelled out."""
    b, weights = Builder(), []
    noise = np.random.default_rng(0).standard_normal(2**20, np.float32) / 30

    def weight(*shape: int) -> ir.Value:
        name = b.fresh_name("weight")
        lazy = ir.LazyTensor(lambda: ir.Tensor(np.resize(noise, shape)), ir.DataType.FLOAT, ir.Shape(shape), name=name)
        weights.append(ir.Value(name=name, type=ir.TensorType(lazy.dtype), shape=lazy.shape, const_value=lazy))
        return weights[-1]

    def dense(x: ir.Value, rows: int, columns: int) -> ir.Value:
        return b.Add(b.MatMul(x, weight(rows, columns)), weight(columns))

    def normalized(x: ir.Value) -> ir.Value:
        centred = b.Sub(x, b.ReduceMean(x, axes=[-1]))
        spread = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), axes=[-1]), 1e-12))
        return b.Add(b.Mul(b.Div(centred, spread), weight(width)), weight(width))

    def reshaped(x: ir.Value, *sizes: int) -> ir.Value:
        kept = [b.Unsqueeze(b.Gather(b.Shape(x), np.int64(axis)), [0]) for axis in (0, 1)]
        return b.Reshape(x, b.Concat(*kept, list(sizes), axis=0))

    ids = ir.Value(name="ids", type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape(["batch", "tokens"]))
    x = normalized(b.Gather(weight(30522, width), ids))
    for _ in range(layers):
        orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
        q, k, v = (b.Transpose(reshaped(dense(x, width, width), width // 64, 64), perm=order) for order in orders)
        mixed = b.Transpose(b.MatMul(b.Softmax(b.Div(b.MatMul(q, k), 8.0)), v), perm=[0, 2, 1, 3])
        x = normalized(b.Add(x, dense(reshaped(mixed, width), width, width)))
        wide = dense(x, width, 4 * width)
        active = b.Mul(b.Mul(wide, b.Add(b.Erf(b.Div(wide, 2**0.5)), 1.0)), 0.5)
        x = normalized(b.Add(x, dense(active, 4 * width, width)))
    x.shape = ir.Shape(["batch", "tokens", width])
    held = [*b.constants, *weights]
    return ir.Model(
        ir.Graph([ids], [x], nodes=b.nodes, initializers=held, opset_imports={"": 14}, name="bert"), ir_version=8
    )


def gigabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.iterdir()) / 1e9


def codes_found(path: Path) -> list[str]:
    report = subprocess.run([ONNXFERRY, "check", path, "--json"], capture_output=True, text=True, check=True).stdout
    return [finding["code"] for finding in json.loads(report)["findings"]]


def within_ratio(work: str, path: Path | str) -> bool:
    ours, baseline = measure_in_turns([[ONNXFERRY, "check", path], python(BASELINE, path)], repeats=3)
    ratio, against = ours.seconds / baseline.seconds, f"full check, one load and one run: {baseline}"
    return print_row(work, ours, against, f"{ratio:.2f}x", f"at most {MOST_RATIO:g}x", met=ratio <= MOST_RATIO)


def main() -> int:
    print_header()
    met = within_ratio("check, MiniLM", hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    if "--quick" in sys.argv:
        return 0 if met else 1
    with tempfile.TemporaryDirectory() as folder:
        onnxferry.save(encoder(12, 768), path := Path(folder, "bert.onnx"))
        met &= within_ratio(f"check, BERT-base ({gigabytes(Path(folder)):.2f} GB)", path)
    with tempfile.TemporaryDirectory() as folder:
        onnxferry.save(encoder(18, 1536), path := Path(folder, "large.onnx"))
        ours, baseline = measure([ONNXFERRY, "check", path], repeats=1), measure(python(BASELINE, path), repeats=1)
        with path.with_name("large.onnx.data").open("r+b") as data:
            data.seek(-4, 2)
            data.write(np.float32("nan").tobytes())
        size, found = gigabytes(Path(folder)), codes_found(path)
        result = f"{ours.seconds / baseline.seconds:.2f}x; finds {', '.join(found) or 'nothing'}"
        works = size > 2**31 / 1e9 and found == ["nan-weights"]
        met &= print_row(f"check, {size:.2f} GB", ours, f"the same: {baseline}", result, "finds one NaN", met=works)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
