"""What a model takes: its inputs, and whether given ones fit them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.types import describe_type
from onnxferry.data import Data, as_type, dtype_name
from onnxferry.errors import InputError, did_you_mean
from onnxferry.io.coercion import fits_shape, from_python, from_stored
from onnxferry.io.sparse_and_maps import is_map


def fed_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that have no default."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def checked_feeds(model: ir.Model, given: Mapping[str, Any]) -> dict[str, Data]:
    """The inputs as runtimes take them, with None for an absent optional. Refuses with all that does not fit.

    An array must have the input's type. Python's own numbers and lists are converted to it.
    """
    inputs = {str(value.name): value for value in model.graph.inputs}
    given = dict(given)
    for name, value in inputs.items():
        if is_map(value.type) and {f"{name}.keys", f"{name}.values"} <= given.keys():
            keys, items = (np.ravel(given.pop(f"{name}.{part}")).tolist() for part in ("keys", "values"))
            given[name] = dict(zip(keys, items, strict=True)) if len(keys) == len(items) else None
    faults = [f"it has no input {name!r}.{did_you_mean(name, inputs)}" for name in given if name not in inputs]
    feeds: dict[str, Data] = {}
    for name, value in inputs.items():
        if given.get(name) is not None:
            feeds[name] = _fitted(name, given[name], value.type, value.shape, faults)
        elif isinstance(value.type, ir.OptionalType):
            feeds[name] = None
        elif not value.is_initializer():
            faults.append(f"{name!r} is missing.")
    if faults:
        wanted = [f"  {value.name}  {describe_type(value)}" for value in fed_inputs(model)] or ["  nothing"]
        lines = ["the inputs do not fit the model:", *(f"  {fault}" for fault in faults), "The model takes:", *wanted]
        raise InputError("\n".join(lines))
    return feeds


def _fitted(name: str, data: Any, kind: Any, shape: ir.Shape | None, faults: list[str]) -> Data:
    if isinstance(kind, ir.OptionalType):
        return _fitted(name, data, kind.elem_type, shape, faults)
    if isinstance(kind, ir.SequenceType):
        if not isinstance(data, list | tuple):
            faults.append(f"{name!r} must be a sequence: a list, or in a file {name}[0], {name}[1] and so on.")
            return None
        return [_fitted(f"{name}[{place}]", item, kind.elem_type, shape, faults) for place, item in enumerate(data)]
    if kind is None or isinstance(kind, ir.OpaqueType):
        return data if isinstance(data, list | dict) else np.asarray(data)
    if isinstance(data, list) and any(isinstance(item, np.ndarray) for item in data):
        faults.append(f"{name!r} must be one tensor, not a sequence.")
        return None
    wanted = kind.dtype.numpy()
    if isinstance(data, np.ndarray | np.generic):
        array = from_stored(np.asarray(data), kind.dtype)
    else:
        try:
            array = np.asarray(from_python(data, kind, repr(name)))
        except InputError as error:
            faults.append(str(error))
            return None
    if array.dtype != wanted:
        faults.append(f"{name!r} is of type {dtype_name(array.dtype)}, not {dtype_name(wanted)}.")
    if not fits_shape(shape, array.shape):
        faults.append(f"{name!r} has the shape {list(array.shape)}.")
    return array


def in_types_of(values: Mapping[str, ir.Value], given: Mapping[str, Data]) -> dict[str, Data]:
    """Casts each array to the type of its value. A rewrite may have changed that, and kept the name."""
    cast = dict(given)
    for name, data in given.items():
        kind = values[name].type if name in values else None
        if isinstance(data, np.ndarray) and data.dtype != object and isinstance(kind, ir.TensorType) and kind.dtype:
            cast[name] = as_type(data, kind.dtype.numpy())
    return cast
