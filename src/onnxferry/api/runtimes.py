"""The runtimes that commands can name."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from onnxferry.errors import OnnxferryError, listed
from onnxferry.ops.registry import Registry
from onnxferry.runtime.sessions import Runtime, Session, ort_session, reference_session


@contextmanager
def _tensorflow_session(model: ir.Model, registry: Registry) -> Iterator[Session]:
    from onnxferry.tensorflow.backend import TensorFlowRep

    yield TensorFlowRep(model, registry, "CPU").session


RUNTIMES: dict[str, Runtime] = {
    "ort": ort_session,
    "reference": reference_session,
    "tensorflow": _tensorflow_session,
}


def runtime_named(name: str) -> Runtime:
    if name not in RUNTIMES:
        raise OnnxferryError(f"there is no runtime {name!r}. Choose one of {listed(RUNTIMES)}.")
    return RUNTIMES[name]
