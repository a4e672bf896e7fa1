"""Non-maximum suppression, and the greedy decoding of CTC."""

import numpy as np
import onnx_ir as ir

from onnxferry.graph.expressions import to_sparse
from onnxferry.tensorflow.from_tf.builder import FLOAT, INT64, TfBuilder
from onnxferry.tensorflow.from_tf.registry import converts


def _survivors(
    b: TfBuilder, boxes: ir.Value, scores: ir.Value, most: ir.Value, overlap: ir.Value, least: ir.Value
) -> ir.Value:
    # One more box, whose score is above no threshold, keeps the list from being empty.
    boxes = b.Concat(b.cast(boxes, FLOAT), np.zeros((1, 4), np.float32), axis=0)
    scores = b.Concat(b.cast(scores, FLOAT), np.array([-np.inf], np.float32), axis=0)
    thresholds = (b.reshape(b.cast(each, FLOAT), 1) for each in (overlap, least))
    kept = b.NonMaxSuppression(
        b.Unsqueeze(boxes, axes=[0]), b.Unsqueeze(scores, axes=[0, 1]), b.vector(most), *thresholds
    )
    return b.Gather(kept, np.int64(2), axis=1)


@converts("NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5")
def suppress(
    b: TfBuilder,
    boxes: ir.Value,
    scores: ir.Value,
    most: ir.Value,
    overlap: ir.Value,
    least: ir.Value | None = None,
    softness: ir.Value | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> list[ir.Value]:
    if softness is not None and b.fixed(softness, "soft_nms_sigma"):
        b.refuse("soft suppression is not converted.")
    kept = _survivors(b, boxes, scores, most, overlap, least or b.constant(-np.inf, FLOAT))
    results = [kept] if softness is None else [kept, b.Gather(scores, kept)]
    if pad_to_max_output_size:
        results = [b.pad_rows(result, b.vector(most)) for result in results]
    return [*results, b.Size(kept)]


@converts("CombinedNonMaxSuppression")
def suppress_by_class(
    b: TfBuilder,
    boxes: ir.Value,
    scores: ir.Value,
    most_each: ir.Value,
    most: ir.Value,
    overlap: ir.Value,
    least: ir.Value,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> list[ir.Value]:
    classes, length = b.dim(scores, 2), b.vector(most)
    if pad_per_class:
        length = b.Min(length, b.Mul(b.vector(most_each), classes))
    if b.size(boxes, 2) != 1:
        boxes = b.Expand(boxes, b.ints(1, 1, classes, 1))

    def for_image(image: ir.Value) -> list[ir.Value]:
        own_boxes, own_scores = (b.move_axis(b.Gather(each, image), 1, 0) for each in (boxes, scores))
        is_shared = b.size(boxes, 2) == 1
        # With boxes of its own, each class counts as an image that has one class.
        by_class = b.Unsqueeze(own_scores, axes=[0 if is_shared else 1])
        limits = b.vector(most_each), b.reshape(overlap, 1), b.reshape(least, 1)
        kept = b.NonMaxSuppression(own_boxes, by_class, *limits)
        best, order = b.outputs("TopK", 2, b.GatherND(by_class, kept), b.Min(length, b.dim(kept, 0)))
        kept = b.Gather(kept, order)
        chosen = b.GatherND(own_boxes, b.Gather(kept, [0, 2], axis=1))
        labels = b.cast(b.Gather(kept, np.int64(1 if is_shared else 0), axis=1), FLOAT)
        best.shape = labels.shape = ir.Shape([None])
        chosen = b.reshape(b.Clip(chosen, 0, 1) if clip_boxes else chosen, b.dim(best, 0), 4)
        chosen.shape = ir.Shape([None, 4])
        return [*(b.pad_rows(each, length) for each in (chosen, best, labels)), b.Size(best)]

    return list(b.loop(b.scalar(b.dim(scores, 0)), [], for_image))


@converts("CTCGreedyDecoder")
def decode_greedily(
    b: TfBuilder, logits: ir.Value, lengths: ir.Value, *, merge_repeated: bool, blank_index: int
) -> list[ir.Value]:
    logits = b.transpose(logits, [1, 0, 2])
    labels = b.ArgMax(logits, axis=2, keepdims=0)
    is_step = b.Less(b.count_to(b.dim(logits, 1)), b.Unsqueeze(b.cast(lengths, INT64), axes=[1]))
    blank = b.Add(b.dim(logits, 2), blank_index) if blank_index < 0 else b.ints(blank_index)
    is_kept = b.And(is_step, b.Not(b.Equal(labels, blank)))
    if merge_repeated:
        previous = b.Slice(b.pad(labels, b.ints(0, 1), b.ints(0, 0), b.constant(-1)), [0], [-1], [1])
        is_kept = b.And(is_kept, b.Not(b.Equal(labels, previous)))
    total = b.ReduceSum(b.Where(is_step, b.ReduceMax(logits, axes=[2], keepdims=0), 0), axes=[1])
    return [*to_sparse(b, labels, is_kept), b.Neg(total)]
