"""A converted file says where it came from and how to feed it."""

import hashlib
import json
import shutil

import numpy as np
import onnx
import pytest

import onnxferry
from tests.lbann.models import layer, sample_input, write_model
from tests.lbann.recordings import DIGITS, RECORDINGS, ROOT

OF_FIRST_RELEASE = ROOT / "tests/data/release_0_1_0/channelwise.onnx"


def provenance(model):
    return json.loads(model.metadata_props["lbann.provenance"])


def test_it_names_the_file_the_snapshot_the_facts_and_the_verification(tmp_path):
    recording = RECORDINGS["verify-npy"]
    folder = shutil.copytree(recording.folder, tmp_path / "private_folder")
    model = onnxferry.from_lbann(folder, device="cpu", verify=folder / "dumps")
    record = provenance(model)
    checksum = hashlib.sha256(recording.model.read_bytes()).hexdigest()
    assert record["model_file"] == {"name": recording.model.name, "sha256": checksum}
    assert record["facts"]["device"] == {"value": "cpu", "source": "--device"}
    assert "epoch" in record["weights"]
    dumped = folder.glob("dumps/*/*/sgd.testing.*_x_output0.npy")
    assert record["verification"]["samples"] == sum(len(np.load(file)) for file in dumped)
    assert 0 < record["verification"]["largest_relative_error"] < record["verification"]["tolerance"] == 1e-4
    assert checksum[:12] in model.doc_string
    assert "Agrees with LBANN's dumps" in model.doc_string
    onnxferry.save(model, tmp_path / "model.onnx")
    written = (tmp_path / "model.onnx").read_bytes()
    assert b"private_folder" not in written
    assert tmp_path.name.encode() not in written


@pytest.mark.parametrize("weights", ["private_run", "private_home/copy"])
def test_files_that_were_moved_bring_no_folder_names(weights, tmp_path):
    recording, folder = RECORDINGS["verify-npy"], tmp_path / "private_run"
    shutil.copytree(max(recording.folder.glob("*/trainer0/*epoch_end*/model0")), tmp_path / weights)
    shutil.copytree(next(recording.folder.glob("dumps/*/*")), tmp_path / "private_home/private_dumps")
    folder.mkdir(exist_ok=True)
    options = {"weights": tmp_path / weights, "verify": tmp_path / "private_home/private_dumps", "device": "cpu"}
    model = onnxferry.from_lbann(shutil.copy(recording.model, folder), **options)
    assert "private" not in str(model.metadata_props) + model.doc_string


def test_a_model_that_was_not_verified_says_so():
    model = onnxferry.from_lbann(DIGITS)
    assert provenance(model)["verification"] is None
    assert "Not compared" in model.doc_string


def test_it_tells_which_entries_of_a_packed_sample_are_not_read(tmp_path):
    parts = [
        layer("s", "x", "slice { slice_points: [0, 1, 6] }"),
        layer("label", "s", "dummy {}"),
        layer("y", "s", "relu {}"),
    ]
    model = onnxferry.from_lbann(write_model(tmp_path, sample_input(), *parts), rename={"x": "sample"})
    assert onnxferry.view(model).feeding == {
        "sample": [
            "Its shape was inferred from the slice points of 's'.",
            "The entries 0:1 of each sample are not read, so they may hold anything.",
        ]
    }


@pytest.mark.parametrize("command", ["check", "view"])
class TestPrintedAgain:
    def test_as_the_conversion_printed_them(self, command, ferry, tmp_path):
        converted = ferry("from-lbann", DIGITS, "--rename", "image=pixels", "-o", tmp_path / "model.onnx")
        instructions = ferry(command, tmp_path / "model.onnx").out.partition("How to feed pixels:\n")[2].splitlines()
        assert any("multiply by 0.0039" in line for line in instructions)
        assert all(line.strip() in converted.out for line in instructions)

    def test_for_a_file_of_the_first_release(self, command, ferry):
        assert ferry(command, OF_FIRST_RELEASE).out.partition("How to feed image_0:\n")[2].splitlines() == [
            "  Make each sample, of shape [1, 28, 28], as LBANN's mnist reader (test) did.",
            "  Start from a grey image as [1, height, width], with values from 0 (background) to 255.",
            "  Then multiply by 0.00390625.",
        ]

    @pytest.mark.parametrize(
        "text", ["", "[1]", "{", '{"inputs": {"x": {"notes": 3}}, "steps": 1}', "[" * 10**5], ids=len
    )
    def test_damaged_records_are_passed_over(self, command, text, ferry, tmp_path):
        proto = onnx.load(OF_FIRST_RELEASE)
        onnx.helper.set_model_props(proto, {"lbann.provenance": text, "lbann.preprocessing.image_0": text})
        onnx.save(proto, tmp_path / "model.onnx")
        outcome = ferry(command, tmp_path / "model.onnx")
        assert outcome.status == 0
        assert "How to feed" not in outcome.out
