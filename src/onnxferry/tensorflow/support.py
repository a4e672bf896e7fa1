"""What stands in the way of converting a model to TensorFlow."""

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.ops.registry import Registry


def unsupported(model: ir.Model, registry: Registry) -> list[tuple[ir.Node | None, str]]:
    """The nodes that `to-tf` refuses, or None for the model as a whole, each with the reason.

    The converters themselves are asked, without the weights. The model is left unchanged.

    Raises:
        OnnxferryError: TensorFlow is not installed.
    """
    from onnxferry.tensorflow.conversion import trace
    from onnxferry.tensorflow.tensors import Weights

    try:
        return trace(model, registry, "cpu", Weights(dry=True), ()).refusals
    except OnnxferryError as error:
        return [(None, str(error))]
