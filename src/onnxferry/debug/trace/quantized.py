"""What the values of a quantized model stand for."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array, Data
from onnxferry.graph.constants import constant_array
from onnxferry.ops.builtin.quantized import arithmetic

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


class Quantization(NamedTuple):
    scale: Array
    zero_point: Array | None


def quantization_of(value: ir.Value) -> Quantization | None:
    """The ops that read quantized integers take their scale and zero point as the next two inputs."""
    for node, at in value.uses():
        if (node.op_type == DEQUANTIZE and at == 0) or node.op_type.startswith(("QLinear", "QGemm")):
            scale, zero = (constant_array(each, 1) for each in [*node.inputs, None, None][at + 1 : at + 3])
            if scale is not None and scale.size and scale.dtype.kind == "f":
                return Quantization(scale, zero if zero is not None and zero.size else None)
    return None


def dequantized(data: Data, quantization: Quantization | None) -> Data:
    if quantization is None or not isinstance(data, np.ndarray) or data.dtype.kind not in "iu":
        return data
    return arithmetic.dequantized(data, *quantization)


def is_read_only_by(value: ir.Value, op_type: str) -> bool:
    readers = {node.op_type if at == 0 else "" for node, at in value.uses()}
    return readers == {op_type} and not value.is_graph_output()


def after_quantizing(value: ir.Value) -> list[ir.Value]:
    """What the model goes on with in place of a value that it only quantizes.

    That is what stands for the float model's value: quantizers leave out a Relu whose work the rounding does.
    """
    if not is_read_only_by(value, QUANTIZE):
        return [value]
    integers = [node.outputs[0] for node in value.consumers()]
    return [node.outputs[0] for each in integers for node in each.consumers() if node.op_type == DEQUANTIZE] or integers
