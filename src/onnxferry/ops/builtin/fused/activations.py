"""The activations that a fused op can end with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import one_of, sigmoid
from onnxferry.ops.definition import Node


@dataclass(frozen=True)
class Activation:
    #: Takes an array, then the parameters.
    compute: Callable[..., Array]
    parameters: Sequence[str] = ()
    #: Takes a builder, a value, then the parameters. None if a standard op has this name and these attributes.
    build: Callable[..., ir.Value] | None = None


ACTIVATIONS = {
    "Relu": Activation(lambda x: np.maximum(x, 0)),
    "Tanh": Activation(np.tanh),
    "Sigmoid": Activation(sigmoid),
    "Softplus": Activation(lambda x: np.logaddexp(0, x)),
    "Softsign": Activation(lambda x: x / (1 + abs(x))),
    "LeakyRelu": Activation(lambda x, alpha: np.where(x < 0, alpha * x, x), ["alpha"]),
    "ThresholdedRelu": Activation(lambda x, alpha: np.where(x > alpha, x, 0), ["alpha"]),
    "Elu": Activation(lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), ["alpha"]),
    "Selu": Activation(lambda x, alpha, gamma: gamma * np.where(x < 0, alpha * np.expm1(x), x), ["alpha", "gamma"]),
    "HardSigmoid": Activation(lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), ["alpha", "beta"]),
    "HardSwish": Activation(
        lambda x: x * np.clip(x / 6 + 0.5, 0, 1), [], lambda b, x: b.Mul(x, b.HardSigmoid(x, alpha=1 / 6, beta=0.5))
    ),
    "Clip": Activation(np.clip, ["min", "max"], lambda b, x, low, high: b.Clip(x, low, high)),
    "ScaledTanh": Activation(
        lambda x, alpha, beta: alpha * np.tanh(beta * x),
        ["alpha", "beta"],
        lambda b, x, alpha, beta: b.Mul(b.Tanh(b.Mul(x, beta)), alpha),
    ),
    "ParametricSoftplus": Activation(
        lambda x, alpha, beta: alpha * np.logaddexp(0, beta * x),
        ["alpha", "beta"],
        lambda b, x, alpha, beta: b.Mul(b.Softplus(b.Mul(x, beta)), alpha),
    ),
}
AFFINE = Activation(
    lambda x, alpha, beta: alpha * x + beta, ["alpha", "beta"], lambda b, x, alpha, beta: b.Add(b.Mul(x, alpha), beta)
)


def activate(b: Body, node: Node, x: ir.Value) -> ir.Value:
    if not node["activation"]:
        return x
    return build_activation(b, node["activation"], x, _chosen(node)[1])


def build_activation(b: Body, name: str, x: ir.Value, parameters: Sequence[float]) -> ir.Value:
    activation = ACTIVATIONS[name]
    if activation.build is None:
        return b.op(name, x, **dict(zip(activation.parameters, parameters, strict=True)))
    return activation.build(b, x, *parameters)


def activate_array(node: Node, x: Array) -> Array:
    if not node["activation"]:
        return x
    activation, parameters = _chosen(node)
    return activation.compute(x, *parameters)


def _chosen(node: Node) -> tuple[Activation, list[float]]:
    """The node's activation and its parameters, which FusedConv lists and FusedGemm names."""
    name = one_of(node, "activation", ACTIVATIONS)
    activation = ACTIVATIONS[name]
    count = len(activation.parameters)
    if "activation_params" in node.attributes:
        listed = node["activation_params"] or []
        if count and len(listed) != count:
            node.refuse("activation_params", f"{name} needs {' and '.join(activation.parameters)}")
        return activation, listed[:count]
    attributes = [f"activation_{parameter}" for parameter in activation.parameters]
    for attribute in attributes:
        if node.attributes.get(attribute) is None:
            node.refuse("activation", f"it needs the attribute {attribute}")
    return activation, [node[attribute] for attribute in attributes]


def activation_function(name: str, parameters: Sequence[float]) -> Callable[[Array], Array]:
    """That of a recurrent layer, in NumPy."""
    activation = AFFINE if name == "Affine" else ACTIVATIONS[name]
    return lambda x: activation.compute(x, *map(float, parameters))
