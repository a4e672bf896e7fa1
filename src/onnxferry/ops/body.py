"""The builder that an op's body is written with. One body comes out right at every opset from 13 on."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxferry.analysis.nodes import Inferred, infer_node, input_contents
from onnxferry.analysis.types import TypeAndShape, dims, join_shapes, without_symbols
from onnxferry.analysis.values import is_plain_cast
from onnxferry.data import Array, storable
from onnxferry.graph.builder import Builder, Operand, with_named_inputs
from onnxferry.graph.built_sizes import BuiltSize
from onnxferry.graph.constants import constant_array, constant_tensor
from onnxferry.graph.diagnostics import FAIL_ONLY_WHEN_RUN
from onnxferry.graph.editing import detach
from onnxferry.graph.schemas import attribute_type, standard_schema, versions_of
from onnxferry.graph.tensors import ir_type, typed_attribute
from onnxferry.ops.definition import DeclaredDim, FormError, UnknownInputError
from onnxferry.ops.sizes import to_definition
from onnxferry.opsets.changes_from_14 import grid_sample_mode
from onnxferry.opsets.moving import means_the_same

OLDEST_OPSET = 13
# Scales are one number, or one a channel. Anything larger is a weight, and is not read.
_LARGEST_FOLDED = 4096


class NewerOpsetNeededError(Exception):
    """The body must be built again, for a model of at least this opset."""

    def __init__(self, opset: int) -> None:
        super().__init__(opset)
        self.opset = opset


class Body(Builder):
    """Builds standard nodes, as in `b.Mul(x, b.Sigmoid(x))`, each with the type and shape that follows.

    Give axes by keyword, as in `b.ReduceMean(x, axes=[-1])`: they become an attribute or an input, as the opset has
    it. An op, attribute or type that the model's opset lacks makes the model move to the first opset that has it.
    """

    def __init__(
        self, opset: int, taken_names: set[str] | None = None, shared: dict[Hashable, ir.Value] | None = None
    ) -> None:
        super().__init__(taken_names)
        #: The model's opset. Read it to use a newer op where there is one, without demanding it.
        self.opset = opset
        #: Values that the bodies in one model leave for each other.
        self.shared = {} if shared is None else shared
        self._contents: dict[ir.Value, Array] = {}

    def require(self, opset: int) -> None:
        """Demands at least this opset."""
        if self.opset < opset:
            raise NewerOpsetNeededError(opset)

    def node(
        self,
        op_type: str,
        operands: Sequence[Operand],
        attributes: dict[str, Any] | None = None,
        *,
        outputs: int = 1,
        domain: str = "",
    ) -> ir.Node:
        if domain:
            raise TypeError(f"a body holds standard ops only, not {domain}::{op_type}")
        given = {key: value for key, value in (attributes or {}).items() if value is not None}
        schema = self._schema(op_type)
        operands = list(operands)
        if op_type.startswith("Reduce") and "axes" in schema.attributes and len(operands) == 2:
            given["axes"] = operands.pop()
        if isinstance(given.get("axes"), ir.Value) and "axes" in schema.attributes:
            self.require(18)
        if op_type == "GridSample" and "mode" in given:
            given["mode"] = grid_sample_mode(given["mode"], self.opset)
        operands = with_named_inputs(schema, operands, given)
        converted = {key: _attribute(schema, key, value) for key, value in given.items()}
        node = super().node(op_type, operands, converted, outputs=outputs)
        self._infer(node)
        return node

    def outputs(self, op_type: str, count: int, *operands: Operand, **attributes: Any) -> Sequence[ir.Value]:
        """Adds a node with several outputs."""
        return self.node(op_type, operands, attributes, outputs=count).outputs

    def fold(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """A node with one output, or a constant in its place if the analysis can compute that output."""
        result = self.node(op_type, operands, attributes).outputs[0]
        if (array := self._contents.get(result)) is None or array.dtype == object:
            return result
        detach([self.nodes.pop()])
        return self.constant(array)

    def fold_cast(self, value: ir.Value, dtype: ir.DataType, largest: int | None = _LARGEST_FOLDED) -> ir.Value:
        """A Cast, or a constant in its place if the value is one of at most `largest` numbers."""
        is_numeric_change = value.dtype != dtype and ir.DataType.STRING not in (dtype, value.dtype)
        array = constant_array(value, largest) if is_numeric_change else None
        if array is None or not is_plain_cast(storable(array), dtype):
            return super().cast(value, dtype)
        return self.constant(array.astype(dtype.numpy()))

    def split(self, value: ir.Value, parts: int | Sequence[int], axis: int = 0) -> Sequence[ir.Value]:
        """Splits into this many equal parts, or into parts of these sizes."""
        if not isinstance(parts, int):
            return self.outputs("Split", len(parts), value, list(parts), axis=axis)
        return self.outputs("Split", parts, value, axis=axis, num_outputs=parts if self.opset >= 18 else None)

    def dtype(self, value: ir.Value) -> ir.DataType:
        if value.dtype is None:
            raise UnknownInputError(f"the type of {value.name!r} is unknown. Declare it in the model's value_info.")
        return value.dtype

    def shape(self, value: ir.Value) -> list[DeclaredDim] | None:
        """What is known of the shape. None if even the rank is unknown."""
        return known_shape(value)

    def rank(self, value: ir.Value) -> int:
        """The rank. The node is refused if that is unknown."""
        if value.shape is None:
            raise UnknownInputError(
                f"the rank of {value.name!r} is unknown. Declare its shape in the model's value_info."
            )
        return len(value.shape)

    def size(self, value: ir.Value, axis: int) -> int | None:
        """The size of an axis, if the model fixes it."""
        size = None if value.shape is None else value.shape[axis]
        return size if isinstance(size, int) else None

    def dim(self, value: ir.Value, axis: int) -> ir.Value:
        """The size of an axis, as an int64 tensor of shape [1]."""
        size = self.size(value, axis)
        if size is not None:
            return self.constant([size], ir.DataType.INT64)
        return self.op("Gather", self.op("Shape", value), [axis])

    def built_size(self, value: ir.Value, axis: int) -> BuiltSize | int:
        """The size of an axis, for the arithmetic of `graph.padding`."""
        size = self.size(value, axis)
        return BuiltSize(self.op, self.dim(value, axis)) if size is None else size

    def scalar(self, value: ir.Value) -> ir.Value:
        """A tensor of one element, without its axes."""
        return value if self.shape(value) == [] else self.fold("Reshape", value, [])

    def count_to(self, size: ir.Value | int) -> ir.Value:
        """0, 1, ... as int64, up to a number or an int64 tensor of one element."""
        return self.Range(np.int64(0), self.scalar(size) if isinstance(size, ir.Value) else size, 1)

    def precise(self, value: ir.Value) -> ir.Value:
        """A float of under 32 bits as float32, for a formula that is to be rounded only once."""
        dtype = self.dtype(value)
        return self.cast(value, ir.DataType.FLOAT) if dtype.is_floating_point() and dtype.bitwidth < 32 else value

    def ints(self, *parts: int | ir.Value) -> ir.Value:
        """Joins numbers and 1-D int64 tensors into one, as in `b.Reshape(x, b.ints(b.dim(x, 0), -1))`."""
        values = [part if isinstance(part, ir.Value) else self.constant([part], ir.DataType.INT64) for part in parts]
        arrays = [array for value in values if (array := constant_array(value)) is not None]
        if len(arrays) == len(values):
            return self.constant([item for array in arrays for item in array.ravel()], ir.DataType.INT64)
        return self.op("Concat", *values, axis=0)

    def is_constant(self, value: ir.Value | None) -> bool:
        return constant_tensor(value) is not None

    def value(self, value: ir.Value | None) -> Array | None:
        """Reads a constant; None for any other value. Read a weight only inside the function given to `weight`."""
        return constant_array(value)

    def weight(
        self,
        dtype: Any,
        shape: Sequence[int],
        compute: Callable[..., Array],
        *sources: ir.Value,
        key: Hashable = None,
    ) -> ir.Value:
        """A constant that is `compute(*arrays of the constant sources)`, computed each time that it is read.

        So the weights of a model are never all in memory. For a type of under 8 bits, `compute` returns either the
        elements, or as uint8 the bytes that ONNX packs them into. Nodes that give the same sources, type, shape and
        `key` (other than None) share one weight.
        """
        dtype = ir_type(dtype)
        identity = (key, dtype, tuple(shape), *sources)
        if key is not None and identity in self.shared:
            return self.shared[identity]
        tensors = [tensor for source in sources if (tensor := constant_tensor(source)) is not None]
        if len(tensors) < len(sources):
            raise FormError("its weights must be initializers or Constant nodes.")
        name = self.fresh_name(f"{sources[0].name}.rewritten" if sources else f"{self.prefix}weight")
        sizes = ir.Shape([int(size) for size in shape])

        def read() -> ir.TensorProtocol:
            array = np.asarray(compute(*(tensor.numpy() for tensor in tensors)))
            if (
                dtype.bitwidth < 8
                and array.dtype == np.uint8
                and array.size == math.ceil(math.prod(shape) * dtype.itemsize)
            ):
                return ir.PackedTensor(np.ascontiguousarray(array).ravel(), dtype, shape=sizes, name=name)
            return ir.Tensor(np.ascontiguousarray(array, dtype.numpy()).reshape(shape), dtype, name=name)

        lazy = ir.LazyTensor(read, dtype, sizes, cache=False, name=name)
        made = ir.Value(name=name, type=ir.TensorType(dtype), shape=sizes, const_value=lazy)
        self.constants.append(made)
        self.shared[identity] = made
        return made

    def branch(
        self, condition: ir.Value, then: Callable[[], Sequence[ir.Value]], otherwise: Callable[[], Sequence[ir.Value]]
    ) -> Sequence[ir.Value]:
        """An If. Each function builds its branch with this same builder and returns a list of values."""
        return self.if_node(condition, self.subgraph([], then), self.subgraph([], otherwise))

    def if_node(self, condition: ir.Value, then: ir.Graph, otherwise: ir.Graph) -> Sequence[ir.Value]:
        branches = {"then_branch": then, "else_branch": otherwise}
        results = Builder.node(self, "If", [condition], branches, outputs=len(then.outputs)).outputs
        for place, (first, second) in enumerate(zip(then.outputs, otherwise.outputs, strict=True)):
            shape = join_shapes(dims(first), dims(second))
            TypeAndShape(first.type, shape and without_symbols(shape)).apply(results[place])
        return results

    def loop(
        self, count: ir.Value | int, carried: Sequence[ir.Value], step: Callable[..., Sequence[ir.Value]]
    ) -> Sequence[ir.Value]:
        """A Loop of `count` iterations. `step(index, *carried)` builds one with this same builder.

        It returns the next carried values, which keep their ranks, then any values to stack over the iterations.
        """
        index, going = self.loop_counters()
        state = [self.body_input(x.type or ir.TensorType(self.dtype(x)), _rank_only(x.shape)) for x in carried]
        graph = self.subgraph([index, going, *state], lambda: [going, *step(index, *state)])
        trips = count if isinstance(count, ir.Value) else self.constant(count, ir.DataType.INT64)
        node = Builder.node(self, "Loop", [trips, np.True_, *carried], {"body": graph}, outputs=len(graph.outputs) - 1)
        return typed_by_loop_body(node.outputs, graph)

    def loop_counters(self) -> list[ir.Value]:
        """The first two inputs of a Loop's body."""
        return [self.body_input(ir.TensorType(dtype), ir.Shape([])) for dtype in (ir.DataType.INT64, ir.DataType.BOOL)]

    def body_input(self, kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> ir.Value:
        return ir.Value(name=self.fresh_name(f"{self.prefix}input"), type=kind, shape=shape)

    def subgraph(self, inputs: Sequence[ir.Value], build: Callable[[], Sequence[ir.Value]]) -> ir.Graph:
        """The nodes that `build` makes, with the values that it returns as outputs."""
        return self.add_outputs(ir.Graph(inputs, [], nodes=[], name=self.fresh_name(f"{self.prefix}body")), build)

    def add_outputs(self, graph: ir.Graph, build: Callable[[], Sequence[ir.Value]]) -> ir.Graph:
        """Goes on with a subgraph that has no outputs yet."""
        outer, self.nodes = self.nodes, []
        try:
            outputs = self.as_outputs(build())
            graph.extend(self.nodes)
            graph.outputs.extend(outputs)
        finally:
            self.nodes = outer
        return graph

    def as_outputs(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """Each as a value of its own, made by one of the builder's nodes: through an Identity, if it is not."""
        unclaimed, outputs = {value for node in self.nodes for value in node.outputs}, []
        for value in values:
            outputs.append(value if value in unclaimed else self.op("Identity", value))
            unclaimed.discard(value)
        return outputs

    def holds_at(self, opset: int) -> bool:
        """Whether the nodes so far are valid at an older opset, and mean the same there."""

        def holds(node: ir.Node) -> bool:
            schema = standard_schema(node.op_type, opset)
            changed = not means_the_same(node, self.opset, opset)
            if schema is None or changed or any(value is not None and value.type is None for value in node.inputs):
                return False
            # Shape inference does not see that a scale for each channel came later, nor does it look into bodies.
            unseen = node.op_type in ("QuantizeLinear", "DequantizeLinear", "If", "Loop", "Scan", "Constant")
            return not unseen and not self._inferred(node, opset).problems

        return all(map(holds, self.nodes))

    def _schema(self, op_type: str) -> onnx.defs.OpSchema:
        if (schema := standard_schema(op_type, self.opset)) is not None:
            return schema
        if versions := versions_of(op_type):
            raise NewerOpsetNeededError(versions[0])
        raise TypeError(f"{op_type} is not a standard op")

    def _infer(self, node: ir.Node) -> None:
        """Types and shapes the outputs. If only a later version of the op takes this node, demands that version."""
        if any(value is not None and value.type is None for value in node.inputs):
            return
        inferred = self._inferred(node, self.opset)
        if inferred.problems and inferred.problems[0].code not in FAIL_ONLY_WHEN_RUN:
            for opset in versions_of(node.op_type):
                if opset > self.opset and not self._inferred(node, opset).problems:
                    self.require(opset)
            raise FormError(f"its {node.op_type} node is invalid for these inputs: {inferred.problems[0].message}")
        for value, typing in zip(node.outputs, inferred.outputs, strict=False):
            typing.apply(value)
        self._contents.update(zip(node.outputs, inferred.contents, strict=False))

    def _inferred(self, node: ir.Node, opset: int) -> Inferred:
        return infer_node(node, opset, input_contents(node, self._contents))


def typed_by_loop_body(results: Sequence[ir.Value], body: ir.Graph) -> list[ir.Value]:
    """A Loop's results, with the types and shapes of what its body carries and stacks."""
    carried = body.inputs[2:]
    for result, inner in zip(results, carried, strict=False):
        result.type, result.shape = inner.type, inner.shape
    for rows, row in zip(results[len(carried) :], body.outputs[len(carried) + 1 :], strict=True):
        rows.type, rows.shape = row.type, None if row.shape is None else ir.Shape([None, *row.shape])
    return list(results)


def known_shape(value: ir.Value) -> list[DeclaredDim] | None:
    shape = dims(value)
    return None if shape is None else list(map(to_definition, shape))


def _attribute(schema: onnx.defs.OpSchema, name: str, value: Any) -> Any:
    if name == "to":
        # The builder reads it, to know the type of a Cast.
        return int(ir_type(value))
    if (declared := schema.attributes.get(name)) is None:
        return value
    given = ir_type(value) if isinstance(value, type | np.dtype) else value
    return typed_attribute(name, attribute_type(declared), given)


def _rank_only(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([None] * len(shape))
