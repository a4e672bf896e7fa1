"""Gives nodes other types, with a Cast wherever two types meet. The model's inputs and outputs keep theirs."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.types import type_name
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.editing import drop_unused_constants, put_after, put_at_source, return_copy, state_result_type
from onnxferry.graph.origins import inherit_origin
from onnxferry.rewrites.context import RewriteContext
from onnxferry.rewrites.type_plans import Plan, Slot, stays_changed


class Caster:
    """Gives values other types. Each is cast once, and a constant is converted when it is read."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        #: What holds a value in another type.
        self._stand_ins: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
        self._casts: list[ir.Node] = []

    def as_type(self, value: ir.Value | None, new: ir.DataType, reader: ir.Node) -> ir.Value:
        assert value is not None
        assert value.graph is not None
        if (value, new) not in self._stand_ins:
            if (tensor := constant_tensor(value)) is None:
                # Right where the value is defined, so that one cast serves every reader, in every iteration.
                put_at_source(value, [cast := self._cast(value, new, new, reader)])
                (made,) = cast.outputs
            else:
                name, shape = self._b.fresh_name(f"{value.name}.{type_name(new)}"), ir.Shape(tensor.shape.numpy())
                lazy = ir.LazyTensor(lambda: ir.Tensor(np.asarray(tensor.numpy(), new.numpy())), new, shape, name=name)
                made = ir.Value(name=name, type=ir.TensorType(new), shape=shape, const_value=lazy)
                value.graph.register_initializer(made)
            self._stand_ins[value, new] = made
        return self._stand_ins[value, new]

    def cast_back(self, value: ir.Value, computed: ir.DataType, wanted: ir.DataType, writer: ir.Node) -> ir.Value:
        """The value is now `computed`. A cast to `wanted` takes over its name and its readers."""
        cast = self._cast(value, wanted, computed, writer)
        put_after(value, cast.outputs[0], [cast])
        value.type = ir.TensorType(computed)
        return cast.outputs[0]

    def _cast(self, value: ir.Value, to: ir.DataType, new: ir.DataType, origin: ir.Node) -> ir.Node:
        self._b.restart(f"{value.name}.{type_name(new)}.")
        node = self._b.node("Cast", [value], {"to": int(to)})
        node.outputs[0].shape = value.shape
        inherit_origin([node], origin)
        self._casts.append(node)
        return node


class Retyper(Caster):
    """Carries out plans on an analysed model."""

    def __init__(self, context: RewriteContext, opset: int) -> None:
        super().__init__(context.builder())
        self._opset = opset
        self._old_names: dict[ir.Value, ir.Value] = {}

    def apply(self, plans: Mapping[ir.Node, Plan]) -> int:
        """Returns the number of casts added."""
        for node, plan in plans.items():
            for slot, new in plan.items():
                if slot.writes:
                    self._retype(node, slot, new)
            state_result_type(node, self._opset)
        for node, plan in plans.items():
            for slot, new in plan.items():
                if slot.kind == "input":
                    node.replace_input_with(slot.place, self.as_type(node.inputs[slot.place], new, node))
                elif slot.kind == "body output" and slot.body is not None:
                    self._return(node, slot.body, slot.place, new)
            if node.op_type == "Cast" and node.inputs[0] is not None and node.inputs[0].dtype == node.outputs[0].dtype:
                node.op_type = "Identity"
                node.attributes.clear()
        for cast in self._casts:
            if cast.graph is not None and not scopes.is_used(cast.outputs[0]):
                cast.graph.remove(cast, safe=True)
        drop_unused_constants(dict.fromkeys(slot.value for plan in plans.values() for slot in plan if not slot.writes))
        return sum(cast.graph is not None for cast in self._casts)

    def restore_names(self) -> None:
        """A value that is never cast back takes its name back. Call this once the declarations are restored."""
        for value, back in self._old_names.items():
            if (cast := back.producer()) is not None and cast.graph is None:
                value.name = back.name

    def _retype(self, node: ir.Node, slot: Slot, new: ir.DataType) -> None:
        self._old_names[slot.value] = back = self.cast_back(slot.value, new, slot.dtype, node)
        if stays_changed(node, slot.dtype, new):
            self._stand_ins[back, new] = slot.value

    def _return(self, owner: ir.Node, body: ir.Graph, place: int, new: ir.DataType) -> None:
        value = self.as_type(body.outputs[place], new, owner)
        if value.producer() is None or value.graph is not body or value.is_graph_output():
            return_copy(self._b, owner, body, place, value).shape = value.shape
        else:
            body.outputs[place] = value
