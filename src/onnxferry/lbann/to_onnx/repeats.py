"""Leaves out the operator layers that repeat an earlier one, whose shape inference would only be done again."""

import onnx_ir as ir

from onnxferry.graph.copying import Copier
from onnxferry.lbann.model.network import Layer
from onnxferry.lbann.to_onnx.assemble import Assembly
from onnxferry.lbann.to_onnx.context import BATCH
from onnxferry.lbann.to_onnx.translate import Translation

# With fewer, inference on the whole model takes no time worth saving.
MANY_REPEATS = 1000


def without_repeats(translation: Translation, assembly: Assembly) -> ir.Model | None:
    """A model that passes shape inference only if the whole does, since it declares each layer's output."""
    repeats = _repeats(translation, assembly.layers)
    if len(repeats) < MANY_REPEATS:
        return None
    c, whole, copier = translation.context, assembly.model.graph, Copier()
    nodes = copier.nodes(node for node in whole if translation.layer_of.get(node) not in repeats)
    inputs, initializers = [], []
    for value, copy in copier.values.items():
        assert copy is not None
        node = value.producer()
        layer = translation.layer_of.get(node) if node else None
        if layer is not None and layer.is_operator and value is c.values[layer.outputs()[0]]:
            copy.type = ir.TensorType(ir.DataType.from_numpy(layer.dtype or c.default_dtype))
            copy.shape = ir.Shape([BATCH, *c.dims(value)])
        if value.is_initializer():
            initializers.append(copy)
        elif copy.producer() is None:
            inputs.append(copy)
    outputs = [copy for value in whole.outputs if (copy := copier.values.get(value)) and copy.producer()]
    imports = dict(whole.opset_imports)
    graph = ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, opset_imports=imports, name=whole.name)
    return ir.Model(graph, ir_version=assembly.model.ir_version)


def _repeats(translation: Translation, layers: list[Layer]) -> set[Layer]:
    """An operator's nodes depend on nothing but its form. Equal parameters, and equal types, are one object."""
    c, by_name, forms, repeats = translation.context, translation.context.network.layers, set(), set()
    for layer in layers:
        if layer.is_operator and layer.hint is None and not layer.overwritten:
            form: tuple[object, ...] = layer.kind, id(layer.params), layer.pinned_to_cpu, id(layer.dtype)
            for tensor in layer.inputs:
                form += id(by_name[tensor.layer].dtype), c.dims(c.values[tensor])
            if form in forms:
                repeats.add(layer)
            forms.add(form)
    return repeats
