"""LBANN's weights on disk: finding a snapshot, choosing one, and reading its matrices."""

from onnxferry.lbann.weights.choice import choose_snapshot
from onnxferry.lbann.weights.initializers import constant_matrix, numpy_matrix, values_matrix
from onnxferry.lbann.weights.matrix import Matrix
from onnxferry.lbann.weights.search import find_snapshots
from onnxferry.lbann.weights.snapshot import Snapshot

__all__ = [
    "Matrix",
    "Snapshot",
    "choose_snapshot",
    "constant_matrix",
    "find_snapshots",
    "numpy_matrix",
    "values_matrix",
]
