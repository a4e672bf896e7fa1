"""Type conversion. Expected values come from NumPy."""

import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxferry
from onnxferry import OnnxferryError
from tests.checks.support import adapted, branches, found, function, graph, loop, op_types, with_weights
from tests.onnx_models import normal, on_ort

IMAGE = "double[1, 1, 2, 2] x", "double[1, 1, 2, 2] y"
X, W = normal(1, 1, 2, 2).astype("f8"), np.full((1, 1, 1, 1), 0.5)


def converted(model, folder, target="ort-cpu"):
    result = adapted(model, target, folder, allow_lossy=True)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    return result


def lossy(nodes, *signature, **options):
    """`Same(x)` stands for a linear Resize to the same size, which has no exact form in float64."""
    text = re.sub(r"Same\((\w+)\)", r'Resize<mode = "linear">(\1, "", ones)', nodes)
    return with_weights(graph(text, *(signature or IMAGE), **options), ones=np.ones(4, "f4"))


def test_nodes_between_two_that_must_change_change_too(tmp_path, caplog):
    nodes = "a = Neg(x)  b = Same(a)  c = Mul(b, w)  d = Add(c, b)  e = Same(d)  y = Neg(e)"
    result = converted(with_weights(lossy(nodes), w=W), tmp_path)
    assert op_types(result.graph) == ["Neg", "Cast", "Resize", "Mul", "Add", "Resize", "Cast", "Neg"]
    assert {tensor.data_type for tensor in result.graph.initializer} == {onnx.TensorProto.FLOAT}
    np.testing.assert_allclose(on_ort(result, {"x": X})[0], 1.5 * X, atol=1e-6)
    assert "loses precision" in caplog.text


def test_a_loop_is_cast_outside_and_not_in_each_iteration(tmp_path):
    nodes = loop("r = Same(s)  t = Mul(r, w)", "double[1, 1, 2, 2] s", "double[1, 1, 2, 2] t", start="a")
    result = converted(with_weights(lossy(f"a = Same(x) {nodes}", f"int64 n, {IMAGE[0]}", IMAGE[1]), w=W), tmp_path)
    assert op_types(result.graph) == ["Cast", "Resize", "Loop", "Cast", "Identity", "Resize", "Mul"]
    np.testing.assert_allclose(on_ort(result, {"n": np.array(2), "x": X})[0], X / 4, atol=1e-6)


def test_branches_and_functions(tmp_path):
    nodes = branches("p = local.F(x, w)", "q = Neg(x)", "double[1, 1, 2, 2] p", "double[1, 1, 2, 2] q")
    after = function("b = Conv(a, k)", "F (a, k) => (b)")
    result = converted(with_weights(graph(nodes, f"bool c, {IMAGE[0]}", IMAGE[1], after=after, local=1), w=W), tmp_path)
    np.testing.assert_array_equal(on_ort(result, {"c": np.array(True), "x": X})[0], X / 2)
    np.testing.assert_array_equal(on_ort(result, {"c": np.array(False), "x": X})[0], -X)


def test_bool(tmp_path, caplog):
    result = converted(graph("y = Where(c, a, b)", "bool[8] c, bool[8] a, bool[8] b", "bool[8] y"), tmp_path)
    c, a, b = np.indices((2, 2, 2)).reshape(3, 8).astype(bool)
    np.testing.assert_array_equal(on_ort(result, {"c": c, "a": a, "b": b})[0], np.where(c, a, b))
    assert "WARNING" not in caplog.text


def test_uint8_wraps_between_nodes_as_it_did(tmp_path):
    model = graph("a = Add(x, x)  b = Transpose(a)  y = Div(b, three)", "uint8[3] x", "uint8[3] y", "uint8 three = {3}")
    x = np.uint8([5, 130, 255])
    np.testing.assert_array_equal(on_ort(converted(model, tmp_path, "tensorrt"), {"x": x})[0], (x + x) // 3)


def test_int64_is_exact(tmp_path):
    result = converted(graph("y = Gemm(x, x)", "int64[2, 2] x", "int64[2, 2] y"), tmp_path)
    x = np.array([[2**24 + 1, 1], [-3, 2]])
    np.testing.assert_array_equal(on_ort(result, {"x": x})[0], x @ x)


def test_int64_in_float32_warns(tmp_path, caplog):
    model = graph("y = MatMul(x, x)", "int64[3] x", "int64 y")
    assert on_ort(converted(model, tmp_path, "tensorrt"), {"x": np.array([4, -9, 2])})[0] == 101
    assert "gets numbers beyond 16,777,216 wrong" in caplog.text


def test_float16(tmp_path):
    model = graph("y = STFT(x, step, window)", "float16[1, 4, 1] x", "float16[1, 1, 3, 2] y", "int64 step = {4}")
    result = converted(with_weights(model, window=np.ones(4, "f2")), tmp_path, "tensorrt")
    x = normal(1, 4, 1).astype("f2")
    spectrum = np.fft.rfft(x.ravel().astype("f8"))
    np.testing.assert_allclose(
        on_ort(result, {"x": x})[0][0, 0], np.stack([spectrum.real, spectrum.imag], 1), atol=2e-3
    )


@pytest.mark.parametrize("weight", [1e300, 1e-60])
def test_a_constant_that_would_overflow_or_vanish_is_refused(weight):
    model = graph("y = RNN<hidden_size = 1>(x, w, w)", "double[2, 1, 1] x", "double[2, 1, 1, 1] y")
    with pytest.raises(OnnxferryError, match=r"constant 'w' holds .*, which does not fit float32"):
        onnxferry.adapt(with_weights(model, w=np.full((1, 1, 1), weight)), "ort-cpu", allow_lossy=True)


def test_a_free_node_with_such_a_constant_keeps_its_type(tmp_path):
    model = with_weights(lossy("a = Same(x)  b = Mul(a, big)  c = Div(b, big)  y = Same(c)"), big=np.float64(1e300))
    np.testing.assert_allclose(on_ort(converted(model, tmp_path), {"x": X})[0], X, atol=1e-6)


def test_a_constant_is_not_rounded_to_nothing(tmp_path):
    nodes = "a = Same(x)  b = Abs(a)  c = Add(b, tiny)  d = Log(c)  y = Same(d)"
    result = converted(with_weights(lossy(nodes), tiny=np.float64(1e-300)), tmp_path)
    np.testing.assert_allclose(on_ort(result, {"x": X * 0})[0], np.log(1e-300), rtol=1e-6)


@pytest.mark.parametrize(("op_type", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_recurrent_kernel_that_refuses_float64_only_when_it_runs(op_type, gates, tmp_path):
    model = graph(f"[n] y = {op_type}<hidden_size = 2>(x, w, r)", "double[2, 1, 3] x", "double[2, 1, 1, 2] y")
    with_weights(model, w=normal(1, 2 * gates, 3).astype("f8"), r=normal(1, 2 * gates, 2).astype("f8"))
    feeds = {"x": normal(2, 1, 3).astype("f8")}
    assert found(model) == [("no-kernel", "error", "n")]
    expected = ReferenceEvaluator(model).run(None, feeds)[0]
    np.testing.assert_allclose(on_ort(converted(model, tmp_path), feeds)[0], expected, atol=1e-6)


@pytest.mark.parametrize(("op_type", "shape"), [("ScatterElements", [2]), ("ScatterND", [2, 1])])
def test_a_scatter_that_refuses_to_add_float16_only_when_it_runs(op_type, shape, tmp_path):
    def model(reduction):
        nodes = f'[n] y = {op_type}<reduction = "{reduction}">(x, i, x)'
        return with_weights(graph(nodes, "float16[2] x", "float16[2] y"), i=np.ones(shape, "i8"))

    assert (found(model("none")), found(model("add"))) == ([], [("no-kernel", "error", "n")])
    np.testing.assert_array_equal(on_ort(converted(model("add"), tmp_path), {"x": np.float16([1, 2])})[0], [1, 5])
