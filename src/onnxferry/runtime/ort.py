"""Runs models on ONNX Runtime's CPU provider, and asks it what it can run."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxferry.errors import RunError
from onnxferry.graph.data import Data
from onnxferry.io.saving import save_model
from onnxferry.ops.ort_kernels import CPU, installed_kernels
from onnxferry.ops.ort_kernels import runs_custom_node as runs_custom_node
from onnxferry.runtime.widening import Widened

_FATAL_ONLY = 4


@contextmanager
def ort_errors(doing: str) -> Iterator[None]:
    """Turns ONNX Runtime's exceptions, which have no common base, into refusals."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime") and not isinstance(error, RuntimeError):
            raise
        raise RunError(f"ONNX Runtime cannot {doing}: {' '.join(str(error).split())}") from error


@contextmanager
def session(model: ir.Model, *, optimize: bool = True) -> Iterator[Any]:
    """An InferenceSession."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory(prefix="onnxferry-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        save_model(model, path, check=False, external_data=True)
        with ort_errors("load the model"):
            loaded = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        yield loaded


@contextmanager
def exact_session(model: ir.Model) -> Iterator[Callable[[Mapping[str, Data]], dict[str, Data]]]:
    """Runs the graph as it is written. The optimizer stays off, since some of its fusions change results."""
    import onnxruntime

    names = [str(value.name) for value in model.graph.outputs]
    wide = Widened(model)
    wanted = [str(value.name) for value in wide.model.graph.outputs]
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = _FATAL_ONLY
    with session(wide.model, optimize=False) as loaded:

        def run(feeds: Mapping[str, Data]) -> dict[str, Data]:
            try:
                results = loaded.run(wanted, wide.feeds(feeds), quiet)
            except Exception:
                # Entered only now, since a loop that is stepped through calls this a million times.
                with ort_errors("run the model"):
                    raise
            return wide.results(dict(zip(names, results, strict=True)))

        yield run


def has_kernel(op_type: str, opset: int, dtype: ir.DataType) -> bool:
    """Whether a CPU kernel of this standard op takes the type anywhere in its signature."""
    name = f"tensor({dtype.name.lower()})"
    kernels = installed_kernels(CPU).of("", op_type, opset)
    return any(name in names for kernel in kernels for names in kernel.types.values())
