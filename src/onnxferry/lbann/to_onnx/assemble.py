"""Makes an ONNX model of the part of a translation that its outputs need."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxferry.graph.cutting import upstream
from onnxferry.graph.editing import detach
from onnxferry.graph.ir_versions import NODE_METADATA
from onnxferry.lbann.model.network import Layer, Tensor
from onnxferry.lbann.to_onnx import marks
from onnxferry.lbann.to_onnx.broadcasting import broadcast_constants
from onnxferry.lbann.to_onnx.context import BATCH, LayerContext
from onnxferry.lbann.to_onnx.gelu import reorder_gelus
from onnxferry.lbann.to_onnx.layers import custom
from onnxferry.lbann.to_onnx.parameters import LayerParameter, WeightSource
from onnxferry.lbann.to_onnx.products import multiply_by_weights
from onnxferry.lbann.to_onnx.reshapes import skip_reshapes
from onnxferry.lbann.to_onnx.translate import Translation
from onnxferry.version import __version__

logger = logging.getLogger(__name__)

# The oldest opset in which Softmax works along one axis. No op that is used changes its signature up to 17.
BASE_OPSET = 13
_NEWER_OPS = {"ScatterElements": 16, "LayerNormalization": 17, "DFT": 17}
IR_VERSION = NODE_METADATA
# The nodes that make each later form of shared weights.
_Aliases = dict[ir.Value | None, list[ir.Node]]


@dataclass(frozen=True)
class Assembly:
    model: ir.Model
    # In the order of execution.
    layers: list[Layer]
    inputs: dict[Tensor, ir.Value]
    # One for each tensor of weights in the graph.
    parameters: list[LayerParameter]
    # The input that is there only to give the batch size, if any.
    batch_input: ir.Value | None


def assemble(
    translation: Translation,
    outputs: Sequence[Tensor],
    weights: WeightSource | None,
    fed: Mapping[Tensor, ir.Value] | None = None,
) -> Assembly:
    """Without `weights`, parameters become inputs. The values in `fed` become inputs in place of their nodes."""
    c = translation.context
    results = [translation.value(tensor) for tensor in outputs]
    candidates = {tensor: translation.inputs[tensor] for tensor in c.shapes.fields if tensor in translation.inputs}
    candidates |= translation.inputs
    for tensor, value in (fed or {}).items():
        candidates[tensor] = c.shaped(ir.Value(name=value.name, type=value.type, shape=value.shape), c.dims(value))
        value.replace_all_uses_with(candidates[tensor])
    nodes, used = _live_nodes(c.nodes, results)
    changes = [
        skip_reshapes(c, nodes, translation.layer_of, set(results)),
        broadcast_constants(c, nodes, translation.layer_of, {*outputs, *candidates}),
        reorder_gelus(c, nodes, translation.layer_of, set(results)),
        weights is not None and multiply_by_weights(c, nodes, translation.layer_of, set(results)),
    ]
    if any(changes):
        nodes, used = _live_nodes(nodes, results)
    inputs = {tensor: value for tensor, value in candidates.items() if value in used}
    extra_inputs, batch_input = [], None
    if c.batch_size in used:
        if not inputs and candidates:
            tensor, batch_input = next(iter(candidates.items()))
            inputs = {tensor: batch_input}
        if inputs:
            nodes[:0] = _batch_size_nodes(translation, next(iter(inputs.values())), used)
        else:
            c.batch_size.shape = ir.Shape([1])
            extra_inputs = [batch_input := c.batch_size]
    parameters, aliases = _distinct(c, [parameter for parameter in c.parameters if parameter.value in used])
    used.update(value for chain in aliases.values() for node in chain for value in node.inputs)
    _check_shared_sizes(parameters, strict=weights is not None)
    initializers = [value for value in c.constants if value in used]
    for parameter in parameters:
        if weights is None:
            extra_inputs.append(parameter.value)
        else:
            parameter.value.const_value = weights.tensor(parameter)
            initializers.append(parameter.value)
    ops = {(node.domain, node.op_type) for node in nodes}
    opsets = {"": max((_NEWER_OPS.get(op_type, BASE_OPSET) for _, op_type in ops), default=BASE_OPSET)}
    if any(domain == custom.DOMAIN for domain, _ in ops):
        opsets[custom.DOMAIN] = 1
    _declare_few_types(nodes, translation, results)
    graph = ir.Graph(
        [*inputs.values(), *extra_inputs],
        results,
        nodes=[each for node in nodes for each in (*_first_read_by(node, aliases), node)] if aliases else nodes,
        initializers=initializers,
        opset_imports=opsets,
        name=re.sub(r"\W", "_", c.network.name) or "model",
    )
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="onnxferry", producer_version=__version__)
    kept: set[Layer | None] = {c.network.layers[tensor.layer] for tensor in inputs}
    kept -= {c.network.layers[tensor.layer] for tensor in translation.inputs if tensor not in c.shapes.fields}
    kept.update((translation.layer_of.get(node) for node in nodes), (parameter.layer for parameter in parameters))
    return Assembly(model, [layer for layer in c.network.order if layer in kept], inputs, parameters, batch_input)


def _live_nodes(nodes: list[ir.Node], results: list[ir.Value]) -> tuple[list[ir.Node], set[ir.Value | None]]:
    needed, _ = upstream(results)
    detach(node for node in nodes if node not in needed)
    live = [node for node in nodes if node in needed]
    return live, {*results, *(value for node in live for value in node.inputs)}


def _batch_size_nodes(translation: Translation, source: ir.Value, used: set[ir.Value | None]) -> list[ir.Node]:
    c = translation.context
    c.prefix = "batch_size."
    first = len(c.nodes)
    c.batch_size.replace_all_uses_with(c.Gather(c.Shape(source), [0]))
    nodes = c.nodes[first:]
    used.update(value for node in nodes for value in node.inputs)
    return nodes


def _distinct(c: LayerContext, parameters: list[LayerParameter]) -> tuple[list[LayerParameter], _Aliases]:
    """Weights that layers share are stored once. Nodes give them the later layers' names and forms."""
    first_use: dict[object, LayerParameter] = {}
    aliases: _Aliases = {}
    for parameter in parameters:
        first = first_use.setdefault((parameter.names[0], parameter.height, parameter.width), parameter)
        if first is parameter:
            continue
        is_same_form = (first.shape, first.column_major) == (parameter.shape, parameter.column_major)
        if is_same_form and all(node.op_type == "MatMul" for node in parameter.value.consumers()):
            # Quantizers do not look through an Identity.
            parameter.value.replace_all_uses_with(first.value)
        else:
            layer, value = parameter.layer, first.value
            c.prefix, start = f"{parameter.value.name}.", len(c.nodes)
            shape = first.shape
            if first.column_major != parameter.column_major and min(first.height, first.width) > 1:
                stored = (first.width, first.height) if first.column_major else (first.height, first.width)
                value, shape = c.Transpose(value if shape == stored else c.Reshape(value, stored)), stored[::-1]
            if shape != parameter.shape:
                value = c.Reshape(value, parameter.shape)
            last = ir.Node("", "Identity", [value], outputs=[parameter.value], name=parameter.value.name)
            for node in (*c.nodes[start:], last):
                node.name = f"{node.name} (shared)"
                node.metadata_props.update({marks.KIND: layer.kind, marks.LAYOUT: layer.data_layout})
            aliases[parameter.value] = [*c.nodes[start:], last]
    return list(first_use.values()), aliases


def _first_read_by(node: ir.Node, aliases: _Aliases) -> list[ir.Node]:
    """Takes out the nodes that this one needs. Placed late, they leave the weights to the first layer that has them."""
    return [each for value in node.inputs for each in aliases.pop(value, [])]


def _check_shared_sizes(parameters: list[LayerParameter], *, strict: bool) -> None:
    """LBANN sets such a model up and fails only when it runs, so its structure alone can still be converted."""
    first_use: dict[str, LayerParameter] = {}
    for parameter in parameters:
        other = first_use.setdefault(parameter.names[0], parameter)
        if (other.height, other.width) != (parameter.height, parameter.width):
            error = parameter.layer.error(
                f"shape mismatch: it needs the weights {parameter.names[0]!r} as {parameter.height} x "
                f"{parameter.width}, but {other.layer.name!r} shares them as {other.height} x {other.width}."
            )
            if strict:
                raise error
            logger.warning(str(error))


def _declare_few_types(nodes: list[ir.Node], translation: Translation, results: list[ir.Value]) -> None:
    """Inference restores at once what is inside a layer or comes from an operator, so the file leaves it out.

    It leaves out the batch's name too. ONNX Runtime sets a buffer aside for each shape that it knows in full, where it
    would otherwise reuse one that is still in the cache.
    """
    outputs = set(results)
    for node in nodes:
        layer = translation.layer_of.get(node)
        for value in node.outputs:
            if value.shape is None or (layer is not None and layer.is_operator and value not in outputs):
                value.type = value.shape = None
            elif value.shape[:1] == (BATCH,) and value not in outputs and not node.domain:
                value.shape = ir.Shape([None, *value.shape[1:]])
