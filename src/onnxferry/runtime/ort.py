"""Runs models on ONNX Runtime's CPU provider."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import onnx_ir as ir

from onnxferry.data import Data
from onnxferry.errors import failing_to
from onnxferry.graph.widening import Widened
from onnxferry.io.files import scratch_folder
from onnxferry.io.saving import save_model, serialized_if_small
from onnxferry.onnx_runtime import ORT, OrtSession, open_session

# A model with fewer nodes and weights is not worth starting threads for.
_FEW_NODES, _FEW_BYTES = 50, 2**16


@contextmanager
def session(model: ir.Model, *, optimize: bool = True) -> Iterator[OrtSession]:
    """Large weights reach it through a scratch file."""
    with ExitStack() as stack:
        source: bytes | Path
        if (whole := serialized_if_small(model)) is not None:
            source, size = whole, len(whole)
        else:
            folder = stack.enter_context(scratch_folder())
            source = Path(folder, "model.onnx")
            size = sum(file.stat().st_size for file in save_model(model, source, check=False, external_data=True))
        is_small = len(model.graph) < _FEW_NODES and size < _FEW_BYTES
        with failing_to(ORT, "load"):
            loaded = open_session(source, optimize=optimize, threads=1 if is_small else 0)
        yield loaded


@contextmanager
def exact_session(model: ir.Model) -> Iterator[Callable[[Mapping[str, Data]], dict[str, Data]]]:
    """Runs the graph as it is written. The optimizer stays off, since some of its fusions change results."""
    names = [str(value.name) for value in model.graph.outputs]
    wide = Widened(model)
    with session(wide.model, optimize=False) as loaded:

        def run(feeds: Mapping[str, Data]) -> dict[str, Data]:
            try:
                results = loaded(wide.feeds(feeds))
            except Exception:
                # Entered only now, since a loop that is stepped through calls this a million times.
                with failing_to(ORT, "run"):
                    raise
            return wide.results(dict(zip(names, results, strict=True)))

        yield run
