"""Binary files, pieces dealt over ranks, and checkpoints."""

import numpy as np
import pytest

from onnxferry.errors import OnnxferryError
from tests.lbann.weights.writers import (
    EPOCH_END,
    archive,
    binary,
    dealt,
    latest,
    put,
    rank_piece,
    sample,
    whole_archive,
)

CHECKPOINT = "trainer0/sgd.shared.training_end.epoch.1.step.10/model0/model.bin"
GRIDS = [(1, 1), (1, 2), (2, 1), (2, 2), (2, 3), (3, 2), (3, 3), (1, 8)]
SHAPES = [(6, 6), (7, 5), (6, 1), (1, 1), (2, 9)]


def assert_reads(folder, values, name="w"):
    matrix = latest(folder).matrix(name, *values.shape, values.dtype)
    assert matrix.dtype == values.dtype
    np.testing.assert_array_equal(matrix.read(values.dtype), values, strict=True)


def rank_folder(rank, hook="training_end"):
    return f"trainer0/sgd.rank.{rank}.distributed.{hook}.epoch.1.step.10/model0"


def put_archives(folder, values, pieces, distribution):
    for rank, piece in enumerate(pieces):
        put(folder / rank_folder(rank) / "model.bin", archive([("w", values, piece, distribution)]))


@pytest.mark.parametrize("integer", ["<i4", "<i8"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("values", [sample(3, 5), np.zeros((2, 1)), np.zeros((1, 1))], ids=["3x5", "2x1", "1x1"])
def test_header_and_element_widths_follow_from_the_size(tmp_path, integer, dtype, values):
    put(tmp_path / EPOCH_END / "w.bin", binary(values.astype(dtype), integer))
    assert_reads(tmp_path, values.astype(dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("integer", ["<i4", "<i8"])
def test_every_cut_is_refused_even_one_that_leaves_narrower_elements(tmp_path, dtype, integer):
    data = binary(sample(2, 2, dtype), integer)
    for length in range(len(data)):
        put(tmp_path / EPOCH_END / "w.bin", data[:length])
        with pytest.raises(OnnxferryError, match=r"w\.bin"):
            latest(tmp_path).matrix("w", 2, 2, dtype)


@pytest.mark.parametrize(
    ("file", "data", "message"),
    [
        ("w.bin", binary(sample(3, 2)), "is 3 x 2, but the model needs 2 x 3"),
        ("model_weights_w_3x2.bin", binary(sample(3, 2)), "is 3 x 2, but the model needs 2 x 3"),
        ("w.bin", binary(sample(2, 3)) + b"\0", "25 bytes follow"),
        ("w.bin", np.array([2**40, 2**40]).tobytes(), "truncated or damaged"),
        ("w.bin", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("v.bin", binary(sample(2, 3)), r"w\.bin is missing"),
    ],
)
def test_wrong_files_are_refused(tmp_path, file, data, message):
    put(tmp_path / EPOCH_END / file, data)
    with pytest.raises(OnnxferryError, match=message):
        latest(tmp_path).matrix("w", 2, 3)


def test_a_name_cannot_lead_out_of_the_folder(tmp_path):
    put(tmp_path / EPOCH_END / "w.bin", binary(sample(1, 1)))
    put(tmp_path / "outside.bin", binary(sample(1, 1)))
    for name in ("../../../outside", str(tmp_path / "outside"), "./w", "w\0"):
        assert not latest(tmp_path).has(name)
        with pytest.raises(OnnxferryError, match="is missing"):
            latest(tmp_path).matrix(name, 1, 1)


@pytest.mark.parametrize("name", ["model", "w_rank0", "w_2x3", "<name>", "é.1"])
def test_names_that_look_like_other_files(tmp_path, name):
    put(tmp_path / EPOCH_END / f"{name}.bin", binary(sample(2, 3)))
    put(tmp_path / EPOCH_END / "w.bin", binary(sample(1, 1)))
    assert_reads(tmp_path, sample(2, 3), name)


@pytest.mark.parametrize("grid", GRIDS)
def test_distributed_binary_on_any_grid(tmp_path, grid):
    for index, shape in enumerate(SHAPES):
        for rank, piece in enumerate(dealt(sample(*shape), grid)):
            put(tmp_path / EPOCH_END / f"w{index}_rank{rank}.bin", binary(piece, "<i4" if index % 2 else "<i8"))
        assert_reads(tmp_path, sample(*shape), f"w{index}")


@pytest.mark.parametrize("lost", range(4))
def test_a_lost_rank_file_is_refused(tmp_path, lost):
    for rank, piece in enumerate(dealt(sample(6, 6), (2, 2))):
        if rank != lost:
            put(tmp_path / EPOCH_END / f"w_rank{rank}.bin", binary(piece))
    with pytest.raises(OnnxferryError, match=f"w_rank{lost}.bin is missing|A rank is missing"):
        latest(tmp_path).matrix("w", 6, 6)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("folder", ["model0.0.rank.{}.epoch.1.step.10", rank_folder("{}", "training")])
def test_old_distributed_checkpoints_on_any_grid(tmp_path, grid, folder):
    cases = [(sample(*shape), ("MC", "MR")) for shape in SHAPES]
    cases += [(sample(6, 2), ("MC", "STAR")), (sample(4, 1), ("MC", "STAR")), (sample(4, 3), ("STAR", "STAR"))]
    for index, (values, distribution) in enumerate(cases):
        for rank, piece in enumerate(dealt(values, grid, distribution)):
            name = f"model_weights_w{index}_{piece.shape[0]}x{piece.shape[1]}.bin"
            (tmp_path / folder.format(rank)).mkdir(parents=True, exist_ok=True)
            if piece.size:
                put(tmp_path / folder.format(rank) / name, rank_piece(rank, values, piece))
        assert_reads(tmp_path, values, f"w{index}")


@pytest.mark.parametrize("grid", [(1, 2), (2, 2), (2, 3), (3, 2)])
@pytest.mark.parametrize("distribution", ["MC,MR", "MC,STAR", "MR,STAR", "VC,STAR", "STAR,VC", "STAR,MC", "STAR,MR"])
def test_distributed_archives_with_any_sharding(tmp_path, grid, distribution):
    for shape in SHAPES:
        values, over = sample(*shape), tuple(distribution.split(","))
        put_archives(tmp_path, values, dealt(values, grid, over), over)
        assert_reads(tmp_path, values)


@pytest.mark.parametrize("distribution", [("STAR", "MR"), ("STAR", "VC"), ("MC", "MR")])
@pytest.mark.parametrize("kept", [1, 2, 3])
def test_an_archive_without_its_last_ranks_is_refused(tmp_path, distribution, kept):
    values = sample(4, 8)
    put_archives(tmp_path, values, dealt(values, (2, 2), distribution)[:kept], distribution)
    with pytest.raises(OnnxferryError, match="missing"):
        latest(tmp_path).matrix("w", 4, 8)


def test_pieces_that_fit_two_grids_differently_are_refused(tmp_path):
    values = sample(1, 6)
    put_archives(tmp_path, values, dealt(values, (2, 3), ("STAR", "VR")), ("STAR", "VR"))
    with pytest.raises(OnnxferryError, match="fit several grids"):
        latest(tmp_path).matrix("w", 1, 6)


def test_one_ranks_archive_copied_alone_is_refused(tmp_path):
    values = sample(4, 4)
    path = put(tmp_path / "model.bin", archive([("w", values, values[::2], ("MC", "STAR"))]))
    with pytest.raises(OnnxferryError, match="only one rank's piece"):
        latest(path).matrix("w", 4, 4)


@pytest.mark.parametrize("sharded_byte", [False, True])
@pytest.mark.parametrize("integer", ["<i4", "<i8"])
@pytest.mark.parametrize("moments", [0, 2])
def test_an_archive_gives_weights_not_optimizer_state(tmp_path, sharded_byte, integer, moments):
    names = {"fc": "f4", "fc_bias": "f4", "fc_bias_weights": "f8", "c": "f2", "weights": "f4"}
    matrices = {name: sample(70, 70, dtype, seed) for seed, (name, dtype) in enumerate(names.items())}
    put(tmp_path / CHECKPOINT, whole_archive(matrices, sharded_byte=sharded_byte, integer=integer, moments=moments))
    for name, values in matrices.items():
        assert_reads(tmp_path, values, name)
    assert not latest(tmp_path).has("bias")
    assert latest(tmp_path).releases == (("0.105", "0.105") if sharded_byte else ("0.102", "0.104"))


def test_an_archives_records_are_found_at_any_distance(tmp_path):
    data = whole_archive({"w": sample(2, 2)})
    first_record = data.index(b"data_type_weights") - 12
    for filler in range(16384 - 200, 16384 - 50, 3):
        put(tmp_path / CHECKPOINT, data[:first_record] + b"\x80" * filler + data[first_record:])
        assert_reads(tmp_path, sample(2, 2))


def test_a_cut_archive_is_refused_until_the_values_are_whole(tmp_path):
    values = sample(2, 2)
    data = whole_archive({"a": sample(1, 1), "w": values}, moments=0)
    for length in range(data.index(values.tobytes(order="F")) + values.nbytes):
        put(tmp_path / CHECKPOINT, data[:length])
        with pytest.raises(OnnxferryError, match=r"model\.bin"):
            latest(tmp_path).matrix("w", 2, 2)


def test_an_archive_refuses_another_size_and_a_repeated_name(tmp_path):
    put(tmp_path / CHECKPOINT, whole_archive({"w": sample(2, 3)}))
    with pytest.raises(OnnxferryError, match="is 2 x 3, but the model needs 3 x 2"):
        latest(tmp_path).matrix("w", 3, 2)
    put(tmp_path / CHECKPOINT, archive([("w", sample(2, 3), sample(2, 3), ("STAR", "STAR"))] * 2))
    with pytest.raises(OnnxferryError, match="two weights objects"):
        latest(tmp_path).matrix("w", 2, 3)
