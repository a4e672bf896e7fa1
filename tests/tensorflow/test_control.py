"""Control flow, sequences and optionals."""

import numpy as np
import pytest
from onnx import numpy_helper

from onnxferry import OnnxferryError
from tests.tensorflow.draws import Dice
from tests.tensorflow.support import assert_agree, converted, op_types, parse

D = Dice(0)
MIXED = [D.floats(2, 3), D.floats(), D.floats(0, 4), D.floats(1, 1, 2), D.floats(5)]


def trips(*counts, **rest):
    return [{"n": np.array(count), **rest} for count in counts]


def test_shapes_and_ranks_grow_in_a_loop():
    model = parse("""g (int64 n, float[2] x) => (long, deep, rows) {
        long, deep, rows = Loop(n, , x, x) <body = b (int64 i, bool c, a, d) => (bool going, a2, d2, float[2] row) {
            going = Identity(c)
            a2 = Concat<axis=0>(a, x)
            zero = Constant<value_ints=[0]>()
            d2 = Unsqueeze(d, zero)
            f = Cast<to=1>(i)
            row = Mul(x, f)
        }>
    }""")
    conversion = assert_agree(model, *trips(0, 1, 3, x=D.floats(2)))
    assert [port.kind.shape for port in conversion.outputs] == [(None,), None, (None, 2)]
    assert any("While" in op for op in op_types(conversion))


def test_loops_nest_deeply_without_exponential_tracing():
    depth, body = 14, "y14 = Concat<axis=0>(v14, x)"
    for level in reversed(range(depth)):
        inner = f"b{level} (int64 i{level}, bool c{level}, v{level + 1}) => (bool g{level}, y{level + 1})"
        count = "n" if level in (0, 7) else "one"
        body = f"y{level} = Loop({count}, , v{level}) <body = {inner} {{ g{level} = Identity(c{level}) {body} }}>"
    model = parse(f"g (int64 n, float[1] x) => (y0) <int64 one = {{1}}> {{ v0 = Neg(x) {body} }}")
    assert_agree(model, *trips(0, 3, x=D.floats(1)))


def test_a_branch_need_not_fit_the_first_iteration():
    model = parse("""g (int64 n, float[1] x) => (y) <int64 zero = {0}, int64[2] pairs = {2, -1}> {
        y = Loop(n, , x) <body = b (int64 i, bool c, old) => (bool g, new) {
            g = Identity(c)
            later = Greater(i, zero)
            rows = If(later) <
                then_branch = t () => (a) { a = Reshape(old, pairs) },
                else_branch = e () => (b) { b = Flatten<axis=0>(old) }>
            sums = ReduceSum<keepdims=0>(rows)
            more = Mul(old, sums)
            new = Concat<axis=0>(old, more)
        }>
    }""")
    assert_agree(model, *trips(3, x=D.floats(1)))


def test_a_body_that_is_traced_again_makes_no_second_variable():
    model = parse("""g (int64 n, float[1, 40] x) => (y) {
        y = Loop(n, , x) <body = b (int64 i, bool c, old) => (bool g, new) {
            g = Identity(c)
            turned = Transpose(w)
            more = MatMul(old, turned)
            new = Concat<axis=0>(old, more)
        }>
    }""")
    model.graph.initializer.append(numpy_helper.from_array(D.floats(40, 40) / 9, "w"))
    assert len(assert_agree(model, *trips(2, x=D.floats(1, 40))).variables) == 1


def test_branches_may_differ_in_rank_and_use_outer_layouts():
    model = parse("""g (bool c, float[1, 2, 3, 3] x) => (y, z) <float[2, 2, 1, 1] w = {1, 2, 3, 4}> {
        image = Conv(x, w)
        y = If(c) <
            then_branch = t () => (a) { a = Flatten(image) },
            else_branch = e () => (b) <float[1] k = {2}> { b = Mul(image, k) }>
        z = Flatten(image)
    }""")
    assert_agree(model, *({"c": np.array(c), "x": D.floats(1, 2, 3, 3)} for c in (True, False)))


@pytest.mark.parametrize("axes", [(0, 0), (1, -1), (-1, 1)])
def test_scan_axes_and_directions(axes):
    model = parse(f"""g (float s, float[a, b, c] x) => (last, ys) {{
        last, ys = Scan(s, x) <num_scan_inputs=1, scan_input_axes=[{axes[0]}], scan_output_axes=[{axes[1]}],
            scan_input_directions=[1], scan_output_directions=[{axes[0] % 2}],
            body = b (float old, float[?, ?] row) => (float new, float[?, ?] y) {{
                total = ReduceSum<keepdims=0>(row)
                new = Add(old, total)
                y = Mul(row, new)
            }}>
    }}""")
    assert_agree(model, {"s": D.floats(), "x": D.floats(2, 3, 4)})


def test_sequences_hold_elements_of_any_shape_and_rank():
    model = parse("""g (seq(float[]) s, float[] x, int64 p, int64 q) => (seq(float[]) t, float[] y, int64 k) {
        longer = SequenceInsert(s, x, p)
        t = SequenceErase(longer, q)
        y = SequenceAt(longer, q)
        k = SequenceLength(t)
    }""")
    places = [(MIXED, 0, -1), (MIXED, 5, 2), (MIXED, -2, -6), (MIXED[:1], -1, 1), ([], 0, 0)]
    assert_agree(model, *({"s": s, "x": D.floats(3, 1), "p": np.array(p), "q": np.array(q)} for s, p, q in places))
    for p, q in [(6, 0), (-6, 0), (0, 6), (0, -7)]:
        with pytest.raises(OnnxferryError, match="TensorFlow cannot run the model"):
            converted(model).run({"s": MIXED, "x": D.floats(), "p": np.array(p), "q": np.array(q)})


def test_a_loop_fills_a_sequence_with_growing_ranks():
    model = parse("""g (int64 n, string[1] x) => (seq(string[]) s) {
        none = SequenceEmpty<dtype=8>()
        s, last = Loop(n, , none, x) <body = b (int64 i, bool c, old, v) => (bool g, new, w) {
            g = Identity(c)
            new = SequenceInsert(old, v)
            zero = Constant<value_ints=[0]>()
            w = Unsqueeze(v, zero)
        }>
    }""")
    assert_agree(model, *trips(0, 3, x=np.array(["fjørd"], object)))


@pytest.mark.parametrize("shape", ["4, 5", "a, b"])
@pytest.mark.parametrize(
    ("split", "joined"),
    [
        ("<axis=1, keepdims=0>(x)", "axis=-1, new_axis=1"),
        ("<axis=-1>(x, two)", "axis=1"),
        ("(x, parts)", "axis=0"),
        ("(x)", "axis=1, new_axis=1"),
    ],
)
def test_splitting_and_joining(shape, split, joined):
    model = parse(f"""g (float[{shape}] x, int64[k] parts) => (seq(float[]) s, y) <int64 two = {{2}}> {{
        s = SplitToSequence{split}
        y = ConcatFromSequence<{joined}>(s)
    }}""")
    assert_agree(model, {"x": D.floats(4, 5), "parts": np.array([1, 0, 3])})


def test_optionals_pass_through_branches_and_come_out_again():
    model = parse("""g (optional(float[2]) o, bool c) => (optional(float[2]) p, float[2] y) {
        has = OptionalHasElement(o)
        y = If(has) <
            then_branch = t () => (float[2] a) { a = OptionalGetElement(o) },
            else_branch = e () => (float[2] b) { b = Constant<value_floats=[7.0, 8.0]>() }>
        p = If(c) <
            then_branch = t2 () => (optional(float[2]) d) { d = Optional(y) },
            else_branch = e2 () => (optional(float[2]) f) { f = Optional<type=float[2]>() }>
    }""")
    assert_agree(model, *({"o": o, "c": np.array(c)} for o in (None, D.floats(2)) for c in (True, False)))


def test_reading_an_absent_optional_is_an_error():
    conversion = converted(parse("g (optional(float[n]) o) => (y) { y = OptionalGetElement(o) }"))
    with pytest.raises(OnnxferryError, match="an optional that is absent was read"):
        conversion.run({"o": None})


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(u, x)",
        "y = MatMul(u, u)",
        "y = GlobalMaxPool(u)",
        "y, places = TopK<axis=1>(u, one)",
        "places = ArgMax<axis=-1>(u) y = GatherElements<axis=-1>(u, places)",
        "parts = SplitToSequence<axis=-1>(u) y = ConcatFromSequence<axis=0>(parts)",
    ],
)
def test_a_rank_may_be_known_only_in_a_run(body):
    model = parse(f"""g (bool c, float[1, 2, 3, 3] x) => (y) <int64[1] one = {{1}}> {{
        u = If(c) <then_branch = t () => (a) {{ a = Squeeze(x) }}, else_branch = e () => (b) {{ b = Neg(x) }}>
        {body}
    }}""")
    assert_agree(model, *({"c": np.array(c), "x": D.floats(1, 2, 3, 3)} for c in (True, False)))


def test_a_rank_beyond_those_converted_fails_in_the_run():
    conversion = converted(parse("g (float[] x) => (y) { y = Hardmax(x) }"))
    assert conversion.run({"x": np.float32([1, 2])})["y"].tolist() == [0, 1]
    with pytest.raises(OnnxferryError, match="TensorFlow cannot run the model"):
        conversion.run({"x": np.ones([1] * 7, "f")})


def test_a_loop_reads_the_last_of_a_sequence_that_starts_empty():
    model = parse("""g (int64 n, float[2, 3] x, float[2, 2] w) => (seq(float[]) s)
        <int64 zero = {0}, int64 end = {-1}> {
        none = SequenceEmpty()
        s = Loop(n, , none) <body = b (int64 i, bool c, seq(float[]) old) => (bool g, seq(float[]) new) {
            g = Identity(c)
            first = Equal(i, zero)
            v = If(first) <
                then_branch = t () => (p) { p = Identity(x) },
                else_branch = e () => (q) { last = SequenceAt(old, end) q = MatMul(w, last) }>
            new = SequenceInsert(old, v)
        }>
    }""")
    assert_agree(model, *trips(3, x=D.floats(2, 3), w=D.floats(2, 2)))


def test_a_branch_need_not_fit_the_rank_of_an_empty_start():
    model = parse("""g (int64 n, float[2, 3] x) => (y) <float[0] none = {}, int64 zero = {0}> {
        y = Loop(n, , none) <body = b (int64 i, bool c, float[] old) => (bool g, float[] new) {
            g = Identity(c)
            first = Equal(i, zero)
            new = If(first) <
                then_branch = t () => (p) { p = Identity(x) },
                else_branch = e () => (q) { q = Concat<axis=0>(old, x) }>
        }>
    }""")
    assert_agree(model, *trips(0, 3, x=D.floats(2, 3)))


@pytest.mark.parametrize(
    ("shape", "demand"),
    [
        ("", "Transpose<perm=[0]>(x)"),
        ("2, k", "MatMul(x, w)"),
        ("2, k", "Concat<axis=0>(x, w)"),
        ("k, 5", "Squeeze(x, zero)"),
    ],
)
@pytest.mark.parametrize(
    "unreached",
    [
        "If(no) <then_branch = t () => (a) {{ a = {} }}, else_branch = e () => (b) {{ b = Neg(x) }}>",
        """Loop(, no, w) <body = b (int64 i, bool c, float[] old) => (bool g, float[] new) {{
            g = Identity(c) a = {} total = ReduceSum<keepdims=0>(a) new = Add(old, total) }}>""",
    ],
    ids=["If", "Loop"],
)
def test_an_op_that_is_not_reached_says_nothing_of_a_shape(shape, demand, unreached):
    model = parse(f"""g (bool no, float[{shape}] x, float[3, 4] w) => (u, sizes, sum) <int64[1] zero = {{0}}> {{
        u = {unreached.format(demand)}
        sizes = Shape(x)
        sum = ReduceSum<keepdims=0>(x)
    }}""")
    assert_agree(model, {"no": np.array(False), "x": D.floats(2, 5), "w": D.floats(3, 4)})


def test_an_index_out_of_range_fails_only_in_a_run_that_takes_its_branch():
    gather = "i = Constant<value=int64[1] {5}>()  r = Gather(x, i)"
    model = parse(f"""g (float[3] x, bool c) => (float[n] y) {{
        y = If(c) <then_branch = t () => (float[k] r) {{ {gather} }}, else_branch = e () => (q) {{ q = Relu(x) }}>
    }}""")
    conversion = assert_agree(model, {"x": D.floats(3), "c": np.array(False)})
    with pytest.raises(OnnxferryError):
        conversion.run({"x": D.floats(3), "c": np.array(True)})
    with pytest.raises(OnnxferryError, match="takes index 5"):
        converted(parse(f"g (float[3] x) => (r) {{ {gather} }}"))
