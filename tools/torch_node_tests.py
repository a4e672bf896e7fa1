"""Scores ONNX's node tests through the PyTorch source that `to-torch` writes.

It exits with 1 if a case is wrong, if one fails without being refused beforehand, or if fewer pass than the docs say.
"""

import dataclasses
import sys
from contextlib import contextmanager

import numpy as np

from onnxferry.errors import UnsupportedError
from onnxferry.io.loading import load_model
from onnxferry.ops.registry import load_registry
from onnxferry.torch.sessions import runtime
from tools.node_scoring import Score, judge_all, parse_options, score, summary

LEAST_PASSED = 2148
# These expect 1.9e-7, which is the rounding of NumPy's float32 transform, in places where the exact result is 0.
# They are compared with the same transform in float64, and do not count as passed.
INEXACT = ("test_dft_inverse", "test_dft_inverse_opset19")


@contextmanager
def on_torch(model):
    def run(inputs):
        results = session({value.name: data for value, data in zip(model.graph.input, inputs, strict=False)})
        return [results[value.name] for value in model.graph.output]

    with runtime(load_model(model), load_registry(())) as session:
        yield run


def exact_inverse_transform(x):
    z = np.fft.ifft(x.astype(np.float64) @ [1, 1j], axis=1)
    return np.stack([z.real, z.imag], -1).astype(x.dtype)


def passes_without_onednn(case):
    """On some processors oneDNN's GELU is off by 4e-7 in its tail. Such a case does not count as passed."""
    import torch

    with torch.backends.mkldnn.flags(enabled=False):
        return score(case, on_torch).verdict == "passed"


def judge(case):
    if case.name in INEXACT:
        data_sets = [(inputs, [exact_inverse_transform(inputs[0])]) for inputs, _ in case.data_sets]
        found = score(dataclasses.replace(case, data_sets=data_sets), on_torch)
        return Score("inexact") if found.verdict == "passed" else found
    found = score(case, on_torch)
    if found.verdict == "wrong" and "geglu" in case.name and passes_without_onednn(case):
        return Score("inexact")
    is_late = found.error_type is not None and not issubclass(found.error_type, UnsupportedError)
    return found._replace(verdict="failed") if is_late else found


def main():
    options = parse_options(__doc__)
    scores = judge_all(judge, options.pattern)
    verdicts = [found.verdict for found in scores.values()]
    for name, found in scores.items():
        if found.verdict in ("failed", "wrong") or (found.message and options.verbose):
            print(f"{name}: {found.verdict}: {found.message[:300]}")
    print(summary(scores.values()))
    too_few = not options.pattern and verdicts.count("passed") < LEAST_PASSED
    return int(too_few or "failed" in verdicts or "wrong" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
