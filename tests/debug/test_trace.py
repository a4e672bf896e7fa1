import json
import tracemalloc
from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import onnxferry
from onnxferry.api.targets import RUNTIMES
from onnxferry.data import flatten
from onnxferry.debug.trace import recorder
from onnxferry.ops import Input, Op, Output
from onnxferry.runtime.sessions import ort_session
from tests.debug.support import (
    COUNTDOWN_INPUTS,
    LOOP_IN_LOOP,
    NESTED_CASES,
    countdown,
    counter,
    same_bits,
    with_functions,
)
from tests.onnx_models import CASES, on_ort, parse, saved

ROOT = "outer/body/inner/body/root"


def table(traced):
    return {row[0].strip(): row[1:] for row in traced.rows()}


@pytest.mark.parametrize("runtime", ["ort", "reference"])
@pytest.mark.parametrize(
    "case", [*NESTED_CASES, *CASES.glob("plain/*"), CASES / "custom/gpt2_with_past"], ids=lambda c: c.name
)
def test_tracing_changes_no_bit_and_gives_the_expected_results(case, runtime):
    arguments = case / "model.onnx", case / "inputs.npz"
    outputs = onnxferry.trace(*arguments, runtime=runtime).outputs
    assert same_bits(outputs, onnxferry.run(*arguments, runtime=runtime))
    facts, got = json.loads((case / "case.json").read_text()), flatten(outputs)
    with np.load(case / "expected.npz") as expected:
        assert set(got) == set(expected)
        for name, array in expected.items():
            np.testing.assert_allclose(got[name], array, rtol=facts.get("rtol", 1e-4), atol=facts.get("atol", 1e-5))


@pytest.mark.parametrize("holder", ["initializer", "constant", "input of IR 3"])
def test_a_weight_stays_a_weight_whose_product_rounds_as_in_a_plain_run(holder):
    old = holder == "input of IR 3"
    model = parse(
        f"""g (float[1, 300] x, int64 n, bool start {", float[300, 300] w" * old}) => (float[1, 300] y) {{
            y = Loop (n, start, x) <body = b (int64 i, bool go, float[1, 300] s) => (bool on, float[1, 300] t) {{
                t = MatMul (s, w)
                on = Identity (go)
            }}>
        }}""",
        11,
    )
    model.ir_version = 3 if old else 8
    numbers = np.random.default_rng(0)
    weight = numpy_helper.from_array(numbers.standard_normal((300, 300), np.float32), "w")
    if holder == "constant":
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
    else:
        model.graph.initializer.append(weight)
    inputs = {"x": numbers.standard_normal((1, 300), np.float32), "n": 3, "start": True}
    assert same_bits(onnxferry.trace(model, inputs).outputs, onnxferry.run(model, inputs))


HALVES = {
    "a chain": "a = Sin (x) b = Mul (a, x) c = Exp (b) y = Div (c, a)",
    "a body": """y = Loop (n, , x) <body = g (int64 i, bool go, float16[64] s) => (bool on, float16[64] t) {
        a = Sin (s) b = Mul (a, x) t = Cos (b) on = Identity (go) }>""",
    "past a loop": """a = Sin (x) b = Exp (a) c = Cos (b)
        d = Loop (n, , c) <body = g (int64 i, bool go, float16[64] s) => (bool on, float16[64] t) {
            u = Sin (s) t = Mul (u, a) on = Identity (go) }>
        e = Mul (d, b) y = Div (e, a)""",
}


@pytest.mark.parametrize("nodes", HALVES.values(), ids=HALVES)
def test_float16_which_onnx_runtime_widens_between_nodes_keeps_its_bits(nodes, caplog):
    model = parse(f"g (float16[64] x, int64 n) => (float16[64] y) {{ {nodes} }}")
    assert same_bits(onnxferry.trace(model).outputs, onnxferry.run(model))
    assert ("roundings" in caplog.text) == (nodes == HALVES["past a loop"])


def test_an_op_that_onnx_runtime_expands_only_with_known_ranks():
    model = parse(
        """g (float[n, 2, 5] x, float[2, 1, 3] w) => (float[n, 2, 5] y, float[n, 2, 2] s) {
            y, s = CausalConvWithState (x, w)
        }""",
        27,
    )
    assert same_bits(onnxferry.trace(model).outputs, onnxferry.run(model))


def test_the_table_has_counts_ranges_and_means():
    rows = table(onnxferry.trace(countdown(), {"x": np.array([30, 100], np.float32)}))
    assert rows["outer/body/inner/body/"][0] == "24"
    # The means of 29 down to 6 and of 99 down to 76.
    assert rows["d"] == ("24", "float32[2]", "6 to 99", "52.5")


def test_branches_and_changing_shapes_and_sequences_show():
    def rows(name):
        return table(onnxferry.trace(CASES / name / "model.onnx", CASES / name / "inputs.npz"))

    growing = rows("control/torch_growing_loop_in_if")
    assert (growing["/If/then_branch/"][1], growing["/If/else_branch/"][1]) == ("taken", "not taken")
    with np.load(CASES / "control/torch_growing_loop_in_if/expected.npz") as expected:
        assert any(row[1].endswith(f"-> int64{list(expected['tokens'].shape)}") for row in growing.values())
    assert rows("sequence/torch_append_and_stack")["17"][1].startswith("sequence of 0 -> sequence of ")


def test_one_iteration_can_be_singled_out():
    traced = onnxferry.trace(countdown(), COUNTDOWN_INPUTS, values=["outer/body/inner/body/lower"], iteration=(1, 4))
    (saved,) = traced.values.values()
    assert {key: array.tolist() for key, array in saved.items()} == {(1, 4): [4.5, 89]}
    assert table(traced)["d"][0] == "1"


def test_it_stops_at_the_first_nan_and_names_the_node_the_iteration_and_the_inputs():
    traced = onnxferry.trace(countdown(), COUNTDOWN_INPUTS, stop_at_nan=True)
    assert (traced.stop.reason, traced.stop.path, traced.stop.iteration) == ("nonfinite", ROOT, (2, 3))
    assert "outer 2, inner 3" in traced.stop.message
    assert "outer/body/inner/body/take_root (Sqrt)" in traced.stop.message
    assert "outer/body/inner/body/d: float32[2], -0.5 to 84" in traced.stop.message
    assert traced.outputs == {}
    assert table(traced)["root"][0] == "16"


def test_infinities_stop_it_unless_they_are_allowed():
    model = parse("g (float[2] x) => (float[2] y) { a = Log (x) b = Exp (a) y = Sub (a, a) }")
    inputs = {"x": [0.0, 1.0]}
    assert onnxferry.trace(model, inputs, stop_at_nan=True).stop.path == "a"
    assert onnxferry.trace(model, inputs, stop_at_nan=True, allow_infinity=True).stop.path == "y"
    assert table(onnxferry.trace(model, inputs))["a"][2] == "0, 1 NaN or infinite"


@pytest.mark.parametrize("form", ["kernel", "body"])
def test_a_custom_op_is_one_node_of_the_trace(form):
    op = Op(
        "lab", "Root", doc="A root.", inputs=[Input("X", "float", "Any.")], outputs=[Output("Y", "float", "Its root.")]
    )
    op.shapes(lambda node, x: x)
    op.kernel(lambda node, x: np.sqrt(x)) if form == "kernel" else op.body(lambda b, node, x: b.Abs(b.Sqrt(x)))
    model = countdown()
    node = model.graph.node[0].attribute[0].g.node[0].attribute[0].g.node[1]
    node.domain, node.op_type = "lab", "Root"
    model.opset_import.add(domain="lab", version=1)
    stop = onnxferry.trace(model, COUNTDOWN_INPUTS, ops=[op], stop_at_nan=True).stop
    assert (stop.path, stop.iteration) == (ROOT, (2, 3))
    assert "take_root (Root)" in stop.message
    assert "-0.5 to 84" in stop.message


def test_values_in_functions_are_recorded_for_each_call():
    traced = onnxferry.trace(with_functions(), {"x": [[1.0, 2.0]]}, values=["lab::Scale/b", "lab::Block/repeat/body/t"])
    assert {path: [array.tolist() for array in saved.values()] for path, saved in traced.values.items()} == {
        "first > lab::Block/scale > lab::Scale/b": [[[2, 4]]],
        "second > lab::Block/scale > lab::Scale/b": [[[-12, -24]]],
        "first > lab::Block/repeat/body/t": [[[3, 6]], [[4, 8]]],
        "second > lab::Block/repeat/body/t": [[[-8, -16]], [[-4, -8]]],
    }


def test_an_endless_loop_stops_at_the_limit():
    model = countdown()
    model.graph.node[0].input[0] = ""
    stop = onnxferry.trace(model, COUNTDOWN_INPUTS, max_iterations=700).stop
    assert (stop.reason, stop.path, stop.iteration) == ("limit", "outer", (100,))
    assert "700 iterations" in stop.message
    assert "--max-iterations" in stop.message
    assert onnxferry.trace(counter(), {"count": 700}, max_iterations=700).stop is None


def test_a_failure_names_the_iteration_and_keeps_what_came_before():
    model = parse("""g (float[3] x, int64 n) => (float[k] y) {
        [loop] y = Loop (n, "") <body = b (int64 i, bool go) => (bool on, float t) {
            [pick] t = Gather (x, i)
            on = Identity (go)
        }>
    }""")
    traced = onnxferry.trace(model, {"x": [5.0, 6, 7], "n": 9})
    assert (traced.stop.reason, traced.stop.iteration) == ("failure", (3,))
    assert "loop 3" in traced.stop.message
    assert "pick" in traced.stop.message
    assert table(traced)["t"][2] == "5 to 7"


def test_memory_does_not_grow_with_the_iterations():
    def peak(count):
        tracemalloc.start()
        traced = onnxferry.trace(counter(), {"count": count})
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_array_equal(traced.outputs["sums"], np.arange(1, count + 1, dtype=np.float32))
        return most

    peak(1)
    # The stacked output itself takes 4 bytes an iteration, twice.
    assert (peak(24_000) - peak(4_000)) / 20_000 < 24


def samples_of(traced, path):
    return next(series.samples for place, (series, _) in traced.by_place().items() if place.path == path)


@pytest.mark.parametrize("seed", range(4))
def test_a_long_series_keeps_few_samples_whose_spans_miss_nothing(seed):
    numbers = np.random.default_rng(seed)
    values = numbers.standard_normal((numbers.integers(300, 4000), 3)).astype(np.float32)
    values[first := numbers.integers(len(values)), 0] = np.nan
    model = parse("""g (float[n, 3] x) => (float[n, 3] y) {
        [scan] y = Scan (x) <num_scan_inputs = 1, body = b (float[3] row) => (float[3] same) { same = Identity (row) }>
    }""")
    samples = samples_of(onnxferry.trace(model, {"x": values}), "scan/body/same")
    assert len(samples) <= 256 + 8 + 1
    assert [sample.iteration for sample in samples[-8:]] == [(at,) for at in range(len(values) - 8, len(values))]
    assert [sample.iteration for sample in samples if sample.span.nonfinite] == [(first,)]
    for sample, following in zip(samples, [*(each.ordinal for each in samples[1:]), len(values)], strict=True):
        assert sample.range.high == np.nanmax(values[sample.ordinal])
        assert sample.span.high == np.nanmax(values[sample.ordinal : following])


def test_a_kept_iteration_has_the_last_of_the_loop_within_it():
    model = countdown()
    model.graph.initializer[0].int64_data[0], model.graph.initializer[1].int64_data[0] = 300, 7
    traced = onnxferry.trace(model, {"x": [1000.5, 5000]})
    outer, inner = ({each.iteration for each in samples_of(traced, path)} for path in ("outer/body/a", ROOT))
    assert len(outer) < 300
    assert {(*each, 6) for each in outer} <= inner
    assert {each[:1] for each in inner} == outer
    assert [(first.path, first.iteration) for first in traced.nonfinite] == [(ROOT, divmod(1000, 7))]


def test_the_first_infinity_and_the_first_nan_are_named_without_a_stop(ferry, tmp_path):
    model = parse("g (float x) => (float y) { z = Sub (x, x) huge = Div (x, z) none = Mul (huge, z) y = Neg (none) }")
    done = ferry("trace", saved(model, tmp_path / "m.onnx"))
    assert done.status == 0
    assert done.out.endswith("The first infinity is in huge.\nThe first NaN is in none.\n")


def test_a_range_of_iterations_is_recorded(ferry, tmp_path):
    traced = onnxferry.trace(countdown(), COUNTDOWN_INPUTS, values=[ROOT], iteration=(range(1, 3), 4))
    assert list(traced.values[ROOT]) == [(1, 4), (2, 4)]
    model = saved(countdown(), tmp_path / "m.onnx")
    assert ferry("trace", model, "--value", ROOT, "--iteration", "1,2-4").out.count("  outer 1, inner") == 3
    assert ferry("trace", model, "--iteration", "4-2").status == 2


def test_too_many_values_to_save_end_the_trace_with_advice(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_SAVED_ARRAYS", 10)
    traced = onnxferry.trace(counter(), {"count": 50}, values=["loop/body/next"])
    assert "--iteration" in traced.stop.message
    assert len(traced.values["loop/body/next"]) == 10


@pytest.mark.parametrize("case", NESTED_CASES, ids=lambda case: case.name)
def test_the_runtimes_agree_on_the_cases(case):
    traced = onnxferry.trace(case / "model.onnx", case / "inputs.npz", compare="reference")
    assert traced.stop is None
    assert "match the reference runtime" in traced.agreement


def test_any_runtime_serves_and_its_first_wrong_value_is_named(monkeypatch):
    @contextmanager
    def unsigned(model, registry):
        """Needs ranks, as TensorFlow does, and loses the sign under a root."""
        assert all(value.shape is not None for value in model.graph.inputs)
        with ort_session(model, registry) as session:
            yield lambda feeds: {name: np.asarray(np.nan_to_num(array)) for name, array in session(feeds).items()}

    monkeypatch.setitem(RUNTIMES, "unsigned", lambda: unsigned)
    stop = onnxferry.trace(countdown(), COUNTDOWN_INPUTS, compare="unsigned").stop
    assert (stop.reason, stop.path, stop.iteration) == ("difference", ROOT, (2, 3))
    assert "nan at [0], expected 0.0" in stop.message


def test_a_model_matches_its_adapted_form():
    case = CASES / "custom/contrib_op_in_loop"
    adapted = onnxferry.adapt(case / "model.onnx", "onnx")
    traced = onnxferry.trace(case / "model.onnx", case / "inputs.npz", compare_model=adapted)
    assert traced.stop is None
    assert "counterpart" not in traced.agreement


def test_a_slow_drift_is_named_where_it_passes_the_tolerance():
    other = counter()
    other.graph.initializer[1].float_data[0] = 1 + 2**-10
    traced = onnxferry.trace(counter(), {"count": 600}, compare_model=other, rtol=0, atol=300.5 * 2**-10)
    assert (traced.stop.path, traced.stop.iteration) == ("loop/body/next", (300,))


def test_models_of_other_types_are_compared_by_their_numbers():
    def model(dtype, op):
        return parse(f"g ({dtype}[4] x) => ({dtype}[4] y) {{ a = Tanh (x) y = {op} (a) }}")

    assert onnxferry.trace(model("double", "Abs"), compare_model=model("float", "Abs")).stop is None
    assert onnxferry.trace(model("double", "Abs"), compare_model=model("float", "Neg")).stop.path == "y"


@pytest.mark.parametrize(("ours", "theirs"), [(6, 5), (5, 6)])
def test_loops_of_different_lengths_part(ours, theirs):
    models = [countdown(), countdown()]
    for model, count in zip(models, (ours, theirs), strict=True):
        model.graph.initializer[1].int64_data[0] = count
    stop = onnxferry.trace(models[0], {"x": [50.0, 60.0]}, compare_model=models[1]).stop
    assert stop.reason == "difference"
    assert stop.iteration == ((0, 5) if ours > theirs else (0,))


def test_models_that_share_no_value_are_refused():
    one, other = (parse(f"g (float x) => (float {name}) {{ {name} = Abs (x) }}") for name in "yz")
    with pytest.raises(onnxferry.OnnxferryError, match="nothing to compare"):
        onnxferry.trace(one, compare_model=other)


def test_the_command_saves_chosen_values_and_outputs(ferry, tmp_path):
    model, inputs, out = LOOP_IN_LOOP / "model.onnx", LOOP_IN_LOOP / "inputs.npz", tmp_path / "vàl ues.npz"
    done = ferry("trace", model, "--inputs", inputs, "--value", "outer_loop/body/inner_result", "-o", out)
    assert (done.status, done.err) == (0, "")
    assert "outer_loop 2" in done.out
    history = onnxruntime.InferenceSession(model).run(["history"], dict(np.load(inputs)))[0]
    with np.load(out) as saved:
        assert list(saved) == ["y", "history", *(f"outer_loop/body/inner_result@{at}" for at in range(3))]
        np.testing.assert_allclose(saved["outer_loop/body/inner_result@1"], history[1], rtol=1e-5)


def test_the_command_prints_the_table_and_fails_when_the_trace_stops(ferry, tmp_path):
    onnx.save(countdown(), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **COUNTDOWN_INPUTS)
    done = ferry("trace", tmp_path / "m.onnx", "--inputs", tmp_path / "in.npz", "--stop-at-nan")
    assert done.status == 1
    assert "outer/body/inner/body/" in done.out
    assert done.err.startswith("error: stopped at the first NaN")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--value", "product"], 1, "Did you mean outer_loop/body/inner_loop/body/product"),
        (["--iteration", "2,x"], 2, "as in 2,5"),
        (["--iteration", "1,1,1"], 1, "2 deep"),
        (["--compare", "ort"], 2, "another runtime"),
        (["--allow-infinity"], 2, "--stop-at-nan"),
        (["-o", LOOP_IN_LOOP / "model.onnx"], 1, "replace an input"),
        (["--compare-model", CASES / "control/three_nested_ifs/model.onnx"], 1, "to compare with"),
    ],
)
def test_the_command_refuses(ferry, arguments, status, words):
    done = ferry("trace", LOOP_IN_LOOP / "model.onnx", *arguments)
    assert done.status == status
    assert words in done.err


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("y = If (x) <then_branch = t () => (bool[2] a) { a = Not (x) }>", "else_branch is missing"),
        (
            "y = Loop (, x, x) <body = b (int64 i, bool c, bool[2] s) => (bool c, bool[2] t) { t = Not (s) }>",
            "one number",
        ),
        ("y = Loop (, , x) <body = b (int64 i, bool c, bool[2] s) => (bool d) { d = Not (c) }>", "does not fit"),
        ("y = Scan (x) <num_scan_inputs = 1>", "body is missing"),
        ("y = Scan (x) <body = b (bool a) => (bool t) { t = Not (a) }>", "num_scan_inputs"),
        (
            "y = Scan (x) <num_scan_inputs = 1, scan_input_axes = [3], body = b (bool a) => (bool t) { t = Not (a) }>",
            "scan_input_axes",
        ),
        (
            "y = Scan (x) <num_scan_inputs = 1, body = b (bool a) => (seq(bool) t) { t = SequenceConstruct (a) }>",
            "no tensor",
        ),
    ],
)
def test_faulty_control_flow_is_named(nodes, words):
    model = parse(f"g (bool[2] x) => (bool[2] y) {{ {nodes} }}".replace("(,", '("",'))
    assert words in onnxferry.trace(model).stop.message


def test_an_omitted_condition_has_the_rank_that_the_body_declares():
    model = parse("""g (int64 n) => (bool[k, 1] y) {
        y = Loop (n, "") <body = b (int64[1] i, bool[1] go) => (bool[1] on, bool[1] t) {
            on = Identity (go) t = Not (go)
        }>
    }""")
    feeds = {"n": np.array(2)}
    assert same_bits(onnxferry.trace(model, feeds).outputs, {"y": on_ort(model, feeds)[0]})


@pytest.mark.parametrize("runtime", ["ort", "reference"])
def test_a_failure_hides_neither_its_node_nor_the_nan_that_caused_it(runtime):
    model = parse("""g (float[2] x, int64 n) => (float[2] y) <float one = {1}, int64 far = {9}> {
        [loop] y = Loop (n, "", x) <body = b (int64 i, bool go, float[2] a) => (bool on, float[2] d) {
            d = Sub (a, one) root = Sqrt (d) bad = IsNaN (root) flag = Cast <to = 7> (bad) at = Mul (flag, far)
            picked = Gather (x, at) on = Identity (go)
        }>
    }""")
    inputs = {"x": [2.5, 7.5], "n": 5}
    stop = onnxferry.trace(model, inputs, runtime=runtime, stop_at_nan=True).stop
    assert (stop.reason, stop.path, stop.iteration) == ("nonfinite", "loop/body/root", (2,))
    traced = onnxferry.trace(model, inputs, runtime=runtime, values=["loop/body/d"])
    assert (traced.stop.reason, traced.stop.path, traced.stop.iteration) == ("failure", "loop/body/Gather#5", (2,))
    assert "loop/body/at: int64[2], 0 to 9" in traced.stop.message
    assert [row[2] for row in traced.rows("loop/body/d")[1:]] == ["1.5 to 6.5", "0.5 to 5.5", "-0.5 to 4.5"]


def test_a_body_that_cannot_be_stepped_through_is_not_said_never_to_run():
    text = """g (float[1, 2] start, float[1, 3, 2] x) => (float[1, 2] y) {
        [scan] y = Scan ("", start, x) <num_scan_inputs = 1, body = b (float[2] a, float[2] b) => (float[2] t) {
            t = Add (a, b)
        }>
    }"""
    model = parse(text, 8)
    assert table(onnxferry.trace(model))["scan/body/"][:2] == ("?", "not stepped through")
    with pytest.raises(onnxferry.OnnxferryError, match="scan runs as one node"):
        onnxferry.trace(model, values=["scan/body/t"])
    with pytest.raises(onnxferry.OnnxferryError, match="scan runs as one node"):
        onnxferry.extract(model, "scan/body", iteration=(0,))


@pytest.mark.parametrize(("iteration", "warns"), [((3,), False), ((4,), True), ((3, 5), False), ((3, 6), True)])
def test_an_iteration_that_never_comes_is_pointed_out(caplog, iteration, warns):
    onnxferry.trace(countdown(), COUNTDOWN_INPUTS, iteration=iteration)
    assert ("had no iteration" in caplog.text) == warns


def test_a_name_that_an_npz_file_would_cut_short_is_refused(ferry, tmp_path):
    model = countdown()
    model.graph.node[0].attribute[0].g.node[0].output[1] = "ro\0ots"
    done = ferry("trace", saved(model, tmp_path / "m.onnx"), "--value", "outer/body", "-o", tmp_path / "out.npz")
    assert (done.status, "cannot hold the name" in done.err) == (1, True)
    assert not (tmp_path / "out.npz").exists()


def test_a_name_can_neither_start_a_row_nor_turn_one_around(ferry, tmp_path):
    model = countdown()
    model.graph.node[0].attribute[0].g.node[0].output[1] = "ro\nots\u202e"
    assert r"ro\nots\u202e  " in ferry("trace", saved(model, tmp_path / "m.onnx")).out


def test_a_tolerance_without_a_comparison_is_a_mistake(ferry):
    done = ferry("trace", LOOP_IN_LOOP / "model.onnx", "--rtol", "0.1")
    assert (done.status, "only with --compare" in done.err) == (2, True)


@pytest.mark.parametrize("command", [["trace"], ["run"], ["extract", "outer/body"]])
def test_a_name_that_is_not_utf8_is_no_obstacle(ferry, tmp_path, command):
    (tmp_path / "m.onnx").write_bytes(countdown().SerializeToString().replace(b"roots", b"ro\xff\xfes"))
    done = ferry(command[0], tmp_path / "m.onnx", *command[1:], "-o", tmp_path / "out")
    assert done.status == 0


def long_loop(nodes, count=700, state="float[2]"):
    """`nodes` make `next`, `shown` and `again` from `i`, `go`, `state` and the input `k`."""
    return parse(f"""g (float[2] x, float k) => ({state} y, float[a, b, c] all)
            <int64 count = {{{count}}}, int64[1] one = {{1}}, int64[1] rest = {{-1}}, int64 late = {{500}}> {{
        [loop] y, all = Loop (count, , x) <body = b (int64 i, bool go, {state} state) => (again, next, shown) {{
            {nodes}
        }}>
    }}""")


LONG_LOOPS = {
    "plain": "f = Cast <to = 1> (i) g = Mul (f, k) next = Sub (state, g) shown = Sqrt (next) again = Identity (go)",
    "ends early": "next = Mul (state, k) shown = Neg (state) again = Less (i, late)",
    "changes shape but not size": """next = Mul (state, k) shown = Neg (state) again = Identity (go)
        past = Div (i, late) rows = Add (past, one) form = Concat <axis = 0> (rows, rest)
        odd = Reshape (state, form)""",
    "fails": """past = Div (i, late) at = Add (past, one) shown = Gather (state, at)
        next = Neg (state) again = Identity (go)""",
}


@pytest.mark.parametrize("name", LONG_LOOPS)
@pytest.mark.parametrize(
    "options", [{}, {"stop_at_nan": True}, {"iteration": range(90, 510)}, {"max_iterations": 333}], ids=str
)
def test_iterations_that_run_in_batches_are_recorded_as_those_that_are_stepped_through(name, options, monkeypatch):
    model, inputs = long_loop(LONG_LOOPS[name]), {"x": [40_000.5, 1e6], "k": 0.999}
    taken, take = [], recorder.Recorder.take_batch
    monkeypatch.setattr(recorder.Recorder, "take_batch", lambda *given: taken.append(given) or take(*given))
    batched = onnxferry.trace(model, inputs, **options)
    assert taken
    # A chosen value makes its loop go step by step.
    taken.clear()
    stepped = onnxferry.trace(model, inputs, values=["loop/body/next"], **options)
    assert not taken
    assert (batched.stop, batched.nonfinite, batched.reach) == (stepped.stop, stepped.nonfinite, stepped.reach)
    assert batched.rows() == stepped.rows()
    assert repr(samples_of(batched, "loop/body/state")) == repr(samples_of(stepped, "loop/body/state"))
    assert batched.stop or same_bits(batched.outputs, onnxferry.run(model, inputs))


@pytest.mark.parametrize("position", [0, -1, 2, -3, 9])
def test_sequence_ops_in_a_body_do_what_the_runtime_does(position):
    model = parse("""g (float[2] x, int64 at) => (seq(float[2]) y, float[n, 2] picks) <int64 count = {5}> {
        start = SequenceConstruct (x, x)
        [loop] y, picks = Loop (count, , start) <body = b (int64 i, bool go, seq(float[2]) given)
                => (bool again, seq(float[2]) kept, float[2] picked) {
            length = SequenceLength (given) f = Cast <to = 1> (length) new = Mul (x, f) low = Neg (new)
            longer = SequenceInsert (given, new)
            mixed = SequenceInsert (longer, low, at)
            picked = SequenceAt (mixed, at)
            shorter = SequenceErase (mixed, i)
            kept = Identity (shorter)
            again = Identity (go)
        }>
    }""")
    inputs = {"x": [1, 2], "at": position}
    traced = onnxferry.trace(model, inputs, values=["loop/body"])
    if position == 9:
        assert (traced.stop.reason, traced.stop.iteration) == ("failure", (0,))
        return
    assert same_bits(traced.outputs, onnxferry.run(model, inputs))
    for path, by_iteration in traced.values.items():
        for sample, data in zip(samples_of(traced, path), by_iteration.values(), strict=True):
            assert (sample.range.low, sample.range.high) == (np.min(data), np.max(data))
            assert np.float32(sample.mean) == np.float32(np.mean(data))


def test_the_outputs_are_judged_as_run_judges_them():
    def model(y, factor):
        return parse(f"g (float[2] x) => (float[2] {y}) <float c = {{{factor}}}> {{ a = Abs(x)  {y} = Mul(a, c) }}")

    feeds = {"x": np.float32([1, 2])}
    near = onnxferry.trace(model("y", 100), feeds, compare_model=model("z", 100.001))
    assert "The largest difference is 0.002." in near.agreement
    assert "no counterpart" not in near.agreement
    assert "y is constant" in onnxferry.trace(model("y", 0), feeds, compare="reference").agreement
    assert onnxferry.trace(model("y", 1e-6), feeds, compare_model=model("y", 2e-6)).stop.path == "y"


def test_of_a_renamed_sequence_the_first_element_that_differs_is_named():
    def model(y, op):
        return parse(
            f"g (float[40] x) => (seq(float) {y}) {{ a = Abs(x)  {y}0 = {op}(a)  {y} = SplitToSequence({y}0) }}"
        )

    x = np.float32([0] * 3 + [1] * 37)
    stop = onnxferry.trace(model("y", "Abs"), {"x": x}, compare_model=model("z", "Neg")).stop
    assert stop.message.startswith("the output y[3] differs")


@pytest.mark.parametrize("elements", ["a", "a, x"])
def test_a_sequence_is_compared_with_the_tensors_that_it_was_split_into(elements):
    def model(op):
        return parse(f"g (float[2] x) => (seq(float[2]) y) {{ a = {op}(x)  y = SequenceConstruct({elements}) }}")

    split, feeds = onnxferry.adapt(model("Abs"), "tensorrt", compare=False), {"x": np.float32([1, 2])}
    assert split.graph.outputs[0].name == "y[0]"
    assert onnxferry.trace(model("Abs"), feeds, compare_model=split).stop is None
    assert onnxferry.trace(model("Neg"), feeds, compare_model=split).stop.reason == "difference"


@pytest.mark.parametrize(("ours", "theirs"), [("a, a", "a, a, x"), ("a, a, x", "a, a")])
def test_renamed_sequences_of_other_lengths_differ(ours, theirs):
    def model(y, elements):
        return parse(f"g (float[2] x) => (seq(float) {y}) {{ a = Abs(x)  {y} = SequenceConstruct({elements}) }}")

    stop = onnxferry.trace(model("y", ours), compare_model=model("z", theirs)).stop
    assert (stop.reason, stop.path, stop.message.startswith("the output y[2] differs")) == ("difference", "y", True)
