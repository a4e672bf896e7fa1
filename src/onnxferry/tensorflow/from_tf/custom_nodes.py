"""Nodes of ops that the op library or the user defines. They are lowered once the model is whole."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxferry.graph.builder import Builder
from onnxferry.tensorflow.from_tf.builder import TfBuilder, element_type


def custom_node(
    b: TfBuilder, domain: str, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any] | None = None
) -> Sequence[ir.Value]:
    """Its outputs have the types of the op that is being converted."""
    if not all(isinstance(value, ir.Value) for value in inputs):
        b.refuse("it takes a value that is no tensor.")
    types = [ir.TensorType(element_type(tensor.dtype)) for tensor in b.source.outputs]
    outputs = Builder.node(b, op_type, inputs, attributes, outputs=len(types), domain=domain).outputs
    for output, output_type in zip(outputs, types, strict=True):
        output.type = output_type
    return outputs
