"""Small ops: against ONNX Runtime, or for those that it runs only on a GPU, against what they were fused from."""

import math

import numpy as np
import pytest

from onnxferry.ops.builtin import tensors
from tests.ops.builtin.draws import Draw
from tests.ops.support import check


@pytest.mark.parametrize("seed", range(10))
def test_against_onnx_runtime(seed):
    draw = Draw(seed)
    x, form = draw.floats(*draw.ints(3, 5, 3)), draw.form()
    check(tensors.EXPAND_DIMS, [x, draw.ints(-4, 3)], constants=["axis"], **form)
    check(tensors.GATHER_ND, [x, draw.ints(-3, 2, 2, draw.size(1, 3), dtype=draw.one_of(np.int32, np.int64))], **form)
    pads = draw.ints(0, 2, *draw.one_of((6,), (1, 6)), dtype=np.int64)
    check(
        tensors.PAD, [x, pads, draw.maybe(draw.floats(1))], {"mode": draw.one_of("constant", "edge", "reflect")}, **form
    )
    check(tensors.MATMUL_INTEGER_16, [draw.ints(-9999, 9999, 3, 3, dtype=np.int16) for _ in "AB"], **form)
    check(tensors.UNIQUE, [x.ravel().round()], **form)
    left, right = x[:2].astype(draw.one_of(np.float32, np.float64))
    check(tensors.CDIST, [left, right[1:]], {"metric": draw.one_of("euclidean", "sqeuclidean")}, **form)
    check(
        tensors.UNFOLD_TENSOR, [x], {"dim": draw.size(-3, 2), "size": draw.size(1, 3), "step": draw.size(1, 3)}, **form
    )


@pytest.mark.parametrize(("inner", "axis", "shape"), [(1, 3, (2, 1, 1, 5)), (0, -1, (3, 4, 5)), (1, 2, (2, 1, 4, 5))])
def test_bias_softmax(inner, axis, shape):
    draw = Draw(inner)
    x, bias = draw.floats(2, 3, 4, 5), draw.floats(*shape)
    expected = np.exp(x + bias) / np.exp(x + bias).sum(tuple(range(axis % 4, 4)), keepdims=True)
    attributes = {"axis": axis, "is_inner_broadcast": inner}
    check(tensors.BIAS_SOFTMAX, [x, bias], attributes, native=False, expected=[expected], **draw.form())


@pytest.mark.parametrize("both_ways", [0, 1])
def test_relative_position_bias_is_that_of_t5(both_ways):
    table, length, count = Draw(0).floats(32, 3), 140, 16 if both_ways else 32

    def bucket(place):
        distance, exact = abs(place) if both_ways else max(-place, 0), count // 2
        if distance >= exact:
            distance = min(exact + int(math.log2(distance / exact) / math.log2(128 / exact) * exact), count - 1)
        return distance + count * (both_ways and place > 0)

    expected = np.moveaxis(table[[[bucket(key - query) for key in range(length)] for query in range(length)]], 2, 0)
    inputs = [table.T.reshape(32, 3), np.array(length), np.array(length)]
    attributes = {"max_distance": 128, "is_bidirectional": both_ways}
    check(tensors.RELATIVE_POSITION_BIAS, inputs, attributes, native=False, expected=[expected[None]])
