"""All faults in one pass, at any depth, and none at a healthy node."""

import json
import random

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import onnxferry
from onnxferry import OnnxferryError
from onnxferry.checks.rules import all_rules
from tests.checks.support import branches, found, function, graph, loop, with_weights
from tests.onnx_models import cases, normal, on_ort, saved


@pytest.mark.parametrize("case", cases("control", "custom", "plain", "sequence"), ids=lambda case: case.name)
def test_recorded_sound_models_have_no_error(case):
    assert onnxferry.check(case / "model.onnx", ["ort-cpu", "ort-cuda"]).ok


@pytest.mark.parametrize("case", cases("faulty"), ids=lambda case: case.name)
def test_recorded_faults_are_found_at_their_nodes(case):
    fault = json.loads((case / "case.json").read_text())["fault"]
    findings = onnxferry.check(case / "model.onnx").findings
    assert len(findings) == max(len(fault["nodes"]), 1)
    assert all(item.node in names.split("|") for item, names in zip(findings, fault["nodes"], strict=False))


def test_many_faults_at_any_depth_in_one_pass():
    inner = branches("[bad_add] a = Add(x, n)  [after] p = Relu(a)", "[dangling] q = Add(s, nothing)").replace(
        " y =", " t ="
    )
    nodes = f"""[mystery] m = acme.Foo(x)  [healthy] h = Relu(m)
        {loop(inner + "  [where] w = Where(c, c, c)")}
        [call] f = local.F(x)
        r = Relu(d)  [clip] k = Clip(r, low)"""
    after = function("s = Constant<value_ints = [4, 2]>()  [reshape] b = Reshape(a, s)")
    inputs, outputs = "bool c, int64 n, float[2, 3] x, double[3] d", "float[2, 3] y, double[3] k"
    assert found(graph(nodes, inputs, outputs, "double low = {1}", after=after, acme=1, local=1)) == [
        ("undefined-op", "error", "mystery"),
        ("type-mismatch", "error", "loop/body/choose/then_branch/bad_add"),
        ("undefined-value", "error", "loop/body/choose/else_branch/dangling"),
        ("no-kernel", "error", "loop/body/where"),
        ("optimizer-fails", "error", "clip"),
        ("impossible-reshape", "error", "local::F/reshape"),
    ]


def test_checking_goes_on_past_a_custom_op_with_its_types():
    nodes = "a = com.microsoft.Gelu(x)  [n] y = MatMul(a, x)"
    assert found(graph(nodes, com_microsoft=1)) == [("shape-mismatch", "error", "n")]


def test_a_function_is_judged_for_each_call_and_when_uncalled():
    after = function("[n] b = Where(a, a, a)") + function("[m] b = Relu<oops = 1>(a)", "G (a) => (b)")
    report = onnxferry.check(graph("[call] y = local.F(x)", "bool[2] x", "bool[2] y", after=after, local=1))
    assert [(item.code, item.path) for item in report.findings] == [
        ("no-kernel", "local::F/n"),
        ("unknown-attribute", "local::G/m"),
    ]
    assert "called at call" in report.findings[0].message


@pytest.mark.parametrize("node", ["Relu(x)", "LayerNormalization(x, x)"])
@pytest.mark.parametrize("name", ["__note", "__", "_note", "note__", "note"])
def test_an_attribute_is_passed_over_only_where_onnx_and_the_runtime_do(node, name):
    model = graph(f"[n] y = {node}", "float[3] x", "float[3] y")
    model.graph.node[0].attribute.append(onnx.helper.make_attribute(name, 1))

    def takes(judge, refusal):
        try:
            judge(model.SerializeToString())
        except refusal:
            return False
        return True

    by_onnx = takes(onnx.checker.check_model, onnx.checker.ValidationError)
    by_runtime = takes(onnxruntime.InferenceSession, onnxruntime.capi.onnxruntime_pybind11_state.InvalidGraph)
    assert found(model) == ([] if by_onnx and by_runtime else [("unknown-attribute", "error", "n")])


def test_every_pair_that_fails_the_optimizer_is_found():
    nodes = "".join(f"r{i} = Relu(v{i})  [clip{i}] v{i + 1} = Clip(r{i}, low)  " for i in range(40))
    model = graph(nodes + "[healthy] y = Clip(v40, low)", "double[3] v0", "double[3] y", "double low = {1}")
    assert [path for _, _, path in found(model)] == [f"clip{i}" for i in range(40)]


@pytest.mark.parametrize(
    ("shape", "possible"),
    [
        ("n, c16", True),
        ("n, c15", False),
        ("n, rest, c8", True),
        ("n, rest, c15", False),
        ("rest, c15", True),
        ("c15", False),
    ],
)
def test_reshapes_are_followed_through_computed_shapes(shape, possible):
    held = "int64[1] c8 = {8}, int64[1] c15 = {15}, int64[1] c16 = {16}, int64[1] rest = {-1}"
    nodes = f"n = Shape<end = 1>(x)  s = Concat<axis = 0>({shape})  [n] r = Reshape(x, s)  y = Size(r)"
    assert found(graph(nodes, "float[N, 4, 4] x", "int64 y", held)) == [("impossible-reshape", "error", "n")] * (
        not possible
    )


def test_a_shape_that_grows_in_a_loop_is_not_held_to_its_first():
    nodes = "t = Concat<axis = 0>(s, x)  late = Greater(i, zero)  " + branches(
        "p = Gather(s, three)", "q = Gather(s, zero)", "float[3] p", "float[3] q", "late"
    ).replace(" y =", " z =")
    model = graph(
        loop(nodes, "float[?, 3] s", "float[?, 3] t"),
        "int64 n, float[2, 3] x",
        "float[?, 3] y",
        "int64 zero = {0}, int64 three = {3}",
    )
    assert found(model) == []


def test_a_wrong_declaration_does_not_spread():
    model = graph("[cast] a = Cast<to = 1>(x)  y = Add(a, x)", "float16[3] x", "float16[3] y", "float16[3] a")
    assert found(model) == [("wrong-declaration", "error", "cast")]


def test_the_same_fault_weighs_differently_for_each_target():
    model = graph("[n] y = Neg(a)  a = Abs(x)")
    report = onnxferry.check(model, ["onnx", "ort-cpu"])
    assert [(item.target, item.severity) for item in report.findings] == [("onnx", "error"), ("ort-cpu", "warning")]
    assert [verdict.takes for verdict in report.verdicts] == [False, True]


@pytest.mark.parametrize("op_type", ["External", "UniformHash"])
def test_lbann_ops_say_how_to_define_them(op_type):
    (finding,) = onnxferry.check(graph(f"y = lbann.{op_type}(x)", lbann=1)).findings
    assert "no plug-in defines it yet" in finding.message
    assert f"onnxferry ops new lbann::{op_type}" in finding.fix


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_short_and_nan_external_data(dtype, tmp_path):
    weights = normal(3000).astype(dtype)
    weights[[0, -1]] = -np.inf, np.nan
    model = with_weights(graph("[n] y = Cast<to = 1>(w)", outputs="float[3000] y"), w=weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="w.bin")
    assert found(tmp_path / "model.onnx") == [("nan-weights", "warning", "n")]
    (tmp_path / "w.bin").write_bytes(weights[:-1].tobytes())
    assert found(tmp_path / "model.onnx") == [("external-data", "error", "n")]


def test_the_argument_is_left_unchanged():
    proto = graph("a = Neg(x)  a = Abs(a)  y = Neg(a)")
    sound = ir.from_proto(graph("y = Neg(a)  a = Abs(x)"))
    before = proto.SerializeToString(), str(sound)
    assert not onnxferry.check(proto).ok
    assert onnxferry.check(sound).findings
    assert (proto.SerializeToString(), str(sound)) == before


def mutate(model, chance):
    graphs = [model.graph]
    for each in graphs:
        graphs += [item.g for node in each.node for item in node.attribute if item.HasField("g")]
    nodes = [node for each in graphs for node in each.node]
    node, other = chance.choice(nodes), chance.choice(nodes)
    field = chance.choice(["input", "output", "attribute"])
    items, kind = getattr(node, field), chance.randrange(5)
    if kind == 0:
        node.op_type = other.op_type
    elif kind == 1 and items:
        del items[chance.randrange(len(items))]
    elif kind == 2:
        items.extend(list(getattr(other, field))[:1] if other is not node else [])
    elif kind == 3 and node.input:
        node.input[chance.randrange(len(node.input))] = chance.choice(["", *other.output])
    else:
        for item in node.attribute:
            item.i = chance.choice([-7, 0, 2, 99])
            item.ints[:] = [chance.choice([-3, 0, 5]) for _ in item.ints]


def test_mutated_models_get_findings_and_never_a_crash():
    chance, refused = random.Random(0), 0
    models = [onnx.load(case / "model.onnx") for case in cases("control", "sequence")]
    for _ in range(150):
        model = onnx.ModelProto.FromString(chance.choice(models).SerializeToString())
        mutate(model, chance)
        report = onnxferry.check(model, ["onnx", "tensorrt"])
        try:
            onnx.checker.check_model(model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            refused += 1
            assert not report.verdicts[0].takes
    assert refused > 50


def test_the_command_prints_each_fault_once_and_a_table(ferry, tmp_path):
    model = saved(graph("[n] y = Where(x, x, x)", "bool[2] x", "bool[2] y"), tmp_path / "é model.onnx")
    outcome = ferry("check", model, *["--target", "onnx", "--target", "ort-cpu", "--target", "tensorrt"])
    assert outcome.status == 1
    assert "error [no-kernel] at n (ort-cpu)\n  ONNX Runtime has no Where for bool." in outcome.out
    rows = [line.split()[:3] for line in outcome.out.splitlines()[-3:]]
    assert rows == [["onnx", "yes", "0"], ["ort-cpu", "no", "1"], ["tensorrt", "yes", "0"]]
    assert "not run: the table of TensorRT for RTX" in outcome.out


def test_json_and_ignoring(ferry, tmp_path):
    model = saved(graph("y = Where(x, x, x)", "bool[2] x", "bool[2] y"), tmp_path / "model.onnx")
    report = json.loads(ferry("check", model, "--json").out)
    (finding,) = report["findings"]
    assert report["version"] == 1
    assert list(finding) == ["code", "severity", "node", "path", "target", "message", "fix", "file"]
    assert (finding["node"], finding["path"]) == (None, "Where#0")
    ignored = ferry("check", model, "--ignore", "cycle,no-kernel")
    assert ignored.status == 0
    assert "no (ignored)" in ignored.out


def test_every_code_is_explained(ferry):
    for rule in all_rules():
        text = " ".join(ferry("check", "--explain", rule.code).out.split())
        assert all(part in text for part in (rule.summary, rule.fix))
        assert len(rule.doc.split("\n\n")) > 1


@pytest.mark.parametrize(
    "arguments", [[], ["--explain", "no-kernal"], ["m.onnx", "--ignore", "oops"], ["m.onnx", "--timeout", "0"]]
)
def test_a_wrong_command_line(ferry, arguments):
    assert ferry("check", *arguments).status == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"hello, world", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (graph("y = Relu(x)").SerializeToString()[:40], "cut short"),
    ],
)
def test_a_file_that_is_no_model_gets_one_line(ferry, tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    outcome = ferry("check", tmp_path / "model.onnx")
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert cause in outcome.err


def test_an_unknown_target_or_code_is_refused():
    with pytest.raises(OnnxferryError, match="Did you mean 'tensorrt'"):
        onnxferry.check(graph("y = Relu(x)"), "tensort")
    with pytest.raises(OnnxferryError, match="Did you mean 'cycle'"):
        onnxferry.check(graph("y = Relu(x)"), ignore="cycel")


def test_a_name_that_is_not_utf8_still_gives_json(ferry, tmp_path):
    data = graph("[name] y = Neg(x, x)").SerializeToString().replace(b"name", b"n\xffme")
    (tmp_path / "model.onnx").write_bytes(data)
    assert json.loads(ferry("check", tmp_path / "model.onnx", "--json").out)["findings"][0]["node"] == "n\\xffme"


def test_an_unsorted_body_is_one_error_at_its_node():
    model = graph(loop("[n] t = Add(k, s)  k = Relu(s)"), "int64 n, float[2, 3] x")
    assert found(model) == [("unsorted-nodes", "error", "loop/body/n")]


@pytest.mark.parametrize(
    ("faulty", "sound"),
    [
        ("Transpose<perm = [1, 0]>(x)", "Transpose<perm = [1, 0, 2]>(x)"),
        ("Clip(x, pair)", "Clip(x, one)"),
        ("PRelu(x, pair)", "PRelu(x, one)"),
        ("Conv<kernel_shape = [3], pads = [1, 0]>(x, w)", "Conv<kernel_shape = [4], pads = [1, 0]>(x, w)"),
        ("Conv(x, w)", 'Conv<auto_pad = "SAME_UPPER">(x, w)'),
        ("Conv<dilations = [2], pads = [2, 1]>(x, w)", "Conv<dilations = [2], pads = [2, 2]>(x, w)"),
    ],
)
def test_sizes_that_load_and_then_fail(faulty, sound):
    def model(node):
        made = graph(f"[n] a = {node}  y = Size(a)", "float[1, 1, 3] x", "int64 y")
        return with_weights(made, w=normal(1, 1, 4), pair=normal(2), one=normal(1))

    with pytest.raises(Exception, match="while running"):
        on_ort(model(faulty), {"x": normal(1, 1, 3)})
    on_ort(model(sound), {"x": normal(1, 1, 3)})
    assert (found(model(faulty)), found(model(sound))) == ([("shape-mismatch", "error", "n")], [])


def test_a_mod_of_floats_needs_fmod_in_older_opsets():
    assert found(graph("[n] y = Mod(x, x)")) == [("bad-attribute", "error", "n")]
    assert found(graph("y = Mod<fmod = 1>(x, x)")) == found(graph("y = Mod(x, x)", opset=28)) == []
