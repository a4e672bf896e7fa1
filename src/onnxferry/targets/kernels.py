"""ONNX Runtime's kernels for one provider, and its rule for matching a node to one."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxferry.targets.base import Signature, by_parameter

#: The last version of a kernel that is still current.
OPEN_ENDED = 2**31 - 1


@dataclass(frozen=True)
class Kernel:
    first: int
    last: int
    #: By the name of a type variable or of a parameter.
    types: Mapping[str, Collection[str]]


class Kernels:
    def __init__(self, kernels: Iterable[tuple[str, str, Kernel]]) -> None:
        self._kernels: dict[tuple[str, str], list[Kernel]] = defaultdict(list)
        for domain, op_type, kernel in kernels:
            self._kernels[domain, op_type].append(kernel)

    def __bool__(self) -> bool:
        return bool(self._kernels)

    def of(self, domain: str, op_type: str, opset: int) -> list[Kernel]:
        """An open-ended kernel serves only the version of the op that it was written for."""
        if (schema := runtime_schema(domain, op_type, opset)) is None:
            return []
        since = schema.since_version
        kernels = self._kernels.get((domain, op_type), ())
        return [kernel for kernel in kernels if kernel.first == since or kernel.first < since <= kernel.last < OPEN_ENDED]

    def match(self, node: ir.Node, opset: int, signature: Signature) -> bool:
        if not (kernels := self.of(node.domain, node.op_type, opset)):
            return False
        schema = runtime_schema(node.domain, node.op_type, opset)
        given = [*by_parameter(schema.inputs, signature.inputs), *by_parameter(schema.outputs, signature.outputs)]
        return any(
            all(kind in kernel.types.get(item.typeStr, kernel.types.get(item.name, (kind,))) for item, kind in given)
            for kernel in kernels
        )


@functools.cache
def installed_kernels(provider: str) -> Kernels:
    from onnxruntime.capi import _pybind_state

    return Kernels(
        (kernel.domain, kernel.op_name, Kernel(*kernel.version_range, types=kernel.type_constraints))
        for kernel in _pybind_state.get_all_opkernel_def()
        if kernel.provider == provider
    )


@functools.cache
def runtime_schema(domain: str, op_type: str, opset: int) -> Any:
    """The installed ONNX Runtime's schema of an op, its own ops included. None if it has none."""
    schemas = [schema for schema in _schemas().get((domain, op_type), ()) if schema.since_version <= opset]
    newest = max(schemas, key=lambda schema: schema.since_version, default=None)
    return None if newest is None or newest.deprecated else newest


@functools.cache
def newest_versions() -> dict[str, int]:
    """The newest version at which any op of a domain changed."""
    newest: dict[str, int] = defaultdict(int)
    for (domain, _), schemas in _schemas().items():
        newest[domain] = max(newest[domain], *(schema.since_version for schema in schemas))
    return dict(newest)


@functools.cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    from onnxruntime.capi import _pybind_state

    schemas = defaultdict(list)
    for schema in _pybind_state.get_all_operator_schema():
        schemas[schema.domain, schema.name].append(schema)
    return dict(schemas)
