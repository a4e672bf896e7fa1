"""`to-tf`, `to_tensorflow`, the backend, and what they refuse."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxferry
from onnxferry import OnnxferryError
from onnxferry.graph.paths import Paths
from onnxferry.tensorflow import backend
from onnxferry.tensorflow.library import tf
from onnxferry.tensorflow.registry import converters
from onnxferry.tensorflow.target import target
from tests.tensorflow.support import REGISTRY, parse

CASES = Path(__file__).parent.parent / "data/onnx"
SMALL = "g (float[n, 2] x) => (float[n, 2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"
FAULTY = """g (float[2, 2] x, string[2] s, bool c) => (a, b, d, e) {
    [strange] a = example.Strange(x)
    [after] e = Relu(a)
    [words] d = ai.onnx.ml.SVMRegressor(x)
    [choice] b = If(c) <
        then_branch = t () => (p) { [first] p = Cast<to=8>(x) },
        else_branch = f () => (q) { [again] r = example.Strange(x) [second] t = Cast<to=8>(x)
                                       q = Concat<axis=0>(r, t) }>
}"""


@pytest.fixture
def write(tmp_path):
    def write_model(text=SMALL, **form):
        onnx.save(parse(text, **form), path := tmp_path / "modèle 1.onnx")
        return path

    return write_model


def python(code, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_CPP")}
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, env=environment)


@pytest.mark.parametrize("case", sorted(CASES.glob("[cps]*/*")), ids=lambda case: case.name)
def test_recorded_cases_run_on_tensorflow(case):
    facts = json.loads((case / "case.json").read_text())
    tolerances = {"rtol": facts.get("rtol"), "atol": facts.get("atol")}
    onnxferry.run(
        case / "model.onnx", case / "inputs.npz", runtime="tensorflow", expect=case / "expected.npz", **tolerances
    )


@pytest.mark.parametrize("model", sorted(CASES.with_name("pytorch").glob("*-any.onnx")), ids=lambda path: path.stem)
def test_pytorch_exports_match_onnx_runtime(model):
    onnxferry.run(model, runtime="tensorflow", compare="ort")


def test_the_command_is_quiet_and_its_model_needs_tensorflow_alone(write, tmp_path):
    model = write("""g (seq(float[]) s, optional(float[1]) o) => (seq(float[]) t, bool has) <float[2] w = {2, 3}> {
        t = SequenceInsert(s, w)
        has = OptionalHasElement(o)
    }""")
    out = tmp_path / "servi é 1"
    done = python("import sys, onnxferry.cli; sys.exit(onnxferry.cli.main())", "to-tf", model, "-o", out)
    assert (done.returncode, done.stderr) == (0, "")
    assert "(ONNX Runtime before, TensorFlow after)" in done.stdout
    client = """if True:
        import json, sys
        sys.modules.update(onnx=None, onnxferry=None, onnxruntime=None)
        import tensorflow as tf
        loaded = tf.saved_model.load(sys.argv[1])
        results = loaded.signatures["serving_default"](
            s_values=tf.constant([1.0, 2, 3]), s_dims=tf.constant([1, 2], "int64"),
            s_ranks=tf.constant([0, 2], "int64"), o=tf.constant([]), o_present=tf.constant(False))
        print(json.dumps({name: value.numpy().tolist() for name, value in results.items()}))"""
    expected = {"t_values": [1, 2, 3, 2, 3], "t_dims": [1, 2, 2], "t_ranks": [0, 2, 1], "has": False}
    assert json.loads(python(client, out).stdout) == expected


def test_without_the_extra_the_commands_say_how_to_install_it(write, tmp_path):
    code = """if True:
        import sys, onnxferry.cli
        sys.modules["tensorflow"] = None
        model, out = sys.argv[1:]
        commands = ["to-tf", model, "-o", out], ["from-tf", model, "-o", out], ["run", model, "--runtime", "tensorflow"]
        commands += (["check", model, "--target", "tensorflow"],)
        print([onnxferry.cli.main(command) for command in commands])"""
    done = python(code, write(), tmp_path / "out")
    assert done.stdout.endswith("[1, 1, 1, 1]\n")
    assert done.stderr.count("pip install '.[tensorflow]'") == len(done.stderr.splitlines()) == 4


def test_names_types_and_dimensions_are_kept(tmp_path):
    names = ["in:0", "in_0", "In.put", "In/put", "0", "class", "self", "é", "A", "a"]
    infos = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT16, ["n", 3]) for name in names]
    nodes = [onnx.helper.make_node("Neg", [name], [f"/{name}"]) for name in names]
    outputs = [onnx.helper.make_tensor_value_info(f"/{name}", onnx.TensorProto.INT16, ["n", 3]) for name in names]
    graph = onnx.helper.make_graph(nodes, "g", infos, [*outputs, infos[-1]])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
    feeds = {name: np.full((2, 3), place, "int16") for place, name in enumerate(names)}
    onnxferry.to_tensorflow(model, tmp_path / "out", inputs=feeds)
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    (saved,) = SavedModel.FromString((tmp_path / "out/saved_model.pb").read_bytes()).meta_graphs
    signature = saved.signature_def["serving_default"]
    keys = ["in_0_2", "in_0", "In.put", "In/put_2", "arg_0", "class_", "self_", "arg__", "A", "a_2"]
    assert sorted(signature.inputs) == sorted(keys)
    assert {"/in_0", "/in_0_2", "/In.put", "/In/put", "/0", "/class", "a"} < set(signature.outputs)
    for tensor in [*signature.inputs.values(), *signature.outputs.values()]:
        assert (tf.as_dtype(tensor.dtype), tf.TensorShape(tensor.tensor_shape).as_list()) == (tf.int16, [None, 3])
    listed = json.loads((tmp_path / "out/assets.extra/onnxferry.json").read_text())
    assert listed["inputs"] == {name: [key] for name, key in zip(names, keys, strict=True)}


def test_weights_are_variables_and_the_model_is_left_unchanged(tmp_path):
    model = parse("g (float[n, 300] x) => (float[n, 300] y) { y = MatMul(x, w) }")
    weights = np.random.default_rng(0).normal(size=(300, 300)).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    given = ir.from_proto(model)
    before = ir.to_proto(given)
    onnxferry.to_tensorflow(given, tmp_path / "out")
    assert ir.to_proto(given) == before
    assert (tmp_path / "out/saved_model.pb").stat().st_size < weights.nbytes / 10
    (variable,) = tf.saved_model.load(str(tmp_path / "out")).weights
    np.testing.assert_array_equal(variable.numpy(), weights)


def test_all_that_is_unsupported_is_listed_at_once(ferry, write, tmp_path):
    model = write(FAULTY, domains=', "example" : 1, "ai.onnx.ml" : 1')
    outcome = ferry("to-tf", model, "-o", tmp_path / "out")
    assert (outcome.status, outcome.out, list(tmp_path.iterdir())) == (1, "", [model])
    assert [line.partition(": ")[0] for line in outcome.err.splitlines()[1:]] == [
        "  example::Strange (2 nodes, at strange, choice/else_branch/again)",
        "  ai.onnx.ml::SVMRegressor (1 node, at words)",
        "  Cast (2 nodes, at choice/then_branch/first, choice/else_branch/second)",
    ]


def test_check_lists_what_the_conversion_refuses(ferry, write):
    outcome = ferry(
        "check", write(FAULTY, domains=', "example" : 1, "ai.onnx.ml" : 1'), "--target", "tensorflow", "--json"
    )
    errors = [found for found in json.loads(outcome.out)["findings"] if found["severity"] == "error"]
    assert outcome.status == 1
    assert {found["node"] for found in errors} == {"strange", "again", "words", "first", "second"}
    assert ferry("check", CASES / "custom/fused_conv/model.onnx", "--target", "tensorflow").status == 0


def test_adapt_repairs_what_the_conversion_refuses(ferry, write, tmp_path):
    model, out = write("g (float[2] x) => (float[2] y) { y = LeakyRelu<alpha = 2>(x) }"), tmp_path / "adapted.onnx"
    outcome = ferry("to-tf", model, "-o", tmp_path / "saved")
    assert outcome.status == 1
    assert "attribute 'alpha' is of type INT, not FLOAT" in outcome.err
    assert ferry("adapt", model, "--target", "tensorflow", "-o", out).status == 0
    assert onnxferry.run(out, {"x": [-1.0, 3.0]}, runtime="tensorflow")["y"].tolist() == [-2, 3]


def test_the_attributes_of_lbanns_own_exporter_are_passed_over():
    case = CASES / "faulty/lbann_extra_attributes"
    assert onnxferry.check(case / "model.onnx", "tensorflow")
    onnxferry.run(case / "model.onnx", case / "inputs.npz", runtime="tensorflow", expect=case / "expected.npz")


def test_adapt_says_what_it_cannot_repair(ferry, write, tmp_path):
    model = write("g (uint8[9] s) => (uint8[?, ?, 3] y) { [words] y = ImageDecoder(s) }")
    outcome = ferry("adapt", model, "--target", "tensorflow", "-o", tmp_path / "out.onnx")
    assert (outcome.status, list(tmp_path.iterdir())) == (1, [model])
    assert "at words): there is no converter for the op." in outcome.err


def test_unsupported_names_the_nodes_of_the_given_model():
    model = ir.from_proto(parse(FAULTY, domains=', "example" : 1, "ai.onnx.ml" : 1'))
    before = ir.to_proto(model)
    found = {Paths(model).of(fault.place): fault.message for fault in target().refusals(model, REGISTRY)}
    assert len(found) == 5
    assert found["words"] == "there is no converter for the op."
    assert ir.to_proto(model) == before
    assert target().refusals(ir.from_proto(parse(SMALL)), REGISTRY) == []


def test_a_fault_in_a_function_or_an_old_node_is_named_where_it_stands():
    model = parse(
        """g (float[2] x) => (y, z) { y = local.Text(x) [old] z = BatchNormalization<spatial=0>(x, x, x, x, x) }
        <domain: "local", opset_import: ["" : 7]> Text (a) => (b) { [inner] b = Cast<to=8>(a) }""",
        opset=7,
        domains=', "local" : 1',
    )
    with pytest.raises(OnnxferryError, match=r"(?s)at old\): it cannot move from opset.*Cast .* > local::Text/inner"):
        backend.prepare(model)


def test_a_type_that_the_op_does_not_take_is_refused():
    with pytest.raises(OnnxferryError, match="input X of Relu is uint8"):
        backend.prepare(parse("g (uint8[2] x) => (uint8[2] y) { y = Relu(x) }", opset=22))


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(OnnxferryError, match="knows opsets up to"):
        backend.prepare(parse(SMALL, opset=onnx.defs.onnx_opset_version() + 1))


def test_a_path_that_tensorflow_takes_for_a_pattern(ferry, write, tmp_path):
    outcome = ferry("to-tf", write(), "-o", tmp_path / "run [1]")
    assert (outcome.status, "The results match" in outcome.out, "Rename or move" in outcome.err) == (0, True, True)


def test_casts_are_reported_or_refused(ferry, write, tmp_path):
    model = write("g (uint32[2, 2] x) => (uint32[2, 2] y) { [product] y = MatMul(x, x) }")
    refused = ferry("to-tf", model, "--no-casts", "-o", tmp_path / "out")
    assert (refused.status, (tmp_path / "out").exists()) == (1, False)
    allowed = ferry("to-tf", model, "-o", tmp_path / "out")
    assert allowed.status == 0
    assert all("MatMul (1 node, at product): TensorFlow has no kernel for uint32" in o.err for o in (refused, allowed))


def test_a_wrong_result_is_refused_and_the_earlier_output_stays(ferry, write, tmp_path, monkeypatch):
    model, out = write(), tmp_path / "out"
    assert ferry("to-tf", model, "-o", out).status == 0
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    monkeypatch.setitem(
        converters(), ("", "Mul"), replace(converters()["", "Mul"], convert=lambda n: n[0] * n[1] * 1.001)
    )
    outcome = ferry("to-tf", model, "-o", out)
    assert (outcome.status, "the results differ from those of the original" in outcome.err) == (1, True)
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before
    assert sorted(tmp_path.iterdir()) == [model, out]
    assert ferry("to-tf", model, "-o", out, "--rtol", "0.01").status == 0


@pytest.mark.parametrize("file", ["notes.txt", "saved_model.pb"])
def test_a_users_folder_is_never_replaced(ferry, write, tmp_path, file):
    (out := tmp_path / "out").mkdir()
    (out / file).write_text("mine")
    outcome = ferry("to-tf", write(), "-o", out)
    assert (outcome.status, "would be lost" in outcome.err, (out / file).read_text()) == (1, True, "mine")


def test_weights_that_were_tuned_in_an_earlier_output_are_kept(ferry, write, tmp_path):
    model, out = write("g (float[2] x) => (float[2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"), tmp_path / "out"
    assert ferry("to-tf", model, "-o", out, "--no-compare").status == 0
    loaded = tf.saved_model.load(str(out))
    loaded.variables[0].assign([5, 7])
    tf.saved_model.save(loaded, str(out), loaded.signatures)
    outcome = ferry("to-tf", model, "-o", out, "--no-compare")
    assert tf.saved_model.load(str(out)).variables[0].numpy().tolist() == [5, 7]
    assert (outcome.status, "would be lost" in outcome.err) == (1, True)


def test_what_cannot_be_compared_is_said(ferry, write, tmp_path):
    text = "g (float[n, m] x) => (float[?] y) { i = Constant<value_int=1000000000>() y = Gather(x, i) }"
    outcome = ferry("to-tf", write(text), "-o", tmp_path / "out")
    assert (outcome.status, "not compared" in outcome.err, "results match" in outcome.out) == (0, True, False)


def test_a_made_up_matrix_that_is_singular_does_not_count(tmp_path):
    assert onnxferry.to_tensorflow(CASES / "custom/tf_inverse_range/model.onnx", tmp_path / "out").proof


def test_a_loop_that_never_runs_is_not_held_to_sizes_that_onnx_runtime_makes_up(ferry, write, tmp_path):
    model = write("""g (float[3] x) => (last, rows) <int64 n = {0}> {
        last, rows = Loop(n, , x) <body = b (int64 i, bool c, float[k] old) => (bool g, float[k] new, float[k] row) {
            g = Identity(c)
            new = Neg(old)
            row = Abs(old)
        }>
    }""")
    outcome = ferry("to-tf", model, "-o", tmp_path / "out")
    assert (outcome.status, "float32[0, 3]" in outcome.out, "results match" in outcome.out) == (0, True, True)


def test_a_loop_that_made_up_inputs_make_endless_is_not_waited_for(ferry, write, tmp_path, monkeypatch):
    model = write("""g (int64 x) => (int64 y) <bool yes = {1}, int64 ten = {10}> {
        y = Loop(, yes, x) <body = b (int64 i, bool c, int64 old) => (bool g, int64 new) {
            new = Div(old, ten)
            g = Less(new, ten)
        }>
    }""")
    outcome = ferry("to-tf", model, "-o", tmp_path / "out", "--timeout", "3")
    assert (outcome.status, "not compared" in outcome.err, "no answer after 3 seconds" in outcome.err) == (
        0,
        True,
        True,
    )


def test_a_model_that_onnx_runtime_lacks_kernels_for_meets_the_reference(ferry, tmp_path):
    outcome = ferry("to-tf", CASES / "faulty/conv_float64/model.onnx", "--device", "gpu", "-o", tmp_path / "out")
    assert "reference evaluator before, TensorFlow after" in outcome.out


@pytest.mark.parametrize("case", ["dangling_input", "missing_external_data", "bad_reshape_in_untaken_branch"])
def test_faulty_models_are_refused_plainly(ferry, tmp_path, case):
    outcome = ferry("to-tf", CASES / "faulty" / case / "model.onnx", "-o", tmp_path / "out")
    assert (outcome.status, "internal error" in outcome.err, list(tmp_path.iterdir())) == (1, False, [])


def test_the_backend_takes_lists_mappings_and_nodes():
    x = np.float32([[1, 2]])
    prepared = backend.prepare(parse(SMALL))
    for inputs in ([x], {"x": x}, x):
        assert prepared.run(inputs)[0].tolist() == prepared.run(inputs)["y"].tolist() == [[2, 6]]
    assert backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["c"]), [x, 3 * x])[0].tolist() == [[-2, -4]]
    assert backend.is_compatible(parse(SMALL))
    assert not backend.is_compatible(parse(FAULTY, domains=', "example" : 1, "ai.onnx.ml" : 1'))
    assert (backend.supports_device("CPU"), backend.supports_device("TPU")) == (True, False)
    with pytest.raises(OnnxferryError, match="'x' is of type float64"):
        prepared.run([x.astype("d")])


def test_an_input_with_a_default_may_be_given():
    prepared = backend.prepare(parse("g (float[2] x, float[2] w = {2, 3}) => (float[2] y) { y = Mul(x, w) }"))
    x = np.float32([1, 2])
    assert (prepared.run([x])[0].tolist(), prepared.run([x, x])[0].tolist()) == ([2, 6], [1, 4])


def test_an_interrupt_that_the_import_would_swallow_still_arrives(tmp_path):
    (tmp_path / "tensorflow.py").write_text("import signal\ntry: signal.raise_signal(signal.SIGINT)\nexcept: pass\n")
    code = """if True:
        import signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.path.insert(0, sys.argv[1])
        try:
            import onnxferry.tensorflow.library
        except KeyboardInterrupt:
            print("interrupted")"""
    assert python(code, tmp_path).stdout == "interrupted\n"


def test_both_branches_of_a_flag_are_compared(ferry, write, tmp_path, monkeypatch):
    model = write("""g (bool c, float[2] x) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] p) { p = Abs(x) }, else_branch = e () => (float[2] q) { q = Neg(x) }>
    }""")
    monkeypatch.setitem(converters(), ("", "Neg"), replace(converters()["", "Neg"], convert=lambda n: n[0]))
    outcome = ferry("to-tf", model, "-o", tmp_path / "out")
    assert (outcome.status, "the results differ" in outcome.err) == (1, True)


def test_variables_of_one_name_are_numbered_from_1(tmp_path):
    model = parse("g (float[n, 300] x) => (float[n, 300] y) { a = MatMul(x, v)  y = MatMul(a, w) }")
    for place, name in enumerate(["w:a", "w;a"]):
        weights = np.random.default_rng(place).normal(size=(300, 300)).astype("f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
        model.graph.node[place].input[1] = name
    onnxferry.to_tensorflow(model, tmp_path / "out", compare=False)
    assert sorted(each.name for each in tf.saved_model.load(str(tmp_path / "out")).weights) == ["w_a:0", "w_a_1:0"]
