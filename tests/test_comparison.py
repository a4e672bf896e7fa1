import numpy as np
import pytest

from onnxferry.comparison import compare_results
from onnxferry.data import changed_by_cast

F = np.float32


@pytest.mark.parametrize(
    ("got", "expected"),
    [
        (F([1.00005, 0]), F([1, 9e-6])),
        (F([np.nan, np.inf]), F([np.nan, np.inf])),
        (np.array(["é"], object), np.array(["é"])),
        ([F([1]), F([2, 3])], [F([1]), F([2, 3])]),
        ([], []),
    ],
)
def test_agreement(got, expected):
    assert compare_results({"y": got}, {"y": expected}).agrees


@pytest.mark.parametrize(
    ("got", "expected", "problem"),
    [
        (F([1, 1.001]), F([1, 1]), "1.001 at [1], expected 1.0 (1 of 2 differ)"),
        (F([np.nan]), F([0]), "nan"),
        (F([0]), F([np.nan]), "nan"),
        (F([3e38]), F([np.inf]), "inf"),
        (F([-np.inf]), F([np.inf]), "inf"),
        (np.int64([2**60 + 1]), np.int64([2**60]), "differ"),
        (F([1]), F([[1]]), "shape [1], expected [1, 1]"),
        (F([1]), np.float64([1]), "type float32, expected float64"),
        (np.array(["a"], object), np.array(["b"]), "a at [0]"),
        ([F([1])], [F([1]), F([2])], "y[1]: missing"),
        ([F([1])], [], "y[0]: not expected"),
        (None, F([1]), "missing"),
    ],
)
def test_difference(got, expected, problem):
    assert problem in " ".join(compare_results({"y": got}, {"y": expected}).problems)


@pytest.mark.parametrize(
    ("held", "changed", "dtype"),
    [
        (np.int64([0, 2**62]), np.int64([-1, -(2**63)]), np.uint64),
        (np.int64([2**24, -(2**63)]), np.int64([2**24 + 1, 2**53 + 1, 2**63 - 1]), np.float32),
        (np.int32([-2048]), np.int32([2049, -(2**31)]), np.float16),
        (np.float64([np.nan, np.inf, 0.5]), np.float64([0.1, 1e39]), np.float32),
        (np.float64([-3]), np.float64([np.nan, 0.5, 2.0**63]), np.int64),
    ],
)
def test_a_cast_that_changes_a_number_is_found(held, changed, dtype):
    assert not changed_by_cast(held, dtype).any()
    assert changed_by_cast(changed, dtype).all()
