"""Finding snapshots and choosing among them. Each snapshot holds one number that identifies it."""

import os
from pathlib import Path

import numpy as np
import pytest

from onnxferry.errors import OnnxferryError
from onnxferry.lbann.weights import find_snapshots, search
from tests.lbann.weights.writers import binary, latest, put, text, whole_archive

SAVED = "trainer0/model0/model_weights_w_1x1.bin"


def at(hook, epoch, step, file="w.bin", trainer="trainer0", model="model0"):
    return f"{trainer}/sgd.shared.{hook}.epoch.{epoch}.step.{step}/{model}/{file}"


def make(folder, *files):
    for number, file in enumerate(files):
        values = np.full((1, 1), number, "f4")
        write = text if file.endswith(".txt") else binary
        put(folder / file, whole_archive({"w": values}) if file.endswith("model.bin") else write(values))


def chosen(path, **choice):
    return int(latest(path, **choice).matrix("w", 1, 1).read("f4")[0, 0])


def note(folder, line):
    put(folder / "trainer0/sgd.last.shared.checkpoint", line.encode())


@pytest.mark.parametrize(
    ("file", "releases"),
    [
        ("run1-model0-epoch3-w-Weights.txt", ("0.98", "0.99")),
        ("my.net.0.shared.epoch.3.step.9/model_weights_w_1x1.bin", ("0.98", "0.99")),
        ("trainer0/model0/sgd.training.epoch.3.step.9-w-Weights.txt", ("0.100", "0.101")),
        (at("training", 3, 9, "model_weights_w_1x1.bin"), ("0.100", "0.101")),
        (at("training", 3, 9, "model_weights_w_1x1.txt"), ("0.100", "0.101")),
        (SAVED, ("0.100", "0.105")),
        (at("epoch_end", 3, 9, "w.txt"), ("0.102", "0.105")),
        (at("epoch_end", 3, 9, "w_rank0.bin").replace("sgd", "KFAC"), ("0.102", "0.105")),
        (at("epoch_begin", 3, 9, "model.bin"), ("0.105", "0.105")),
    ],
)
def test_every_layout_is_found_from_every_folder_above_it(tmp_path, file, releases):
    make(tmp_path / "run/weights", file)
    path = tmp_path / "run/weights" / file
    for start in [path] * (path.name == "model.bin") + [p for p in path.parents if p.is_relative_to(tmp_path)]:
        (snapshot,) = find_snapshots(start)
        assert (snapshot.releases, snapshot.trainer, snapshot.trained) == (releases, "trainer0", True)
        assert snapshot.matrix("w", 1, 1).files == (path,)


@pytest.mark.parametrize(
    "files",
    [
        [at("epoch_end", 10, 100), at("epoch_end", 9, 90), at("training_begin", 0, 0)],
        [at("training_batch_begin", 2, 100, "model.bin"), at("epoch_begin", 2, 99, "model.bin")],
        [at("epoch_end", 2, 20, "w.txt"), "ckpt/" + at("epoch_begin", 1, 10, "model.bin")],
        [at("epoch_end", 2, 20), at("epoch_end", 2, 20, "w.txt")],
        ["ckpt/" + at("training_end", 2, 20, "model.bin"), "dump/" + at("epoch_end", 2, 20, "w.txt")],
        ["model0-epoch10-w-Weights.txt", "model0-epoch9-w-Weights.txt", "model0-initial-w-Weights.txt"],
        ["model0-epoch2-w-Weights.txt", "m.0.shared.epoch.2.step.20/model_weights_w_1x1.bin"],
        ["m.0.shared.epoch.3.step.30/model_weights_w_1x1.bin", "model0-epoch2-w-Weights.txt"],
        [f"trainer0/model0/sgd.training.epoch.{n}.step.{n}-w-Weights.txt" for n in (10, 2, 0)],
        [SAVED, at("epoch_end", 9, 90)],
        [at("training_begin", 5, 50), at("epoch_end", 4, 40)],
        [at("validation_begin", 2, 4, "model.bin"), at("epoch_begin", 2, 20, "model.bin")],
        [at("epoch_begin", 3, 30, "model.bin"), at("validation_begin", 2, 400, "model.bin")],
    ],
)
def test_the_latest_state_wins_then_the_most_exact(tmp_path, files):
    make(tmp_path, *files)
    assert chosen(tmp_path) == 0


def test_an_evaluations_steps_are_not_compared_with_trainings(tmp_path):
    make(tmp_path, at("training", 2, 25, "model_weights_w_1x1.bin"), at("validation", 2, 99, "model_weights_w_1x1.bin"))
    with pytest.raises(OnnxferryError, match="Cannot tell which"):
        chosen(tmp_path)
    note(tmp_path, "mode=training epoch=2 step=25\n")
    assert chosen(tmp_path) == 0


def test_save_model_never_silently_beats_a_later_snapshot(tmp_path, caplog):
    make(tmp_path, SAVED, at("epoch_end", 9, 90))
    chosen(tmp_path)
    assert "records no epoch" in caplog.text
    os.utime(tmp_path / SAVED, (0, 0))
    with pytest.raises(OnnxferryError, match="training may have gone on"):
        chosen(tmp_path)
    assert [chosen(tmp_path, snapshot=name) for name in ("save_model", "9")] == [0, 1]


@pytest.mark.parametrize(
    ("epoch", "expected", "warning"), [(2, 0, ""), (1, 1, "of an earlier run"), (3, 0, "training went on to epoch 3")]
)
def test_lbanns_own_note_of_the_last_snapshot_decides(tmp_path, caplog, epoch, expected, warning):
    make(tmp_path, at("epoch_end", 2, 20), at("epoch_end", 1, 10))
    note(tmp_path, f"hook=epoch_end epoch={epoch} step={epoch}0\n")
    assert chosen(tmp_path) == expected
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    "file",
    [
        at("training_begin", 0, 0),
        "model0-initial-w-Weights.txt",
        "trainer0/model0/sgd.training.epoch.0.step.0-w-Weights.txt",
    ],
)
def test_untrained_weights_must_be_named(tmp_path, file):
    make(tmp_path, file)
    with pytest.raises(OnnxferryError, match=r"(?s)untrained.*--snapshot training_begin"):
        latest(tmp_path)
    for name in ("training_begin", "initial", find_snapshots(tmp_path)[0].label):
        assert not latest(tmp_path, snapshot=name).trained


def test_a_path_names_its_snapshot(tmp_path, monkeypatch):
    make(tmp_path, at("epoch_end", 1, 10), at("training_begin", 0, 0))
    folder = (tmp_path / at("training_begin", 0, 0)).parent
    monkeypatch.chdir(folder)
    assert [chosen(path) for path in (folder, folder.parent, Path())] == [1, 1, 1]


def test_a_snapshot_is_picked_by_label_epoch_or_hook(tmp_path):
    files = [at("epoch_end", 1, 10), at("epoch_end", 1, 10, "w.txt"), at("epoch_end", 11, 110)]
    make(tmp_path, *files, at("training_batch_begin", 1, 15, "model.bin"))
    label = "trainer0/sgd.shared.epoch_end.epoch.1.step.10/model0 (dump_weights, text)"
    names = ["1", "sgd.shared.epoch_end.epoch.1.step.10", label, "epoch_end", "training_batch_begin"]
    assert [chosen(tmp_path, snapshot=name) for name in names] == [0, 0, 1, 2, 3]
    with pytest.raises(OnnxferryError, match="No snapshot matches '2'") as refusal:
        latest(tmp_path, snapshot="2")
    assert label in str(refusal.value)


def test_several_trainers_or_models_must_be_picked(tmp_path):
    owners = [("trainer0", "gen"), ("trainer0", "disc"), ("trainer1", "gen")]
    make(tmp_path, *(at("epoch_end", 3 - n, 9, trainer=t, model=m) for n, (t, m) in enumerate(owners)))
    with pytest.raises(OnnxferryError, match=r"trainer0, trainer1.*--trainer trainer0 --model-name gen"):
        latest(tmp_path)
    with pytest.raises(OnnxferryError, match=r"2 models \(gen, disc\).* in: --model-name gen"):
        latest(tmp_path, trainer="trainer0")
    with pytest.raises(OnnxferryError, match="named 'disc', only of gen"):
        latest(tmp_path, trainer="trainer1", model="disc")
    assert [chosen(tmp_path, model="disc"), chosen(tmp_path, trainer="1")] == [1, 2]


@pytest.mark.parametrize(
    "files",
    [
        ["a/" + at("epoch_end", 1, 10), "b/" + at("epoch_end", 2, 20)],
        ["a-model0-epoch1-w-Weights.txt", "b-model0-epoch2-w-Weights.txt"],
        ["a/" + SAVED, "b/" + at("epoch_end", 2, 20), "a/model.prototext", "b/model.prototext"],
        ["a/w.bin", "b/w.bin"],
    ],
)
def test_several_runs_must_be_picked(tmp_path, files):
    make(tmp_path, *files)
    with pytest.raises(OnnxferryError, match="several runs"):
        latest(tmp_path)
    assert sorted(chosen(tmp_path, snapshot=each.label) for each in find_snapshots(tmp_path)) == [0, 1]


@pytest.mark.parametrize("depth", ["", "model0", "rng_state"])
def test_an_empty_latest_snapshot_is_an_error(tmp_path, depth):
    make(tmp_path, at("epoch_end", 1, 10))
    (tmp_path / "trainer0/sgd.shared.epoch_end.epoch.2.step.20" / depth).mkdir(parents=True)
    with pytest.raises(OnnxferryError, match=r"epoch\.2\.step\.20.*incomplete"):
        chosen(tmp_path)
    assert chosen(tmp_path, snapshot="1") == 0


def test_a_latest_snapshot_that_lacks_a_file_is_an_error(tmp_path):
    make(tmp_path, at("epoch_end", 1, 10), at("epoch_end", 2, 20, "v.bin"))
    with pytest.raises(OnnxferryError, match=r"epoch\.2\.step\.20/model0: w\.bin is missing"):
        chosen(tmp_path)


@pytest.mark.parametrize("file", ["w.txt", "w.bin", "w_rank0.bin", "model.bin", "model_weights_w_1x1.bin"])
def test_files_copied_out_of_a_snapshot(tmp_path, file):
    make(tmp_path / "copy", file)
    put(tmp_path / "copy/out.txt", b"epoch 1 done\n")
    put(tmp_path / "experiment.prototext", b"")
    assert chosen(tmp_path / "copy") == chosen(tmp_path) == 0


def test_logs_data_and_outputs_are_no_snapshot(tmp_path):
    for name in ("experiment.prototext", "out.txt", "data/images.bin", "tool/model.bin"):
        put(tmp_path / name, b"LBANN starts\n" * 9)
    for name in ("labels.txt", "data/labels.txt", "outputs/trainer0/model0/sgd.testing.epoch.0.step.0_x_output0.csv"):
        put(tmp_path / name, b"1\n2\n")
    put(tmp_path / "gradients/model0-epoch1-step3-w-Gradient.txt", b"1 \n\n")
    assert find_snapshots(tmp_path) == []


def test_links_are_followed_once(tmp_path):
    make(tmp_path / "scratch", at("epoch_end", 1, 10))
    run = tmp_path / "run"
    run.mkdir()
    snapshot = (tmp_path / "scratch" / at("epoch_end", 1, 10)).parents[1]
    for name, target in [("weights", "../scratch"), ("up", ".."), ("loop", "loop"), ("latest", snapshot)]:
        (run / name).symlink_to(target)
    (tmp_path / "scratch/back").symlink_to(run)
    assert [each.moment.epoch for each in find_snapshots(run)] == [1]


def test_the_search_has_limits(tmp_path, monkeypatch):
    make(tmp_path / "1/2/3/4/5", at("epoch_end", 1, 10))
    assert (len(find_snapshots(tmp_path)), len(find_snapshots(tmp_path / "1"))) == (0, 1)
    monkeypatch.setattr(search, "MAX_ENTRIES", 3)
    with pytest.raises(OnnxferryError, match="too many to search"):
        find_snapshots(tmp_path)
    with pytest.raises(OnnxferryError, match="no such file"):
        find_snapshots(tmp_path / "absent")
