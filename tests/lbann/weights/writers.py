"""Writes matrices as LBANN does, sharing no code with the readers."""

import io
import struct
from pathlib import Path

import numpy as np

from onnxferry.errors import InputError
from onnxferry.lbann.weights import choose_snapshot, find_snapshots

EPOCH_END = "trainer0/sgd.shared.epoch_end.epoch.1.step.10/model0"


def sample(height, width, dtype="f4", seed=0):
    return np.random.default_rng([seed, height, width]).normal(size=(height, width)).astype(dtype)


def put(path: Path, data: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Truncating a file in place makes some file systems flush it, which is slow.
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return path


def latest(path, **choice):
    if not (snapshots := find_snapshots(path)):
        raise InputError(f"{path}: no weights")
    return choose_snapshot(snapshots, **choice)


def binary(matrix, integer="<i8") -> bytes:
    return np.array(matrix.shape, integer).tobytes() + matrix.tobytes(order="F")


def text(matrix, digits=8) -> bytes:
    return ("".join("".join(f"{value:.{digits}g} " for value in row) + "\n" for row in matrix.tolist()) + "\n").encode()


def rank_piece(rank, whole, piece) -> bytes:
    sizes = (rank, *whole.shape[::-1], *piece.shape[::-1], len(piece))
    return struct.pack("<6Q", *sizes) + piece.tobytes(order="F")


def dealt(matrix, grid, distribution=("MC", "MR")):
    """Each rank's piece, in the order of ranks."""
    rows, columns = grid
    pieces = []
    for column in range(columns):
        for row in range(rows):
            cut = {
                "STAR": slice(None),
                "MC": slice(row, None, rows),
                "MR": slice(column, None, columns),
                "VC": slice(len(pieces), None, rows * columns),
                "VR": slice(row * columns + column, None, rows * columns),
            }
            pieces.append(matrix[cut[distribution[0]], cut[distribution[1]]])
    return pieces


def archive(weights, *, sharded_byte=True, integer="<i8", moments=2) -> bytes:
    """A `model.bin` of (name, whole matrix, stored piece, distribution) records. Each name is a layer's too."""
    out = io.BytesIO()
    types = {}
    objects = iter(range(0x80000001, 0x90000000))

    def string(value):
        out.write(struct.pack("<Q", len(value.encode())) + value.encode())

    def typed(name):
        if name in types:
            out.write(struct.pack("<I", types[name]))
        else:
            types[name] = len(types) + 1
            out.write(struct.pack("<I", types[name] | 0x80000000))
            string(name)

    def matrix(whole, piece, distribution, element):
        typed(f"DistMatrix({element},{','.join(distribution)},CPU)")
        out.write(b"\1" + np.array(whole.shape, integer).tobytes() + binary(piece, integer))

    string("model0")
    for name, *_ in weights:
        typed("relu_layer(float,DATA_PARALLEL,El::Device::CPU)")
        out.write(struct.pack("<I", next(objects)))
        string(name)
        out.write(b"\0" * 9)
    for name, whole, piece, distribution in weights:
        element = {2: "cpu_fp16", 4: "float", 8: "double"}[whole.itemsize]
        typed(f"data_type_weights({element})")
        out.write(struct.pack("<I", next(objects)))
        string(name)
        out.write(b"\0" + bytes([distribution != ("STAR", "STAR")] * sharded_byte))
        matrix(whole, piece, distribution, element)
        if moments:
            typed(f"adam({element})")
            out.write(b"\1" + struct.pack("<4f", 0.1, 0.9, 0.99, 1e-8))
        else:
            out.write(b"\0" * 4)
        for moment in range(moments):
            matrix(whole, piece + moment + 1, distribution, element)
    string("layer_term")
    return out.getvalue()


def whole_archive(matrices, **options) -> bytes:
    return archive([(name, matrix, matrix, ("STAR", "STAR")) for name, matrix in matrices.items()], **options)
