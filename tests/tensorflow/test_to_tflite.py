"""`to-tflite`: each file runs in LiteRT's own interpreter, and is judged by ONNX Runtime."""

import os
import zlib

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx import numpy_helper

import onnxferry
from onnxferry.cli import main
from onnxferry.comparison import compare_results
from onnxferry.io.loading import load_model
from onnxferry.tensorflow.to_tflite.conversion import runtime
from tests.converter_models import SPELLINGS, X, grid_samples_on_ties, resizes_on_ties, same_padded, spelled
from tests.onnx_models import Case, normal
from tests.tensorflow.draws import DRAWS, Dice
from tests.tensorflow.support import REGISTRY, assert_agree, on_ort, parse

COUNT = int(os.environ.get("ONNXFERRY_DRAWS", "4"))


def with_weights(text, opset=21, **weights):
    model = parse(text, opset)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return model


def cnn():
    return with_weights(
        """g (float[n, 3, h, w] x) => (float[n, 8, ?, ?] y) {
            a = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, first, bias)
            b = BatchNormalization(a, gain, bias, bias, gain)
            c = Relu(b)
            d = Conv<group=8, pads=[1, 1, 1, 1]>(c, second)
            e = HardSwish(d)
            f = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(e)
            y = Resize<mode="linear">(f, , scales)
        }""",
        first=normal(8, 3, 3, 3),
        second=normal(8, 1, 3, 3),
        bias=normal(8),
        gain=1 + normal(8) ** 2,
        scales=np.float32([1, 1, 2, 2]),
    )


@pytest.fixture
def checked(tmp_path):
    def convert_and_run(model, *feeds, atol=1e-5, **options):
        written = onnxferry.to_tflite(model, tmp_path / "out.tflite", compare=False, **options)
        run = Interpreter(str(written.path)).get_signature_runner()
        for given in feeds:
            assert compare_results(run(**given), on_ort(model, given), 1e-4, atol).problems == []
        return written

    return convert_and_run


def test_a_cnn_of_any_size_is_fused(checked):
    written = checked(cnn(), {"x": normal(1, 3, 12, 12)}, {"x": normal(2, 3, 9, 17)}, atol=1e-4)
    assert {"CONV_2D", "DEPTHWISE_CONV_2D", "HARD_SWISH", "RESIZE_BILINEAR"} <= written.operators.keys()
    assert not {"RELU", "PADV2"} & written.operators.keys()


def test_the_command_fixes_shapes_moves_channels_and_proves(tmp_path, capsys):
    onnx.save(cnn(), source := tmp_path / "model.onnx")
    flags = ["--shape", "x=1,3,8,12", "--channels-last", "x", "--channels-last", "y"]
    out = tmp_path / "out.tflite"
    assert main(["to-tflite", str(source), "-o", str(out), *flags]) == 0
    assert "The results match" in capsys.readouterr().out
    interpreter, x = Interpreter(str(out)), normal(1, 3, 8, 12)
    assert interpreter.get_input_details()[0]["shape_signature"].tolist() == [1, 8, 12, 3]
    assert "TRANSPOSE" not in {op["op_name"] for op in interpreter._get_ops_details()}
    y = interpreter.get_signature_runner()(x=x.transpose(0, 2, 3, 1).copy())["y"]
    np.testing.assert_allclose(y.transpose(0, 3, 1, 2), on_ort(cnn(), {"x": x})["y"], 1e-4, 1e-4)


@pytest.mark.parametrize(("name", "cause"), [("z", "no input or output 'z'"), ("x", "3 axes or more")])
def test_channels_last_needs_an_image(tmp_path, name, cause):
    with pytest.raises(onnxferry.InputError, match=cause):
        onnxferry.to_tflite(parse("g (float[2] x) => (float[2] y) { y = Abs(x) }"), tmp_path / "o", channels_last=name)


def test_gelu_that_is_spelled_out_becomes_one_op(checked):
    text = """g (float[n, t, 16] x) => (float[n, t, 16] y)
    <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        a = LayerNormalization(x, gain, bias)  b = MatMul(a, w)
        c = Div(b, root)  d = Erf(c)  e = Add(d, one)  f = Mul(b, e)  y = Mul(f, half)
    }"""
    model = with_weights(text, w=normal(16, 16), gain=normal(16), bias=normal(16, seed=1))
    assert checked(model, {"x": normal(2, 5, 16)}, {"x": normal(1, 3, 16)}).operators["GELU"] == 1


@pytest.mark.parametrize(("nodes", "activation"), [*SPELLINGS.items(), ("y = HardSwish(x)", "hardswish")])
def test_each_spelling_of_an_activation_is_one_op(checked, nodes, activation):
    operators = checked(spelled(nodes), {"x": X}, atol=1e-6).operators
    if activation:
        assert operators == {{"gelu": "GELU", "hardswish": "HARD_SWISH"}[activation]: 1}
    else:
        assert "HARD_SWISH" not in operators


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_gelu_that_adapt_writes_for_an_older_opset_is_one_op(checked, tmp_path, approximate):
    model = parse(f'g (float[161] x) => (float[161] y) {{ y = Gelu<approximate="{approximate}">(x) }}')
    onnx.save(model, source := tmp_path / "new.onnx")
    assert main(["adapt", str(source), "--target", "onnx", "--opset", "17", "-o", str(tmp_path / "old.onnx")]) == 0
    assert checked(onnx.load(tmp_path / "old.onnx"), {"x": X}, atol=1e-6).operators == {"GELU": 1}


@pytest.mark.parametrize("sizes", [(4, 5), (1, 7), (3, 2, 6)])
def test_grid_sample_breaks_ties_as_onnx_runtime_does(sizes):
    assert_agree(*grid_samples_on_ties(*sizes))


def test_same_padding_is_refused_only_where_runtimes_differ(checked):
    checked(same_padded("Conv", "SAME_UPPER", 2, "n"), {"x": normal(1, 1, 7)}, {"x": normal(1, 1, 8)})
    for op in ("Conv", "AveragePool"):
        with pytest.raises(onnxferry.UnsupportedError, match="place the windows differently"):
            checked(same_padded(op, "SAME_UPPER", 4, 12))


def test_the_op_gelu_is_one_op(checked):
    model = parse("g (float[161] x) => (y) { y = Gelu(x) }")
    assert checked(model, {"x": X}, atol=1e-6).operators == {"GELU": 1}


def test_resize_breaks_ties_as_onnx_runtime_does(checked):
    checked(*resizes_on_ties())
    assert_agree(*resizes_on_ties())


@pytest.mark.parametrize(("parts", "slices"), [("a, b, c", 0), ("b, c, a", 2), ("a, c, b", 3), ("a, b, x", 1)])
def test_neighbouring_slices_are_joined_again(checked, parts, slices):
    text = f"""g (float[2, 6, 3] x) => (y) <int64[3] sizes = {{1, 2, 3}}> {{
        a, b, c = Split<axis=1>(x, sizes)  joined = Concat<axis=1>({parts})  y = Softmax<axis=1>(joined)
    }}"""
    written = checked(parse(text), {"x": normal(2, 6, 3)})
    assert (written.operators.get("SLICE", 0), written.operators["SOFTMAX"]) == (slices, 1)


def test_erf_keeps_its_digits(checked):
    x = np.float32([0, 1e-20, -1e-3, 0.49, 0.51, -2, 3.9, 30, np.inf, -np.inf, np.nan])
    checked(parse("g (float[n] x) => (float[n] y) { y = Erf(x) }"), {"x": x}, atol=0)


def test_an_lstm_takes_any_length_and_batch(checked):
    text = 'g (float[t, n, 3] x) => (y, h) { y, h = LSTM<hidden_size=4, direction="bidirectional">(x, w, r, b) }'
    model = with_weights(text, w=normal(2, 16, 3), r=normal(2, 16, 4), b=normal(2, 32))
    checked(model, {"x": normal(5, 2, 3)}, {"x": normal(1, 3, 3)}, {"x": normal(9, 1, 3)})


def test_loops_collect_and_branch(checked):
    text = """g (int64 trips, float[n, 2] x) => (float[n, 2] last, float[?, n, 2] all) <float zero = {0}> {
        last, all = Loop(trips, , x) <body = b (int64 i, bool c, float[n, 2] v) => (bool d, u, s) {
            d = Identity(c)  total = ReduceSum<keepdims=0>(v)  up = Greater(total, zero)
            u = If(up) <then_branch = t () => (float[n, 2] p) { p = Sub(v, x) },
                        else_branch = f () => (float[n, 2] q) { q = Exp(v) }>
            s = Neg(u)
        }>
    }"""
    checked(parse(text), {"trips": np.array(4), "x": normal(3, 2)}, {"trips": np.array(1), "x": normal(1, 2)})


def test_boxes_are_suppressed(checked):
    corners = np.abs(normal(2, 20, 2))
    given = [np.concatenate([corners, corners + 1], 2), normal(2, 3, 20), np.array([5]), *np.float32([[0.4], [0.2]])]
    checked(*Case("NonMaxSuppression", given).model(constants=[2, 3, 4]))


def test_an_output_may_turn_out_empty(checked):
    checked(*Case("Slice", [normal(5), *np.array([[6], [-1], [0], [2]])]).model())


def test_quantized_convolutions_run_on_integers(checked):
    text = """g (float[1, 32, 6, 6] x) => (float[1, 64, 4, 4] y) <float s = {0.03}, float t = {0.5}, uint8 z = {120}> {
        a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)  k = DequantizeLinear<axis=0>(w, scales)
        c = Conv(b, k)  d = QuantizeLinear(c, t, z)  y = DequantizeLinear(d, t, z)
    }"""
    w = np.random.default_rng(0).integers(-127, 128, (64, 32, 3, 3), np.int8)
    model = with_weights(text, w=w, scales=np.linspace(0.005, 0.01, 64, dtype=np.float32))
    written = checked(model, {"x": normal(1, 32, 6, 6)}, atol=0.5)
    assert written.path.stat().st_size < 1.3 * w.size
    assert (written.operators["QUANTIZE"], written.operators["DEQUANTIZE"]) == (1, 1)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integer_products_are_exact_and_their_weights_stay_small(checked, dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    w = random.integers(limits.max - 9, limits.max, (2000, 50), dtype, endpoint=True)
    x = random.integers(250, 255, (3, 2000), np.uint8, endpoint=True)
    model, feeds = Case("MatMulInteger", [x, w, np.uint8(1), np.array(2, dtype)]).model(constants=[1, 3])
    written = onnxferry.run(model, feeds, runtime="tflite")
    np.testing.assert_array_equal(written["out0"], (x.astype(int) - 1) @ (w.astype(int) - 2))
    assert checked(model).path.stat().st_size < 1.3 * w.size


@pytest.mark.parametrize("resolver", [OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES])
@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 0), (np.uint8, 77), (np.uint8, 255), (np.int8, -5)])
def test_the_int8_kernel_rounds_nothing(checked, resolver, dtype, zero):
    random = np.random.default_rng(0)
    w, x = random.integers(-127, 128, (301, 40), np.int8), random.integers(3, 90, (2, 3, 301), dtype)
    model, feeds = Case("MatMulInteger", [x, w, np.array(zero, dtype)]).model(constants=[1], dynamic=True)
    written = checked(model)
    serve = Interpreter(str(written.path), experimental_op_resolver_type=resolver).get_signature_runner()
    np.testing.assert_array_equal(serve(**feeds)["out0"], (x.astype(int) - zero) @ w)
    assert "DEQUANTIZE" not in written.operators


def test_check_and_the_command_name_all_that_litert_lacks(tmp_path):
    model = parse("g (float[2, 2] x, double[2] d) => (float a, double[2] b) { [first] a = Det(x) [second] b = Exp(d) }")
    with pytest.raises(onnxferry.UnsupportedError, match=r"(?s)first.*MatrixDeterminant.*second.*float64"):
        onnxferry.to_tflite(model, tmp_path / "out.tflite")
    assert not list(tmp_path.iterdir())
    assert [finding.path for finding in onnxferry.check(model, target="tflite").findings] == ["first", "second"]


@pytest.mark.parametrize("name", DRAWS)
def test_drawn_forms_match_onnx_runtime_or_are_refused(name):
    for d in (Dice(zlib.crc32(name.encode()), seed) for seed in range(COUNT)):
        case = DRAWS[name](d)
        model, feeds = case.model(d.pick((), range(1, len(case.inputs))), dynamic=d.pick(False, True))
        try:
            expected = on_ort(model, feeds)
        except Exception:
            continue
        try:
            with runtime(load_model(model), REGISTRY) as session:
                assert compare_results(session(feeds), expected).problems == [], case
        except onnxferry.UnsupportedError as error:
            assert "LiteRT" in str(error).partition("\n")[2], case  # noqa: PT017


def test_a_nearest_pixel_that_needs_float64_is_refused_until_the_size_is_fixed(checked):
    text = """g (float[n] x) => (float[m] y) <float[1] s = {2.4}> {
        y = Resize<coordinate_transformation_mode="half_pixel_symmetric", nearest_mode="floor">(x, , s)
    }"""
    with pytest.raises(onnxferry.UnsupportedError, match="--shape"):
        checked(parse(text, 19))
    checked(parse(text, 19), {"x": np.arange(3, dtype=np.float32)}, shape={"x": [3]})


def test_non_zero_of_a_scalar_is_refused():
    with pytest.raises(onnxferry.UnsupportedError, match="for a scalar"):
        assert_agree(parse("g (float x) => (y) { y = NonZero(x) }"))
