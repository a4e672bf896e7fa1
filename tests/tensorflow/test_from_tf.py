"""`from-tf` and `from_tensorflow`. Each conversion starts tf2onnx anew, so few tests get that far."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxferry
from onnxferry import OnnxferryError
from onnxferry.tensorflow.from_tf import importing
from onnxferry.tensorflow.from_tf.canonicalize import settle
from onnxferry.tensorflow.library import tf
from tests.tensorflow.support import on_ort, parse

X = np.float32([[[2, 1], [1, 3]], [[0, 1], [4, 0]]])


def saved(folder, **functions):
    module = tf.Module()
    module.weights = tf.Variable(np.arange(4000, dtype="f").reshape(2, 2000) / 4000)
    spec = tf.TensorSpec([None, 2, 2], name="x")
    signatures = {
        name: tf.function(lambda x, f=f: {"y": f(x, module.weights)}, autograph=False).get_concrete_function(spec)
        for name, f in functions.items()
    }
    tf.saved_model.save(module, str(folder), signatures)
    return folder


def test_ops_of_onnx_runtime_become_standard_ones(ferry, tmp_path, monkeypatch):
    monkeypatch.setattr(importing, "LARGE_BYTES", 0)
    model = saved(tmp_path / "modèle [1]", solve=lambda x, w: tf.linalg.inv(x) @ w, other=lambda x, w: -x)
    outcome = ferry("from-tf", model, "--signature", "solve", "-o", out := tmp_path / "out.onnx")
    assert (outcome.status, outcome.err) == (0, "")
    assert "com.microsoft::Inverse: 1 node rewritten" in outcome.out
    assert "(TensorFlow before, ONNX Runtime after)" in outcome.out
    onnx.checker.check_model(out, full_check=True)
    proto = onnx.load(out)
    assert {node.domain for node in proto.graph.node} == {""}
    expected = np.linalg.inv(X) @ (np.arange(4000).reshape(2, 2000) / 4000)
    np.testing.assert_allclose(on_ort(proto, {"x": X})["y"], expected, atol=1e-6)


def test_a_keras_file(tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv1D(3, 2, activation="gelu"), keras.layers.Dropout(0.5), keras.layers.Dense(2)]
    network = keras.Sequential([keras.Input((2, 2), name="rows"), *layers])
    network.save(tmp_path / "network.keras")
    model = onnxferry.from_tensorflow(tmp_path / "network.keras")
    (result,) = onnxferry.run(model, {"rows": X}).values()
    np.testing.assert_allclose(result, network(X), atol=1e-6)
    with pytest.raises(OnnxferryError, match="would replace an input"):
        onnxferry.save(model, tmp_path / "network.keras")


def test_an_op_that_tf2onnx_lacks_is_named(ferry, tmp_path):
    model = saved(tmp_path / "model", only=lambda x, w: tf.math.digamma(x))
    outcome = ferry("from-tf", model, "-o", tmp_path / "out.onnx")
    assert (outcome.status, "Digamma" in outcome.err, list(tmp_path.iterdir())) == (1, True, [model])


def test_a_wrong_result_is_refused(ferry, tmp_path, monkeypatch):
    wrong = parse("g (float[n, 2, 2] x) => (float[n, 2, 2] y) { y = Abs(x) }")
    monkeypatch.setattr(importing.Source, "to_onnx", lambda self: importing.load_model(wrong))
    outcome = ferry("from-tf", saved(tmp_path / "model", only=lambda x, w: -x), "-o", tmp_path / "out.onnx")
    assert (outcome.status, "differ from those of the original" in outcome.err) == (1, True)
    assert not (tmp_path / "out.onnx").exists()


def test_names_and_order_do_not_depend_on_the_run():
    text = """g (float[{0}, 2] x, bool c) => (float[{0}, 2] y) <float[1] {1} = {{2}}, float[1] {2} = {{3}}> {{
        {3}
        y = If(c) <then_branch = {1} () => (float[{0}, 2] t{0}) {{ t{0} = Add(p{0}, q{0}) }},
                   else_branch = {2} () => (float[{0}, 2] e{0}) {{ e{0} = Mul(q{0}, {2}) }}>
    }}"""
    forms = ("n", "a", "b", "pn = Mul(x, a) qn = Neg(x)"), ("m", "d", "b2", "qm = Neg(x) pm = Mul(x, d)")
    first, second = (importing.load_model(parse(text.format(*form))) for form in forms)
    settle(first)
    settle(second)
    assert ir.to_proto(first) == ir.to_proto(second)
    onnx.checker.check_model(ir.to_proto(first), full_check=True)
    np.testing.assert_array_equal(onnxferry.run(first, {"x": X[0], "c": False})["y"], -3 * X[0])


def test_an_input_of_unknown_rank_is_not_taken_for_a_scalar(tmp_path):
    function = tf.function(lambda x: {"y": -x}, autograph=False).get_concrete_function(tf.TensorSpec(None, name="x"))
    tf.saved_model.save(tf.Module(), str(tmp_path), function)
    with pytest.raises(OnnxferryError, match="needs the rank of each input, and the signature has none for x"):
        onnxferry.from_tensorflow(tmp_path)


def test_a_choice_of_signatures_is_asked_for(tmp_path):
    model = saved(tmp_path / "model", first=lambda x, w: x, second=lambda x, w: -x)
    with pytest.raises(OnnxferryError, match="Choose one of first, second with --signature"):
        onnxferry.from_tensorflow(model)


@pytest.mark.parametrize(
    ("file", "content", "given", "message"),
    [
        ("a.keras", b"", "a.keras", "the file is empty"),
        ("a.keras", b"PK\x03\x04 cut", "a.keras", "zip file"),
        ("a.onnx", b"\x08\x07", "a.onnx", "neither a SavedModel's folder nor a Keras file"),
        ("a.keras", b"", "missing", "cannot be read"),
        ("a/1/saved_model.pb", b"", "a", "Did you mean"),
        ("a/saved_model.pb", b"\x08\x01\x12\xff", "a", "TensorFlow cannot load it"),
        ("a/saved_model.pb", b"", "a", "saved_model.pb is empty"),
    ],
)
def test_bad_input_is_refused_plainly(ferry, tmp_path, file, content, given, message):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_bytes(content)
    outcome = ferry("from-tf", tmp_path / given, "-o", tmp_path / "out.onnx")
    assert (outcome.status, len(outcome.err.splitlines())) == (1, 1)
    assert message in outcome.err
