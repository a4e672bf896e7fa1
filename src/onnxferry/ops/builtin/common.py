"""What the built-in ops share: checks of a node, working precision, and numbers for examples."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.definition import Node, TensorInfo

MICROSOFT = "com.microsoft"
FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
UP_TO_FLOAT = ("float", "float16", "bfloat16")
NUMBERS = ("float", "float16", "double", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
LOWEST = float(np.finfo(np.float32).min)


def one_of(node: Node, name: str, choices: Collection[Any]) -> Any:
    """An attribute's value. The node is refused unless that is among these."""
    if node[name] not in choices:
        *others, last = map(str, choices)
        node.refuse(name, f"it must be {', '.join(others)}{' or ' if others else ''}{last}")
    return node[name]


def axis_of(node: Node, name: str, rank: int) -> int:
    """The axis that an attribute names, counted from the front."""
    if not -rank <= node[name] < rank:
        node.refuse(name, f"the input has {rank} axes")
    return int(node[name] % rank)


def check_together(node: Node, **inputs: object) -> None:
    """Refuses a node that has some of these optional inputs, but not all."""
    if len({given is None for given in inputs.values()}) > 1:
        first, *others = inputs
        node.refuse(f"input {first}", f"it and {' and '.join(others)} must be given together")


def same_shape(node: Node, x: TensorInfo, *others: object) -> list[TensorInfo]:
    """The shape inference of an op whose outputs are all like its first input."""
    return [x] * len(node.outputs)


def wide(array: Array) -> Array:
    """The array as float if it has 16 bits."""
    return array.astype(np.float32) if array.itemsize == 2 else array


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def softmax(x: Array, axis: int = -1) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def ramp(*shape: int) -> Array:
    """Varied numbers between -1 and 1, the same on every machine."""
    return ((np.arange(np.prod(shape)) * 37 + sum(shape)) % 41 / 20 - 1).astype(np.float32).reshape(shape)
