"""Ops that ONNX Runtime lacks for float64 and 64-bit integers. Expected values come from NumPy, or from ONNX Runtime's
float32 kernels on small whole numbers."""

import math

import numpy as np
import onnx_ir as ir
import pytest

import onnxferry
from onnxferry import UnsupportedError
from tests.checks.support import graph, op_types, with_weights
from tests.onnx_models import on_ort


def exactly(model, target="ort-cpu", **options):
    return ir.to_proto(onnxferry.adapt(model, target, compare=False, **options))


WINDOWS = {
    "Conv<pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2], group = 2>(x, w, b)": (4, 2, 3, 2),
    'Conv<auto_pad = "SAME_LOWER", strides = [2, 3]>(x, w)': (4, 4, 2, 3),
    'Conv<auto_pad = "SAME_UPPER", group = 4>(x, w, b)': (4, 1, 2, 2),
    "ConvTranspose<pads = [1, 0, 0, 2], strides = [2, 3], output_padding = [1, 1], group = 2>(x, w, b)": (4, 2, 3, 2),
    "ConvTranspose<strides = [2, 1], dilations = [2, 3]>(x, w)": (4, 3, 2, 2),
    'ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)': (4, 3, 3, 3),
    "ConvTranspose<output_shape = [14, 12], strides = [2, 2]>(x, w)": (4, 3, 3, 3),
    "AveragePool<kernel_shape = [3, 2], pads = [1, 1, 1, 0], strides = [2, 2], ceil_mode = 1>(x)": None,
    "AveragePool<kernel_shape=[3, 4], pads=[1, 1, 0, 0], strides=[2, 2], ceil_mode=1, count_include_pad=1>(x)": None,
    'AveragePool<kernel_shape = [2, 3], auto_pad = "SAME_UPPER", strides = [2, 2]>(x)': None,
    "LpPool<kernel_shape = [2, 2], p = 3, pads = [1, 0, 0, 1]>(x)": None,
    "LRN<size = 3, alpha = 0.5>(x)": None,
    "GlobalAveragePool(x)": None,
    "GlobalMaxPool(x)": None,
    "InstanceNormalization(x, b, b)": None,
    "Hardmax<axis = 1>(x)": None,
    'Resize(x, "", scales)': None,
}


@pytest.mark.parametrize("sizes", ["2, 4, 7, 6", "N, 4, H, W"])
@pytest.mark.parametrize("node", WINDOWS)
def test_windows_in_float64(node, sizes):
    random = np.random.default_rng(0)
    x, w, b = (random.integers(-4, 5, shape) for shape in ((2, 4, 7, 6), WINDOWS[node] or (), 4))

    def model(name, dtype):
        text = graph(f"y = {node}", f"{name}[{sizes}] x", f"{name}[?, ?, ?, ?] y")
        return with_weights(text, w=w.astype(dtype), b=b.astype(dtype), scales=np.float32([1, 1, 1.5, 0.6]))

    result = exactly(model("double", "f8"))
    (expected,) = on_ort(model("float", "f4"), {"x": x.astype("f4")})
    (got,) = on_ort(result, {"x": x.astype("f8")})
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, 1e-5, 1e-5)


@pytest.mark.parametrize("opset", [9, 13, 22])
def test_a_convolution_keeps_all_digits_and_takes_an_empty_batch(opset):
    model = graph("y = Conv(x, w)", "double[N, 1, T] x", "double[N, 1, U] y", opset=opset)
    result = exactly(with_weights(model, w=np.float64([[[-1, 1]]])))
    times = 1.7e9 + np.float64([[[0, 0.25, 1, 3.5]]])
    np.testing.assert_array_equal(on_ort(result, {"x": times})[0], np.diff(times))
    assert on_ort(result, {"x": times[:0]})[0].shape == (0, 1, 3)


FUNCTIONS = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cosh": np.cosh,
    "Sinh": np.sinh,
    "Tan": np.tan,
    "Erf": np.vectorize(math.erf),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "LeakyRelu<alpha = 0.5>": lambda x: np.where(x < 0, x / 2, x),
    "HardSigmoid<alpha = 0.25>": lambda x: np.clip(x / 4 + 0.5, 0, 1),
}


@pytest.mark.parametrize("op", FUNCTIONS)
def test_functions_in_float64(op):
    edges = [0, 1, 1 - 1e-12, 1 + 1e-12, 1 - 3e-8, 710, 1e200, np.inf]
    x = np.concatenate([np.logspace(-200, 3, 300), np.linspace(0, 7, 300), edges])
    x = np.concatenate([x, -x])
    result = exactly(graph(f"y = {op}(x)", "double[N] x", "double[N] y"))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(on_ort(result, {"x": x})[0], FUNCTIONS[op](x), 1e-13, 1e-300)


BIG = np.int64([[2**62 + 1, -3], [-(2**55) - 1, 2]])
UNSIGNED = np.uint64([[2**64 - 1, 3], [2**63, 2**63 + 1]])


@pytest.mark.parametrize(
    ("node", "x", "target", "expected"),
    [
        ("Gemm<transB = 1, beta = 2.0>(x, x, x)", BIG, "ort-cpu", BIG @ BIG.T + 2 * BIG),
        ("Gemm(x, x)", UNSIGNED, "ort-cpu", UNSIGNED @ UNSIGNED),
        ("Gemm(x, x)", BIG.astype("u4"), "ort-cpu", BIG.astype("u4") @ BIG.astype("u4")),
        ("Relu(x)", BIG, "ort-cpu", np.maximum(BIG, 0)),
        ("Clip(x, bound)", BIG, "tensorrt", np.maximum(BIG, 1)),
        ("CumSum(x, axis)", UNSIGNED, "ort-cpu", UNSIGNED.cumsum(1)),
        ("ReduceMax<axes = [1]>(x)", UNSIGNED, "ort-cpu", UNSIGNED.max(1, keepdims=True)),
    ],
)
def test_whole_numbers_keep_every_bit(node, x, target, expected, caplog):
    model = graph(f"y = {node}", f"{x.dtype}[2, 2] x", f"{x.dtype}[2, ?] y")
    result = exactly(with_weights(model, bound=x.dtype.type(1), axis=np.int64(1)), target)
    np.testing.assert_array_equal(on_ort(result, {"x": x})[0], expected)
    assert "WARNING" not in caplog.text


def test_the_largest_of_no_bools_is_false():
    result = exactly(graph("y = ReduceMax(x)", "bool[N] x", "bool[1] y", opset=20), "tensorrt")
    assert [on_ort(result, {"x": np.ones(size, bool)})[0][0] for size in (0, 2)] == [False, True]


def test_a_narrower_type_is_taken_where_the_range_is_proven(caplog):
    def depths(kind):
        text = "a = Cast<to = 7>(x)  b = Mul(a, factor)  [n] y = DepthToSpace<blocksize = 2>(b)"
        return graph(text, f"{kind}[1, 4, 1, 1] x", "int64[1, 1, 2, 2] y", "int64 factor = {100000000}")

    result, x = exactly(depths("int16")), np.int16([32767, -32768, 1, 2]).reshape(1, 4, 1, 1)
    assert "DepthToSpace" in op_types(result.graph)
    np.testing.assert_array_equal(on_ort(result, {"x": x})[0].ravel(), x.ravel().astype("i8") * 10**8)
    assert "WARNING" not in caplog.text
    with pytest.raises(UnsupportedError, match=r"DepthToSpace \(1 node, at n\).* wrong.* --allow-lossy"):
        exactly(depths("int32"))


def test_what_has_no_exact_form_needs_allow_lossy(caplog):
    model, x = graph("[n] y = Det(x)", "double[2, 2] x", "double y"), np.float64([[1, 2], [3, 4.1]])
    with pytest.raises(UnsupportedError, match=r"Det \(1 node, at n\).* loses precision. .* --allow-lossy"):
        onnxferry.adapt(model, "ort-cpu")
    assert onnxferry.adapt(model, "ort-cpu", allow_lossy=True).proof
    np.testing.assert_allclose(on_ort(exactly(model, allow_lossy=True), {"x": x})[0], np.linalg.det(x), 1e-6)
    assert "at n, computing float64 in float32 loses precision" in caplog.text


def test_a_target_that_rounds_float64_itself_needs_allow_lossy():
    model = graph("y = Neg(x)", "double[2] x", "double[2] y")
    with pytest.raises(UnsupportedError, match=r"computes float64 in float32.* --allow-lossy"):
        onnxferry.adapt(model, "tensorrt")
    assert op_types(exactly(model, "tensorrt", allow_lossy=True).graph) == ["Neg"]
