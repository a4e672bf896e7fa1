"""The two sides of the proof: a model as LBANN will be fed it, and its experiment as `from-lbann` reads it back."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.types import shape_text
from onnxferry.collector import collector_paused
from onnxferry.data import Array, Data
from onnxferry.errors import InputError
from onnxferry.graph.copying import copy_model
from onnxferry.lbann.from_onnx.experiment import ExperimentPlan
from onnxferry.lbann.from_onnx.folder import MODEL_FILE
from onnxferry.lbann.from_onnx.net import Sample
from onnxferry.lbann.from_onnx.support import Translated
from onnxferry.lbann.from_onnx.values import Flow
from onnxferry.lbann.model.devices import softmax_floor
from onnxferry.lbann.model.network import Device, Tensor
from onnxferry.lbann.run import RunLocation, StatedFacts, open_run
from onnxferry.lbann.to_onnx.convert import ConversionSettings, Converter
from onnxferry.logs import silenced
from onnxferry.ops.registry import Registry
from onnxferry.runtime.defaults import refuse_weights
from onnxferry.runtime.remote import Opener, Side, Values
from onnxferry.runtime.sessions import Session

_RUNTIME = "the experiment read back into ONNX"
# Inputs may have several names for the batch, or none.
_BATCH_NAME = "mini_batch"


def original_side(model: ir.Model, translated: Translated) -> Side:
    """With the sizes that the experiment is fixed to, so that only inputs of those are made up or accepted."""
    fixed, flows = copy_model(model), _inputs(translated)
    for value in fixed.graph.inputs:
        if (x := flows.get(str(value.name))) is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else _BATCH_NAME for size in x.shape])
    return Side.onnx(fixed)


def experiment_side(translated: Translated, experiment: ExperimentPlan, folder: Path) -> Side:
    inputs = {name: (_tensor(experiment.inputs[name]), x) for name, x in _inputs(translated).items()}
    outputs = {str(v.name): (_tensor(experiment.outputs[str(v.name)]), y) for v, y in translated.outputs.items()}
    # Of the two devices, a CPU shares the most buffers between layers.
    device = experiment.device or "cpu"
    side = Side.onnx(folder).opened_by(functools.partial(_read_back, device), _RUNTIME)
    return side.adapted(functools.partial(_as_samples, inputs), functools.partial(_as_outputs, outputs))


def resolution_of(experiment: ExperimentPlan) -> float:
    """A `softmax` has a floor on a GPU and none on a CPU, and one experiment serves both."""
    return softmax_floor(np.dtype(np.float32)) if any(step.kind == "softmax" for step in experiment.steps) else 0.0


@contextmanager
def _read_back(device: Device, opener: Opener, folder: Path, registry: Registry) -> Iterator[Session]:
    """Runs in the worker. The session takes and gives a matrix of samples for each of LBANN's tensors."""
    # What `from-lbann` has to say is about a model that the user never sees.
    with silenced("onnxferry"), collector_paused():
        run = open_run(RunLocation(folder / MODEL_FILE), StatedFacts(device), with_weights=True)
        converter = Converter(run, ConversionSettings(initial_weights=True))
        model = converter.convert().model
    names = {str(tensor): str(value.name) for tensor, value in zip(converter.outputs, model.graph.outputs, strict=True)}
    with opener(model, registry) as session:

        def compute(samples: Mapping[str, Data]) -> Values:
            results = session(
                {str(value.name): _fitted(samples[str(value.name)], value) for value in model.graph.inputs}
            )
            return {tensor: results[name] for tensor, name in names.items()}

        yield compute


def _fitted(samples: object, value: ir.Value) -> Array:
    assert value.dtype is not None
    assert value.shape is not None
    sizes = [size if isinstance(size, int) else -1 for size in value.shape]
    with np.errstate(over="ignore"):
        return np.asarray(samples).astype(value.dtype.numpy()).reshape(sizes)


def _as_samples(inputs: Mapping[str, tuple[str, Flow]], feeds: Values) -> Values:
    samples, counts = {}, set()
    for name, data in refuse_weights(inputs, feeds).items():
        tensor, x = inputs[name]
        array = np.moveaxis(np.asarray(data), x.batch.axis, 0) if x.batch else np.asarray(data)[np.newaxis]
        counts.add(len(array))
        if array.size != len(array) * x.sample.size or len(counts) > 1 or not array.size:
            given = list(np.asarray(data).shape)
            raise InputError(f"the experiment reads {name!r} as {shape_text(x.shape)}, not {given}.")
        samples[tensor] = array
    return dict(samples)


def _as_outputs(outputs: Mapping[str, tuple[str, Flow]], results: Values) -> Values:
    return {name: _as_output(np.asarray(results[tensor]), y) for name, (tensor, y) in outputs.items()}


def _as_output(samples: Array, y: Flow) -> Array:
    """With the batch where the model has it, and in the model's type unless that would hide a fraction."""
    if samples.size != len(samples) * y.sample.size:
        return samples
    dims = list(y.dims)
    if y.batch:
        before = math.prod(dims[: y.batch.axis]) * y.batch.before
        dims[y.batch.axis] *= len(samples)
        samples = samples.reshape(len(samples), before, -1).swapaxes(0, 1)
    with np.errstate(all="ignore"):
        typed = samples.astype(y.dtype.numpy())
    return (typed if y.dtype.is_floating_point() or (typed == samples).all() else samples).reshape(dims)


def _inputs(translated: Translated) -> dict[str, Flow]:
    return {str(value.name): x for value, x in translated.inputs.values.items() if isinstance(x, Flow)}


def _tensor(x: Sample) -> str:
    return str(Tensor(x.step.name, x.output))
