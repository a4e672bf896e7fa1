"""Runs the written experiments in a real LBANN, if LBANN_EXE names one. Its build needs CNPY, and no GPU."""

import os
import re
import subprocess

import numpy as np
import onnx
import pytest

import onnxferry
from onnxferry.lbann.from_onnx.net import plain_name
from tests.lbann.from_onnx.cases import CASES
from tests.lbann.from_onnx.rules import parse
from tests.lbann.from_onnx.support import EXPORTS, RETURNING, as_samples, assert_close, feeds_of, model_of, run_onnx
from tests.lbann.models import normal
from tests.lbann.recordings import RECORDINGS

pytestmark = pytest.mark.skipif(not os.environ.get("LBANN_EXE"), reason="LBANN_EXE names no lbann")

READER = """reader {{ name: "numpy" role: "{}" data_filename: "samples.npy" fraction_of_data_to_use: 1.0
    disable_labels: true disable_responses: true }}"""
MODELS = CASES | {name: lambda path=path: onnx.load(path) for name, path in EXPORTS.items()}


def start(folder):
    command = [os.environ["LBANN_EXE"], "--prototext=experiment.prototext"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300, check=False)
    if done.returncode and re.search("No FFT support|Could not construct layer .*double", done.stdout + done.stderr):
        pytest.skip("this LBANN was built without FFTW or without double precision")
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:2000]
    return done.stdout


def edit(folder, samples, *replacements):
    """Does what a user does: replaces the readers, and whatever else is given as (pattern, text)."""
    np.save(folder / "samples.npy", samples)
    readers = f"data_reader {{ {READER.format('train')} {READER.format('test')} }}\ntrainer"
    text = (folder / "experiment.prototext").read_text()
    for pattern, new in [(r"(?s)data_reader \{.*?\ntrainer", readers), *replacements]:
        text, count = re.subn(pattern, new, text, count=1)
        assert count
    (folder / "experiment.prototext").write_text(text)


def _callback(text):
    return r"\nmodel \{", f"\nmodel {{ callback {{ {text} }}"


def outputs_in_lbann(folder, samples, tensors):
    names = [name.rpartition("_") for name in tensors]
    dump = (
        f'dump_outputs {{ layers: "{" ".join({name for name, _, _ in names})}" execution_modes: "test" format: "npy" }}'
    )
    edit(folder, samples, _callback(dump), (r"mini_batch_size: \d+", f"mini_batch_size: {len(samples)}"))
    start(folder)
    return [np.load(next(folder.rglob(f"*step.0_{name}_output{index}.npy"))) for name, _, index in names]


def packed(feeds):
    arrays = as_samples(feeds)
    return arrays[0] if len(arrays) == 1 else np.concatenate([array.reshape(len(array), -1) for array in arrays], 1)


@pytest.mark.parametrize("name", MODELS)
def test_lbann_computes_what_onnx_runtime_computes(name, tmp_path):
    model = MODELS[name]()
    feeds, uses_device = feeds_of(model), re.search("LRN|Conv|Pool", " ".join(n.op_type for n in model.graph.node))
    for device in (None, "cpu") if uses_device else (None,):
        onnxferry.to_lbann(model, folder := tmp_path / str(device), device=device, compare=False)
        tensors = [f"{plain_name(value.name)}_0" for value in model.graph.output]
        assert_close(outputs_in_lbann(folder, packed(feeds), tensors), run_onnx(model, feeds.values()))


@pytest.mark.parametrize("objective", [None, "classification", "regression"])
@pytest.mark.parametrize("name", ["residual_cnn", "mlp_broadcast", "text-dynamo-any", "signal-script-any"])
def test_it_starts_as_it_is(name, objective, tmp_path):
    onnxferry.to_lbann(EXPORTS[name], tmp_path, objective=objective)
    printed = start(tmp_path)
    assert "sgd_train" in printed
    if objective:
        assert re.search(r"test objective function : -?\d", printed)
        arrays = [value.const_value.numpy() for value in onnxferry.from_lbann(tmp_path).graph.initializers.values()]
        first = onnxferry.from_lbann(tmp_path / "experiment.prototext", initial_weights=True).graph.initializers
        assert not all(map(np.array_equal, arrays, (value.const_value.numpy() for value in first.values())))


# Each has a layer that could run in place on what the backward pass needs.
SMOOTH = {
    "viewed softmax": lambda: model_of(
        "[N,4] x",
        "a = Gemm(x, w); b = Softmax(a); c = Reshape(b, s); d = Softmax(c); y = Mul(d, k)",
        w=(4, 6),
        s=[0, 2, 3],
        k=3.0,
    ),
    "shared gradient": lambda: model_of(
        "[N,4] x", "a = Gemm(x, w); b = Mul(a, k); c = Gemm(x, v); d = Neg(c); y = Sum(b, d)", w=(4, 3), v=(4, 3), k=3.0
    ),
}
TRAINED = [
    "encoder-script-any",
    "vision_transformer-dynamo-any",
    "volume-dynamo-any",
    "unet-script-any",
    "conv grouped",
]


@pytest.mark.parametrize("name", [*TRAINED, *SMOOTH])
def test_a_step_of_training_follows_the_gradient(name, tmp_path):
    model = (MODELS | SMOOTH)[name]()
    onnxferry.to_lbann(model, tmp_path)
    samples, output = packed(feeds_of(model)), model.graph.output[0].name
    trained = {
        w.name: tmp_path / w.initializer.numpy_initializer.file
        for w in parse(tmp_path).model.weights
        if not w.HasField("optimizer")
    }
    loss = f'layer {{ name: "loss" parents: "{output}" l2_norm2 {{}} }}'
    loss += ' objective_function { layer_term { layer: "loss" } }'
    changes = (
        (r"objective_function \{\}", loss),
        ("num_epochs: 0", "num_epochs: 1"),
        (r"sgd \{.*", "sgd { learn_rate: 1 }"),
    )
    edit(tmp_path, samples, *changes, _callback('dump_weights { directory: "after" }'))
    start(tmp_path)

    def loss_at(file, values):
        np.save(file, values)
        back = onnxferry.from_lbann(
            tmp_path / "experiment.prototext", outputs=[output], initial_weights=True, device="cpu"
        )
        return np.square(run_onnx(back, [samples])[0], dtype=np.float64).sum() / len(samples)

    for weights, file in trained.items():
        before = np.load(file)
        gradient = before - np.loadtxt(next(tmp_path.glob(f"after/**/*epoch_end*/*/{weights}.txt"))).reshape(
            before.shape
        )
        step = 1e-3 * normal(*before.shape)
        slope = (loss_at(file, before + step) - loss_at(file, before - step)) / 2
        np.save(file, before)
        assert (gradient * step).sum() == pytest.approx(slope, abs=0.03 * np.linalg.norm(gradient * step) + 1e-5), (
            weights
        )


@pytest.mark.parametrize("name", RETURNING)
def test_a_recorded_model_computes_the_same_after_its_return(name, tmp_path):
    recording = RECORDINGS[name]
    inputs, expected = recording.arrays("inputs"), recording.arrays("expected")
    if "predictions" in recording.facts:
        # The losses need labels, which the reader here lacks.
        expected = {key: expected[key] for key in recording.facts["predictions"]}
    model = onnxferry.from_lbann(**recording.arguments(), outputs=list(expected))
    onnxferry.to_lbann(model, tmp_path, device="cpu")
    computed = outputs_in_lbann(
        tmp_path, packed({value.name: inputs[value.name] for value in model.graph.inputs}), expected
    )
    for have, want in zip(computed, expected.values(), strict=True):
        np.testing.assert_allclose(
            have, want, rtol=recording.facts.get("rtol", 1e-4), atol=recording.facts.get("atol", 1e-5)
        )
