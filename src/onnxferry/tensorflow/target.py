"""TensorFlow as a target of `check` and `adapt`."""

import onnx_ir as ir

from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.ops.registry import Registry
from onnxferry.targets.base import Target
from onnxferry.targets.converted import Converted
from onnxferry.tensorflow.conversion import trace
from onnxferry.tensorflow.profile import TfProfile
from onnxferry.tensorflow.tensors import VariableFactory


def target() -> Target:
    return Converted("tensorflow", "the TensorFlow converter", unsupported)


def unsupported(model: ir.Model, registry: Registry) -> list[Diagnostic]:
    """All that `to-tf` refuses. The converters themselves are asked, without the weights."""
    return trace(model, registry, TfProfile(VariableFactory(dry=True))).refusals
