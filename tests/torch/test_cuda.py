"""Written models give the same on a GPU, forward and backward. It is skipped where there is none."""

import runpy

import numpy as np
import onnx
import pytest
import torch

from onnxferry.data import unflatten
from onnxferry.io.loading import load_model
from onnxferry.ops.registry import load_registry
from onnxferry.torch.folder import convert
from onnxferry.torch.writing.weights import write_weights
from tests.onnx_models import CASES, cases

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
MODELS = [*sorted((CASES.parent / "pytorch").glob("*.onnx")), *cases("plain", "control", "sequence", "custom")]


def inputs_of(path, graph):
    if path.is_dir():
        arrays = unflatten(dict(np.load(path / "inputs.npz")))
        return [arrays.get(value.name) for value in graph.input]
    kinds, random = [value.type.tensor_type for value in graph.input], np.random.default_rng(0)
    sizes = [[size.dim_value or 2 for size in kind.shape.dim] for kind in kinds]
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type) for kind in kinds]
    return [(1 + 2 * random.random(shape)).astype(dtype) for shape, dtype in zip(sizes, dtypes, strict=True)]


def on(device, data):
    if isinstance(data, list):
        return [on(device, item) for item in data]
    return None if data is None else torch.tensor(data, device=device)


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_gpu_gives_what_the_processor_gives(path, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    file = path / "model.onnx" if path.is_dir() else path
    source = convert(load_model(file), load_registry())
    (tmp_path / "model.py").write_text(source.files["model.py"], encoding="utf-8")
    write_weights(tmp_path / "weights.safetensors", source.tensors, {})
    module, inputs = runpy.run_path(str(tmp_path / "model.py"))["load"](), inputs_of(path, onnx.load(file).graph)
    expected = module(*on("cpu", inputs))
    found = module.to("cuda")(*on("cuda", inputs))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_device=False)
    results = module.train()(*on("cuda", inputs))
    first = results[0] if isinstance(results, tuple) else results
    if isinstance(first, torch.Tensor) and first.requires_grad:
        first.sum().backward()
        assert any(weight.grad is not None and weight.grad.is_cuda for weight in module.parameters())
