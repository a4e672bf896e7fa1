import numpy as np


def assert_same_array(found, expected, *args, **options):
    """`assert_allclose` that also demands the same shape and type. NumPy 1 has no `strict` there."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, *args, **options)
