"""A target that is reached through one of our converters, which is asked what it refuses."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.ops.registry import Registry
from onnxferry.targets.base import Target
from onnxferry.version import __version__

#: Tells all that cannot be converted. It leaves the model unchanged.
Unsupported = Callable[[ir.Model, Registry], Iterable[Diagnostic]]


class Converted(Target):
    converts = True

    def __init__(self, name: str, title: str, unsupported: Unsupported, *, has_sequences: bool = True) -> None:
        self.name, self.title, self._unsupported, self.has_sequences = name, title, unsupported, has_sequences

    @property
    def basis(self) -> str:
        return f"the converter of onnxferry {__version__}, asked"

    def refusals(self, model: ir.Model, registry: Registry) -> list[Diagnostic]:
        try:
            return list(self._unsupported(model, registry))
        except OnnxferryError as error:
            return [Diagnostic(None, str(error))]
