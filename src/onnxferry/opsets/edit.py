"""The rewrite of one node for another opset. Nothing in the model changes until it is committed."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.types import Shape, dims
from onnxferry.errors import UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder, Operand
from onnxferry.graph.constants import constant_array
from onnxferry.graph.editing import constant_nodes, detach, put_after
from onnxferry.graph.origins import inherit_origin

# Before this opset a Constant could hold only floats.
_INTEGER_CONSTANTS = 9
_MOST_ELEMENTS = 4096


class NoEqualError(UnsupportedError):
    """The node has no equal in the other opset."""


class KnownValues(Protocol):
    def array(self, value: ir.Value | None) -> NDArray[Any] | None: ...


class Edit:
    """`draft` is what the node becomes. The nodes that `b` adds must be valid at `opset`, where the model ends.

    `infer` writes types and shapes onto the model. It is slow, so it is called only when a rule asks for one.
    """

    def __init__(self, node: ir.Node, opset: int, taken: set[str], infer: Callable[[], KnownValues | None]) -> None:
        self.node, self.opset, self.infer = node, opset, infer
        self.b = Builder(taken)
        self.b.prefix = f"{node.name}." if node.name else ""
        outputs = [ir.Value(name=value.name) for value in node.outputs]
        self.draft = ir.Node("", node.op_type, node.inputs, node.attributes.values(), outputs=outputs)
        self._followers: list[tuple[int, Callable[[ir.Value], ir.Value]]] = []

    def get(self, attribute: str, default: Any = None) -> Any:
        found = self.draft.attributes.get(attribute)
        return default if found is None else found.value

    def take(self, attribute: str, default: Any = None) -> Any:
        """Removes an attribute and returns its value."""
        found = self.draft.attributes.pop(attribute, None)
        return default if found is None else found.value

    def set(self, **attributes: Any) -> None:
        self.draft.attributes.update((made.name, made) for made in ir.convenience.convert_attributes(attributes))

    def has(self, place: int) -> bool:
        return place < len(self.draft.inputs) and self.draft.inputs[place] is not None

    def input(self, place: int) -> ir.Value:
        value = self.draft.inputs[place] if self.has(place) else None
        if value is None:
            raise NoEqualError(f"input {place} is missing.")
        return value

    def set_input(self, place: int, operand: Operand) -> None:
        if operand is not None and not isinstance(operand, ir.Value):
            operand = self.b.constant(operand, ir.DataType.INT64 if isinstance(operand, list) else None)
        self.draft.resize_inputs(max(place + 1, len(self.draft.inputs)))
        self.draft.replace_input_with(place, operand)
        while self.draft.inputs and self.draft.inputs[-1] is None:
            self.draft.resize_inputs(len(self.draft.inputs) - 1)

    def attribute_to_input(self, attribute: str, place: int, dtype: Any = np.int64, default: Any = None) -> None:
        if (value := self.take(attribute, default)) is not None and np.size(value):
            with np.errstate(over="ignore"):
                self.set_input(place, np.asarray(value, dtype))

    def take_constant(self, place: int, name: str) -> list[Any]:
        """Removes an input, and returns its elements. Empty if it is left out."""
        if not self.has(place):
            return []
        if (array := self.array(place)) is None:
            raise NoEqualError(f"its input {name} would have to be a constant.")
        self.set_input(place, None)
        return list(array.ravel().tolist())

    def array(self, place: int) -> NDArray[Any] | None:
        """The contents of an input, if they are known before the model runs."""
        array = constant_array(self.input(place), _MOST_ELEMENTS)
        if array is None and (known := self.infer()) is not None:
            return known.array(self.input(place))
        return array

    def dtype(self, place: int = 0) -> ir.DataType:
        self.infer()
        if not (dtype := self.input(place).dtype):
            raise NoEqualError(f"the type of input {place} is unknown.")
        return dtype

    def shape(self, place: int = 0) -> Shape | None:
        self.infer()
        return dims(self.input(place))

    def size(self, place: int, axis: int) -> int | None:
        shape = self.shape(place)
        size = shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None
        return size if isinstance(size, int) else None

    def rank(self, place: int = 0) -> int:
        if (shape := self.shape(place)) is None:
            raise NoEqualError(f"the rank of input {place} is unknown.")
        return len(shape)

    def wants(self, place: int) -> bool:
        """Whether anything reads this output."""
        return any(map(scopes.is_used, self.node.outputs[place : place + 1]))

    def follow(self, place: int, compute: Callable[[ir.Value], ir.Value]) -> None:
        """Has the readers of an output read what `compute` makes of it."""
        self._followers.append((place, compute))

    def changes_node(self) -> bool:
        return bool(self._followers) or _form(self.node) != _form(self.draft)

    def discard(self) -> None:
        self.draft.resize_inputs(0)
        detach(self.b.nodes)

    def commit(self) -> None:
        node, draft, graph = self.node, self.draft, self.node.graph
        assert graph is not None
        node.op_type = draft.op_type
        node.attributes.clear()
        node.attributes.update(draft.attributes)
        node.resize_inputs(len(draft.inputs))
        for place, value in enumerate(draft.inputs):
            node.replace_input_with(place, value)
        draft.resize_inputs(0)
        node.resize_outputs(len(draft.outputs))
        before = len(self.b.nodes)
        for place, compute in self._followers:
            self._redirect(node.outputs[place], compute)
        preceding = [*self._constant_nodes(), *self.b.nodes[:before]]
        graph.insert_before(node, preceding)
        inherit_origin([*preceding, *self.b.nodes[before:]], node)

    def _redirect(self, old: ir.Value, compute: Callable[[ir.Value], ir.Value]) -> None:
        first = len(self.b.nodes)
        new = compute(old)
        new.type, new.shape, old.type, old.shape = old.type, old.shape, None, None
        new.meta.update(old.meta)
        old.meta.clear()
        put_after(old, new, self.b.nodes[first:])

    def _constant_nodes(self) -> list[ir.Node]:
        """Nodes, since a function has no initializers."""
        b, casts = self.b, []
        for value in list(b.constants) if self.opset < _INTEGER_CONSTANTS else ():
            if value.dtype == ir.DataType.INT64 and value.const_value is not None:
                whole = b.Cast(value.const_value.numpy().astype(np.float64), to=int(ir.DataType.INT64))
                value.replace_all_uses_with(whole)
                casts.append(b.nodes.pop())
        return [*constant_nodes(b.constants), *casts]


def _form(node: ir.Node) -> tuple[object, ...]:
    return node.op_type, tuple(node.inputs), list(map(id, node.attributes.values()))
