"""What release 0.1.0 wrote opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxferry
from tests.onnx_models import normal, on_ort

OLD = Path(__file__).parent / "data" / "release_0_1_0"
X = normal(5, 3)
DENSE = np.tanh(X @ np.float32([[1, 2, 3], [-1, 0.5, 0]]).T / 4 + np.float32([0.25, -0.5]))


def test_the_json_of_check_keeps_its_keys_and_their_meaning(ferry):
    old = json.loads((OLD / "faulty.json").read_text())
    new = json.loads(ferry("check", OLD / "faulty.onnx", "--target", "onnx", "--target", "ort-cpu", "--json").out)
    assert new["version"] == old["version"]
    for section, in_words in (("findings", ("message", "fix")), ("verdicts", ("basis",))):
        for was, now in zip(old[section], new[section], strict=True):
            assert all(now[key] if key in in_words else now[key] == value for key, value in was.items()), now


@pytest.mark.parametrize("name", ["values.npz", "values.npy", "values.json"])
def test_arrays_open_under_any_name_that_they_were_given(name, tmp_path, caplog):
    file = shutil.copy(OLD / "values.npz", tmp_path / name)
    onnxferry.run(OLD / "values.onnx", {"x": [1.5, -2]}, expect=file, out=tmp_path / "new.npz")
    assert not caplog.records
    with np.load(OLD / "values.npz") as old, np.load(tmp_path / "new.npz") as new:
        assert list(new) == list(old)
        for key in old:
            np.testing.assert_array_equal(new[key], old[key], strict=True)


def test_an_experiment_converts_back_and_counts_as_an_earlier_output(tmp_path):
    folder = shutil.copytree(OLD / "experiment", tmp_path / "experiment")
    (result,) = onnxferry.run(onnxferry.from_lbann(folder), X).values()
    np.testing.assert_allclose(result, DENSE, rtol=1e-5, atol=1e-6)
    assert onnxferry.to_lbann(OLD / "dense.onnx", folder).is_file()


def test_a_saved_model_converts_back_and_counts_as_an_earlier_output(tmp_path):
    folder = shutil.copytree(OLD / "saved_model", tmp_path / "saved_model")
    outputs = onnxferry.run(onnxferry.from_tensorflow(folder, compare=False), X)
    np.testing.assert_allclose(outputs["out/y"], DENSE, rtol=1e-5, atol=1e-6)
    onnxferry.to_tensorflow(OLD / "dense.onnx", folder, compare=False)
    names = [json.loads((each / "assets.extra/onnxferry.json").read_text()) for each in (OLD / "saved_model", folder)]
    assert names[0].items() <= names[1].items()


def test_a_converted_model_keeps_its_layers_and_its_preprocessing(tmp_path):
    model = OLD / "from_lbann.onnx"
    assert "(softmax layer)" in str(onnxferry.view(model))
    assert 'name: "squash"' in onnxferry.to_lbann(model, tmp_path / "experiment").read_text()
    pixels = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    # LBANN has blue first, and columns before rows.
    sample = (pixels[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / [0.5, 0.25, 0.125]
    expected = on_ort(onnx.load(model), {"image_0": np.float32(sample.T[np.newaxis])})
    assert onnxferry.run(model, tmp_path / "image.png", expect=expected).matches
