"""Times `onnxferry adapt --target onnx` on models with custom ops, and the models that it writes.

usage: python benchmarks/custom_ops.py [minilm] [large] [--scale 0.1] [--folder DIR]

`minilm` downloads all-MiniLM-L6-v2 from Hugging Face. `large` needs 8 GB of disk at its full size.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import minilm
import numpy as np
import onnx
from measure import ONNXFERRY, Measurement, measure, print_header, print_row, python
from onnx import TensorProto, helper

LOAD_AND_SAVE = """
import onnx, sys
onnx.save(onnx.load(sys.argv[1]), sys.argv[2], save_as_external_data=sys.argv[3] == "True", location="copy.data")
"""
WIDTH, BLOCK, LAYERS = 8192, 32, 60


def rewrite(path: Path, out: Path, *, repeats: int, external: bool) -> tuple[Measurement, Measurement]:
    """The command beside onnx's own loading and saving, which rewrites nothing."""
    ours = measure([ONNXFERRY, "adapt", path, "--target", "onnx", "--no-compare", "-o", out], repeats=repeats)
    copy = python(LOAD_AND_SAVE, path, path.with_name("copy.onnx"), str(external))
    baseline = measure(copy, repeats=repeats, before=lambda: path.with_name("copy.data").unlink(missing_ok=True))
    return ours, baseline


def ratios(ours: Measurement, baseline: Measurement) -> str:
    return f"{ours.seconds / baseline.seconds:.1f}x the time, {ours.peak_mb / baseline.peak_mb:.2f}x the memory"


def latencies(paths: list[Path], batch: int, length: int) -> list[float]:
    """The best of several runs on one thread. The models take turns, so that both meet the same noise."""
    feeds = minilm.feeds_of(np.random.default_rng(0).integers(1000, 30000, (batch, length)))
    sessions, best = [minilm.session(path, threads=1) for path in paths], [np.inf] * len(paths)
    for _ in range(max(8, 2000 // (batch * length))):
        for place, session in enumerate(sessions):
            start = time.thread_time()
            session.run(None, feeds)
            best[place] = min(best[place], time.thread_time() - start)
    return best


def sentence_model(folder: Path, scale: float) -> bool:
    met = True
    for name, path in minilm.prepare(folder).items():
        out = path.with_suffix(".standard.onnx")
        ours, baseline = rewrite(path, out, repeats=3, external=False)
        result = ratios(ours, baseline)
        print_row(f"Rewrite MiniLM, {name}", ours, f"onnx.load and save: {baseline}", result, "none", met=True)
        for batch, length in ((1, 16), (1, 128), (8, 128)):
            rewritten, original = latencies([out, path], batch, length)
            ratio, target = rewritten / original, 1.5 if name == "optimized" else np.inf
            work = f"Run MiniLM, {name}, {batch} x {length} tokens"
            figures = f"{rewritten * 1e3:.1f} ms", f"custom ops: {original * 1e3:.1f} ms", f"{ratio:.2f}x"
            met &= print_row(work, *figures, "none" if target == np.inf else f"{target}x", met=ratio <= target)
    return met


def write_large_model(path: Path, layers: int) -> None:
    """A chain of 4-bit MatMulNBits and Gelu, written one tensor at a time."""
    random, nodes, tensors = np.random.default_rng(0), [], []
    weights = random.integers(1, 16, (2, WIDTH, WIDTH // BLOCK, BLOCK // 2), np.uint8)
    packed = weights[0] << 4 | weights[1]
    with path.with_name("large.data").open("wb") as file:
        for layer in range(layers):
            scales = random.uniform(0.003, 0.005, WIDTH * WIDTH // BLOCK).astype(np.float32)
            for name, array in ((f"w{layer}", np.roll(packed, layer, axis=0)), (f"s{layer}", scales)):
                tensor = TensorProto(name=name, dims=array.shape, data_location=TensorProto.EXTERNAL)
                tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
                for key, value in (("location", "large.data"), ("offset", file.tell()), ("length", array.nbytes)):
                    tensor.external_data.add(key=key, value=str(value))
                array.tofile(file)
                tensors.append(tensor)
            sizes = {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": BLOCK}
            inputs = [f"x{layer}", f"w{layer}", f"s{layer}"]
            nodes.append(helper.make_node("MatMulNBits", inputs, [f"y{layer}"], domain="com.microsoft", **sizes))
            nodes.append(helper.make_node("Gelu", [f"y{layer}"], [f"x{layer + 1}"], domain="com.microsoft"))
    x, y = (helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, ["batch", WIDTH]) for at in (0, layers))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "large", [x], [y], tensors)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def large_model(folder: Path, scale: float) -> bool:
    path, out = folder / "large.onnx", folder / "standard.onnx"
    write_large_model(path, max(1, round(LAYERS * scale)))
    size = path.with_name("large.data").stat().st_size
    ours, baseline = rewrite(path, out, repeats=1, external=True)
    feeds = {"x0": np.random.default_rng(1).standard_normal((1, WIDTH), np.float32)}
    got, expected = (minilm.session(model).run(None, feeds)[0] for model in (out, path))
    error = np.abs(got - expected).max() / np.abs(expected).max()
    result = f"{ratios(ours, baseline)}, error {error:.0e}"
    work, met = f"Rewrite {size / 1e9:.1f} GB of 4-bit weights", ours.peak_mb < 500 and error < 1e-4
    return print_row(work, ours, f"onnx.load and save: {baseline}", result, "500 MB at any size", met=met)


def main() -> int:
    parts = {"minilm": sentence_model, "large": large_model}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the large model's layers")
    parser.add_argument("--folder", type=Path, help="where to put the files")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    print_header()
    met = True
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            met &= parts[name](Path(folder), options.scale)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
