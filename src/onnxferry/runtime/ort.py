"""Runs models on ONNX Runtime's CPU provider, and asks it what it can run."""

import functools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxferry.errors import OnnxferryError
from onnxferry.graph.arrays import Data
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
    with session(model, optimize=False) as loaded:
        names = [output.name for output in loaded.get_outputs()]

        def run(feeds: Mapping[str, Data]) -> dict[str, Data]:
            import onnxruntime

            quiet = onnxruntime.RunOptions()
            quiet.log_severity_level = _FATAL_ONLY
            with ort_errors("run the model"):
                results = loaded.run(None, {name: data for name, data in feeds.items() if data is not None}, quiet)
            return dict(zip(names, results, strict=True))

        yield run


def has_kernel(op_type: str, opset: int, dtype: ir.DataType) -> bool:
    """Whether a CPU kernel of this standard op takes the type anywhere in its signature."""
    name = f"tensor({dtype.name.lower()})"
    return any(
        first <= opset <= last and any(name in names for names in types.values())
        for first, last, types in _kernels()["", op_type]
    )


def runs_custom_node(node: ir.Node) -> bool:
    """Whether there is a CPU kernel for this node's op and, as far as they are known, its inputs' types."""
    kernels = _kernels()[node.domain, node.op_type]
    if not kernels:
        return False
    variables = _input_types().get((node.domain, node.op_type), [])
    given = [
        (variable, f"tensor({value.dtype.name.lower()})")
        for variable, value in zip(variables, node.inputs, strict=False)
        if value is not None and value.dtype is not None
    ]
    return any(all(name in types.get(variable, [name]) for variable, name in given) for _, _, types in kernels)


@functools.cache
def _kernels() -> defaultdict[tuple[str, str], list[tuple[int, int, dict[str, list[str]]]]]:
    from onnxruntime.capi import _pybind_state

    kernels: defaultdict[tuple[str, str], list[tuple[int, int, dict[str, list[str]]]]] = defaultdict(list)
    for kernel in _pybind_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            first, last = kernel.version_range
            kernels[kernel.domain, kernel.op_name].append((first, last, kernel.type_constraints))
    return kernels


@functools.cache
def _input_types() -> dict[tuple[str, str], list[str]]:
    from onnxruntime.capi import _pybind_state

    schemas = _pybind_state.get_all_operator_schema()
    return {(schema.domain, schema.name): [item.typeStr for item in schema.inputs] for schema in schemas}
