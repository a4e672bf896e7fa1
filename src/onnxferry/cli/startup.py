"""Shortens the start of every command."""

import gc
import importlib
import sys
from types import ModuleType
from typing import Any

# What onnx-ir takes from SymPy while it is imported, to call later.
_CALLED_LATER = {"Max", "Min", "Mod", "floor", "sqrt"}


def import_onnx_ir() -> None:
    """Imports onnx-ir without SymPy, which takes as long as all the rest and serves only arithmetic on dimensions."""
    if "onnx_ir" in sys.modules or "sympy" in sys.modules:
        return
    sys.modules["sympy"] = stand_in = _DeferredSympy("sympy")
    gc.disable()
    try:
        importlib.import_module("onnx_ir")
    finally:
        stand_in.withdraw()
        # Modules live until the end, so the collector need never scan them, at exit either.
        gc.freeze()
        gc.enable()


class _DeferredSympy(ModuleType):
    def withdraw(self) -> None:
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]

    def __getattr__(self, name: str) -> Any:
        if name in _CALLED_LATER and sys.modules.get("sympy") is self:
            return lambda *arguments: getattr(self, name)(*arguments)
        self.withdraw()
        return getattr(importlib.import_module("sympy"), name)
