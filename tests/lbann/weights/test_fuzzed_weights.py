"""Damaged files are read or refused: nothing but OnnxferryError escapes."""

import io
import random

import numpy as np
import pytest

from onnxferry.errors import OnnxferryError
from onnxferry.lbann.weights import numpy_matrix
from tests.lbann.weights import writers
from tests.lbann.weights.writers import EPOCH_END, latest, put, sample

VALUES = sample(3, 4)
PIECES = list(enumerate(writers.dealt(VALUES, (2, 2))))
NPY = io.BytesIO()
np.save(NPY, VALUES)
STORES = {
    "binary": {f"{EPOCH_END}/w.bin": writers.binary(VALUES)},
    "text": {f"{EPOCH_END}/w.txt": writers.text(VALUES)},
    "utf-16": {"w.txt": writers.text(VALUES).decode().encode("utf-16")},
    "rank files": {f"{EPOCH_END}/w_rank{rank}.bin": writers.binary(piece) for rank, piece in PIECES},
    "rank folders": {
        f"m.0.rank.{rank}.epoch.1.step.1/model_weights_w_1x1.bin": writers.rank_piece(rank, VALUES, piece)
        for rank, piece in PIECES
    },
    "archive": {"model.bin": writers.whole_archive({"v": VALUES + 1, "w": VALUES})},
    "rank archives": {
        f"t/sgd.rank.{rank}.distributed.epoch_begin.epoch.1.step.1/m/model.bin": writers.archive(
            [("w", VALUES, piece, ("MC", "MR"))]
        )
        for rank, piece in PIECES
    },
    "numpy": {"w.npy": NPY.getvalue()},
}
SPLICES = [b"", b"\0", b"\1", b"\x80", b"\xff" * 8, b"\0" * 8, b" ", b"\n", b"-", b"e", b",", b"(", b"'", b"9" * 30]


def damaged(data, draw):
    for _ in range(draw.randint(1, 3)):
        start = draw.randrange(len(data) + 1)
        splice = draw.choice([*SPLICES, draw.randbytes(1), draw.randbytes(4)])
        data = data[:start] + splice + data[start + draw.choice([0, len(splice), len(splice), 5, len(data)]) :]
    return data


@pytest.mark.parametrize("store", STORES)
def test_damage_is_read_or_refused(store, tmp_path):
    files, draw = STORES[store], random.Random(store)

    def read():
        matrix = numpy_matrix(tmp_path / "w.npy", 3, 4) if store == "numpy" else latest(tmp_path).matrix("w", 3, 4)
        return matrix.read("f4")

    for name, data in files.items():
        put(tmp_path / name, data)
    np.testing.assert_allclose(read(), VALUES, rtol=1e-6)
    refusals = 0
    for _ in range(300):
        name = draw.choice(list(files))
        put(tmp_path / name, damaged(files[name], draw))
        try:
            assert read().shape == (3, 4)
        except OnnxferryError:
            refusals += 1
        put(tmp_path / name, files[name])
    assert refusals > 50
