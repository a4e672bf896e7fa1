"""Made-up inputs, as `run` shows them."""

import numpy as np
import pytest

import onnxferry
from tests.proof.support import model, op

PAIR = "(float[N, T] a, float[N, T] b) => (float[N, T] y) { y = Add(a, b) }"


def inputs_of(text, **settings):
    return onnxferry.run(model(text), **settings).inputs


def test_windows_fit_and_strides_divide():
    text = """(float[N, 1, H, W] x) => (float[N, 1, H, W] y) <float[4] k = {1, 1, 8, 8}> {
        p = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(x)  u = Resize(p, , k)  y = Concat<axis = 1>(x, u) }"""
    assert inputs_of(text)["x"].shape == (2, 1, 8, 8)


def test_a_mask_spans_the_past_and_the_new():
    text = """(float[N, past] a, float[N, new] b, float[N, whole] mask) => (float[N, whole] y) {
        c = Concat<axis = 1>(a, b)  y = Mul(c, mask) }"""
    feeds = inputs_of(text)
    assert feeds["mask"].shape[1] == feeds["a"].shape[1] + feeds["b"].shape[1]


def test_values_follow_from_their_use():
    text = """(int64[50] i, float[50] v, int64 rate) => (float[50] y, bool c)
        <float[3] table = {1, 2, 3}, int64 k = {16000}> {
        g = Gather(table, i)  r = Sqrt(v)  y = Div(g, r)  c = Equal(rate, k) }"""
    feeds = inputs_of(text)
    assert (set(feeds["i"].tolist()), feeds["v"].min() > 0, feeds["rate"]) == ({0, 1, 2}, True, 16000)


def test_the_search_learns_from_the_error():
    def picky(x):
        if x.shape[1] != 37:
            raise ValueError(f"got {x.shape[1]} columns, expected 37")
        return x

    text = "(float[N, T] x) => (float[N, T] y) { y = lab.F(x) }"
    only_kernel = op(picky, lambda b, x: x)
    only_kernel.body_function = None
    assert inputs_of(text, ops=only_kernel)["x"].shape == (2, 37)


def test_a_shape_also_sizes_the_inputs_that_share_its_dimensions():
    assert inputs_of(PAIR, shape={"a": (4, 1)})["b"].shape == (4, 1)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"shape": {"a": (4, 1)}, "dims": {"N": 3}}, onnxferry.UsageError),
        ({"shape": {"a": (4, 1)}, "inputs": dict.fromkeys("ab", np.zeros((2, 2), "f"))}, onnxferry.UsageError),
        ({"shape": {"a": (4,)}}, onnxferry.InputError),
        ({"shape": {"c": (4, 1)}}, onnxferry.InputError),
    ],
)
def test_a_shape_that_does_not_fit(settings, error):
    with pytest.raises(error, match="--shape"):
        inputs_of(PAIR, **settings)
