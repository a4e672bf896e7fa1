"""Scores ONNX's node tests through the PyTorch source that `to-torch` writes.

usage: python -m tools.torch_node_tests [PATTERN] [--verbose]

A case passes if the outputs' count, lengths, shapes, types and values all match. It exits with 1 if one is wrong,
if one fails without being refused beforehand, or if too few pass.
"""

import argparse
import re
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from onnxferry.errors import RunError, UnsupportedError
from onnxferry.io.loading import load_model
from onnxferry.ops.registry import load_registry
from onnxferry.torch.sessions import runtime

LEAST_PASSED = 2100
# PyTorch draws other random numbers.
RANDOM = re.compile("bernoulli|training_dropout")
# These expect 1.9e-7, which is the rounding of NumPy's float32 transform, in places where the exact result is 0.
# They are held to the same transform in float64, and do not count as passed.
INEXACT = ("test_dft_inverse", "test_dft_inverse_opset19")
VERDICTS = ("passed", "refused", "random", "inexact", "failed", "wrong")


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if value is None else np.asarray(value)


def assert_equal(found, expected, rtol, atol):
    if not isinstance(expected, np.ndarray):
        assert type(found) is type(expected), f"expected {type(expected).__name__}"
        assert len(found or ()) == len(expected or ()), "the lengths differ"
        for pair in zip(found or (), expected or (), strict=True):
            assert_equal(*pair, rtol, atol)
        return
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), f"{found.dtype}{found.shape} is not expected"
    if expected.dtype.isbuiltin == 2:
        # bfloat16 and the narrower types, for which the cases' tolerance is below one rounding step.
        found, expected, rtol = found.astype(float), expected.astype(float), max(rtol, 2**-6)
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=atol)


def exact_inverse_transform(x):
    z = np.fft.ifft(x.astype(np.float64) @ [1, 1j], axis=1)
    return np.stack([z.real, z.imag], -1).astype(x.dtype)


def score(case, registry):
    """The verdict, and the cause."""
    graph = case.model.graph
    try:
        with runtime(load_model(case.model), registry) as session:
            for inputs, outputs in case.data_sets:
                results = session({value.name: data for value, data in zip(graph.input, plain(inputs), strict=False)})
                if case.name in INEXACT:
                    outputs = [exact_inverse_transform(inputs[0])]
                assert_equal([results[value.name] for value in graph.output], plain(outputs), case.rtol, case.atol)
    except UnsupportedError as error:
        return "refused", error
    except RunError as error:
        return "failed", error
    except AssertionError as error:
        return "random" if RANDOM.search(case.name) else "wrong", error
    return "inexact" if case.name in INEXACT else "passed", None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--verbose", action="store_true", help="also tell why each refused case is")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    registry, tally = load_registry(()), Counter()
    for case in load_model_tests(kind="node"):
        if re.search(options.pattern, case.name):
            verdict, cause = score(case, registry)
            tally[verdict] += 1
            if verdict in ("failed", "wrong") or (cause and options.verbose):
                print(f"{case.name}: {verdict}: {' '.join(str(cause).split())[:300]}", flush=True)
    print(", ".join(f"{tally[verdict]} {verdict}" for verdict in VERDICTS))
    too_few = tally["passed"] < (1 if options.pattern else LEAST_PASSED)
    return int(too_few or tally["failed"] > 0 or tally["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
