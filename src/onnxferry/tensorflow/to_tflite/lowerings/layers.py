"""Convolutions, pools, products of matrices, and what else works on images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxferry.errors import UnsupportedError
from onnxferry.graph.einsum import contraction, spelled_out
from onnxferry.graph.padding import sliding_window
from onnxferry.tensorflow.converters.convolution import dilated
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.sizes import product, reshape, sizes
from onnxferry.tensorflow.to_tflite.graph import LiteTensor, constant, emit, emit_all
from onnxferry.tensorflow.to_tflite.kernels import (
    as_index,
    checked,
    elementwise,
    ints,
    kernel_dtype,
    reshaped,
    transposed,
)
from onnxferry.tensorflow.to_tflite.lowerings.shapes import padded
from onnxferry.tensorflow.to_tflite.walking import TfOp, expands, lowers


def _fixed_shape(kernel: LiteTensor) -> list[int]:
    if kernel.count is None:
        raise UnsupportedError("LiteRT needs the shape of the weights.")
    return [size or 0 for size in kernel.shape]


def _zeros(count: int) -> LiteTensor:
    return constant(np.zeros(count, np.float32))


def _window_options(
    x: LiteTensor, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], fill: float | None
) -> tuple[LiteTensor, dict[str, Any]]:
    """The input and the options of an op that slides a window. Padding with `fill` is left to it, if it can do that."""
    options = {"padding": "VALID", "strideH": strides[0], "strideW": strides[1]}
    pad = x.made_by("PAD", "PADV2")
    if pad is None or pad.inputs[1].data is None or (pad.inputs[2].number if pad.inputs[2:] else 0) != fill:
        return x, options
    source, same = pad.inputs[0], [[0, 0]]
    for size, *form in zip(source.shape[1:3], kernel, strides, dilations, strict=True):
        if size is None and form[1] > 1:
            return x, options
        window = sliding_window(size or 1, form[0], form[1], form[2], (0, 0), "SAME_UPPER")
        same.append([window.before, window.after])
    return (source, options | {"padding": "SAME"}) if pad.inputs[1].data.tolist() == [*same, [0, 0]] else (x, options)


@lowers("Conv2D DepthwiseConv2dNative")
def conv(op: TfOp, x: LiteTensor, kernel: LiteTensor) -> LiteTensor:
    height, width, each, filters = _fixed_shape(kernel)
    if op.attr("padding") == "EXPLICIT":
        amounts = np.reshape(op.attr("explicit_paddings"), (4, 2))
        grown = [size and size + sum(pair) for size, pair in zip(x.shape, amounts.tolist(), strict=True)]
        x = padded(x, ints(amounts), tuple(grown))
    dilations = op.attr("dilations")[1:3]
    x, options = _window_options(x, (height, width), op.attr("strides")[1:3], dilations, 0)
    options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    if op.type == "Conv2D":
        return checked("CONV_2D", [x], [transposed(kernel, (3, 0, 1, 2)), _zeros(filters)], op.shape, **options)
    weights = [reshaped(kernel, (1, height, width, each * filters)), _zeros(each * filters)]
    return checked("DEPTHWISE_CONV_2D", [x], weights, op.shape, depthMultiplier=filters, **options)


def _strides_3d(op: TfOp) -> dict[str, Any]:
    return {"padding": "VALID", **dict(zip(("strideD", "strideH", "strideW"), op.attr("strides")[1:4], strict=True))}


@lowers("Conv3D")
def conv_3d(op: TfOp, x: LiteTensor, kernel: LiteTensor) -> LiteTensor:
    return checked("CONV_3D", [x], [kernel], op.shape, **_strides_3d(op))


@lowers("Conv2DBackpropInput")
def transposed_conv(op: TfOp, shape: LiteTensor, kernel: LiteTensor, x: LiteTensor) -> LiteTensor:
    inputs = [as_index(shape), transposed(kernel, (2, 0, 1, 3)), x, _zeros(_fixed_shape(kernel)[2])]
    _, height, width, _ = op.attr("strides")
    dtype = kernel_dtype("TRANSPOSE_CONV", x.dtype)
    return emit("TRANSPOSE_CONV", inputs, op.shape, dtype, padding="VALID", strideH=height, strideW=width)


@lowers("Conv3DBackpropInputV2")
def transposed_conv_3d(op: TfOp, shape: LiteTensor, kernel: LiteTensor, x: LiteTensor) -> LiteTensor:
    dtype = kernel_dtype("CONV_3D_TRANSPOSE", x.dtype)
    return emit("CONV_3D_TRANSPOSE", [as_index(shape), kernel, x], op.shape, dtype, **_strides_3d(op))


@expands("DepthwiseConv2dNativeBackpropInput")
def transposed_depthwise(op: TfOp, shape: TfTensor, kernel: TfTensor, x: TfTensor) -> TfTensor:
    """A convolution with the mirrored kernel, over the input with zeros between its pixels."""
    height, width, groups, each = sizes(kernel)
    spaced = tf.pad(dilated(x, op.attr("strides")), [[0, 0], [height - 1] * 2, [width - 1] * 2, [0, 0]])
    mirrored = reshape(tf.reverse(kernel, [0, 1]), [height, width, groups * each, 1])
    y = tf.raw_ops.DepthwiseConv2dNative(input=spaced, filter=mirrored, strides=[1] * 4, padding="VALID")
    y = y if each == 1 else tf.reduce_sum(reshape(y, [*sizes(y)[:3], groups, each]), 4)
    y.set_shape(op.shape)
    return y


@lowers("MaxPool AvgPool")
def pool(op: TfOp, x: LiteTensor) -> LiteTensor:
    name, fill = ("MAX_POOL_2D", -math.inf) if op.type == "MaxPool" else ("AVERAGE_POOL_2D", None)
    height, width = op.attr("ksize")[1:3]
    x, options = _window_options(x, (height, width), op.attr("strides")[1:3], (1, 1), fill)
    return checked(name, [x], [], op.shape, filterHeight=height, filterWidth=width, **options)


@lowers("MatMul BatchMatMulV2 BatchMatMulV3")
def matmul(op: TfOp, x: LiteTensor, y: LiteTensor) -> LiteTensor:
    swap_x, swap_y = map(op.attr, ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y"))
    if y.is_fixed and y.rank == 2 and y.count:
        x = transposed(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if swap_x else x
        weights = y if swap_y else transposed(y, (1, 0))
        return checked("FULLY_CONNECTED", [x], [weights, _zeros(_fixed_shape(weights)[0])], op.shape, keepNumDims=True)
    return checked("BATCH_MATMUL", [x, y], [], op.shape, adjX=swap_x, adjY=swap_y)


@expands("Einsum")
def einsum(op: TfOp, *operands: TfTensor) -> TfTensor:
    """Of one or two operands, as TensorFlow's op takes them."""
    terms, result = spelled_out(op.attr("equation"), [x.shape.rank for x in operands])
    if any(len(set(term)) < len(term) for term in (*terms, result)):
        raise UnsupportedError("LiteRT has no built-in op for a diagonal in an Einsum.")
    factors = []
    for place, (term, x) in enumerate(zip(terms, operands, strict=True)):
        kept = [letter for letter in term if letter in result + "".join(terms[:place] + terms[place + 1 :])]
        factors.append((kept, tf.reduce_sum(x, [axis for axis, letter in enumerate(term) if letter not in kept])))
    letters, y = factors[0] if len(factors) == 1 else _contracted(*factors[0], *factors[1], result)
    y = tf.transpose(y, [letters.index(letter) for letter in result]) if result else y
    y.set_shape(op.shape)
    return y


def _contracted(first: list[str], x: TfTensor, second: list[str], y: TfTensor, result: str) -> tuple[list[str], Any]:
    batch, rows, inner, columns = contraction(first, second, result)

    def matrices(letters: list[str], z: TfTensor, *groups: list[str]) -> TfTensor:
        size = dict(zip(letters, sizes(z), strict=True))
        z = tf.transpose(z, [letters.index(letter) for letter in batch + groups[0] + groups[1]]) if letters else z
        return reshape(z, [*map(size.get, batch), *(product(map(size.get, group)) for group in groups)])

    z = tf.matmul(matrices(first, x, rows, inner), matrices(second, y, inner, columns))
    outer = [sizes(x)[first.index(letter)] for letter in rows] + [sizes(y)[second.index(letter)] for letter in columns]
    return batch + rows + columns, reshape(z, [*sizes(z)[:-2], *outer])


@lowers("NonMaxSuppressionV3")
def non_max_suppression(
    op: TfOp, boxes: LiteTensor, scores: LiteTensor, most: LiteTensor, overlap: LiteTensor, least: LiteTensor
) -> LiteTensor:
    # LiteRT also drops a box whose overlap equals the threshold, so it gets the next larger one.
    overlap = elementwise("ADD", elementwise("MUL", overlap, 1 + np.finfo(np.float32).eps), 1e-30)
    outputs = [LiteTensor(op.dtype, (most.number,)), LiteTensor(op.dtype, ())]
    chosen, count = emit_all("NON_MAX_SUPPRESSION_V4", [boxes, scores, most, overlap, least], outputs)
    return emit("SLICE", [chosen, ints([0]), reshaped(count, [1])], [None])
