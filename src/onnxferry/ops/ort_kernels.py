"""Asks the installed ONNX Runtime which ops it knows and has kernels for, and matches nodes to kernels as it does."""

import functools
import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxferry.analysis.types import type_string
from onnxferry.graph.nchwc import NCHWC, possible_block_sizes
from onnxferry.graph.schemas import parameter_at
from onnxferry.onnx_runtime import CPU, CUDA, open_session
from onnxferry.ops.definition import split_name
from onnxferry.ops.tables import table, types_in

TABLES = {CPU: "ort-cpu", CUDA: "ort-cuda"}
# The last version of a kernel that is still current.
_OPEN_ENDED = 2**31 - 1


@dataclass(frozen=True)
class Kernel:
    #: It serves the versions of its op that came in these opsets.
    first: int
    last: int
    #: By the name of a type variable or of a parameter: types in the notation of schemas.
    types: Mapping[str, Collection[str]]


class Kernels:
    """The kernels of one provider."""

    def __init__(self, kernels: Iterable[tuple[str, str, Kernel]]) -> None:
        self._kernels: dict[tuple[str, str], list[Kernel]] = defaultdict(list)
        for domain, op_type, kernel in kernels:
            self._kernels[domain, op_type].append(kernel)

    def __bool__(self) -> bool:
        return bool(self._kernels)

    def of(self, domain: str, op_type: str, opset: int) -> list[Kernel]:
        schema = runtime_schema(domain, op_type, opset)
        kernels = self._kernels.get((domain, op_type), ())
        return [kernel for kernel in kernels if schema and kernel.first <= schema.since_version <= kernel.last]

    def match(
        self, node: ir.Node, opset: int, inputs: Sequence[str | None], outputs: Sequence[str | None] = ()
    ) -> bool:
        """Whether a kernel of the node's op takes these types. None matches any."""
        if not (kernels := self.of(node.domain, node.op_type, opset)):
            return False
        schema = runtime_schema(node.domain, node.op_type, opset)
        given = [
            (parameter_at(parameters, place), kind)
            for parameters, kinds in ((schema.inputs, inputs), (schema.outputs, outputs))
            for place, kind in enumerate(kinds)
            if kind and parameters
        ]
        return any(
            all(kind in kernel.types.get(item.typeStr, kernel.types.get(item.name, (kind,))) for item, kind in given)
            for kernel in kernels
        )


def is_known(node: ir.Node) -> bool:
    """Whether there is a schema for this node's op."""
    return (node.domain, node.op_type) in _schemas()


def runs_custom_node(node: ir.Node) -> bool:
    """Whether there is a CPU kernel for this node's op and, as far as they are known, its inputs' types."""
    if needs_bound_buffers(node):
        return False
    types = [type_string(value.dtype) if value else None for value in node.inputs]
    return installed_kernels(CPU).match(node, _OPEN_ENDED, types) and not is_for_another_processor(node)


def needs_bound_buffers(node: ir.Node) -> bool:
    """Whether the kernel fails unless the caller binds an input and an output to one buffer, as no plain run does."""
    return (node.domain, node.op_type) == ("com.microsoft", "SparseAttention")


def is_for_another_processor(node: ir.Node) -> bool:
    """Whether an NCHWc node was saved with another block size than ONNX Runtime would read it with here."""
    return node.domain == NCHWC and own_block_size() not in possible_block_sizes(node)


@functools.cache
def own_block_size() -> int | None:
    """That of the NCHWc layout on this machine, to which ONNX Runtime pads channels. None if it has no such layout."""
    if not installed_kernels(CPU).of(NCHWC, "ReorderInput", 1):
        return None
    header = f'<ir_version: 8, opset_import: ["" : 13, "{NCHWC}" : 1]>'
    model = onnx.parser.parse_model(
        f"{header} g (float[1,4,1,1] x) => (float[1,?,1,1] y) {{y = {NCHWC}.ReorderInput(x)}}"
    )
    session = open_session(model.SerializeToString())
    return int(session({"x": np.zeros((1, 4, 1, 1), np.float32)})[0].size)


@functools.cache
def installed_kernels(provider: str) -> Kernels:
    from onnxruntime.capi import _pybind_state

    if not lists_kernels():
        return recorded_kernels(provider)
    kernels = []
    for kernel in _pybind_state.get_all_opkernel_def():
        if kernel.provider == provider:
            first, last = kernel.version_range
            # An open-ended kernel serves only the version that it was written for.
            made = Kernel(first, first if last == _OPEN_ENDED else last, kernel.type_constraints)
            kernels.append((kernel.domain, kernel.op_name, made))
    return Kernels(kernels)


@functools.cache
def lists_kernels() -> bool:
    """onnxruntime-gpu crashes when it lists its kernels, unless the libraries of both CUDA and TensorRT load."""
    import onnxruntime

    if CUDA not in onnxruntime.get_available_providers():
        return True
    script = "from onnxruntime.capi import _pybind_state as ort; ort.get_all_opkernel_def()"
    return subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, check=False).returncode == 0


@functools.cache
def recorded_kernels(provider: str) -> Kernels:
    return Kernels(
        (*split_name(name), Kernel(first, last, {variable: types_in(names) for variable, names in types.items()}))
        for name, kernels in table(TABLES[provider])["ops"].items()
        for first, last, types in kernels
    )


@functools.cache
def runtime_schema(domain: str, op_type: str, opset: int) -> Any:
    """The installed ONNX Runtime's schema of an op, its own ops included. None if it has none."""
    schemas = [schema for schema in _schemas().get((domain, op_type), ()) if schema.since_version <= opset]
    newest = max(schemas, key=lambda schema: schema.since_version, default=None)
    return None if newest is None or newest.deprecated else newest


def newest_version(domain: str) -> int:
    """The newest version at which any op of a domain changed."""
    return max((s.since_version for key, schemas in _schemas().items() if key[0] == domain for s in schemas), default=1)


@functools.cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    from onnxruntime.capi import _pybind_state

    schemas = defaultdict(list)
    for schema in _pybind_state.get_all_operator_schema():
        schemas[schema.domain, schema.name].append(schema)
    return dict(schemas)
