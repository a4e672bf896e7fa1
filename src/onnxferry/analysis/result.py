"""What an analysis finds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.errors import OnnxferryError
from onnxferry.graph.constants import constant_array

#: Contents are followed for tensors of up to this many elements.
SMALL = 256
#: A size, the name of a size, or None.
Dim = int | str | None


class TypeAndShape(NamedTuple):
    """A value's type, and the shape of the tensor in it. Either may be unknown."""

    type: Any = None
    shape: tuple[Dim, ...] | None = None

    @staticmethod
    def of(value: ir.Value | None) -> "TypeAndShape":
        if value is None:
            return TypeAndShape()
        known = value.type is not None and (isinstance(innermost(value.type), ir.OpaqueType) or bool(value.dtype))
        return TypeAndShape(value.type if known else None, dims(value))

    def apply(self, value: ir.Value) -> None:
        value.type, value.shape = self.type, None if self.shape is None else ir.Shape(self.shape)

    def __str__(self) -> str:
        return type_name(self.type) + ("" if self.shape is None else shape_text(self.shape))


class Problem(NamedTuple):
    #: The code of the rule that reports it.
    code: str
    message: str


@dataclass
class Analysis:
    """A function is analysed for each call, on a copy of its nodes. Those copies appear here too."""

    #: Every node that was analysed, each after those that it reads from, with the version of its domain.
    opsets: dict[ir.Node, int | None] = field(default_factory=dict)
    problems: dict[ir.Node, list[Problem]] = field(default_factory=dict)
    #: What the model declared, before the analysis wrote its own findings onto the values.
    declared: dict[ir.Value, TypeAndShape] = field(default_factory=dict)
    #: What follows for the values whose declarations it contradicts.
    conflicts: dict[ir.Value, TypeAndShape] = field(default_factory=dict)
    #: The elements of small integer and boolean tensors, each a `Dim`.
    contents: dict[ir.Value, NDArray[np.object_]] = field(default_factory=dict)
    #: For the copy of a function's node: the node itself, and the call.
    origins: dict[ir.Node, tuple[ir.Node, ir.Node]] = field(default_factory=dict)
    #: The nodes in branches that no input can reach, each with the If that rules it out.
    dead: dict[ir.Node, ir.Node] = field(default_factory=dict)
    #: The carried inputs of Loop bodies that are seen to change their shape.
    reshaped: set[ir.Value] = field(default_factory=set)

    def note(self, node: ir.Node, code: str, message: str) -> None:
        self.problems.setdefault(node, []).append(Problem(code, message))

    def original(self, node: ir.Node) -> ir.Node:
        return self.origins[node][0] if node in self.origins else node

    def array(self, value: ir.Value | None) -> NDArray[Any] | None:
        """The contents of a small tensor that is a constant, or follows from constants and fixed sizes."""
        if value is None or not isinstance(value.type, ir.TensorType):
            return None
        if (known := self.contents.get(value)) is not None:
            return known.astype(value.type.dtype.numpy()) if all(isinstance(item, int) for item in known.flat) else None
        try:
            return constant_array(value, SMALL)
        except (OnnxferryError, ValueError, TypeError, AssertionError):
            # Broken data is a fault of its own.
            return None

    def scalar(self, value: ir.Value | None) -> Any:
        array = self.array(value)
        return None if array is None or array.size != 1 else array.item()

    def counts_trips(self, loop: ir.Node) -> bool:
        """Whether nothing but its trip count ends a Loop."""
        body = loop.attributes["body"].as_graph()
        going: ir.Value | None = body.outputs[0]
        for node in reversed(body):
            if node.op_type == "Identity" and node.inputs and going in node.outputs:
                going = node.inputs[0]
        starts = len(loop.inputs) < 2 or loop.inputs[1] is None or self.scalar(loop.inputs[1])
        return bool(loop.inputs[0] is not None and starts and (going is body.inputs[1] or self.scalar(going)))


def dims(value: ir.Value | None) -> tuple[Dim, ...] | None:
    """Exporters write an unknown size as -1 or "?" too."""
    if value is None or value.shape is None:
        return None
    sizes = (size if isinstance(size, int) else size.value for size in value.shape)
    return tuple(None if size in ("", "?") or (isinstance(size, int) and size < 0) else size for size in sizes)


def differ(first: Dim, second: Dim) -> bool:
    return isinstance(first, int) and isinstance(second, int) and first != second


def contradict(first: tuple[Dim, ...] | None, second: tuple[Dim, ...] | None) -> bool:
    return first is not None and second is not None and (len(first) != len(second) or any(map(differ, first, second)))


def join_shapes(first: tuple[Dim, ...] | None, second: tuple[Dim, ...] | None) -> tuple[Dim, ...] | None:
    """What holds for a tensor that has one shape or the other."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def innermost(kind: Any) -> Any:
    while isinstance(kind, ir.SequenceType | ir.OptionalType):
        kind = kind.elem_type
    return kind


def type_string(kind: Any) -> str | None:
    """An element type or a type as schemas spell it, such as `seq(tensor(float))`. None if unknown, and for a map."""
    if kind is None or isinstance(kind, ir.OpaqueType):
        return None
    if isinstance(kind, ir.DataType):
        return f"tensor({kind.name.lower()})" if kind else None
    inner = type_string(kind.elem_type)
    if inner is None or isinstance(kind, ir.TensorType):
        return inner
    if isinstance(kind, ir.SparseTensorType):
        return f"sparse_{inner}"
    return f"{'seq' if isinstance(kind, ir.SequenceType) else 'optional'}({inner})"


def type_from(text: str) -> Any:
    """The reverse of `type_string`."""
    outer, _, inner = text[:-1].partition("(")
    if outer in ("seq", "optional"):
        return (ir.SequenceType if outer == "seq" else ir.OptionalType)(type_from(inner))
    return (ir.TensorType if outer == "tensor" else ir.SparseTensorType)(ir.DataType[inner.upper()])


def type_name(kind: Any) -> str:
    """A type, or its spelling, as messages have it: `float64`, `sequence of int32`."""
    outer, _, inner = (kind if isinstance(kind, str) else type_string(kind) or "tensor(?)")[:-1].partition("(")
    if outer == "tensor":
        return {"float": "float32", "double": "float64"}.get(inner, inner)
    return {"seq": f"sequence of {type_name(inner)}", "optional": f"optional {type_name(inner)}"}.get(outer, outer)


def shape_text(shape: Any) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
