"""`from_tensorflow` on Keras's layers, and on what TensorFlow's own converter writes for LiteRT."""

import numpy as np
import pytest

import onnxferry
from onnxferry.tensorflow.library import tf
from onnxferry.tensorflow.litert import litert_module
from tests.tensorflow.from_tf_cases import CASES

keras = pytest.importorskip("keras")
layers = keras.layers
RANDOM = np.random.default_rng(0)
IMAGES, STEPS = (RANDOM.normal(size=shape).astype("f") for shape in [(3, 9, 10, 4), (3, 5, 4)])
NUMBERS = np.int64([[3, -1, 2**40], [7, 0, 12], [12, 3, -8]])
WORDS = np.array([["cat"], [""], ["The CAT, the déjà-vu dog!"]], object)


def convolutional(x):
    x = layers.BatchNormalization()(layers.Conv2D(6, 3, 2, "same", groups=2, activation="relu6")(x))
    x = layers.SeparableConv2D(4, 3, padding="same", dilation_rate=2, activation="hard_swish")(x)
    x = layers.UpSampling2D(interpolation="bilinear")(layers.Conv2DTranspose(3, 3, 2, "same")(layers.MaxPool2D()(x)))
    return layers.Dense(3, "softmax")(layers.GlobalAveragePooling2D()(layers.ZeroPadding2D()(x)))


def recurrent(x):
    x = layers.Bidirectional(layers.LSTM(3, return_sequences=True))(layers.Masking()(x))
    return layers.SimpleRNN(2)(layers.GRU(3, return_sequences=True)(x))


def attention(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))
    return layers.Conv1D(2, 2, padding="causal", dilation_rate=2)(layers.Dense(5, "gelu")(x))


def lookups(x):
    modes = [{"num_oov_indices": 3}, {"mask_token": 0}, {"output_mode": "multi_hot"}, {"output_mode": "one_hot"}]
    found = [layers.IntegerLookup(vocabulary=[12, 3, 2**40], **mode)(x) for mode in modes]
    buckets = layers.Discretization([0.0, 3.0, 10.0])(x)
    return [*found, layers.Hashing(7)(x), layers.CategoryEncoding(4, "count")(buckets), layers.Embedding(4, 2)(buckets)]


def texts(x):
    words = ["the", "cat", "déjàvu"]
    rows = layers.StringLookup(vocabulary=words)(x)
    modes = [{"output_sequence_length": 4}, {}, {"output_mode": "count"}]
    return [rows, *(layers.TextVectorization(vocabulary=words, **mode)(x) for mode in modes)]


def network(build, x):
    keras.utils.set_random_seed(0)
    dtype = "string" if x.dtype == object else x.dtype.name
    inputs = keras.Input(x.shape[1:], dtype=dtype, name="x")
    return keras.Model(inputs, build(inputs))


@pytest.mark.parametrize(
    ("build", "x"),
    [(convolutional, IMAGES), (recurrent, STEPS), (attention, STEPS), (lookups, NUMBERS), (texts, WORDS)],
)
def test_keras_layers(tmp_path, build, x):
    original = network(build, x)
    expected = tf.nest.flatten(original(tf.constant(x)))
    original.export(str(tmp_path), verbose=False)
    # These words leave some loops of the text layers without an iteration.
    model = onnxferry.from_tensorflow(tmp_path, inputs={"x": x}, require_proof=build is not texts)
    for got, wanted in zip(onnxferry.run(model, {"x": x}).values(), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


def test_a_convolutional_network_moves_its_channels_once(tmp_path):
    network(convolutional, IMAGES).export(str(tmp_path), verbose=False)
    op_types = [node.op_type for node in onnxferry.from_tensorflow(tmp_path, compare=False).graph]
    assert op_types.count("Transpose") == 1


def test_a_recurrent_network_needs_no_sequences(tmp_path):
    network(recurrent, STEPS).export(str(tmp_path), verbose=False)
    op_types = {node.op_type for node in onnxferry.from_tensorflow(tmp_path, compare=False).graph.all_nodes()}
    assert not [op_type for op_type in op_types if "Sequence" in op_type]


def lite_file(folder, build, x, **options):
    network(build, x).export(str(folder / "saved"), verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved"))
    vars(converter).update(options)
    (folder / "model.tflite").write_bytes(converter.convert())
    return folder / "model.tflite"


@pytest.mark.parametrize(("build", "x"), [(convolutional, IMAGES), (attention, STEPS)])
def test_a_tflite_file(tmp_path, build, x):
    model = onnxferry.from_tensorflow(lite_file(tmp_path, build, x), inputs={"x": x}, require_proof=True)
    np.testing.assert_allclose(onnxferry.run(model, {"x": x})["output_0"], network(build, x)(x), atol=1e-5)


def small(x):
    return layers.Dense(40)(layers.Flatten()(layers.DepthwiseConv2D(3)(layers.Conv2D(4, 3, activation="relu")(x))))


@pytest.mark.parametrize("dtype", [tf.float32, tf.uint8])
def test_a_quantized_tflite_file_stays_quantized(tmp_path, dtype):
    options = {"optimizations": [tf.lite.Optimize.DEFAULT], "representative_dataset": lambda: [[IMAGES]]}
    path = lite_file(tmp_path, small, IMAGES, inference_input_type=dtype, inference_output_type=dtype, **options)
    model = onnxferry.from_tensorflow(path, require_proof=True)
    largest = max(model.graph.initializers.values(), key=lambda weight: weight.const_value.size)
    assert largest.dtype.bitwidth == 8


def test_dynamic_range_quantization_is_refused(tmp_path):
    path = lite_file(tmp_path, small, IMAGES, optimizations=[tf.lite.Optimize.DEFAULT])
    with pytest.raises(onnxferry.UnsupportedError, match=r"FULLY_CONNECTED.*dynamic-range"):
        onnxferry.from_tensorflow(path)


def test_a_tflite_file_that_is_cut_short(tmp_path):
    path = lite_file(tmp_path, small, IMAGES)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(onnxferry.InputError, match="damaged or cut short"):
        onnxferry.from_tensorflow(path)


LITE_CASES = ["reshape", "join", "split", "slices", "gather", "one_hot", "mirror pad", "blocks", "reduce_max", "cond"]
LITE_CASES += ["while", "matmul", "conv depthwise, fixed", "average pool, fixed", "space to batch", "logic", "softmax"]


@pytest.mark.parametrize("name", LITE_CASES)
def test_a_tflite_file_without_signatures(tmp_path, name):
    """LiteRT is the judge, by way of the proof."""
    data = tf.lite.TFLiteConverter.from_concrete_functions([CASES[name].traced(name)]).convert()
    assert not litert_module("interpreter").Interpreter(model_content=data).get_signature_list()
    (tmp_path / "model.tflite").write_bytes(data)
    feeds = {f"x{place}": x for place, x in enumerate(next(CASES[name].draws(name)))}
    proof = onnxferry.from_tensorflow(tmp_path / "model.tflite", inputs=feeds).proof
    # Some slices are empty, and one set of inputs takes one branch.
    assert proof.verdict == ("partly compared" if name in ("slices", "cond") else "match")
