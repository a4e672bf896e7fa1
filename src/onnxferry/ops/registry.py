"""Finds the definition of a node's op among the built-in ops and the user's plug-ins."""

import functools
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxferry.errors import OnnxferryError, did_you_mean
from onnxferry.graph.schemas import STANDARD_OPS, qualified
from onnxferry.ops import builtin
from onnxferry.ops.definition import Op
from onnxferry.ops.discovery import modules_below, ops_in
from onnxferry.ops.plugins import OpSource, installed_ops, ops_from

BUILT_IN = "built in"


class Registry:
    """A set of definitions, at most one for each domain, name and version."""

    def __init__(self) -> None:
        self._origins: dict[Op, str] = {}
        self._by_name: dict[tuple[str, str], list[Op]] = {}

    def add(self, op: Op, origin: str) -> None:
        if op in self._origins:
            return
        for name in op.names:
            if name in STANDARD_OPS:
                raise OnnxferryError(f"{origin}: {qualified(*name)} is a standard op. Give yours a domain of its own.")
            for other in self._by_name.get(name, ()):
                if other.version == op.version:
                    raise OnnxferryError(
                        f"{qualified(*name)} is defined twice: {self._origins[other]}, and {origin}. Remove one."
                    )
        self._origins[op] = origin
        for name in op.names:
            self._by_name.setdefault(name, []).append(op)

    def __iter__(self) -> Iterator[Op]:
        return iter(sorted(self._origins, key=lambda op: (op.domain, op.name, op.version)))

    def origin(self, op: Op) -> str:
        return self._origins[op]

    def lookup(self, domain: str, name: str, version: int | None = None) -> Op | None:
        """The newest definition that applies at this version of the domain."""
        candidates = [op for op in self._by_name.get((domain, name), ()) if version is None or op.version <= version]
        return max(candidates, key=lambda op: op.version, default=None)

    def named(self, text: str) -> list[Op]:
        """The ops that a user means by "domain::Name", by a name alone, or by a domain."""
        spellings = {
            op: [s for name in op.names for s in (qualified(*name), f"::{name[1]}", *name) if s] for op in self
        }
        for fold in (str, str.lower):
            if found := [op for op, known in spellings.items() if fold(text) in map(fold, known)]:
                return found
        hint = did_you_mean(text, {spelling for known in spellings.values() for spelling in known})
        raise OnnxferryError(f"no custom op or domain is called {text!r}.{hint} `onnxferry ops` lists them.")

    def find(self, model: ir.Model, node: ir.Node) -> Op | None:
        """The definition of a custom node. None for a standard op, and for a call of the model's own function."""
        if not is_custom(model, node):
            return None
        return self.lookup(node.domain, node.op_type, model.opset_imports.get(node.domain))


def is_custom(model: ir.Model, node: ir.Node) -> bool:
    return (node.domain, node.op_type) not in STANDARD_OPS and node.op_identifier() not in model.functions


def load_registry(ops: OpSource | Iterable[OpSource] = ()) -> Registry:
    """The built-in ops, those of installed plug-ins, and `ops`: definitions, or Python files that hold them."""
    registry = Registry()
    for op, origin in [*builtin_ops(), *installed_ops(), *ops_from(ops)]:
        registry.add(op, origin)
    return registry


@functools.cache
def builtin_ops() -> list[tuple[Op, str]]:
    return [(op, f"{BUILT_IN} ({module.__name__})") for module in modules_below(builtin) for op in ops_in(module)]
