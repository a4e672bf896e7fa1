"""Every kind of matrix gives the same bytes, whether it is read whole or streamed in tiles."""

import io
import threading
import tracemalloc

import numpy as np
import pytest

from onnxferry.errors import OnnxferryError
from onnxferry.lbann.weights import constant_matrix, dense, numpy_matrix, text, tiles, values_matrix
from tests.lbann.weights import writers
from tests.lbann.weights.writers import EPOCH_END, latest, put, sample


class Watched(io.BufferedRandom):
    advanced = 0

    def advance(self, nbytes):
        self.advanced += nbytes


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TRANSPOSED_TILE_BYTES", 1000)
    monkeypatch.setattr(tiles, "STRAIGHT_TILE_BYTES", 200)
    monkeypatch.setattr(dense, "_STRIP_BYTES", 1024)
    monkeypatch.setattr(dense, "_STRIP_LINES", 5)
    monkeypatch.setattr(dense, "_SHORT_LINE_BYTES", 32)
    monkeypatch.setattr(text, "BLOCK_BYTES", 500)
    monkeypatch.setattr(text, "IN_MEMORY_BYTES", 3000)


def stored(kind, folder, values):
    if kind == "values":
        return values_matrix(values.ravel(order="F"), *values.shape)
    if kind == "numpy":
        np.save(folder / "w.npy", values)
        return numpy_matrix(folder / "w.npy", *values.shape)
    files = {
        "binary": lambda: {"w.bin": writers.binary(values)},
        "text": lambda: {"w.txt": writers.text(values, 17)},
        "archive": lambda: {"model.bin": writers.whole_archive({"w": values})},
        "dealt": lambda: {f"w_rank{k}.bin": writers.binary(p) for k, p in enumerate(writers.dealt(values, (2, 3)))},
    }[kind]()
    for name, data in files.items():
        put(folder / EPOCH_END / name, data)
    return latest(folder).matrix("w", *values.shape)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("kind", ["binary", "text", "archive", "dealt", "numpy", "values"])
@pytest.mark.parametrize("shape", [(1, 1), (301, 1), (1, 301), (3, 290), (290, 3), (37, 41)])
def test_a_tensor_holds_the_matrix_in_either_order(kind, shape, tmp_path):
    values = sample(*shape)
    matrix = stored(kind, tmp_path, values)
    np.testing.assert_array_equal(matrix.read("f4"), values, strict=True)
    for column_major, dtype in [(False, "f4"), (True, "f4"), (False, "f8"), (True, "f2")]:
        expected = values.astype(dtype).tobytes(order="F" if column_major else "C")
        tensor = matrix.tensor([values.size], np.dtype(dtype), column_major=column_major)
        assert (tensor.tobytes(), tensor.numpy().shape, tensor.nbytes) == (expected, (values.size,), len(expected))
        with Watched(io.FileIO(tmp_path / "out", "w+")) as file:
            for target in (file, io.BytesIO()):
                target.write(b"odd")
                tensor.tofile(target)
                target.write(b"end")
                target.seek(0)
                assert target.read() == b"odd" + expected + b"end"
            assert file.advanced == len(expected)


def test_streaming_holds_tiles_not_the_matrix(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "TRANSPOSED_TILE_BYTES", 1 << 20)
    values = sample(2048, 2048)
    tensor = stored("binary", tmp_path, values).tensor(values.shape, "f4", column_major=False)
    with (tmp_path / "out").open("w+b") as file:
        tracemalloc.start()
        tensor.tofile(file)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < values.nbytes / 2
    assert (tmp_path / "out").read_bytes() == values.tobytes()


@pytest.mark.usefixtures("small_tiles")
def test_an_interrupt_stops_the_writing_and_its_threads(tmp_path):
    class Interrupted(io.BytesIO):
        def advance(self, nbytes):
            raise KeyboardInterrupt

    tensor = constant_matrix(1, 1000, 1000).tensor([1000, 1000], "f4", column_major=True)
    threads, file = threading.active_count(), Interrupted()
    with pytest.raises(KeyboardInterrupt):
        tensor.tofile(file)
    assert len(file.getvalue()) < 1000
    assert threading.active_count() == threads


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("kind", ["binary", "text"])
def test_a_full_disk_is_not_blamed_on_the_weights(kind, tmp_path):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        stored(kind, tmp_path, sample(40, 40)).tensor([40, 40], "f4", column_major=False).tofile(Full())


def test_a_file_that_shrinks_after_its_check_is_refused(tmp_path):
    matrix = stored("binary", tmp_path, sample(4, 4))
    put(matrix.files[0], matrix.files[0].read_bytes()[:-4])
    with pytest.raises(OnnxferryError, match=r"w\.bin: the file shrank"):
        matrix.read("f4")


@pytest.mark.parametrize("kind", ["binary", "text", "values"])
def test_a_value_that_would_become_infinite_is_refused(kind, tmp_path):
    with pytest.raises(OnnxferryError, match="too large for float16"):
        stored(kind, tmp_path, np.array([[1, 7e4], [2, 3]], "f4")).read("f2")
