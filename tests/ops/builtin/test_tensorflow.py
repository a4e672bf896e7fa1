"""The ops that tf2onnx emits, against ONNX Runtime's kernels."""

import itertools

import numpy as np
import pytest

from onnxferry.ops.builtin.tensorflow.conv_transpose import CONV_TRANSPOSE
from onnxferry.ops.builtin.tensorflow.crop_and_resize import CROP_AND_RESIZE
from onnxferry.ops.builtin.tensorflow.inverse import INVERSE
from onnxferry.ops.builtin.tensorflow.standardized import RANGE, TRILU
from onnxferry.ops.builtin.vision.grid_sampler import GRID_SAMPLE
from onnxferry.ops.builtin.vision.sampling import MODES, PADDINGS
from onnxferry.ops.definition import FormError
from tests.ops.builtin.quantized_support import form, normal, pick, seeded
from tests.ops.support import check, check_example, lowered, run_body, run_numpy


@pytest.mark.parametrize("op", [INVERSE, CROP_AND_RESIZE, CONV_TRANSPOSE, RANGE, TRILU, GRID_SAMPLE], ids=str)
def test_examples(op):
    for example in op.examples:
        check_example(op, example)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float32, 1e-5), (np.float64, 1e-12)])
def test_inverse_of_matrices_that_need_pivoting(dtype, tolerance):
    for rng in seeded(8):
        size = pick(rng, 1, 2, 3, 4, 11)
        x = normal(rng, *pick(rng, (), (3,), (2, 2)), size, size) * (rng.random((size, size)) < 0.5) / 2
        x = (x + 4 * np.eye(size))[..., rng.permutation(size), :].astype(dtype, order="C")
        options = form(rng, INVERSE, [x])
        options["shapes"] = pick(rng, options["shapes"], options["shapes"], {"X": None})
        check(INVERSE, [x], rtol=tolerance, atol=tolerance, **options)


def test_inverse_of_a_small_fixed_size_has_no_loop():
    model, _ = lowered(INVERSE, [np.eye(4, dtype=np.float32)[None]], shapes={"X": ["n", 4, 4]})
    assert "Loop" not in {node.op_type for node in model.graph}


@pytest.mark.parametrize("run", [run_numpy, run_body])
def test_a_singular_matrix_spoils_only_its_own_inverse(run):
    (got,) = run(INVERSE, [np.float32([[[1, 1], [1, 1]], [[2, 0], [0, 4]]])])
    assert not np.isfinite(got[0]).any()
    np.testing.assert_array_equal(got[1], [[0.5, 0], [0, 0.25]])


def test_crop_and_resize():
    for rng in seeded(40):
        x, count = normal(rng, 2, 3, *rng.integers(1, 9, 2)), pick(rng, 0, 1, 9, 9, 9)
        # Boxes on a lattice put samples on pixels, between them and on the image's edge.
        boxes = pick(rng, rng.uniform(-0.3, 1.3, (count, 4)), rng.integers(-1, 10, (count, 4)) / 8).astype(np.float32)
        inputs = [x, boxes, rng.integers(0, 2, count, np.int32), rng.integers(1, 8, 2, np.int32)]
        attributes = {"mode": pick(rng, None, "bilinear", "nearest"), "extrapolation_value": pick(rng, None, -7.5)}
        check(CROP_AND_RESIZE, inputs, attributes, **form(rng, CROP_AND_RESIZE, inputs, (0, 1, 2)))


def test_conv_transpose():
    for rng in seeded(50):
        rank, groups = pick(rng, 1, 2, 2, 3), pick(rng, 1, 2)
        kernel, strides = rng.integers(1, 4, (2, rank))
        inputs = [normal(rng, 2, 2 * groups, *rng.integers(5, 8, rank)), normal(rng, 2 * groups, 3, *kernel)]
        inputs += [rng.integers(0, 3, 2 * rank), *pick(rng, [], [normal(rng, 3 * groups)])]
        attributes = {
            "group": groups,
            "strides": strides,
            "dilations": pick(rng, None, rng.integers(1, 3, rank)),
            "output_padding": pick(rng, None, rng.integers(0, strides)),
            "kernel_shape": pick(rng, None, kernel),
            "auto_pad": pick(rng, None, None, "VALID", "SAME_UPPER", "SAME_LOWER"),
        }
        check(CONV_TRANSPOSE, inputs, attributes, **form(rng, CONV_TRANSPOSE, inputs))


def test_conv_transpose_of_an_empty_batch():
    inputs = [np.ones((0, 4, 3), np.float32), np.ones((4, 3, 2), np.float32), np.array([0, 1])]
    assert run_numpy(CONV_TRANSPOSE, inputs, {"group": 2, "strides": [2]})[0].shape == (0, 6, 5)


def test_range():
    for rng in seeded(40):
        dtype = pick(rng, np.float32, np.float64, np.int16, np.int32, np.int64)
        numbers = [*rng.integers(-9, 10, 2), *pick(rng, [], [pick(rng, -3, -1, 2, 7)])]
        unit = pick(rng, 1, 0.25, 0.1) if np.dtype(dtype).kind == "f" else 1
        inputs = [np.full(pick(rng, (), (), (1,)), number * unit, dtype) for number in numbers]
        check(RANGE, inputs, **form(rng, RANGE, inputs, ()))


def test_trilu():
    for rng in seeded(30):
        x = (normal(rng, *rng.integers(1, 6, pick(rng, 2, 4))) * 9).astype(pick(rng, np.float32, np.float64, np.int64))
        inputs = [x, pick(rng, None, np.full(pick(rng, (), (1,)), rng.integers(-6, 7)))]
        options = form(rng, TRILU, inputs) | {"opset": pick(rng, 13, 17)}
        check(TRILU, inputs, {"upper": pick(rng, None, 0, 1)}, **options)


def test_grid_sample():
    for seed, (mode, padding, align) in enumerate(itertools.product(MODES, PADDINGS, (0, 1))):
        rng = np.random.default_rng(seed)
        inputs = [normal(rng, 2, 3, *rng.integers(2, 7, 2)), normal(rng, 2, 6, 7, 2)]
        attributes = {"mode": mode, "padding_mode": padding, "align_corners": align}
        check(GRID_SAMPLE, inputs, attributes, **form(rng, GRID_SAMPLE, inputs, (0, 1)))


@pytest.mark.parametrize(
    ("op", "name"), [(CROP_AND_RESIZE, "mode"), (GRID_SAMPLE, "padding_mode"), (CONV_TRANSPOSE, "auto_pad")], ids=str
)
def test_an_unknown_mode_is_refused(op, name):
    for run in (run_numpy, run_body):
        with pytest.raises(FormError, match=f"attribute {name}='other'"):
            run(op, op.examples[0].inputs, {name: "other"})


@pytest.mark.parametrize("constants", [[], ["Pads"]])
def test_a_negative_pad_lengthens_the_end_and_is_refused_at_the_beginning(constants):
    x, w, bias, stride = np.float32([[[1, 2]]]), np.float32([[[3]]]), np.float32([10]), {"strides": [2]}
    expected = [np.float32([[[13, 10, 16, 10]]])]
    check(CONV_TRANSPOSE, [x, w, np.array([0, -1]), bias], stride, native=False, expected=expected, constants=constants)
    for run in (run_body, run_numpy):
        with pytest.raises(Exception, match=r"negative beginning|out of data bounds"):
            run(CONV_TRANSPOSE, [x, w, np.array([-1, -1])], stride, constants=constants)
