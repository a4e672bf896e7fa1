"""The converters by op. The conversion, `check --target tensorflow` and the docs' table all read this."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from onnxferry.converter_table import ConverterTable

if TYPE_CHECKING:
    from onnxferry.tensorflow.call import Call

#: Takes a node, and returns its output or a tuple of its outputs: TensorFlow's tensors, or `containers.Item`s.
Convert = Callable[["Call"], Any]
_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class OpConverter:
    convert: Convert
    #: What it refuses, or does otherwise than one would think. For the docs.
    note: str = ""
    #: It has several steps, so 16-bit floats go through it as float32 and are rounded once.
    precise: bool = False


_TABLE = ConverterTable(OpConverter, "onnxferry.tensorflow.converters")
converter, converters = _TABLE.converter, _TABLE.converters


def pointwise(op_types: str, **traits: Any) -> Callable[[_F], _F]:
    """Declares a converter that works on each element, in any layout. It gets the inputs as further arguments."""

    def declare(compute: _F) -> _F:
        converter(op_types, **traits)(lambda n: n.pointwise(functools.partial(compute, n)))
        return compute

    return declare
