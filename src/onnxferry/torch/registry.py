"""The converters by op. The conversion, `check --target torch` and the docs' table all read this."""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from onnxferry.ops.discovery import modules_below

_F = TypeVar("_F", bound=Callable[..., Any])

#: Models are raised to this opset at least. From there on, ops have only gained attributes and types.
OLDEST_OPSET = 24
#: By domain, the last opset that the converters were written for. An op that changed later is refused.
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5}


@dataclass(frozen=True)
class TorchConverter:
    #: Takes a `TorchCall`, and returns the output or a tuple of the outputs: code, `Numbers` or a `ConstantTensor`.
    convert: Callable[..., Any]
    #: What it refuses, or does otherwise than one would think. For the docs.
    note: str = ""
    #: It gives the same bits for uint64 as for int64, through which PyTorch must compute it.
    is_modular: bool = False
    #: It takes uint16, uint32 and uint64 as they are. Other converters get them as int64.
    takes_any_type: bool = False
    #: It has several steps, so 16-bit floats go through it as float32 and are rounded once.
    is_precise: bool = False
    #: A node that it does not accept is replaced by the standard's function.
    accepts: Callable[[ir.Node], bool] = lambda node: True


_CONVERTERS: dict[tuple[str, str], TorchConverter] = {}


def converter(op_types: str, *, domain: str = "", **traits: Any) -> Callable[[_F], _F]:
    """Declares a function as the converter of these ops. `traits` are the fields of `TorchConverter`."""

    def declare(convert: _F) -> _F:
        for op_type in op_types.split():
            assert (domain, op_type) not in _CONVERTERS, f"{op_type} has two converters"
            _CONVERTERS[domain, op_type] = TorchConverter(convert, **traits)
        return convert

    return declare


@functools.cache
def converters() -> Mapping[tuple[str, str], TorchConverter]:
    """By domain and op."""
    list(modules_below(importlib.import_module("onnxferry.torch.converters")))
    return _CONVERTERS
