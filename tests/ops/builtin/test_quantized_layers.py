"""Quantized attention, embeddings and LSTM against ONNX Runtime's kernels."""

import numpy as np
import pytest

from onnxferry.ops.builtin.quantized.lstm import LSTM
from onnxferry.ops.builtin.quantized.moe import QUANTIZED_MOE
from onnxferry.ops.builtin.quantized.transformer import ATTENTION, EMBED
from onnxferry.ops.definition import FormError
from tests.ops.builtin.quantized_support import form, integers, normal, pick, scale, seeded, weights
from tests.ops.support import check, lowered


def test_attention():
    for rng in seeded(25):
        batch, length, heads, earlier = pick(rng, 1, 3), pick(rng, 1, 4), pick(rng, 1, 2), pick(rng, 0, 0, 3)
        w, w_scale, w_zero = weights(rng, pick(rng, np.uint8, np.int8), 6, 12 * heads)
        total = earlier + length
        lengths, flags = rng.integers(1, total + 1, batch, np.int32), rng.integers(0, 2, (batch, total), np.int32)
        flags[:, 0] = 1
        inputs = [integers(rng, np.uint8, batch, length, 6), w, normal(rng, 12 * heads), scale(rng, unit=2e-4), w_scale]
        inputs += [pick(rng, None, lengths, flags), pick(rng, None, integers(rng, np.uint8)), pick(rng, None, w_zero)]
        inputs += [normal(rng, 2, batch, heads, earlier, 4) if earlier else None]
        attributes = {"num_heads": heads, "unidirectional": pick(rng, 0, 1), "scale": pick(rng, None, 0.1)}
        data = [place for place in (0, 5, 8) if inputs[place] is not None]
        check(ATTENTION, inputs, attributes, outputs=2 if earlier else 1, **form(rng, ATTENTION, inputs, data))


def test_embedding():
    for rng in seeded(15):
        dtype, ids = pick(rng, np.uint8, np.int8), rng.integers(0, 7, (2, pick(rng, 1, 5)), np.int32)
        inputs = [ids, ids % 2, *(integers(rng, dtype, *shape) for shape in [(7, 8), (6, 8), (2, 8), (8,), (8,)])]
        inputs += [pick(rng, None, np.minimum(ids, 1)), *(scale(rng, unit=0.003) for _ in range(5))]
        inputs += [integers(rng, dtype) for _ in range(5)]
        if rng.random() < 0.4:
            inputs[1] = inputs[4] = inputs[10] = inputs[15] = None
        check(EMBED, inputs, {"epsilon": pick(rng, None, 0.01)}, **form(rng, EMBED, inputs))


@pytest.mark.parametrize("ragged", [False, True])
def test_lstm(ragged):
    for rng in seeded(20):
        direction, dtype = pick(rng, "forward", "reverse", "bidirectional"), pick(rng, np.uint8, np.int8)
        count, batch, size = 1 + (direction == "bidirectional"), pick(rng, 1, 3), pick(rng, 2, 5)
        inputs = [
            normal(rng, 4, batch, 3),
            *(integers(rng, dtype, count, rows, 4 * size, bits=7) for rows in (3, size)),
        ]
        inputs += [
            pick(rng, None, normal(rng, count, 8 * size)),
            rng.integers(0, 5, batch, np.int32) if ragged else None,
        ]
        inputs += [pick(rng, None, normal(rng, count, *shape)) for shape in [(batch, size), (batch, size), (3 * size,)]]
        for shape in [pick(rng, (count,), (count, 4 * size))] * 2:
            inputs += [scale(rng, *shape, unit=0.002), np.full(shape, 0 if dtype == np.int8 else 128, dtype)]
        # A tighter clip makes states equal and opposite, which puts their zero point on the middle of two steps.
        attributes = {"hidden_size": size, "direction": direction, "clip": pick(rng, None, None, 1.5)}
        outputs = pick(rng, 3, 1 if ragged else [False, True])
        check(LSTM, inputs, attributes, outputs=outputs, **form(rng, LSTM, inputs))


def test_lstm_with_other_activations():
    names = ["Tanh", "Relu", "Softsign", "Softplus", "HardSigmoid", "LeakyRelu", "Elu", "Sigmoid"]
    for rng in seeded(25):
        inputs = [normal(rng, 2, 2, 3), *(integers(rng, np.int8, 2, 3, 12, bits=7) for _ in "WR"), None, None]
        inputs += [*normal(rng, 2, 2, 2, 3), pick(rng, None, normal(rng, 2, 9))]
        inputs += [scale(rng, 2, unit=0.002), np.zeros(2, np.int8)] * 2
        attributes = {"hidden_size": 3, "direction": "bidirectional", "input_forget": pick(rng, 0, 1)}
        attributes |= {"activations": rng.choice(names, 6), "clip": pick(rng, None, 1.5)}
        attributes |= {"activation_alpha": pick(rng, None, [0.3, 0.1]), "activation_beta": pick(rng, None, [0.4])}
        check(LSTM, inputs, attributes, outputs=3, **form(rng, LSTM, inputs))


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        (QUANTIZED_MOE, "normalize_routing_weights", 0),
        (QUANTIZED_MOE, "quant_type", "fp4"),
        (ATTENTION, "do_rotary", 1),
        (LSTM, "activations", ["Affine", "Tanh", "Tanh"]),
    ],
    ids=str,
)
def test_refusals(op, name, value):
    example = op.examples[0]
    with pytest.raises(FormError, match=f"attribute {name}="):
        lowered(op, example.inputs, {**example.attributes, name: value}, outputs=1)


def draw_experts(rng, bits, block, rows, columns):
    groups = (3, rows, columns // block) if block else (3, rows)
    zeros = integers(rng, np.uint8, *groups[:-1], -(-groups[-1] * bits // 8))
    data, scales = integers(rng, np.uint8, 3, rows, columns * bits // 8), scale(rng, *groups, unit=0.1 / 2**bits)
    return [data, scales, pick(rng, None, normal(rng, 3, rows))], zeros


@pytest.mark.parametrize("normalize", [0, 1])
def test_mixture_of_experts_with_weights_of_its_own(normalize):
    (example,), shares = (
        QUANTIZED_MOE.examples,
        np.float32([[0, 0, 0], [1, 2, 3], [-1, 2, 4], [1, -1, 1], [-1, -2, -3]]),
    )
    inputs = [*example.inputs, *[None] * 7, shares]
    check(QUANTIZED_MOE, inputs, {"k": 2, "normalize_routing_weights": normalize}, shapes="symbolic")


def test_mixture_of_experts():
    for rng in seeded(30):
        bits, block, activation = pick(rng, 2, 4, 8), pick(rng, 0, 16, 32), pick(rng, "swiglu", "silu", "gelu", "relu")
        first, first_zeros = draw_experts(rng, bits, block, 32 * (1 + (activation == "swiglu")), 96)
        second, second_zeros = draw_experts(rng, bits, block, 96, 32)
        inputs = [normal(rng, *pick(rng, [6], [2, 3]), 96), normal(rng, 6, 3), *first, *second]
        inputs += pick(rng, [], [None, None, None, first_zeros, second_zeros])
        attributes = {"k": pick(rng, 1, 2), "activation_type": activation, "normalize_routing_weights": 1}
        attributes |= {"expert_weight_bits": bits, "block_size": block or None}
        if activation == "swiglu":
            attributes |= {"swiglu_fusion": 1, "swiglu_limit": pick(rng, None, 0.7)}
            attributes |= {"activation_alpha": pick(rng, None, 1.7), "activation_beta": pick(rng, None, 1.0)}
        options = form(rng, QUANTIZED_MOE, inputs, (0, 1))
        if bits == 8 and block:
            # ONNX Runtime rounds the input if these weights are constants.
            options["constants"] = ()
        check(QUANTIZED_MOE, inputs, attributes, **options)
