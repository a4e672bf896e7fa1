"""What the worker does to ask ONNX Runtime about a file as it is. It imports nothing else that is heavy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from onnxferry.errors import one_line
from onnxferry.onnx_runtime import open_session
from onnxferry.runtime.ort_messages import without_noise

_LONGEST_REFUSAL = 600


def load(model: str | bytes, provider: str, optimize: bool) -> None:
    with _plain_errors(_LONGEST_REFUSAL):
        open_session(model, provider, optimize=optimize)


def run(model: bytes) -> None:
    """Runs a model without inputs on the CPU."""
    open_session(model).run(None, {})


@contextmanager
def session(model: str, provider: str, optimize: bool) -> Iterator[Callable[[dict[str, Any]], Any]]:
    """Gives the outputs in the model's order."""
    with _plain_errors(_LONGEST_REFUSAL):
        loaded = open_session(model, provider, optimize=optimize, threads=0)

    def feed(feeds: dict[str, Any]) -> Any:
        with _plain_errors():
            return loaded.run(None, feeds)

    yield feed


@contextmanager
def _plain_errors(longest: int | None = None) -> Iterator[None]:
    """The exception keeps its class, which is the code of the `Failure`."""
    try:
        yield
    except Exception as error:
        error.args = (without_noise(one_line(error))[:longest],)
        raise
