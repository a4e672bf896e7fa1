"""An op with only a NumPy kernel runs at any depth. The same model with a standard op in its place is the judge."""

import ml_dtypes
import numpy as np
import pytest

import onnxferry
from onnxferry import OnnxferryError
from onnxferry.io.loading import load_model
from onnxferry.ops import Input, Op, Output
from onnxferry.ops.registry import load_registry
from onnxferry.proof.inputs import feeds_for
from onnxferry.runtime import ort
from onnxferry.runtime.sessions import ort_session
from tests.arrays import assert_same_array
from tests.onnx_models import normal, on_ort, parse


def kernel_op(function):
    op = Op("acme", "Sin", doc="The sine.", inputs=[Input("X", "float")], outputs=[Output("Y", "float")])
    op.kernel(lambda node, x: function(x))
    return op


MODELS = {
    "flat": "g (int64 n, float[2, 3] x) => (float[2, 3] y) { a = Neg(x)  b = acme.Sin(a)  y = Add(b, x) }",
    "loop and if": """g (int64 n, float[2, 3] x) => (float[2, 3] y, float[?, 2, 3] all) <int64 one = {1}> {
        y, all = Loop(n, , x) <body = step (int64 i, bool c, float[2, 3] v) => (bool d, float[2, 3] w, float[2, 3] s) {
            d = Identity(c)
            late = Greater(i, one)
            w = If(late) <then_branch = t () => (float[2, 3] p) { p = acme.Sin(v) },
                          else_branch = e () => (float[2, 3] q) { q = Add(v, x) }>
            s = acme.Sin(w)
        }>
    }""",
    "scan": """g (int64 n, float[2, 3] x) => (float[3] y, float[3, 2] all) <float[3] zero = {0, 0, 0}> {
        y, all = Scan(zero, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = step (float[3] v, float[3] row) => (float[3] w, float[3] s) { w = Add(v, row)  s = acme.Sin(w) }>
    }""",
    "sequence": """g (int64 n, float[2, 3] x) => (seq(float[?, 3]) y) {
        rows = SplitToSequence(x)
        y = SequenceMap(rows) <body = each (float[?, 3] v) => (float[?, 3] w) { w = acme.Sin(v) }>
    }""",
    "function": """g (int64 n, float[2, 3] x) => (float[2, 3] y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["": 17, "acme": 1]>
        Twice (p) => (r) { q = acme.Sin(p)  r = acme.Sin(q) }""",
}


@pytest.mark.parametrize("runtime", ["ort", "reference"])
@pytest.mark.parametrize("count", [0, 4])
@pytest.mark.parametrize("name", MODELS)
def test_a_kernel_runs_at_any_depth(name, count, runtime):
    feeds = {"n": np.array(count), "x": normal(2, 3)}
    got = onnxferry.run(parse(MODELS[name], acme=1, local=1), feeds, runtime=runtime, ops=kernel_op(np.sin))
    expected = on_ort(parse(MODELS[name].replace("acme.Sin", "Sin"), acme=1, local=1), feeds)
    for have, want in zip(got.values(), expected, strict=True):
        assert_same_array(have, want, atol=1e-6)


def test_the_other_nodes_stay_on_onnx_runtime(monkeypatch):
    loaded, load = [], ort.exact_session
    monkeypatch.setattr(ort, "exact_session", lambda model: loaded.extend(model.graph) or load(model))
    # In this process, since a patch does not reach the worker.
    model = load_model(parse(MODELS["flat"], acme=1))
    with ort_session(model, load_registry(kernel_op(np.sin))) as session:
        session(feeds_for(model, None))
    assert [node.op_type for node in loaded] == ["Neg", "Add"]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.astype(float), "gives double, but it must be float"),
        (lambda x: np.sin(x, out=x), "read-only"),
        (lambda x: None, "does not give it"),
    ],
)
def test_a_faulty_kernel_is_named_with_its_node(function, cause):
    with pytest.raises(OnnxferryError, match=rf"Sin#1 \(acme::Sin\): .*{cause}"):
        onnxferry.run(parse(MODELS["flat"], acme=1), ops=kernel_op(function))


def test_an_op_without_a_body_cannot_be_rewritten():
    with pytest.raises(OnnxferryError, match="no body"):
        onnxferry.adapt(parse(MODELS["flat"], acme=1), "onnx", ops=kernel_op(np.sin))


def test_types_that_numpy_lacks_pass_in_and_out():
    model = parse("g (bfloat16[1, 2] x) => (bfloat16[2, 1] y) { y = Transpose(x) }")
    y = onnxferry.run(model, {"x": np.array([[1.5, -3e30]], ml_dtypes.bfloat16)})["y"]
    assert y.dtype == ml_dtypes.bfloat16
    assert y.tolist() == np.array([[1.5], [-3e30]], ml_dtypes.bfloat16).tolist()
