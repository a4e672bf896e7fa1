"""What can be asked of a target."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxferry.analysis.types import type_string
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.schemas import STANDARD_OPS
from onnxferry.ops.registry import Registry
from onnxferry.runtime.isolation import Failure as Failure
from onnxferry.runtime.isolation import WorkerSession


class Signature(NamedTuple):
    """The types of a node's inputs and outputs in the notation of schemas. None for one that is absent or unknown."""

    inputs: tuple[str | None, ...]
    outputs: tuple[str | None, ...]

    @staticmethod
    def of(node: ir.Node, inputs: Sequence[Any] | None = None, outputs: Sequence[Any] | None = None) -> "Signature":
        inputs = [value and value.type for value in node.inputs] if inputs is None else inputs
        outputs = [value.type if value.name else None for value in node.outputs] if outputs is None else outputs
        return Signature(tuple(map(type_string, inputs)), tuple(map(type_string, outputs)))


class Target:
    """Something that must take a model. This base takes every standard op."""

    name: str
    #: What a sentence calls it.
    title: str
    has_sequences = True
    #: Whether any breach of the standard is an error, even one that runtimes pass over.
    strict = False
    #: Whether it is reached through one of our converters, which alone speaks of ops and types.
    converts = False
    #: Whether it builds both branches of an If unless the condition is a literal constant.
    builds_both_branches = False
    #: Whether it takes float64 but computes in float32.
    rounds_doubles = False
    #: Whether it sums and multiplies the integers of a reduction in float64, and saturates.
    reduces_in_floats = False
    #: Whether it takes a model of any opset, and reads its nodes as those of the nearest of its `opsets`.
    reads_any_opset = False
    needs_unique_node_names = False
    #: The keys that a tensor's external data may have, as a regular expression.
    external_data_keys = ".*"
    #: The ops that it may load on types that it refuses when they run.
    refuses_late: tuple[str, ...] = ()
    #: Whether `session` has a runtime to run a model on.
    can_run = False

    @property
    def has_stand_in(self) -> bool:
        """Whether other kernels than its own run the model here."""
        return False

    @property
    def basis(self) -> str:
        """Which version the verdict is for, and how it was reached."""
        raise NotImplementedError

    @property
    def can_load(self) -> bool:
        """Whether `load` has a runtime to ask."""
        return False

    @property
    def opsets(self) -> Mapping[str, range]:
        """The versions that it takes, for each domain that has a limit."""
        return {}

    @property
    def ir_versions(self) -> range:
        return range(3, 2**63)

    def nearest_opset(self, domain: str, opset: int) -> int:
        limits = self.opsets.get(domain)
        return opset if limits is None else min(max(opset, limits[0]), limits[-1])

    def has_op(self, domain: str, op_type: str, opset: int) -> bool:
        """Whether it has the op, standard or custom, for any types. `opset` is the version of that domain."""
        return (domain, op_type) in STANDARD_OPS

    def takes(
        self, node: ir.Node, opset: int, inputs: Sequence[Any] | None = None, outputs: Sequence[Any] | None = None
    ) -> bool:
        """Whether it has the node's op for the node's types, or for those given. An unknown type matches any."""
        given = Signature.of(node, inputs, outputs)
        return self.has_op(node.domain, node.op_type, opset) and self.takes_types(node, opset, given)

    def takes_types(self, node: ir.Node, opset: int, signature: Signature) -> bool:
        return True

    def falls_back(self, node: ir.Node, opset: int) -> bool:
        """Whether a node that it takes runs on the CPU, not on the accelerator."""
        return False

    def load(self, model: Path | bytes, *, optimize: bool = True) -> Failure | None:
        """Has the runtime load a model, in a process of its own. Only if `can_load`."""
        raise NotImplementedError

    def session(self, model: Path, *, optimize: bool = True) -> WorkerSession:
        """A session that is not yet open. Only if `can_run`."""
        raise NotImplementedError

    def takes_import(self, domain: str, version: int) -> bool:
        """Whether a model may import this, whichever ops it has."""
        return version in self.opsets.get(domain, [version])

    def load_applies_to(self, node: ir.Node, opset: int) -> bool:
        """False for a node that the target takes, but the runtime that stands in for it does not."""
        return True

    def refusals(self, model: ir.Model, registry: Registry) -> list[Diagnostic]:
        """For a target that `converts`: all that the converter refuses, and why."""
        return []
