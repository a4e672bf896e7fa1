"""Converts small models, and loads what was written as a user does."""

import importlib.util

import numpy as np
import torch

import onnxferry
from onnxferry.comparison import compare_results
from tests.onnx_models import on_ort


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def written(model, folder, **options):
    """The module, and its source."""
    onnxferry.to_torch(model, folder, compare=False, **options)
    return imported(folder / "model.py").load(), (folder / "model.py").read_text(encoding="utf-8")


def as_torch(data):
    if isinstance(data, list):
        return [as_torch(item) for item in data]
    return None if data is None else torch.from_numpy(np.array(data))


def as_numpy(result):
    if isinstance(result, list):
        return [as_numpy(item) for item in result]
    return None if result is None else result.detach().numpy()


def called(module, inputs):
    results = module(*map(as_torch, inputs))
    return [as_numpy(result) for result in (results if isinstance(results, tuple) else (results,))]


def assert_agree(module, model, *feeds):
    """The module gives what ONNX Runtime gives for the model, on each of the feeds."""
    for given in feeds:
        found = called(module, [given.get(value.name) for value in model.graph.input])
        results = ({str(place): each for place, each in enumerate(side)} for side in (found, on_ort(model, given)))
        assert compare_results(*results).problems == []
