"""Runs models on TensorFlow: an ONNX model through the function that a SavedModel would get, or a SavedModel."""

import functools
from contextlib import nullcontext
from pathlib import Path

import onnx_ir as ir

from onnxferry.ops.registry import Registry
from onnxferry.runtime.defaults import converted_as_needed, refuse_weights
from onnxferry.runtime.remote import Side
from onnxferry.runtime.sessions import Session
from onnxferry.tensorflow.conversion import TfConversion, convert
from onnxferry.tensorflow.saving import load_function
from onnxferry.tensorflow.signature import SIGNATURE


def tensorflow_session(model: ir.Model, registry: Registry, device: str = "cpu") -> Session:
    return converted_as_needed(model, lambda given: convert(model, registry, device, overridden=given).run)


def saved_side(
    conversion: TfConversion, folder: Path, channels_last: ir.Model | None = None, signature: str = SIGNATURE
) -> Side:
    """A signature of the SavedModel that a conversion was written as.

    One for a GPU may not run without one. The model `channels_last` is then converted for the CPU in its place.
    """
    ports = TfConversion(conversion.inputs, conversion.outputs)
    own_inputs = functools.partial(refuse_weights, [port.name for port in ports.inputs])
    fallback = None
    if channels_last is not None:
        fallback = Side("TensorFlow in the channels-last form, for lack of a GPU,", channels_last, _open_converted)
    return Side("TensorFlow", folder, functools.partial(_open_saved, ports, signature), own_inputs, fallback=fallback)


def _open_converted(model: ir.Model, registry: Registry) -> nullcontext[Session]:
    return nullcontext(tensorflow_session(model, registry))


def _open_saved(ports: TfConversion, signature: str, folder: Path, registry: Registry) -> nullcontext[Session]:
    return nullcontext(functools.partial(ports.run, function=load_function(ports, folder, signature)))
