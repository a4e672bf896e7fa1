"""Copies of tensors that share their data, and the way between tensors and arrays."""

import copy
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

#: The floats of 16 bits and more, the narrowest first.
FLOAT_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
# Smaller tensors stay in the graph, where shape inference can read them.
LARGE_TENSOR_BYTES = 4096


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
    return decoded(np.array(items, object).reshape(tensor.shape.numpy()))


def decoded(array: NDArray[Any]) -> NDArray[Any]:
    """With `str` in place of bytes."""
    if array.dtype != object:
        return array
    texts = [item if isinstance(item, str) else bytes(item).decode(errors="replace") for item in array.ravel()]
    return np.array(texts, object).reshape(array.shape)


def ir_type(dtype: Any) -> ir.DataType:
    """The element type that an onnx_ir.DataType, ONNX's number for one, or a NumPy type stands for."""
    if isinstance(dtype, ir.DataType):
        return dtype
    if isinstance(dtype, int | np.integer):
        return ir.DataType(int(dtype))
    if dtype is None or isinstance(dtype, str):
        # NumPy would take both None and ONNX's name "float" for float64.
        raise TypeError(f"give a type as an onnx_ir.DataType or a NumPy type, not as {dtype!r}")
    return ir.DataType.STRING if np.dtype(dtype).kind in "OUS" else ir.DataType.from_numpy(np.dtype(dtype))


def tensor_of(array: NDArray[Any], name: str | None = None) -> ir.TensorProtocol:
    if element_type(array) != ir.DataType.STRING:
        return ir.Tensor(array, name=name)
    encoded = [text.encode() if isinstance(text, str) else text for text in array.ravel()]
    return ir.StringTensor(encoded, shape=ir.Shape(array.shape), name=name)


def typed_attribute(name: str, kind: ir.AttributeType, value: Any) -> ir.Attr:
    """A Python value as an attribute of this type, so that `alpha=1` is a float, and `value=0.5` a float32."""
    if kind == ir.AttributeType.TENSOR:
        is_array = isinstance(value, np.ndarray | np.generic)
        return ir.AttrTensor(name, tensor_of(np.asarray(value), name) if is_array else ir.tensor(value))
    if (convert := {"INT": int, "FLOAT": float}.get(kind.name.removesuffix("S"))) is None:
        return ir.Attr(name, kind, value)
    return ir.Attr(name, kind, list(map(convert, value)) if kind.name.endswith("S") else convert(value))


def element_type(array: NDArray[Any]) -> ir.DataType:
    return ir_type(array.dtype)
