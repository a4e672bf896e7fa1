import json
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxferry
from tests.lbann.from_onnx.rules import check_rules, kind_of
from tests.lbann.from_onnx.support import DATA, EXPORTS, check_conversion, model_of, run_onnx
from tests.lbann.models import normal

CNN = EXPORTS["residual_cnn"]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_says_what_it_wrote_and_what_to_replace(ferry, tmp_path):
    outcome = ferry("to-lbann", CNN, "-o", tmp_path / "été 1")
    assert (outcome.status, outcome.err) == (0, "")
    assert f"cd '{tmp_path}/été 1' && lbann --prototext=experiment.prototext" in outcome.out
    assert "The results match" in outcome.out
    assert "replace the synthetic readers" in outcome.out
    assert "samples  [3, 12, 12]" in outcome.out
    assert check_rules(tmp_path / "été 1", None).data_reader.reader[0].synth_dimensions == "3 12 12"


@pytest.mark.parametrize(
    ("name", "build"), [("mobile-script-any", "a GPU build, and no other"), ("mlp_broadcast", "a CPU or a GPU")]
)
def test_it_says_whether_a_gpu_is_needed(name, build, ferry, tmp_path):
    assert f"runs on  {build}" in ferry("to-lbann", EXPORTS[name], "--device", "gpu", "-o", tmp_path).out


def test_the_floor_of_softmax_fails_no_proof(tmp_path):
    run = tmp_path / "model.prototext"
    run.write_text(
        'model { layer { name: "x" input { data_field: "samples" } } layer { name: "y" parents: "x" softmax {} } }'
    )
    model = onnxferry.from_lbann(run, inputs={"x": [2]}, device="gpu", lbann_version="0.105")
    assert onnxferry.to_lbann(model, tmp_path / "out", inputs={"x_0": np.float32([[0, 60]])}).proof


def test_the_same_model_gives_the_same_files_and_stays_unchanged(tmp_path):
    model = onnx.load(CNN)
    assert onnxferry.to_lbann(model, tmp_path / "a") == tmp_path / "a/experiment.prototext"
    onnxferry.to_lbann(CNN, tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert model == onnx.load(CNN)


def test_an_earlier_output_is_replaced(ferry, tmp_path):
    ferry("to-lbann", CNN, "-o", tmp_path / "out")
    assert ferry("to-lbann", EXPORTS["mlp_broadcast"], "-o", tmp_path / "out").status == 0
    ferry("to-lbann", EXPORTS["mlp_broadcast"], "-o", tmp_path / "fresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize("file", ["experiment.prototext", "results.txt", "weights/mine.npy"])
def test_a_users_work_is_never_replaced(file, ferry, tmp_path):
    ferry("to-lbann", CNN, "-o", tmp_path)
    with (tmp_path / file).open("a") as opened:
        opened.write("# mine\n")
    before = contents(tmp_path)
    outcome = ferry("to-lbann", CNN, "-o", tmp_path)
    assert (outcome.status, contents(tmp_path)) == (1, before)
    assert "would be lost" in outcome.err


@pytest.mark.parametrize("release", ["this", "0.1.0"])
def test_edited_weights_are_never_replaced(release, ferry, tmp_path):
    old, folder = DATA / "release_0_1_0", tmp_path / "out"
    shutil.copytree(old / "experiment", folder)
    if release == "this":
        assert ferry("to-lbann", old / "dense.onnx", "-o", folder).status == 0
    weights = np.load(folder / "weights/0_w.npy")
    weights.flat[0] = np.nextafter(weights.flat[0], np.float32(9))
    np.save(folder / "weights/0_w.npy", weights)
    before = contents(tmp_path)
    outcome = ferry("to-lbann", old / "dense.onnx", "-o", folder)
    assert (outcome.status, contents(tmp_path)) == (1, before)
    assert "weights/0_w.npy" in outcome.err


def test_an_output_without_checksums_is_not_replaced_by_another_models(tmp_path):
    folder = shutil.copytree(DATA / "release_0_1_0/experiment", tmp_path / "out")
    with pytest.raises(onnxferry.OutputError, match="would be lost"):
        onnxferry.to_lbann(CNN, folder)


def test_an_old_table_that_is_no_longer_written_is_no_edit(tmp_path):
    folder = shutil.copytree(DATA / "release_0_1_0/running_sum", tmp_path / "out")
    onnxferry.to_lbann(model_of("[N,5] x", "y = CumSum(x, one)", one=1), folder, compare=False)
    assert "matmul" not in (folder / "experiment.prototext").read_text()


def test_the_notes_on_preprocessing_are_shown_and_come_back(ferry, tmp_path):
    original = onnx.load(DATA / "release_0_1_0/from_lbann.onnx")
    (record,) = (entry for entry in original.metadata_props if entry.key == "lbann.preprocessing.image_0")
    stored = json.loads(record.value)
    stored["sample"] += "\nlayer { a trap }"
    record.value = json.dumps(stored)
    onnx.save(original, tmp_path / "model.onnx")
    outcome = ferry("to-lbann", tmp_path / "model.onnx", "-o", tmp_path / "out")
    step = stored["steps"][-1]["description"]
    assert step in outcome.out
    assert f"#   Then {step}" in (tmp_path / "out/experiment.prototext").read_text()
    check_rules(tmp_path / "out", None)
    assert json.loads(onnxferry.from_lbann(tmp_path / "out").metadata_props[record.key]) == stored


def test_the_model_is_not_replaced_with_its_folder(ferry, tmp_path):
    outcome = ferry("to-lbann", shutil.copy(CNN, tmp_path), "-o", tmp_path)
    assert outcome.status == 1
    assert "would replace an input" in outcome.err


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--dim", "bach=2"], 1, "Did you mean 'batch'"),
        (["--dim", "batch=0"], 2, "from 1 up"),
        (["--device", "tpu"], 2, "invalid choice"),
    ],
)
def test_wrong_flags(flags, status, cause, ferry, tmp_path):
    outcome = ferry("to-lbann", CNN, "-o", tmp_path / "out", *flags)
    assert (outcome.status, list(tmp_path.iterdir())) == (status, [])
    assert cause in outcome.err


def test_names_stay_text(tmp_path):
    model = model_of("[N,3] x", "a = MatMul(x, w); b = MatMul(a, v); y = Relu(b)", w=(3, 3), v=(3, 3))
    model.graph.name = '" } layer {'
    for node, tensor, name in zip(model.graph.node, model.graph.initializer, ['../../a "b"\n', "A_b"], strict=False):
        node.name, node.input[1], tensor.name = f"x{name[-1]}", name, name
    check_conversion(model, tmp_path / "out")
    assert sorted(map(str, contents(tmp_path))) == [
        "out/experiment.prototext",
        "out/weights/0_a_b.npy",
        "out/weights/1_A_b.npy",
    ]


def test_names_that_are_not_utf8(ferry, tmp_path):
    model = model_of("[N,3] x", "[odd_name] y = Relu(x)")
    model.graph.name = "odd_name"
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString().replace(b"odd_name", b"odd\xffname"))
    assert ferry("to-lbann", tmp_path / "model.onnx", "-o", tmp_path / "out").status == 0
    check_rules(tmp_path / "out", None)


def test_half_precision_gets_a_warning(ferry, tmp_path):
    onnx.save(model_of("[N,3] x", "a = Cast<to=10>(x); y = Cast<to=1>(a)"), tmp_path / "model.onnx")
    assert "computes in float16" in ferry("to-lbann", tmp_path / "model.onnx", "-o", tmp_path / "out").err


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


def cross_entropy(x, truth):
    return -(truth * np.log(softmax(x))).sum(axis=1)


def binary_cross_entropy(x, truth):
    return (np.logaddexp(0, x) - truth * x).mean(axis=1)


@pytest.mark.parametrize(
    ("objective", "last", "field", "loss"),
    [
        ("classification", "Identity", "labels", cross_entropy),
        ("classification", "Softmax", "labels", cross_entropy),
        ("classification", "LogSoftmax", "labels", cross_entropy),
        ("classification", "Sigmoid", "responses", binary_cross_entropy),
        ("regression", "Neg", "responses", lambda x, truth: ((-x - truth) ** 2).mean(axis=1)),
    ],
)
def test_an_objective_adds_the_loss_that_fits_the_output(objective, last, field, loss, tmp_path):
    experiment = check_conversion(model_of("[N,3] x", f"y = {last}(x)"), tmp_path, objective=objective)
    assert [each.input.data_field for each in experiment.model.layer if kind_of(each) == "input"] == ["samples", field]
    assert (experiment.model.num_epochs, experiment.model.objective_function.layer_term[0].layer) == (1, "loss")
    x, truth = normal(3, 3), np.eye(3, dtype=np.float32)
    (computed,) = run_onnx(onnxferry.from_lbann(tmp_path, outputs=["loss"]), [x, truth])
    np.testing.assert_allclose(computed[:, 0], loss(x, truth), rtol=1e-5)


@pytest.mark.parametrize("width", [1, 3])
def test_a_sigmoid_that_is_also_compared_keeps_its_loss(width, tmp_path):
    model = model_of(f"[N,{width}] x", "y = Sigmoid(x); y2 = Greater(y, half)", half=0.5)
    onnxferry.to_lbann(model, tmp_path, objective="classification")
    x, truth = normal(3, width), np.eye(3, width, dtype=np.float32)
    (computed,) = run_onnx(onnxferry.from_lbann(tmp_path, outputs=["loss"]), [x, truth])
    np.testing.assert_allclose(computed[:, 0], binary_cross_entropy(x, truth), rtol=1e-5)


def test_a_predicted_class_is_no_logit(tmp_path):
    model = model_of("[N,3] x", "y = ArgMax<axis=1>(x); y2 = Softmax(x)")
    with pytest.raises(onnxferry.OnnxferryError, match="the first output 'y' is int64"):
        onnxferry.to_lbann(model, tmp_path, objective="classification")


def test_classification_needs_a_vector(ferry, tmp_path):
    outcome = ferry("to-lbann", EXPORTS["volume-dynamo-any"], "--objective", "classification", "-o", tmp_path / "out")
    assert (outcome.status, list(tmp_path.iterdir())) == (1, [])
    assert "--objective regression" in outcome.err


def test_stale_notes_on_the_outputs_are_passed_over(tmp_path):
    path = onnxferry.to_lbann(model_of("[N,3] x; [N,3] z", "y = Add(x, z)"), tmp_path, objective="regression")
    assert [value.name for value in onnxferry.from_lbann(path).graph.inputs] == ["x_0", "z_0"]
    path.write_text(path.read_text().replace('"y"', '"renamed"').replace('"z"', '"other"'))
    back = onnxferry.from_lbann(path)
    assert [value.name for value in (*back.graph.inputs, *back.graph.outputs)] == ["samples_0", "renamed_0"]


@pytest.mark.parametrize("inputs", ["int64[N,3] x", "int32[N] x", "[N] x", "bool[N,3] x; int64[N] z; [N,2] w"])
def test_inputs_come_back_with_their_types_and_ranks(inputs, tmp_path):
    names = [each.split()[1] for each in inputs.split(";")]
    model = model_of(inputs, "; ".join(f"y{place} = Cast<to=1>({name})" for place, name in enumerate(names)))
    check_conversion(model, tmp_path / "once", objective="regression")
    back = ir.to_proto(onnxferry.from_lbann(tmp_path / "once"))
    onnx.checker.check_model(back, full_check=True)
    check_conversion(back, tmp_path / "twice")


@pytest.mark.parametrize("note", ["x=string", "x=float[]", "gone=int64", "=", "x"])
def test_a_stale_note_on_an_inputs_type_is_passed_over(note, tmp_path):
    path = onnxferry.to_lbann(model_of("int64[N,3] x", "y = Abs(x)"), tmp_path)
    path.write_text(path.read_text().replace("x=int64", note))
    x = normal(2, 3)
    np.testing.assert_array_equal(run_onnx(onnxferry.from_lbann(path), [x])[0], np.abs(x))
