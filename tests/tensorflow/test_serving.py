"""What a server and a training loop need of a SavedModel."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import onnxferry
from onnxferry.tensorflow.library import tf
from onnxferry.tensorflow.packing import pack_sequence, unpack_sequence
from tests.onnx_models import normal
from tests.tensorflow.support import on_ort, parse


@pytest.fixture
def loaded(tmp_path):
    def save_and_load(model, **options):
        onnxferry.to_tensorflow(model, tmp_path / "saved", compare=False, **options)
        return tf.saved_model.load(str(tmp_path / "saved"))

    return save_and_load


def test_weights_are_named_and_trainable_and_stay_tied(loaded):
    model = parse("""g (float[n, 3] x) => (float[n, 3] y) <float half = {0.5}> {
        a = Gemm(x, w, first)  t = Transpose(w)  b = Gemm(a, t, second)  y = Mul(b, half)
    }""")
    w, x, zeros = normal(3, 3), normal(2, 3, seed=1), np.zeros(3, "f")
    model.graph.initializer.extend(map(numpy_helper.from_array, (w, zeros, zeros), ("w", "first", "second")))
    saved = loaded(model)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(saved.signatures["serving_default"](x=tf.constant(x))["y"])
    gradients = tape.gradient(loss, {v.name: v for v in saved.trainable_variables})
    assert sorted(gradients) == ["first:0", "second:0", "w:0"]
    ones = np.full((2, 3), 0.5)
    np.testing.assert_allclose(gradients["w:0"], x.T @ ones @ w + ones.T @ x @ w, 1e-5)


def test_the_weights_of_an_integer_product_stay_8_bit_and_exact(loaded, tmp_path):
    model = parse("g (uint8[n, 500] x, uint8 zero) => (int32[n, 400] y) { y = MatMulInteger(x, w, zero) }")
    random = np.random.default_rng(0)
    x, w = random.integers(0, 256, (3, 500), np.uint8), random.integers(-128, 128, (500, 400), np.int8)
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    y = loaded(model).signatures["serving_default"](x=tf.constant(x), zero=tf.constant(9, tf.uint8))["y"]
    np.testing.assert_array_equal(y, (x.astype(int) - 9) @ w)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 1.2 * w.nbytes


def test_xla_compiles_a_branch(loaded):
    saved = loaded(
        parse("""g (float[n, 2] x, bool c) => (float[n, 2] y) {
        y = If(c) <then_branch = a () => (p) { p = Relu(x) }, else_branch = b () => (q) { q = Neg(x) }>
    }""")
    )
    serve = tf.function(lambda **named: saved.signatures["serving_default"](**named), jit_compile=True)
    np.testing.assert_array_equal(serve(x=tf.constant([[1.0, -2.0]]), c=tf.constant(False))["y"], [[-1, 2]])


def test_an_input_with_a_default_stays_optional(loaded, tmp_path):
    saved, x = (
        loaded(parse("g (float[n] x, float heat) => (float[n] y) <float heat = {2}> { y = Div(x, heat) }")),
        [8.0],
    )
    assert saved.signatures["serving_default"](x=tf.constant(x))["y"] == 4
    assert saved.signatures["all_inputs"](x=tf.constant(x), heat=tf.constant(8.0))["y"] == 1
    (graph,) = SavedModel.FromString((tmp_path / "saved/saved_model.pb").read_bytes()).meta_graphs
    assert tf.make_ndarray(graph.signature_def["all_inputs"].defaults["heat"]) == 2


HEATED = "g (float[n] x, float heat) => (float[n] y) <float heat = {2}> { y = Div(x, heat) }"


def test_a_signature_that_is_wrong_for_other_values_than_the_default_is_left_out(tmp_path, monkeypatch, caplog):
    assert onnxferry.to_tensorflow(parse(HEATED), tmp_path / "right").optional_inputs == ["heat"]
    divide = tf.realdiv
    monkeypatch.setattr(tf, "realdiv", lambda x, y: divide(x, tf.abs(y)))
    saved = onnxferry.to_tensorflow(parse(HEATED), tmp_path / "wrong")
    assert saved.proof
    assert not saved.optional_inputs
    assert list(tf.saved_model.load(str(saved.folder)).signatures) == ["serving_default"]
    assert "there is no all_inputs: with other values, the results differ" in caplog.text


def test_given_inputs_may_replace_a_default(tmp_path):
    inputs = {"x": np.array([8, 4], "f"), "heat": np.array(4, "f")}
    assert onnxferry.to_tensorflow(parse(HEATED), tmp_path / "a", inputs=inputs, expect={"y": inputs["x"] / 4}).proof
    with pytest.raises(onnxferry.MismatchError):
        onnxferry.to_tensorflow(parse(HEATED), tmp_path / "b", inputs=inputs, expect={"y": inputs["x"] / 2})


def test_a_version_gets_its_folders_and_types_without_json_are_named(ferry, tmp_path):
    onnx.save(parse("g (float16[2] x) => (float[2] y) { y = Cast<to=1>(x) }"), path := tmp_path / "model.onnx")
    for version in "12":
        outcome = ferry("to-tf", path, "--no-compare", "-o", tmp_path / "models/small" / version)
        assert "REST interface cannot carry x (float16)." in outcome.err
    assert sorted(found.parent.name for found in tmp_path.glob("models/small/*/saved_model.pb")) == ["1", "2"]


def test_sequences_of_any_shapes_are_packed_and_unpacked(loaded):
    saved = loaded(
        parse("""g (seq(float[n, 2]) s) => (seq(float[?, 2]) t) {
        t = SequenceMap(s) <body = b (float[?, 2] x) => (float[?, 2] y) { y = Neg(x) }>
    }""")
    )
    elements = [normal(3, 2), normal(0, 2), normal(1, 2)]
    results = saved.signatures["serving_default"](**pack_sequence("s", elements, np.float32))
    assert [y.tolist() for y in unpack_sequence("t", results)] == [(-x).tolist() for x in elements]


def test_channels_come_last(loaded):
    model = parse(
        "g (float[n, 2, 4, 6] x) => (float[n, 2, 2, 3] y) { y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x) }"
    )
    saved, x = loaded(model, channels_last=["x", "y"]), normal(1, 4, 6, 2)
    y = saved.signatures["serving_default"](x=tf.constant(x))["y"].numpy()
    np.testing.assert_array_equal(y.transpose(0, 3, 1, 2), on_ort(model, {"x": x.transpose(0, 3, 1, 2).copy()})["y"])
