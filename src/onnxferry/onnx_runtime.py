"""The one place where ONNX Runtime's sessions are created and run. It imports nothing heavy until one is."""

import functools
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxferry.errors import one_line
from onnxferry.ort_messages import without_noise

ORT = "ONNX Runtime"
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4
_LONGEST_REFUSAL = 600
#: Gives the outputs in the model's order.
OrtSession = Callable[[Mapping[str, Any]], list[Any]]

logger = logging.getLogger(__name__)


def open_session(
    model: bytes | str | Path, provider: str = CPU, *, optimize: bool = False, threads: int = 1
) -> OrtSession:
    """A silent session on that provider and no other. With 0 `threads` it takes all cores.

    Its exceptions have a plain text, and keep their classes, which tell the kind of fault.
    """
    import onnxruntime

    _warn_of_overwritten_cuda()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, threads
    # Many sessions are open at a time, and the idle threads of one would take the cores from the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model, options, providers=[provider], enable_fallback=False)
    except Exception as error:
        _reword(error, _LONGEST_REFUSAL)
        raise
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} does not start")

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        try:
            results: list[Any] = session.run(None, feeds)
        except Exception as error:
            _reword(error)
            raise
        if list in map(type, results) and any(isinstance(data, list) for data in feeds.values()):
            # Older releases give views of a fed sequence, which dangle once that is freed.
            results = [[each.copy() for each in data] if isinstance(data, list) else data for data in results]
        return results

    return run


@functools.lru_cache(maxsize=256)
def runs(model: bytes) -> bool:
    """Whether a model without inputs loads and runs on the CPU."""
    try:
        open_session(model)({})
    except Exception:
        return False
    return True


def _reword(error: Exception, longest: int | None = None) -> None:
    error.args = (without_noise(one_line(error))[:longest],)


@functools.cache
def _warn_of_overwritten_cuda() -> None:
    from importlib import metadata

    import onnxruntime

    if CUDA in onnxruntime.get_available_providers():
        return
    with suppress(metadata.PackageNotFoundError):
        version, _ = metadata.version("onnxruntime-gpu"), metadata.version("onnxruntime")
        logger.warning(
            "onnxruntime has overwritten the files of onnxruntime-gpu, so this environment has no CUDA provider. "
            "To get it back, run `pip uninstall onnxruntime onnxruntime-gpu` and then "
            f"`pip install onnxruntime-gpu=={version}`, with which onnxferry works too. "
            "An install with pipx or `uv tool` keeps the two apart."
        )


class _Once(logging.Filter):
    """Each worker finds the same, and what it logs is logged again here."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new


logger.addFilter(_Once())
