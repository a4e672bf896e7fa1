"""What the worker does to ask ONNX Runtime about a file as it is. It imports nothing else that is heavy."""

from contextlib import AbstractContextManager, nullcontext

from onnxferry.onnx_runtime import OrtSession, open_session


def load(model: str | bytes, provider: str, optimize: bool) -> None:
    open_session(model, provider, optimize=optimize)


def session(model: str, provider: str, optimize: bool) -> AbstractContextManager[OrtSession]:
    return nullcontext(open_session(model, provider, optimize=optimize, threads=0))
