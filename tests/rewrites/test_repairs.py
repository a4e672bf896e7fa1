"""What `adapt` repairs gives NumPy's numbers in a default session of ONNX Runtime."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnxferry
from tests.checks.support import adapted, branches, found, function, graph, loop, with_weights
from tests.onnx_models import normal, on_ort

X = normal(2, 3)
HALF = X.astype(np.float16)
HALVES = "float16[2, 3] x", "float16[2, 3] y"


def result(model, folder, feeds, **options):
    session = onnxruntime.InferenceSession(adapted(model, "ort-cpu", folder, **options).SerializeToString())
    return session.run(None, feeds)[0]


@pytest.mark.parametrize(
    ("model", "x", "expected"),
    [
        (graph("y = Add(x, c)", *HALVES, "float c = {0.1}"), HALF, (HALF + np.float32([0.1])).astype(np.float16)),
        (graph("n = Size(x)  a = Mul(x, n)  y = Sub(a, n)"), X, X * 6 - 6),
        (graph("y = Mul(x, c)", held="double c = {0.1}"), X, (X * np.float64([0.1])).astype(np.float32)),
        # In the narrower type these would wrap, and overflow.
        (
            graph("a = Mul(x, c)  y = Div(a, c)", "int32[1] x", "int64[1] y", "int64 c = {65536}"),
            np.int32([2**20]),
            np.int64([2**20]),
        ),
        (
            graph("y = Mul(x, c)", "float16[1] x", "float[1] y", "float c = {1024}"),
            np.float16([1024]),
            np.float32([2**20]),
        ),
        (graph("y = Reshape(x, s)", outputs="float[6] y", held="int32[1] s = {6}"), X, X.ravel()),
        (graph("c = Cast<to = 1>(x)  y = Add(x, c)", *HALVES, "float16[2, 3] c"), HALF, HALF * 2),
        (graph("c = Cast<to = 1>(x)  y = Neg(c)", *HALVES, "float16[2, 3] c"), HALF, -HALF),
        (graph("y = Cast<to = 1>(x)", *HALVES), HALF, HALF),
        (graph("m = ReduceMax<axes = [-1]>(x)  y = Sub(x, m)", opset=18), X, X - X.max(-1, keepdims=True)),
        (graph("y = Clip<min = 0.0, max = 0.5>(x)"), X, X.clip(0, 0.5)),
        (graph("y = Unsqueeze(x, a)", outputs="float[1, 2, 3] y", held="int64[1] a = {0}", opset=11), X, X[None]),
        (graph("y, b = Split(x)", outputs="float[1, 3] y", opset=18), X, X[:1]),
        (graph("y = Resize(x, s)", outputs="float[2, 6] y", held="float[2] s = {1, 2}"), X, X.repeat(2, 1)),
        (graph("y = LeakyRelu<alpha = 2>(x)"), X, np.where(X > 0, X, 2 * X)),
    ],
)
def test_types_casts_and_forms(model, x, expected, tmp_path):
    np.testing.assert_array_equal(result(model, tmp_path, {"x": x}), expected, strict=True)


@pytest.mark.parametrize(
    "model",
    [
        graph("y = Concat(x)"),
        graph("y = Add(x, k)", "int64[2] x, uint64[2] k", "int64[2] y"),
        graph("y = Add(x, k)", "float[2, 3] x, string k"),
    ],
)
def test_what_has_no_one_meaning_is_refused(model):
    with pytest.raises(onnxferry.UnsupportedError):
        onnxferry.adapt(model, "ort-cpu")


@pytest.mark.parametrize("given", [False, True])
def test_traced_sizes_are_freed(given, tmp_path):
    """Heads are split and joined again, for a batch of 1 and a length of 5."""
    nodes = "a = Reshape(x, s)  b = Softmax(a)  y = Reshape(b, t)"
    model = graph(nodes, "float[N, T, 6] x", "float[N, T, 6] y")
    model, x = with_weights(model, s=np.int64([1, 5, 2, 3]), t=np.int64([1, 5, 6])), normal(3, 4, 6)
    heads = np.exp(x.reshape(3, 4, 2, 3))
    expected = (heads / heads.sum(-1, keepdims=True)).reshape(x.shape)
    options = {"inputs": {"x": x}} if given else {}
    np.testing.assert_allclose(result(model, tmp_path, {"x": x}, **options), expected, rtol=1e-5)


def test_a_traced_size_in_a_function(tmp_path):
    after = function("s = Constant<value_ints = [2, 6]>()  b = Reshape(a, s)")
    model, x = graph("y = local.F(x)", "float[N, 2, 3] x", "float[N, 6] y", after=after, local=1), normal(5, 2, 3)
    np.testing.assert_array_equal(result(model, tmp_path, {"x": x}), x.reshape(5, 6))


def test_many_nodes_that_fail_only_when_they_run(tmp_path):
    """A run shows only the first of them."""
    nodes = "".join(f'v{i + 1} = Conv<auto_pad = "SAME_UPPER", dilations = [3]>(v{i}, w)  ' for i in range(20))
    model = with_weights(graph(nodes, "float[1, 1, T] v0", "float[1, 1, T] v20"), w=np.float32([[[0.75, 0.25]]]))
    x = expected = normal(1, 1, 9)
    for _ in range(20):
        padded = np.pad(expected, [(0, 0), (0, 0), (1, 2)])
        expected = 0.75 * padded[..., :-3] + 0.25 * padded[..., 3:]
    np.testing.assert_allclose(result(model, tmp_path, {"v0": x}), expected, atol=1e-6)


def test_a_size_that_a_weight_fixes_is_not_freed():
    model = graph("a = Reshape(x, s)  y = MatMul(a, w)", "float[1, T, 4] x", "float[1, 2] y")
    model = with_weights(model, s=np.int64([1, 20]), w=normal(20, 2))
    assert onnxferry.adapt(model, "ort-cpu").changes == []


def test_a_stale_shape_no_longer_folds_into_a_wrong_number(tmp_path):
    nodes = "h = Relu(x)  s = Shape<end = 1>(h)  f = Cast<to = 1>(s)  y = Div(h, f)"
    model = graph(nodes, "float[N, 4] x", "float[N, 4] y", "float[2, 4] h")
    np.testing.assert_allclose(result(model, tmp_path, {"x": np.ones((5, 4), np.float32)}), 0.2)


@pytest.mark.parametrize("grows", [False, True])
def test_a_stale_shape_in_a_loop(grows, tmp_path):
    """The declared size is that of the example, or that of the first trip."""
    step = "t = Concat<axis = 0>(s, x)" if grows else "t = Identity(s)"
    nodes = f"{step}  h = Relu(s)  k = Shape<end = 1>(h)  r = Cast<to = 1>(k)"
    body = loop(nodes, "float[?, 3] s", "float[?, 3] t, float[1] r", results="z, y")
    model = graph(body, f"float[{2 if grows else 'N'}, 3] x", "float[3, 1] y", "int64 n = {3}")
    model.graph.node[0].attribute[0].g.value_info.append(helper.make_tensor_value_info("h", 1, [2, 3]))
    assert ("stale-shape", "error") in [finding[:2] for finding in found(model)]
    x, expected = (X, [2, 4, 6]) if grows else (normal(5, 3), [5, 5, 5])
    np.testing.assert_array_equal(result(model, tmp_path, {"x": x}).ravel(), expected)


def test_branches_may_mean_other_sizes_by_one_name():
    nodes = branches("p = Concat<axis = 0>(x, x)", first="float[M, 3] p", second="float[M, 3] q")
    assert found(graph(nodes, "bool c, float[N, 3] x", "float[M, 3] y")) == []


def test_a_traced_size_in_a_loop(tmp_path):
    body = loop("a = Reshape(x, k)  b = Flatten(a)  t = Sub(s, b)", "float[N, 6] s", "float[N, 6] t")
    model = graph(body, "float[N, 6] x", "float[N, 6] y", "int64 n = {3}, int64[3] k = {2, 2, 3}")
    np.testing.assert_array_equal(result(model, tmp_path, {"x": normal(5, 6)}), -2 * normal(5, 6))


def test_one_name_for_two_sizes(tmp_path):
    nodes = "a = Neg(x)  b = Relu(a)  q = ReduceSum(b, k)  c = Neg(z)  d = Tanh(c)  e = Mul(d, q)  y = ReduceSum(e, k)"
    model = graph(nodes, "float[2, L, 4] x, float[2, L, 4] z", "float[2, 1, 4] y", "int64[1] k = {1}")
    x, z = normal(2, 3, 4), normal(2, 5, 4)
    expected = (np.tanh(-z) * np.maximum(-x, 0).sum(1, keepdims=True)).sum(1, keepdims=True)
    np.testing.assert_allclose(result(model, tmp_path, {"x": x, "z": z}), expected, atol=1e-5)


def test_a_quantized_op_that_mixes_signs(tmp_path):
    model = graph("y = QLinearMatMul(x, s, zx, w, s, zw, sy, zy)", "int8[4, 3] x", "uint8[4, 2] y")
    points = {"zx": np.int8(-3), "zw": np.uint8(120), "zy": np.uint8(100)}
    model = with_weights(
        model, s=np.float32(0.5), sy=np.float32(37), w=np.uint8([[0, 255], [7, 130], [99, 1]]), **points
    )
    x = np.int8([[-128, 127, 0], [5, -6, 7], [127, 127, 127], [-128, -128, -128]])
    expected = ReferenceEvaluator(model).run(None, {"x": x})[0]
    np.testing.assert_array_equal(result(model, tmp_path, {"x": x}), expected, strict=True)


@pytest.mark.parametrize(
    ("call", "compute"),
    [
        ("QLinearAdd(x, s, zx, w, s, zw, sy, zx)", np.add),
        ("QLinearConcat<axis = 0>(sy, zx, x, s, zx, w, s, zw)", lambda a, b: np.concatenate([a, b])),
    ],
)
def test_a_contrib_op_that_mixes_signs(call, compute, tmp_path):
    model = graph(f"y = com.microsoft.{call}", "int8[3] x", "int8[?] y", **{"com.microsoft": 1})
    x, w = np.int8([-128, 127, 5]), np.uint8([0, 255, 99])
    model = with_weights(model, s=np.float32(0.5), sy=np.float32(0.7), w=w, zx=np.int8(-3), zw=np.uint8(120))
    expected = (np.round(compute(x + 3.0, w - 120.0) * 0.5 / 0.7) - 3).clip(-128, 127).astype(np.int8)
    np.testing.assert_array_equal(result(model, tmp_path, {"x": x}), expected, strict=True)


def test_what_is_dropped_is_told(caplog, tmp_path):
    model = graph("y = Relu(x)")
    model.training_info.add()
    model.ir_version = 11
    model.configuration.add(name="two", num_devices=2)
    model.graph.node[0].device_configurations.add(configuration_id="two", pipeline_stage=1)
    written = adapted(model, "onnx", tmp_path)
    assert "training_info" in caplog.text
    assert "devices" in caplog.text
    assert not written.graph.node[0].device_configurations
    caplog.clear()
    onnxferry.save(model, tmp_path / "saved.onnx")
    assert "training_info" in caplog.text


def test_several_outputs_of_mixed_types_are_repaired_to_the_same_bytes_each_time(tmp_path):
    names = [f"y{place}" for place in range(8)]
    nodes = "a = Mul(x, c)  " + "  ".join(f"{name} = Neg(a)" for name in names)
    model = graph(nodes, "float16[2, 3] x", ", ".join(f"float[2, 3] {name}" for name in names), "double c = {0.1}")
    assert len({adapted(model, "onnx", tmp_path, compare=False).SerializeToString() for _ in range(4)}) == 1


def test_the_names_that_a_custom_op_looks_for_in_its_body_are_kept():
    """A decoder whose logits are its last token, one-hot and moved on by one."""
    decoder = """d (int32[B, S] input_ids, int32[B, S] position_ids, int32[B, T] attention_mask,
        float[2, B, 1, P, 2] past_0) => (float[B, S, 8] logits, float[2, B, 1, T, 2] present_0) {
        logits = Gather(table, input_ids)
        rows = Gather(keys, input_ids)
        moved = Transpose <perm = [2, 0, 3, 1, 4]> (rows)
        present_0 = Concat <axis = 3> (past_0, moved)
    }"""
    search = f"""logits = Abs(length)
        y = com.microsoft.GreedySearch <eos_token_id = 7, pad_token_id = 7, decoder = {decoder}> (input_ids, logits)"""
    model = graph(search, "int32[1, 2] input_ids, int32[1] length", "int32[1, L] y", **{"com.microsoft": 1})
    body = next(item.g for item in model.graph.node[1].attribute if item.name == "decoder")
    arrays = {"table": np.eye(8, k=1, dtype=np.float32), "keys": np.ones((8, 2, 1, 2), np.float32)}
    body.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    feeds = {"input_ids": np.int32([[0, 1]]), "length": np.int32([5])}
    result = onnxferry.adapt(model, "ort-cpu", opset=18, inputs=feeds)
    assert on_ort(ir.to_proto(result), feeds)[0].tolist() == [[0, 1, 2, 3, 4]]
    assert result.proof.draws
