"""The targets that commands can name."""

from collections.abc import Callable

from onnxferry.errors import OnnxferryError, did_you_mean, listed
from onnxferry.targets.base import Target
from onnxferry.targets.ort_cpu import OrtCpu
from onnxferry.targets.ort_cuda import OrtCuda
from onnxferry.targets.standard import Standard
from onnxferry.targets.tensorrt import TensorRt

#: None stands for a target whose converter is missing. With one, it is a function that returns a `Converted`.
TARGETS: dict[str, Callable[[], Target] | None] = {
    "onnx": Standard,
    "ort-cpu": OrtCpu,
    "ort-cuda": OrtCuda,
    "tensorrt": TensorRt,
    "tensorflow": None,
    "lbann": None,
}


def target_named(name: str) -> Target:
    if (make := TARGETS.get(name)) is not None:
        return make()
    choice = f"Choose one of {listed(known for known, make in TARGETS.items() if make)}."
    if name in TARGETS:
        raise OnnxferryError(f"the target {name} is not available: this version has no converter for it. {choice}")
    raise OnnxferryError(f"there is no target {name!r}.{did_you_mean(str(name), TARGETS)} {choice}")
