"""What can be asked of a target."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir

from onnxferry.ops.registry import Registry

#: A tensor's element type, any other type, or None for a value that is absent or of unknown type.
Types = Sequence[ir.DataType | ir.TypeProtocol | None]


@dataclass(frozen=True)
class Failure:
    """Why a runtime did not load a model."""

    kind: Literal["refused", "crashed", "hung"]
    message: str


@dataclass(frozen=True)
class Signature:
    """The types of a node's inputs and outputs as ONNX spells them, such as `seq(tensor(float))`."""

    inputs: tuple[str | None, ...]
    outputs: tuple[str | None, ...]


class Target:
    """Something that must take a model. This base takes everything."""

    name: str
    #: Who objects, in a sentence.
    title: str
    has_sequences = True
    #: Whether any breach of the standard is an error, even one that runtimes pass over.
    strict = False
    #: Whether `load` asks the real thing.
    can_load = False
    #: Whether it applies the op library itself.
    lowers_custom_ops = False

    @property
    def basis(self) -> str:
        """Which version the verdict is for, and how it was reached."""
        raise NotImplementedError

    @property
    def opsets(self) -> Mapping[str, range]:
        """The versions that it takes, for each domain that has a limit."""
        return {}

    @property
    def ir_versions(self) -> range:
        return range(3, 2**31)

    def has_op(self, domain: str, op_type: str, opset: int) -> bool:
        """Whether it has the op, standard or custom, for any types. `opset` is the version of that domain."""
        return True

    def takes(self, node: ir.Node, opset: int, inputs: Types | None = None, outputs: Types | None = None) -> bool:
        """Whether it has the node's op for the node's types, or for those given. An unknown type matches any."""
        given = signature_of(node, inputs, outputs)
        return self.has_op(node.domain, node.op_type, opset) and self.takes_types(node, opset, given)

    def takes_types(self, node: ir.Node, opset: int, signature: Signature) -> bool:
        return True

    def restrictions(self, node: ir.Node, opset: int) -> Iterator[str]:
        """Each condition that the node breaks, other than on its op and types."""
        return iter(())

    def falls_back(self, node: ir.Node, opset: int) -> bool:
        """Whether a node that it takes runs on the CPU, not on the accelerator."""
        return False

    def load(self, model: Path | bytes, *, optimize: bool = True) -> Failure | None:
        """Has the real thing load a model, in a process of its own. Only if `can_load`."""
        raise NotImplementedError

    def unconverted(self, model: ir.Model, registry: Registry) -> list[tuple[ir.Node | None, str]]:
        """For a target that is reached through a converter: the nodes that it refuses, and why."""
        return []


def signature_of(node: ir.Node, inputs: Types | None = None, outputs: Types | None = None) -> Signature:
    inputs = [value and value.type for value in node.inputs] if inputs is None else inputs
    outputs = [value.type if value.name else None for value in node.outputs] if outputs is None else outputs
    return Signature(tuple(map(spelled, inputs)), tuple(map(spelled, outputs)))


def spelled(kind: Any) -> str | None:
    if kind is None:
        return None
    if isinstance(kind, ir.DataType):
        return f"tensor({kind.name.lower()})" if kind else None
    inner = spelled(kind.elem_type)
    if inner is None or isinstance(kind, ir.TensorType):
        return inner
    if isinstance(kind, ir.SparseTensorType):
        return f"sparse_{inner}"
    return f"{'seq' if isinstance(kind, ir.SequenceType) else 'optional'}({inner})"


def type_from(text: str) -> Any:
    """The reverse of `spelled`."""
    outer, _, inner = text[:-1].partition("(")
    if outer in ("seq", "optional"):
        return (ir.SequenceType if outer == "seq" else ir.OptionalType)(type_from(inner))
    return (ir.TensorType if outer == "tensor" else ir.SparseTensorType)(ir.DataType[inner.upper()])


def by_parameter(parameters: Sequence[Any], types: Sequence[str | None]) -> Iterator[tuple[Any, str]]:
    """Each known type with the schema's parameter for its place. The last parameter may be variadic."""
    for place, kind in enumerate(types):
        if kind is not None and parameters:
            yield parameters[min(place, len(parameters) - 1)], kind
