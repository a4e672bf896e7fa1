"""Distconv takes other shapes than LBANN's own layers. The expected values follow LBANN's source."""

import numpy as np
import pytest

from onnxferry import OnnxferryError
from tests.lbann.models import apply_layer, normal

DISTCONV = "parallel_strategy { channel_groups: 2 }"
VALUES, INDICES = normal(1, 3, 2, 1), np.float32([2, -1, 2]).reshape(1, 3, 1, 1)


def test_gather_takes_rows(tmp_path):
    expected = VALUES[:, [2, 2, 2]] * (INDICES >= 0)
    np.testing.assert_array_equal(
        apply_layer(tmp_path, f"{DISTCONV} gather {{ axis {{}} }}", VALUES, INDICES), expected
    )


def test_scatter_adds_rows(tmp_path):
    expected = np.zeros((1, 4, 2, 1), np.float32)
    expected[:, 2] = VALUES[:, 0] + VALUES[:, 2]
    body = f"{DISTCONV} scatter {{ dims: [4, 2, 1] axis {{}} }}"
    np.testing.assert_array_equal(apply_layer(tmp_path, body, VALUES, INDICES), expected)


@pytest.mark.parametrize(
    ("body", "truth", "expected"),
    [
        ("mean_squared_error {}", [1, 0, 0, 1], (0.5**2 * 2 + 0.25**2 * 2) / 4),
        ("cross_entropy {}", [1, 0, 0, 1], -np.log(0.5 * 0.75)),
        ("cross_entropy { use_labels: true }", [0, 1], -np.log(0.5 * 0.75)),
    ],
)
def test_the_truth_of_a_loss_may_be_flat(body, truth, expected, tmp_path):
    arrays = np.float32([[[[0.5, 0.25]], [[0.5, 0.75]]]]), np.float32([truth])
    np.testing.assert_allclose(apply_layer(tmp_path, f"{DISTCONV} {body}", *arrays), [[expected]], rtol=1e-6)
    with pytest.raises(OnnxferryError, match="shape mismatch"):
        apply_layer(tmp_path, body, *arrays)
