"""Runs onnx's shape inference on a model of any size, and writes what it finds onto the model's values."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.io.saving import skeleton

# onnx makes up such a name for each size that it cannot tell.
_INVENTED = "unk__"


def infer_shapes(model: ir.Model) -> None:
    """Adds the types and shapes that follow, in the graph and its bodies. A faulty node is passed over.

    It goes on past a custom op only if the op's schema is registered: see `ops.schemas.infer_shapes`.
    """
    proto = skeleton(model)
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        # Some faults stop even the lenient mode. They are the checker's to report.
        return
    _take_over(model.graph, inferred.graph)


@contextmanager
def shapes_restored(model: ir.Model) -> Iterator[None]:
    """Afterwards, inner values declare only what they declared before, so that a rewrite adds no value_info."""
    before = {
        (graph, value.name): (value.type, value.shape)
        for graph in scopes.graphs(model)
        for value in scopes.defined(graph)
    }
    yield
    for graph in scopes.graphs(model):
        for value in scopes.defined(graph):
            dtype, shape = before.get((graph, value.name), (None, None))
            if value.is_graph_input() or value.is_graph_output():
                keeps_inferred = graph is model.graph or (graph, value.name) not in before
                value.shape = value.shape if shape is None and keeps_inferred else shape
            elif not value.is_initializer():
                value.type, value.shape = dtype, shape


def _take_over(graph: ir.Graph, proto: onnx.GraphProto) -> None:
    found = {info.name: info.type for info in [*proto.input, *proto.value_info, *proto.output] if info.HasField("type")}
    for value in scopes.defined(graph):
        if value.name not in found or (value.is_initializer() and not value.is_graph_input()):
            continue
        try:
            kind = ir.serde.deserialize_type_proto_for_type(found[value.name])
            shape = ir.serde.deserialize_type_proto_for_shape(found[value.name])
        except (ir.serde.SerdeError, NotImplementedError):
            # onnx-ir has no type for maps.
            continue
        if kind is not None and kind.dtype:
            value.type = kind
        if shape is not None and value.type is not None and not (value.is_graph_input() and value.shape is not None):
            value.shape = ir.Shape([None if str(size).startswith(_INVENTED) else size for size in shape])
    for node, node_proto in zip(graph, proto.node, strict=True):
        inner = [body for attribute in node_proto.attribute for body in scopes.bodies_in(attribute)]
        for (_, body), body_proto in zip(scopes.bodies(node), inner, strict=False):
            _take_over(body, body_proto)
