"""The targets and runtimes that commands can name. Nothing heavy is imported until one is used."""

import functools
import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from onnxferry.errors import UsageError, did_you_mean, listed

if TYPE_CHECKING:
    from onnxferry.runtime.sessions import Runtime
    from onnxferry.targets.base import Target

_Entry = TypeVar("_Entry")


def _lazy(name: str) -> Callable[..., Any]:
    """Stands for the function or class "module:name" of this package, and imports it when it is called."""
    return functools.partial(_call, f"onnxferry.{name}")


def _call(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    return pkgutil.resolve_name(name)(*arguments, **keywords)


TARGETS: dict[str, Callable[[], "Target"]] = {
    "onnx": _lazy("targets.standard:Standard"),
    "ort-cpu": _lazy("targets.ort_cpu:OrtCpu"),
    "ort-cuda": _lazy("targets.ort_cuda:OrtCuda"),
    "tensorrt": _lazy("targets.tensorrt:TensorRt"),
    "tensorflow": _lazy("tensorflow.target:target"),
    "lbann": _lazy("lbann.from_onnx.target:target"),
}

RUNTIMES: dict[str, "Runtime"] = {
    "ort": _lazy("runtime.sessions:ort_session"),
    "reference": _lazy("runtime.sessions:reference_session"),
    "tensorflow": _lazy("tensorflow.target:runtime"),
}


def target_named(name: str) -> "Target":
    return _entry(TARGETS, "target", name)()


def runtime_named(name: str) -> "Runtime":
    return _entry(RUNTIMES, "runtime", name)


def _entry(table: Mapping[str, _Entry], kind: str, name: str) -> _Entry:
    if name not in table:
        hint = did_you_mean(str(name), table)
        raise UsageError(f"there is no {kind} {name!r}.{hint} Choose one of {listed(table, len(table))}.")
    return table[name]
