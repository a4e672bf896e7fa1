"""Looks into tensors, a chunk at a time."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.graph.tensors import StoredTensor

_IEEE = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def data_problem(tensor: ir.TensorProtocol) -> str | None:
    """Why a tensor's data does not fill its shape, if it does not."""
    if isinstance(tensor, StoredTensor):
        return tensor.problem()
    count = math.prod(tensor.shape.numpy())
    cause = f"the data of tensor {tensor.name!r} does not fit its shape {list(tensor.shape.numpy())}"
    if isinstance(tensor, ir.StringTensor):
        return None if np.size(np.array(tensor.string_data(), object)) == count else cause
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        if tensor.raw.HasField("raw_data"):
            return None if len(tensor.raw.raw_data) == tensor.nbytes else cause
        # onnx-ir reads a tensor without any data as zeros.
        if count and not any(field.name.endswith("_data") for field, _ in tensor.raw.ListFields()):
            return cause
        try:
            tensor.numpy()
        except (ValueError, TypeError, AssertionError):
            return cause
    return None


def holds_nan(tensor: ir.TensorProtocol) -> bool:
    if not tensor.dtype.is_floating_point() or tensor.dtype.bitwidth < 8:
        return False
    search = _NanSearch(tensor.dtype)
    if isinstance(tensor, StoredTensor):
        tensor.tofile(search)
    else:
        search.write(tensor.tobytes())
    return search.found


class _NanSearch:
    """Takes a tensor's bytes as a file would."""

    def __init__(self, dtype: ir.DataType) -> None:
        self._dtype, self.found = dtype, False

    def write(self, data: Any) -> None:
        array = np.frombuffer(data, self._dtype.numpy())
        if self._dtype in _IEEE and array.itemsize == 2:
            # NumPy is slow on 16-bit floats. Without its sign, a NaN's bits are above infinity's.
            infinity = np.array(np.inf, array.dtype).view(np.uint16)
            self.found |= bool((array.view(np.uint16) & 0x7FFF).max(initial=0) > infinity)
        else:
            self.found |= bool(np.isnan(array.max(initial=0) if self._dtype in _IEEE else array).any())
