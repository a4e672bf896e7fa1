import numpy as np
import pytest

from onnxferry.errors import OnnxferryError
from onnxferry.lbann.weights import constant_matrix, numpy_matrix, values_matrix


def test_listed_values_fill_columns():
    assert values_matrix(np.arange(6.0), 2, 3).read("f4").tolist() == [[0, 2, 4], [1, 3, 5]]
    with pytest.raises(OnnxferryError, match="have 5 values, but the layer needs 2 x 3 = 6"):
        values_matrix(np.arange(5.0), 2, 3)


def test_a_constant_takes_no_memory_until_it_is_read():
    assert constant_matrix(0.5, 1, 2).read("f8").tolist() == [[0.5, 0.5]]
    assert constant_matrix(0, 10**6, 10**6).tensor([10**12], "f4", column_major=True).nbytes == 4 * 10**12


def test_a_column_takes_a_numpy_array_of_any_shape(tmp_path):
    np.save(tmp_path / "w.npy", np.arange(6.0).reshape(1, 2, 3))
    matrix = numpy_matrix(tmp_path / "w.npy", 6, 1)
    assert matrix.read("f4").tolist() == [[0], [1], [2], [3], [4], [5]]
    assert (matrix.dtype, matrix.files) == (np.float64, (tmp_path / "w.npy",))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((2, 3), "i4"), "<i4 values"),
        (np.zeros((2, 3), ">f4"), ">f4 values"),
        (np.zeros((2, 3), "f2"), "<f2 values"),
        (np.zeros((2, 3), object), "pickled"),
        (np.zeros((2, 3), order="F"), "Fortran order"),
        (np.zeros((3, 2)), r"needs the shape \(2, 3\)"),
        (np.zeros(6), r"needs the shape \(2, 3\)"),
    ],
)
def test_arrays_that_lbann_rejects_or_misreads_are_refused(array, message, tmp_path):
    np.save(tmp_path / "w.npy", array)
    with pytest.raises(OnnxferryError, match=rf"w\.npy: .*{message}"):
        numpy_matrix(tmp_path / "w.npy", 2, 3)


def test_a_missing_or_truncated_numpy_file_is_refused(tmp_path):
    path = tmp_path / "w.npy"
    with pytest.raises(OnnxferryError, match="no such file"):
        numpy_matrix(path, 2, 3)
    np.save(path, np.zeros((2, 3)))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(OnnxferryError, match="cut short"):
        numpy_matrix(path, 2, 3)
