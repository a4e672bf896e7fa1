import json
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxferry
from onnxferry.ops import Example, Input, Op, Output, TensorInfo
from onnxferry.ops.plugins import installed_ops
from tests.onnx_models import on_ort, parse, saved

SNAKE = Path(__file__).parents[2] / "examples" / "snake_op"


@pytest.fixture
def started(ferry, tmp_path):
    assert ferry("ops", "new", "acme::MyOp", "-o", tmp_path / "my op.py").status == 0
    return tmp_path / "my op.py"


def test_the_library_has_fifty_ops_and_all_pass(ferry):
    outcome = ferry("ops", "test")
    assert outcome.status == 0, outcome.out
    assert outcome.out.count("\nok ") >= 50


def test_an_op_is_described_under_any_of_its_names(ferry):
    for name in ("EfficientNMS_TRT", "trt.plugins::EfficientNMS_TRT", "efficientnms_trt"):
        assert "iou_threshold" in ferry("ops", name).out
    assert "Did you mean 'MatMulNBits'" in ferry("ops", "MatMulNBit").err


def test_the_starting_file_works_and_is_not_replaced(ferry, started):
    assert "alike in the example, the kernel, the body" in ferry("ops", "test", "--ops", started).out
    started.write_text("mine")
    assert ferry("ops", "new", "acme::MyOp", "-o", started).status == 1
    assert started.read_text() == "mine"


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("np.tanh(x)", "np.sin(x)", "the kernel differs from the example"),
        ("b.Tanh(x)", "b.Sin(x)", "the body differs from the example"),
        ("1.523188", "1.6", "differs from the example"),
        ("    return x\n", "    return x.with_shape([7])\n", "shape [7], but it is [2]"),
        ("np.tanh(x)", "np.tanh(x).astype(float)", "type float64, expected float32"),
        ("np.tanh(x)", "np.tanh(y)", "NameError: name 'y' is not defined (my op.py, line"),
        ('{"alpha": 2.0}', '{"beta": 2.0}', "breaks the declaration"),
    ],
)
def test_each_part_is_held_against_the_others(old, new, problem, ferry, started):
    started.write_text(started.read_text().replace(old, new))
    outcome = ferry("ops", "test", "--ops", started)
    assert outcome.status == 1
    assert problem in outcome.out


@pytest.mark.parametrize(
    ("code", "cause"), [("1 +", "SyntaxError"), ("x = 1", "defines no Op"), ("exit()", "SystemExit")]
)
def test_a_broken_file_is_refused(code, cause, ferry, tmp_path):
    (tmp_path / "ops.py").write_text(code)
    outcome = ferry("ops", "--ops", tmp_path / "ops.py")
    assert (outcome.status, cause in outcome.err, "Traceback" in outcome.err) == (1, True, False)


def test_two_definitions_are_both_named(ferry, started, tmp_path):
    (tmp_path / "twin.py").write_text(started.read_text())
    assert ferry("ops", "--ops", started, "--ops", started).status == 0
    error = ferry("ops", "--ops", started, "--ops", tmp_path / "twin.py").err
    assert all(word in error for word in ("defined twice", "my op.py", "twin.py"))


def test_exported_cases_run_on_another_runtime(ferry, tmp_path):
    assert ferry("ops", "test", "BiasGelu", "MatMulNBits", "--export", tmp_path / "cases").status == 0
    folders = list((tmp_path / "cases").iterdir())
    assert len(folders) >= 2
    for folder in folders:
        inputs, outputs = (
            {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in map(onnx.load_tensor, sorted(files))}
            for files in (folder.glob("test_data_set_0/input_*.pb"), folder.glob("test_data_set_0/output_*.pb"))
        )
        for got, expected in zip(on_ort(folder / "model.onnx", inputs), outputs.values(), strict=True):
            np.testing.assert_allclose(got, expected, **json.loads((folder / "data.json").read_text()))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package look installed, with these entry points."""

    def with_entries(group="onnxferry.ops", **entries):
        (info := tmp_path / "some_ops-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: some-ops\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))
        monkeypatch.syspath_prepend(tmp_path)
        installed_ops.cache_clear()

    yield with_entries
    installed_ops.cache_clear()


def test_an_installed_package_adds_its_ops(ferry, install, monkeypatch):
    ((group, entries),) = tomllib.loads((SNAKE / "pyproject.toml").read_text())["project"]["entry-points"].items()
    monkeypatch.syspath_prepend(SNAKE)
    install(group, **entries)
    assert "ok      com.example::Snake: 2 examples" in ferry("ops", "test", "Snake").out


@pytest.mark.parametrize("code", ["import a_missing_module", "raise SystemExit(3)", "def (", "nothing = 0"])
def test_a_broken_plug_in_is_named_and_stops_no_other_work(code, ferry, install, tmp_path):
    (tmp_path / f"broken{len(code)}.py").write_text(code)
    install(shaky=f"broken{len(code)}")
    outcome = ferry("check", saved(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }"), tmp_path / "model.onnx"))
    assert (outcome.status, outcome.err.count("the plug-in shaky")) == (0, 1)


def test_an_op_that_two_plug_ins_define_stops_only_what_needs_it(ferry, install, tmp_path):
    for name in ("first_twin", "second_twin"):
        onnxferry.new_op("acme::Twin", out=tmp_path / f"{name}.py")
    install(one="first_twin", two="second_twin")
    assert onnxferry.check(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }"), "onnx")
    with pytest.raises(onnxferry.InputError, match=r"defined twice: .*first_twin.py, line .*second_twin.py, line"):
        onnxferry.check(parse("g (float[1] x) => (float[1] y) { y = acme.Twin(x) }", acme=1), "onnx")


def test_two_objects_for_one_op_are_told_apart_by_their_lines():
    first = Op("acme", "Twin", doc="One.", inputs=[], outputs=[Output("y", "float")])
    second = Op("acme", "Twin", doc="Two.", inputs=[], outputs=[Output("y", "float")])
    with pytest.raises(onnxferry.InputError) as caught:
        onnxferry.list_ops(ops=[first, second])
    earlier, later = map(int, re.findall(r"test_ops.py, line (\d+)", str(caught.value)))
    assert later == earlier + 1


def test_a_body_takes_numpy_types():
    example = Example([np.float32([1.5, 2])], outputs=[np.int64([5, 7])])
    op = Op("acme", "Count", doc="A.", inputs=[Input("x", "float")], outputs=[Output("y", "int64")], examples=[example])
    op.shapes(lambda node, x: TensorInfo(np.int64, x.shape))

    @op.body
    def body(b, node, x):
        two = b.weight(np.int64, [1], lambda: np.int64([2]))
        return b.Add(b.Add(b.cast(x, np.int64), b.Cast(x, to=np.dtype("int64"))), b.Add(two, b.constant(1, np.int64)))

    (result,) = onnxferry.verify_ops(ops=op)
    assert result, result.problems


def test_a_model_never_loads_code(ferry, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('loaded')")
    monkeypatch.syspath_prepend(tmp_path)
    model = saved(parse("g (float[1] x) => (float[1] y) { y = planted.Op(x) }", planted=1), tmp_path / "model.onnx")
    assert "no definition" in ferry("run", model).err
    assert "planted" not in sys.modules


def test_a_given_op_replaces_a_built_in_one(ferry, tmp_path):
    mine = onnxferry.new_op("acme::CDist", out=tmp_path / "mine.py")
    mine.write_text(mine.read_text().replace("acme", "com.microsoft"))
    outcome = ferry("ops", "CDist", "--ops", tmp_path / "mine.py")
    assert (outcome.status, "mine.py" in outcome.out, "built in" in outcome.out) == (0, True, False)
    assert all(word in outcome.err for word in ("defined twice", "built in", "mine.py", "The second is used"))
