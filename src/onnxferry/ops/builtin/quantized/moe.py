"""QMoE, which is MoE with quantized weights."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import UP_TO_FLOAT, check_together, one_of, ramp, same_shape
from onnxferry.ops.builtin.quantized.arithmetic import FLOAT, scattered
from onnxferry.ops.builtin.quantized.packing import byte_table, decode, unpacked
from onnxferry.ops.builtin.transformer import moe
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output

_T = TypeVar("_T")
_UNCOVERED = [
    *("fc1_global_scale", "fc2_global_scale", "fc1_act_scale", "fc2_act_scale"),
    *("fc1_act_block_scale", "fc2_act_block_scale"),
]


def _layer_inputs(name: str, doc: str, *, optional: bool = False) -> list[Input]:
    return [
        Input(f"{name}_experts_weights", "uint8", doc, optional=optional),
        Input(f"{name}_scales", "T2", "(experts, rows), or (experts, rows, blocks).", optional=optional),
        Input(f"{name}_experts_bias", "T", "(experts, rows).", optional=True),
    ]


QUANTIZED_MOE = Op(
    "com.microsoft",
    "QMoE",
    doc="""MoE whose experts have integer weights of 2, 4 or 8 bits.

    The body keeps the weights as they are, and unpacks them in the graph. As MoE's does, it runs every expert on every
    token. What MoE refuses is refused here too, and so are float weights.

    Without `router_weights`, `normalize_routing_weights` must be 1, since ONNX Runtime's CPU kernel normalizes even if
    it is 0. That kernel rounds the input to 8 bits for blocks of 8-bit weights. The body and the NumPy kernel do not.
    """,
    inputs=[
        *moe.MOE.inputs[:2],
        *_layer_inputs("fc1", "As MoE's, with `8 / bits` numbers in each byte of a row, lowest bits first."),
        *_layer_inputs("fc2", "The same for the second layer."),
        *_layer_inputs("fc3", "Not covered.", optional=True),
        *(
            Input(f"fc{n}_zero_points", "uint8", "One for each scale, packed. Else `2 ** (bits - 1)`.", optional=True)
            for n in (1, 2, 3)
        ),
        Input("router_weights", "T", "(tokens, experts). Replaces the softmax. Up to 1e-8 counts as 0.", optional=True),
        *(Input(name, "float", "Not covered.", optional=True) for name in _UNCOVERED),
    ],
    outputs=[Output("output", "T", "Shaped as `input`.")],
    types={"T": UP_TO_FLOAT, "T2": UP_TO_FLOAT},
    attributes=[
        *moe.MOE.attributes.values(),
        Attribute("expert_weight_bits", int, 4, "2, 4 or 8."),
        *(Attribute(f"fc{n}_expert_weight_bits", int, None, "If given, it must be the same.") for n in (1, 2, 3)),
        Attribute("block_size", int, 0, "How many weights of a row share a scale. The scales' shape says the same."),
        Attribute("quant_type", str, "int", "Must be `int`."),
        Attribute("weights_prepacked", int, -1, "-1 or 0. Both mean the plain layout, as in a file for the CPU."),
        Attribute("accuracy_level", int, 0, "How far a runtime may round the input. The body and kernel do not."),
    ],
    examples=[
        Example(
            [
                *(ramp(5, 8), ramp(5, 3) + ramp(3) / 7),
                *(scattered(np.uint8, 3, 6, 4), ramp(3, 6) / 8, ramp(3, 6)),
                *(scattered(np.uint8, 3, 8, 3), ramp(3, 8) / 8),
            ],
            {"k": 2, "normalize_routing_weights": 1},
        )
    ],
)


class _Layer(NamedTuple, Generic[_T]):
    weights: _T
    scales: _T
    bias: _T | None
    zeros: _T | None


def _layers(node: Node, inputs: tuple[_T, ...]) -> list[_Layer[_T]]:
    """The two layers, from the inputs after the first two, once the form has proved to be covered."""
    if node["quant_type"] != "int":
        node.refuse("quant_type", "only integer weights are covered")
    one_of(node, "expert_weight_bits", (2, 4, 8))
    for name in (f"fc{n}_expert_weight_bits" for n in (1, 2, 3)):
        if node[name] not in (None, node["expert_weight_bits"]):
            node.refuse(name, "layers of different widths are not covered")
    if node["weights_prepacked"] not in (-1, 0):
        node.refuse("weights_prepacked", "weights laid out for a GPU are not covered")
    if node["normalize_routing_weights"] not in ((1,) if inputs[12] is None else (0, 1)):
        node.refuse("normalize_routing_weights", "ONNX Runtime's CPU kernel normalizes all the same. To do so, set 1")
    check_together(node, fc1_zero_points=inputs[9], fc2_zero_points=inputs[10])
    for name, given in zip(_UNCOVERED, inputs[13:], strict=True):
        if given is not None:
            node.refuse(f"input {name}", "it is not covered")
    return [_Layer(inputs[3 * n], inputs[3 * n + 1], inputs[3 * n + 2], inputs[9 + n]) for n in (0, 1)]


QUANTIZED_MOE.shapes(same_shape)


@QUANTIZED_MOE.kernel
def _kernel(node: Node, x: Array, logits: Array, *inputs: Array) -> Array:
    bits = node["expert_weight_bits"]

    def real(layer: _Layer[Array]) -> Array:
        scales, codes = layer.scales, unpacked(layer.weights, bits)
        steps = codes.reshape(*scales.shape, -1).astype(np.float32)
        steps -= 2 ** (bits - 1) if layer.zeros is None else unpacked(layer.zeros, bits)[..., : scales.shape[-1], None]
        return np.asarray(steps * scales[..., None], np.float32).reshape(codes.shape)

    first, second = _layers(node, inputs)
    return moe.mix_arrays(
        node, x, logits, real(first), first.bias, real(second), second.bias, *inputs[6:9], shares=inputs[12]
    )


@QUANTIZED_MOE.body
def _body(b: Body, node: Node, x: ir.Value, logits: ir.Value, *inputs: ir.Value) -> ir.Value:
    bits = node["expert_weight_bits"]

    def real(layer: _Layer[ir.Value]) -> ir.Value:
        table = byte_table(bits).astype(np.float32)
        codes = decode(b, layer.weights, table - (2 ** (bits - 1) if layer.zeros is None else 0))
        steps = b.Reshape(codes, b.ints(b.Shape(layer.scales), -1))
        if layer.zeros is not None:
            zeros = b.Slice(decode(b, layer.zeros, table), [0], b.dim(layer.scales, -1), [-1])
            steps = b.Sub(steps, b.Unsqueeze(zeros, axes=[-1]))
        scales = b.Unsqueeze(b.cast(layer.scales, FLOAT), axes=[-1])
        return b.Reshape(b.Mul(steps, scales), b.ints(*(b.dim(codes, axis) for axis in range(3))))

    first, second = _layers(node, inputs)
    return moe.mix(
        b, node, x, logits, real(first), first.bias, real(second), second.bias, *inputs[6:9], shares=inputs[12]
    )
