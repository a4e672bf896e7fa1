"""Makes up inputs for a model: the same for the same seed, and such that most models accept them."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.errors import InputError, UnsupportedError, did_you_mean
from onnxferry.graph.data import Data
from onnxferry.runtime.feeds import fed_inputs

# Sizes of 1 would hide mistakes in broadcasting.
FIRST_AXIS, OTHER_AXES, SEQUENCE_LENGTH, SCALAR_COUNT = 2, 3, 3, 3
_WORDS = np.array(["ferry", "Harbour", "tide 7", "a b c", "fjørd"], object)
# The inputs of each op that are indices, with the input whose rows they choose.
_INDICES = {"Gather": {1: 0}, "GatherBlockQuantized": {1: 0}, "EmbedLayerNormalization": {0: 2, 1: 4}}


def seeded_inputs(
    model: ir.Model,
    seed: int = 0,
    sizes: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, Data]:
    """Floats are standard normal. Integers are valid indices where that shows, ones in a mask, else 0 or 1.

    `sizes` gives named dimensions their sizes. Dimensions of one name are equal.
    """
    inputs = fed_inputs(model)
    names = {str(size) for value in inputs for size in value.shape or () if not isinstance(size, int)} - {"None"}
    names |= {str(value.name) for value in inputs if isinstance(value.type, ir.SequenceType)}
    chosen = dict(sizes or {})
    for name in chosen:
        if name not in names:
            raise InputError(f"no input has a dimension named {name!r}.{did_you_mean(name, names)}")
    feeds = {}
    for value in inputs:
        if not value.dtype:
            raise UnsupportedError(f"input {value.name!r} has no tensor type, so none can be made up. Give the inputs.")
        random = np.random.default_rng([seed, zlib.crc32(str(value.name).encode())])
        shape = list((shapes or {}).get(str(value.name), _shape(value, chosen)))
        feeds[str(value.name)] = _data(value, value.type, shape, random, chosen.get(str(value.name), SEQUENCE_LENGTH))
    return feeds


def _shape(value: ir.Value, chosen: dict[str, int]) -> list[int]:
    shape = []
    for axis, size in enumerate([None, None] if value.shape is None else value.shape):
        default = OTHER_AXES if axis else FIRST_AXIS
        if isinstance(size, int):
            shape.append(size if size >= 0 else default)
        else:
            shape.append(default if size is None or size.value is None else chosen.setdefault(size.value, default))
    return shape


def _data(
    value: ir.Value, kind: Any, shape: list[int], random: np.random.Generator, length: int = SEQUENCE_LENGTH
) -> Data:
    if isinstance(kind, ir.OptionalType):
        return _data(value, kind.elem_type, shape, random)
    if isinstance(kind, ir.SequenceType):
        return [_data(value, kind.elem_type, shape, random) for _ in range(length)]
    return np.asarray(_tensor(value, kind.dtype, shape, random), kind.dtype.numpy())


def _tensor(value: ir.Value, dtype: ir.DataType, shape: list[int], random: np.random.Generator) -> NDArray[Any]:
    if dtype == ir.DataType.STRING:
        return np.asarray(random.choice(_WORDS, shape), object)
    if dtype != ir.DataType.BOOL and not dtype.is_integer():
        return np.asarray(random.standard_normal(shape))
    if (rows := _rows_indexed(value)) is not None:
        return np.asarray(random.integers(0, min(rows, int(dtype.max) + 1), shape))
    if "mask" in str(value.name).lower() or (dtype == ir.DataType.BOOL and not shape):
        return np.ones(shape, np.int8)
    if dtype in (ir.DataType.INT8, ir.DataType.UINT8):
        return np.asarray(random.integers(int(dtype.min), int(dtype.max) + 1, shape))
    return np.asarray(random.integers(0, 2, shape)) if shape else np.asarray(min(SCALAR_COUNT, int(dtype.max)))


def _rows_indexed(value: ir.Value) -> int | None:
    """The smallest table that the value indexes, if it is used for nothing else that could mind."""
    tables = []
    for node, place in value.uses():
        if node.op_type in ("Cast", "Reshape", "Identity") and place == 0:
            tables.append(_rows_indexed(node.outputs[0]))
        elif (source := _INDICES.get(node.op_type, {}).get(place)) is not None and source < len(node.inputs):
            table, axis = node.inputs[source], node.attributes.get_int("axis", 0)
            if table is not None and table.shape is not None and -len(table.shape) <= axis < len(table.shape):
                tables.append(size if isinstance(size := table.shape[axis], int) else None)
    return min((rows for rows in tables if rows), default=None)
