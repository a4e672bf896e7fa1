"""LBANN as a target of `check` and `adapt`."""

from onnxferry.lbann.from_onnx.support import unsupported
from onnxferry.targets.base import Target
from onnxferry.targets.converted import Converted


def target() -> Target:
    return Converted("lbann", "the LBANN converter", unsupported, has_sequences=False)
