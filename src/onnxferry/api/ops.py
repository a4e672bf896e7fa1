"""The public `list_ops`, `verify_ops` and `new_op`."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import onnx_ir as ir

from onnxferry.api.arguments import names_in
from onnxferry.data import Data
from onnxferry.io.files import PathLike
from onnxferry.onnx_runtime import ORT
from onnxferry.ops.definition import Op
from onnxferry.ops.export import check_folder, export_cases
from onnxferry.ops.ort_kernels import runs_custom_node
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import Registry, load_registry
from onnxferry.ops.starter import write_starting_file
from onnxferry.ops.testing import OpRunner, OpTest, run_examples
from onnxferry.runtime import ort


def list_ops(names: str | Iterable[str] = (), *, ops: OpSource | Iterable[OpSource] = ()) -> dict[Op, str]:
    """The custom ops that are known, each with the place where it is defined.

    Args:
        names: Ops, with or without their domains, or whole domains. By default all.
        ops: Further custom ops: definitions, or Python files that hold them.
    """
    registry = load_registry(ops)
    return {op: registry.origin(op) for op in _named(registry, names) or registry}


def verify_ops(
    names: str | Iterable[str] = (), *, ops: OpSource | Iterable[OpSource] = (), export: PathLike | None = None
) -> list[OpTest]:
    """Runs each op's examples through its kernel, its body and ONNX Runtime, and compares the results.

    Each result has `op`, `problems` and `ok`, and is true only if it is ok.

    Args:
        names: Ops, with or without their domains, or whole domains. By default those in `ops`, or else all.
        ops: Further custom ops: definitions, or Python files that hold them.
        export: A new folder. If every op passes, the examples are written there as ONNX backend tests.
    """
    registry = load_registry(ops)
    chosen = _named(registry, names) or registry.given or registry
    if export is not None:
        check_folder(Path(export))
    runner = OpRunner(ORT, _run_on_ort, runs_custom_node)
    tests = [run_examples(op, runner) for op in chosen]
    if export is not None and all(tests):
        export_cases(tests, Path(export))
    return tests


def new_op(name: str, *, out: PathLike | None = None, ops: OpSource | Iterable[OpSource] = ()) -> Path:
    """Writes a Python file that defines a working op, to be edited, and returns its path.

    Args:
        name: The op's domain and name, as in "com.example::Swish".
        out: The file, which must be new. By default it is named after the op.
        ops: Further custom ops, whose names are taken.
    """
    return write_starting_file(name, None if out is None else Path(out), load_registry(ops))


def _named(registry: Registry, names: str | Iterable[str]) -> list[Op]:
    words = names_in(names)
    return list(dict.fromkeys(op for word in words for op in registry.named(word)))


def _run_on_ort(model: ir.Model, feeds: Mapping[str, Data]) -> dict[str, Data]:
    with ort.exact_session(model) as session:
        return session(feeds)
