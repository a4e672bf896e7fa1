"""--precision float16. Results run on onnx's reference evaluator, where NumPy rounds every float16 result."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import onnxferry
from tests.checks.support import branches, function, graph, loop, with_weights
from tests.onnx_models import normal

X, W = normal(8, 16), normal(16, 16, seed=1) / 4
SIGNATURE = "float[8, 16] x", "float[8, 16] y"


def halved(model, inputs=None, **options):
    """The result, and the names of the values that are float16 in it."""
    result = onnxferry.adapt(model, "ort-cuda", precision="float16", inputs=inputs, **options)
    proto = ir.to_proto(result)
    assert (proto.graph.input, proto.graph.output) == (model.graph.input, model.graph.output)
    typed = ir.from_proto(onnx.shape_inference.infer_shapes(proto, strict_mode=True))
    values = (value for node in ir.traversal.RecursiveGraphIterator(typed.graph) for value in node.outputs)
    return result, {value.name for value in values if value.dtype == ir.DataType.FLOAT16}


def share_of_error(result, model, feeds):
    got, expected = (ReferenceEvaluator(each).run(None, feeds)[0] for each in (ir.to_proto(result), model))
    return np.abs(got - expected).max() / np.abs(expected).max()


def test_weights_and_nodes_are_halved_and_the_error_is_told():
    model = with_weights(graph("a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, w)", *SIGNATURE), w=W)
    result, halves = halved(model, {"x": X})
    assert halves >= {"a", "b"}
    assert [value.dtype for value in result.graph.initializers.values()] == [ir.DataType.FLOAT16]
    assert result.proof
    told = float(result.changes[-1].split(": ")[1].split("%")[0]) / 100
    assert told == pytest.approx(share_of_error(result, model, {"x": X}), abs=1e-4)
    assert told > 0


def test_only_what_overflows_stays():
    nodes = "a = MatMul(x, w)  b = Mul(a, k)  c = Mul(b, b)  d = Sqrt(c)  e = Div(d, k)  y = MatMul(e, w)"
    model = with_weights(graph(nodes, *SIGNATURE), w=W, k=np.float32(300))
    result, halves = halved(model, {"x": X})
    assert halves & set("abcde") >= {"a", "e"}
    assert "c" not in halves
    assert "2 nodes kept in float32, as their values overflow" in "\n".join(result.changes)
    assert share_of_error(result, model, {"x": X}) < 0.01


def test_a_sum_along_a_dynamic_axis_does_not_overflow_on_longer_inputs():
    nodes = "a = MatMul(x, w)  b = Abs(a)  c = ReduceSum(b, k)  y = Div(b, c)"
    model = with_weights(graph(nodes, "float[N, 16] x", "float[N, 16] y"), w=W * 20, k=np.int64([0]))
    result, halves = halved(model, {"x": X})
    assert "a" in halves
    assert share_of_error(result, model, {"x": normal(8000, 16)}) < 0.01


def test_only_what_loses_too_much_stays():
    nodes = "a = MatMul(x, w)  r = Relu(a)  [up] b = Add(r, k)  [down] c = Sub(b, k)  d = Tanh(c)  y = MatMul(d, w)"
    model = with_weights(graph(nodes, *SIGNATURE), w=W, k=np.float32(1000))
    result, halves = halved(model)
    assert "2 nodes kept in float32, as they lose too much: up, down" in result.changes
    assert halves >= {"a", "d"}
    assert share_of_error(result, model, {"x": X}) < 0.01


def test_small_scores_are_judged_apart_from_large_boxes():
    nodes = "a = Add(x, k)  s = Sub(a, k)  b = Mul(x, k)  y = Concat<axis = 0>(s, b)"
    model = with_weights(graph(nodes, "float[1, 64] x", "float[2, 64] y"), k=np.float32(200))
    result, _ = halved(model, {"x": normal(1, 64)})
    np.testing.assert_allclose(
        ReferenceEvaluator(ir.to_proto(result)).run(None, {"x": normal(1, 64)})[0][0], normal(1, 64)[0], atol=0.01
    )


def test_a_mask_works_on_rows_that_no_measured_input_masked():
    nodes = "a = MatMul(x, w)  m = Mul(masked, low)  s = Add(a, m)  p = Softmax(s)  y = MatMul(p, w)"
    model = with_weights(graph(nodes, f"{SIGNATURE[0]}, float[8, 1] masked", SIGNATURE[1]), w=W, low=np.float32(-1e30))
    result, halves = halved(model, {"x": X, "masked": np.zeros((8, 1), "f4")})
    assert not halves & set("msp")
    assert share_of_error(result, model, {"x": X, "masked": np.ones((8, 1), "f4")}) < 0.01


def test_a_mask_keeps_its_range_out_of_a_branch():
    branches = "then_branch = t () => (float[8, 1] m1) { m1 = Mul(masked, low) }, "
    branches += "else_branch = e () => (float[8, 1] m2) { m2 = Mul(masked, masked) }"
    nodes = f"a = MatMul(x, w)  m = If(c) <{branches}>  s = Add(a, m)  p = Softmax(s)  y = MatMul(p, w)"
    inputs = f"{SIGNATURE[0]}, float[8, 1] masked, bool c"
    model = with_weights(graph(nodes, inputs, SIGNATURE[1]), w=W, low=np.float32(-1e30))
    feeds = {"x": X, "masked": np.zeros((8, 1), "f4"), "c": np.array(True)}
    result, _ = halved(model, feeds)
    assert share_of_error(result, model, feeds | {"masked": np.ones((8, 1), "f4")}) < 0.01


def test_an_epsilon_still_guards_a_division():
    nodes = "a = Relu(x)  n = Add(a, tiny)  q = Div(a, n)  y = MatMul(q, w)"
    model = with_weights(graph(nodes, *SIGNATURE), w=W, tiny=np.float32(1e-12))
    result, _ = halved(model, {"x": np.abs(X) + 1})
    assert share_of_error(result, model, {"x": X}) < 0.01


def test_positions_work_beyond_those_that_were_measured():
    nodes = "p = Cast<to = 1>(i)  t = Mul(p, f)  s = Sin(t)  y = MatMul(s, w)"
    model = with_weights(graph(nodes, "int64[8, 1] i", SIGNATURE[1]), w=W, f=normal(16))
    result, _ = halved(model, {"i": np.arange(8).reshape(8, 1)})
    assert share_of_error(result, model, {"i": 5000 + np.arange(8).reshape(8, 1)}) < 0.01


def test_bodies_and_functions_are_measured_also_where_the_given_inputs_do_not_go():
    kinds = "float[8, 16] p", "float[8, 16] q"
    otherwise = "b = Mul(a, k)  big = Mul(b, b)  d = Sqrt(big)  e = MatMul(d, w)  q = Neg(e)"
    body = loop("u = local.F(s, w)  t = Tanh(u)", "float[8, 16] s", "float[8, 16] t", results="a")
    nodes = f"{body} {branches('p = Neg(a)', otherwise, *kinds)}"
    after = function("b = MatMul(a, k)", "F (a, k) => (b)")
    model = graph(nodes, f"int64 n, bool c, {SIGNATURE[0]}", SIGNATURE[1], after=after, local=1)
    with_weights(model, w=W, k=np.float32(900))
    result, halves = halved(model, feeds := {"n": np.array(2), "c": np.array(True), "x": X})
    assert halves >= {"u", "e"}
    assert "big" not in halves
    assert share_of_error(result, model, feeds | {"c": np.array(False)}) < 0.01


def test_a_model_that_does_not_run_is_refused():
    model = graph("y = Reshape(x, s)", "float[2, 3] x, int64[2] s", "float[?, ?] y")
    with pytest.raises(onnxferry.RunError, match="--precision must run the model"):
        halved(model, {"x": normal(2, 3), "s": np.int64([5, 5])})


def test_a_row_of_a_halved_table_may_be_rounded():
    model = with_weights(graph("y = Gather(w, x)", "int64[8] x", "float[8, 16] y"), w=W)
    result, _ = halved(model, {"x": np.arange(8)})
    assert result.proof
    assert 0 < share_of_error(result, model, {"x": np.arange(8)}) < 2**-11


def test_the_default_fill_of_a_constant_of_shape_is_halved_too():
    nodes = "a = MatMul(x, w)  s = Shape(x)  z = ConstantOfShape(s)  b = Max(a, z)  y = MatMul(b, w)"
    result, halves = halved(with_weights(graph(nodes, "float[N, 16] x", "float[N, 16] y"), w=W), {"x": X})
    assert halves >= {"z", "b"}
    assert not any("mixed types" in change for change in result.changes)
