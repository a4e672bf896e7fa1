import os
import zipfile

import numpy as np
import pytest

from onnxferry.lbann.data import DataSource, UnknownShapeError
from tests.lbann.data.sources import reader, source, source_of, transforms

CROPPER = "cropper { crop_height: 20 crop_width: 30 resized_height: 64 resized_width: 64 }"
RESIZER = "resizer { resized_height: 8 resized_width: 9 }"
RESIZED_CROP = "{ height: 64 width: 64 crop_height: 5 crop_width: 6 }"


@pytest.mark.parametrize(
    ("name", "body", "samples", "labels"),
    [
        ("mnist", transforms("scale { scale: 2 }"), (1, 28, 28), 10),
        ("cifar10", "num_labels: 100", (3, 32, 32), 10),
        ("imagenet", "", (3, 256, 256), 1000),
        ("imagenet", "num_labels: 7 " + transforms("resize { height: 4 width: 9 }"), (3, 4, 9), 7),
        (
            "imagenet",
            transforms("resize { height: 9 width: 9 }", "center_crop { height: 4 width: 4 }"),
            (3, 4, 4),
            1000,
        ),
        ("imagenet", transforms("random_crop { height: 3 width: 3 }", "grayscale {}"), (1, 3, 3), 1000),
        ("imagenet", transforms("random_resized_crop { height: 2 width: 7 scale_min: 0.1 }"), (3, 2, 7), 1000),
        ("imagenet", transforms(f"resized_center_crop {RESIZED_CROP}"), (3, 5, 6), 1000),
        ("imagenet", transforms(f"random_resized_crop_with_fixed_aspect_ratio {RESIZED_CROP}"), (3, 5, 6), 1000),
        ("imagenet", "image_preprocessor { raw_height: 4 raw_width: 5 raw_num_channels: 1 }", (1, 4, 5), 1000),
        ("imagenet", f"image_preprocessor {{ raw_height: 4 raw_width: 5 {CROPPER} }}", (3, 20, 30), 1000),
        ("imagenet", f"image_preprocessor {{ {RESIZER} {CROPPER} decolorizer {{}} }}", (1, 8, 9), 1000),
        ("imagenet", "image_preprocessor { colorizer {} decolorizer {} }", (3, 256, 256), 1000),
        ("imagenet", "image_preprocessor { cropper { disable: true crop_height: 2 } }", (3, 256, 256), 1000),
        ("imagenet", f"image_preprocessor {{ disable: true {CROPPER} }}", (3, 256, 256), 1000),
        ("triplet", "", (9, 110, 110), 20),
        ("multihead_siamese", f"num_image_srcs: 4 image_preprocessor {{ {CROPPER} }}", (12, 20, 30), 20),
        ("multi_images", "num_image_srcs: 2", (6, 28, 28), 2),
        ("mnist_siamese", f"image_preprocessor {{ {CROPPER} }}", (2, 28, 28), 2),
        ("moving_mnist", "", (7, 3, 40, 40), 19),
        ("synthetic", 'synth_dimensions: " 2  3 4" num_labels: 5', (2, 3, 4), 5),
        ("node2vec", "node2vec { walk_length: 80 num_negative_samples: 20 }", (100,), 1),
    ],
)
def test_shapes_from_the_prototext(name, body, samples, labels):
    data = source(name, body)
    assert data.dims("samples") == data.dims("label_reconstruction") == samples
    assert data.dims("labels") == (labels,)


def test_synthetic_responses_are_flat():
    assert source("synthetic", 'synth_response_dimensions: "2 3"').dims("responses") == (6,)


@pytest.mark.parametrize(
    ("roles", "chosen"),
    [(["test", "train", "validate"], 2), (["test", "validate"], 2), (["test"], 1), (["train", "train"], 2)],
)
def test_the_reader_that_lbann_asks(roles, chosen):
    readers = [reader("synthetic", f'synth_dimensions: "{n}"', role) for n, role in enumerate(roles, start=1)]
    assert source_of(f"data_reader {{ {''.join(readers)} }}").dims("samples") == (chosen,)


@pytest.mark.parametrize(
    ("name", "body", "field", "reason"),
    [
        ("python", 'python { module: "os" }', "samples", "from code, which is never run"),
        ("python_dataset", "", "samples", "pickled"),
        ("hdf5", "", "samples", "HDF5"),
        ("mnsit", "", "samples", "'mnsit' at data.prototext:1"),
        ("mnist", "", "responses", "delivers no responses"),
        ("mnist", "", "masks", "'masks'"),
        ("synthetic", 'synth_dimensions: "3,4"', "samples", "'3,4', not a list of sizes"),
        ("synthetic", 'synth_dimensions: "3"', "labels", "no num_labels"),
        ("synthetic", 'num_labels: 2 synth_response_dimensions: "3"', "responses", "has num_labels"),
        ("imagenet", transforms("resize { height: 4 }"), "samples", r"\[3, 4, 0\]"),
        ("multihead_siamese", "", "samples", r"\[0, 110, 110\]"),
        ("numpy", 'data_filename: "absent.npy" disable_labels: true', "samples", "'absent.npy', which was not found"),
        ("csv", "", "labels", "counts its labels"),
        ("csv", "disable_responses: true", "responses", "delivers no responses"),
        ("merge_samples", 'format: "pilot2_molecular_reader"', "samples", "format 'pilot2_molecular_reader'"),
    ],
)
def test_what_the_files_do_not_tell_is_refused(name, body, field, reason):
    with pytest.raises(UnknownShapeError, match=reason):
        source(name, body).dims(field)


def test_no_reader():
    with pytest.raises(UnknownShapeError, match=r"^no data reader was given$"):
        DataSource(None, None, []).dims("samples")


@pytest.mark.parametrize(
    ("flags", "dims"),
    [("disable_labels: true disable_responses: true", (3, 5)), ("disable_labels: true", (3, 4))],
)
def test_numpy_keeps_its_target_in_the_last_column(tmp_path, flags, dims):
    np.save(tmp_path / "a[1].npy", np.zeros((2, 3, 5), np.float32))
    body = f'data_filedir: "ignored" data_filename: "a[1].npy" {flags}'
    assert source("numpy", body, [tmp_path / "elsewhere", tmp_path]).dims("samples") == dims


def test_an_absolute_file_name_needs_no_folder(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", data=np.zeros((2, 3, 5)), responses=np.zeros((2, 2, 4)))
    data = source("numpy_npz", f'data_filename: "{tmp_path}/a.npz"')
    assert (data.dims("samples"), data.dims("responses")) == ((3, 5), (8,))


def test_the_conduit_reader_names_a_list_of_archives(tmp_path):
    np.savez(tmp_path / "first.npz", data=np.zeros((1, 4, 6)))
    (tmp_path / "list.txt").write_text("first.npz\nsecond.npz\n")
    assert source("numpy_npz_conduit_reader", 'data_filename: "list.txt"', [tmp_path]).dims("samples") == (4, 6)


def test_csv_drops_skipped_columns_and_the_last(tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/t.txt").write_text("a title\nid;a;b;c;label\n")
    body = 'data_filedir: "tables" data_filename: "t.txt" separator: ";" skip_rows: 1 skip_cols: 1'
    data = source("csv", body, [tmp_path])
    assert (data.dims("samples"), data.dims("responses")) == ((3,), (1,))


def test_nci_has_its_own_table_layout(tmp_path):
    (tmp_path / "t.txt").write_text("types\n1 2 3 4 5 6 7 8\n")
    assert source("nci", 'data_filename: "t.txt"', [tmp_path]).dims("samples") == (2,)


@pytest.mark.parametrize(("name", "dims"), [("merge_samples", (2, 2)), ("merge_features", (5 + 3,))])
def test_merged_files(tmp_path, name, dims):
    np.save(tmp_path / "part_b.npy", np.zeros((7, 4)))
    np.save(tmp_path / "part_a.npy", np.zeros((7, 2, 3)))
    body = 'format: "numpy" data_filedir: "." data_file_pattern: "part_*.npy" disable_responses: true'
    assert source(name, body, [tmp_path]).dims("samples") == dims


def test_only_the_header_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("data.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**15, 6)})
    assert source("numpy_npz", 'data_filename: "a.npz"', [tmp_path]).dims("samples") == (6,)


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        ({"data": np.array([[{}]])}, "pickled"),
        ({"x": np.zeros((1, 2))}, "no array named 'data'"),
        ({"data": np.zeros(3)}, "no axis beside"),
    ],
)
def test_unusable_archives(tmp_path, arrays, reason):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UnknownShapeError, match=reason):
        source("numpy_npz", 'data_filename: "a.npz"', [tmp_path]).dims("samples")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UnknownShapeError, match="not found"):
        source("csv", 'data_filename: "pipe"', [tmp_path]).dims("samples")
