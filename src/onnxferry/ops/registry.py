"""Finds the definition of a node's op among the built-in ops and the user's plug-ins."""

import functools
import logging
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.types import TypeAndShape
from onnxferry.errors import InputError, did_you_mean
from onnxferry.graph.schemas import STANDARD_OPS, is_standard, qualified, versions_of
from onnxferry.ops import builtin
from onnxferry.ops.body import OLDEST_OPSET
from onnxferry.ops.definition import Op
from onnxferry.ops.discovery import modules_below, ops_in
from onnxferry.ops.inference import analysed_outputs
from onnxferry.ops.plugins import OpSource, installed_ops, ops_from

logger = logging.getLogger(__name__)

BUILT_IN = "built in"


class Registry:
    """A set of definitions, at most one for each domain, name and version."""

    def __init__(self, *, built_in: bool = False) -> None:
        # Most models have no custom op, so the library is imported only when it is first asked.
        self._lacks_built_in = built_in
        self._origins: dict[Op, str] = {}
        self._by_name: dict[tuple[str, str], list[Op]] = {}
        #: The names that installed plug-ins define twice, each with the message for whoever needs that op.
        self._ambiguous: dict[tuple[str, str], str] = {}
        #: The ops that were passed as `ops`.
        self.given: list[Op] = []

    def _complete(self) -> None:
        if self._lacks_built_in:
            self._lacks_built_in = False
            for op, origin in builtin_ops():
                self.add(op, origin)

    def add(self, op: Op, origin: str, *, is_asked_for: bool = True) -> None:
        """If the user did not ask for the op, a conflict stops only the work that needs it."""
        self._complete()
        if op in self._origins:
            return
        advice = "is a standard op. Give yours a domain of its own."
        conflicts = {name: f"{origin}: {qualified(*name)} {advice}" for name in op.names if name in STANDARD_OPS}
        replaced = []
        for name in op.names:
            for other in (other for other in self._by_name.get(name, ()) if other.version == op.version):
                places = f"{self._origins[other]} at {other.defined_at}, and {origin} at {op.defined_at}"
                twice = f"{qualified(*name)} is defined twice: {places}."
                # A user's op must keep working when a later release builds in one of that name.
                if self._origins[other].startswith(BUILT_IN) and not origin.startswith(BUILT_IN):
                    replaced.append((name, other, twice))
                else:
                    conflicts[name] = f"{twice} Remove one."
        for name, message in conflicts.items():
            if is_asked_for:
                raise InputError(message)
            logger.warning(message)
            self._ambiguous[name] = message
        if conflicts:
            return
        for name, other, twice in replaced:
            logger.warning(f"{twice} The second is used.")
            self._by_name[name].remove(other)
            if not any(other in self._by_name[each] for each in other.names):
                del self._origins[other]
        self._origins[op] = origin
        for name in op.names:
            self._by_name.setdefault(name, []).append(op)

    def __iter__(self) -> Iterator[Op]:
        self._complete()
        return iter(sorted(self._origins, key=lambda op: (op.domain, op.name, op.version)))

    def origin(self, op: Op) -> str:
        self._complete()
        return self._origins[op]

    def lookup(self, domain: str, name: str, version: int | None = None) -> Op | None:
        """The newest definition that applies at this version of the domain."""
        if (domain, name) in STANDARD_OPS:
            return None
        self._complete()
        if (domain, name) in self._ambiguous:
            raise InputError(self._ambiguous[domain, name])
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
        raise InputError(f"no custom op or domain is called {text!r}.{hint} `onnxferry ops` lists them.")

    def infer(self, node: ir.Node, version: int | None, analysis: Analysis) -> list[TypeAndShape]:
        """For the analysis: the outputs of a custom node, as far as its definition tells."""
        op = self.lookup(node.domain, node.op_type, version)
        return [] if op is None else analysed_outputs(op, node, analysis)

    def implied_version(self, domain: str, nodes: Iterable[ir.Node]) -> int | None:
        """For a domain that is not imported: the oldest that has all its ops. None if one has had several meanings."""
        op_types, meanings = {node.op_type for node in nodes if node.domain == domain}, []
        if not domain:
            # Custom ops without a domain need the standard only for their bodies.
            return None if any(("", op_type) in STANDARD_OPS for op_type in op_types) else OLDEST_OPSET
        for op_type in op_types:
            if (domain, op_type) in STANDARD_OPS:
                meanings.append(set(versions_of(op_type, domain)))
            else:
                meanings.append({op.version for op in self if (domain, op_type) in op.names} or {1})
        return max(map(min, meanings)) if all(len(versions) == 1 for versions in meanings) else None

    def find(self, model: ir.Model, node: ir.Node) -> Op | None:
        """The definition of a custom node. None for a standard op, and for a call of the model's own function."""
        if not is_custom(model, node):
            return None
        return self.lookup(node.domain, node.op_type, model.opset_imports.get(node.domain))


def is_custom(model: ir.Model, node: ir.Node) -> bool:
    return not is_standard(node) and node.op_identifier() not in model.functions


def load_registry(ops: OpSource | Iterable[OpSource] = ()) -> Registry:
    """The built-in ops, those of installed plug-ins, and `ops`: definitions, or Python files that hold them."""
    registry = Registry(built_in=True)
    for op, origin in installed_ops():
        registry.add(op, origin, is_asked_for=False)
    given = ops_from(ops)
    for op, origin in given:
        registry.add(op, origin)
    registry.given = list(dict(given))
    return registry


@functools.cache
def builtin_ops() -> list[tuple[Op, str]]:
    return [(op, f"{BUILT_IN} ({module.__name__})") for module in modules_below(builtin) for op in ops_in(module)]
