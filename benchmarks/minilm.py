"""Shows that all-MiniLM-L6-v2, fused and then quantized by ONNX Runtime's tools, comes back as standard ONNX.

usage: python benchmarks/minilm.py [--beside CHECKOUT]

It downloads the model (90 MB) from Hugging Face, and exits with 1 if the embeddings do not match.
With a checkout of another release, it also times `adapt` with its proof beside that release's.
"""

import argparse
import compileall
import logging
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from measure import ONNXFERRY, measure_in_turns

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "the ferry leaves the harbour at dawn",
    "a boat sails early in the morning from the port , weather permitting",
    "interest rates rose again",
]
# Of an embedding of length 1.
LARGEST_ERROR = 1e-5


def prepare(folder: Path) -> dict[str, Path]:
    """Writes the model after the transformer optimizer, and after the 4-bit quantizer as well."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.optimizer import optimize_model

    logging.disable(logging.WARNING)
    paths = {"optimized": folder / "optimized.onnx", "4-bit": folder / "quantized.onnx"}
    original = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    optimize_model(original, "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(
        str(paths["optimized"])
    )
    quantizer = MatMulNBitsQuantizer(onnx.load(paths["optimized"]), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(paths["4-bit"]))
    return paths


def session(path: Path | str, threads: int = 0) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def feeds_of(ids: np.ndarray) -> dict[str, np.ndarray]:
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def token_ids() -> np.ndarray:
    vocabulary = Path(hf_hub_download(REPOSITORY, "vocab.txt")).read_text(encoding="utf-8").splitlines()
    rows = [[vocabulary.index(word) for word in f"[CLS] {sentence} [SEP]".split()] for sentence in SENTENCES]
    return np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows], np.int64)


def embeddings(path: Path | str) -> np.ndarray:
    feeds = feeds_of(token_ids())
    sums = (session(path).run(None, feeds)[0] * feeds["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def custom_ops(path: Path) -> Counter[str]:
    return Counter(node.op_type for node in onnx.load(path).graph.node if node.domain)


def time_beside(checkout: Path, command: list[str | Path]) -> str:
    compileall.compile_dir(checkout / "src", quiet=1)
    ours, theirs = measure_in_turns([command, ["env", f"PYTHONPATH={checkout / 'src'}", *command]], repeats=3)
    return f"  adapt with its proof: {ours}; in {checkout}: {theirs}; {ours.seconds / theirs.seconds:.2f}x"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    checkout, passed = parser.parse_args().beside, True
    with tempfile.TemporaryDirectory() as folder:
        for name, path in prepare(Path(folder)).items():
            out = path.with_suffix(".standard.onnx")
            command = [ONNXFERRY, "adapt", path, "--target", "onnx", "-o", out]
            subprocess.run(command, check=True)
            onnx.checker.check_model(out, full_check=True)
            before, growth = custom_ops(path), out.stat().st_size / path.stat().st_size
            error = np.abs(embeddings(out) - embeddings(path)).max()
            fused = "Attention" in before and (name != "4-bit" or "MatMulNBits" in before)
            met = fused and not custom_ops(out) and error <= LARGEST_ERROR and growth < 1.02
            print(
                f"{name}: {before.total()} custom nodes before, {custom_ops(out).total()} after; size {growth:.3f}x; ",
                end="",
            )
            print(f"embeddings differ by {error:.1e}: {'ok' if met else 'FAILED'}", flush=True)
            if checkout:
                print(time_beside(checkout, command), flush=True)
            passed &= met
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
