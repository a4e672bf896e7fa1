"""Runs models on ONNX Runtime's CPU provider, and asks it what it can run."""

import functools
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph.saving import save_model

_FATAL_ONLY = 4


@contextmanager
def ort_errors(doing: str) -> Iterator[None]:
    """Turns ONNX Runtime's exceptions, which have no common base, into refusals."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime") and not isinstance(error, RuntimeError):
            raise
        raise OnnxferryError(f"ONNX Runtime cannot {doing}: {' '.join(str(error).split())}") from error


@contextmanager
def session(model: ir.Model) -> Iterator[Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    with tempfile.TemporaryDirectory(prefix="onnxferry-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        save_model(model, path, check=False, external_data=True)
        with ort_errors("load the model"):
            loaded = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        yield loaded


def has_kernel(op_type: str, opset: int, dtype: ir.DataType) -> bool:
    """Whether a CPU kernel of this standard op takes the type anywhere in its signature."""
    name = f"tensor({dtype.name.lower()})"
    return any(first <= opset <= last and name in types for first, last, types in _kernels()[op_type])


@functools.cache
def _kernels() -> defaultdict[str, list[tuple[int, int, set[str]]]]:
    from onnxruntime.capi import _pybind_state

    kernels: defaultdict[str, list[tuple[int, int, set[str]]]] = defaultdict(list)
    for kernel in _pybind_state.get_all_opkernel_def():
        if not kernel.domain and kernel.provider == "CPUExecutionProvider":
            types = {name for names in kernel.type_constraints.values() for name in names}
            first, last = kernel.version_range
            kernels[kernel.op_name].append((first, last, types))
    return kernels
