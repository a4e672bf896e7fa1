"""`check` runs the model, and blames it only for what is its own fault."""

import json

import pytest

import onnxferry
from onnxferry.runtime.isolation import WorkerSession
from tests.checks.support import branches, found, function, graph, with_weights
from tests.onnx_models import normal, saved

IMAGES = "float[N, 1, 8, 8] x", "float[N, 1, 8, 8] y"
# ONNX Runtime loads it, and its kernel then refuses it.
DILATED = '[n] {} = Conv<auto_pad = "SAME_UPPER", dilations = [2, 2]>({})'
KERNEL = normal(1, 1, 3, 3)
LOOKUP = graph("[n] y = Gather(x, k)", "float[2, 3] x, int64 k", "float[3] y")


def dilated():
    return with_weights(graph(DILATED.format("y", "x, w"), *IMAGES), w=KERNEL)


def test_a_sound_model_runs_at_several_sizes_unless_that_is_turned_off():
    model = graph("y = Relu(x)", *IMAGES)
    assert onnxferry.check(model).verdicts[0].runs >= 3
    assert onnxferry.check(model, run=False).verdicts[0].runs == 0
    assert found(dilated(), run=False) == []
    with pytest.raises(onnxferry.UsageError, match="--no-run"):
        onnxferry.check(model, run=False, dims={"N": 1})


def test_the_node_is_found_in_a_function():
    model = graph("y = local.F(x, w)", *IMAGES, after=function(DILATED.format("b", "a, k"), "F (a, k) => (b)"), local=1)
    assert found(with_weights(model, w=KERNEL)) == [("run-fails", "error", "local::F/n")]


def test_in_a_branch_it_is_a_warning():
    nodes = branches(DILATED.format("p", "x, w"), first="p", second="q")
    model = with_weights(graph(nodes, f"bool c, {IMAGES[0]}", IMAGES[1]), w=KERNEL)
    assert found(model) == [("run-fails", "warning", "choose/then_branch/n")]


def test_the_cpu_does_not_speak_for_a_kernel_of_cuda():
    assert [severity for code, severity, _ in found(dilated(), "ort-cuda") if code == "run-fails"] == ["warning"]


def test_given_inputs_that_fail_are_an_error_at_the_node():
    x = normal(2, 3)
    assert found(LOOKUP, inputs={"x": x, "k": 1}) == []
    assert found(LOOKUP, inputs=[{"x": x, "k": 1}, {"x": x, "k": 7}]) == [("fails-on-inputs", "error", "n")]


def test_inputs_that_cannot_be_made_up_are_no_error():
    model = graph("s = Add(k, far)  [n] y = Gather(x, s)", "float[2, 3] x, int64 k", "float[3] y", "int64 far = {999}")
    assert found(model) == [("not-run", "note", "n")]
    assert found(model, inputs={"x": normal(2, 3), "k": -999}) == []


def test_an_operand_that_must_be_zero_is_no_error():
    inputs = "float8e4m3fn[5] x, float s, float8e4m3fn[1] z"
    assert onnxferry.check(graph("y = DequantizeLinear(x, s, z)", inputs, "float[5] y", opset=21))


def test_inputs_that_would_fill_the_memory_are_not_made_up():
    kind = "float[100000, 100000, 100]"
    assert found(graph("y = Relu(x)", f"{kind} x", f"{kind} y")) == [("not-run", "note", "")]


def test_a_failure_that_goes_with_the_optimizer_is_laid_to_it(monkeypatch):
    real = WorkerSession.ask

    def run(session, feeds):
        *_, optimize = session._arguments
        if optimize:
            raise RuntimeError("the fused kernel fails")
        return real(session, feeds)

    monkeypatch.setattr(WorkerSession, "ask", run)
    assert found(graph("y = Relu(x)")) == [("optimized-run-fails", "error", "")]


def test_many_files_and_a_damaged_one(ferry, tmp_path):
    files = [saved(LOOKUP, tmp_path / "sound.onnx"), tmp_path / "cut.onnx", saved(dilated(), tmp_path / "fails.onnx")]
    files[1].write_bytes(files[0].read_bytes()[:40])
    outcome = ferry("check", *files, "--json")
    report = json.loads(outcome.out)
    assert outcome.status == 1
    assert [(item["file"], item["takes"]) for item in report["verdicts"]] == [(str(f), f == files[0]) for f in files]
    codes = [(item["file"], item["code"]) for item in report["findings"]]
    assert codes == [(str(files[1]), "unreadable"), (str(files[2]), "run-fails")]
    assert f"{files[2]}: error [run-fails] at n" in ferry("check", *files).out
    assert json.loads(ferry("check", files[1], "--json").out)["findings"][0]["code"] == "unreadable"
    with pytest.raises(onnxferry.InputError):
        onnxferry.check(files[1])


def test_warnings_as_errors():
    model = graph("y = Neg(a) a = Abs(x)")
    assert onnxferry.check(model)
    report = onnxferry.check(model, warnings_as_errors=True)
    assert not report
    assert report.verdicts[0].takes
    assert onnxferry.check(model, warnings_as_errors=True, ignore="unsorted-nodes")


def test_the_operator_in_an_aten_node_is_named():
    model = graph('y = org.pytorch.aten.ATen<operator = "instance_norm">(x)', org_pytorch_aten=1)
    assert "aten::instance_norm" in onnxferry.check(model).findings[0].message


def test_a_last_node_that_the_target_lacks_can_be_cut_off():
    nodes = "label = ArgMax(x)  p = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(p)"
    model = graph(nodes, outputs="int64[1, 3] label, seq(map(int64, float)) y", ai_onnx_ml=1)
    fixes = [item.fix for item in onnxferry.check(model, "tensorrt").findings]
    assert any("extract MODEL --to label --to p " in fix for fix in fixes)
    part = onnxferry.extract(model, end=["label", "p"]).model
    assert onnxferry.check(part, "tensorrt")


def test_a_failure_in_words_that_are_not_known_is_still_followed_up(monkeypatch):
    nodes = "a = Neg(x)  b = Relu(a)  q = ReduceSum(b, k)  c = Neg(z)  d = Tanh(c)  e = Mul(d, q)  y = ReduceSum(e, k)"
    model = graph(nodes, "float[2, L, 4] x, float[2, L, 4] z", "float[2, 1, 4] y", "int64[1] k = {1}")
    real = WorkerSession.ask

    def run(session, feeds):
        try:
            return real(session, feeds)
        except RuntimeError:
            raise RuntimeError("as a later release puts it") from None

    monkeypatch.setattr(WorkerSession, "ask", run)
    assert [code for code, *_ in found(model)] == ["shared-size-name"]
