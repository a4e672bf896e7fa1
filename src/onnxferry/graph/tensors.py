"""Tensors that stay on disk, and copies of tensors that share their data."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.errors import OnnxferryError
from onnxferry.io.files import reading

# Smaller tensors stay in the graph, where shape inference can read them.
LARGE_TENSOR_BYTES = 4096
_CHUNK_BYTES = 2**22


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
                raise OnnxferryError(f"{problem}.")
            return np.fromfile(self.path, np.uint8, count, offset=(self.offset or 0) + start)


def shared_copy(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The same data in a tensor of its own, which can be renamed without touching the original."""
    if not isinstance(tensor, ir.serde.TensorProtoTensor):
        return copy.copy(tensor)
    if tensor.dtype == ir.DataType.STRING or tensor.nbytes < LARGE_TENSOR_BYTES:
        return ir.serde.TensorProtoTensor(copy.deepcopy(tensor.raw))
    return ir.LazyTensor(lambda: tensor, tensor.dtype, tensor.shape, **details(tensor))


def details(tensor: ir.TensorProtocol) -> dict[str, Any]:
    """What a tensor that stands in for this one takes over."""
    return {"name": tensor.name or "", "doc_string": tensor.doc_string, "metadata_props": dict(tensor.metadata_props)}


def array_of(tensor: ir.TensorProtocol) -> NDArray[Any]:
    """The contents as runtimes take them: strings are objects of `str`."""
    if tensor.dtype != ir.DataType.STRING:
        return tensor.numpy()
    items = tensor.string_data() if isinstance(tensor, ir.StringTensor) else tensor.numpy().ravel()
    texts = [
        item if isinstance(item, str) else bytes(item).decode(errors="replace")
        for item in np.array(items, object).ravel()
    ]
    return np.array(texts, object).reshape(tensor.shape.numpy())


def tensor_of(array: NDArray[Any], name: str | None = None) -> ir.TensorProtocol:
    if element_type(array) != ir.DataType.STRING:
        return ir.Tensor(array, name=name)
    encoded = [text.encode() if isinstance(text, str) else text for text in array.ravel()]
    return ir.StringTensor(encoded, shape=ir.Shape(array.shape), name=name)


def element_type(array: NDArray[Any]) -> ir.DataType:
    return ir.DataType.STRING if array.dtype.kind in "OUS" else ir.DataType.from_numpy(array.dtype)
