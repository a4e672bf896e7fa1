"""Quantized products and embeddings against ONNX Runtime's kernels."""

import math

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import onnxferry
from onnxferry.ops.builtin.quantized.block_gather import GATHER
from onnxferry.ops.builtin.quantized.block_matmul import BNB4, N_BITS
from onnxferry.ops.builtin.quantized.integer_matmul import DYNAMIC, GEMM, TO_FLOAT
from onnxferry.ops.definition import FormError
from tests.ops.builtin.quantized_support import (
    check_exactly,
    form,
    integers,
    normal,
    parameters,
    pick,
    scale,
    seeded,
    weights,
)
from tests.ops.support import check, lowered, one_node, run_native

TYPE_PAIRS = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]
WEIGHTS = ["B", "data", "scales", "zero_points"]


def test_gemm():
    for rng in seeded(50):
        (x_type, y_type), (m, k, n) = pick(rng, *TYPE_PAIRS), rng.integers(1, 20, 3)
        attributes = {"transA": pick(rng, 0, 1), "transB": pick(rng, 0, 1), "alpha": pick(rng, None, 0.5, 1.7)}
        x, (y, *y_parameters) = integers(rng, x_type, m, k), weights(rng, y_type, k, n)
        inputs = [x.T.copy() if attributes["transA"] else x, *parameters(rng, x_type, optional=False)]
        inputs += [y.T.copy() if attributes["transB"] else y, *y_parameters]
        inputs += [pick(rng, None, integers(rng, np.int32, *pick(rng, (), (n,), (m, 1), (m, n)), bits=14))]
        inputs += pick(rng, [], parameters(rng, x_type, optional=False, unit=0.169))
        check_exactly(GEMM, inputs, attributes, **form(rng, GEMM, inputs))


def test_integer_to_float_and_dynamic_products():
    for rng in seeded(30):
        (x_type, y_type), (m, k, n) = pick(rng, *TYPE_PAIRS), rng.integers(1, 20, 3)
        shape = pick(rng, (k,), (m, k), (2, m, k))
        y, y_scale, y_zero = weights(rng, y_type, k, n)
        y_zero, bias = pick(rng, None, y_zero), pick(rng, None, normal(rng, n))
        x_scale, x_zero = parameters(rng, x_type)
        if bias is None and len(shape) > 1:
            x_scale = pick(rng, x_scale, scale(rng, m, 1))
        inputs = [integers(rng, x_type, *shape), y, x_scale, y_scale, x_zero, y_zero, bias]
        check(TO_FLOAT, inputs, rtol=1e-6, **form(rng, TO_FLOAT, inputs))
        x = normal(rng, *shape)
        inputs = [pick(rng, x, x, abs(x), -abs(x), x * 0), y, y_scale, y_zero, bias]
        check(DYNAMIC, inputs, rtol=1e-6, **form(rng, DYNAMIC, inputs))


def n_bits_case(rng, bits, zero_kind, dtype=np.float32):
    block_size, k, n = pick(rng, 16, 32, 64), pick(rng, 7, 16, 40, 64, 130), pick(rng, 1, 5, 8)
    blocks = math.ceil(k / block_size)
    zeros = {
        "absent": None,
        "packed": integers(rng, np.uint8, n, math.ceil(blocks * bits / 8)),
        "float": rng.uniform(0, 2**bits - 1, (n, blocks)).astype(dtype),
    }[zero_kind]
    inputs = [
        normal(rng, *pick(rng, (), (3,), (2, 3)), k, dtype=dtype),
        integers(rng, np.uint8, n, blocks, block_size * bits // 8),
        (normal(rng, *pick(rng, (n, blocks), (n * blocks,))) / 2**bits).astype(dtype),
        zeros,
        None,
        pick(rng, None, normal(rng, n, dtype=dtype)),
    ]
    return inputs, {"K": k, "N": n, "bits": bits, "block_size": block_size}


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zero_kind", ["absent", "packed", "float"])
def test_n_bits(bits, zero_kind):
    for rng in seeded(12):
        inputs, attributes = n_bits_case(rng, bits, zero_kind)
        options = form(rng, N_BITS, inputs)
        options["opset"] = pick(rng, options["opset"], 25)
        check(N_BITS, inputs, attributes, native=(bits, zero_kind) != (8, "float"), **options)


def test_n_bits_in_half_precision():
    for rng in seeded(8):
        inputs, attributes = n_bits_case(rng, 4, pick(rng, "absent", "packed", "float"), np.float16)
        check(N_BITS, inputs, attributes, rtol=4e-3, atol=8e-3, **form(rng, N_BITS, inputs))


def test_n_bits_with_reordered_features():
    for rng in seeded(8):
        inputs, attributes = n_bits_case(rng, 4, pick(rng, "absent", "packed"))
        inputs[4] = rng.permutation(np.arange(attributes["K"], dtype=np.int32) // attributes["block_size"])
        # With g_idx, ONNX Runtime reads zero points only if they are floats.
        judged = list(inputs)
        if inputs[3] is not None:
            halves = np.stack([inputs[3] % 16, inputs[3] // 16], -1).reshape(attributes["N"], -1)
            judged[3] = halves[:, : inputs[1].shape[1]].astype(np.float32)
        expected = run_native(N_BITS, judged, attributes)
        check(N_BITS, inputs, attributes, native=False, expected=expected, **form(rng, N_BITS, inputs))


def test_n_bits_without_weights_gives_the_bias():
    for rng in seeded(4):
        inputs, attributes = n_bits_case(rng, 4, "absent")
        inputs[1] = inputs[1][:0]
        check(N_BITS, inputs, attributes, constants=WEIGHTS)


@pytest.mark.parametrize(("bits", "opset", "stored"), [(2, 17, 4), (2, 25, 2), (4, 17, 4), (8, 17, 8)])
def test_n_bits_weights_stay_quantized_and_unread(bits, opset, stored):
    inputs = [np.ones(32, np.float32), np.ones((8, 2, 2 * bits), np.uint8), np.ones((8, 2), np.float32)]
    attributes = {"K": 32, "N": 8, "bits": bits, "block_size": 16}
    model, _ = lowered(N_BITS, inputs, attributes, constants=WEIGHTS, opset=opset)
    tensors = [value.const_value for value in model.graph.initializers.values()]
    assert all(isinstance(tensor, ir.LazyTensor) for tensor in tensors)
    (matrix,) = [tensor for tensor in tensors if tensor.shape == [attributes["N"], attributes["K"]]]
    assert matrix.dtype.bitwidth == stored


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_n_bits_is_exact_in_a_default_session(bits):
    for rng in seeded(8):
        inputs, attributes = n_bits_case(rng, bits, pick(rng, "absent", "packed"))
        model, feeds = lowered(N_BITS, inputs, attributes, constants=WEIGHTS, opset=25)
        got = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, feeds)
        np.testing.assert_allclose(got, run_native(N_BITS, inputs, attributes), 1e-4, 1e-5)


@pytest.mark.parametrize(("bits", "accuracy_level"), [(4, 0), (8, 4)])
def test_adapt_tells_once_that_the_original_rounded(caplog, bits, accuracy_level):
    inputs, attributes = n_bits_case(np.random.default_rng(0), bits, "absent")
    model, _ = one_node(N_BITS, inputs, attributes | {"accuracy_level": accuracy_level}, constants=WEIGHTS)
    onnxferry.adapt(model, "onnx")
    assert caplog.text.count("lets ONNX Runtime round the input") == (accuracy_level == 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 3}, "attribute bits"),
        ({"weight_prepacked": 1}, "attribute weight_prepacked"),
        ({"block_size": 24}, "attribute block_size"),
        ({"N": 6}, "B: it has 80 elements"),
    ],
)
def test_n_bits_refuses(change, message):
    example = N_BITS.examples[0]
    with pytest.raises(FormError, match=message):
        lowered(N_BITS, example.inputs, {**example.attributes, **change}, constants=WEIGHTS)


@pytest.mark.parametrize(("left", "right", "scale"), [((4,), (4,), (1,)), ((3, 4), (4, 5), (1, 1, 1))])
def test_a_single_scale_adds_no_axes(left, right, scale):
    scales = [np.full(scale, 0.1, np.float32), np.float32([0.2])]
    check(TO_FLOAT, [np.full(left, 3, np.uint8), np.full(right, -2, np.int8), *scales])


def test_scales_by_row_with_a_bias_are_refused():
    inputs = list(TO_FLOAT.examples[0].inputs)
    inputs[2] = np.ones((3, 1), np.float32)
    with pytest.raises(FormError, match="a_scale"):
        lowered(TO_FLOAT, inputs)


def test_bnb4():
    for rng in seeded(20):
        k, n, block_size = pick(rng, 7, 16, 33), pick(rng, 1, 5, 8), pick(rng, 16, 64)
        attributes = {
            "K": k,
            "N": n,
            "block_size": block_size,
            "quant_type": pick(rng, 0, 1),
            "transB": pick(rng, 0, 1),
        }
        inputs = [normal(rng, 2, 3, k if attributes["transB"] else n), integers(rng, np.uint8, math.ceil(n * k / 2))]
        inputs.append(abs(normal(rng, math.ceil(n * k / block_size))))
        (matrix,) = run_native(BNB4, [np.eye(k, dtype=np.float32), *inputs[1:]], {**attributes, "transB": 1})
        expected = [inputs[0] @ (matrix if attributes["transB"] else matrix.T)]
        check(BNB4, inputs, attributes, native=attributes["transB"], expected=expected, **form(rng, BNB4, inputs))


def check_gather(rng, data, scales_shape, zeros, attributes):
    size = data.shape[attributes.get("gather_axis", 0)]
    indices = np.asarray(rng.integers(-size - 2, size + 2, pick(rng, (), (7,), (2, 5))), pick(rng, np.int32, np.int64))
    inputs = [data, indices, normal(rng, *scales_shape, dtype=pick(rng, np.float32, np.float16)), zeros]
    options = form(rng, GATHER, inputs, (1,))
    options["shapes"] = pick(rng, options["shapes"], options["shapes"], {"indices": None})
    if data.dtype != np.uint8:
        options |= {"constants": WEIGHTS, "opset": max(options["opset"], 23)}
    check_exactly(GATHER, inputs, attributes, **options)


def test_gather_from_bytes():
    for rng in seeded(30):
        bits, outer, length = pick(rng, 2, 4, 8), pick(rng, (5,), (4, 3)), pick(rng, 8, 16, 24, 44)
        blocks = math.ceil(length * 8 / bits / 16)
        zeros = pick(rng, None, integers(rng, np.uint8, *outer, math.ceil(blocks * bits / 8)))
        attributes = {"bits": bits, "block_size": 16, "quantize_axis": pick(rng, -1, len(outer))}
        check_gather(rng, integers(rng, np.uint8, *outer, length), (*outer, blocks), zeros, attributes)


def test_gather_from_4_bit_integers():
    for rng in seeded(40):
        dtype, shape = pick(rng, ml_dtypes.int4, ml_dtypes.uint4), rng.integers(2, 36, rng.integers(2, 4))
        gather, blocked = rng.integers(-len(shape), len(shape), 2)
        data = integers(rng, dtype, *shape)
        shape[blocked] = math.ceil(shape[blocked] / 16)
        attributes = {"gather_axis": gather, "quantize_axis": blocked, "block_size": 16}
        check_gather(rng, data, shape, pick(rng, None, integers(rng, dtype, *shape)), attributes)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float4_e2m1fn"])
def test_gather_from_small_floats(name):
    for rng in seeded(6):
        block_size = pick(rng, 0, 16)
        attributes = {"block_size": block_size, "gather_axis": pick(rng, 0, 0, 1)}
        data = normal(rng, 5, 21, dtype=getattr(ml_dtypes, name))
        check_gather(rng, data, (pick(rng, 1, 5), 2 if block_size else 1), None, attributes)


def test_gathered_weights_stay_quantized():
    inputs = [np.zeros((100, 64), ml_dtypes.int4), np.array([1]), np.ones((100, 1), np.float32)]
    model, _ = lowered(GATHER, inputs, constants=WEIGHTS)
    largest = max((value.const_value for value in model.graph.initializers.values()), key=lambda tensor: tensor.nbytes)
    assert isinstance(largest, ir.LazyTensor)
    assert largest.nbytes == 100 * 64 // 2
