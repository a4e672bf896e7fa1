"""Keeps the shapes that a model declares apart from those that follow from its inputs."""

import onnx_ir as ir

from onnxferry.graph import scopes

_DECLARED = "onnxferry.declared_shape"


def set_declared_shapes_aside(model: ir.Model) -> None:
    """Exporters leave stale shapes behind, which runtimes overlook. Nothing may be computed from those."""
    for value in scopes.values(model):
        if not value.is_initializer() and not (value.is_graph_input() and value.graph is model.graph):
            value.meta[_DECLARED], value.shape = value.shape, None


def declared_shape(value: ir.Value | None) -> ir.Shape | None:
    """The shape that is inferred, or else the one that the model declares."""
    if value is None:
        return None
    return value.meta.get(_DECLARED) if value.shape is None else value.shape
