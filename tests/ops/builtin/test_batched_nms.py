"""The BatchedNMS plug-ins. Only TensorRT runs them, so the NumPy kernel and the standard ops judge each other."""

import numpy as np
import pytest

from onnxferry.ops.builtin.vision.batched_nms import MMDEPLOY, TENSORRT
from onnxferry.ops.definition import FormError
from tests.ops.builtin.draws import Draw
from tests.ops.support import check, lowered


@pytest.mark.parametrize("seed", range(30))
def test_body_and_kernel_agree(seed):
    draw = Draw(seed)
    op = draw.one_of(MMDEPLOY, *TENSORRT)
    images, places, classes = draw.size(1, 2), draw.one_of(1, 6, 30), draw.size(1, 3)
    # Few values give equal scores, empty and flipped boxes, and overlaps that equal the threshold.
    boxes = np.float32(draw.ints(-1, 5, images, places, draw.one_of(1, classes), 4) / 2)
    scores = np.float32(draw.ints(-2, 8, images, places, classes, *draw.one_of((), (1,))) / 8)
    top, keep = draw.one_of(4, 50, -1 if op is MMDEPLOY else 9), draw.one_of(3, 12)
    values = [classes, draw.one_of(-1, -1, 0), top, keep, draw.one_of(0, 0.5), draw.one_of(0, 0.25, 0.5, 1.5)]
    attributes = dict(zip(op.attributes, [*values, *draw.ints(0, 1, 3)], strict=False))
    outputs = 4 if op is not MMDEPLOY else 2 + attributes["return_index"]
    check(op, [boxes, scores], attributes, native=False, outputs=int(outputs), **draw.form())


@pytest.mark.parametrize(
    ("second", "normalized", "caffe", "overlap"),
    [
        ([0, 0, 1, 3], 1, 1, 1 / 3),
        ([0, 0, 1, 3], 0, 1, 4 / 8),
        ([0, 0, 1, 3], 0, 0, 1 / 11),
        ([1, 3, 0, 0], 1, 1, 1 / 3),
        ([5, 5, 6, 6], 0, 1, 1 / 7),
    ],
)
def test_how_tensorrt_measures_an_overlap(second, normalized, caffe, overlap):
    inputs = [np.float32([[[[0, 0, 1, 1]], [second]]]), np.float32([[[0.9], [0.8]]])]
    for step, count in ((-0.01, 1), (0.01, 2)):
        attributes = dict(
            zip(TENSORRT[0].attributes, [1, -1, 2, 2, 0, overlap + step, 0, normalized, caffe], strict=False)
        )
        assert check(TENSORRT[0], inputs, attributes, native=False)[0] == count


@pytest.mark.parametrize(("name", "value"), [("num_classes", 3), ("keep_topk", -1), ("score_threshold", -1)])
def test_refusals(name, value):
    (example,) = MMDEPLOY.examples
    with pytest.raises(FormError, match=f"attribute {name}="):
        lowered(MMDEPLOY, example.inputs, {**example.attributes, name: value})
