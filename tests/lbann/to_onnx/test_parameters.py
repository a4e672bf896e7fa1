"""Where weights come from, and that none are made up."""

import os
import shutil
import sys

import numpy as np
import pytest

import onnxferry
from onnxferry import OnnxferryError
from tests.lbann.models import layer, run, sample_input, weights, write_model
from tests.lbann.recordings import DIGITS

FC = 'weights: "w" fully_connected { num_neurons: 2 }'
ONES = np.ones((1, 2), np.float32)


def convert(tmp_path, *parts, around="", **options):
    path = write_model(tmp_path, sample_input(), *parts, around=around)
    return onnxferry.from_lbann(path, inputs={"x": [2]}, **options)


def dump(tmp_path, matrices, hook="epoch_end.epoch.1.step.1", owner=("trainer0", "model0"), dtype="<f4"):
    folder = tmp_path / "dumped" / owner[0] / f"sgd.shared.{hook}" / owner[1]
    folder.mkdir(parents=True)
    for name, matrix in matrices.items():
        matrix = np.array(matrix, dtype)
        (folder / f"{name}.bin").write_bytes(np.array(matrix.shape, "<i8").tobytes() + matrix.tobytes("F"))
    return tmp_path / "dumped"


def result(model):
    return run(model, {"x_0": ONES.astype(model.graph.inputs[0].dtype.numpy())})["y_0"].tolist()


@pytest.mark.parametrize("declared", ['weights { name: "w" initializer { he_normal_initializer {} } }', None])
def test_weights_without_values_are_refused(declared, tmp_path):
    parts = [layer("y", "x", FC), declared] if declared else [layer("y", "x", "batch_normalization {}")]
    with pytest.raises(OnnxferryError, match=r"layer 'y'.*no values.*--weights.*--no-weights"):
        convert(tmp_path, *parts)


@pytest.mark.parametrize(
    ("setting", "around"),
    [
        ("num_epochs: 1", ""),
        ("num_batches: 5", ""),
        ("", "trainer { training_algorithm { name: 'sgd' } }"),
        ("callback { load_model { dirs: 'elsewhere' } }", ""),
    ],
)
def test_a_starting_point_needs_a_flag(setting, around, tmp_path):
    parts = [setting, "\n", layer("y", "x", FC), weights("w", [[1, 2], [3, 4]])]
    with pytest.raises(OnnxferryError, match=r"only a starting point.*--initial-weights"):
        convert(tmp_path, *parts, around=around)
    assert result(convert(tmp_path, *parts, around=around, initial_weights=True)) == [[3, 7]]


@pytest.mark.parametrize(("freeze", "optimizer"), [("freeze: true", ""), ("", "optimizer { no_optimizer {} }")])
def test_values_that_training_leaves_alone_are_final(freeze, optimizer, tmp_path):
    parts = [layer("y", "x", f"{freeze} {FC}"), weights("w", [[1, 2], [3, 4]], optimizer)]
    assert result(convert(tmp_path, "num_epochs: 9\n", *parts)) == [[3, 7]]


def test_running_statistics_move_even_when_frozen(tmp_path):
    body = 'freeze: true weights: "s b m v" batch_normalization {}'
    with pytest.raises(OnnxferryError, match="'m' in the model file are only a starting point"):
        convert(tmp_path, "num_epochs: 1\n", layer("y", "x", body), *(weights(name, [1, 1]) for name in "sbmv"))


def test_a_wrong_number_of_embedded_values_names_both_lines(tmp_path):
    with pytest.raises(OnnxferryError, match=r":3: layer 'y'.*:4: weights 'w' have 3 values.*2 x 2"):
        convert(tmp_path, layer("y", "x", FC), weights("w", [1, 2, 3]))


def test_a_snapshot_wins_over_embedded_values(tmp_path):
    folder = dump(tmp_path, {"w": [[5, 0], [0, 6]]})
    assert result(convert(tmp_path, layer("y", "x", FC), weights("w", np.eye(2)), weights=folder)) == [[5, 6]]


def test_the_latest_trained_snapshot_is_the_default_and_others_can_be_picked(tmp_path):
    parts = [layer("y", "x", FC), 'weights { name: "w" }']
    folder = dump(tmp_path, {"w": np.eye(2)}, "training_begin.epoch.0.step.0")
    with pytest.raises(OnnxferryError, match="untrained"):
        convert(tmp_path, *parts, weights=folder)
    for epoch in (9, 10):
        dump(tmp_path, {"w": np.eye(2) * epoch}, f"epoch_end.epoch.{epoch}.step.{epoch}")
    for snapshot, value in ((None, 10), (9, 9), ("training_begin", 1)):
        assert result(convert(tmp_path, *parts, weights=folder, snapshot=snapshot)) == [[value, value]]


def test_a_models_name_picks_among_several_and_a_trainer_must_be_named(tmp_path):
    parts = ['name: "critic"\n', layer("y", "x", FC), 'weights { name: "w" }']
    for value, owner in enumerate([("trainer0", "artist"), ("trainer0", "critic"), ("trainer1", "critic")]):
        folder = dump(tmp_path, {"w": np.eye(2) * value}, owner=owner)
    with pytest.raises(OnnxferryError, match=r"trainer0, trainer1.*--trainer"):
        convert(tmp_path, *parts, weights=folder)
    assert result(convert(tmp_path, *parts, weights=folder, trainer="trainer0")) == [[1, 1]]


def test_doubles_from_a_build_for_doubles_stay_doubles(tmp_path):
    folder = dump(tmp_path, {"w": np.eye(2) * 0.1}, dtype="<f8")
    assert result(convert(tmp_path, layer("y", "x", FC), 'weights { name: "w" }', weights=folder)) == [[0.1, 0.1]]


def test_shared_weights_are_stored_once(tmp_path):
    model = convert(tmp_path, layer("a", "x", FC), layer("y", "a", FC), weights("w", [[1, 2], [3, 4]]))
    assert list(model.graph.initializers) == ["a_p0"]
    assert result(model) == [[17, 37]]


def test_shared_weights_of_two_sizes_are_refused(tmp_path):
    with pytest.raises(OnnxferryError, match="as 3 x 2, but 'a' shares them as 2 x 2"):
        convert(tmp_path, layer("a", "x", FC), layer("y", "a", FC.replace("2", "3")), 'weights { name: "w" }')


def test_a_gru_of_0_101_has_no_cell_number_in_its_names(tmp_path):
    shapes = {"ih_matrix": (3, 1), "hh_matrix": (3, 1), "ih_bias": (3, 1), "hh_bias": (3, 1)}
    folder = dump(tmp_path, {f"y_{name}": np.zeros(shape) for name, shape in shapes.items()})
    parts = [
        layer("start", "", "constant { value: 8 num_neurons: 1 }"),
        layer("y", "x start", "gru { hidden_size: 1 }"),
    ]
    # With all weights zero, each step halves the state.
    assert result(convert(tmp_path, *parts, weights=folder)) == [[[4], [2]]]


@pytest.mark.parametrize("damage", ["delete", "cut"])
def test_damaged_weights_name_the_layer_and_the_file(damage, tmp_path):
    run_folder = shutil.copytree(DIGITS, tmp_path / "run")
    (file,) = run_folder.rglob("*epoch_end*/*/conv2_kernel.bin")
    file.unlink() if damage == "delete" else file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(OnnxferryError, match=r"layer 'conv2'.*conv2_kernel"):
        onnxferry.from_lbann(run_folder)


def test_a_name_cannot_lead_out_of_the_weights_folder(tmp_path):
    folder = dump(tmp_path, {"other": [[1]], "../outside": np.eye(2)})
    (inside,) = folder.rglob("model0")
    with pytest.raises(OnnxferryError, match="layer 'y'"):
        convert(
            tmp_path,
            layer("y", "x", FC.replace('"w"', '"../outside"')),
            "weights { name: '../outside' }",
            weights=inside,
        )


@pytest.mark.parametrize("outputs", [["y"], ["e", "y"]])
def test_an_embeddings_padding_is_cleared_for_all_that_share_it(outputs, tmp_path):
    embedding = 'weights: "w" embedding { num_embeddings: 3 embedding_dim: 2 padding_idx { value: 1 } }'
    tied = 'weights: "w" fully_connected { num_neurons: 3 transpose: true }'
    parts = [layer("y", "x", tied), layer("e", "x", embedding), weights("w", [[1, 2, 3], [4, 5, 6]])]
    assert result(convert(tmp_path, *parts, outputs=outputs)) == [[5, 0, 9]]


@pytest.mark.parametrize("name", ["replace_weights", "set_weights_value", "perturb_weights", "alternate_updates"])
def test_callbacks_change_frozen_values_too(name, tmp_path):
    parts = [f"callback {{ {name} {{ a: 1 }} }}", layer("y", "x", f"freeze: true {FC}"), weights("w", np.eye(2))]
    assert result(convert(tmp_path, *parts)) == [[1, 1]]
    with pytest.raises(OnnxferryError, match=f"only a starting point, because the {name} callback"):
        convert(tmp_path, "num_epochs: 1\n", *parts)


@pytest.mark.parametrize(("snapshot", "is_said"), [(0, True), ("training_begin", True), (4, False), (None, False)])
def test_untrained_weights_are_said(snapshot, is_said, caplog):
    onnxferry.from_lbann(DIGITS, snapshot=snapshot)
    assert ("which is untrained" in caplog.text) == is_said


@pytest.mark.parametrize("name", ["conv1_kernel.bin", "digits.onnx"])
def test_another_kind_of_file_is_not_called_a_damaged_protobin(name, tmp_path):
    onnxferry.save(onnxferry.from_lbann(DIGITS), tmp_path / "digits.onnx")
    with pytest.raises(OnnxferryError, match="does not look like an LBANN model file"):
        onnxferry.from_lbann(next(DIGITS.rglob(name), tmp_path / name))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_weights_folder_whose_name_is_not_utf_8(tmp_path):
    folder = dump(tmp_path, {"w": np.eye(2)}, owner=("trainer0", os.fsdecode(b"mod\xe8le")))
    assert result(convert(tmp_path, layer("y", "x", FC), 'weights { name: "w" }', weights=folder)) == [[1, 1]]
