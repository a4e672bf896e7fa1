"""Wrong bodies that a weak comparison would pass, each beside the right one."""

from pathlib import Path

import numpy as np
import pytest

from onnxferry import MismatchError, adapt
from onnxferry.io.loading import load_model
from onnxferry.proof.prove import prove
from onnxferry.proof.settings import Settings
from onnxferry.runtime.remote import Side
from tests.proof.support import model, op, proof_of, tanh

PLAIN = "(float[N, T] x) => (float[N, T] y) { y = lab.F(x) }"
HIDING = {
    "an ArgMax": "(float[N, 5] x) => (int64[N] y) { h = lab.F(x)  y = ArgMax<axis = 1, keepdims = 0>(h) }",
    "a threshold that nothing passes": """(float[N, 4] x, float[N] s) => (float[K, 4] y) <float bar = {2}> {
        t = Tanh(s)  keep = Greater(t, bar)  kept = Compress<axis = 0>(x, keep)  y = lab.F(kept) }""",
    "a saturation": """(float[N, 4] x) => (float[N, 4] y) <float far = {50}> {
        h = lab.F(x)  a = Add(h, far)  s = Sigmoid(a)  y = Add(s, x) }""",
    "a branch that is not taken": """(float[N, 4] x) => (float[N, 4] y) <float bar = {2}> {
        t = Tanh(x)  m = ReduceMax<keepdims = 0>(t)  c = Greater(m, bar)
        y = If(c) <then_branch = t () => (float[N, 4] a) { a = lab.F(x) },
                   else_branch = e () => (float[N, 4] b) { b = Neg(x) }> }""",
    "boxes in the same tensor": """(float[N, 4] x) => (float[N, 8] y) <float side = {640}> {
        h = Cast<to = 10>(x)  d = Cast<to = 1>(h)  boxes = Mul(d, side)  scores = lab.F(d)
        y = Concat<axis = 1>(boxes, scores) }""",
    "a tiny factor": "(float[N, 4] x) => (float[N, 4] y) <float k = {1e-9}> { h = lab.F(x)  y = Mul(h, k) }",
    "noise": "(float[N, 4] x) => (float[N, 4] y) { n = RandomNormalLike(x)  h = Add(x, n)  y = lab.F(h) }",
}


@pytest.mark.parametrize("place", HIDING)
def test_a_fault_cannot_hide_behind(place):
    assert proof_of(HIDING[place], tanh()).verdict == "match"
    assert proof_of(HIDING[place], tanh(lambda b, x: b.Mul(b.Tanh(x), 1.02))).verdict == "differ"


def size(b, x, axis):
    return b.Gather(b.Shape(x), np.int64(axis))


@pytest.mark.parametrize(
    "body",
    [
        lambda b, x: b.Where(b.Equal(size(b, x, 1), 1), x, b.Tanh(x)),
        lambda b, x: b.Where(b.Equal(size(b, x, 1), 23), x, b.Tanh(x)),
        lambda b, x: b.Where(b.Greater(size(b, x, 0), size(b, x, 1)), x, b.Tanh(x)),
        lambda b, x: b.Where(b.Equal(x, 17.25), x, b.Tanh(x)),
        lambda b, x: b.Div(b.Sub(b.Exp(b.Mul(x, 2.0)), 1.0), b.Add(b.Exp(b.Mul(x, 2.0)), 1.0)),
        lambda b, x: b.Where(b.Less(b.Abs(x), 1e-3), 0.0, b.Tanh(x)),
    ],
    ids=["size 1", "size 23", "more rows than columns", "one value", "overflow", "tiny values"],
)
def test_a_fault_that_needs_certain_inputs(body):
    assert proof_of(PLAIN, tanh(body)).verdict == "differ"


def test_ties_are_broken_alike():
    def labels(last):
        def body(b, x):
            return b.ArgMax(x, axis=1, keepdims=0, select_last_index=last)

        return op(lambda x: x.argmax(1), body, result="int64")

    text = "(float[N, 6] x) => (int64[N] y) { y = lab.F(x) }"
    assert [proof_of(text, labels(last)).verdict for last in (0, 1)] == ["match", "differ"]


@pytest.mark.parametrize(
    ("kernel", "body"),
    [(lambda n: n // 2, lambda b, n: b.Div(n, 2)), (lambda n: n, lambda b, n: b.Cast(b.Cast(n, to=1), to=7))],
    ids=["negative", "beyond float32"],
)
def test_whole_numbers(kernel, body):
    text = "(int64[N, 3] n) => (int64[N, 3] y) { y = lab.F(n) }"
    assert proof_of(text, op(kernel, body, "int64", result="int64")).verdict == "differ"


def test_masks_have_zeros():
    text = "(float[N, T] x, int64[N, T] mask) => (float[N, T] y) { y = lab.F(x, mask) }"

    def masked(body):
        return op(lambda x, mask: x * mask.astype("f"), body, "float", "int64")

    assert proof_of(text, masked(lambda b, x, mask: b.Mul(x, b.Cast(mask, to=1))))
    assert proof_of(text, masked(lambda b, x, mask: b.Identity(x))).verdict == "differ"


def test_float64_is_not_computed_in_float32():
    text = "(double[N, 3] x) => (double[N, 3] y) { y = lab.F(x) }"

    def squared(body):
        return op(np.square, body, "double", result="double")

    assert proof_of(text, squared(lambda b, x: b.Mul(x, x)))
    assert proof_of(text, squared(lambda b, x: b.Cast(b.Cast(b.Mul(x, x), to=1), to=11))).verdict == "differ"


def test_a_result_that_fails_is_a_failed_proof():
    proof = proof_of(PLAIN, tanh(lambda b, x: b.Add(b.Tanh(x), b.Mul(b.Gather(x, np.int64([1])), 0.0))))
    assert "the result fails" in proof.differences[0]


def test_a_fixed_size_in_a_body_is_not_taken_for_one_of_the_original():
    def body(b, x):
        return b.Reshape(b.Reshape(b.Tanh(x), [6]), b.Shape(x))

    assert proof_of(PLAIN, op(lambda x: np.tanh(x) if x.shape[1] == 1 else x, body)).verdict == "differ"


def test_cancellation_in_the_original_is_allowed_for():
    text = """(float[N, 64] x) => (float[N, 64] y) <float k = {1000}> {
        h = lab.F(x)  a = Mul(h, k)  b = Mul(x, k)  y = Sub(a, b) }"""
    near = op(lambda x: x * np.float32(1.0003), lambda b, x: b.Div(x, 1 / 1.0003))
    proof = proof_of(text, near)
    assert (proof.verdict, any("measured" in note for note in proof.notes)) == ("match", True)


def test_a_nan_that_is_never_chosen_excuses_nothing():
    text = """(float[N, 8] x) => (float[N, 8] y) <float zero = {0}> {
        h = lab.F(x)  n = Neg(h)  a = Sub(n, zero)  l = Log(a)  c = Less(h, zero)  y = Where(c, l, h) }"""
    assert proof_of(text, tanh()).verdict == "match"
    assert proof_of(text, tanh(lambda b, x: b.Mul(b.Tanh(x), 1.02))).verdict == "differ"


def test_one_node_among_many_alike_that_is_rewritten_in_another_way():
    """The outputs hardly depend on it, and the others of its form are right."""
    names = [f"h{place}" for place in range(40)]
    nodes = "  ".join(f"{name} = lab.F({'odd' if name == 'h30' else 'x'})" for name in names)
    text = f"""(float[N, 4] x, float[N, 4] odd) => (float[N, 4] y) <float k = {{1e-6}}> {{
        {nodes}  faint = Mul(h30, k)  y = Sum(faint, {", ".join(set(names) - {"h30"})}) }}"""
    assert proof_of(text, tanh(lambda b, x: b.Softsign(x) if x.name == "odd" else b.Tanh(x))).verdict == "differ"


@pytest.mark.parametrize(("wrong", "verdict"), [(False, "match"), (True, "differ")])
def test_a_converter_is_held_to_what_a_where_never_chooses(wrong, verdict):
    text = """(float[N, 4] x) => (float[N, 4] y) <float bar = {2}> {
        t = Tanh(x)  c = Greater(t, bar)  s = Sin(x)  y = Where(c, s, x) }"""

    def convert(part, _):
        part = load_model(part)
        for node in part.graph:
            node.op_type = "Cos" if wrong and node.op_type == "Sin" else node.op_type
        return Side.onnx(part)

    original = load_model(model(text))
    try:
        proof = prove(Side.onnx(original), convert(original, None), Settings(), convert=convert)
    except MismatchError as error:
        proof = error.result
    assert proof.verdict == verdict


def test_a_row_of_zeros():
    def unit(x):
        return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), np.float32(1e-12))

    def proof(guard):
        body = op(unit, lambda b, x: b.Div(x, guard(b, b.ReduceL2(x, [1]))))
        return proof_of("(float[N, 40] x) => (float[N, 40] y) { y = lab.F(x) }", body).verdict

    assert (proof(lambda b, norm: b.Max(norm, 1e-12)), proof(lambda b, norm: norm)) == ("match", "differ")


def test_a_single_number_meets_each_threshold():
    def proof(body):
        above = op(lambda x: np.asarray(x > np.float32(0.375)), body, result="bool")
        return proof_of("(float[N] x) => (bool y) { m = ReduceMax<keepdims = 0>(x)  y = lab.F(m) }", above).verdict

    assert proof(lambda b, x: b.Greater(x, 0.375)) == "match"
    assert proof(lambda b, x: b.GreaterOrEqual(x, 0.375)) == "differ"


def verdict_on(text, right, wrong):
    """For a model, and one that has `wrong` in its text in place of `right`."""
    sides = [Side.onnx(load_model(model(each))) for each in (text, text.replace(right, wrong))]
    try:
        return prove(*sides, Settings()).verdict
    except MismatchError:
        return "differ"


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (
            """(float[N, 3] x) => (float[N, 3] y) <float[3] c = {1.7, 0.4, -0.9}, float e = {5e-4}, float z = {0}> {
            y = Add(x, c) }""",
            "y = Add(x, c)",
            "s = Add(x, c)  a = Abs(s)  tiny = Less(a, e)  y = Where(tiny, z, s)",
        ),
        (
            """(float[N, C] x) => (float[N, C] y) <int64[1] one = {1}, int64[1] rare = {23}> {
            n = Shape<end = 1>(x)  c = Shape<start = 1>(x)  single = Equal(c, one)
            y = If(single) <then_branch = t () => (float[N, C] a) { a = Tanh(x) },
                            else_branch = e () => (float[N, C] b) { b = Neg(x) }> }""",
            "a = Tanh(x)",
            "h = Tanh(x)  odd = Equal(n, rare)  a = Where(odd, x, h)",
        ),
        (
            """(float[N] x) => (float[N] y) <float k = {0.6}, float one = {1}, int64 late = {60}, bool on = {1}> {
            y = Loop(, on, x) <body = b (int64 i, bool c, float[N] old) => (bool go, float[N] new) {
                new = Mul(old, k)  a = Abs(new)  m = ReduceMax<keepdims = 0>(a)  go = Greater(m, one) }> }""",
            "m = ReduceMax<keepdims = 0>(a)",
            "r = ReduceMax<keepdims = 0>(a)  is_late = Greater(i, late)  m = Where(is_late, k, r)",
        ),
        (
            "(float[1, 200] x) => (int64[1] y) { y = ArgMax<axis = 1, keepdims = 0, select_last_index = 0>(x) }",
            "select_last_index = 0",
            "select_last_index = 1",
        ),
        (
            """(float[N, 8] x) => (float[N, 8] y) <float e = {1e-6}, float one = {1}> {
            t = Tanh(x)  u = Mul(t, t)  v = Add(u, one)  w = Add(v, e)  y = Sqrt(w) }""",
            "{1e-6}",
            "{1.01e-6}",
        ),
    ],
    ids=["where a sum cancels", "one size within another", "a late iteration", "a tie among many", "an epsilon"],
)
def test_a_fault_that_chance_would_not_find(text, right, wrong):
    assert verdict_on(text, right, wrong) == "differ"


@pytest.mark.parametrize("seed", range(3))
def test_a_matrix_that_is_inverted_is_not_made_singular(seed):
    (case,) = (Path(__file__).parents[1] / "data/onnx").glob("*/tf_inverse_range")
    assert adapt(case / "model.onnx", "onnx", seed=seed).proof.verdict == "match"


def test_an_overflow_excuses_only_the_outputs_that_it_reaches():
    # As T5 finds its position buckets: the logarithm of 0 is cast, and never chosen.
    text = """(float[N] x) => (float[N] y, int64[N] raw) <float zero = {0}, float k = {2}, int64 low = {0}> {
        r = Relu(x)  l = Log(r)  raw = Cast<to = 7>(l)  big = Greater(r, zero)  n = Where(big, raw, low)
        f = Cast<to = 1>(n)  s = Where(big, x, k)  y = Add(f, s) }"""
    assert verdict_on(text, "k = {2}", "k = {3}") == "differ"
    assert verdict_on(text, "l = Log(r)", "m = Log(r)  on = Greater(r, zero)  l = Where(on, m, k)") != "differ"
