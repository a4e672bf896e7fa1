"""An LBANN run gives LBANN's outputs in PyTorch, and trains as LBANN did."""

import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import onnxferry
from tests.lbann.models import layer, operator, sample_input, weights, write_model
from tests.lbann.recordings import DIGITS, RECORDINGS, ROOT, recordings_in
from tests.torch.support import called, imported, written

# LBANN_RECORDINGS names a folder of further recorded runs, to test in place of the project's own.
RUNS = recordings_in(Path(os.environ["LBANN_RECORDINGS"])) if "LBANN_RECORDINGS" in os.environ else RECORDINGS
TRAINED = ROOT / "tests/data/lbann-training"
IMAGES, LABELS = (torch.from_numpy(np.load(DIGITS / "inputs.npz")[name]) for name in ("image_0", "label_0"))


@pytest.mark.parametrize("name", RUNS)
def test_a_recorded_run_gives_lbann_s_outputs_and_gradients(name, tmp_path):
    recording = RUNS[name]
    expected, inputs, options = recording.arrays("expected"), recording.arrays("inputs"), recording.arguments()
    options |= {"input_shapes": options.pop("inputs"), "outputs": list(expected)}
    result = onnxferry.to_torch(folder=tmp_path, compare=False, **options)
    module = imported(tmp_path / "model.py").load()
    results = module(*(torch.from_numpy(inputs[name]) for name, _ in result.inputs))
    results = results if isinstance(results, tuple) else (results,)
    tolerance = {"rtol": recording.facts.get("rtol", 1e-4), "atol": recording.facts.get("atol", 1e-5)}
    for (output, _), found in zip(result.outputs, results, strict=True):
        np.testing.assert_allclose(found.detach().numpy(), expected[output], **tolerance)
    if trained := [weight for weight in module.parameters() if weight.requires_grad]:
        torch.manual_seed(0)
        sum((found * torch.rand_like(found)).sum() for found in results).backward()
        assert all(weight.grad is not None and weight.grad.isfinite().all() and weight.grad.any() for weight in trained)


@pytest.mark.parametrize("name", ["digits", "batch-normalization", "shared-weights"])
def test_five_steps_reach_the_weights_that_lbann_reached(name, tmp_path):
    run, snapshot = (DIGITS, None) if name == "digits" else (TRAINED / name, "training_begin")
    start = onnxferry.to_torch(run, tmp_path / "start", snapshot=snapshot, device="cpu")
    assert (start.training_inputs, start.left_out) == (["image_0", "label_0"], [])
    model, train = imported(start.folder / "model.py").load(), imported(start.folder / "train.py")
    reached, _ = written(TRAINED / name, tmp_path / "end", device="cpu")
    moved = [
        (a - b).abs().max() for a, b in zip(model.parameters(), reached.parameters(), strict=True) if a.requires_grad
    ]
    # A bias that another normalization follows has no gradient.
    assert sorted(moved)[1] > 1e-3
    if name == "digits":
        model.drop3.p = 0
    optimizer = train.make_optimizer(model)
    for images, labels in zip(IMAGES.split(10), LABELS.split(10), strict=True):
        train.train_step(model, optimizer, images, labels)
    torch.testing.assert_close(model.state_dict(), reached.state_dict(), rtol=0, atol=1e-4)


def edited_digits(folder, *edits):
    shutil.copytree(DIGITS, folder)
    text = (folder / "experiment.prototext").read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (folder / "experiment.prototext").write_text(text)
    return folder


def test_the_layers_keep_their_names_and_their_settings(tmp_path):
    run = edited_digits(tmp_path / "run", ('name: "conv1"', 'name: "conv1" freeze: true'))
    model, _ = written(run, tmp_path / "out")
    assert isinstance(model.bn1, torch.nn.BatchNorm2d)
    assert (model.bn1.momentum, model.drop3.p) == (0.1, 0.1)
    assert [name for name, weight in model.named_parameters() if not weight.requires_grad] == ["conv1.weight"]
    assert torch.equal(model(IMAGES), model(IMAGES))
    model.train()
    assert not torch.equal(model(IMAGES), model(IMAGES))


@pytest.mark.parametrize("frozen", ["table", "words"])
def test_an_embedding_does_not_overrule_another_layer_on_freezing_their_weights(frozen, tmp_path):
    """Unlike a weights layer, an embedding leaves them as they are when LBANN sets it up."""
    shared = {name: 'weights: "w"' + " freeze: true" * (name == frozen) for name in ("table", "words")}
    parts = [
        layer("table", "", f"{shared['table']} weights_layer {{ dims: [6] }}"),
        layer("words", "x", f"{shared['words']} embedding {{ num_embeddings: 1 embedding_dim: 6 }}"),
        layer("y", "table words", operator("Add")),
        weights("w", np.arange(6)),
    ]
    model, _ = written(write_model(tmp_path, sample_input(), *parts), tmp_path / "out", input_shapes={"x": [1]})
    assert [weight.requires_grad for weight in model.parameters()] == [frozen == "words"]


def test_shared_weights_are_one_parameter(tmp_path):
    model, _ = written(TRAINED / "shared-weights", tmp_path, device="cpu")
    shapes = sorted(tuple(weight.shape) for weight in model.parameters())
    assert shapes == [(6,), (6,), (6, 6), (6, 16), (10,), (10, 6), (10, 6)]


def test_an_embedding_that_is_tied_to_the_output_stays_a_layer(tmp_path):
    head = "channelwise_fully_connected { output_channel_dims: 3 bias {} transpose { value: true } }"
    parts = [
        layer("words", "x", 'weights: "w" embedding { num_embeddings: 3 embedding_dim: 2 }'),
        layer("y", "words", f'weights: "w" {head}'),
        weights("w", np.arange(6).reshape(2, 3)),
    ]
    model, _ = written(write_model(tmp_path, sample_input(), *parts), tmp_path / "out", input_shapes={"x": [1]})
    assert (type(model.words), len([*model.parameters()])) == (torch.nn.Embedding, 1)
    assert called(model, [np.float32([[1]])])[0].tolist() == [[[12, 17, 22]]]


def test_what_has_no_counterpart_is_listed(ferry, tmp_path):
    run = edited_digits(
        tmp_path / "run", ("num_epochs: 4", "num_epochs: 4 callback { step_learning_rate { step: 2 } }")
    )
    done = ferry("to-torch", run, "-o", tmp_path / "out")
    assert done.status == 0
    assert "The results match" in done.out
    assert "step_learning_rate callback" in done.err
    assert "step_learning_rate callback" in (tmp_path / "out/train.py").read_text()


def test_an_optimizer_without_a_counterpart_leaves_the_objective(tmp_path):
    run = edited_digits(tmp_path / "run", ("adam {", "hypergradient_adam {"), (" learn_rate", " init_learning_rate"))
    result = onnxferry.to_torch(run, tmp_path / "out", compare=False)
    assert result.training_inputs is None
    assert "hypergradient Adam" in result.left_out[0]
    losses = imported(tmp_path / "out/model.py").load().objective_terms(IMAGES, LABELS)
    np.testing.assert_allclose(losses.detach(), np.load(DIGITS / "expected.npz")["loss_0"], rtol=1e-4, atol=1e-5)


def test_noise_for_training_is_drawn_only_in_training_mode(tmp_path):
    (tmp_path / "model.prototext").write_text("""model {
        layer { name: "x" input { data_field: "samples" } }
        layer { name: "noise" gaussian { mean: 3 stdev: 2 neuron_dims: 1000 training_only: true } }
        layer { name: "y" parents: "x" parents: "noise" sum { } }
    }""")
    model, _ = written(tmp_path / "model.prototext", tmp_path / "out", input_shapes={"x": [1000]}, outputs=["y"])
    zeros = np.zeros((10, 1000), np.float32)
    assert (called(model, [zeros])[0] == 3).all()
    torch.manual_seed(0)
    (drawn,) = called(model.train(), [zeros])
    np.testing.assert_allclose([drawn.mean(), drawn.std()], [3, 2], atol=0.1)


def test_a_factor_of_zero_or_none_counts_as_one(tmp_path):
    path = write_model(
        tmp_path,
        sample_input(),
        layer("y", "x", 'weights: "w" fully_connected { num_neurons: 1 has_bias: false }'),
        layer("square", "y", "l2_norm2 {}"),
        layer("size", "y", "l1_norm {}"),
        weights("w", [3]),
        'objective_function { layer_term { layer: "square" } layer_term { layer: "size" scale_factor: 2 }',
        " l2_weight_regularization { scale_factor: 0 } }",
        around="optimizer { sgd { learn_rate: 0.1 } }",
    )
    model, _ = written(path, tmp_path / "out", input_shapes={"x": [1]})
    assert imported(tmp_path / "out/train.py").objective(model, torch.tensor([[2.0]])) == 36 + 2 * 6 + 9 / 2


# The expected values follow the formulas of LBANN's backward passes.
@pytest.mark.parametrize(
    ("body", "operands", "expected"),
    [
        ("cross_entropy {}", [[0, 0.5, 0.5], [0, 1, 0]], [0, -2, 0]),
        (operator("BinaryCrossEntropy"), [[0, 1, 0.5], [0, 1, 1]], [1, -1, -2]),
        (operator("SigmoidBinaryCrossEntropy"), [[0, 0, 200, -200], [0, 1, 0, 1]], [0.5, -0.5, 1, -1]),
        (operator("Sigmoid"), [[-200, 0, 200]], [0, 0.25, 0]),
        (operator("Softplus"), [[-200, 0, 200]], [0, 0.5, 1]),
        (operator("LogSigmoid"), [[-200, 0, 200]], [1, 0.5, 0]),
        (operator("Log1p"), [[0, 1e-6, 1]], [1, 1, 0.5]),
        (operator("Expm1"), [[-200, 0, 1e-6]], [0, 1, 1]),
        (operator("ErfInv"), [[0]], [math.sqrt(math.pi) / 2]),
        (operator("SafeDivide"), [[1, 0, 1], [0, 0, 2]], [0, 0, 0.5]),
        (operator("SafeReciprocal"), [[0, 2]], [0, -0.25]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_at_the_edges_are_lbann_s(body, operands, expected, dtype, tmp_path):
    names, datatype = ["a", "b"][: len(operands)], "DOUBLE" if dtype == torch.float64 else "FLOAT"
    path = write_model(tmp_path, *map(sample_input, names), layer("y", " ".join(names), f"datatype: {datatype} {body}"))
    model, _ = written(path, tmp_path / "out", input_shapes=dict.fromkeys(names, (len(expected),)), outputs=["y"])
    inputs = [torch.tensor([values], dtype=torch.float32, requires_grad=True) for values in operands]
    model(*inputs).sum().backward()
    np.testing.assert_allclose(inputs[0].grad[0], expected, atol=1e-5)


def test_entrywise_normalization_after_an_operator(tmp_path):
    body = 'weights: ["mean", "variance"] entrywise_batch_normalization { decay: 0.9 }'
    parts = (
        layer("a", "x", operator("Abs")),
        layer("y", "a", body),
        weights("mean", [1, 2]),
        weights("variance", [4, 9]),
    )
    model, _ = written(write_model(tmp_path, sample_input(), *parts), tmp_path / "out", input_shapes={"x": [2]})
    np.testing.assert_allclose(called(model, [np.float32([[-3, 8]])])[0], [[1, 2]])


def test_lbann_s_gelu_is_one_call(tmp_path):
    path = write_model(tmp_path, sample_input(), layer("y", "x", operator("Gelu")))
    assert 'F.gelu(x_0, approximate="tanh")' in written(path, tmp_path / "out", input_shapes={"x": [2]})[1]


def test_an_onnx_model_takes_no_flags_of_lbann(ferry, tmp_path):
    done = ferry("to-torch", ROOT / "examples/bert/model.onnx", "-o", tmp_path, "--snapshot", "0")
    assert (done.status, "--snapshot" in done.err) == (2, True)


@pytest.mark.parametrize("option", ["", "no_bessel_correction: true"])
def test_batch_normalization_trains_by_lbann_s_formulas_where_the_variance_is_below_epsilon(option, tmp_path):
    given = {"scale": [2, 3], "bias": [1, -1], "mean": [0, 0], "variance": [1, 1]}
    body = f"weights: {[*given]} batch_normalization {{ decay: 0.75 epsilon: 0.25 {option} }}"
    path = write_model(tmp_path, sample_input(), layer("y", "x", body), *(weights(*item) for item in given.items()))
    model = written(path, tmp_path / "out", input_shapes={"x": [2]}, device="cpu")[0].double().train()
    x, grad = np.array([[1, 0.1], [-2, 0.3], [4, -0.2]]), np.array([[1, 2], [-3, 0.5], [0.25, 1]])
    (y := model(tensor := torch.tensor(x, requires_grad=True))).backward(torch.tensor(grad))
    degrees, centred, scaled = 3 if option else 2, x - x.mean(0), grad * given["scale"]
    variance = np.maximum((centred**2).sum(0) / degrees, 0.25)
    inverse = (variance + 0.25) ** -0.5
    through_variance = centred * inverse**3 * (scaled * centred).sum(0) / degrees
    np.testing.assert_allclose(y.detach(), centred * inverse * given["scale"] + given["bias"])
    np.testing.assert_allclose(tensor.grad, (scaled - scaled.mean(0)) * inverse - through_variance)
    np.testing.assert_allclose(model.y.weight.grad, (grad * centred * inverse).sum(0))
    np.testing.assert_allclose(model.y.running_var, 0.75 + 0.25 * variance)
    np.testing.assert_allclose(model(tensor[:1]).detach(), [given["bias"]])


def test_the_layers_of_lbann_s_python_modules_are_nested_as_those_were(tmp_path):
    parts, parent = [], "x"
    for name in (f"my_net_block{block}_{own}_instance1" for block in (0, 1) for own in ("fc", "relu")):
        dense = f'weights: "{name}_w" fully_connected {{ num_neurons: 1 has_bias: false }}'
        parts += (
            [layer(name, parent, dense), weights(f"{name}_w", [3])]
            if "fc" in name
            else [layer(name, parent, "relu {}")]
        )
        parent = name
    model, _ = written(write_model(tmp_path, sample_input(), *parts), tmp_path / "out", input_shapes={"x": [1]})
    assert [*model.state_dict()] == ["my_net.block0.fc.weight", "my_net.block1.fc.weight"]
    assert type(model.my_net.block0) is type(model.my_net.block1)
    assert called(model, [np.float32([[2], [-2]])])[0].tolist() == [[18], [0]]


def test_a_shared_normalization_updates_its_statistics_in_the_order_of_the_layers(tmp_path):
    given = {"scale": [1], "bias": [0], "mean": [0], "variance": [1]}
    body = f"weights: {[*given]} batch_normalization {{ decay: 0.5 }}"
    parts = [layer("first", "x", body), layer("minus", "x", operator("Negative")), layer("second", "minus", body)]
    parts += [layer("y", "second first", operator("Subtract")), *(weights(*item) for item in given.items())]
    model, _ = written(write_model(tmp_path, sample_input(), *parts), tmp_path / "out", input_shapes={"x": [1]})
    model.train()(torch.tensor([[3.0], [5.0]]))
    assert model.first.running_mean.item() == (4 / 2 - 4) / 2
