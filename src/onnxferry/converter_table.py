"""The table of one framework's converters, by ONNX op. Its conversion, `check` and its page in the docs read it."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import onnx

from onnxferry.ops.discovery import modules_below

_Converter = TypeVar("_Converter")
_F = TypeVar("_F", bound=Callable[..., Any])

#: Models are raised to this opset at least. The converters take each later version as it is.
OLDEST_OPSET = 24
#: By domain, the last opset that the converters were written for. An op that changed later is refused.
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "com.microsoft": 1}


class ConverterTable(Generic[_Converter]):
    """`kind` makes an entry of a function and its traits. The modules of `package` declare the entries."""

    def __init__(self, kind: Callable[..., _Converter], package: str) -> None:
        self._kind, self._package, self._is_loaded = kind, package, False
        self._entries: dict[tuple[str, str], _Converter] = {}

    def converter(self, op_types: str, *, domain: str = "", **traits: Any) -> Callable[[_F], _F]:
        """Declares a function as the converter of these ops, which are separated by spaces."""

        def declare(convert: _F) -> _F:
            self.add(op_types, self._kind(convert, **traits), domain)
            return convert

        return declare

    def add(self, op_types: str, entry: _Converter, domain: str = "") -> None:
        for op_type in op_types.split():
            assert (domain, op_type) not in self._entries, f"{op_type} has two converters"
            self._entries[domain, op_type] = entry

    def converters(self) -> Mapping[tuple[str, str], _Converter]:
        """By domain and op."""
        if not self._is_loaded:
            list(modules_below(importlib.import_module(self._package)))
            self._is_loaded = True
        return self._entries


def why_not_converted(schema: onnx.defs.OpSchema | None, has_converter: bool) -> str | None:
    """What stands against a node's op at the model's opset, if anything."""
    if schema is None:
        return "the op does not exist at the model's opset."
    if not has_converter:
        return "there is no converter for the op."
    if schema.since_version > NEWEST_OPSETS[schema.domain]:
        return f"the op changed at opset {schema.since_version}, after its converter was written."
    return None
