import math

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

import onnxferry
from tests.debug.support import countdown, with_functions
from tests.onnx_models import parse, saved

X = {"x": np.random.default_rng(1).standard_normal((16, 32)).astype(np.float32)}


def layers(**changed):
    """Four residual layers. A keyword changes the weight of that name."""
    numbers, nodes, weights = np.random.default_rng(0), [], {}
    for at, given in enumerate(["x", "y0", "y1", "y2"]):
        weights[f"w{at}"], weights[f"b{at}"] = numbers.standard_normal((32, 32)) / 6, numbers.standard_normal(32) / 4
        nodes.append(
            f"[product{at}] p{at} = MatMul ({given}, w{at}) [bias{at}] s{at} = Add (p{at}, b{at}) "
            f"[relu{at}] r{at} = Relu (s{at}) [skip{at}] y{at} = Add (r{at}, {given})"
        )
    model = parse(f"g (float[16, 32] x) => (float[16, 32] y3) {{ {' '.join(nodes)} }}")
    for name, weight in weights.items():
        array = changed.get(name, lambda same: same)(weight).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def renamed(model, name=lambda old: f"other_{old}"):
    graph = model.graph
    for thing in (*graph.input, *graph.output, *graph.initializer, *graph.value_info, *graph.node):
        thing.name = name(thing.name)
    for node in graph.node:
        node.input[:], node.output[:] = ([each and name(each) for each in side] for side in (node.input, node.output))
    return model


def profile(model, other, inputs=X):
    traced = onnxferry.trace(model, inputs, compare_model=other, profile=True)
    assert traced.stop is None
    return traced.profile


def test_an_error_that_is_inherited_is_not_added():
    model = parse("g (float[3] x) => (float[3] y) { [first] a = Abs (x) [second] b = Exp (a) [third] y = Neg (b) }")
    other = parse("g (float[3] x) => (float[3] y) { a = Relu (x) b = Exp (a) y = Neg (b) }")
    x = np.array([-3, 4, 0], np.float32)
    first, second, third = profile(model, other, {"x": x})
    assert (first.path, first.added, first.total) == ("first", pytest.approx(3 / 5), pytest.approx(3 / 5))
    assert (second.path, second.added, third.added) == ("second", 0, 0)
    assert second.total == pytest.approx((math.exp(3) - 1) / np.linalg.norm(np.exp(np.abs(x))))


@pytest.mark.parametrize("fault", [lambda w: w * 1.001, lambda w: w.T], ids=["small", "large"])
@pytest.mark.parametrize("rename", [lambda model: model, renamed], ids=["same names", "other names"])
def test_a_planted_fault_ranks_first(fault, rename):
    first, *others = profile(layers(w1=fault), rename(layers()))
    assert first.path == "product1"
    assert first.counterpart.endswith("product1")
    assert len(others) == 15
    assert not any(each.added for each in others)


def test_names_that_mean_other_values_are_not_believed():
    def shifted(old):
        return f"{old[:-1]}{int(old[-1]) + 1}" if old[0] in "psr" and old[-1].isdigit() else old

    first, *others = profile(layers(b2=lambda b: b * 1.1), renamed(layers(), shifted))
    assert (first.path, first.counterpart) == ("bias2", "bias2")
    assert not any(each.added for each in others)


def test_a_factor_that_has_moved_is_no_error():
    text = "g (float[16, 32] x) => (float[16, 32] y) <float k = {%s}, float m = {%s}> { %s }"
    model = parse(text % (2, 8, "a = Mul (x, k) b = Mul (a, m) y = Tanh (b)"))
    other = parse(text % (16, 1, "c = Mul (x, k) d = Mul (c, m) y = Tanh (d)"))
    assert not any(each.added for each in profile(model, other))


@pytest.mark.parametrize("rename", [lambda model: model, renamed], ids=["same names", "other names"])
@pytest.mark.parametrize("kind", ["dynamic", "QDQ", "QOperator"])
def test_the_weight_that_quantization_broke_is_found_from_either_side(tmp_path, kind, rename):
    def with_outlier(weight):
        weight[0, 0] = -60
        return weight

    # The outlier meets only zeros, so all it does is to coarsen the other weights.
    inputs = {"x": X["x"] * (np.arange(32) > 0).astype(np.float32)}
    exact, path = layers(w0=with_outlier), tmp_path / "int8.onnx"
    if kind == "dynamic":
        quantization.quantize_dynamic(
            saved(exact, tmp_path / "m.onnx"), path, weight_type=quantization.QuantType.QUInt8
        )
    else:
        batches = iter([inputs])
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(batches, None)})
        form, unsigned = quantization.QuantFormat[kind], quantization.QuantType.QUInt8
        options = {"quant_format": form, "activation_type": unsigned, "weight_type": unsigned}
        quantization.quantize_static(saved(exact, tmp_path / "m.onnx"), path, reader(), **options)
    first, second, *_ = profile(exact, rename(onnx.load(path)), inputs)
    assert (first.path, first.added > 5 * second.added) == ("product0", True)
    first, second, *_ = profile(path, rename(exact), inputs)
    assert (first.path.startswith("product0"), "MatMul" in first.op_type) == (True, True)
    assert first.counterpart.endswith("product0")
    assert first.added > 5 * second.added


def test_an_overflow_of_float16_is_found_and_a_mask_is_not():
    nodes = "masked = Add (a, mask) [square] big = Mul (a, a) root = Sqrt (big) sum = Add (root, masked)"
    exact = parse(f"g (float[4] x) => (float[4] y) {{ a = Identity (x) {nodes} y = Softmax (sum) }}")
    half = parse(f"g (float[4] x) => (float[4] y) {{ a = Cast <to = 10> (x) {nodes} z = Softmax (sum) y = Cast <to = 1> (z) }}")  # fmt: skip  # noqa: E501
    for model, dtype in ((exact, np.float32), (half, np.float16)):
        model.graph.initializer.append(numpy_helper.from_array(np.array([0, 0, 0, np.finfo(dtype).min], dtype), "mask"))
    for pair in ((half, exact), (exact, half)):
        first, *others = profile(*pair, {"x": np.array([300, 1, 2, 3], np.float32)})
        assert (first.path, first.added) == ("square", math.inf)
        assert next(each.added for each in others if each.op_type == "Add") < 0.5


def test_a_fault_in_a_loop_is_found_with_its_worst_iteration():
    other = countdown()
    other.graph.initializer[2].float_data[0] = 1.25
    first, *others = profile(countdown(), other, {"x": np.array([100, 100], np.float32)})
    assert (first.path, first.iteration) == ("outer/body/inner/body/lower", (3, 5))
    assert first.added == pytest.approx(0.25 / (100 - 24 * 1.25 + 0.25))
    assert not any(each.added for each in others)


def test_a_fault_in_one_call_of_a_function_is_found_in_that_call():
    other = with_functions()
    other.graph.node[1].attribute[0].CopyFrom(helper.make_attribute("factor", -3.5))
    first, *others = profile(with_functions(), other, {"x": np.ones((1, 2), np.float32)})
    assert (first.path, first.calls) == ("lab::Scale/multiply", ("second", "lab::Block/scale"))
    assert not any(each.added for each in others)


def test_the_command_prints_the_ranking_and_does_not_fail(ferry, tmp_path):
    model, other = saved(layers(w1=lambda w: w * 2), tmp_path / "a.onnx"), saved(layers(), tmp_path / "b.onnx")
    done = ferry("trace", model, "--compare-model", other, "--profile")
    assert done.status == 0
    assert done.out.split("adds itself:\n")[1].split("\n")[1].split() == ["0.5", "0.5", "MatMul", "product1"]
    assert "16 of 16 computed values have a counterpart" in done.out
    assert ferry("trace", model, "--profile").status == 2


def test_two_runtimes_are_profiled():
    traced = onnxferry.trace(layers(), X, compare="reference", profile=True)
    assert len(traced.profile) == 16
    assert traced.profile[0].added < 1e-6
