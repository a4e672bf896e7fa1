import json

import numpy as np
import onnx
import pytest

import onnxferry
from onnxferry.ops import Input, Op, Output
from tests.checks.support import adapted, branches, graph, loop, with_weights
from tests.onnx_models import CASES, cases, on_ort, saved

REPAIRABLE = [case for case in cases("faulty") if json.loads((case / "case.json").read_text())["fault"]["repairable"]]
CONV = CASES / "faulty/conv_float64"


@pytest.fixture
def adapt(ferry, tmp_path):
    def run(model, *arguments, target="ort-cpu"):
        model = saved(model, tmp_path / "model.onnx") if isinstance(model, onnx.ModelProto) else model
        outcome = ferry("adapt", model, "--target", target, "-o", tmp_path / "out.onnx", *arguments)
        assert (tmp_path / "out.onnx").exists() == (outcome.status == 0)
        return outcome

    return run


@pytest.mark.parametrize("case", REPAIRABLE, ids=lambda case: case.name)
def test_recorded_faults_are_repaired(case, tmp_path):
    result, expected = adapted(case / "model.onnx", "ort-cpu", tmp_path), np.load(case / "expected.npz")
    for value, got in zip(result.graph.output, on_ort(result, dict(np.load(case / "inputs.npz"))), strict=True):
        assert got.dtype == expected[value.name].dtype
        np.testing.assert_allclose(got, expected[value.name], 1e-4, 1e-5)


def test_each_change_and_the_largest_difference_are_printed(adapt):
    outcome = adapt(CONV / "model.onnx", "--inputs", CONV / "inputs.npz")
    assert "\n  Conv: 1 node written in ops that the target has for that type\n" in outcome.out
    assert "The results match on the given inputs" in outcome.out
    assert float(outcome.out.split("The largest difference is ")[1].rstrip(".\n")) < 1e-14
    assert not outcome.err


def test_results_that_differ_are_refused(adapt):
    outcome = adapt(
        graph("y = Det(x)", "double[3, 3] x", "double y"), "--allow-lossy", "--rtol", "0", "--atol", "1e-12"
    )
    assert outcome.status == 1
    assert "the results differ" in outcome.err
    assert "not compared" in adapt(CONV / "model.onnx", "--no-compare").out


def test_a_tolerance_needs_a_comparison(adapt):
    assert adapt(CONV / "model.onnx", "--atol", "0", "--no-compare").status == 2


@pytest.mark.parametrize(("dtype", "factor"), [("float", 2.002), ("float16", 2.2)])
def test_a_wrong_body_is_caught_by_the_comparison(dtype, factor):
    op = Op("acme", "Twice", doc="Doubles.", inputs=[Input("X", dtype)], outputs=[Output("Y", dtype)])
    op.kernel(lambda node, x: 2 * x)
    op.body(lambda b, node, x: b.Mul(x, factor))
    with pytest.raises(onnxferry.OnnxferryError, match="the results differ"):
        onnxferry.adapt(graph("y = acme.Twice(x)", f"{dtype}[9] x", f"{dtype}[9] y", acme=1), "onnx", ops=op)


def test_a_sound_model_is_left_as_it_is(adapt, tmp_path):
    model = CASES / "custom/bert_attention/model.onnx"
    assert "nothing had to change" in adapt(model).out
    assert [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node] == [
        node.op_type for node in onnx.load(model).graph.node
    ]


def test_lbann_attributes_become_metadata(tmp_path):
    node = adapted(
        graph('y = Relu<lbannOp = "relu", lbannDataLayout = "data_parallel">(x)'), "onnx", tmp_path
    ).graph.node[0]
    assert {entry.key: entry.value for entry in node.metadata_props} == {
        "lbannOp": "relu",
        "lbannDataLayout": "data_parallel",
    }


def test_a_body_that_reads_a_name_and_then_hides_it(tmp_path):
    model = graph("a = Neg(x)  " + branches("a = Add(a, a)  p = Add(a, x)"), "bool c, float[2, 3] x")
    x = np.ones((2, 3), "f4")
    np.testing.assert_array_equal(on_ort(adapted(model, "ort-cpu", tmp_path), {"c": np.array(True), "x": x})[0], -x)


@pytest.mark.parametrize(
    ("nodes", "seconds", "cause"),
    [
        ("y = Cast<to = 1>(a)  a = Multinomial<sample_size = 3>(x)", 300, "y: it depends on random numbers"),
        (loop("t = Neg(x)", "float[2, 3] x", trips='""'), 3, "hung: no answer after 3 seconds"),
    ],
)
def test_it_says_when_it_could_not_compare(adapt, nodes, seconds, cause):
    outcome = adapt(graph(nodes), "--timeout", seconds)
    assert outcome.status == 0
    assert "warning: the results were not compared" in outcome.err
    assert cause in outcome.err


def test_all_that_remains_is_told(adapt):
    outcome = adapt(
        graph("[det] a = Det(x)  [unique] y = Unique(a)", "float[3, 2, 2] x", "float[?] y"), target="tensorrt"
    )
    assert outcome.status == 1
    assert all(part in outcome.err for part in ("What remains", "Det (1 node, at det)", "Unique (1 node, at unique)"))


def test_nan_weights_are_passed_on_with_a_warning(adapt):
    outcome = adapt(with_weights(graph("y = Add(x, w)"), w=np.float32([0, np.nan, 0])))
    assert outcome.status == 0
    assert "holds NaN" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "status"), [(["--pin", "oops=1"], 1), (["--pin", "3"], 2), (["--no-compare", "--dim", "n=1"], 2)]
)
def test_wrong_options(adapt, arguments, status):
    assert adapt(CONV / "model.onnx", *arguments).status == status


def test_the_argument_is_left_unchanged_and_the_bytes_repeat(tmp_path):
    model = onnx.load(CONV / "model.onnx")
    before = model.SerializeToString()
    assert adapted(model, "ort-cpu", tmp_path) == adapted(model, "ort-cpu", tmp_path)
    assert model.SerializeToString() == before


def scaled(factor):
    """An op that doubles, with a body that multiplies by this."""
    op = Op("acme", "Twice", doc="Doubles.", inputs=[Input("X", "float")], outputs=[Output("Y", "float")])
    op.kernel(lambda node, x: 2 * x)
    op.body(lambda b, node, x: b.Mul(x, factor))
    return op


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo("f4").min])
def test_a_mask_does_not_hide_wrong_results(fill):
    model = with_weights(graph("a = acme.Twice(x)  y = Add(a, mask)", acme=1), mask=np.float32([0, fill, fill]))
    onnxferry.adapt(model, "onnx", ops=scaled(2.0))
    with pytest.raises(onnxferry.OnnxferryError, match="the results differ"):
        onnxferry.adapt(model, "onnx", ops=scaled(2.01))


@pytest.mark.parametrize("flag", ["bool c", "bool[1] c"])
@pytest.mark.parametrize("bodies", [("p = Neg(x)", "q = acme.Twice(x)"), ("p = acme.Twice(x)", "q = Neg(x)")])
def test_both_branches_of_a_flag_are_compared(flag, bodies):
    model = graph(branches(*bodies), f"{flag}, float[2, 3] x", acme=1)
    onnxferry.adapt(model, "onnx", ops=scaled(2.0))
    with pytest.raises(onnxferry.OnnxferryError, match="the results differ"):
        onnxferry.adapt(model, "onnx", ops=scaled(3.0))
