import json

import numpy as np
import pytest

import onnxferry
from tests.onnx_models import normal, parse, saved
from tests.proof.support import model, op, proof_of, tanh

PLAIN = "(float[N, T] x) => (float[N, T] y) { y = lab.F(x) }"
GELU = "(float[N, T] x) => (float[N, T] y) { y = com.microsoft.Gelu(x) }"
ALL_NAN = "(float[N] x) => (float[N] y) { a = Exp(x)  n = Neg(a)  y = Sqrt(n) }"


def test_a_match_is_a_value_a_log_line_and_json(tmp_path, caplog):
    with caplog.at_level("INFO", "onnxferry"):
        proof = proof_of(GELU, proof_json=tmp_path / "proof.json")
    stored = json.loads((tmp_path / "proof.json").read_text())
    assert isinstance(proof, onnxferry.Proof)
    assert (bool(proof), stored["verdict"], stored["draws"], stored["nodes"]) == (True, "match", proof.draws, 1)
    assert [output["name"] for output in stored["outputs"]] == ["y"]
    assert str(proof).startswith("The results match")
    assert str(proof) in caplog.text


def test_the_json_is_written_when_the_results_differ(ferry, tmp_path):
    path, out = saved(model(GELU), tmp_path / "m.onnx"), tmp_path / "out.onnx"
    np.savez(tmp_path / "in.npz", x=normal(2, 3))
    np.savez(tmp_path / "wrong.npz", y=normal(2, 3))
    arguments = "--inputs", tmp_path / "in.npz", "--expect", tmp_path / "wrong.npz", "--proof-json", tmp_path / "p.json"
    assert (ferry("adapt", path, "--target", "onnx", "-o", out, *arguments).status, out.exists()) == (1, False)
    assert json.loads((tmp_path / "p.json").read_text())["verdict"] == "differ"


def test_a_body_is_never_compared_with_itself():
    only_body = op(None, lambda b, x: b.Tanh(x))
    proof = proof_of(PLAIN, only_body)
    assert (proof.verdict, "no kernel" in proof.not_compared[0].why) == ("partly compared", True)
    with pytest.raises(onnxferry.MismatchError, match="a proof is required"):
        onnxferry.adapt(model(PLAIN), "onnx", ops=only_body, require_proof=True)


def test_a_function_is_run_where_onnx_runtime_would_use_its_own_kernel():
    wrong = onnxferry.ops.Op(
        "com.microsoft",
        "CDist",
        doc="Distances.",
        inputs=[onnxferry.ops.Input("a", "float"), onnxferry.ops.Input("b", "float")],
        outputs=[onnxferry.ops.Output("y", "float")],
    )
    wrong.body(lambda b, node, x, c: b.MatMul(x, b.Transpose(c, perm=[1, 0])))
    text = "(float[N, 4] x, float[K, 4] c) => (float[N, K] y) { y = com.microsoft.CDist(x, c) }"
    assert proof_of(text, wrong, as_functions=True).verdict == "differ"


def test_nan_shows_nothing():
    proof = proof_of(PLAIN, tanh(), inputs={"x": np.full((2, 3), np.nan, "f")})
    assert not proof
    assert "all NaN" in str(proof)


def test_several_inputs_and_their_expected_outputs():
    sets = [{"x": normal(2, 3)}, {"x": normal(1, 5, seed=1)}]
    right = [{"y": np.tanh(feeds["x"])} for feeds in sets]
    proof = proof_of(PLAIN, tanh(), inputs=sets, expect=right)
    assert (proof.draws, "expected outputs agree" in str(proof)) == (2, True)
    wrong = proof_of(PLAIN, tanh(), inputs=sets, expect=[right[0], {"y": -right[1]["y"]}])
    assert "--expect" in wrong.differences[0]
    with pytest.raises(onnxferry.UsageError, match="one --expect for each"):
        proof_of(PLAIN, tanh(), inputs=sets, expect=right[:1])


def test_given_inputs_on_which_both_fail_are_an_error():
    text = "(float[N] x, int64[1] i) => (float[1] y) { h = lab.F(x)  y = Gather(h, i) }"
    with pytest.raises(onnxferry.RunError, match="Gather"):
        proof_of(text, tanh(), inputs={"x": normal(2), "i": [5]})


def test_run_says_no_match_on_nan(ferry, tmp_path):
    outcome = ferry("run", saved(model(ALL_NAN), tmp_path / "m.onnx"), "--compare", "reference")
    assert ("results match" in outcome.out, "y is all NaN" in outcome.err) == (False, True)


def test_run_sees_a_difference_between_tiny_values():
    tiny, x = model("(float[4] x) => (float[4] y) <float k = {1e-8}> { y = Mul(x, k) }"), normal(4)
    assert onnxferry.run(tiny, {"x": x}, expect={"y": x * np.float32(1e-8)}).matches
    with pytest.raises(onnxferry.MismatchError):
        onnxferry.run(tiny, {"x": x}, expect={"y": x * np.float32(-1e-8)})


@pytest.mark.parametrize(("other", "differs"), [("Neg", False), ("Exp", True)])
def test_trace_compares_an_output_that_was_renamed(other, differs):
    ours = model("(float[N] x) => (float[N] y) { h = Abs(x)  y = Neg(h) }")
    theirs = model(f"(float[N] x) => (float[N] z) {{ h = Abs(x)  z = {other}(h) }}")
    assert (onnxferry.trace(ours, compare_model=theirs).stop is not None) == differs


def test_expected_outputs_may_be_float64():
    x = normal(2, 3)
    right = np.tanh(x.astype(np.float64))
    assert proof_of(PLAIN, tanh(), inputs={"x": x}, expect={"y": right})
    assert proof_of(PLAIN, tanh(), inputs={"x": x}, expect={"y": right * 1.01}).verdict == "differ"
    assert onnxferry.run(model(PLAIN), {"x": x}, ops=tanh(), expect={"y": right}).matches


def test_trace_sees_a_difference_between_tiny_outputs():
    ours, theirs = (
        model(f"(float[4] x) => (float[4] y) <float k = {{{k}}}> {{ y = Mul(x, k) }}") for k in (1e-8, -1e-8)
    )
    assert onnxferry.trace(ours, compare_model=theirs).stop is not None


def test_the_bound_of_a_while_loop_is_never_huge():
    text = """(float[2] x, int64 n) => (float[2] y) <bool yes = {1}> {
        h = com.microsoft.Gelu(x)
        y = Loop(, yes, h) <body = b (int64 i, bool c, float[2] old) => (bool g, float[2] new) {
            g = Less(i, n)  new = Neg(old) }> }"""
    plain = proof_of("(float[2] x) => (float[2] y) { y = com.microsoft.Gelu(x) }")
    assert proof_of(text).draws >= plain.draws


def _logistic_map(steps):
    """Chaotic: each step doubles an error. The body rounds otherwise than the kernel."""
    lines = "  ".join(f"v{step + 1} = lab.F(v{step})" for step in range(steps))
    text = f"(float[N, 50] x) => (float[N, 50] v{steps}) {{ v0 = Sigmoid(x)  {lines} }}"
    return text, op(lambda x: 3.9 * x * (1 - x), lambda b, x: b.Mul(b.Sub(x, b.Mul(x, x)), 3.9))


def test_an_output_that_rounding_changes_altogether_is_refused_after_a_few_draws():
    proof = proof_of(*_logistic_map(80))
    assert (proof.verdict, proof.draws) == ("differ", 3)
    assert "a right conversion cannot be told from a wrong one" in str(proof)


def test_an_output_that_rounding_changes_a_little_matches():
    assert proof_of(*_logistic_map(12)).verdict == "match"


def test_rounding_errors_around_zero_are_no_reason_to_refuse():
    text = "(float[N, 50] x) => (float[N, 50] y) { s = Sigmoid(x)  a = lab.F(s)  y = Sub(a, s) }"
    assert proof_of(text, op(lambda x: x / 3 * 3, lambda b, x: b.Mul(b.Div(x, 7.0), 7.0))).verdict != "differ"


def test_expected_maps_are_taken_under_their_keys_in_a_file(tmp_path):
    nodes = "p = com.microsoft.Gelu(x)  y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 9]> (p)"
    maps = parse(f"g (float[1, 2] x) => (seq(map(int64, float)) y) {{ {nodes} }}", 18, com_microsoft=1, ai_onnx_ml=1)
    inputs = {"x": np.float32([[0, 30]])}
    np.savez(right := tmp_path / "right.npz", **{"y[0].keys": [4, 9], "y[0].values": [0.0, 30.0]})
    np.savez(wrong := tmp_path / "wrong.npz", **{"y[0].keys": [4, 9], "y[0].values": [0.0, 31.0]})
    assert "expected outputs agree" in str(onnxferry.adapt(maps, "onnx", inputs=inputs, expect=right).proof)
    with pytest.raises(onnxferry.MismatchError, match=r"y\[0\]\.values: .* by --expect"):
        onnxferry.adapt(maps, "onnx", inputs=inputs, expect=wrong)
