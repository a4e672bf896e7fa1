"""Gives arrays the type that a model declares, where their file could not state it or NumPy chose float64."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.data import changed_by_cast, storable, stored_type
from onnxferry.errors import InputError, one_line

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
    rounded = _rounded_to(np.asarray(data), kind.dtype, what)
    logger.info(f"{what} is float64, and was rounded to the {rounded.dtype.name} that the model has.")
    return rounded


def from_python(data: Any, kind: Any, what: str) -> Any:
    """What numbers, strings and lists, as of JSON, stand for in a value of this type. Only floats are ever rounded."""
    if isinstance(kind, ir.OptionalType):
        return None if data is None else from_python(data, kind.elem_type, what)
    if isinstance(kind, ir.SequenceType) and isinstance(data, list):
        return [from_python(item, kind.elem_type, f"{what}[{place}]") for place, item in enumerate(data)]
    if isinstance(kind, ir.OpaqueType):
        raise InputError(f"{what} is a map. Give it as two lists, NAME.keys and NAME.values.")
    dtype = None if kind is None else kind.dtype
    try:
        if dtype is not None and hasattr(data, "__array__") and (tensor := np.asarray(data)).dtype.kind in "biuf":
            return _from_tensor(tensor, dtype, what)
        items = np.array(data, object)
    except ValueError as error:
        raise InputError(f"{what} nests too deep to be an array.") from error
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{what} cannot be made an array: {one_line(error)}") from error
    types = {type(item) for item in items.ravel()}
    if any(hasattr(each, "tolist") and not issubclass(each, np.generic) for each in types):
        plain = (item.tolist() if hasattr(item, "tolist") else item for item in items.ravel())
        items = np.fromiter(plain, object).reshape(items.shape)
        types = {type(item) for item in items.ravel()}
    if list in types or tuple in types:
        raise InputError(f"{what} is not an array: its lists differ in length.")
    if dtype == ir.DataType.STRING or (dtype is None and types == {str}):
        if not all(issubclass(each, str) for each in types):
            raise InputError(f"{what} must hold strings alone.")
        return items
    is_complex = dtype is not None and dtype.numpy().kind == "c"
    numbers = {each for each in types if np.dtype(each).kind not in ("OUSMm" if is_complex else "OUSMmc")}
    if strays := [item for item in items.ravel() if type(item) not in numbers]:
        raise InputError(f"{what} must hold numbers alone, but it holds {strays[0]!r:.40}.")
    try:
        if dtype is None:
            return np.array(data)
        if dtype.is_floating_point() or is_complex:
            return _rounded_to(items.astype(complex if is_complex else float), dtype, what)
        array = items.astype(stored_type(dtype.numpy())).astype(dtype.numpy())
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
        wanted = kind.dtype.numpy()
        types = [wanted, stored_type(wanted), *([np.float64] if kind.dtype in _NARROWER_FLOATS else [])]
        if data.dtype not in types and not (data.dtype.kind == "U" and kind.dtype == ir.DataType.STRING):
            return False
    try:
        shape = np.shape(data)
    except ValueError:
        return False
    return fits_shape(value.shape, shape)


def fits_shape(declared: Iterable[object] | None, shape: Sequence[int]) -> bool:
    """Whether a tensor may have this shape. A negative size stands for any."""
    if declared is None:
        return True
    sizes = list(declared)
    return len(sizes) == len(shape) and all(
        not isinstance(size, int) or size < 0 or size == real for size, real in zip(sizes, shape, strict=True)
    )


def from_stored(array: NDArray[Any], dtype: ir.DataType) -> NDArray[Any]:
    """In the type that its file lacked, such as bfloat16, if that changes no number. Else it stays as it is."""
    if array.dtype.kind in "UO":
        return array.astype(object)
    if array.dtype == dtype.numpy() or array.dtype != stored_type(dtype.numpy()):
        return array
    return array if changed_by_cast(array, dtype.numpy()).any() else array.astype(dtype.numpy())


def _from_tensor(array: NDArray[Any], dtype: ir.DataType, what: str) -> NDArray[Any]:
    """Another library's tensor, without making a Python number of each element."""
    if array.dtype == dtype.numpy():
        return array
    if dtype.is_floating_point():
        return _rounded_to(array, dtype, what)
    if dtype == ir.DataType.STRING or changed_by_cast(array, dtype.numpy()).any():
        raise InputError(f"{what} holds a number that {dtype.numpy().name} cannot hold.")
    return array.astype(dtype.numpy())


def _rounded_to(array: NDArray[Any], dtype: ir.DataType, what: str) -> NDArray[Any]:
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = array.astype(dtype.numpy())
    if (lost := np.isfinite(array) & ~np.isfinite(storable(rounded))).any():
        raise InputError(f"{what} holds {array[lost][0]:g}, which is past the range of {rounded.dtype.name}.")
    return rounded
