"""The converters by op. The conversion, `check --target torch` and the docs' table all read this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxferry.converter_table import ConverterTable


@dataclass(frozen=True)
class TorchConverter:
    #: Takes a `TorchCall`, and returns the output or a tuple of the outputs: code, `Numbers` or a `ConstantTensor`.
    convert: Callable[..., Any]
    #: What it refuses, or does otherwise than one would think. For the docs.
    note: str = ""
    #: It is right for uint64, which PyTorch must compute in int64, although the op is not `is_sign_blind`.
    takes_uint64: bool = False
    #: It takes uint16, uint32 and uint64 as they are. Other converters get them as int64.
    takes_any_type: bool = False
    #: It has several steps, so 16-bit floats go through it as float32 and are rounded once.
    is_precise: bool = False
    #: A node that it does not accept is replaced by the standard's function.
    accepts: Callable[[ir.Node], bool] = lambda node: True


_TABLE = ConverterTable(TorchConverter, "onnxferry.torch.converters")
converter, converters = _TABLE.converter, _TABLE.converters
