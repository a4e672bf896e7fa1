"""The op library's bodies convert."""

import pytest

import onnxferry
from onnxferry.ops.samples import example_model
from tests.tensorflow.support import REGISTRY


@pytest.mark.parametrize("op", [op for op in REGISTRY if op.body_function], ids=str)
def test_the_first_example_matches_onnx_runtime(op):
    example = op.examples[0]
    model, feeds = example_model(op, example, 21)
    # Between NCHWc nodes ONNX Runtime keeps a layout of its own, so one such node is compared with its NumPy kernel.
    judge = "reference" if op.domain == "com.microsoft.nchwc" else "ort"
    onnxferry.run(model, feeds, runtime="tensorflow", compare=judge, rtol=example.rtol, atol=example.atol)
