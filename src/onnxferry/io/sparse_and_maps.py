"""What onnx-ir cannot hold: a sparse constant is made dense, and a map's type travels as an opaque one."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from onnxferry.errors import UnsupportedError
from onnxferry.graph.scopes import graphs_in_proto

_MAP_DOMAIN = "onnxferry.map"
#: Made dense, all sparse constants together may take this many bytes, and this many more for each byte in the file.
MOST_DENSE_BYTES, MOST_GROWTH = 2**27, 100


def with_stand_ins(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself if it needs none, else a copy that has them. ValueError for a malformed sparse tensor."""
    if not any(_needs_stand_ins(graph) for graph in graphs_in_proto(proto)):
        return proto
    _check_dense_size(proto)
    model = onnx.ModelProto()
    model.CopyFrom(proto)
    for info in [*model.graph.input, *model.graph.output]:
        if (leaf := _leaf(info.type)).HasField("map_type"):
            leaf.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=_MAP_DOMAIN, name=leaf.SerializeToString().hex()))
    for graph in graphs_in_proto(model):
        for info in _infos(graph):
            if _leaf(info.type).HasField("map_type"):
                info.ClearField("type")
        if isinstance(graph, onnx.GraphProto):
            graph.initializer.extend(map(_dense, graph.sparse_initializer))
            del graph.sparse_initializer[:]
        for attribute in _sparse_values(graph):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    return model


def restore_maps(proto: onnx.ModelProto) -> None:
    for info in [*proto.graph.input, *proto.graph.output]:
        if (leaf := _leaf(info.type)).opaque_type.domain == _MAP_DOMAIN:
            leaf.ParseFromString(bytes.fromhex(leaf.opaque_type.name))


def is_map(kind: object) -> bool:
    return isinstance(kind, ir.OpaqueType) and kind.domain == _MAP_DOMAIN


def _needs_stand_ins(graph: Any) -> bool:
    has_maps = any(_leaf(info.type).HasField("map_type") for info in _infos(graph))
    return has_maps or bool(getattr(graph, "sparse_initializer", ())) or bool(_sparse_values(graph))


def _infos(graph: Any) -> Iterable[onnx.ValueInfoProto]:
    return [*graph.input, *graph.output, *graph.value_info] if isinstance(graph, onnx.GraphProto) else graph.value_info


def _sparse_values(graph: Any) -> list[onnx.AttributeProto]:
    constants = (node for node in graph.node if node.op_type == "Constant")
    return [attribute for node in constants for attribute in node.attribute if attribute.name == "sparse_value"]


def _leaf(kind: onnx.TypeProto) -> onnx.TypeProto:
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
    return kind


def _check_dense_size(model: onnx.ModelProto) -> None:
    dense = stored = 0
    for graph in graphs_in_proto(model):
        constants = (attribute.sparse_tensor for attribute in _sparse_values(graph))
        for sparse in [*getattr(graph, "sparse_initializer", ()), *constants]:
            itemsize = onnx.helper.tensor_dtype_to_np_dtype(sparse.values.data_type).itemsize
            dense += abs(math.prod(sparse.dims)) * itemsize
            stored += sparse.values.ByteSize() + sparse.indices.ByteSize()
    if dense > (limit := MOST_DENSE_BYTES + MOST_GROWTH * stored):
        raise UnsupportedError(
            f"its sparse constants would take {dense:,} bytes in all when made dense, and the limit on constants is "
            f"{limit:,} for this file. Save the model with dense weights."
        )


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    if sparse.values.external_data or sparse.indices.external_data:
        raise UnsupportedError(f"the sparse tensor {name!r} has external data. Save the model with dense weights.")
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.full(shape, "" if values.dtype == object else 0, values.dtype)
    grid = shape if indices.ndim == 2 else (dense.size,)
    dense.flat[np.ravel_multi_index(tuple(indices.reshape(len(values), len(grid)).T), grid)] = values
    return numpy_helper.from_array(dense, name)
