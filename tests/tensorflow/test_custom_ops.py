"""The op library's bodies convert."""

import pytest

import onnxferry
from onnxferry.ops.samples import example_model
from tests.tensorflow.support import REGISTRY


@pytest.mark.parametrize("op", [op for op in REGISTRY if op.body_function], ids=str)
def test_the_first_example_matches_onnx_runtime(op):
    example = op.examples[0]
    model, feeds = example_model(op, example, 21)
    onnxferry.run(model, feeds, runtime="tensorflow", compare="ort", rtol=example.rtol, atol=example.atol)
