"""Detectors' ops. ONNX Runtime has no kernel for them, so the NumPy kernel and the standard ops judge each other."""

import itertools

import numpy as np
import pytest

from onnxferry.ops.builtin.vision.deform_conv import MODULATED, PLAIN
from onnxferry.ops.builtin.vision.efficient_nms import NMS
from onnxferry.ops.builtin.vision.grid_sampler import GRID_SAMPLER
from onnxferry.ops.definition import FormError
from tests.converter_models import grid_samples_on_ties
from tests.ops.builtin.quantized_support import form, normal, pick, seeded
from tests.ops.support import check, check_example, lowered


@pytest.mark.parametrize("op", [NMS, GRID_SAMPLER, PLAIN, MODULATED], ids=str)
def test_examples_under_every_name(op):
    for example, name in itertools.product(op.examples, op.names):
        check_example(op, example, native=False, name=name)


def test_nms_has_three_domains():
    assert {domain for domain, _ in NMS.names} == {"TRT", "trt.plugins", ""}


def test_nms():
    for rng in seeded(60):
        images, places, classes = pick(rng, 1, 3), pick(rng, 1, 6, 40), pick(rng, 1, 4)
        # Small whole numbers give equal scores, empty and flipped boxes, and overlaps that equal the threshold.
        boxes = rng.integers(0, 5, (images, places, *pick(rng, (), (1,), (classes,)), 4)).astype(np.float32)
        scores = (rng.integers(-4, 9, (images, places, classes, *pick(rng, (), (1,)))) / 8).astype(np.float32)
        inputs = [boxes, scores]
        if rng.random() < 0.4:
            inputs = [normal(rng, *boxes.shape) / 2, scores, 3 + normal(rng, pick(rng, 1, images), places, 4)]
        attributes = {name: pick(rng, 0, 1) for name in ("box_coding", "score_activation", "class_agnostic")}
        attributes |= {
            "score_threshold": pick(rng, 0, 0.25, 0.5, 0.5, 2),
            "iou_threshold": pick(rng, 0, 0.25, 0.5, 0.5, 1),
            "max_output_boxes": pick(rng, 3, 50),
            "background_class": pick(rng, -1, -1, 0),
        }
        check(NMS, inputs, attributes, native=False, **form(rng, NMS, inputs, (0, 1)))


@pytest.mark.parametrize(("threshold", "count"), [(0.5, 1), (0.5001, 2)])
def test_nms_counts_a_score_and_an_overlap_that_equal_their_thresholds(threshold, count):
    inputs = [np.float16([[[0, 0, 2, 2], [0, 0, 2, 1]]]), np.float16([[[0.75], [0.25]]])]
    assert check(NMS, inputs, {"iou_threshold": threshold, "score_threshold": 0.25}, native=False)[0] == count


def test_nms_decodes_centres_and_sizes_from_anchors():
    inputs = [np.float32([[[0.5, -1, np.log(2), 0]]]), np.float32([[[0.0]]]), np.float32([[[10, 20, 4, 6]]])]
    expected = [np.int32([[1]]), np.float32([[[8, 11, 16, 17]]]), np.float32([[0.5]]), np.int32([[0]])]
    check(NMS, inputs, {"box_coding": 1, "score_activation": 1, "max_output_boxes": 1}, native=False, expected=expected)


@pytest.mark.parametrize(("places", "count"), [(5000, 2), (5001, 1)])
def test_nms_looks_at_the_5000_best_scores(places, count):
    boxes = np.tile(np.float32([0, 0, 1, 1]), (1, places, 1))
    boxes[0, -1] += 5
    scores = np.linspace(1, 0.6, places, dtype=np.float32).reshape(1, -1, 1)
    assert check(NMS, [boxes, scores], native=False)[0] == count


@pytest.mark.parametrize("rank", [2, 3])
def test_grid_sampler(rank):
    for seed, (mode, padding, align) in enumerate(itertools.product(range(5 - rank), range(3), range(2))):
        rng = np.random.default_rng(seed)
        inputs = [normal(rng, 2, 3, *rng.integers(1, 7, rank)), normal(rng, 2, *[5] * rank, rank)]
        attributes = {"interpolation_mode": mode, "padding_mode": padding, "align_corners": align}
        check(GRID_SAMPLER, inputs, attributes, native=False, **form(rng, GRID_SAMPLER, inputs, (0, 1)))


@pytest.mark.parametrize("align", [0, 1])
def test_the_nearest_pixel_is_found_before_it_is_mirrored(align):
    _, feeds = grid_samples_on_ties(3, 4)
    attributes = {"interpolation_mode": 1, "padding_mode": 2, "align_corners": align}
    check(GRID_SAMPLER, list(feeds.values()), attributes, native=False)


def test_deformable_convolutions():
    for rng in seeded(30):
        groups, deform_groups = pick(rng, 1, 2), pick(rng, 1, 2, 3)
        kernel, stride, dilation, padding = (*rng.integers(1, 4, (2, 2)), rng.integers(1, 3, 2), rng.integers(0, 3, 2))
        image = rng.integers(5, 9, 2)
        size, taps = (image + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1, deform_groups * kernel.prod()
        x, w = normal(rng, 2, 6, *image), normal(rng, 4, 6 // groups, *kernel)
        offset, mask = 2 * normal(rng, 2, 2 * taps, *size), normal(rng, 2, taps, *size)
        op, inputs = pick(
            rng, (PLAIN, [x, offset, w]), (MODULATED, [x, offset, mask, w, pick(rng, None, normal(rng, 4))])
        )
        attributes = {"stride": stride, "dilation": dilation, "groups": groups, "deform_groups": deform_groups}
        attributes["padding"] = pick(rng, padding, padding.repeat(2))
        check(op, inputs, attributes, native=False, **form(rng, op, inputs, (0, 1)))


def test_an_offset_is_y_then_x():
    x, offset = np.float32([[[[1, 2], [3, 4]]]]), np.float32([1, 0.5]).repeat(4).reshape(1, 2, 2, 2)
    expected = [np.float32([[[[3.5, 2], [0, 0]]]])]
    check(PLAIN, [x, offset, np.ones((1, 1, 1, 1), np.float32)], native=False, expected=expected)


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        (NMS, "box_coding", 2),
        (NMS, "plugin_version", "2"),
        (GRID_SAMPLER, "interpolation_mode", 3),
        (PLAIN, "padding", [1, 0, 1, 0]),
        (PLAIN, "bias", 1),
    ],
    ids=str,
)
def test_refusals(op, name, value):
    with pytest.raises(FormError, match=f"attribute {name}="):
        lowered(op, op.examples[0].inputs, {name: value})
