"""The QLinear ops give the very integers that ONNX Runtime's kernels give."""

import platform

import numpy as np
import pytest

from onnxferry.ops.builtin import quantized
from onnxferry.ops.builtin.quantized import activations, binary, channels_last, conversion, pooling, selection
from onnxferry.ops.definition import FormError
from onnxferry.ops.discovery import modules_below, ops_in
from tests.ops.builtin.quantized_support import check_exactly, form, integers, parameters, pick, scale
from tests.ops.support import OPSETS, check_example, lowered, run_body, run_native, run_numpy

OPS = list(dict.fromkeys(op for module in modules_below(quantized) for op in ops_in(module)))
on_x86 = pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64"), reason="other kernels round halves differently"
)


def cases(count):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        yield rng, pick(rng, np.uint8, np.int8)


@pytest.mark.parametrize("op", OPS, ids=str)
def test_examples(op):
    assert op.examples
    for example in op.examples:
        check_example(op, example)


@on_x86
@pytest.mark.parametrize("op", [binary.ADD, binary.MUL], ids=str)
def test_binary_ops(op):
    pairs = [((40, 50),) * 2, ((40, 1), (3, 1, 50)), ((9, 40, 9), (40, 1)), ((), (900,)), ((900,), (1,)), ((), ())]
    pairs += [((30, 1, 1), (40, 1)), ((30, 40, 1), (30, 1, 1))]
    for rng, dtype in cases(60):
        first, second = (integers(rng, dtype, *shape) for shape in pick(rng, *pairs))
        inputs = [first, scale(rng), integers(rng, dtype), second, scale(rng), integers(rng, dtype)]
        inputs += [scale(rng, unit=0.026), integers(rng, dtype)]
        options = form(rng, op, inputs, (0, 3))
        if options["shapes"] != "static":
            for name, array in (("A", first), ("B", second)):
                options["shapes"][name] = [1 if size == 1 else None for size in array.shape]
        check_exactly(op, inputs, **options)


@pytest.mark.parametrize("op", [binary.ADD, binary.MUL], ids=str)
def test_absent_zero_points_are_zero(op):
    first, second, zero = *op.examples[1].inputs[0:4:3], np.array(0, np.int8)
    scales = [np.array(value, np.float32) for value in (0.02, 0.03, 0.07)]
    expected = run_native(op, [first, scales[0], zero, second, scales[1], zero, scales[2], zero])
    check_exactly(op, [first, scales[0], None, second, scales[1], None, scales[2]], native=False, expected=expected)


@pytest.mark.parametrize("op", [activations.SIGMOID, activations.LEAKY_RELU], ids=str)
def test_activations_on_every_byte(op):
    for rng, dtype in cases(25):
        x = np.arange(256).astype(dtype).reshape(4, 64)
        inputs = [x, *parameters(rng, dtype), *parameters(rng, dtype, unit=pick(rng, 0.013, 1 / 255))]
        attributes = {"alpha": pick(rng, None, 0.1, 0.5, -2)} if op.attributes else {}
        check_exactly(op, inputs, attributes, **form(rng, op, inputs))


def test_softmax_is_exact_but_for_halves():
    for rng, dtype in cases(60):
        x = integers(rng, dtype, *rng.integers(1, 7, 3)) // pick(rng, 1, 8, 100)
        zero = np.array(np.iinfo(dtype).min + pick(rng, 0, 0, 100), dtype)
        inputs = [x, *parameters(rng, dtype), np.array(pick(rng, 1 / 256, 1 / 255, 0.0013, 0.011), np.float32), zero]
        attributes = {"opset": pick(rng, 11, 13, 17), "axis": pick(rng, None, 0, 1, 2, -1, -2)}
        op, axis = activations.SOFTMAX, (attributes["axis"] if attributes["axis"] is not None else -1) % 3
        axes = axis if attributes["opset"] >= 13 else tuple(range(axis, 3))
        powers = np.exp(x * float(inputs[1].item()))
        steps = powers / powers.sum(axes, keepdims=True) * np.floor(1 / inputs[3])
        is_half = abs(steps % 1 - 0.5) < steps * 1e-6
        options = form(rng, op, inputs)
        (wanted,) = run_native(op, inputs, attributes, **options)
        for run in (run_numpy, run_body):
            (got,) = run(op, inputs, attributes, **options)
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            assert (abs(got.astype(int) - wanted) <= is_half).all()


def test_concat():
    for rng, dtype in cases(25):
        axis, result = pick(rng, 0, 1, -1), parameters(rng, dtype, optional=False)
        inputs = list(result)
        for _ in range(rng.integers(1, 4)):
            shape = [5, 6, 7]
            shape[axis] = rng.integers(1, 5)
            inputs += [integers(rng, dtype, *shape), *pick(rng, result, parameters(rng, dtype, optional=False))]
        options = form(rng, selection.CONCAT, inputs, range(2, len(inputs), 3))
        check_exactly(selection.CONCAT, inputs, {"axis": axis}, **options)


def test_where():
    for rng, dtype in cases(25):
        inputs = [rng.random(pick(rng, (9, 20), (9, 1), (20,))) < 0.5]
        for shape in ((9, 20), pick(rng, (9, 20), (20,), (1,))):
            inputs += [integers(rng, dtype, *shape), scale(rng), integers(rng, dtype)]
        inputs += [scale(rng), integers(rng, dtype)]
        check_exactly(selection.WHERE, inputs, **form(rng, selection.WHERE, inputs, (0, 1, 4)))


def test_global_average_pool():
    for rng, dtype in cases(30):
        x = integers(rng, dtype, 6, *rng.integers(1, 6, rng.integers(2, 5)))
        inputs = [x, *parameters(rng, dtype, optional=False), *parameters(rng, dtype, optional=False)]
        options = form(rng, pooling.GLOBAL_POOL, inputs)
        options["shapes"] = pick(rng, options["shapes"], {"X": None})
        check_exactly(pooling.GLOBAL_POOL, inputs, {"channels_last": pick(rng, 0, 1)}, **options)


def test_average_pool():
    for rng, dtype in cases(100):
        kernel = rng.integers(1, 5, rng.integers(1, 4))
        attributes = {name: pick(rng, 0, 1) for name in ("ceil_mode", "count_include_pad", "channels_last")}
        attributes |= {"kernel_shape": kernel, "strides": pick(rng, None, rng.integers(1, 4, len(kernel)))}
        attributes |= pick(
            rng,
            {},
            {"pads": rng.integers(0, np.tile(kernel, 2))},
            {"auto_pad": pick(rng, "VALID", "SAME_UPPER", "SAME_LOWER")},
        )
        image = kernel + rng.integers(0, pick(rng, 1, 6, 6), len(kernel))
        x = integers(rng, dtype, *((4, *image, 9) if attributes["channels_last"] else (4, 9, *image)))
        inputs = [x, scale(rng), integers(rng, dtype), scale(rng), integers(rng, dtype)]
        check_exactly(pooling.POOL, inputs, attributes, **form(rng, pooling.POOL, inputs))


def test_quantize_and_dequantize():
    for rng, _ in cases(30):
        dtype, axis = pick(rng, np.uint8, np.int8, np.uint16, np.int16), pick(rng, None, 0, -1)
        shape = pick(rng, (), ((4, 5, 6)[1 if axis is None else axis],))
        rest = [scale(rng, *shape), pick(rng, None, integers(rng, dtype, *shape), integers(rng, dtype, *shape))]
        real = integers(rng, np.int8, 4, 5, 6) * np.float32(0.039)
        for op, x in ((conversion.QUANTIZE, real), (conversion.DEQUANTIZE, integers(rng, dtype, 4, 5, 6))):
            check_exactly(op, [x, *rest], {"axis": axis}, **form(rng, op, [x, *rest]))


@pytest.mark.parametrize(("dtype", "needed"), [(np.int8, 13), (np.int32, 13), (np.int16, 21)])
def test_dequantize_raises_the_opset_only_for_its_type(dtype, needed):
    inputs = [np.arange(4).astype(dtype), np.array(0.5, np.float32)]
    check_exactly(conversion.DEQUANTIZE, inputs)
    assert lowered(conversion.DEQUANTIZE, inputs, opset=OPSETS[0])[0].opset_imports[""] == needed


@pytest.mark.parametrize(
    ("attributes", "name"), [({"auto_pad": "SAME"}, "auto_pad"), ({"strides": [1]}, "strides"), ({"pads": [1]}, "pads")]
)
def test_a_faulty_pool_is_refused(attributes, name):
    with pytest.raises(FormError, match=f"attribute {name}"):
        lowered(pooling.POOL, pooling.POOL.examples[0].inputs, {"kernel_shape": [2, 2], **attributes})


def test_concat_without_a_last_zero_point_is_refused():
    with pytest.raises(FormError, match="each tensor needs a scale and a zero point"):
        lowered(selection.CONCAT, selection.CONCAT.examples[0].inputs[:-1], {"axis": 1})


def draw_window(rng, rank):
    kernel = rng.integers(1, 4, rank)
    padding = pick(rng, {}, {"pads": rng.integers(0, np.tile(kernel, 2))}, {"auto_pad": "SAME_LOWER"})
    dilations = None if "auto_pad" in padding else pick(rng, None, rng.integers(1, 3, rank))
    return {
        "kernel_shape": kernel,
        "strides": pick(rng, None, rng.integers(1, 3, rank)),
        "dilations": dilations,
    } | padding


def test_convolution_with_its_channels_first_or_last():
    for rng, dtype in cases(30):
        rank, groups, last = pick(rng, 1, 2, 2), pick(rng, 1, 2), pick(rng, 0, 1, 1)
        attributes = draw_window(rng, rank) | {"group": groups, "channels_last": last}
        x = np.moveaxis(integers(rng, dtype, 2, 4, *rng.integers(5, 8, rank)), 1, -1 if last else 1).copy()
        w = integers(rng, np.int8, 6, 4 // groups, *attributes["kernel_shape"], bits=7)
        inputs = [x, scale(rng), integers(rng, dtype), w, scale(rng, *pick(rng, (), (6,))), np.array(0, np.int8)]
        inputs += [scale(rng, unit=0.3), integers(rng, dtype), pick(rng, None, integers(rng, np.int32, 6, bits=12))]
        check_exactly(channels_last.CONV, inputs, attributes, **form(rng, channels_last.CONV, inputs))


def test_max_pool_with_its_channels_last():
    for rng, dtype in cases(60):
        rank = pick(rng, 1, 2, 2, 3)
        inputs = [integers(rng, dtype, 2, *rng.integers(5, 9, rank), 3)]
        attributes = draw_window(rng, rank) | {"ceil_mode": pick(rng, 0, 1)}
        check_exactly(channels_last.MAX_POOL, inputs, attributes, **form(rng, channels_last.MAX_POOL, inputs))
