"""The targets that commands can name."""

from collections.abc import Callable

from onnxferry.errors import OnnxferryError, did_you_mean, listed
from onnxferry.targets.base import Target
from onnxferry.targets.converted import Converted
from onnxferry.targets.ort_cpu import OrtCpu
from onnxferry.targets.ort_cuda import OrtCuda
from onnxferry.targets.standard import Standard
from onnxferry.targets.tensorrt import TensorRt


def _tensorflow() -> Target:
    # Without the extra there is no verdict to give, and this import says how to install it.
    from onnxferry.tensorflow import library  # noqa: F401
    from onnxferry.tensorflow.support import unsupported

    return Converted("tensorflow", "the TensorFlow converter", unsupported)


def _lbann() -> Target:
    from onnxferry.lbann.from_onnx.support import unsupported

    return Converted("lbann", "the LBANN converter", unsupported, has_sequences=False)


TARGETS: dict[str, Callable[[], Target]] = {
    "onnx": Standard,
    "ort-cpu": OrtCpu,
    "ort-cuda": OrtCuda,
    "tensorrt": TensorRt,
    "tensorflow": _tensorflow,
    "lbann": _lbann,
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        hint = did_you_mean(str(name), TARGETS)
        raise OnnxferryError(f"there is no target {name!r}.{hint} Choose one of {listed(TARGETS)}.")
    return TARGETS[name]()
