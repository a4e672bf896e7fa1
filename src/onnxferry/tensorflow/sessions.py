"""Runs models on TensorFlow: an ONNX model through the function that a SavedModel would get, or a SavedModel."""

import functools
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import onnx_ir as ir

from onnxferry.errors import InputError
from onnxferry.graph.data import Data
from onnxferry.ops.registry import Registry
from onnxferry.runtime.remote import Side, Values
from onnxferry.runtime.sessions import Session
from onnxferry.tensorflow.conversion import TfConversion, convert
from onnxferry.tensorflow.saving import load_function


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


def saved_side(conversion: TfConversion, folder: Path, channels_last: ir.Model | None = None) -> Side:
    """The SavedModel that a conversion was written as.

    One for a GPU may not run without one. The model `channels_last` is then converted for the CPU in its place.
    """
    ports = TfConversion(conversion.inputs, conversion.outputs)

    def own_inputs(feeds: Values) -> Values:
        if weights := feeds.keys() - {port.name for port in ports.inputs}:
            raise InputError(f"the input {min(weights)!r} has a default, which becomes a weight. Leave it out.")
        return feeds

    fallback = None
    if channels_last is not None:
        fallback = Side("TensorFlow in the channels-last form, for lack of a GPU,", channels_last, _open_converted)
    return Side("TensorFlow", folder, functools.partial(_open_saved, ports), own_inputs, fallback=fallback)


def _open_converted(model: ir.Model, registry: Registry) -> nullcontext[Session]:
    return nullcontext(TensorFlowSession(model, registry))


def _open_saved(ports: TfConversion, folder: Path, registry: Registry) -> nullcontext[Session]:
    return nullcontext(functools.partial(ports.run, function=load_function(ports, folder)))
