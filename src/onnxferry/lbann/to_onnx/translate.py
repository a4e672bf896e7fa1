"""Runs the converters over a network's layers, and names and marks the nodes that each one makes."""

from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from onnxferry import progress
from onnxferry.errors import OnnxferryError, counted
from onnxferry.lbann.model.network import Layer, Tensor
from onnxferry.lbann.model.topology import tensors_needed
from onnxferry.lbann.to_onnx import marks
from onnxferry.lbann.to_onnx.context import LayerContext
from onnxferry.lbann.to_onnx.layers import CONVERTERS
from onnxferry.lbann.to_onnx.registry import LayerType

# Gives the value that an input tensor has in the graph, and the graph's input behind it.
Feed = Callable[[LayerContext, Tensor], tuple[ir.Value, ir.Value]]


def plain_input(c: LayerContext, tensor: Tensor) -> tuple[ir.Value, ir.Value]:
    value = c.shaped(ir.Value(name=str(tensor), type=ir.TensorType(c.dtype)), c.shapes.of(tensor))
    return value, value


class Translation:
    """The nodes of the layers that were asked for, and why each of the others has none."""

    def __init__(
        self, context: LayerContext, layers: Collection[str], feed: Feed = plain_input, starts: Sequence[Tensor] = ()
    ) -> None:
        """The tensors in `starts` become inputs. The layers before them are converted for their shapes alone."""
        self.context = context
        self.inputs: dict[Tensor, ir.Value] = {}
        # The first error on the way to each tensor that could not be made.
        self.failures: dict[Tensor, OnnxferryError] = {}
        self.layer_of: dict[ir.Node, Layer] = {}
        self._feed = feed
        self._recorder = marks.MarkWriter(context.network)
        with progress.task("Converting layers", len(layers)) as advance:
            for layer in context.network.order:
                if layer.name in layers:
                    self._translate(layer)
                    for tensor in starts:
                        if tensor.layer == layer.name and layer.kind != "input":
                            self._start_at(tensor)
                    advance(1)

    def value(self, tensor: Tensor) -> ir.Value:
        if tensor in self.failures:
            raise self.failures[tensor]
        return self.context.values[tensor]

    def _translate(self, layer: Layer) -> None:
        c = self.context
        c.begin(layer)
        first = len(c.nodes)
        if layer.kind == "input":
            for tensor in layer.outputs():
                try:
                    if layer.parents:
                        c.mismatch(f"an input has no parents, but {layer.parents[0]!r} is given as one.")
                    value, self.inputs[tensor] = self._feed(c, tensor)
                    c.declare_shape(self.inputs[tensor])
                    if (field := c.shapes.fields[tensor]).isprintable():
                        self.inputs[tensor].metadata_props[marks.DATA_FIELD] = field
                    self._publish(tensor, value)
                except OnnxferryError as error:
                    self.failures[tensor] = error
        elif self.failures and (
            failed := [tensor for tensor in tensors_needed(layer, c.network.layers) if tensor in self.failures]
        ):
            self.failures.update(dict.fromkeys(layer.outputs(), self.failures[failed[0]]))
        else:
            try:
                self._convert(layer, CONVERTERS[layer.kind], first)
            except OnnxferryError as error:
                self.failures.update(dict.fromkeys(layer.outputs(), error))
        for node in c.nodes[first:]:
            props = node.metadata_props
            props[marks.KIND], props[marks.LAYOUT] = layer.kind, layer.data_layout
            self.layer_of[node] = layer

    def _start_at(self, tensor: Tensor) -> None:
        c = self.context
        # What was to be said of the layer no longer applies.
        c.remarks = [remark for remark in c.remarks if remark.layer is not c.layer]
        try:
            dims = c.shapes.of(tensor) if tensor in self.failures else c.dims(c.values[tensor])
            if c.shapes.given.get(tensor, dims) != dims:
                c.mismatch(f"its output has the shape {list(dims)}, but --input gives {list(c.shapes.given[tensor])}.")
            self.inputs[tensor] = c.shaped(ir.Value(type=ir.TensorType(c.dtype)), dims)
        except OnnxferryError as error:
            self.failures[tensor] = error
        else:
            self.failures.pop(tensor, None)
            self._publish(tensor, self.inputs[tensor])

    def _convert(self, layer: Layer, layer_type: LayerType, first: int) -> None:
        c = self.context
        operands = [c.values[tensor] for tensor in layer.inputs]
        for index, writer in layer.overwritten.items():
            if writer is None:
                c.refuse(
                    f"LBANN runs a layer in place on a piece of {layer.parents[index]!r} before this one reads it. "
                    "If LBANN ran with --no_inplace, add --no-inplace."
                )
            operands[index] = c.reshape(c.values[writer], c.dims(operands[index]))
        _fit_parents(c, layer_type, operands)
        operands = [x if x.dtype == c.dtype else c.shaped(c.cast(x, c.dtype), c.dims(x)) for x in operands]
        converted = layer_type.convert(c, layer.params, *operands)
        results = [converted] if isinstance(converted, ir.Value) else list(converted)
        if c.parameter_count and len(layer.weights) > c.parameter_count and layer.kind in _STRICT_ABOUT_WEIGHTS:
            c.mismatch(f"it lists {len(layer.weights)} weights, but takes {c.parameter_count}.")
        made = {node.outputs[0] for node in c.nodes[first:]}
        for tensor, result in zip(layer.outputs(), results, strict=True):
            if not c.has_dims(result):
                c.shaped(result, c.dims(operands[0]))
            if layer_type.hint == "shape" and layer.hint is not None:
                c.main_node = c.main_node or result.producer() if result in made else None
                result = c.like_hint(result)
                made.update(node.outputs[0] for node in c.nodes[first:])
            if result not in made:
                result = c.shaped(c.Identity(result), c.dims(result))
            made.discard(result)
            c.main_node = c.main_node or result.producer()
            self._publish(tensor, result)
        assert c.main_node is not None
        c.main_node.name = layer.name
        self._recorder.record(layer, c.main_node.metadata_props)

    def _publish(self, tensor: Tensor, value: ir.Value) -> None:
        value.name = str(tensor)
        self.context.declare_shape(value)
        self.context.values[tensor] = value


# With more weights than it takes, such a layer must have had other settings than the ones that were read.
_STRICT_ABOUT_WEIGHTS = frozenset({"layer_norm", "batch_normalization", "gru"})


def _fit_parents(c: LayerContext, layer_type: LayerType, operands: list[ir.Value]) -> None:
    wanted = layer_type.parents
    if len(operands) != wanted and (wanted is not None or not operands):
        count = "at least 1 parent" if wanted is None else counted(wanted, "parent")
        found = f"{len(operands)} ({', '.join(c.layer.parents)})" if operands else "none"
        twice = " A parent that is named twice counts once: put an identity between." if wanted == 2 else ""
        c.mismatch(f"it needs {count}, but has {found}.{twice if len(operands) == 1 else ''}")
    if layer_type.same_shapes and len(operands) > 1:
        if c.layer.is_operator:
            # An operator layer pairs entries by position, whatever the shapes.
            c.expect(len({c.size(operand) for operand in operands}) == 1, "parents of one shape")
            operands[1:] = [c.reshape(operand, c.dims(operands[0])) for operand in operands[1:]]
        c.expect(len({c.dims(operand) for operand in operands}) == 1, "parents of one shape")
