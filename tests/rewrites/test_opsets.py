"""Moving between opsets. Expected values come from NumPy."""

import numpy as np
import pytest

import onnxferry
from onnxferry import OnnxferryError
from tests.checks.support import adapted, edited, function, graph, op_types
from tests.onnx_models import normal, on_ort, parse


def opset(model):
    return next(item.version for item in model.opset_import if not item.domain)


def test_lowering_changes_only_the_number_where_it_can(tmp_path):
    model = graph(
        "a = Gemm<transB = 1>(x, x)  y = local.F(a)",
        outputs="float[2, 2] y",
        opset=29,
        after=function("b = Relu(a)", opset=29),
        local=1,
    )
    result = adapted(model, "ort-cpu", tmp_path)
    assert (opset(result), opset(result.functions[0]), op_types(result.graph)) == (28, 28, ["Gemm", "F"])


def test_a_gemm_on_three_axes_is_expanded(tmp_path):
    model = graph("y = Gemm<alpha = 2.0>(x, w)", "float[2, 4, 3] x, float[3, 5] w", "float[2, 4, 5] y", opset=29)
    x, w = normal(2, 4, 3), normal(3, 5, seed=1)
    np.testing.assert_allclose(on_ort(adapted(model, "ort-cpu", tmp_path), {"x": x, "w": w})[0], 2 * x @ w, atol=1e-5)


@pytest.mark.parametrize(("op_type", "shape"), [("ScatterElements", "4"), ("ScatterND", "4, 1")])
def test_a_mean_of_integers_rounds_down_and_does_not_overflow(op_type, shape, tmp_path):
    inputs = f"int64[3] x, int64[{shape}] i, int64[4] u"
    model = graph(f'y = {op_type}<reduction = "mean">(x, i, u)', inputs, "int64[3] y", opset=29)
    big = 2**63 - 1
    indices = np.array([0, 0, 1, -2]).reshape(-1, *[1] * shape.count(","))
    feeds = {"x": np.array([big, -7, -5]), "i": indices, "u": np.array([big, big - 1, 2, -2])}
    assert on_ort(adapted(model, "ort-cpu", tmp_path), feeds)[0].tolist() == [(3 * big - 1) // 3, -7 // 3, -5]


def test_a_changed_default_is_kept(tmp_path):
    result = adapted(
        graph("y = HammingWindow<periodic = 0>(n)", "int64 n", "float[?] y", opset=29), "ort-cpu", tmp_path
    )
    np.testing.assert_allclose(on_ort(result, {"n": np.array(9)})[0], np.hamming(9), atol=1e-6)


@pytest.mark.parametrize("dtype", ["float", "double"])
@pytest.mark.parametrize(("op_type", "exact"), [("Log1p", np.log1p), ("Expm1", np.expm1)])
def test_log1p_and_expm1_stay_accurate(op_type, exact, dtype, tmp_path):
    result = adapted(graph(f"y = {op_type}(x)", f"{dtype}[N] x", f"{dtype}[N] y", opset=29), "ort-cpu", tmp_path)
    sizes = np.geomspace(1e-30, 80, 500)
    x = np.concatenate([sizes, -sizes, [0, -1, np.inf, -np.inf, np.nan]]).astype({"float": "f4", "double": "f8"}[dtype])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(on_ort(result, {"x": x})[0], exact(x.astype("f8")), rtol=5 * np.finfo(x.dtype).eps)


@pytest.mark.parametrize(
    ("nodes", "kind", "cause"),
    [
        ("y = Mod(x, x)", "float", "fmod=0 for floats came with opset 28"),
        ('y = SpaceToDepth<blocksize = 1, mode = "CRD">(x)  z = Mod(x, x)', "float", "Mod"),
        ('y = BitShift<direction = "LEFT">(x, x)', "uint8", "defined only in opset 28"),
    ],
)
def test_a_node_whose_meaning_would_change_is_refused(nodes, kind, cause):
    with pytest.raises(OnnxferryError, match=f"(?s)cannot move to opset.*{cause}"):
        onnxferry.adapt(graph(nodes, f"{kind}[1, 1, 2, 2] x", f"{kind}[1, 1, 2, 2] y", opset=28), "tensorrt")


def test_a_gap_in_the_kernels_is_left_by_the_nearest_opset(tmp_path):
    result = adapted(
        graph("y = GlobalLpPool(x)", "float[1, 2, 3] x", "float[1, 2, 1] y", opset=22), "ort-cpu", tmp_path
    )
    x = normal(1, 2, 3)
    assert opset(result) == 21
    np.testing.assert_allclose(on_ort(result, {"x": x})[0], np.linalg.norm(x, axis=2, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(("target", "reached"), [("ort-cpu", 7), ("tensorrt", 9)])
def test_an_old_opset_is_raised(target, reached, tmp_path):
    model = graph("y = Add<broadcast = 1, axis = 0>(x, b)", "float[2, 3] x, float[2] b", opset=6)
    result, x, b = adapted(model, target, tmp_path), normal(2, 3), normal(2)
    assert opset(result) == reached
    np.testing.assert_array_equal(on_ort(result, {"x": x, "b": b})[0], x + b[:, None])


def test_an_opset_that_onnx_does_not_know_is_refused():
    model = edited(graph("y = Relu(x)"), lambda model: setattr(model.opset_import[0], "version", 99))
    with pytest.raises(OnnxferryError, match="opset 99"):
        onnxferry.adapt(model, "onnx")


def test_a_retired_op_gets_its_successor(tmp_path):
    model = graph(
        "y = Upsample(x, s)", "float[1, 1, 1, 2] x", "float[1, 1, 1, 4] y", "float[4] s = {1, 1, 1, 2}", opset=13
    )
    x = normal(1, 1, 1, 2)
    np.testing.assert_array_equal(on_ort(adapted(model, "ort-cpu", tmp_path), {"x": x})[0], x.repeat(2, 3))


def test_a_rank_that_is_only_declared_serves_for_raising():
    model = parse(
        """g (float[2, 3, 4] x, int64[n] s, float[3] w) => (float[a, b, c] y) <float[a, b, c] r> {
            r = Reshape(x, s)  y = Add<broadcast = 1, axis = 1>(r, w)
        }""",
        6,
    )
    feeds = {"x": normal(2, 3, 4), "s": np.array([2, 3, 4]), "w": normal(3, seed=1)}
    result = onnxferry.adapt(model, "ort-cpu", compare=False)
    np.testing.assert_array_equal(onnxferry.run(result, feeds)["y"], feeds["x"] + feeds["w"][:, None])


@pytest.mark.parametrize("runtime", ["ort", "torch"])
def test_a_stale_rank_is_not_trusted_where_a_node_can_move_without_it(runtime):
    model = parse(
        """g (float[2, 3, 4] x, int64[n] s) => (float[a, b, c] y) <float[p, q] r> {
            r = Reshape(x, s)  t = Softmax<axis = 1>(r)  y = Reshape(t, s)
        }""",
        11,
    )
    moved = onnxferry.adapt(model, "onnx", opset=13, compare=False) if runtime == "ort" else model
    y = onnxferry.run(moved, {"x": normal(2, 3, 4), "s": np.array([2, 3, 4])}, runtime=runtime)["y"]
    np.testing.assert_allclose(y.sum((1, 2)), [1, 1], rtol=1e-5)
