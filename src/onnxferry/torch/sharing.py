"""Makes each weight one value of the graph, so that it becomes one parameter."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.sharing import is_alias, part_aliases, part_uniform_weights
from onnxferry.analysis.weights import is_dotted
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.editing import drop_unused, put_first
from onnxferry.graph.origins import inherit_origin, origins_of
from onnxferry.graph.tensors import FLOAT_TYPES, array_of
from onnxferry.training import ROLE

_ROWS_AT_ONCE = 64
_Weights = dict[ir.Value, ir.TensorProtocol]


def share_weights(model: ir.Model) -> None:
    """Joins a weight with its aliases and its copies. Only tensors that may be copies are read."""
    part_aliases(model, tables=True)
    for node in list(scopes.nodes(model)):
        if is_alias(node) and (source := node.inputs[0]) is not None and constant_tensor(source) is not None:
            _replace(node.outputs[0], source)
    _join_namesakes(model.graph)
    _tie_embeddings(model.graph)
    part_uniform_weights(model)


def _join_namesakes(root: ir.Graph) -> None:
    """Both branches of an If may hold a weight, and each call of a function has a copy of its constants."""
    by_name: defaultdict[Hashable, _Weights] = defaultdict(dict)
    for value, tensor in _weights(root).items():
        name = next((origin.source.name for origin in origins_of(value)[-1:] if origin.source is not None), value.name)
        by_name[name, tensor.dtype, tensor.shape.numpy()][value] = tensor
    for namesakes in (group for group in by_name.values() if len(group) > 1):
        firsts: dict[bytes, ir.Value] = {}
        for value, tensor in namesakes.items():
            if (first := firsts.setdefault(_digest(tensor), value)) is not value and _hoist(first, root):
                _replace(value, first)


def _tie_embeddings(root: ir.Graph) -> None:
    """Exporters store an output layer that is tied to an embedding as a transposed copy of it."""
    matrices = {value: tensor for value, tensor in _weights(root).items() if len(tensor.shape) == 2}
    tables, heads = (
        {value: tensor for value, tensor in matrices.items() if ROLE not in value.meta and _is_read_as(value, *use)}
        for use in (("Gather", 0), ("MatMul", 1))
    )
    shapes = {t.shape.numpy() for t in tables.values()} & {t.shape.numpy()[::-1] for t in heads.values()}
    by_digest = {_digest(tensor): value for value, tensor in tables.items() if tensor.shape.numpy() in shapes}
    for head, tensor in heads.items():
        table = by_digest.get(_digest(tensor, transposed=True)) if tensor.shape.numpy()[::-1] in shapes else None
        if table is not None and table is not head and _hoist(table, root):
            for node, place in list(head.uses()):
                node.prepend(transpose := ir.node("Transpose", [table], {"perm": [1, 0]}))
                inherit_origin([transpose], node)
                node.replace_input_with(place, transpose.outputs[0])


def _weights(root: ir.Graph) -> _Weights:
    tensors = ((value, constant_tensor(value)) for value in scopes.values(root) if not value.is_graph_output())
    return {
        value: tensor
        for value, tensor in tensors
        if tensor is not None and tensor.dtype in FLOAT_TYPES and (tensor.size > 1 or is_dotted(value.name))
    }


def _is_read_as(value: ir.Value, op_type: str, place: int) -> bool:
    return any((node.op_type, where) == (op_type, place) for node, where in value.uses())


def _digest(tensor: ir.TensorProtocol, *, transposed: bool = False) -> bytes:
    array = np.atleast_1d(array_of(tensor).T if transposed else array_of(tensor))
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    for start in range(0, len(array), _ROWS_AT_ONCE):
        digest.update(array[start : start + _ROWS_AT_ONCE].tobytes())
    return digest.digest()


def _hoist(value: ir.Value, root: ir.Graph) -> bool:
    """Moves a constant to where every node can read it, unless its name is taken there."""
    assert value.graph is not None
    if (node := value.producer()) is not None:
        value.graph.remove(node)
        put_first(root, [node])
    elif value.graph is not root:
        if value.name in root.initializers:
            return False
        root.register_initializer(value.graph.initializers.pop(str(value.name)))
    return True


def _replace(old: ir.Value, new: ir.Value) -> None:
    for node, place in list(old.uses()):
        node.replace_input_with(place, new)
    drop_unused([old])
