"""What stands in the way of converting a model to TensorFlow."""

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.ops.registry import Registry


def unsupported(model: ir.Model, registry: Registry) -> list[Diagnostic]:
    """All that `to-tf` refuses.

    The converters themselves are asked, without the weights. The model is left unchanged.

    Raises:
        OnnxferryError: TensorFlow is not installed.
    """
    from onnxferry.tensorflow.conversion import trace
    from onnxferry.tensorflow.profile import TfProfile
    from onnxferry.tensorflow.tensors import VariableFactory

    try:
        return trace(model, registry, TfProfile(VariableFactory(dry=True))).refusals
    except OnnxferryError as error:
        return [Diagnostic(None, str(error))]
