import json

import numpy as np
import pytest

from tests.arrays import assert_same_array
from tests.onnx_models import CASES, cases, parse, saved

TWO_INPUTS = "g (float[batch, 3] x, int64[2] i) => (float[2, 3] y) { y = Gather(x, i) }"


@pytest.fixture
def model(tmp_path):
    return saved(parse(TWO_INPUTS), tmp_path / "modèle 1.onnx")


@pytest.mark.parametrize("runtime", ["ort", "reference"])
@pytest.mark.parametrize("case", cases("control", "custom", "plain", "sequence"), ids=lambda case: case.name)
def test_recorded_models(case, runtime, ferry, tmp_path):
    out, facts = tmp_path / "out.npz", json.loads((case / "case.json").read_text())
    outcome = ferry("run", case / "model.onnx", "--runtime", runtime, "--inputs", case / "inputs.npz", "-o", out)
    assert outcome.status == 0, outcome.err
    got, expected = np.load(out), np.load(case / "expected.npz")
    assert set(got) == set(expected)
    for name, array in expected.items():
        assert_same_array(got[name], array, facts.get("rtol", 1e-4), facts.get("atol", 1e-5))


@pytest.mark.parametrize(
    ("arrays", "fault"),
    [
        ({"xx": np.zeros((2, 3), np.float32), "i": [0, 1]}, "it has no input 'xx'. Did you mean 'x'?"),
        ({"x": np.zeros((2, 3), np.int32), "i": [0, 1]}, "'x' is of type int32, not float32"),
        ({"x": np.zeros((2, 4), np.float32), "i": [0, 1]}, "'x' has the shape [2, 4]"),
        ({"x[0]": np.zeros((2, 3), np.float32), "i": [0, 1]}, "'x' must be one tensor"),
        ({"x": np.zeros((2, 3), np.float32)}, "'i' is missing"),
    ],
)
def test_wrong_inputs_show_what_the_model_wants(arrays, fault, model, ferry, tmp_path):
    np.savez(tmp_path / "in.npz", **arrays)
    outcome = ferry("run", model, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert outcome.status == 1
    assert fault in outcome.err
    assert "x  float32[batch, 3]\n  i  int64[2]" in outcome.err
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.array([{}], object)}, "never loaded"),
        ({"x[1]": np.zeros(1)}, "lacks its element x[0]"),
        ({"x": np.array([b"\xff"])}, "not UTF-8"),
    ],
)
def test_unusable_arrays_are_refused(arrays, cause, model, ferry, tmp_path):
    np.savez(tmp_path / "in.npz", **arrays)
    assert cause in ferry("run", model, "--inputs", tmp_path / "in.npz").err


def test_made_up_inputs_follow_the_seed_and_the_sizes(model, ferry, tmp_path):
    def written(*flags):
        assert "float32[7, 3]" in ferry("run", model, "--dim", "batch=7", *flags, "-o", tmp_path / "out.npz").out
        return (tmp_path / "out.npz").read_bytes()

    assert written() == written("--seed", 0) != written("--seed", 1)
    assert "Did you mean 'batch'" in ferry("run", model, "--dim", "bach=7").err


def test_results_are_held_to_expected_values(ferry, tmp_path):
    case = CASES / "sequence" / "sequence_map"
    command = ["run", case / "model.onnx", "--inputs", case / "inputs.npz"]
    assert "results match" in ferry(*command, "--expect", case / "expected.npz", "--compare", "reference").out
    expected = dict(np.load(case / "expected.npz"))
    name = max(expected)
    np.savez(tmp_path / "off.npz", **expected | {name: expected[name] + 1})
    outcome = ferry(*command, "--expect", tmp_path / "off.npz")
    assert (outcome.status, f"{name}: " in outcome.err) == (1, True)


def test_the_output_never_replaces_an_input(model, ferry):
    before = model.read_bytes()
    assert "would replace an input" in ferry("run", model, "-o", model).err
    assert model.read_bytes() == before


def test_a_failure_at_run_time_is_a_refusal(model, ferry, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.zeros((2, 3), np.float32), i=np.array([0, 9]))
    outcome = ferry("run", model, "--inputs", tmp_path / "in.npz")
    assert (outcome.status, "ONNX Runtime cannot run the model" in outcome.err) == (1, True)


def test_made_up_sizes_fit_each_other_or_get_advice(ferry, tmp_path):
    text = "g (float[2, a] x, float[b, 2] w) => (float[2, 2] y) { y = MatMul(x, w) }"
    path = saved(parse(text), tmp_path / "model.onnx")
    assert ferry("run", path).status == 0
    assert "--dim NAME=SIZE" in ferry("run", path, "--dim", "a=2", "--dim", "b=3").err
    assert ferry("run", path, "--dim", "b=3").status == 0


@pytest.mark.parametrize("shape", ["2,5", "2x5", "[2, 5]", "(2, 5,)"])
def test_a_shape_may_be_written_as_people_do(shape, ferry, tmp_path):
    model = saved(parse("g (float[n, m] x) => (float[n, m] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    assert "y  float32[2, 5]" in ferry("run", model, "--shape", f"x={shape}").out


def test_an_unknown_dimension_is_told_with_the_known_ones(ferry, tmp_path):
    model = saved(parse("g (float[n, m] x) => (float[n, m] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    assert "The named ones are: n, m." in ferry("run", model, "--dim", "batch=2").err
