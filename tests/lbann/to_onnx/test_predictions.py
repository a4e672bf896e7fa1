"""The default outputs are the predictions, however the loss is built."""

import pytest

import onnxferry
from tests.lbann.models import layer, operator, sample_input, term, write_model

FC = "fully_connected { num_neurons: 4 }"
SUM = 'reduction { mode: "sum" }'
TARGET = 'layer { name: "t" input { data_field: "responses" } }'
ONE = layer("one", "", "constant { value: 1 num_neurons: 1 }")
NOISE = layer("noise", "", "gaussian { stdev: 1 neuron_dims: 3 }")


def outputs_of(folder, *parts, terms=("loss",), shapes=None, **options):
    path = write_model(folder, term(*terms), sample_input(), TARGET, *parts)
    model = onnxferry.from_lbann(path, inputs={"x": [4], "t": [4]} | (shapes or {}), no_weights=True, **options)
    return [value.name.removesuffix("_0") for value in model.graph.outputs]


def chain(first, *steps):
    """Each step is a layer's name, its body, and any further parents. The step before is its first parent."""
    parts = []
    for name, body, *others in steps:
        parts.append(layer(name, " ".join([first, *others]), body))
        first = name
    return "".join(parts)


LOSSES = {
    "negative log likelihood": [
        ("y", "log_softmax {}"),
        ("picked", operator("Multiply"), "t"),
        ("total", SUM),
        ("loss", operator("Negative")),
    ],
    "logarithm of clamped probabilities": [
        ("y", "softmax {}"),
        ("safe", operator("Clamp", "min: 1e-7 max: 1")),
        ("logs", operator("Log")),
        ("picked", operator("Multiply"), "t"),
        ("loss", SUM),
    ],
    "squared error": [
        ("y", operator("Tanh")),
        ("d", operator("Subtract"), "t"),
        ("s", operator("Square")),
        ("loss", SUM),
    ],
    "norm of a weighted sum": [
        ("y", "relu {}"),
        ("d", "weighted_sum { scaling_factors: [1, -1] }", "t"),
        ("loss", "l2_norm2 {}"),
    ],
    "a shifted output": [
        ("a", operator("Tanh")),
        ("y", operator("AddConstant", "constant: 1")),
        ("d", operator("SquaredDifference"), "t"),
        ("loss", SUM),
    ],
    "a skip connection": [("y", operator("Subtract"), "x"), ("d", operator("Subtract"), "t"), ("loss", "l1_norm {}")],
    "an autoencoder": [("y", operator("Sigmoid")), ("d", operator("Subtract"), "x"), ("loss", "l2_norm2 {}")],
    "hinge": [
        ("y", FC),
        ("margin", operator("Multiply"), "t"),
        ("gap", operator("ConstantSubtract", "constant: 1")),
        ("hinge", "relu {}"),
        ("loss", SUM),
    ],
    "a distance that is itself predicted": [("y", "l2_norm2 {}"), ("loss", "mean_squared_error {}", "one")],
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_is_built_from_operators(name, tmp_path):
    constant = ONE if "one" in LOSSES[name][-1] else ""
    assert outputs_of(tmp_path, constant, layer("fc", "x", FC), chain("fc", *LOSSES[name])) == ["y"]


def test_logits_that_a_loss_reads_twice(tmp_path):
    log_sum = chain("y", ("e", operator("Exp")), ("total", SUM), ("log", operator("Log")))
    picked = chain("y", ("masked", operator("Multiply"), "t"), ("picked", SUM))
    assert outputs_of(
        tmp_path, layer("y", "x", FC), log_sum, picked, layer("loss", "log picked", operator("Subtract"))
    ) == ["y"]


def test_penalties_spare_pieces_and_dumped_losses_are_left_out(tmp_path):
    parts = [
        layer("cut", "x", "slice { slice_points: [0, 1, 4] }"),
        layer("spare", "cut", "identity {}"),
        chain("cut", ("code", FC), ("y", FC), ("loss", "mean_squared_error {}", "t"), ("dumped", operator("Sqrt"))),
        layer("penalty", "code", "l2_norm2 {}"),
        layer("best", "y", "argmax {}"),
    ]
    assert outputs_of(tmp_path, *parts, terms=("loss", "penalty")) == ["y", "best"]


def test_a_language_model_gives_logits_for_every_position(tmp_path):
    network = chain(
        "x",
        ("embedded", "embedding { num_embeddings: 7 embedding_dim: 3 }"),
        ("logits", "channelwise_fully_connected { output_channel_dims: 7 }"),
        ("p", "channelwise_softmax {}"),
        ("turned", "permute { axes: [1, 0] }"),
        ("shifted", "slice { axis: 1 slice_points: [0, 3] }"),
        ("loss", "cross_entropy { use_labels: true }", "t"),
    )
    assert outputs_of(tmp_path, network, shapes={"t": [1, 3]}) == ["logits"]


def test_the_steps_of_a_recurrent_network_go_from_first_to_last(tmp_path):
    """The file has the last step first, as LBANN's Python front end writes it. Another head keeps its place."""
    parts = ['weights { name: "cell" } weights { name: "head" }']
    parts += [layer("other", "h2", FC), layer("other_loss", "other t", "mean_squared_error {}")]
    for step, state in [(2, "h1"), (1, "h0"), (0, "x")]:
        hidden, logits = (f"h{step}", f'weights: "cell" {FC}'), (f"z{step}", f'weights: "head" {FC}')
        parts.append(chain(state, hidden, logits, (f"y{step}", "softmax {}"), (f"loss{step}", "cross_entropy {}", "t")))
    terms = ("other_loss", "loss0", "loss1", "loss2")
    assert outputs_of(tmp_path, *parts, terms=terms) == ["other", "y0", "y1", "y2"]


def discriminator(name, parent, extra='weights: "d"'):
    scaled = layer(f"{name}_scaled", parent, operator("Scale", "constant: 2"))
    judged = layer(name, f"{name}_scaled", f"{extra} fully_connected {{ num_neurons: 1 }}")
    return scaled + judged + layer(f"{name}_loss", f"{name} one", operator("SigmoidBinaryCrossEntropy"))


GENERATOR = chain("noise", ("g", FC), ("sample", operator("Tanh")))
GAN = [ONE, NOISE, GENERATOR, discriminator("real", "x"), discriminator("fake", "sample"), 'weights { name: "d" }']


class TestAdversarial:
    def test_the_output_is_the_generated_sample(self, tmp_path):
        assert outputs_of(tmp_path, *GAN, terms=("real_loss", "fake_loss")) == ["sample"]

    def test_a_copy_of_the_discriminator_is_no_output(self, tmp_path):
        copy = discriminator("copy", "sample", "")
        assert outputs_of(tmp_path, *GAN, copy, terms=("real_loss", "fake_loss", "copy_loss")) == ["sample"]

    def test_a_generator_that_is_trained_against_a_frozen_discriminator(self, tmp_path):
        frozen = chain(
            "sample", ("score", "freeze: true fully_connected { num_neurons: 1 }"), ("loss", operator("Negative"))
        )
        assert outputs_of(tmp_path, NOISE, GENERATOR, frozen) == ["sample"]

    def test_an_adversarial_autoencoder_gives_its_reconstruction(self, tmp_path):
        coder = chain(
            "x", ("code", "fully_connected { num_neurons: 3 }"), ("y", FC), ("loss", "mean_squared_error {}", "x")
        )
        parts = [
            ONE,
            NOISE,
            coder,
            discriminator("real", "noise"),
            discriminator("fake", "code"),
            'weights { name: "d" }',
        ]
        assert outputs_of(tmp_path, *parts, terms=("loss", "real_loss", "fake_loss")) == ["y"]

    def test_from_the_sample_on_it_is_the_score(self, tmp_path):
        assert outputs_of(tmp_path, *GAN, terms=("real_loss", "fake_loss"), start="sample") == ["fake"]
