"""The public `run` refuses and reports as the other functions do."""

import numpy as np
import pytest

import onnxferry
from tests.onnx_models import parse

RELU = "g (float[n] x) => (float[n] y) { y = Relu(x) }"
EIGHT = {"x": np.float32([1.1234, 2.3456, 3.777, 0.31, 0.77, 1.91, 2.71, 0.13])}


@pytest.mark.parametrize("function", [onnxferry.run, onnxferry.trace])
def test_a_runtime_is_not_compared_with_itself(function):
    with pytest.raises(onnxferry.UsageError, match="another runtime"):
        function(parse(RELU), compare="ort")


@pytest.mark.parametrize("function", [onnxferry.run, onnxferry.trace])
def test_a_size_must_not_contradict_the_inputs(function):
    feeds = {"x": np.ones(2, np.float32)}
    function(parse(RELU), feeds, dims={"n": 2})
    with pytest.raises(onnxferry.UsageError, match="'n' the size 5, but --inputs has 2"):
        function(parse(RELU), feeds, dims={"n": 5})


def test_a_failure_names_its_cause_and_not_the_runtimes_source():
    model = parse("g (float[2, 3] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    with pytest.raises(onnxferry.RunError, match="cannot be reshaped") as raised:
        onnxferry.run(model, {"x": np.zeros((2, 3), np.float32), "s": np.array([7, 2])})
    assert "onnxruntime::" not in str(raised.value)
    assert "ONNXRuntimeError" not in str(raised.value)


def test_adapt_and_check_call_a_node_the_same():
    model = parse("g (int16[2] x) => (int16[2] y) { a = Max(x, x)  y = Max(a, x) }", 14)
    assert [finding.path for finding in onnxferry.check(model, run=False).findings] == ["Max#0", "Max#1"]
    assert "Max#0, Max#1" in " ".join(onnxferry.adapt(model, "ort-cpu", compare=False).changes)


def test_a_wide_difference_is_no_match_even_where_rounding_moves_the_output_as_much():
    model = parse("""g (float[3] x) => (float[3] y) <float k = {1e7}, float one = {1}> {
        t = Exp(x)  u = Log(t)  d = Sub(u, x)  e = Mul(d, k)  y = Add(e, one)
    }""")
    feeds = {"x": np.float32([1.1234, 2.3456, 3.777])}
    wrong = onnxferry.run(model, feeds)["y"] + 4
    with pytest.raises(onnxferry.MismatchError, match="Rounding alone"):
        onnxferry.run(model, feeds, expect={"y": wrong})
    other = parse(
        f"g (float[3] x) => (float[3] z) <float[3] c = {{{str(wrong.tolist())[1:-1]}}}> {{ t = Exp(x)  z = Abs(c) }}"
    )
    assert onnxferry.trace(model, feeds, compare_model=other).stop.path == "y"


def test_a_conversion_does_not_say_that_wrong_expected_outputs_agree():
    model = parse("""g (float[8] x) => (float[8] y) <float k = {1e7}> {
        t = Exp(x)  u = Log(t)  d = Sub(u, x)  e = Mul(d, k)  y = Add(e, x)
    }""")
    wrong = {"y": onnxferry.run(model, EIGHT)["y"] + 4}
    with pytest.raises(onnxferry.MismatchError, match="by --expect"):
        onnxferry.adapt(model, "onnx", opset=22, inputs=EIGHT, expect=wrong)


def test_expected_outputs_decide_where_the_original_does_not_run():
    model = parse("g (double[2] x) => (double[1, 2] y) { e = Exp(x)  y = Unsqueeze<axes = [0]>(e) }", 17)
    x = np.array([1.0, 2.0])
    right = onnxferry.adapt(model, "ort-cpu", inputs={"x": x}, expect={"y": np.exp(x)[None] * (1 + 1e-6)})
    assert "The expected outputs agree" in str(right.proof)
    with pytest.raises(onnxferry.MismatchError, match="by --expect"):
        onnxferry.adapt(model, "ort-cpu", inputs={"x": x}, expect={"y": np.exp(x)[None] * 2})


def test_an_output_that_neither_the_original_nor_the_user_gives_is_not_proven():
    model = parse("g (float[2] x) => (float[1, 2] y, float[2] z) { z = Exp(x)  y = Unsqueeze<axes = [0]>(z) }", 17)
    x = np.float32([1, 2])
    with pytest.raises(onnxferry.OnnxferryError, match=r"z: it is never compared"):
        onnxferry.adapt(model, "ort-cpu", inputs={"x": x}, expect={"y": np.exp(x)[None]}, require_proof=True)


def test_truth_values_that_all_differ_are_no_match_though_each_is_a_tie():
    model = parse("g (float[8] x) => (bool[8] y) { t = Exp(x)  u = Log(t)  y = Greater(u, x) }")
    with pytest.raises(onnxferry.MismatchError):
        onnxferry.run(model, EIGHT, expect={"y": ~onnxferry.run(model, EIGHT)["y"]})


def test_a_loop_without_a_name_is_named_by_its_path():
    model = parse("""g (float[1] x, int64 n) => (float[m] y, float[n, k] z) {
        y, z = Loop(n, "", x) <body = b (int64 i, bool c, float[j] s) => (bool d, float[h] t, float[h] r) {
            d = Identity(c)  t = Concat<axis = 0>(s, s)  r = Neg(t)
        }>
    }""")
    with pytest.raises(onnxferry.RunError, match="node 'Loop#0'"):
        onnxferry.run(model, {"x": [1.0], "n": 2}, runtime="reference")
