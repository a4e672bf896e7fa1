"""Keeps a tensor that is the same for every sample, such as an attention mask, at a batch size of one.

A runtime then computes it once, when it loads the model, and the layers that read it broadcast it.
"""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnxferry.lbann.model.network import Layer, Network, Tensor
from onnxferry.lbann.model.topology import values_read
from onnxferry.lbann.to_onnx.context import LayerContext

_SOURCES = frozenset({"constant", "weights_layer"})
# Layers whose nodes take a batch of one beside a whole batch.
_BROADCASTING = frozenset({"add", "subtract", "multiply", "divide", "sum", "weighted_sum", "hadamard", "matmul"})
# Layers of one parent whose nodes do not depend on the batch size.
_PER_SAMPLE = frozenset({"identity", "dropout", "reshape", "tessellate", "slice", "permute", "scale", "embedding"})


def broadcast_constants(
    c: LayerContext, nodes: list[ir.Node], layer_of: Mapping[ir.Node, Layer], whole: Collection[Tensor]
) -> bool:
    """The tensors in `whole` keep the batch size. Returns whether any node changed."""
    kept = {layer_of[node] for node in nodes if node in layer_of}
    single = _single_sample_layers([layer for layer in c.network.order if layer in kept], c.network, whole)
    for node in nodes:
        if (layer := layer_of.get(node)) is not None and layer.name in single:
            for place, value in enumerate(node.inputs):
                if value is c.batch_size:
                    node.replace_input_with(place, c.constant([1], ir.DataType.INT64))
            for result in node.outputs:
                if result.shape is not None:
                    result.shape = ir.Shape([1, *c.dims(result)])
    return bool(single)


def _single_sample_layers(layers: list[Layer], network: Network, whole: Collection[Tensor]) -> set[str]:
    uniform: set[str] = set()
    for layer in layers:
        passes_on = (layer.kind in _BROADCASTING or layer.kind in _PER_SAMPLE) and not layer.overwritten
        if layer.kind in _SOURCES or (passes_on and uniform.issuperset(layer.parents)):
            uniform.add(layer.name)
    if not uniform:
        return set()
    # A layer can do without the batch if each of its readers can too, or gets the batch from another parent.
    need_batch = {tensor.layer for tensor in whole}
    for layer in reversed(layers):
        if layer.name in uniform:
            takes_one = layer.name not in need_batch
        else:
            takes_one = layer.kind in _BROADCASTING and not layer.overwritten and not uniform.issuperset(layer.parents)
        if not takes_one:
            need_batch.update(tensor.layer for tensor in values_read(layer, network.layers))
    single: set[str] = set()
    for layer in layers:
        if layer.name in uniform and layer.name not in need_batch and single.issuperset(layer.parents):
            single.add(layer.name)
    return single
