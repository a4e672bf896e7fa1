"""Converters refuse SAME padding just where ONNX Runtime reads other elements than the standard says."""

import itertools

import numpy as np
import pytest

from onnxferry import UnsupportedError
from onnxferry.analysis.symbolic import maximum, numbered_symbol
from onnxferry.graph.padding import checked_windows
from tests.converter_models import same_padded
from tests.onnx_models import on_ort


def is_refused(op, mode, stride, size, kernel):
    attributes = {"auto_pad": mode, "strides": [stride]}
    try:
        checked_windows(op, attributes.get, [size], [kernel], maximum=maximum)
    except UnsupportedError:
        return True
    return False


def by_the_standard(op, mode, stride, x, kernel):
    total = max((-(-len(x) // stride) - 1) * stride + kernel - len(x), 0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    reduce = np.sum if op == "Conv" else np.mean
    return [reduce(x[max(start - before, 0) : start - before + kernel]) for start in range(0, len(x), stride)]


@pytest.mark.parametrize("op", ["Conv", "AveragePool"])
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_a_stride_beyond_the_kernel(op, mode):
    for kernel, stride in itertools.product((1, 2), range(1, 7)):
        differs = []
        for size in range(7, 13):
            x = np.arange(size, dtype=np.float32)
            (found,) = on_ort(same_padded(op, mode, stride, size, kernel), {"x": x[None, None]})
            differs.append(found.ravel().tolist() != by_the_standard(op, mode, stride, x, kernel))
            assert is_refused(op, mode, stride, size, kernel) == differs[-1]
        assert is_refused(op, mode, stride, numbered_symbol(1), kernel) == any(differs)
