"""What the string ops share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxferry.data import Array
from onnxferry.ops.definition import Node

CONTRIB = "ai.onnx.contrib"


def texts(*items: Any) -> Array:
    return np.array(items, object)


def each(function: Callable[[str], Any], x: Array, dtype: type = object) -> Array:
    return np.array([function(text) for text in x.ravel()], dtype).reshape(x.shape)


def only(node: Node, name: str, array: Array) -> Any:
    """The one element of an input."""
    if array.size != 1:
        node.refuse(name, f"it must have one element, not {array.size}")
    item = array.item()
    return item.decode() if isinstance(item, bytes) else item


def decoded(node: Node, name: str, data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        node.refuse(name, "it cuts a character apart, and an ONNX string must be UTF-8")
