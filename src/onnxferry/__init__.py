"""Gets a model from where it was trained to where it must run, through ONNX.

The names in `__all__` are the public interface. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from onnxferry.errors import OnnxferryError
from onnxferry.version import __version__

if TYPE_CHECKING:
    from onnxferry.api.adapt import adapt
    from onnxferry.api.check import check
    from onnxferry.api.extract import extract
    from onnxferry.api.from_lbann import from_lbann
    from onnxferry.api.from_tensorflow import from_tensorflow
    from onnxferry.api.run import run
    from onnxferry.api.save import save
    from onnxferry.api.to_lbann import to_lbann
    from onnxferry.api.to_tensorflow import to_tensorflow
    from onnxferry.api.trace import trace
    from onnxferry.api.view import view

__all__ = [
    "OnnxferryError",
    "__version__",
    "adapt",
    "check",
    "extract",
    "from_lbann",
    "from_tensorflow",
    "run",
    "save",
    "to_lbann",
    "to_tensorflow",
    "trace",
    "view",
]


def __getattr__(name: str) -> Any:
    """Imports a function on first use, so that the command starts without loading onnx."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"onnxferry.api.{name}"), name)


def __dir__() -> list[str]:
    return list(__all__)
