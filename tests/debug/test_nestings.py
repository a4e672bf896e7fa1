import numpy as np
import onnx
import pytest

import onnxferry
from onnxferry.runtime import loop_batches
from tests.debug.nestings import Nesting
from tests.debug.support import NESTED_CASES, same_bits

SEEDS = range(16)


@pytest.mark.parametrize("runtime", ["ort", "reference"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_trace_has_each_value_of_each_iteration(seed, runtime):
    nesting = Nesting(seed)
    traced = onnxferry.trace(nesting.model, nesting.inputs, runtime=runtime, values=list(nesting.expected))
    assert traced.stop is None
    for path, expected in nesting.expected.items():
        assert list(traced.values[path]) == list(expected), path
        np.testing.assert_allclose(list(traced.values[path].values()), list(expected.values()), rtol=1e-4, atol=1e-5)
    counts = {row[0].strip()[:-1]: int(row[1]) for row in traced.rows() if row[0].endswith("/")}
    assert {path: count for path, count in counts.items() if count} == {
        path: len(runs) for path, runs in nesting.runs.items() if runs
    }
    assert same_bits(traced.outputs, onnxferry.run(nesting.model, nesting.inputs, runtime=runtime))


@pytest.mark.parametrize("seed", SEEDS)
def test_each_body_extracts_and_replays_its_last_iteration(seed, tmp_path):
    nesting = Nesting(seed)
    assert max(path.count("/") for path in nesting.runs) == 5
    for path, runs in nesting.runs.items():
        replay = {"inputs": nesting.inputs, "iteration": runs[-1]} if runs else {}
        part = onnxferry.extract(nesting.model, path, **replay)
        onnxferry.save(part.model, tmp_path / "part.onnx", check=False)
        onnx.checker.check_model(tmp_path / "part.onnx", full_check=True)
        name, result = list(onnxferry.run(tmp_path / "part.onnx", part.inputs).items())[-1]
        assert result.shape == (2, 3)
        if runs:
            np.testing.assert_allclose(result, nesting.expected[f"{path}/{name}"][runs[-1]], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_tree_prints_each_body_and_knows_each_shape(seed):
    nesting = Nesting(seed)
    tree = str(onnxferry.view(nesting.model))
    assert {line.split()[0][:-1] for line in tree.splitlines() if line.split()[0].endswith("/")} == set(nesting.runs)
    assert all(line.endswith("float32[2, 3]") for line in tree.splitlines() if "Tanh(" in line)


@pytest.mark.parametrize("case", [*SEEDS, *NESTED_CASES], ids=lambda case: getattr(case, "name", case))
def test_batches_from_the_first_iteration_on_change_no_figure(case, monkeypatch):
    nesting = Nesting(case) if case in SEEDS else None
    given = (nesting.model, nesting.inputs) if nesting else (case / "model.onnx", case / "inputs.npz")
    stepped = onnxferry.trace(*given)
    monkeypatch.setattr(loop_batches, "_STEPPED_FIRST", 0)
    monkeypatch.setattr(loop_batches, "_FEWEST_ROWS", 1)
    batched = onnxferry.trace(*given)
    assert batched.rows() == stepped.rows()
    assert same_bits(batched.outputs, stepped.outputs)
