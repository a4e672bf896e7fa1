"""What one converter takes from the front end, the others take too."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import onnxferry
from tests.torch.support import written

DEAD = {
    "an unused node": "y = Relu(x) unused = MaxRoiPool<pooled_shape=[1, 1]>(x, rois)",
    "a branch that is never taken": """yes = Constant<value=bool {1}>()
        y = If(yes) <then_branch = a () => (float[1,1,2,2] r) { r = Relu(x) },
                     else_branch = b () => (float[1,1,2,2] p) { p = MaxRoiPool<pooled_shape=[2, 2]>(x, rois) }>""",
}
DECLARED_RANK = """g (float[n,1,3] x) => (float[n,3] y)
    <float[3] s = {1, 2, 3}, float[3] b = {3, 1, 2}, float[n,3] flat>
    { flat = Squeeze(x) y = BatchNormalization(flat, s, b, b, s) }"""
NO_TRIPS = """g (int64 trips, float[n,1,3] x) => (float[?,2,3] y) {
    y = Loop(trips, "") <body = b (int64 i, bool going) => (bool next, float[2,3] row) {
        next = Identity(going) row = Squeeze(x) }> }"""


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')


def by_onnx_runtime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


@pytest.mark.parametrize("convert", [onnxferry.to_lbann, onnxferry.to_torch, onnxferry.to_tensorflow])
@pytest.mark.parametrize("body", DEAD.values(), ids=DEAD)
def test_a_node_that_never_counts_needs_no_converter(body, convert, tmp_path):
    model = parsed(f"g (float[1,1,2,2] x) => (float[1,1,2,2] y) <float[1,5] rois = {{0, 0, 0, 1, 1}}> {{ {body} }}")
    assert convert(model, tmp_path / "out", require_proof=True).proof.outputs[0].largest_difference == 0


@pytest.mark.parametrize("runtime", ["torch", "tensorflow"])
@pytest.mark.parametrize(
    ("text", "more"), [(DECLARED_RANK, {}), (NO_TRIPS, {"trips": np.array(0)})], ids=["rank", "stack"]
)
def test_a_declared_shape_serves_where_none_follows(text, more, runtime):
    model, feeds = parsed(text), {"x": np.arange(6, dtype=np.float32).reshape(2, 1, 3), **more}
    got = onnxferry.run(model, feeds, runtime=runtime)["y"]
    np.testing.assert_allclose(got, by_onnx_runtime(model, feeds), atol=1e-5, strict=True)


def test_a_module_checks_the_rank_that_it_was_written_for(tmp_path):
    with pytest.raises(ValueError, match="1 axes where the model declares 2"):
        written(parsed(DECLARED_RANK), tmp_path / "out")[0](torch.ones(1, 1, 3))


@pytest.mark.parametrize("runtime", ["torch", "tensorflow"])
def test_halves_are_quantized_as_onnx_runtime_does(runtime):
    model = parsed("g (float16[n] x, float16 scale) => (uint8[n] y) { y = QuantizeLinear(x, scale) }")
    feeds = {"x": np.linspace(0, 25, 2000).astype(np.float16), "scale": np.array(0.1, np.float16)}
    np.testing.assert_array_equal(onnxferry.run(model, feeds, runtime=runtime)["y"], by_onnx_runtime(model, feeds))
