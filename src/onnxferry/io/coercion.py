"""Gives arrays the type that a model declares, where their file could not state it or NumPy chose float64."""

import logging
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.data import storable
from onnxferry.errors import InputError

logger = logging.getLogger(__name__)

_NARROWER_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def narrowed(data: Any, kind: Any, what: str) -> Any:
    """float64 arrays in the narrower float type that `kind` has, with a note. Anything else stays as it is."""
    if kind is None or isinstance(kind, ir.OpaqueType) or kind.dtype not in _NARROWER_FLOATS:
        return data
    if isinstance(data, list | tuple) and any(isinstance(item, np.ndarray) for item in data):
        return [narrowed(item, kind, f"{what}[{place}]") for place, item in enumerate(data)]
    if not isinstance(data, np.ndarray | np.generic) or data.dtype != np.float64:
        return data
    rounded = rounded_to(np.asarray(data), kind.dtype, what)
    logger.info(f"{what} is float64, and was rounded to the {rounded.dtype.name} that the model has.")
    return rounded


def from_json(data: Any, kind: Any, what: str) -> Any:
    """What JSON's numbers, strings and lists stand for in a value of this type. Only floats are ever rounded."""
    if isinstance(kind, ir.OptionalType):
        return None if data is None else from_json(data, kind.elem_type, what)
    if isinstance(kind, ir.SequenceType) and isinstance(data, list):
        return [from_json(item, kind.elem_type, f"{what}[{place}]") for place, item in enumerate(data)]
    if isinstance(kind, ir.OpaqueType):
        raise InputError(f"{what} is a map. Give it as two lists, NAME.keys and NAME.values.")
    try:
        items = np.array(data, object)
    except ValueError as error:
        raise InputError(f"{what} nests too deep to be an array.") from error
    types = {type(item) for item in items.ravel()}
    if list in types:
        raise InputError(f"{what} is not an array: its lists differ in length.")
    dtype = None if kind is None else kind.dtype
    if dtype == ir.DataType.STRING or (dtype is None and types == {str}):
        if types - {str}:
            raise InputError(f"{what} must hold strings alone.")
        return items
    if strays := [item for item in items.ravel() if type(item) not in (int, float, bool)]:
        raise InputError(f"{what} must hold numbers alone, but it holds {strays[0]!r:.40}.")
    try:
        if dtype is None:
            return np.array(data)
        if dtype.is_floating_point() or dtype.numpy().kind == "c":
            return rounded_to(items.astype(np.float64), dtype, what)
        array = items.astype(storable(np.zeros(0, dtype.numpy())).dtype).astype(dtype.numpy())
        if (storable(array).astype(object) != items).any():
            raise ValueError("not exact")
    except (ValueError, OverflowError) as error:
        raise InputError(f"{what} holds a number that {dtype and dtype.numpy().name} cannot hold.") from error
    return array


def may_be(data: Any, value: ir.Value) -> bool:
    """Whether an array, or JSON's lists, could be this value, as far as the declared type and shape tell."""
    kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    if not isinstance(kind, ir.TensorType):
        return kind is None or not isinstance(data, np.ndarray)
    if isinstance(data, np.ndarray):
        wanted = np.zeros(0, kind.dtype.numpy())
        types = [wanted.dtype, storable(wanted).dtype, *([np.float64] if kind.dtype in _NARROWER_FLOATS else [])]
        if data.dtype not in types and not (data.dtype.kind == "U" and kind.dtype == ir.DataType.STRING):
            return False
    try:
        shape = np.shape(data)
    except ValueError:
        return False
    if value.shape is None:
        return True
    return len(shape) == len(value.shape) and all(
        not isinstance(size, int) or size < 0 or size == real for size, real in zip(value.shape, shape, strict=True)
    )


def rounded_to(array: NDArray[np.float64], dtype: ir.DataType, what: str) -> NDArray[Any]:
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = array.astype(dtype.numpy())
    if (lost := np.isfinite(array) & ~np.isfinite(storable(rounded))).any():
        raise InputError(f"{what} holds {array[lost][0]:g}, which is past the range of {rounded.dtype.name}.")
    return rounded
