"""The converters by op. The conversion, `check --target tensorflow` and the docs' table all read this."""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from onnxferry.ops.discovery import modules_below

if TYPE_CHECKING:
    from onnxferry.tensorflow.call import Call

#: Takes a node, and returns its output or a tuple of its outputs: TensorFlow's tensors, or `containers.Item`s.
Convert = Callable[["Call"], Any]
_F = TypeVar("_F", bound=Callable[..., Any])

#: Models are raised to this opset at least. The converters take each later version as it is.
OLDEST_OPSET = 24
#: By domain, the last opset that the converters were written for. An op that changed later is refused.
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "com.microsoft": 1}


@dataclass(frozen=True)
class OpConverter:
    convert: Convert
    #: What it refuses, or does otherwise than one would think. For the docs.
    note: str = ""
    #: It has several steps, so 16-bit floats go through it as float32 and are rounded once.
    precise: bool = False


_CONVERTERS: dict[tuple[str, str], OpConverter] = {}


def converter(op_types: str, *, domain: str = "", **traits: Any) -> Callable[[_F], _F]:
    """Declares a function as the converter of these ops. `traits` are the fields of `OpConverter`."""

    def declare(convert: _F) -> _F:
        for op_type in op_types.split():
            assert (domain, op_type) not in _CONVERTERS, f"{op_type} has two converters"
            _CONVERTERS[domain, op_type] = OpConverter(convert, **traits)
        return convert

    return declare


def pointwise(op_types: str, **traits: Any) -> Callable[[_F], _F]:
    """Declares a converter that works on each element, in any layout. It gets the inputs as further arguments."""

    def declare(compute: _F) -> _F:
        converter(op_types, **traits)(lambda n: n.pointwise(functools.partial(compute, n)))
        return compute

    return declare


@functools.cache
def converters() -> Mapping[tuple[str, str], OpConverter]:
    """By domain and op."""
    list(modules_below(importlib.import_module("onnxferry.tensorflow.converters")))
    return _CONVERTERS
