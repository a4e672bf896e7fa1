"""The targets and runtimes that commands can name. Nothing heavy is imported until one is used."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from onnxferry.errors import UsageError, did_you_mean, listed

if TYPE_CHECKING:
    from onnxferry.runtime.sessions import Runtime
    from onnxferry.targets.base import Target

_Entry = TypeVar("_Entry")


def _imported(name: str) -> Callable[[], Any]:
    """A factory that imports "module:name" of this package, and returns it."""
    return lambda: pkgutil.resolve_name(f"onnxferry.{name}")


def _called(name: str) -> Callable[[], Any]:
    """A factory that imports that class or function, and calls it."""
    return lambda: _imported(name)()()


TARGETS: dict[str, Callable[[], "Target"]] = {
    "onnx": _called("targets.standard:Standard"),
    "ort-cpu": _called("targets.ort_cpu:OrtCpu"),
    "ort-cuda": _called("targets.ort_cuda:OrtCuda"),
    "tensorrt": _called("targets.tensorrt:TensorRt"),
    "tensorrt-rtx": _called("targets.tensorrt:TensorRtRtx"),
    "tensorflow": _called("tensorflow.target:target"),
    "tflite": _called("tensorflow.to_tflite.conversion:target"),
    "torch": _called("torch.sessions:target"),
    "lbann": _called("lbann.from_onnx.target:target"),
}

RUNTIMES: dict[str, Callable[[], "Runtime"]] = {
    "ort": _imported("runtime.sessions:ort_session"),
    "reference": _imported("runtime.sessions:reference_session"),
    "tensorflow": _imported("tensorflow.backend:runtime"),
    "tflite": _imported("tensorflow.to_tflite.conversion:runtime"),
    "torch": _imported("torch.sessions:runtime"),
}


def target_named(name: str) -> "Target":
    return _entry(TARGETS, "target", name)()


def runtime_named(name: str) -> "Runtime":
    return _entry(RUNTIMES, "runtime", name)()


def _entry(table: Mapping[str, _Entry], kind: str, name: str) -> _Entry:
    if name not in table:
        hint = did_you_mean(str(name), table)
        raise UsageError(f"there is no {kind} {name!r}.{hint} Choose one of {listed(table, len(table))}.")
    return table[name]
