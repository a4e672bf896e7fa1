"""Rewrites of what TensorRT refuses. ONNX Runtime gives the right values, and NVIDIA's builder the verdict."""

import itertools

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import onnxferry
from onnxferry.errors import UnsupportedError
from tests.checks.support import branches, function, graph, loop, op_types, with_weights
from tests.onnx_models import normal, on_ort

F4, I8 = np.float32, np.int64


def integers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(1).integers(limits.min, limits.max + 1, shape).astype(dtype)


def declared(array, dynamic):
    sizes = ", ".join("?" if dynamic else str(size) for size in array.shape)
    return ir.DataType.from_numpy(array.dtype).name.lower() + f"[{sizes}]" * bool(array.ndim)


def case(nodes, feeds, output, opset=21, dynamic=False, after="", **weights):
    inputs = ", ".join(f"{declared(array, dynamic)} {name}" for name, array in feeds.items())
    outputs = output if isinstance(output, str) else f"float[{', '.join('?' * output)}] y"
    domains = {name: 1 for name in ("com_microsoft", "local") if f"{name.replace('_', '.')}." in nodes}
    return with_weights(graph(nodes, inputs, outputs, opset=opset, after=after, **domains), **weights), feeds


def folded(attributes, image, block, count, **options):
    feeds = {"x": normal(2, 2 * np.prod(block), count)}
    return case(f"y = Col2Im{attributes}(x, i, k)", feeds, len(image) + 2, 18, i=I8(image), k=I8(block), **options)


def sampled(mode, padding, aligns, sizes=(3, 1, 4), **options):
    attributes = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {aligns}'
    feeds = {"x": normal(2, 2, *sizes), "g": normal(2, 3, 2, 4, 3, seed=1) * 1.5}
    return case(f"y = GridSample<{attributes}>(x, g)", feeds, 5, **options)


def resized(attributes, shape=(1, 2, 11, 14), **given):
    inputs = '"", scales' if "scales" in given else '"", "", sizes'
    return case(f"y = Resize<{attributes}>(x, {inputs})", {"x": normal(*shape)}, len(shape), **given)


def there_and_back(zero, scale=0.03, attributes="", between="r = Identity(q)", opset=21):
    nodes = f"q = QuantizeLinear{attributes}(x, s, z)  {between}  y = DequantizeLinear{attributes}(r, s, z)"
    nodes = nodes if between else nodes.replace("(r,", "(q,")
    return case(nodes, {"x": normal(1, 2, 4, 6) * 3}, 4, opset, s=F4(scale), z=zero)


def weighted(weights, scale, zero, attributes=""):
    nodes = f"d = DequantizeLinear{attributes}(w, s, z)  y = Mul(x, d)"
    return case(nodes, {"x": normal(*weights.shape)}, weights.ndim, w=weights, s=F4(scale), z=zero)


def n_bits(*zeros):
    nodes = f"y = com.microsoft.MatMulNBits<K = 64, N = 6, bits = 4, block_size = 32>(x, w, s{', z' * len(zeros)})"
    weights = dict(w=integers(np.uint8, 6, 2, 16), s=normal(6, 2) / 8, **dict(zip("z", zeros, strict=False)))
    return case(nodes, {"x": normal(3, 64)}, 2, **weights)


def q_linear(op, x, w, zero, *bias):
    nodes = f"q = QuantizeLinear(x, s, z)  r = {op}(q, s, z, w, t, u, o, z{', b' * len(bias)})"
    channels = w.shape[0 if bias else -1]
    weights = dict(
        w=w,
        s=F4(0.02),
        z=zero,
        t=np.linspace(0.001, 0.002, channels, dtype=F4),
        o=F4(0.0137),
        u=np.zeros(channels, w.dtype),
        **dict(zip("b", bias, strict=False)),
    )
    return case(f"{nodes}  y = DequantizeLinear(r, o, z)", {"x": x}, x.ndim, 13, **weights)


X = {"x": normal(2, 3)}
LINEAR, CUBIC = 'mode = "linear", antialias = 1', 'mode = "cubic", antialias = 1'
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
COUNTING = loop("k = Cast<to = 1>(i)  t = Add(s, k)", going="Less(i, last)")
GROWING = loop(
    "m = ReduceMean<axes = [0]>(s)  u = Tanh(m)  t = Concat<axis = 0>(s, u)", "float[?, 3] s", "float[?, 3] t"
)
CASES = {
    "col2im": folded("<pads = [1, 0, 2, 1], strides = [2, 3], dilations = [2, 1]>", [7, 8], [3, 2], 9),
    "col2im-dynamic": folded("", [4, 5], [2, 3], 9, dynamic=True),
    "col2im-volume": folded("<strides = [1, 2, 2]>", [3, 4, 5], [2, 2, 1], 12),
    **{
        f"grid-{'-'.join(map(str, form))}": sampled(*form)
        for form in itertools.product(["linear", "nearest"], ["zeros", "border", "reflection"], [0, 1])
    },
    "grid-dynamic": sampled("linear", "zeros", 0, (2, 5, 3), dynamic=True),
    **{
        f"resize-{name}": resized(f'{LINEAR}, coordinate_transformation_mode = "{name}"', scales=F4([1, 1, 0.4, 1.7]))
        for name in COORDINATES
    },
    "resize-cubic": resized(f"{CUBIC}, cubic_coeff_a = -0.5, exclude_outside = 1", sizes=I8([1, 2, 4, 9])),
    "resize-to-one": resized(f'{CUBIC}, coordinate_transformation_mode = "pytorch_half_pixel"', sizes=I8([1, 2, 1, 5])),
    "resize-dynamic-scales": resized(CUBIC, scales=F4([1, 1, 0.3, 0.5]), dynamic=True),
    "resize-dynamic-sizes": resized(f"{LINEAR}, axes = [3, 2]", sizes=I8([5, 3]), dynamic=True),
    "resize-aspect": resized(f'{LINEAR}, axes = [2, 3], keep_aspect_ratio_policy = "not_larger"', sizes=I8([6, 7])),
    "resize-channels-last": resized('mode = "cubic"', (1, 4, 5, 3), scales=F4([1, 2, 2, 1])),
    "computed-axes": case("a = Neg(b)  y = ReduceMax(x, a)", X, 2, b=I8([1])),
    "axes-from-a-shape": case(
        "r = Shape(x)  a = Shape(r)  b = Sub(a, c)  y = ReduceSum(x, b)", X, 2, dynamic=True, c=I8([1])
    ),
    "while-without-trips": case(COUNTING.replace('n, ""', '"", go'), X, 2, last=I8(3), go=True),
    "while-endless": case(COUNTING.replace('""', "go"), X, 2, last=I8(3), go=True, n=I8(2**63 - 1)),
    "loop-without-condition": case(COUNTING, X, 2, last=I8(2), n=I8(9)),
    "growing": case(GROWING, X, 2, 17, n=I8(4)),
    "shared-names": case(branches("p = Neg(x)", "p = Abs(x)", second="float[2, 3] p"), {"c": np.array(False), **X}, 2),
    "shared-quantizers": case(
        branches(*[f"d = DequantizeLinear(w, s)  {result}(x, d)" for result in ("p = Add", "q = Mul")]),
        {"c": np.array(False), **X},
        2,
        w=integers(np.int8, 2, 3),
        s=F4(0.1),
    ),
    "in-a-function": case(
        "y = local.F(x)",
        {"x": normal(1, 1, 6, 6)},
        4,
        after=function(f'z = Constant<value_ints = [1, 1, 2, 3]>()  b = Resize<{LINEAR}>(a, "", "", z)', opset=21),
    ),
    "uint8-symmetric": there_and_back(np.uint8(128), between=""),
    "uint8": there_and_back(np.uint8(0), between="", opset=10),
    "uint8-pooled": there_and_back(np.uint8(77), between="r = MaxPool<kernel_shape = [2, 2]>(q)"),
    "int8-shifted": there_and_back(np.int8([-5, 9]), F4([0.03, 0.05]), "<axis = 1>"),
    "uint16": there_and_back(np.uint16(30000), F4(1e-4), between=""),
    "blocks": there_and_back(
        integers(np.uint8, 1, 2, 4, 2), F4(normal(1, 2, 4, 2) ** 2), "<axis = -1, block_size = 4>"
    ),
    "weights-uint8": weighted(integers(np.uint8, 4, 6), 0.1, np.uint8(128)),
    "weights-shifted": weighted(integers(np.int8, 4, 6), [1, 2, 3, 4], np.int8([1, -100, 0, 7]), "<axis = 0>"),
    "weights-zero-scale": weighted(integers(np.int8, 4, 2), [0.1, 0], np.int8([0, 0])),
    "bias": weighted(integers(np.int32, 5), [1e-6], np.int32(0)),
    "4-bit": n_bits(),
    "4-bit-shifted": n_bits(integers(np.uint8, 6, 1)),
    "q-linear-conv": q_linear(
        "QLinearConv", normal(1, 2, 5, 5), integers(np.int8, 3, 2, 3, 3), np.int8(0), np.int32([9, -800, 70])
    ),
    "q-linear-matmul": q_linear("QLinearMatMul", normal(3, 8), integers(np.int8, 8, 4), np.int8(0)),
    "dynamic-quantization": case(
        "q, s, z = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w, z, u)",
        {"x": normal(2, 700) + 9},
        "int32[2, 3] y",
        11,
        w=integers(np.uint8, 700, 3) | 192,
        u=np.uint8([0, 1, 2]),
    ),
    "dynamic-quantization-of-zeros": case(
        "q, y, z = DynamicQuantizeLinear(x)", {"x": np.zeros(3, F4)}, "uint8[3] q, float y, uint8 z"
    ),
    "wrapping-cast": case(
        "a = Cast<to = 2>(x)  b = Cast<to = 5>(x) c = Cast<to = 1>(a)  d = Cast<to = 1>(b)  y = Concat<axis = 0>(c, d)",
        {"x": I8([-1, 256, 300, -40000, 32768, 2**33 + 5])},
        1,
    ),
}


def rewritten(model):
    return ir.to_proto(onnxferry.adapt(model, "tensorrt", compare=False))


@pytest.mark.parametrize("name", CASES)
def test_the_result_computes_the_same(name):
    model, feeds = CASES[name]
    assert not onnxferry.check(model, "tensorrt")
    for got, expected in zip(on_ort(rewritten(model), feeds), on_ort(model, feeds), strict=True):
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, rtol=1e-5 if got.dtype == F4 else 0, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("grid-nearest")])
def test_the_builder_takes_the_result(name, request):
    result = rewritten(CASES[name][0])
    request.getfixturevalue("builder")
    assert [each.message for each in onnxferry.check(result, "tensorrt-rtx").findings if each.severity != "note"] == []


@pytest.mark.parametrize(("name", "dtype"), [("4-bit", "INT4"), ("weights-uint8", "INT8"), ("uint8-symmetric", "INT8")])
def test_symmetric_models_stay_quantized(name, dtype):
    result = rewritten(CASES[name][0])
    assert "DequantizeLinear" in op_types(result.graph)
    assert {ir.DataType(each.data_type).name for each in result.graph.initializer} == {dtype, "FLOAT"}


def test_the_proof_allows_for_values_that_change_their_sign():
    nodes = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = MatMul(d, w)"
    model, _ = case(nodes, X, 2, s=F4(0.02), z=np.uint8(128), w=normal(3, 4))
    assert onnxferry.adapt(model, "tensorrt").proof


def test_quantization_that_becomes_floats_is_told(caplog):
    rewritten(CASES["uint8"][0])
    assert "computed in floats" in caplog.text


def test_axes_that_are_all_named_by_a_question_mark_may_differ(builder):
    model = graph("y = Relu(x)", "float[a, b] x", "float[?, ?] y")
    for size in model.graph.input[0].type.tensor_type.shape.dim:
        size.dim_param = "?"
    assert [size.dim_param for size in rewritten(model).graph.input[0].type.tensor_type.shape.dim] == ["", ""]


def test_col2im_of_a_line():
    """ONNX Runtime mixes up the channels of this one."""
    model, _ = folded("<strides = [2], dilations = [2]>", [5], [2], 2)
    (y,) = on_ort(rewritten(model), {"x": np.arange(16, dtype=F4).reshape(2, 4, 2)})
    assert y[0].tolist() == [[0, 0, 1 + 2, 0, 3], [4, 0, 5 + 6, 0, 7]]


def test_an_infinity_spreads_no_further_than_the_filter():
    model, feeds = resized(LINEAR, (1, 1, 12, 12), sizes=I8([1, 1, 4, 4]))
    feeds["x"][0, 0, 0, 0] = np.inf
    assert np.argwhere(~np.isfinite(on_ort(rewritten(model), feeds)[0])).tolist() == [[0, 0, 0, 0]]


def test_a_growing_loop_is_unrolled_once_its_trip_count_is_set():
    model, feeds = case(GROWING, {**X, "n": np.array(3)}, 2, 17)
    with pytest.raises(UnsupportedError, match="--set NAME=VALUE"):
        rewritten(model)
    result = onnxferry.adapt(model, "tensorrt", set={"n": 3})
    np.testing.assert_allclose(on_ort(ir.to_proto(result), X)[0], on_ort(model, feeds)[0], rtol=1e-6)
