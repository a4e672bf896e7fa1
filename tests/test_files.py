"""Models, inputs and outputs in the forms in which people hold them."""

import codecs
import errno
import io
import json
import signal
import stat
import subprocess
import sys
import xml.etree.ElementTree as ET
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onnxferry
from tests.lbann.recordings import DIGITS
from tests.onnx_models import normal, parse, saved

X, ROWS = np.float32([[1, 2, 3], [4, 5, 6.5]]), np.int64([1, 1, 0])
GATHER = "g (float[batch, 3] x, int64[n] i) => (float[n, 3] y) { y = Gather(x, i) }"
SUB = "g (float[2, 3] a, float[2, 3] b) => (float[2, 3] y) { y = Sub(a, b) }"
NEG = "g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }"
LOOP = """g (float[2, 3] x) => (float[2, 3] y) <int64 n = {2}> {
    [loop] y = Loop(n, "", x) <body = b (int64 i, bool go, float[2, 3] a) => (bool on, float[2, 3] z) {
        on = Identity(go)  z = Neg(a)
    }>
}"""


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_pb(path, array, name=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save_tensor(numpy_helper.from_array(array, name), path, "protobuf")


def write(path, content):
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(path):
    return Path(path).read_bytes()


def listing(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.fixture
def forms():
    """The same two inputs, in every form."""
    np.savez("unnamed.npz", ROWS, X)
    np.savez("extra.npz", x=X, i=ROWS, labels=ROWS, y=X)
    np.savez_compressed("double.npz", x=np.asfortranarray(X, ">f8"), i=ROWS)
    np.savez("other.npz", data=X)
    for name, array in {"x.npy": X, "i.npy": ROWS, "first.npy": X, "a=b.npy": ROWS}.items():
        np.save(name, array)
    write_pb("case/test_data_set_0/input_0.pb", X)
    write_pb("case/test_data_set_0/input_1.pb", ROWS, "another name")
    write_pb("case/test_data_set_0/output_0.pb", X[ROWS])
    write_pb("ROWS.PB", ROWS, "i")
    text = json.dumps({"x": X.tolist(), "i": [1, 1.0, 0]}, indent=1)
    write("in.json", text)
    write("WINDOWS.JSON", text.replace("\n", "\r\n").encode("utf-16"))
    write("bare.json", codecs.BOM_UTF8 + json.dumps(X.tolist()).encode())


@pytest.mark.parametrize(
    "inputs",
    [
        "unnamed.npz",
        "extra.npz",
        "double.npz",
        "case",
        "case/test_data_set_0",
        "in.json",
        "WINDOWS.JSON",
        ["i.npy", "x.npy"],
        ["first.npy", "a=b.npy"],
        ["x=first.npy", "i=a=b.npy"],
        ["x=other.npz", "ROWS.PB"],
        ["x=extra.npz", "i=in.json"],
        ["bare.json", "case/test_data_set_0/input_1.pb"],
        [X, ROWS],
    ],
    ids=str,
)
def test_each_form_of_inputs_gives_the_same_result(inputs, forms):
    np.testing.assert_array_equal(onnxferry.run(parse(GATHER), inputs)["y"], X[ROWS], strict=True)


def test_every_command_takes_those_forms(forms, ferry):
    model, pair = saved(parse(GATHER), "m.onnx"), ["--inputs", "x=first.npy", "--inputs", "i=ROWS.PB"]
    assert "results match" in ferry("run", model, *pair, "--expect", "case").out
    assert ferry("trace", model, *pair).status == 0
    assert ferry("view", model, *pair, "-o", "page.html").status == 0
    assert ferry("extract", model, "--to", "y", *pair, "-o", "part.onnx").status == 0
    np.save("wrong.npy", X[ROWS] + 1)
    adapt = ["adapt", model, "--target", "onnx", "-o", "out.onnx", *pair, "--inputs", "case", "--expect", "case"]
    assert ferry(*adapt, "--expect", "case").status == 0
    assert ferry(*adapt, "--expect", "wrong.npy").status == 1


def test_what_is_changed_or_left_out_is_told(forms, ferry):
    model = saved(parse(GATHER), "m.onnx")
    assert "'x' is float64, and was rounded to the float32" in ferry("run", model, "--inputs", "double.npz").err
    assert "no such input: 'labels', 'y'" in ferry("run", model, "--inputs", "extra.npz").err


def test_arrays_that_could_be_either_input_are_refused():
    np.savez("in.npz", X, 2 * X)
    with pytest.raises(onnxferry.InputError, match=r"in.npz: the array arr_0 has no name.*'a', 'b'.*NAME=FILE"):
        onnxferry.run(parse(SUB), "in.npz")


def test_a_key_that_may_be_meant_for_an_input_with_a_default_is_refused():
    model = parse("g (float[2, 3] x, float scale) => (float[2, 3] y) <float scale = {2}> { y = Mul(x, scale) }")
    np.savez("in.npz", x=X, Scale=np.float32(3))
    with pytest.raises(onnxferry.InputError, match="Did you mean 'scale'"):
        onnxferry.run(model, "in.npz")


def test_a_misspelled_expected_output_is_no_pass():
    model = parse("g (float[2, 3] x) => (float[2, 3] y, float[2, 3] z) { y = Neg(x)  z = Abs(x) }")
    np.savez("expected.npz", y=-X, zz=X + 1)
    with pytest.raises(onnxferry.MismatchError, match="zz: missing") as caught:
        onnxferry.run(model, X, expect="expected.npz")
    np.testing.assert_array_equal(caught.value.result["z"], X)


def short_npy():
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    return file.getvalue() + bytes(16)


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


OUTSIDE = onnx.TensorProto(
    data_type=1, dims=[1], data_location=1, external_data=[onnx.StringStringEntryProto(key="location", value="m.onnx")]
)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.npy", short_npy(), "declares more than it holds"),
        ("in.npz", zipped("x.npy", short_npy()), "'x' declares more than it holds"),
        ("in.pb", onnx.TensorProto(data_type=1, dims=[10**6] * 2).SerializeToString(), "declares more"),
        ("in.pb", OUTSIDE.SerializeToString(), "in another file"),
        ("in.json", '{"x": [[1, 2, 3], [4]], "i": [0]}', "differ in length"),
        ("in.json", '{"x": [[1, 2, null]], "i": [0]}', "holds None"),
        ("in.json", '{"x": [[1, 2, "3"]], "i": [0]}', "holds '3'"),
        ("in.json", '{"x": [[1, 2, 1e39]], "i": [0]}', "past the range of float32"),
        ("in.json", '{"x": [[1, 2, 3]], "i": [0.5]}', "int64 cannot hold"),
        ("in.json", '{"i": [0], "i": [1]}', "gives 'i' twice"),
        ("in.json", '{"x": [1, 2,]}', "not valid JSON"),
        ("in.json", "[" * 100_000, "nest too deep"),
        ("in.csv", "1,2,3", "not a file of arrays"),
        ("in.png", "image", "does not record how an image"),
        ("in.npy", "", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_an_unusable_file_is_refused_with_its_name_and_the_cause(name, content, cause):
    with pytest.raises(onnxferry.OnnxferryError) as caught:
        onnxferry.run(saved(parse(GATHER), "m.onnx"), write(name, content))
    assert str(caught.value).startswith(name)
    assert cause in str(caught.value)


def test_sequences_and_strings_come_from_pb_and_json():
    model = parse(
        "g (seq(float[3]) s, string[1] t) => (float[2, 3] y, string[1] u)"
        "{ y = ConcatFromSequence<axis = 0, new_axis = 1>(s)  u = Identity(t) }"
    )
    write_pb("set/input_1.pb", np.array(["é"], object))
    write("set/input_0.pb", numpy_helper.from_list(list(X), "s").SerializeToString())
    for inputs in ("set", write("in.json", json.dumps({"s": X.tolist(), "t": ["é"]}))):
        outputs = onnxferry.run(model, inputs)
        np.testing.assert_array_equal(outputs["y"], X, strict=True)
        assert outputs["u"].tolist() == ["é"]


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("y.npy", np.load),
        ("Y.NPY", np.load),
        ("y.pb", lambda name: numpy_helper.to_array(onnx.load_tensor(name))),
        ("y.json", lambda name: np.float32(json.loads(read(name))["y"])),
        ("y.out", lambda name: np.load(name)["y"]),
    ],
)
def test_outputs_are_written_in_the_format_of_the_suffix(name, load):
    onnxferry.run(parse(NEG), X, out=name)
    np.testing.assert_array_equal(load(name), -X, strict=True)
    assert onnxferry.run(parse(NEG), X, expect=name).matches == {name: 0}


def test_two_outputs_do_not_fit_one_npy_file():
    with pytest.raises(onnxferry.OutputError, match="holds one array"):
        onnxferry.run(parse("g (float[2, 3] x) => (y, z) { y = Neg(x)  z = Abs(x) }"), X, out="y.npy")
    assert not listing()


def weighted():
    model, weight = parse("g (float[64, 64] x) => (float[64, 64] y) { y = Add(x, w) }"), normal(64, 64)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model, weight


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize(
    ("name", "form"),
    [("m.onnxtxt", "onnxtxt"), ("m.txtpb", "textproto"), ("m.pbtxt", "textproto"), ("M.JSON", "json")],
)
def test_text_models_are_read_and_written(name, form):
    model, weight = weighted()
    onnxferry.save(model, name)
    np.testing.assert_array_equal(numpy_helper.to_array(onnx.load(name, form).graph.initializer[0]), weight)
    write(name, read(name).decode().replace("\n", "\r\n").encode("utf-16"))
    assert onnxferry.check(name).findings == []
    assert "Add" in str(onnxferry.view(name))
    np.testing.assert_array_equal(onnxferry.run(name, weight)["y"], 2 * weight)


@pytest.mark.parametrize("name", ["m.prototxt", "m.textproto", "M.TXTPB", "m.pbtxt", "experiment.prototext.trainer0"])
def test_a_model_of_lbann_is_drawn_under_each_name_that_a_run_may_give_it(name):
    assert "softmax" in str(onnxferry.view(write(name, read(DIGITS / "experiment.prototext"))))


def test_a_damaged_text_of_onnx_is_not_taken_for_lbann():
    with pytest.raises(onnxferry.InputError, match="ONNX"):
        onnxferry.view(write("m.pbtxt", "ir_version: 8 graph { node {"))


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA, zipfile.ZIP_BZIP2])
def test_a_damaged_archive_of_inputs_is_refused_however_it_is_compressed(compression):
    model, weight = weighted()
    with zipfile.ZipFile("in.npz", "w", compression) as archive, archive.open("x.npy", "w") as member:
        np.save(member, weight)
    write("in.npz", read("in.npz")[:44] + b"\xff" * 20 + read("in.npz")[64:])
    with pytest.raises(onnxferry.InputError, match=r"in\.npz"):
        onnxferry.run(model, "in.npz")


def test_a_python_number_past_an_inputs_range_is_refused_as_in_a_file():
    model = parse("g (float16[2] x) => (float16[2] y) { y = Identity(x) }")
    assert onnxferry.run(model, {"x": [0.5, float("inf")]})["y"].tolist() == [0.5, float("inf")]
    with pytest.raises(onnxferry.InputError, match="70000, which is past the range of float16"):
        onnxferry.run(model, {"x": [0.5, 70000.0]})


@pytest.mark.parametrize(("dtype", "numbers"), [("uint64", [-1, 0]), ("int64", [2**63, 0]), ("int32", [0.5, 0])])
def test_a_python_number_is_never_wrapped_or_cut(dtype, numbers):
    model = parse(f"g ({dtype}[2] x) => ({dtype}[2] y) {{ y = Identity(x) }}")
    assert onnxferry.run(model, {"x": (np.int8(1), 2.0)})["y"].tolist() == [1, 2]
    with pytest.raises(onnxferry.InputError, match=f"{dtype} cannot hold"):
        onnxferry.run(model, {"x": numbers})


class Tensor:
    """As other libraries have them. Without values, it is one that NumPy cannot read."""

    def __init__(self, values=None):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        if self.values is None:
            raise TypeError("it is on another device")
        return np.asarray(self.values, dtype)


def test_another_librarys_tensor_is_converted_like_pythons_numbers():
    model = parse("g (float[2] x, int32[2] n) => (float[2] y, int32[2] m) { y = Identity(x)  m = Identity(n) }")
    got = onnxferry.run(model, {"x": Tensor([0.5, 2.0]), "n": Tensor([1, -2])})
    assert (got["y"].tolist(), got["m"].tolist()) == ([0.5, 2.0], [1, -2])
    with pytest.raises(onnxferry.InputError, match=r"(?s)'x' cannot be made an array.*int32 cannot hold"):
        onnxferry.run(model, {"x": Tensor(), "n": Tensor([1, 2**31])})


def test_an_infinity_of_eight_bits_reaches_the_model():
    model = parse("g (float8e5m2[2] x) => (float[2] y) { y = Cast<to = 1>(x) }", 21)
    assert onnxferry.run(model, {"x": [-np.inf, 1]})["y"].tolist() == [-np.inf, 1]


def test_a_binary_model_is_read_under_any_name():
    assert onnxferry.check(write("m.json", weighted()[0].SerializeToString()))


def test_a_model_that_the_text_syntax_cannot_hold_is_not_written():
    model = parse(NEG)
    model.graph.initializer.append(numpy_helper.from_array(np.uint32([0x7FC00001]).view(np.float32), "payload"))
    with pytest.raises(onnxferry.OutputError, match="cannot hold this model exactly"):
        onnxferry.save(model, "m.onnxtxt")
    assert not listing()


@pytest.mark.parametrize("name", ["m.onnx", "m.txtpb", "m.onnxtxt"])
def test_a_model_that_nests_too_deep_is_refused_by_that_name(name):
    model = helper.make_model(helper.make_graph([], "g", [], []))
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If", output=["y"]).attribute.add(name="then_branch", type=5).g
        graph.name = "b"
    if name == "m.onnxtxt":
        write(name, "<ir_version: 10> g () => () {" + "y = If <then_branch = b () => () {" * 40 + "}> (c)" * 40 + "}")
    else:
        onnx.save(model, name)
    with pytest.raises(onnxferry.UnsupportedError, match="nests too deep"):
        onnxferry.check(name)


def with_external_data(**entries):
    model, weight = weighted()
    (tensor,) = model.graph.initializer
    write("w.bin", tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": "w.bin", **entries}.items():
        tensor.external_data.add(key=key, value=value)
    return write("m.onnx", model.SerializeToString()), weight


def test_a_length_of_0_is_no_length_as_in_onnx_runtime():
    model, weight = with_external_data(length="0")
    (expected,) = onnxruntime.InferenceSession(model).run(None, {"x": weight})
    assert onnxferry.check(model).findings == []
    np.testing.assert_array_equal(onnxferry.run(model, weight)["y"], expected)


def test_a_key_that_onnx_runtime_refuses_is_named_and_repaired():
    model, weight = with_external_data(basepath="weights")
    (finding,) = onnxferry.check(model).findings
    assert (finding.code, finding.severity, "'basepath'" in finding.message) == ("external-data", "error", True)
    onnxferry.adapt(model, "ort-cpu", out="out.onnx")
    np.testing.assert_array_equal(onnxruntime.InferenceSession("out.onnx").run(None, {"x": weight})[0], 2 * weight)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_output_keeps_its_mode_and_a_link_is_written_through(mode):
    Path("store").mkdir()
    Path(write("store/real.onnx", "earlier")).chmod(mode)
    Path("link.onnx").symlink_to("store/real.onnx")
    onnxferry.save(parse(NEG), "link.onnx")
    assert Path("link.onnx").is_symlink()
    assert onnx.load("store/real.onnx").graph.node[0].op_type == "Neg"
    assert stat.S_IMODE(Path("store/real.onnx").stat().st_mode) == mode
    assert listing("store") == ["real.onnx"]


def test_a_data_file_is_replaced_only_with_its_own_model():
    for _ in range(2):
        onnxferry.save(weighted()[0], "m.onnx", external_data=True)
    Path("m.onnx").rename("kept.onnx")
    with pytest.raises(onnxferry.OutputError, match=r"m\.onnx\.data: the weights would replace this file"):
        onnxferry.save(weighted()[0], "m.onnx", external_data=True)
    assert listing() == ["kept.onnx", "m.onnx.data"]


def test_an_earlier_pair_of_files_stays_unless_the_new_one_is_on_the_disk(monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr("os.fsync", fail)
    onnxferry.save(weighted()[0], "m.onnx", external_data=True)
    before = [Path(name).stat().st_ino for name in listing()]
    with pytest.raises(onnxferry.OutputError, match="Nothing was changed"):
        onnxferry.save(weighted()[0], "m.onnx", external_data=True)
    assert [Path(name).stat().st_ino for name in listing()] == before


def test_extract_replaces_only_its_own_file_of_inputs():
    for _ in range(2):
        onnxferry.extract(parse(LOOP), "loop/body", inputs=X, iteration=[1], out="step.onnx")
    np.testing.assert_array_equal(np.load("step.inputs.npz")["a"], -X)
    Path("step.onnx").unlink()
    np.savez("step.inputs.npz", mine=X)
    with pytest.raises(onnxferry.OutputError, match=r"step\.inputs\.npz"):
        onnxferry.extract(parse(LOOP), "loop/body", inputs=X, iteration=[1], out="step.onnx")
    assert (listing(), list(np.load("step.inputs.npz"))) == (["step.inputs.npz"], ["mine"])


def test_no_output_replaces_a_file_of_a_test_data_set(forms):
    with pytest.raises(onnxferry.OutputError, match="would replace an input"):
        onnxferry.run(parse(GATHER), "case", out="case/test_data_set_0/output_0.pb")


def test_a_hangup_leaves_no_draft():
    code = f"""
import os, sys
from onnxferry import cli
from onnxferry.io import arrays
arrays.storable = lambda array: os.kill(os.getpid(), {int(signal.SIGHUP)}) or array
sys.exit(cli.main(["run", "m.onnx", "-o", "y.npz"]))
"""
    saved(parse(NEG), "m.onnx")
    start = subprocess.run(
        [sys.executable, "-c", code], preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    )
    assert (start.returncode, listing()) == (130, ["m.onnx"])


@pytest.mark.parametrize(
    "command",
    [
        "check",
        "view",
        "run",
        "trace",
        "extract --to y -o out.onnx",
        "adapt --target onnx -o out.onnx",
        "to-lbann -o out",
    ],
)
@pytest.mark.parametrize("where", ["op_type", "domain", "name"])
def test_control_characters_in_a_model_stay_text(command, where, ferry):
    model = parse(NEG)
    model.graph.node[0].op_type = "Odd"
    setattr(model.graph.node[0], where, "Odd\nerror: forged\x1b[2J\r\x85")
    name, *flags = command.split()
    outcome = ferry(name, saved(model, "m.onnx"), *flags)
    printed = outcome.out + outcome.err
    assert "internal error" not in printed
    assert not set(printed) & set("\x1b\r\x85")
    assert not [line for line in printed.split("\n") if line.strip().startswith("error: forged")]


def test_control_characters_stay_text_in_the_page_and_the_picture():
    model = parse(NEG)
    model.graph.node[0].op_type = "Odd\n\x1b\x00</script>"
    view = onnxferry.view(saved(model, "m.onnx"))
    assert "Odd" in "".join(ET.fromstring(view.svg()).itertext())
    assert not set(view.html()) & set("\x1b\x00")
    assert view.html().count("</script>") == onnxferry.view(parse(NEG)).html().count("</script>")
