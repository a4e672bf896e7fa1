"""Looks for NaN in tensors, a chunk at a time."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.graph.tensors import FLOAT_TYPES
from onnxferry.io.tensor_data import StoredTensor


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
        if self._dtype in FLOAT_TYPES and array.itemsize == 2:
            # NumPy is slow on 16-bit floats. Without its sign, a NaN's bits are above infinity's.
            infinity = np.array(np.inf, array.dtype).view(np.uint16)
            self.found |= bool((array.view(np.uint16) & 0x7FFF).max(initial=0) > infinity)
        else:
            self.found |= bool(np.isnan(array.max(initial=0) if self._dtype in FLOAT_TYPES else array).any())
