"""Runs a model on TensorFlow, through the same function that a SavedModel gets."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxferry.graph.data import Data
from onnxferry.ops.registry import Registry
from onnxferry.tensorflow.conversion import convert


class TensorFlowSession:
    """Takes the inputs by name, and returns the outputs by name."""

    def __init__(self, model: ir.Model, registry: Registry, device: str = "cpu") -> None:
        self._model, self._registry, self._device = model, registry, device
        self._defaulted = frozenset(str(value.name) for value in model.graph.inputs if value.is_initializer())
        self._conversions = {frozenset[str](): convert(model, registry, device)}

    def __call__(self, feeds: Mapping[str, Data]) -> dict[str, Data]:
        # An input with a default is a weight until a caller gives it.
        given = self._defaulted.intersection(feeds)
        if given not in self._conversions:
            self._conversions[given] = convert(self._model, self._registry, self._device, overridden=given)
        return self._conversions[given].run(feeds)
