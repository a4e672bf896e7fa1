"""`from-tf` and `from_tensorflow` on saved files. test_from_tf_ops.py has the single ops."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import onnxferry
from onnxferry import OnnxferryError
from onnxferry.ops import Input, Op, Output
from onnxferry.ops.registry import load_registry
from onnxferry.proof import variants
from onnxferry.tensorflow.from_tf.conversion import convert_function
from onnxferry.tensorflow.from_tf.registry import CONVERTERS
from onnxferry.tensorflow.library import tf
from tests.tensorflow.support import on_ort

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


def test_ops_of_onnx_runtime_become_standard_ones(ferry, tmp_path):
    model = saved(tmp_path / "modèle [1]", solve=lambda x, w: tf.linalg.inv(x) @ w, other=lambda x, w: -x)
    outcome = ferry("from-tf", model, "--signature", "solve", "-o", out := tmp_path / "out.onnx")
    assert (outcome.status, outcome.err) == (0, "")
    assert "com.microsoft::Inverse: 1 node rewritten" in outcome.out
    assert "The results match" in outcome.out
    onnx.checker.check_model(out, full_check=True)
    proto = onnx.load(out)
    assert {node.domain for node in proto.graph.node} == {""}
    expected = np.linalg.inv(X) @ (np.arange(4000).reshape(2, 2000) / 4000)
    np.testing.assert_allclose(on_ort(proto, {"x": X})["y"], expected, atol=1e-6)


def test_a_constant_index_may_be_out_of_range_in_a_branch_that_is_not_taken(tmp_path):
    def guarded(x, w):
        def never():
            return x * tf.cast(tf.gather(tf.constant([1, 2], tf.int64), tf.constant([5], tf.int64)), tf.float32)

        return tf.cond(tf.size(x) < 0, never, lambda: -x)

    model = onnxferry.from_tensorflow(saved(tmp_path / "model", only=guarded), compare=False)
    np.testing.assert_array_equal(onnxferry.run(model, {"x": X})["y"], -X)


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


def test_all_that_is_missing_is_named_at_once(ferry, tmp_path):
    def several(x, w):
        inner = tf.while_loop(lambda y: y[0, 0, 0] < 1, lambda y: [tf.math.erfinv(y)], [tf.math.digamma(x)])[0]
        # No output needs this one.
        tf.math.zeta(x, x)
        return inner + tf.math.top_k(x, 2, sorted=False)[0] + tf.raw_ops.Cast(x=x, DstT=tf.float32, Truncate=True)

    model = saved(tmp_path / "model", only=several)
    outcome = ferry("from-tf", model, "-o", tmp_path / "out.onnx")
    assert (outcome.status, list(tmp_path.iterdir())) == (1, [model])
    named = [word for word in ("Digamma", "Erfinv", "Zeta", "sorted=False", "Truncate=True") if word in outcome.err]
    assert named == ["Digamma", "Erfinv", "sorted=False", "Truncate=True"]


def test_a_user_defines_an_op_that_has_no_converter(tmp_path):
    op = Op(
        "",
        "Zeta",
        doc="Near enough for large x.",
        inputs=[Input("x", "float"), Input("q", "float")],
        outputs=[Output("z", "float")],
    )
    op.body(lambda b, node, x, q: b.Pow(q, b.Neg(x)))
    model = saved(tmp_path / "model", only=lambda x, w: tf.math.zeta(x * 0 + 40, tf.ones_like(x)))
    assert onnxferry.from_tensorflow(model, ops=op).changes


def test_a_wrong_result_is_refused(ferry, tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Neg", CONVERTERS["Square"])
    outcome = ferry("from-tf", saved(tmp_path / "model", only=lambda x, w: -x), "-o", tmp_path / "out.onnx")
    assert (outcome.status, "differ" in outcome.err) == (1, True)
    assert not (tmp_path / "out.onnx").exists()


def test_the_opset_is_the_oldest_that_will_do_and_the_file_is_always_the_same(tmp_path):
    functions = {"plain": lambda x, w: x @ w, "bits": lambda x, w: tf.cast(x * 9, tf.int32) & 5}
    model = saved(tmp_path / "model", **functions)
    plain, again, bits = (
        ir.to_proto(onnxferry.from_tensorflow(model, signature=name, compare=False)) for name in ("plain", *functions)
    )
    assert plain == again
    assert [proto.opset_import[0].version for proto in (plain, bits)] == [17, 18]


def test_state_becomes_inputs_and_outputs(tmp_path):
    module = tf.Module()
    module.mean, module.count = tf.Variable([1.0, 2.0], name="mean"), tf.Variable(0, name="count")

    @tf.function(input_signature=[tf.TensorSpec([2], name="x")], autograph=False)
    def update(x):
        before = module.mean.read_value()
        tf.cond(x[0] > 0, lambda: module.mean.assign(0.9 * module.mean + 0.1 * x), lambda: module.mean * 1)
        tf.while_loop(lambda i: i < 3, lambda i: [i + 1 + 0 * module.count.assign_add(i)], [0])
        module.mean.scatter_add(tf.IndexedSlices([0.5], [1]))
        return {"change": module.mean - before, "count": module.count + 0}

    tf.saved_model.save(module, str(tmp_path / "model"), update)
    inputs = [{"x": X[0, 0]}, {"x": -X[0, 1], "state_mean": X[1, 1], "state_count": np.array(5, np.int32)}]
    model = onnxferry.from_tensorflow(tmp_path / "model", inputs=inputs)
    assert model.proof
    assert "The variable mean is state: feed each run's next_state_mean to the next as state_mean." in model.changes
    state = {}
    for x in np.float32([[3, 4], [-1, 5], [2, -6]]):
        results = onnxferry.run(model, {"x": x, **state})
        state = {name: results[f"next_{name}"] for name in ("state_mean", "state_count")}
        for name, expected in update(x).items():
            np.testing.assert_allclose(results[name], expected, atol=1e-6)


def test_a_table_that_is_written_to_is_refused(tmp_path):
    module = tf.Module()
    module.seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    @tf.function(input_signature=[tf.TensorSpec([2], tf.int64, "x")], autograph=False)
    def count(x):
        before = module.seen.lookup(x)
        module.seen.insert(x, before + 1)
        return before

    tf.saved_model.save(module, str(tmp_path), count)
    with pytest.raises(onnxferry.UnsupportedError, match="LookupTableInsertV2"):
        onnxferry.from_tensorflow(tmp_path)


def test_random_numbers_are_drawn_anew_with_the_right_distribution(tmp_path):
    count = 40_000
    draws = [
        lambda: tf.random.truncated_normal([count], seed=1),
        lambda: tf.random.truncated_normal([count], dtype=tf.float64),
        *[lambda: tf.cond(tf.random.uniform([]) < 2, lambda: tf.random.normal([count]), lambda: tf.zeros(count))] * 2,
        *[lambda: tf.map_fn(lambda y: y + tf.random.uniform([count]), tf.zeros([1, count]))[0]] * 2,
        lambda: tf.random.normal([count], 2, 3, seed=1),
        lambda: tf.random.uniform([count], -1, 4),
        lambda: tf.random.uniform([count], -3, 4, tf.int32),
        lambda: tf.random.shuffle(tf.range(count) % 5),
        lambda: tf.random.categorical([[0.0, -np.inf, 1.0]], count)[0],
    ]
    model = saved(tmp_path, only=lambda x, w: tf.stack([tf.cast(draw(), tf.float32) for draw in draws]))
    session = onnxruntime.InferenceSession(ir.to_proto(onnxferry.from_tensorflow(model)).SerializeToString())
    (first,), (second,) = (session.run(None, {"x": X}) for _ in range(2))
    assert (first != second).any(axis=1).all()
    assert np.abs(np.corrcoef(first) - np.eye(len(draws))).max() < 0.05
    assert np.abs(first[0]).max() < 2
    for got, draw in zip(first, draws, strict=True):
        expected = np.float32(draw())
        np.testing.assert_allclose(
            [got.mean(), got.std()], [expected.mean(), expected.std()], atol=0.07 * expected.std()
        )


@pytest.mark.parametrize(
    ("options", "is_one_op"),
    [
        ({"return_sequences": True, "bias_initializer": "normal"}, True),
        ({"go_backwards": True, "use_bias": False}, True),
        ({"activation": "relu"}, False),
        ({"recurrent_activation": "tanh"}, False),
    ],
)
def test_an_lstm_of_keras_becomes_one_op(options, is_one_op):
    import keras

    keras.utils.set_random_seed(0)
    layer = keras.layers.LSTM(4, return_state=True, **options)
    layer.build((None, None, 3))
    function = tf.function(lambda x, h: dict(zip("abc", layer(x, initial_state=[h, -h]), strict=True)), autograph=False)
    function = function.get_concrete_function(
        tf.TensorSpec([None, None, 3], name="x"), tf.TensorSpec([None, 4], name="h")
    )
    model, _ = convert_function(function, "lstm", load_registry(()))
    assert ("LSTM" in {node.op_type for node in model.graph.all_nodes()}) == is_one_op
    assert sum(value.const_value.size == 3 * 16 for value in model.graph.initializers.values()) == 1
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    for batch, steps, last in [(2, 7, 0.5), (1, 1, 1e4), (0, 3, 0), (3, 4, np.nan), (3, 4, -np.inf)]:
        random = np.random.default_rng(steps)
        x, h = random.normal(size=(batch, steps, 3)).astype("f"), random.normal(size=(batch, 4)).astype("f")
        x[-1:, steps // 2, 0] = last
        if is_one_op or np.isfinite(last):
            expected = function(tf.constant(x), tf.constant(h))
            for key, got in zip("abc", session.run([*"abc"], {"x": x, "h": h}), strict=True):
                assert (got.shape, got.dtype) == (tuple(expected[key].shape), np.float32)
                np.testing.assert_allclose(got, expected[key].numpy(), 1e-4, 1e-5)


def test_both_ways_through_an_lstm_are_proven(tmp_path, monkeypatch):
    import keras

    keras.Sequential([keras.Input((5, 3)), keras.layers.LSTM(4)]).save(path := tmp_path / "lstm.keras")
    assert onnxferry.from_tensorflow(path).proof.verdict == "match"
    forced = variants.without_fast_paths

    def with_a_wrong_loop(analysed):
        model = forced(analysed)
        next(node for node in model.graph.all_nodes() if node.op_type == "Tanh").op_type = "Sin"
        return model

    monkeypatch.setattr(variants, "without_fast_paths", with_a_wrong_loop)
    with pytest.raises(onnxferry.MismatchError):
        onnxferry.from_tensorflow(path)


def test_the_tables_of_tf2onnx_stay_as_they_were(tmp_path):
    import tf2onnx.onnx_opset
    from tf2onnx.handler import tf_op

    assert tf2onnx.onnx_opset
    before = copy.deepcopy((tf_op.get_opsets(), tf_op._MAPPING))
    onnxferry.from_tensorflow(saved(tmp_path, only=lambda x, w: tf.linalg.det(x) // 2), compare=False)
    assert (tf_op.get_opsets(), tf_op._MAPPING) == before


def test_a_saved_model_of_tensorflow_1(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, z = v1.placeholder(tf.float32, [None, 2], "first"), v1.placeholder(tf.int64, [None], "second")
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.int64([1, 5]), [0.5, 2.0]), -1.0)
        y = x * v1.Variable([2.0, 3.0], use_resource=False) + table.lookup(z)[:, None]
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(
            session, str(tmp_path / "model"), {"x": x, "key": z}, {"y": y}, v1.tables_initializer()
        )
    feeds = {"x": X[0], "key": np.int64([5, 2])}
    model = onnxferry.from_tensorflow(tmp_path / "model", inputs=feeds, require_proof=True)
    np.testing.assert_array_equal(onnxferry.run(model, feeds)["y"], [[6, 5], [1, 8]])


def test_the_control_flow_of_tensorflow_1(tmp_path):
    v1 = tf.compat.v1
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, 2])
            scale = v1.Variable([2.0, 3.0], use_resource=False)

            def step(total, row):
                inner = tf.while_loop(lambda y: y[0] < 4, lambda y: [y + scale], [row])[0]
                return tf.cond(
                    row[0] > 0,
                    lambda: total + inner * scale,
                    lambda: tf.cond(row[1] > 0, lambda: -total, lambda: tf.ones(2)),
                )

            first, second = tf.cond(x[0, 0] > 0, lambda: (x * scale, 1.0), lambda: (x[1:], x[0, 1]))
            training = v1.placeholder_with_default(False, [])
            outputs = {"y": tf.scan(step, x, tf.zeros(2)), "z": tf.cond(training, lambda: x, lambda: first + second)}
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, outputs)
            samples = np.random.default_rng(0).normal(size=(4, 5, 2)).astype("f")
            expected = [session.run(outputs, {x: sample}) for sample in samples]
            assert "Merge" in {op.type for op in x.graph.get_operations()}
    finally:
        v1.enable_control_flow_v2()
    model = onnxferry.from_tensorflow(tmp_path / "model", compare=False)
    for sample, wanted in zip(samples, expected, strict=True):
        for name, got in onnxferry.run(model, {"x": sample}).items():
            np.testing.assert_allclose(got, wanted[name], rtol=1e-6)


def test_a_loop_of_four_values_is_no_lstm_and_keeps_their_order(tmp_path):
    v1 = tf.compat.v1
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [2])
            start = [tf.constant([0.0] * 2), tf.constant([0.0] * 3), tf.constant(0), x]
            y, z, *_ = tf.while_loop(lambda a, b, i, c: i < 3, lambda a, b, i, c: [a + c, b - 1, i + 1, c * 2], start)
            v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y, "z": z})
    finally:
        v1.enable_control_flow_v2()
    model = onnxferry.from_tensorflow(tmp_path / "model", compare=False)
    (loop,) = (node for node in model.graph if node.op_type == "Loop")
    assert [value.shape for value in loop.inputs[2:]] == [[2], [3], [], [2]]
    np.testing.assert_array_equal(onnxferry.run(model, {"x": np.float32([1, 2])})["y"], [7, 14])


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


@pytest.mark.parametrize("op", ["ReadFile", "MatchingFiles"])
def test_a_file_of_this_machine_is_not_copied_into_the_model(op, tmp_path):
    (private := tmp_path / "private.txt").write_text("private")
    read = {"ReadFile": tf.io.read_file, "MatchingFiles": tf.io.matching_files}[op]
    model = saved(tmp_path / "model", only=lambda x, w: tf.where(x > 0, read(str(private)), ""))
    with pytest.raises(onnxferry.UnsupportedError, match=op):
        onnxferry.from_tensorflow(model)


def test_the_suffix_of_a_keras_file_may_be_in_capitals(tmp_path):
    import keras

    keras.Sequential([keras.Input((2, 2)), keras.layers.Rescaling(3)]).save(path := tmp_path / "m.keras")
    model = onnxferry.from_tensorflow(path.rename(tmp_path / "M.KERAS"), compare=False)
    (y,) = onnxferry.run(model, X).values()
    np.testing.assert_array_equal(y, 3 * X)


def test_no_output_takes_the_name_of_another(tmp_path):
    module = tf.Module()
    module.v = tf.Variable(10.0, name="v")

    @tf.function(input_signature=[tf.TensorSpec([], name="x")], autograph=False)
    def clashing(x):
        module.v.assign_add(x)
        return {"x": x * 2, "x_output": x + 1, "next_state_v": x * 5}

    tf.saved_model.save(module, str(tmp_path / "model"), clashing)
    results = onnxferry.run(onnxferry.from_tensorflow(tmp_path / "model"), {"x": np.float32(3)})
    assert (results["x_output"], results["next_state_v"], sorted(map(float, results.values()))) == (
        4,
        15,
        [4, 6, 13, 15],
    )
