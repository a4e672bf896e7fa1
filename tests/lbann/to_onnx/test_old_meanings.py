"""Layers that computed something else up to LBANN 0.99. The expected values follow that release's source."""

import numpy as np
import pytest

import onnxferry
from tests.lbann.models import apply_layer, convert_layer, layer, operator, run, write_model

NOISES = [
    ('gaussian { mean: 3 stdev: 2 neuron_dims: "4" }', 3),
    ('uniform { min: -1 max: 2 neuron_dims: "4" }', 0.5),
]


@pytest.mark.parametrize(("body", "mean"), NOISES)
@pytest.mark.parametrize(
    ("marker", "release", "is_random"),
    [("block_size: 256", None, False), ("procs_per_model: 0", None, False), ("", "0.99", False), ("", "0.100", True)],
)
def test_noise_is_its_mean_up_to_0_99(body, mean, marker, release, is_random, tmp_path, caplog):
    path = write_model(tmp_path, marker + "\n", layer("noise", "", body))
    drawn = run(onnxferry.from_lbann(path, lbann_version=release), {"batch_size": np.array([5])})["noise_0"]
    assert drawn.shape == (5, 4)
    assert (drawn != mean).any() == is_random
    assert ("random at inference" in caplog.text) == is_random


@pytest.mark.parametrize("marker", ["", "mini_batch_size: 8"])
def test_noise_of_an_unknown_release_is_refused(marker, tmp_path):
    with pytest.raises(onnxferry.OnnxferryError, match=r"layer 'noise'.*--lbann-version"):
        onnxferry.from_lbann(write_model(tmp_path, marker + "\n", layer("noise", "", NOISES[0][0])))


@pytest.mark.parametrize(
    ("release", "device", "expected"), [("0.99", "gpu", [1, 0]), ("0.99", "cpu", [0, 1]), ("0.100", "gpu", [0, 1])]
)
def test_not_equal_is_inverted_on_a_gpu_up_to_0_99(release, device, expected, tmp_path, caplog):
    x, y = np.array([[1, 2]]), np.array([[1, 3]])
    assert apply_layer(tmp_path, "not_equal {}", x, y, lbann_version=release, device=device).tolist() == [expected]
    assert ("repeats that fault" in caplog.text) == (expected == [1, 0])


def test_the_not_equal_operator_was_never_inverted(tmp_path):
    x, y = np.array([[1, 2]]), np.array([[1, 3]])
    assert apply_layer(tmp_path, operator("NotEqual"), x, y, lbann_version="0.99").tolist() == [[0, 1]]


@pytest.mark.parametrize(("release", "size"), [("0.99", 5), ("0.100", 2)])
def test_the_readers_size_replaces_num_neurons_up_to_0_99(release, size, tmp_path):
    body = "num_neurons_from_data_reader: true fully_connected { num_neurons: 2 }"
    model = convert_layer(tmp_path, body, np.ones((1, 5)), lbann_version=release, no_weights=True)
    assert model.graph.outputs[0].shape[1] == size


@pytest.mark.parametrize("reader", ["", 'data_reader { reader { name: "mnist" role: "train" } }'])
def test_what_the_second_child_of_a_bare_input_reads_is_not_guessed(reader, tmp_path):
    parts = [
        layer("x", "", "input {}"),
        layer("a", "x", "relu {}"),
        layer("b", "x", "elu {}"),
        'layer { name: "y" parents: "a b" sum {} }',
    ]
    path = write_model(tmp_path, *parts, around=reader)
    with pytest.raises(onnxferry.OnnxferryError, match=r"second child, 'b'.*--lbann-version"):
        onnxferry.from_lbann(path, inputs={"x": [3]})
    model = onnxferry.from_lbann(path, inputs={"x": [3]}, lbann_version="0.102")
    assert run(model, {"x_0": np.float32([[1, 2, 3]])})["y_0"].tolist() == [[2, 4, 6]]
