"""Tensors that stay on disk, and whether a tensor's data can be read."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.errors import InputError
from onnxferry.io.files import reading

_CHUNK_BYTES = 2**22
TYPE_NUMBERS = frozenset(onnx.TensorProto.DataType.values()) - {onnx.TensorProto.UNDEFINED}


class StoredTensor(ir.ExternalTensor):
    """A range of a file, read anew each time. A mapped file would stay in the process's memory once read."""

    def problem(self) -> str | None:
        """Why the data cannot be read, if it cannot."""
        path = Path(self.path)
        if not path.is_file():
            return f"the data of tensor {self.name!r} is missing: there is no file {path}"
        if self.length not in (None, self.nbytes):
            return f"tensor {self.name!r} holds {self.length} bytes, but its shape needs {self.nbytes}"
        if (size := path.stat().st_size) < (end := (self.offset or 0) + self.nbytes):
            return f"{path} is cut short: it has {size} bytes, but tensor {self.name!r} ends at byte {end}"
        return None

    def numpy(self) -> NDArray[Any]:
        data = self._read(0, self.nbytes)
        if self.dtype.bitwidth < 8:
            proto = onnx.TensorProto(data_type=int(self.dtype), dims=self.shape.numpy(), raw_data=data.tobytes())
            return ir.serde.TensorProtoTensor(proto).numpy()
        return data.view(self.dtype.numpy()).reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return self._read(0, self.nbytes).tobytes()

    def tofile(self, file: Any) -> None:
        for start in range(0, self.nbytes, _CHUNK_BYTES):
            file.write(self._read(start, min(_CHUNK_BYTES, self.nbytes - start)).data)

    def _read(self, start: int, count: int) -> NDArray[np.uint8]:
        with reading(Path(self.path)):
            if problem := self.problem():
                raise InputError(f"{problem}.")
            return np.fromfile(self.path, np.uint8, count, offset=(self.offset or 0) + start)


def header_problem(name: str | None, type_number: int | None, sizes: Sequence[int]) -> str | None:
    """Why no data could fit a tensor. `type_number` is the one in a file."""
    if type_number is not None and type_number not in TYPE_NUMBERS:
        return f"tensor {name!r} has the unknown type number {type_number}"
    return f"tensor {name!r} has a negative size" if min(sizes, default=0) < 0 else None


def data_problem(tensor: ir.TensorProtocol) -> str | None:
    """Why a tensor's data does not fill its shape, if it does not."""
    if isinstance(tensor, StoredTensor):
        return tensor.problem()
    number = tensor.raw.data_type if isinstance(tensor, ir.serde.TensorProtoTensor) else None
    if problem := header_problem(tensor.name, number, tensor.shape.numpy()):
        return problem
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
