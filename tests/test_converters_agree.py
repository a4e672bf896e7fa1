"""What one converter takes from the front end, the others take too."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import onnxferry
from onnxferry.ops import Input, Op, Output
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
DEFAULT_CONDITION = """g (float[1,1,2,2] x, bool yes) => (float[1,1,2,2] y)
    <bool yes = {1}, float[1,5] rois = {0, 0, 0, 1, 1}> {
    y = If(yes) <then_branch = a () => (float[1,1,2,2] r) { r = Relu(x) },
                 else_branch = b () => (float[1,1,2,2] p) { p = MaxRoiPool<pooled_shape=[2, 2]>(x, rois) }> }"""
VECTOR_CONDITION = """g (float[2] x) => (float[2,1] y) <int64 trips = {2}, bool[1] yes = {1}> {
    y = Loop(trips, yes) <body = b (int64 i, bool[1] going) => (bool[1] next, float[1] row) {
        next = Identity(going) flag = Cast<to=1>(going) both = Concat<axis=0>(x, flag)
        row = ReduceSum(both) }> }"""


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


@pytest.mark.parametrize("runtime", ["torch", "tensorflow", "reference"])
def test_a_stack_of_nothing_has_the_declared_sizes(runtime):
    model = parsed("""g (int64 trips, float[n] x) => (float[?,?] y) {
        y = Loop(trips, "") <body = b (int64 i, bool going) => (bool next, float[3] row) {
            next = Identity(going) row = Relu(x) }> }""")
    feeds = {"trips": np.array(0), "x": np.ones(3, np.float32)}
    assert onnxferry.run(model, feeds, runtime=runtime)["y"].shape == by_onnx_runtime(model, feeds).shape == (0, 3)


def test_a_module_checks_the_rank_that_it_was_written_for(tmp_path):
    with pytest.raises(ValueError, match="1 axes where the model declares 2"):
        written(parsed(DECLARED_RANK), tmp_path / "out")[0](torch.ones(1, 1, 3))


@pytest.mark.parametrize("runtime", ["torch", "tensorflow"])
@pytest.mark.parametrize("opset", [21, 23])
def test_halves_are_quantized_as_onnx_runtime_does(opset, runtime):
    model = parsed("g (float16[n] x, float16 scale) => (uint8[n] y) { y = QuantizeLinear(x, scale) }")
    model.opset_import[0].version = opset
    feeds = {"x": np.linspace(0, 25, 2000).astype(np.float16), "scale": np.array(0.1, np.float16)}
    np.testing.assert_array_equal(onnxferry.run(model, feeds, runtime=runtime)["y"], by_onnx_runtime(model, feeds))


@pytest.mark.parametrize("convert", [onnxferry.to_lbann, onnxferry.to_torch, onnxferry.to_tflite])
def test_a_default_decides_a_branch(convert, tmp_path):
    assert convert(parsed(DEFAULT_CONDITION), tmp_path / "out.tflite").proof.largest_difference == 0


@pytest.mark.parametrize("runtime", ["torch", "tensorflow", "reference"])
def test_a_body_gets_its_condition_as_it_declares_it(runtime):
    got = onnxferry.run(parsed(VECTOR_CONDITION), {"x": np.float32([1, 2])}, runtime=runtime)["y"]
    assert got.tolist() == [[4], [4]]


def test_an_unrolled_body_gets_its_condition_as_it_declares_it():
    model = parsed("""g (float[2] x) => (float[4] y) <int64 trips = {2}, bool[1] yes = {1}> {
        y = Loop(trips, yes, x) <body = b (int64 i, bool[1] going, float[?] state) => (bool[1] next, float[?] more) {
            next = Identity(going) flag = Cast<to=1>(going) more = Concat<axis=0>(state, flag) }> }""")
    adapted = onnxferry.adapt(model, "tensorrt")
    assert onnxferry.run(adapted, {"x": np.float32([5, 6])})["y"].tolist() == [5, 6, 1, 1]


def test_a_sum_of_uint64_wraps_in_pytorch():
    model = parsed("g (uint64[2] x) => (uint64[1] y) { y = ReduceSum(x) }")
    assert onnxferry.run(model, {"x": np.uint64([2**63, 2**63 + 5])}, runtime="torch")["y"].tolist() == [5]


@pytest.mark.parametrize("size", [-1, 2.5, "2"])
@pytest.mark.parametrize("call", [onnxferry.run, onnxferry.check, functools.partial(onnxferry.adapt, target="onnx")])
def test_a_size_is_a_whole_number(call, size):
    model = parsed("g (float[n,3] x) => (float[n,3] y) { y = Relu(x) }")
    with pytest.raises(onnxferry.UsageError, match="whole number from 0"):
        call(model, shape={"x": (size, 3)})


def test_a_comparison_ignores_no_keyword_that_contradicts_another():
    model, inputs = parsed("g (float[n] x) => (float[n] y) { y = Relu(x) }"), {"x": np.float32([1, 2])}
    with pytest.raises(onnxferry.UsageError, match="the size 5, but --inputs has 2"):
        onnxferry.adapt(model, "onnx", inputs=inputs, dims={"n": 5})
    with pytest.raises(onnxferry.UsageError, match="--expect is for the comparison"):
        onnxferry.adapt(model, "onnx", inputs=inputs, expect={"y": inputs["x"]}, compare=False)


def test_a_gelu_in_halves_is_one_op_of_litert(tmp_path):
    model = parsed("""g (float[4] x) => (float[4] y) <float r = {1.4142135}, float one = {1}, float half = {0.5}> {
        h = Cast<to=10>(x) root = Cast<to=10>(r) o = Cast<to=10>(one) f = Cast<to=10>(half)
        a = Div(h, root) b = Erf(a) c = Add(b, o) d = Mul(h, c) e = Mul(d, f) y = Cast<to=1>(e) }""")
    assert onnxferry.to_tflite(model, tmp_path / "out.tflite").operators["GELU"] == 1


@pytest.mark.parametrize("runtime", ["torch", "tensorflow", "reference"])
def test_gemm_transposes_the_last_two_axes(runtime):
    model = parsed("g (float[3,3,3] a, float[3,2] b) => (float[3,3,2] y) { y = Gemm<transA=1>(a, b) }")
    model.opset_import[0].version = 29
    a, b = np.arange(27, dtype=np.float32).reshape(3, 3, 3), np.ones((3, 2), np.float32)
    np.testing.assert_array_equal(onnxferry.run(model, {"a": a, "b": b}, runtime=runtime)["y"], a.swapaxes(1, 2) @ b)


@pytest.mark.parametrize("runtime", ["torch", "tensorflow", "tflite"])
def test_a_range_counts_its_steps_without_rounding(runtime):
    model = parsed("g (float start, float end) => (float[?] y) <float step = {0.25}> { y = Range(start, end, step) }")
    feeds = {"start": np.array(0.1, np.float32), "end": np.array(1.1, np.float32)}
    assert len(onnxferry.run(model, feeds, runtime=runtime)["y"]) == len(by_onnx_runtime(model, feeds)) == 5


def test_litert_counts_down_from_a_size(tmp_path):
    model = parsed("""g (float[n] x) => (float[?] y) <float step = {-1}> {
        size = Size(x) start = Cast<to=1>(size) y = Range(start, step, step) }""")
    assert onnxferry.to_tflite(model, tmp_path / "out.tflite").proof.verdict == "match"


@pytest.mark.parametrize("runtime", ["torch", "tensorflow"])
def test_empty_axes_squeeze_all_as_in_onnx_runtimes_kernel(runtime):
    model = parsed("g (float[2,1,3] x) => (float[2,3] y) <int64[0] none = {}> { y = Squeeze(x, none) }")
    assert onnxferry.run(model, {"x": np.ones((2, 1, 3), np.float32)}, runtime=runtime)["y"].shape == (2, 3)


@pytest.mark.parametrize(("op", "limit"), [("ReduceMax", -128), ("ReduceMin", 127)])
def test_the_extreme_of_nothing_is_the_limit_of_its_own_type_in_litert(op, limit, tmp_path):
    model = parsed(f"g (int8[2,n] x) => (int8[2,1] y) <int64[1] last = {{1}}> {{ y = {op}(x, last) }}")
    inputs, expect = {"x": np.ones((2, 0), np.int8)}, {"y": np.full((2, 1), limit, np.int8)}
    assert onnxferry.to_tflite(model, tmp_path / "out.tflite", inputs=inputs, expect=expect).proof.verdict == "match"


def test_a_rewritten_weight_is_stored_once(tmp_path):
    model = parsed("""g (int8[2,64] a, int8[2,64] b) => (int32[2,64] y, int32[2,64] z) {
        y = MatMulInteger(a, w) z = MatMulInteger(b, w) }""")
    weight = np.random.default_rng(0).integers(-9, 9, (64, 64), np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnxferry.adapt(model, "tensorrt", out=tmp_path / "out.onnx")
    assert [tensor.dims for tensor in onnx.load(tmp_path / "out.onnx").graph.initializer].count([64, 64]) == 1


RANDOM = "g (float[4] x) => (float[4] y, float[4] z) { r = RandomUniformLike(x) y = Add(x, r) z = Neg(x) }"


def test_two_runs_are_compared_without_their_random_outputs(caplog):
    outputs = onnxferry.run(parsed(RANDOM), compare="reference")
    assert (outputs.matches, "y is random" in caplog.text) == ({}, True)
    traced = onnxferry.trace(parsed(RANDOM), compare="reference")
    assert (traced.stop, "y is random" in traced.agreement) == (None, True)
    with pytest.raises(onnxferry.MismatchError):
        onnxferry.run(parsed(RANDOM), expect={"y": np.full(4, 99, np.float32)})


def test_a_constant_output_of_nan_is_no_proof():
    model = parsed("g (float[2] x) => (float[2] y, float[2] z) <float[2] k = {-1, -2}> { y = Sqrt(k) z = Neg(x) }")
    assert onnxferry.adapt(model, "onnx", opset=18).proof.verdict == "partly compared"


@pytest.mark.parametrize("axis", ["", "<axis=1>"])
def test_a_default_is_that_of_the_models_opset(axis):
    model = parsed(f"g (float[2,t,4] x) => (float[2,t,4] y) {{ y = Hardmax{axis}(x) }}")
    model.opset_import[0].version = 11
    assert "restriction" in [finding.code for finding in onnxferry.check(model, "tensorrt").findings]


def test_the_blocks_of_a_vector_lie_along_its_only_axis():
    model = parsed("""g (uint8[4] x) => (float[4] y) <float[2] scale = {1, 10}, uint8[2] zero = {3, 4}> {
        y = DequantizeLinear<block_size=2>(x, scale, zero) }""")
    adapted = onnxferry.adapt(model, "tensorrt", compare=False)
    assert onnxferry.run(adapted, {"x": np.uint8([5, 6, 7, 8])})["y"].tolist() == [2, 3, 30, 40]


@pytest.mark.parametrize("convert", [onnxferry.to_lbann, onnxferry.to_torch, onnxferry.to_tensorflow])
def test_the_standards_opset_is_never_guessed(convert, tmp_path):
    model = parsed("g (float[1,2,2] x) => (float[1,2,2] y) { y = Softmax(x) }")
    model.opset_import[0].domain = "other"
    with pytest.raises(onnxferry.OnnxferryError, match="no opset is imported"):
        convert(model, tmp_path / "out")
    with pytest.raises(onnxferry.InputError, match="no opset is imported"):
        onnxferry.run(model, runtime="reference")


def scaling(name, version, factor):
    op = Op("com.x", name, inputs=[Input("X", "float")], outputs=[Output("Y", "float")], version=version, doc="Scales.")
    op.body(lambda b, node, x: b.Mul(x, factor))
    op.kernel(lambda node, x: x * factor)
    return op


def test_a_domain_that_is_not_imported_has_its_only_version_or_none():
    ops, feeds = [scaling("B", 2, 3), scaling("C", 1, 10), scaling("C", 2, 100)], {"x": np.float32([1, 2])}
    model = parsed("g (float[2] x) => (float[2] y) { y = com.x.B(x) }")
    assert onnxferry.run(onnxferry.adapt(model, "onnx", ops=ops), feeds)["y"].tolist() == [3, 6]
    model.graph.node[0].op_type = "C"
    for runtime in ("ort", "reference"):
        with pytest.raises(onnxferry.InputError, match=r"no opset is imported for com\.x"):
            onnxferry.run(model, feeds, ops=ops, runtime=runtime)


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
@pytest.mark.parametrize(
    ("op", "reduce"),
    [
        ("ReduceSum", np.sum),
        ("ReduceL1", np.sum),
        ("ReduceProd", np.prod),
        ("ReduceSumSquare", lambda x, **how: np.sum(x * x, **how)),
    ],
)
@pytest.mark.parametrize("columns", [0, 3])
def test_adapted_totals_of_integers_are_exact_and_wrap(op, reduce, dtype, columns):
    model = parsed(f"g ({dtype}[2,n,2] x) => ({dtype}[1,1,2] y) <int64[2] axes = {{-2, 0}}> {{ y = {op}(x, axes) }}")
    x = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (2, columns, 2), dtype) | 1
    got = onnxferry.run(onnxferry.adapt(model, "ort-cpu", compare=False), {"x": x})["y"]
    np.testing.assert_array_equal(got, reduce(x, axis=(0, 1), dtype=dtype, keepdims=True), strict=True)


def test_empty_axes_leave_a_shape_without_ones_known(tmp_path):
    model = parsed("g (float[2,3] x) => (float[2,3] y) <int64[0] none = {}> { s = Squeeze(x, none) y = Relu(s) }")
    assert onnxferry.to_lbann(model, tmp_path / "out").proof.verdict == "match"


def test_the_shape_of_a_custom_op_does_not_follow_from_a_default():
    model = parsed("""g (float[2] x, float[n] w, int64[2] p) => (int64[1] z, float[n] v) <int64[2] p = {1, 1}> {
        y = com.microsoft.Pad(x, p) z = Shape(y) v = Relu(w) }""")
    model.opset_import.add(domain="com.microsoft", version=1)
    feeds = {"x": np.ones(2, np.float32), "w": np.ones(3, np.float32), "p": np.array([2, 2])}
    assert onnxferry.run(onnxferry.adapt(model, "ort-cpu", pin={"n": 3}), feeds)["z"].tolist() == [6]


def test_a_function_keeps_no_other_version_of_a_custom_domain(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "com.x": 1, "local": 1]>
        g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["com.x": 2]> F (a) => (b) { b = com.x.C(a) }""")
    ops = [scaling("C", 1, 10), scaling("C", 2, 100)]
    with pytest.raises(onnxferry.OnnxferryError, match=r"has version 2 of com\.x"):
        onnxferry.adapt(model, "onnx", ops=ops)
    assert not onnxferry.check(model, "torch", ops=ops)
    onnxferry.view(model, out=tmp_path / "page.html")


def test_a_body_has_constants_of_text():
    op = Op("com.x", "End", inputs=[Input("X", "string")], outputs=[Output("Y", "string")], doc="Appends.")
    op.body(lambda b, node, x: b.Concat(x, np.array(["end"], object), axis=0))
    model = parsed("g (string[1] x) => (string[2] y) { y = com.x.End(x) }")
    model.opset_import.add(domain="com.x", version=1)
    assert onnxferry.run(onnxferry.adapt(model, "onnx", ops=[op]), {"x": ["a"]})["y"].tolist() == ["a", "end"]


def test_a_pattern_that_names_a_node_twice_needs_the_same_one():
    model = parsed("""g (float[3,4] x) => (float[3,4] y) <int64[1] down = {0}, int64[1] along = {1}> {
        a = ReduceMax(x, down) b = ReduceMax(x, along) first = Sub(x, a) second = Sub(x, b)
        e = Exp(second) total = ReduceSum(e, along) log = Log(total) y = Sub(first, log) }""")
    feeds = {"x": np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)}
    got = onnxferry.run(model, feeds, runtime="torch")["y"]
    np.testing.assert_allclose(got, by_onnx_runtime(model, feeds), atol=1e-5)


@pytest.mark.parametrize("opset", [10, 21])
def test_a_weight_of_the_other_sign_is_stored_once(opset, tmp_path):
    model = parsed("""g (int8[2,8] a, int8[2,8] b) => (uint8[2,8] y, uint8[2,8] z)
        <float s = {0.5}, int8 signed = {1}, uint8 unsigned = {100}> {
        y = QLinearMatMul(a, s, signed, w, s, signed, s, unsigned)
        z = QLinearMatMul(b, s, signed, w, s, signed, s, unsigned) }""")
    model.opset_import[0].version = opset
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(8, dtype=np.int8) + 1, "w"))
    adapted = onnxferry.adapt(model, "ort-cpu", out=tmp_path / "out.onnx", compare=False)
    assert [tensor.dims for tensor in onnx.load(tmp_path / "out.onnx").graph.initializer].count([8, 8]) == 1
    x = np.arange(-7, 9, dtype=np.int8).reshape(2, 8) * 2 + 1
    np.testing.assert_array_equal(onnxferry.run(adapted, {"a": x, "b": x})["z"], (x - 1) // 2 + 100)


def test_empty_sizes_leave_a_resize_to_its_scales():
    model = parsed("""g (float[1,1,2,2] x) => (float[1,1,4,4] y) <float[2] scales = {2, 2}, int64[0] none = {}> {
        y = Resize<axes=[2, 3]>(x, "", scales, none) }""")
    x = np.arange(4, dtype=np.float32).reshape(1, 1, 2, 2)
    got = onnxferry.run(onnxferry.adapt(model, "onnx", opset=17, compare=False), {"x": x})["y"]
    np.testing.assert_array_equal(got, x.repeat(2, 2).repeat(2, 3))
