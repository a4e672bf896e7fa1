"""LiteRT's built-in ops, in TensorFlow's. Each function takes the op's options, then its inputs."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxferry.ops.definition import FormError
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.litert import builtin_name

_raw = tf.raw_ops
_PADDINGS = ("SAME", "VALID")
_ACTIVATIONS = (tf.identity, tf.nn.relu, lambda x: tf.clip_by_value(x, -1, 1), tf.nn.relu6, tf.tanh)
_MASKS = {"begin": "begin", "end": "end", "ellipsis": "ellipsis", "new_axis": "newAxis", "shrink_axis": "shrinkAxis"}

# Ops of TensorFlow that take the same inputs in the same order as LiteRT's, which have no options that matter.
_SAME = (
    "Abs AddV2 ArgMax ArgMin Atan2 BatchToSpaceND BitwiseXor BroadcastArgs BroadcastTo Ceil ComplexAbs Cos Div Elu "
    "Equal Exp ExpandDims Fill Floor FloorDiv FloorMod GatherNd Greater GreaterEqual Imag Less LessEqual Log "
    "LogSoftmax LogicalAnd LogicalNot LogicalOr MatrixDiag MatrixSetDiag Maximum Minimum Mul Neg NonMaxSuppressionV4 "
    "NonMaxSuppressionV5 NotEqual Pad PadV2 Pow RFFT2D Range Rank Real Relu Relu6 ReverseV2 RightShift Round Rsqrt "
    "ScatterNd SegmentSum Select SelectV2 Shape Sigmoid Sign Sin Slice SpaceToBatchND SparseToDense Sqrt Square "
    "SquaredDifference Sub Tanh Tile TopKV2 Transpose Unique UnsortedSegmentMax UnsortedSegmentMin "
    "UnsortedSegmentProd UnsortedSegmentSum Where ZerosLike"
)
_REDUCTIONS = ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")


def activated(options: Any, y: TfTensor) -> TfTensor:
    """The result after the activation that is fused into its op."""
    code = getattr(options, "fusedActivationFunction", 0)
    if code >= len(_ACTIVATIONS):
        raise FormError("its fused activation is not converted.")
    return _ACTIVATIONS[code](y)


def _raw_op(op_type: str, **attributes: str) -> Callable[..., Any]:
    """Each keyword is an attribute of TensorFlow's op, and names the option that holds its value."""

    def apply(options: Any, *inputs: TfTensor) -> Any:
        function = getattr(_raw, op_type)
        given = {name: getattr(options, option) for name, option in attributes.items() if options is not None}
        if op_type in ("ComplexAbs", "Real", "Imag"):
            given["Tout"] = inputs[0].dtype.real_dtype
        # The inputs are its first parameters.
        return function(**dict(zip(inspect.signature(function).parameters, inputs, strict=False)), **given)

    return apply


def _biased(y: TfTensor, bias: TfTensor | None) -> TfTensor:
    return y if bias is None else y + bias


def _strides(o: Any) -> list[int]:
    return [1, o.strideH, o.strideW, 1]


def _convolve(o: Any, x: TfTensor, weights: TfTensor, bias: TfTensor | None = None) -> TfTensor:
    dilations = [1, o.dilationHFactor, o.dilationWFactor, 1]
    weights = tf.transpose(weights, [1, 2, 3, 0])
    return _biased(tf.nn.conv2d(x, weights, _strides(o), _PADDINGS[o.padding], dilations=dilations), bias)


def _convolve_depthwise(o: Any, x: TfTensor, weights: TfTensor, bias: TfTensor | None = None) -> TfTensor:
    # With one input channel for each filter, Conv2D is a grouped convolution.
    return _convolve(o, x, tf.transpose(weights, [3, 1, 2, 0]), bias)


def _convolve_3d(o: Any, x: TfTensor, weights: TfTensor, bias: TfTensor | None = None) -> TfTensor:
    strides = [1, o.strideD, o.strideH, o.strideW, 1]
    dilations = [1, o.dilationDFactor, o.dilationHFactor, o.dilationWFactor, 1]
    return _biased(tf.nn.conv3d(x, weights, strides, _PADDINGS[o.padding], dilations=dilations), bias)


def _convolve_transposed(
    o: Any, shape: TfTensor, weights: TfTensor, x: TfTensor, bias: TfTensor | None = None
) -> TfTensor:
    weights, padding = tf.transpose(weights, [1, 2, 0, 3]), _PADDINGS[o.padding]
    y = _raw.Conv2DBackpropInput(
        input_sizes=shape, filter=weights, out_backprop=x, strides=_strides(o), padding=padding
    )
    return _biased(y, bias)


def _pool(function: Callable[..., TfTensor]) -> Callable[..., TfTensor]:
    return lambda o, x: function(x, [1, o.filterHeight, o.filterWidth, 1], _strides(o), _PADDINGS[o.padding])


def _dense(o: Any, x: TfTensor, weights: TfTensor, bias: TfTensor | None = None) -> TfTensor:
    if o is not None and o.weightsFormat:
        raise FormError("its weights are shuffled.")
    if o is None or not o.keepNumDims:
        x = tf.reshape(x, [-1, tf.shape(weights)[1]])
    return _biased(_raw.BatchMatMulV2(x=x, y=weights, adj_y=True), bias)


def _reshape(o: Any, x: TfTensor, shape: TfTensor | None = None) -> TfTensor:
    return tf.reshape(x, np.array(o.newShape, np.int32) if shape is None or shape.shape.rank != 1 else shape)


def _strided_slice(o: Any, x: TfTensor, begin: TfTensor, end: TfTensor, strides: TfTensor) -> TfTensor:
    masks = {f"{name}_mask": getattr(o, f"{option}Mask") for name, option in _MASKS.items()}
    return _raw.StridedSlice(input=x, begin=begin, end=begin + end if o.offset else end, strides=strides, **masks)


def _gelu(o: Any, x: TfTensor) -> TfTensor:
    if o is not None and o.approximate:
        return tf.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + tf.math.erf(x * 0.5**0.5))


_RESIZING = {"align_corners": "alignCorners", "half_pixel_centers": "halfPixelCenters"}
BUILTINS: dict[str, Any] = {
    "ADD_N": lambda o, *terms: tf.add_n(terms),
    "AVERAGE_POOL_2D": _pool(tf.nn.avg_pool2d),
    "BATCH_MATMUL": _raw_op("BatchMatMulV2", adj_x="adjX", adj_y="adjY"),
    "BUCKETIZE": lambda o, x: _raw.Bucketize(input=x, boundaries=o.boundaries.tolist()),
    "CONCATENATION": lambda o, *parts: tf.concat(parts, o.axis),
    "CONV_2D": _convolve,
    "CONV_3D": _convolve_3d,
    "CUMSUM": _raw_op("Cumsum", exclusive="exclusive", reverse="reverse"),
    "DEPTH_TO_SPACE": _raw_op("DepthToSpace", block_size="blockSize"),
    "DEPTHWISE_CONV_2D": _convolve_depthwise,
    "EMBEDDING_LOOKUP": lambda o, rows, table: tf.gather(table, rows),
    "FULLY_CONNECTED": _dense,
    "GATHER": lambda o, x, indices: _raw.GatherV2(params=x, indices=indices, axis=o.axis, batch_dims=o.batchDims),
    "GELU": _gelu,
    "HARD_SWISH": lambda o, x: x * tf.nn.relu6(x + 3) / 6,
    "L2_NORMALIZATION": lambda o, x: x / tf.maximum(tf.sqrt(tf.reduce_sum(x * x, -1, keepdims=True)), 1e-6),
    "LEAKY_RELU": _raw_op("LeakyRelu", alpha="alpha"),
    "LOCAL_RESPONSE_NORMALIZATION": _raw_op("LRN", depth_radius="radius", bias="bias", alpha="alpha", beta="beta"),
    "MAX_POOL_2D": _pool(tf.nn.max_pool2d),
    "MIRROR_PAD": lambda o, x, paddings: tf.pad(x, paddings, ("REFLECT", "SYMMETRIC")[o.mode]),
    "ONE_HOT": _raw_op("OneHot", axis="axis"),
    "PACK": lambda o, *parts: tf.stack(parts, o.axis),
    "PRELU": lambda o, x, slope: tf.where(x >= 0, x, x * slope),
    "RELU_0_TO_1": lambda o, x: tf.clip_by_value(x, 0, 1),
    "RELU_N1_TO_1": lambda o, x: tf.clip_by_value(x, -1, 1),
    "RESHAPE": _reshape,
    "RESIZE_BILINEAR": _raw_op("ResizeBilinear", **_RESIZING),
    "RESIZE_NEAREST_NEIGHBOR": _raw_op("ResizeNearestNeighbor", **_RESIZING),
    "REVERSE_SEQUENCE": _raw_op("ReverseSequence", seq_dim="seqDim", batch_dim="batchDim"),
    "SOFTMAX": lambda o, x: tf.nn.softmax(x if o.beta == 1 else x * o.beta),
    "SPACE_TO_DEPTH": _raw_op("SpaceToDepth", block_size="blockSize"),
    "SPLIT": _raw_op("Split", num_split="numSplits"),
    "SPLIT_V": _raw_op("SplitV", num_split="numSplits"),
    "SQUEEZE": lambda o, x: tf.squeeze(x, None if o.squeezeDims is None else o.squeezeDims.tolist()),
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE_CONV": _convolve_transposed,
    "UNPACK": _raw_op("Unpack", num="num", axis="axis"),
}
BUILTINS |= {builtin_name(op_type): _raw_op(op_type) for op_type in _SAME.split()}
BUILTINS |= {builtin_name(op_type): _raw_op(op_type, keep_dims="keepDims") for op_type in _REDUCTIONS}
# The reader changes the type of each result to the declared one.
BUILTINS |= dict.fromkeys(["CAST", "QUANTIZE", "DEQUANTIZE"], lambda o, x: x)
