"""Weights that a real LBANN wrote must explain the outputs that it recorded."""

from pathlib import Path

import numpy as np
import pytest

from onnxferry.errors import OnnxferryError
from onnxferry.lbann.weights import find_snapshots, numpy_matrix
from tests.lbann.weights.writers import latest

DATA = Path(__file__).parents[2] / "data" / "lbann"
CASES = sorted(
    case.name
    for pattern in ("*store-*", "resaved-32_bit_header", "resaved-windows")
    for case in DATA.glob(pattern)
    if (case / "weights").is_dir() and "trainers" not in case.name
)


def assert_explains(snapshot, outputs):
    def dense(layer, source, height, width):
        weights = snapshot.matrix(f"{layer}_linearity_weights", height, width).read("f8")
        bias = snapshot.matrix(f"{layer}_bias_weights", height, 1).read("f8")
        computed = outputs[source].reshape(-1, width) @ weights.T + bias.T
        np.testing.assert_allclose(computed, outputs[f"{layer}_0"], rtol=1e-4, atol=1e-5)

    dense("fc", "relu_0" if "relu_0" in outputs else "layer4_0", 7, 27)
    if "fc_bias_0" in outputs:
        dense("fc_bias", "layer6_0", 5, 7)
    scale, bias, mean, variance = (
        snapshot.matrix(f"bn_{name}", 3, 1).read("f8").reshape(3, 1, 1)
        for name in ("scale", "bias", "running_mean", "running_variance")
    )
    normalized = (outputs["conv_0"] - mean) / np.sqrt(variance + 1e-5) * scale + bias
    np.testing.assert_allclose(normalized, outputs["bn_0"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_weights_explain_lbanns_outputs(case):
    snapshot = latest(DATA / case)
    assert_explains(snapshot, np.load(DATA / case / "expected.npz"))
    oldest, newest = snapshot.releases
    assert (oldest, newest) == ("0.98", "0.99") if case.startswith("v098") else newest == "0.105"


def test_each_trainer_has_its_own_weights():
    case = DATA / "store-two_trainers"
    outputs = np.load(case / "expected.npz")
    assert_explains(latest(case, trainer="trainer1"), outputs)
    with pytest.raises(AssertionError):
        assert_explains(latest(case, trainer="trainer0"), outputs)
    with pytest.raises(OnnxferryError, match="2 trainers"):
        latest(case)


def test_a_run_without_snapshots_has_none():
    assert find_snapshots(DATA / "store-numpy_initializer") == []


def test_numpy_initializer_explains_lbanns_outputs():
    case = DATA / "store-numpy_initializer"
    weights, bias = numpy_matrix(case / "w.npy", 3, 4).read("f4"), numpy_matrix(case / "b.npy", 3, 1).read("f4")
    computed = np.load(case / "inputs.npz")["x_0"] @ weights.T + bias.T
    np.testing.assert_allclose(computed, np.load(case / "expected.npz")["layer2_0"], rtol=1e-4, atol=1e-5)
