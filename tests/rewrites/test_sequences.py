"""Sequences and Ifs for TensorRT. Expected values come from ONNX Runtime on the model as it came."""

import numpy as np
import onnx
import pytest

import onnxferry
from onnxferry import OnnxferryError
from onnxferry.data import flatten, unflatten
from tests.checks.support import adapted, branches, graph, loop, op_types
from tests.onnx_models import CASES, normal, on_ort

HELD = "int64 zero = {0}, int64 two = {2}, int64 last = {-1}, int64[2] sizes = {1, 2}"
LIST = {"taken": "seq(float) s", "given": "seq(float) t", "start": "e", "results": "l"}
STEP = "f = Cast<to = 1>(i)  v = Mul(x, f)"
INNER = """t = Loop(two, "", s) <body = c (int64 j, bool go, seq(float) u) => (bool more, seq(float) w) {
    more = Identity(go)  h = Cast<to = 1>(j)  k = Add(v, h)  w = SequenceInsert(u, k) }>"""


def gathered(step, how, start="SequenceEmpty()"):
    return f"e = {start}  {loop(f'{STEP} {step}', **LIST)}  r = ConcatFromSequence<{how}>(l)"


MODELS = {
    "edited": "a = Neg(x)  b = Abs(x)  s = SequenceConstruct(x, a)  t = SequenceInsert(s, b, last)  "
    "u = SequenceErase(t, zero)  r = ConcatFromSequence<axis = -1, new_axis = 1>(u)",
    "chosen at run time": "a = Neg(x)  s = SequenceConstruct(x, a, x, a)  r = SequenceAt(s, n)",
    "split by sizes": "s = SplitToSequence<axis = 1>(x, sizes)  r = SequenceAt(s, last)",
    "split with a rest": "s = SplitToSequence<axis = -1>(x, two)  r = SequenceAt(s, last)",
    "unbound": "s = SplitToSequence<axis = 1, keepdims = 0>(x)  r = ConcatFromSequence<axis = 0>(s)",
    "split on an open size": "s = SplitToSequence(x)  r = SequenceAt(s, last)",
    "counted": "s = SplitToSequence(x)  t = SequenceInsert(s, x)  m = SequenceLength(t)  r = Cast<to = 1>(m)",
    "mapped": "s = SplitToSequence<axis = 1>(x)  t = SequenceMap(s, x) <body = m (float[N, 1] a, float[N, 3] b) "
    "=> (float[N, 3] p) { p = Add(a, b) }>  r = ConcatFromSequence<axis = 0>(t)",
    "through an If": "c = Greater(n, zero)  a = Neg(x)  "
    + branches("p = SequenceConstruct(x, a)", "q = SequenceConstruct(a, a)", "p", "q").replace(" y =", " l =")
    + "  r = SequenceAt(l, zero)",
    "stacked": gathered("t = SequenceInsert(s, v)", "axis = 1, new_axis = 1"),
    "joined after a start": gathered("t = SequenceInsert(s, v)", "axis = 1", "SequenceConstruct(x)"),
    "twice an iteration": gathered("u = SequenceInsert(s, v)  t = SequenceInsert(u, x)", "axis = 0"),
    "nested loops": gathered(INNER, "axis = 0, new_axis = 1"),
}


def model_of(nodes, opset=17):
    """Its outputs are the result's elements and its shape."""
    tail = "flat = Constant<value = int64[1] {-1}>()  y = Reshape(r, flat)  z = Shape(r)"
    return graph(f"{nodes}  {tail}", "int64 n, float[N, 3] x", "float[?] y, int64[?] z", HELD, opset)


@pytest.mark.parametrize(("name", "opset"), [*((name, 17) for name in MODELS), ("edited", 11), ("split by sizes", 11)])
def test_sequences_become_tensors(name, opset, tmp_path):
    model, feeds = model_of(MODELS[name], opset), {"n": np.array(3), "x": normal(2, 3)}
    result = adapted(model, "tensorrt", tmp_path, compare=False)
    assert not [op for op in op_types(result.graph) if "Sequence" in op]
    for got, expected in zip(on_ort(result, feeds), on_ort(model, feeds), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "step",
    [
        "t = SequenceInsert(s, x, zero)",
        "one = Constant<value_ints = [1]>()  j = Add(i, one)  v = Slice(x, one, j)  t = SequenceInsert(s, v)",
    ],
    ids=["prepends", "shapes vary"],
)
def test_what_a_loop_cannot_stack_remains(step):
    model = model_of(f"e = SequenceEmpty()  {loop(step, **LIST)}  r = ConcatFromSequence<axis = 0>(l)")
    with pytest.raises(OnnxferryError, match=r"(?s)What remains.*SequenceInsert \(1 node, at loop/body/"):
        onnxferry.adapt(model, "tensorrt")


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("sequence/torch_append_and_stack", {}),
        ("sequence/sequence_map", None),
        ("control/torch_squeeze_if", {"channels": 1}),
    ],
)
def test_recorded_models(name, pins, tmp_path):
    inputs, expected = unflatten(np.load(CASES / name / "inputs.npz")), np.load(CASES / name / "expected.npz")
    lengths = {key: len(data) for key, data in inputs.items() if isinstance(data, list)}
    result = adapted(CASES / name / "model.onnx", "tensorrt", tmp_path, pin=pins or lengths, inputs=inputs)
    assert "If" not in op_types(result.graph)
    assert sorted(value.name for value in result.graph.output) == sorted(expected)
    for value, got in zip(result.graph.output, on_ort(result, flatten(inputs)), strict=True):
        np.testing.assert_allclose(got, expected[value.name], atol=1e-5)


def test_a_loop_over_a_ragged_input_is_unrolled(tmp_path):
    case = CASES / "sequence/torch_list_input"
    inputs = dict(np.load(case / "inputs.npz"))
    with pytest.raises(OnnxferryError, match="--pin items=N"):
        onnxferry.adapt(case / "model.onnx", "tensorrt")
    result = adapted(case / "model.onnx", "tensorrt", tmp_path, pin={"items": len(inputs)})
    np.testing.assert_allclose(on_ort(result, inputs)[0], np.load(case / "expected.npz")["y"], atol=1e-5)


def test_a_list_of_static_length_that_a_loop_edits(tmp_path):
    step = "a = SequenceAt(s, zero)  b = Add(a, x)  u = SequenceErase(s, zero)  t = SequenceInsert(u, b)"
    model = model_of(
        f"m = Neg(x)  e = SequenceConstruct(x, m)  {loop(step, **LIST)}  r = ConcatFromSequence<axis = 0>(l)"
    )
    feeds = {"n": np.array(3), "x": normal(2, 3)}
    np.testing.assert_array_equal(on_ort(adapted(model, "tensorrt", tmp_path), feeds)[0], on_ort(model, feeds)[0])


def test_an_if_on_an_open_size_remains_and_says_how_to_fold_it():
    with pytest.raises(OnnxferryError, match=r"same rank.*--pin"):
        onnxferry.adapt(CASES / "control/torch_squeeze_if/model.onnx", "tensorrt")


def test_a_target_with_sequences_keeps_them(tmp_path):
    model = onnx.load(CASES / "sequence/torch_append_and_stack/model.onnx")
    assert op_types(adapted(model, "ort-cpu", tmp_path).graph) == op_types(model.graph)


def test_a_sequence_input_pinned_to_no_tensors(tmp_path):
    nodes = "s = SequenceInsert(items, x)  y = ConcatFromSequence<axis = 0>(s)"
    result = adapted(graph(nodes, "seq(float[2, 3]) items, float[2, 3] x"), "tensorrt", tmp_path, pin={"items": 0})
    np.testing.assert_array_equal(on_ort(result, {"x": normal(2, 3)})[0], normal(2, 3))
