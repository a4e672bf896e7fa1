"""The runtimes that commands can name."""

from onnxferry.errors import OnnxferryError, listed
from onnxferry.runtime.sessions import Runtime, ort_session, reference_session

RUNTIMES: dict[str, Runtime] = {
    "ort": ort_session,
    "reference": reference_session,
}


def runtime_named(name: str) -> Runtime:
    if name not in RUNTIMES:
        raise OnnxferryError(f"there is no runtime {name!r}. Choose one of {listed(RUNTIMES)}.")
    return RUNTIMES[name]
