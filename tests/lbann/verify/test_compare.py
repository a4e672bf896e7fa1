import shutil

import numpy as np
import pytest

import onnxferry
from onnxferry import OnnxferryError
from tests.lbann.models import layer, normal, operator, run, sample_input, write_model
from tests.lbann.recordings import RECORDINGS


def command(recording, tmp_path, device, dumps=None):
    return [
        *("from-lbann", recording.model, "--weights", recording.folder / "weights", "--input", "x=2,5,5"),
        *("--device", device, "--verify", dumps or recording.folder / "dumps", "-o", tmp_path / "out.onnx"),
    ]


def write_dumps(tmp_path, **arrays):
    folder = tmp_path / "dumps/trainer0/model0"
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"sgd.testing.epoch.0.step.0_{name}_output0.npy", array)
    return tmp_path / "dumps"


@pytest.mark.parametrize("name", [name for name, recording in RECORDINGS.items() if "dumps" in recording.facts])
def test_lbanns_dumps_prove_the_right_device_and_reject_the_other(name, tmp_path, ferry):
    wrong = ferry(*command(RECORDINGS[name], tmp_path, "gpu"))
    assert wrong.status == 1
    assert "layer 'pool' (pooling): the first layer that differs" in wrong.err
    assert "With --device cpu, every layer agrees" in wrong.err
    assert not list(tmp_path.iterdir())
    right = ferry(*command(RECORDINGS[name], tmp_path, "cpu"))
    assert right.status == 0
    assert [line.split()[-1] for line in right.out.splitlines() if "pooling" in line] == ["ok"]


@pytest.mark.parametrize("change", [lambda x: x * 1.001, lambda x: x * np.nan, lambda x: x * np.inf])
def test_one_wrong_batch_is_enough(change, tmp_path, ferry):
    dumps = shutil.copytree(RECORDINGS["verify-npy"].folder / "dumps", tmp_path / "dumps")
    (file,) = dumps.rglob("sgd.testing.*step.1_fc_output0.npy")
    np.save(file, change(np.load(file)))
    outcome = ferry(*command(RECORDINGS["verify-npy"], tmp_path, "cpu", dumps))
    assert (outcome.status, "layer 'fc'" in outcome.err, "--device" in outcome.err.splitlines()[-1]) == (1, True, False)


def test_mean_noise_is_no_difference(tmp_path):
    parts = [sample_input(), layer("noise", "", "gaussian { neuron_dims: 3 }"), layer("y", "x noise", operator("Add"))]
    path, x, noise = write_model(tmp_path, *parts), normal(2, 3), normal(2, 3, seed=1)
    dumps = write_dumps(tmp_path, x=x, noise=noise, y=x + noise)
    model = onnxferry.from_lbann(path, inputs={"x": [3]}, mean_noise=True, verify=dumps)
    np.testing.assert_array_equal(run(model, {"x_0": x})["y_0"], x)


def test_dumped_noise_is_fed_in(tmp_path):
    parts = [sample_input(), layer("noise", "", "gaussian { neuron_dims: 3 }"), layer("y", "x noise", operator("Add"))]
    path, x, noise = write_model(tmp_path, *parts), normal(2, 3), normal(2, 3, seed=1)
    with pytest.raises(OnnxferryError, match="nothing can be compared"):
        onnxferry.from_lbann(path, inputs={"x": [3]}, verify=write_dumps(tmp_path, x=x, y=x + noise))
    assert onnxferry.from_lbann(path, inputs={"x": [3]}, verify=write_dumps(tmp_path, noise=noise))
    with pytest.raises(OnnxferryError, match=r"layer 'y'.*differs"):
        onnxferry.from_lbann(path, inputs={"x": [3]}, verify=write_dumps(tmp_path, noise=-noise))


def test_a_later_layer_stands_in_for_an_input_and_unproven_outputs_are_said(tmp_path, caplog):
    parts = [layer("a", "x", "identity {}"), layer("b", "a", operator("Abs")), layer("c", "b", operator("Exp"))]
    path, x = write_model(tmp_path, sample_input(), *parts), normal(2, 3)
    onnxferry.from_lbann(path, inputs={"x": [3]}, verify=write_dumps(tmp_path, a=x, b=np.abs(x)))
    assert "not verified" in caplog.text
    assert "c_0" in caplog.text
    with pytest.raises(OnnxferryError, match=r"2 samples of 3 entries, where 2 of the shape \[4\]"):
        onnxferry.from_lbann(path, inputs={"x": [4]}, verify=tmp_path / "dumps")


def test_a_run_without_in_place_layers_is_recognized(tmp_path):
    path = write_model(
        tmp_path,
        sample_input(),
        layer("p", "x", "elu {}"),
        layer("a", "p", "relu {}"),
        layer("b", "p", operator("Abs")),
    )
    x = np.float32([[-30, 1]])
    dumps = write_dumps(tmp_path, x=x, b=np.float32([[1, 1]]))
    in_place = onnxferry.from_lbann(path, inputs={"x": [2]}, lbann_version="0.105", verify=dumps).facts["in_place"]
    assert (in_place.value, in_place.source) == ("no", "the test dumps")


def test_dumps_that_were_copied_out_of_their_folders(tmp_path, ferry):
    recording = RECORDINGS["verify-npy"]
    dumps = shutil.copytree(recording.folder / "dumps/trainer0/model0", tmp_path / "copied")
    outcome = ferry(*command(recording, tmp_path, "cpu", dumps))
    assert outcome.status == 0
    assert "the weights are named for trainer 'trainer0' and model 'model0'" in outcome.err


def test_rounded_text_dumps_are_named_as_a_cause(tmp_path):
    path = write_model(tmp_path, sample_input(), layer("y", "x", operator("Floor")))
    folder = write_dumps(tmp_path) / "trainer0/model0"
    # LBANN had 0.9999999.
    for name, text in (("x", "1\n"), ("y", "0\n")):
        (folder / f"sgd.testing.epoch.0.step.0_{name}_output0.csv").write_text(text)
    with pytest.raises(OnnxferryError, match=r"keep 6 digits.*dump as npy"):
        onnxferry.from_lbann(path, inputs={"x": [1]}, verify=tmp_path / "dumps")


def test_dumps_that_are_all_zero_show_nothing(tmp_path, caplog):
    path = write_model(tmp_path, sample_input(), layer("y", "x", "relu {}"))
    dumps = write_dumps(tmp_path, x=-np.abs(normal(4, 3)), y=np.zeros((4, 3), np.float32))
    onnxferry.from_lbann(path, inputs={"x": [3]}, verify=dumps)
    assert "which shows nothing" in caplog.text
