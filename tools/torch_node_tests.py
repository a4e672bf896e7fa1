"""Scores ONNX's node tests through the PyTorch source that `to-torch` writes.

It exits with 1 if a case fails without being refused beforehand, or if the score is worse than the docs say.
"""

import sys
from contextlib import contextmanager

from onnxferry.errors import UnsupportedError
from onnxferry.io.loading import load_model
from onnxferry.ops.registry import load_registry
from onnxferry.torch.sessions import runtime
from tools.node_scoring import judge_all, parse_options, score, summary

LEAST_PASSED = 2152
# They count as wrong, but no exact result passes: where the transform is 0, they expect NumPy's rounding error, 1.9e-7.
EXPECTED_FAILURES = {"test_dft_inverse", "test_dft_inverse_opset19"}


@contextmanager
def on_torch(model):
    def run(inputs):
        results = session({value.name: data for value, data in zip(model.graph.input, inputs, strict=False)})
        return [results[value.name] for value in model.graph.output]

    with runtime(load_model(model), load_registry(())) as session:
        yield run


def judge(case):
    found = score(case, on_torch)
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
    wrong = {name for name, found in scores.items() if found.verdict == "wrong"}
    return int(too_few or "failed" in verdicts or not wrong <= EXPECTED_FAILURES)


if __name__ == "__main__":
    sys.exit(main())
