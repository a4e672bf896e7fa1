import numpy as np
import onnx
import onnxruntime
import pytest

import onnxferry
from onnxferry import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.paths import Paths
from onnxferry.io.loading import load_model
from tests.debug.support import (
    COUNTDOWN_INPUTS,
    INNER,
    LOOP_IN_LOOP,
    NESTED_CASES,
    countdown,
    same_bits,
    with_functions,
)
from tests.onnx_models import CASES, parse, saved


def names(values):
    return [value.name for value in values]


def checked(part, folder):
    onnxferry.save(part.model, folder / "part.onnx", check=False)
    onnx.checker.check_model(folder / "part.onnx", full_check=True)
    return folder / "part.onnx"


def bodies_of(case):
    model = load_model(case / "model.onnx")
    paths = Paths(model)
    return [(paths.of(body), list(map(paths.of, body.outputs))) for body in list(scopes.graphs(model))[1:]]


BODIES = [pytest.param(case, *body, id=f"{case.name}:{body[0]}") for case in NESTED_CASES for body in bodies_of(case)]


@pytest.mark.parametrize(("case", "path", "outputs"), BODIES)
def test_each_body_is_valid_and_replays_what_the_trace_recorded(case, path, outputs, tmp_path):
    model, inputs = case / "model.onnx", case / "inputs.npz"
    for_any_iteration = checked(onnxferry.extract(model, path), tmp_path).rename(tmp_path / "any.onnx")
    if case.parent.name != "custom":
        onnxruntime.InferenceSession(for_any_iteration)
    recorded = onnxferry.trace(model, inputs, values=outputs).values
    for iteration in recorded[outputs[0]]:
        part = onnxferry.extract(model, path, inputs=inputs, iteration=iteration)
        expected = {output.removeprefix(f"{path}/"): recorded[output][iteration] for output in outputs}
        assert same_bits(onnxferry.run(checked(part, tmp_path), part.inputs), expected)
        assert same_bits(onnxferry.run(for_any_iteration, part.inputs), expected)
    if not recorded[outputs[0]]:
        with pytest.raises(OnnxferryError, match="never runs"):
            onnxferry.extract(model, path, inputs=inputs)


def test_captured_values_become_inputs_and_outer_initializers_come_along():
    graph = onnxferry.extract(LOOP_IN_LOOP / "model.onnx", INNER).model.graph
    assert names(graph.inputs) == ["inner_i", "inner_go", "inner_state", "outer_i"]
    assert sorted(graph.initializers) == ["inner_scale", "middle_bias", "top_weight"]


def test_the_command_writes_what_plain_onnx_runtime_can_replay(ferry, tmp_path):
    onnx.save(countdown(), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **COUNTDOWN_INPUTS)
    out = tmp_path / "bödy 1.onnx"
    replay = ["--inputs", tmp_path / "in.npz", "--iteration", "2,3"]
    done = ferry("extract", tmp_path / "m.onnx", "outer/body/inner/body", *replay, "-o", out)
    assert (done.status, done.err) == (0, "")
    inputs = dict(np.load(tmp_path / "bödy 1.inputs.npz"))
    assert (inputs["j"], inputs["c"].tolist()) == (3, [0.5, 85])
    np.testing.assert_array_equal(
        onnxruntime.InferenceSession(out).run(["root"], inputs)[0], np.sqrt(np.float32([np.nan, 84]))
    )


def test_the_part_between_values_inside_a_body(tmp_path):
    model, inputs = LOOP_IN_LOOP / "model.onnx", LOOP_IN_LOOP / "inputs.npz"
    part = onnxferry.extract(model, INNER, start=["product"], end=["moved"], inputs=inputs, iteration=(2, 1))
    assert names(part.model.graph.inputs) == ["product", "outer_i"]
    assert [node.op_type for node in part.model.graph] == ["Add", "Cast", "Mul", "Add"]
    recorded = onnxferry.trace(model, inputs, values=[f"{INNER}/moved"]).values[f"{INNER}/moved"]
    assert same_bits(onnxferry.run(checked(part, tmp_path), part.inputs), {"moved": recorded[2, 1]})


def test_a_part_may_begin_outside_the_body_in_which_it_ends(tmp_path):
    model = parse("""g (float[2] x, bool c) => (float[2] y) {
        a = Abs (x) b = Neg (a) other = Exp (x)
        [if] y = If (c) <then_branch = t () => (float[2] u) { u = Add (b, other) },
                         else_branch = e () => (float[2] v) { v = Relu (x) }>
    }""")
    part = onnxferry.extract(model, start=["a"], end=["if/then_branch/u"])
    assert onnxferry.run(checked(part, tmp_path), {"a": [1.0, 2], "other": [10.0, 20]})["u"].tolist() == [9, 18]


def test_a_cut_may_part_the_outputs_of_one_node(tmp_path):
    model = parse("g (float[4] x) => (float[2] y) { a, b = Split (x) y = Sub (a, b) }")
    part = checked(onnxferry.extract(model, start=["a"]), tmp_path)
    assert onnxferry.run(part, {"a": [10.0, 20], "x": [1.0, 2, 3, 4]})["y"].tolist() == [7, 16]


def test_a_whole_if_keeps_the_initializer_that_only_a_branch_reads(tmp_path):
    case = CASES / "control/three_nested_ifs"
    part = onnxferry.extract(case / "model.onnx", "if_level1", inputs=case / "inputs.npz")
    assert list(part.model.graph.initializers) == ["offset"]
    onnxferry.run(checked(part, tmp_path), part.inputs, expect=case / "expected.npz")


@pytest.mark.parametrize(
    ("path", "iteration", "result"),
    [("second", (), -4), ("lab::Block", (), 4), ("lab::Scale", (), 2), ("lab::Block/repeat/body", (0,), 3)],
)
def test_functions_calls_and_bodies_in_functions(path, iteration, result, tmp_path):
    part = onnxferry.extract(with_functions(), path, inputs={"x": [[1.0, 2.0]]}, iteration=iteration)
    assert list(onnxferry.run(checked(part, tmp_path), part.inputs).values())[-1].tolist() == [[result, 2 * result]]


def test_a_body_that_fails_gets_the_inputs_on_which_it_does():
    model = parse("""g (float[3] x, int64 n) => (float[k] y) <int64 two = {2}> {
        [loop] y = Loop (n, "") <body = b (int64 i, bool go) => (bool on, float t) {
            at = Mul (i, two) t = Gather (x, at) on = Identity (go)
        }>
    }""")
    part = onnxferry.extract(
        model, "loop/body", start=["at"], end=["t"], inputs={"x": [5.0, 6, 7], "n": 9}, iteration=[2]
    )
    assert part.inputs["at"] == 4
    with pytest.raises(OnnxferryError, match="out of data bounds"):
        onnxferry.run(part.model, part.inputs)


GROWING = """g (float[1] x, int64 n) => (float[k] y) {{
    [loop] y = Loop (n, , x) <body = b (int64 i, bool go, {received} s) => (bool on, {returned} t) {{
        t = Concat <axis = 0> (s, x) on = Identity (go)
    }}>
}}"""


@pytest.mark.parametrize(("received", "returned"), [("float[]", "float[]"), ("float[1]", "float[2]")])
def test_a_growing_value_is_not_held_to_its_first_size(received, returned, tmp_path):
    part = onnxferry.extract(parse(GROWING.format(received=received, returned=returned)), "loop/body")
    inputs = {"i": 4, "go": True, "s": [1.0] * 5, "x": [2.0]}
    assert onnxferry.run(checked(part, tmp_path), inputs)["t"].tolist() == [1, 1, 1, 1, 1, 2]


def test_ranks_that_only_a_run_can_tell(tmp_path):
    model = parse("""g (float[a, b] x, bool c) => (float[a, b] y) {
        flat = Squeeze (x)
        [if] y = If (c) <then_branch = t () => (float[] u) { u = Abs (flat) },
                         else_branch = e () => (float[] v) { v = Squeeze (flat) }>
    }""")
    graph = onnx.load(checked(onnxferry.extract(model, "if/else_branch"), tmp_path)).graph
    assert [len(value.type.tensor_type.shape.dim) for value in (*graph.input, *graph.output)] == [2, 2]


def test_an_overridden_default_is_replayed(tmp_path):
    model = parse("""g (float x, bool c, float k = {2}) => (float y) {
        [if] y = If (c) <then_branch = t () => (float u) { u = Mul (x, k) },
                         else_branch = e () => (float v) { v = Abs (x) }>
    }""")
    part = onnxferry.extract(model, "if/then_branch", inputs={"x": 3.0, "c": True, "k": 5.0})
    assert onnxferry.run(checked(part, tmp_path), part.inputs)["u"] == 15
    assert onnxferry.run(part.model, {"x": 3.0})["u"] == 6


def test_a_runtimes_own_op_in_the_default_domain_is_written_out(tmp_path):
    case = CASES / "faulty/runtime_only_op_in_default_domain"
    part = onnxferry.extract(case / "model.onnx", end=names(onnx.load(case / "model.onnx").graph.output))
    assert onnxferry.run(checked(part, tmp_path), case / "inputs.npz", expect=case / "expected.npz")


def test_the_model_is_left_unchanged():
    model = with_functions()
    before = model.SerializeToString()
    onnxferry.extract(model, "second", iteration=())
    onnxferry.view(model, trace=onnxferry.trace(model)).html()
    assert model.SerializeToString() == before


REPLAY = ["--inputs", LOOP_IN_LOOP / "inputs.npz", "--iteration"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "give a PATH"),
        (["inner_loop/body"], 1, f"Did you mean {INNER}"),
        ([f"{INNER}/moved"], 1, "--to"),
        ([INNER, *REPLAY, "1"], 1, "outer_loop, inner_loop"),
        ([INNER, *REPLAY, "1,7"], 1, "runs last at outer_loop 2, inner_loop 1"),
        ([INNER, *REPLAY, "2,1", "--max-iterations", "3"], 1, "--max-iterations"),
        ([INNER, "--from", "drift", "--to", "shifted"], 1, "do not depend on 'drift'"),
        (["--to", "y", "--to", f"{INNER}/moved"], 1, "different bodies"),
    ],
)
def test_the_command_refuses_and_writes_nothing(ferry, tmp_path, arguments, status, words):
    done = ferry("extract", LOOP_IN_LOOP / "model.onnx", *arguments, "-o", tmp_path / "out.onnx")
    assert done.status == status
    assert words in done.err
    assert not list(tmp_path.iterdir())


def test_the_replayed_inputs_never_replace_the_given_ones(ferry, tmp_path):
    given = tmp_path / "body.inputs.npz"
    given.write_bytes((LOOP_IN_LOOP / "inputs.npz").read_bytes())
    done = ferry("extract", LOOP_IN_LOOP / "model.onnx", INNER, "--inputs", given, "-o", tmp_path / "body.onnx")
    assert "replace an input" in done.err
    assert list(tmp_path.iterdir()) == [given]


def test_a_body_is_taken_as_the_tree_prints_it():
    (printed,) = [line.split()[0] for line in str(onnxferry.view(countdown())).splitlines() if "inner/body" in line]
    assert names(onnxferry.extract(countdown(), printed).model.graph.outputs) == ["still", "d", "root"]


def test_any_call_of_a_function_is_taken_as_the_trace_prints_it(ferry, tmp_path):
    model, inputs, body = with_functions(), {"x": [[1.0, 2.0]]}, "second > lab::Block/repeat/body"
    # The first call makes 4x. The second scales that by -3, and adds 4x in each iteration.
    traced = onnxferry.trace(model, inputs, values=[f"{body}/t"])
    assert list(traced.values) == [f"{body}/t"]
    assert traced.values[f"{body}/t"][(0,)].tolist() == [[-8, -16]]
    for path, end in [(f"{body}/", []), (body, ["t"]), ("", [f"{body}/t"])]:
        part = onnxferry.extract(model, path, end=end, inputs=inputs, iteration=(0,))
        assert list(onnxferry.run(part.model, part.inputs).values())[-1].tolist() == [[-8, -16]]
    part = onnxferry.extract(model, "second > lab::Block/scale > lab::Scale", inputs=inputs)
    assert list(onnxferry.run(part.model, part.inputs).values())[-1].tolist() == [[-12, -24]]
    with pytest.raises(OnnxferryError, match="Choose one of 'first > lab::Block'"):
        onnxferry.extract(model, "third > lab::Block")
    done = ferry("extract", saved(model, tmp_path / "m.onnx"), "lab::Block", "-o", tmp_path / "out.onnx")
    assert "'second > PATH'" in done.err


def test_what_a_node_captures_from_its_own_graph_becomes_an_input(tmp_path):
    model = parse("""g (float[2] x, int64 n) => (float[2] y) {
        start = Neg (x) step = Mul (start, start)
        [loop] y = Loop (n, "", start) <body = b (int64 i, bool go, float[2] a) => (bool on, float[2] t) {
            t = Add (a, step) on = Identity (go)
        }>
    }""")
    part = onnxferry.extract(model, "loop", inputs={"x": [1.0, 2.0], "n": 2})
    assert [node.op_type for node in part.model.graph] == ["Loop"]
    assert part.inputs["step"].tolist() == [1, 4]
    assert onnxferry.run(checked(part, tmp_path), part.inputs)["y"].tolist() == [1, 6]


def test_a_branch_that_returns_an_outer_value_as_it_is_is_refused():
    model = parse("""g (float[2] x, bool c) => (float[2] y) {
        h = Neg (x)
        [if] y = If (c) <then_branch = t () => (float[2] h) {}, else_branch = e () => (float[2] k) { k = Abs (h) }>
    }""")
    with pytest.raises(OnnxferryError, match="if/then_branch returns a value that it does not compute"):
        onnxferry.extract(model, "if/then_branch")


def test_a_start_that_a_loop_hands_to_the_body_is_explained():
    with pytest.raises(OnnxferryError, match="another name there"):
        onnxferry.extract(countdown(), "outer/body", start=["x"], end=["b"])


@pytest.mark.parametrize(
    ("node", "warns"),
    [("RandomUniformLike <seed = 3.0> (x)", True), ("Dropout (x, , yes)", True), ("Dropout (x, , no)", False)],
)
def test_a_replay_that_draws_random_numbers_comes_with_a_warning(caplog, node, warns):
    model = parse(f"g (float[2] x) => (float[2] y) <bool yes = {{1}}, bool no = {{0}}> {{ [draw] y = {node} }}")
    onnxferry.extract(model, "draw", iteration=())
    assert ("random numbers, at draw" in caplog.text) == warns


def test_an_endless_loop_does_not_hang_the_run_that_looks_for_ranks():
    model = parse("""g (float[n] x, int64[k] axes) => (float[] y) {
        [loop] r = Loop ("", "", x) <body = b (int64 i, bool go, float[n] a) => (bool on, float[n] t) {
            t = Neg (a) on = Identity (go)
        }>
        y = Unsqueeze (r, axes)
    }""")
    with pytest.raises(OnnxferryError, match="rank of 'y' is unknown"):
        onnxferry.extract(model, end=["y"], inputs={"x": [1.0], "axes": [0]}, max_iterations=50)


@pytest.mark.parametrize(
    ("path", "iteration", "result"),
    [
        ("lab::Block/scale", (), -12),
        ("lab::Block/scale > lab::Scale/multiply", (), -12),
        ("lab::Block/repeat", (), -4),
        ("lab::Block/repeat/body/add", (1,), -4),
    ],
)
def test_a_node_in_the_second_call_of_a_function_is_that_of_the_second(path, iteration, result, tmp_path):
    part = onnxferry.extract(with_functions(), f"second > {path}", inputs={"x": [[1.0, 2.0]]}, iteration=iteration)
    (output,) = onnxferry.run(checked(part, tmp_path), part.inputs).values()
    assert output.tolist() == [[result, 2 * result]]


def test_a_node_that_only_the_runtime_takes_is_written_as_it_is(ferry, tmp_path):
    model = parse("""g (float[1, 16] x) => (float[a, b, c, d] y) <int64 step = {4}, int64 length = {8}> {
        [stft] y = STFT (x, step, "", length)
    }""")
    done = ferry("extract", saved(model, tmp_path / "m.onnx"), "stft", "-o", tmp_path / "part.onnx")
    assert (done.status, "breaks the standard at stft" in done.err) == (0, True)
    assert same_bits(onnxferry.run(tmp_path / "part.onnx"), onnxferry.run(model))


def test_a_shape_sizes_the_inputs_that_each_command_makes_up():
    model, shape = parse("g (float[n, ?] x) => (float[n, ?] y) { [neg] y = Neg (x) }"), {"x": (5, 7)}
    outputs = onnxferry.run(model, shape=shape)
    assert outputs["y"].shape == (5, 7)
    assert same_bits(onnxferry.trace(model, shape=shape).outputs, outputs)
    assert same_bits(onnxferry.view(model, shape=shape).trace.outputs, outputs)
    assert same_bits(onnxferry.extract(model, "neg", iteration=(), shape=shape).inputs, outputs.inputs)


def test_made_up_inputs_that_fail_give_way_to_those_that_run_finds():
    model = parse("""g (float[n] x) => (float[a] y) <int64[1] zero = {0}> {
        some = Abs (x) only = Squeeze (some) back = Unsqueeze (only, zero) pair = Concat <axis = 0> (back, x)
        [last] y = Neg (pair)
    }""")
    outputs = onnxferry.run(model)
    assert outputs.inputs["x"].shape == (1,)
    assert onnxferry.trace(model, dims={"n": 2}).stop.reason == "failure"
    assert same_bits(onnxferry.trace(model).outputs, outputs)
    assert same_bits({"y": -onnxferry.extract(model, "last", iteration=()).inputs["pair"]}, outputs)
