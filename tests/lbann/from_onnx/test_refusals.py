import contextlib
import random
import re
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxferry
from onnxferry.converter_table import NEWEST_OPSETS
from onnxferry.graph import scopes
from onnxferry.io.loading import load_model
from onnxferry.lbann.from_onnx.support import unsupported
from onnxferry.ops.registry import load_registry
from tests.checks.support import graph
from tests.lbann.from_onnx.cases import CASES
from tests.lbann.from_onnx.support import DATA, model_of

LOOP = """Loop<body=b (int64 i, bool c, float[N,4] v) => (bool d, float[N,4] w) { d = Identity(c) w = Neg(v) }>"""
BRANCHES = "If<then_branch=a () => (float[N,4] t) { t = Tanh(x) }, else_branch=b () => (float[N,4] e) { e = Neg(x) }>"
MIXES = "mixes the samples"


def faults_of(model):
    faults = unsupported(load_model(model), load_registry())
    return {fault.place and fault.place.name: f"{fault.message} {fault.fix}".strip() for fault in faults}


@pytest.mark.parametrize("batch", ["N", "4"])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Softmax<axis=0>(x)", MIXES),
        ("y = ReduceSum(x)", MIXES),
        ("y = Concat<axis=0>(x, x)", MIXES),
        ("y = Gather(x, zero)", MIXES),
        ("a = Cast<to=7>(x); y = GatherElements(x, a)", MIXES),
        ("a = Unsqueeze(one, zero); y = GatherElements<axis=1>(x, a)", MIXES),
        ("y = Slice(x, zero, one, zero)", MIXES),
        ("y = Tile(x, twice)", MIXES),
        ("y = Pad(x, pads)", MIXES),
        ("y = Gemm<transB=1>(x, x)", MIXES),
        ("y = Gemm<transA=1>(x, x)", MIXES),
        ("a = Transpose(x); y = Reshape(a, rows)", MIXES),
        ("a = Unsqueeze(x, zero); b = Unsqueeze(x, one); y = Add(a, b)", MIXES),
        ("y, m, v = BatchNormalization<training_mode=1>(x, w, w, w, w)", MIXES),
        ("y = Celu<alpha=0.0>(x)", "divides"),
        ("y = NonZero(x)", "depends on the data"),
        ("a = ArgMax<axis=1, keepdims=0>(x); y = Gather<axis=1>(x, a)", "needs a constant"),
        ("y, i = TopK(x, one)", "no form"),
        ("a = Cast<to=2>(x); y = Add(a, a)", "wraps around"),
        ("y = Cast<to=8>(x)", "real numbers"),
        ("y = com.microsoft.Unheard(x)", "--ops FILE.py"),
        ("y = MatMul(x, twice)", "not valid"),
    ],
)
def test_the_node_and_the_cause_are_named(batch, body, cause):
    constants = {"zero": [0], "one": [1], "twice": [2, 1], "pads": [1, 0, 0, 0], "rows": [-1, 4, 1], "w": (4,)}
    if (batch, body) == ("4", "a = Transpose(x); y = Reshape(a, rows)"):
        constants["rows"] = [2, 2, 2, 2]
    model = model_of(f"[{batch},4] x", body, **constants)
    faults = faults_of(model)
    assert list(faults) == [model.graph.node[-1].name]
    assert cause in faults[model.graph.node[-1].name]


def test_a_constant_that_differs_between_samples_is_refused():
    assert (
        "treats the samples of a batch differently" in faults_of(model_of("[3,4] x", "y = Add(x, w)", w=(3, 4)))["add0"]
    )


@pytest.mark.parametrize(("step", "faults"), [(1, 0), (2, 1), (10**6, 1)])
def test_a_slice_of_a_huge_axis_takes_no_memory(step, faults):
    model = model_of("[N,2000000000] x", "y = Slice(x, one, end, one, step)", one=[1], end=[2**62], step=[step])
    tracemalloc.start()
    try:
        assert len(faults_of(model)) == faults
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_the_batch_size_is_no_number():
    body = """n = Shape<end=1>(x); f = Cast<to=1>(n); y = Div(x, f);
    m = Min(n, two); s = Concat<axis=0>(m, rest); y2 = Reshape(x, s)"""
    faults = faults_of(model_of("[N,4] x", body, two=[2], rest=[-1]))
    assert faults == dict.fromkeys(
        ["div2", "reshape5"], "it computes with the batch size, which one sample does not know."
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Identity(b)", "place in the batch"),
        ("y = Cast<to=1>(b)", "place in the batch"),
        ("y = Mul(b, b)", "place in the batch"),
        ("y = Gather(table, b)", "other rows"),
        ("i = Add(b, one); y = Gather(x, i)", MIXES),
        ("i = Sub(b, one); y = GatherND(x, i)", MIXES),
        ("i = Concat<axis=1>(b, b); y = GatherND(x, i)", MIXES),
        ("i = Add(b, z); y = Gather(x, i)", MIXES),
        ("f = Reshape(x, column); y = Gather(f, b)", MIXES),
    ],
)
def test_a_samples_number_serves_only_to_pick_its_own_entries(body, cause):
    numbers = "s = Shape<end=1>(x); n = Squeeze(s); r = Range(zero, n, one); b = Reshape(r, column);"
    model = model_of("[N,4] x; int64[N,1] z", numbers + body, zero=0, one=1, column=[-1, 1], table=(9, 2))
    (found,) = faults_of(model).values()
    assert cause in found


def test_an_input_that_is_too_large_is_named(tmp_path):
    with pytest.raises(onnxferry.UnsupportedError, match=r"input 'tokens': .*2,147,483,647"):
        onnxferry.to_lbann(model_of("[N,S] tokens", "y = Relu(tokens)"), tmp_path, dims={"S": 2**31})


def test_everything_is_listed_at_once_and_nothing_is_written(tmp_path):
    body = f"""a = {LOOP}(n, , x); m = ReduceMean(a, zero); c = Sub(a, m); d = Softmax<axis=0>(c);
    e = ReduceSum<keepdims=0>(d); f = Less(e, k); g = {BRANCHES}(f); y = NonZero(g)"""
    with pytest.raises(onnxferry.OnnxferryError) as refusal:
        onnxferry.to_lbann(model_of("[N,4] x", body, n=3, zero=[0], k=1.0), tmp_path / "out")
    named = re.findall(r"node, at (\w+)\)", str(refusal.value))
    assert named == ["loop0", "reducemean1", "softmax3", "reducesum4", "nonzero7"]
    assert not list(tmp_path.iterdir())


def test_a_branch_on_the_data_is_refused():
    model = model_of("[1,4] x", f"m = ReduceSum<keepdims=0>(x); c = Less(m, k); y = {BRANCHES}(c)", k=0.0)
    assert "no branches" in faults_of(model)["if2"]


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ("[N,length] x", "Add --dim length=N"),
        ("[N,?] x", "Add --shape x="),
        ("float[] x", "declares no shape"),
        ("string[N,2] x", "real numbers"),
        ("[N,0] x", "no empty tensors"),
        ("[N,4] x; [4] z", "lacks the batch of 'x'"),
    ],
)
def test_an_input_that_cannot_be_read_is_named(inputs, cause):
    assert cause in faults_of(model_of(inputs, "y = Identity(x)"))[None]


def test_a_fault_in_a_function_is_at_its_node_of_the_given_model(tmp_path):
    model = load_model(
        onnx.parser.parse_model(
            """<ir_version: 10, opset_import: ["": 21, "own": 1]> g (float[N,4] x) => (float[N,4] y) { y = own.F(x) }
            <domain: "own", opset_import: ["": 21]> F (a) => (b) { [across] b = Softmax<axis=0>(a) }"""
        )
    )
    before = ir.to_proto(model)
    (fault,) = unsupported(model, load_registry())
    assert fault.place is list(scopes.nodes(model))[1]
    assert ir.to_proto(model) == before
    with pytest.raises(onnxferry.OnnxferryError, match=r"Softmax \(1 node, at .* > own::F/across\)"):
        onnxferry.to_lbann(model, tmp_path)


@pytest.mark.parametrize("path", sorted(DATA.glob("onnx/*/*/model.onnx")), ids=lambda path: path.parent.name)
def test_the_converter_refuses_exactly_what_is_listed_as_unsupported(path, tmp_path):
    faults = unsupported(load_model(path, need_data=False), load_registry())
    with (
        pytest.raises(onnxferry.OnnxferryError, match=r"cannot express|is missing")
        if faults
        else contextlib.nullcontext()
    ):
        onnxferry.to_lbann(path, tmp_path / "out")
    assert (tmp_path / "out").exists() != bool(faults)


def mutated(model, choose):
    node = choose.choice(model.graph.node)
    numbers = [each for each in node.attribute if each.type in (onnx.AttributeProto.INT, onnx.AttributeProto.INTS)]
    whole = [each for each in model.graph.initializer if each.data_type == onnx.TensorProto.INT64]
    if numbers and choose.random() < 0.6:
        attribute = choose.choice(numbers)
        if attribute.ints:
            attribute.ints[choose.randrange(len(attribute.ints))] = choose.randint(0, 4)
        else:
            attribute.i = choose.randint(-3, 3)
    elif whole and choose.random() < 0.6:
        array = onnx.numpy_helper.to_array(tensor := choose.choice(whole)).copy()
        array.flat[choose.randrange(array.size)] = choose.randint(-3, 4)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    else:
        choose.choice(model.graph.input[0].type.tensor_type.shape.dim).dim_value = choose.randint(1, 4)
    return model


def test_a_mutated_model_is_converted_or_refused(tmp_path):
    choose, outcomes = random.Random(0), []
    for name in CASES:
        model = mutated(CASES[name](), choose)
        try:
            outcomes.append(bool(onnxferry.to_lbann(model, tmp_path, compare=False)))
        except onnxferry.OnnxferryError:
            outcomes.append(False)
    assert 0.05 < np.mean(outcomes) < 0.95


def test_an_op_that_changed_after_its_converter_was_written_is_refused(monkeypatch, tmp_path):
    monkeypatch.setitem(NEWEST_OPSETS, "", 13)
    with pytest.raises(onnxferry.UnsupportedError, match="the op changed at opset 14"):
        onnxferry.to_lbann(graph("y = Relu(x)", opset=17), tmp_path / "out")
