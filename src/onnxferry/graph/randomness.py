"""Which nodes draw random numbers, so that two runs cannot be compared."""

import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_array

_DRAWING = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def is_random(node: ir.Node) -> bool:
    """Whether it draws random numbers. A Dropout does unless it is known not to be training."""
    if node.op_type == "Dropout" and any(node.inputs[2:]):
        training = constant_array(node.inputs[2], 1)
        return training is None or bool(training.any())
    return node.op_type in _DRAWING


def random_outputs(graph: ir.Graph) -> set[str]:
    """The outputs that depend on random numbers, in a sorted graph without function calls."""
    return scopes.outputs_following(graph, is_random)


def random_values(graph: ir.Graph) -> set[ir.Value]:
    """The same for all values. A body's inputs count if any result of its node does."""
    drawn = scopes.downstream(graph, (y for node in scopes.nodes(graph) if is_random(node) for y in node.outputs))
    holders = (node for node in scopes.nodes(graph) if not drawn.isdisjoint(node.outputs)) if drawn else ()
    received = [value for node in holders for _, body in scopes.bodies(node) for value in body.inputs]
    return scopes.downstream(graph, [*drawn, *received])
