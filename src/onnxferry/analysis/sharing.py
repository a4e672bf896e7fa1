"""Tells one tied weight from several parameters that an exporter stored once, because they were equal."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import chain

import onnx_ir as ir

from onnxferry.analysis.weights import is_dotted, is_uniform, role_of
from onnxferry.graph import scopes
from onnxferry.graph.constants import stored_tensor
from onnxferry.graph.editing import constant_nodes, put_at_source
from onnxferry.graph.exported_names import lbann_layer, module_classes
from onnxferry.graph.names import UniqueNames
from onnxferry.graph.op_families import SHAPE_READERS
from onnxferry.graph.origins import inherit_origin, merge_values, origins_of
from onnxferry.graph.tensors import FLOAT_TYPES
from onnxferry.training import ROLE, TRAINING, WeightRole

_Uses = list[tuple[ir.Node, int]]


def part_aliases(model: ir.Model, *, tables: bool = False) -> None:
    """An Identity from one parameter's name to another's becomes a constant. PyTorch's older exporter merges so.

    What training leaves alone stays one tensor, unless `tables` are to keep their own names too.
    """
    for node in scopes.nodes(model):
        if not is_alias(node) or (source := node.inputs[0]) is None or lbann_layer(node):
            continue
        alias, tensor = node.outputs[0], _unstated_tensor(source)
        if tensor is None or not is_dotted(source.name) or not is_dotted(alias.name):
            continue
        if tables or _changes_in_training(role_of(alias, tensor), alias.uses()):
            node.op_type, node.attributes["value"] = "Constant", ir.AttrTensor("value", _copy(tensor))
            node.resize_inputs(0)


def part_uniform_weights(model: ir.Model) -> None:
    """Each reader gets its own copy of a weight that is one number throughout, as biases are before training."""
    names = UniqueNames(scopes.taken_names(model), separator="_")
    for graph in scopes.graphs(model):
        made = (node.outputs[0] for node in graph if node.op_type == "Constant" and node.outputs)
        for value in [*graph.initializers.values(), *made]:
            tensor = _unstated_tensor(value)
            if tensor is None or tensor.dtype not in FLOAT_TYPES or len(readers := _readers(value)) < 2:
                continue
            if not _changes_in_training(role_of(value, tensor), chain(*readers)) or not is_uniform(tensor):
                continue
            for uses in readers[1:]:
                copy = ir.val(
                    names.fresh(str(value.name)), tensor.dtype, tensor.shape.numpy(), const_value=_copy(tensor)
                )
                copy.metadata_props.update(value.metadata_props)
                merge_values(copy, value)
                for node, place in uses:
                    node.replace_input_with(place, copy)
                if (source := value.producer()) is None:
                    graph.register_initializer(copy)
                else:
                    put_at_source(value, nodes := constant_nodes([copy]))
                    inherit_origin(nodes, source)


def is_alias(node: ir.Node) -> bool:
    return (node.domain, node.op_type, len(node.inputs), len(node.outputs)) == ("", "Identity", 1, 1) and (
        TRAINING not in node.meta
    )


def _unstated_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """None if the model's source has said what its weights are."""
    return None if ROLE in value.meta else stored_tensor(value)


def _readers(value: ir.Value) -> list[_Uses]:
    """The uses by each layer. The nth layers of all branches count as one."""
    places: defaultdict[ir.Graph | None, dict[Hashable, int]] = defaultdict(dict)
    readers: defaultdict[int, _Uses] = defaultdict(list)
    aliases = [value]
    for alias in aliases:
        for use in alias.uses():
            if is_alias(use.node):
                aliases += use.node.outputs
            elif use.node.op_type not in SHAPE_READERS:
                seen = places[use.node.graph]
                readers[seen.setdefault(owner(use.node), len(seen))].append(use)
    return list(readers.values())


def owner(node: ir.Node) -> Hashable:
    """Readers of a uniform weight share it if this is the same.

    So it is for nodes that were made of one node, for calls of one of PyTorch's own layers, and for LBANN's layers,
    which state what they share.
    """
    if lbann_layer(node):
        return None
    for name, kind in list(module_classes(node).items())[-1:]:
        if kind.startswith("torch.nn."):
            return name
    return origins_of(node) or node


def _changes_in_training(role: WeightRole, uses: Iterable[tuple[ir.Node, int]]) -> bool:
    """Running statistics do too."""
    return role == "parameter" or any(node.op_type == "BatchNormalization" and place > 2 for node, place in uses)


def _copy(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Another object, since converters tell weights apart by their tensors. Nothing is read."""
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()))
