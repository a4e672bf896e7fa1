"""TensorFlow as a target of `check` and `adapt`, and as a runtime."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from onnxferry.ops.registry import Registry
from onnxferry.runtime.sessions import Session
from onnxferry.targets.base import Target
from onnxferry.targets.converted import Converted
from onnxferry.tensorflow.backend import TensorFlowRep
from onnxferry.tensorflow.support import unsupported


def target() -> Target:
    return Converted("tensorflow", "the TensorFlow converter", unsupported)


@contextmanager
def runtime(model: ir.Model, registry: Registry) -> Iterator[Session]:
    yield TensorFlowRep(model, registry, "CPU").session
