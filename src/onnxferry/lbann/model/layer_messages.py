"""The parameters of each layer type, as any release writes them.

An attribute without `wire` is no field: it holds a meaning that the reader settles from the release.
"""

from onnxferry.lbann.model.operator_messages import KIND_BY_OLD_FIELD, OPERATORS, OperatorLayer
from onnxferry.lbann.model.schema import Choice, Empty, Ignored, Message, message_field, wire


class InputLayer(Message):
    data_field: str = wire(1)
    target_mode: str = wire()
    io_buffer: str = wire()
    data_set_per_model: bool = wire()
    # The reader's field behind each output.
    output_fields: tuple[str, ...] = ()


class FullyConnected(Message):
    num_neurons: int = wire(1)
    has_bias: bool = wire(2)
    transpose: bool = wire(3)
    num_neurons_is_num_labels: bool = wire()
    get_input_dimension_from_reader: bool = wire()
    get_image_dimension_from_reader: bool = wire()
    get_scalar_dimension_from_reader: bool = wire()
    get_image_and_scalar_dimension_from_reader: bool = wire()
    get_num_neurons_of_slice_from_reader: tuple[int, ...] = wire()
    get_slice_points_from_reader: str = wire()
    weight_initialization: str = wire()
    bias_initial_value: float = wire()
    l2_regularization_factor: float = wire()
    group_lasso_regularization_factor: float = wire()


class OldConvolution(Message):
    """The fields that convolution and deconvolution had up to 0.102."""

    num_output_channels: int = wire()
    num_groups: int = wire()
    has_vectors: bool = wire()
    conv_dims: tuple[int, ...] = wire()
    conv_pads: tuple[int, ...] = wire()
    conv_strides: tuple[int, ...] = wire()
    conv_dilations: tuple[int, ...] = wire()
    conv_dims_i: int = wire()
    conv_pads_i: int = wire()
    conv_strides_i: int = wire()
    conv_dilations_i: int = wire()
    weight_initialization: str = wire()
    bias_initial_value: float = wire()
    l2_regularization_factor: float = wire()


class Convolution(OldConvolution):
    num_dims: int = wire(1)
    out_channels: int = wire(2)
    kernel_size: tuple[int, ...] = wire(3)
    stride: tuple[int, ...] = wire(4)
    padding: tuple[int, ...] = wire(5)
    groups: int | None = wire(7)
    has_bias: bool | None = wire(8)
    dilation: tuple[int, ...] = wire(9)
    conv_tensor_op_mode: Choice = wire(14)


class Deconvolution(Convolution):
    output_padding: tuple[int, ...] = wire(6)
    conv_tensor_op_mode: Choice = wire(10)


class ChannelwiseFullyConnected(Message):
    output_channel_dims: tuple[int, ...] = wire(1)
    bias: bool | None = wire(2)
    transpose: bool | None = wire(3)


class Embedding(Message):
    num_embeddings: int = wire(1)
    embedding_dim: int = wire(2)
    padding_idx: int | None = wire(3)


class DistEmbedding(Message):
    num_embeddings: int = wire(1)
    embedding_dim: int = wire(2)
    sparse_sgd: bool = wire(3)
    learning_rate: float = wire(4)
    barrier_in_forward_prop: bool = wire(5)


class Gru(Message):
    hidden_size: int = wire(1)
    num_layers: int | None = wire(2)


class Pooling(Message):
    pool_mode: str = wire(1)
    num_dims: int = wire(2)
    has_vectors: bool = wire(3)
    pool_dims: tuple[int, ...] = wire(4)
    pool_pads: tuple[int, ...] = wire(5)
    pool_strides: tuple[int, ...] = wire(6)
    pool_dims_i: int = wire(7)
    pool_pads_i: int = wire(8)
    pool_strides_i: int = wire(9)


class Unpooling(Message):
    num_dims: int = wire(1)
    pooling_layer: str = wire()


class Upsample(Message):
    upsample_mode: str = wire(1)
    num_dims: int = wire(2)
    has_vectors: bool = wire(3)
    scale_factors: tuple[int, ...] = wire(4)
    scale_factors_i: int = wire(5)


class DimsMessage(Message):
    dims: tuple[int, ...] = wire(1)


class Reshape(DimsMessage):
    num_dims: int = wire()


class Crop(Message):
    dims: tuple[int, ...] = wire(3)


class Scatter(DimsMessage):
    axis: int | None = wire(2)


class Gather(Message):
    axis: int | None = wire(1)


class Concatenation(Message):
    axis: int = wire(1)
    concatenation_axis: int = wire()


class SliceLayer(Message):
    axis: int = wire(1)
    slice_points: tuple[int, ...] = wire(2)
    get_slice_points_from_reader: str = wire(3)
    slice_axis: int = wire()
    get_slice_points_from_reader_bool: bool = wire()


class Permute(Message):
    axes: tuple[int, ...] = wire(1)


class WeightedSum(Message):
    scaling_factors: tuple[float, ...] = wire(1)


class Constant(Message):
    value: float = wire(1)
    num_neurons: tuple[int, ...] = wire(2)


class Reduction(Message):
    mode: str = wire(1)


class MultidimReduction(Reduction):
    axes: tuple[int, ...] = wire(2)


class Gaussian(Message):
    mean: float = wire(1)
    stdev: float = wire(2)
    neuron_dims: tuple[int, ...] = wire(3)
    training_only: bool = wire(4)


class Uniform(Message):
    min: float = wire(1)
    max: float = wire(2)
    neuron_dims: tuple[int, ...] = wire(3)
    training_only: bool = wire(4)


class Bernoulli(Message):
    prob: float = wire(1)
    neuron_dims: tuple[int, ...] = wire(2)


class DiscreteRandom(Message):
    values: tuple[float, ...] = wire(1)
    dims: tuple[int, ...] = wire(2)


class TopK(Message):
    k: int = wire(1)


class Sort(Message):
    descending: bool = wire(1)


class Zero(Message):
    first_half: bool = wire()
    second_half: bool = wire()


class CrossEntropy(Message):
    use_labels: bool = wire(1)


class MatMul(Message):
    transpose_a: bool = wire(1)
    transpose_b: bool = wire(2)


class EntrywiseBatchNormalization(Message):
    decay: float = wire(1)
    epsilon: float = wire(2)


class BatchNormalization(Message):
    decay: float = wire(1)
    scale_init: float = wire(2)
    bias_init: float = wire(3)
    epsilon: float = wire(4)
    stats_aggregation: str = wire(5)
    statistics_group_size: int = wire(6)
    no_bessel_correction: bool = wire(7)
    global_stats: bool = wire()


class LocalResponseNormalization(Message):
    window_width: int = wire(4)
    lrn_alpha: float = wire(5)
    lrn_beta: float = wire(6)
    lrn_k: float = wire(7)


class InstanceNorm(Message):
    epsilon: float | None = wire(1)
    # Whether the variance divides by n - 1.
    unbiased: bool = False


class LayerNorm(InstanceNorm):
    scale: bool = wire(2)
    bias: bool = wire(3)
    start_dim: int = wire(4)


class Dropout(Message):
    keep_prob: float = wire(2)


class SeluDropout(Dropout):
    alpha: float = wire(3)
    scale: float = wire(4)


class Elu(Message):
    alpha: float = wire(1)


class LeakyRelu(Message):
    negative_slope: float = wire(1)


class Softmax(Message):
    softmax_mode: str = wire(1)
    # Whether the CPU code, too, keeps probabilities above a floor.
    floor_on_cpu: bool = False


class ChannelwiseSoftmax(Message):
    dim: int = wire(1)
    single_dim_mode: bool = wire(2)


class BilinearResize(Message):
    height: int = wire(1)
    width: int = wire(2)


class Variance(Message):
    biased: bool = wire(1)


class OneHot(Message):
    size: int = wire(1)


class External(Message):
    filename: str = wire(1)
    layer_name: str = wire(2)


# Each layer type's parameters, and its field number in a binary file.
LAYER_TYPES: dict[str, tuple[type[Message], int | None]] = {
    "input": (InputLayer, 20),
    "operator_layer": (OperatorLayer, 21),
    "reshape": (Reshape, 50),
    "pooling": (Pooling, 51),
    "concatenation": (Concatenation, 52),
    "slice": (SliceLayer, 53),
    "split": (Empty, 54),
    "sum": (Empty, 55),
    "cross_grid_sum_slice": (Empty, 56),
    "cross_grid_sum": (Empty, 57),
    "weighted_sum": (WeightedSum, 58),
    "unpooling": (Unpooling, 59),
    "hadamard": (Empty, 60),
    "constant": (Constant, 61),
    "reduction": (Reduction, 62),
    "evaluation": (Empty, 63),
    "gaussian": (Gaussian, 64),
    "bernoulli": (Bernoulli, 65),
    "uniform": (Uniform, 66),
    "crop": (Crop, 67),
    "dummy": (Empty, 68),
    "stop_gradient": (Empty, 69),
    "in_top_k": (TopK, 70),
    "sort": (Sort, 71),
    "weights_layer": (DimsMessage, 72),
    "tessellate": (DimsMessage, 73),
    "scatter": (Scatter, 74),
    "gather": (Gather, 75),
    "batchwise_reduce_sum": (Empty, 76),
    "permute": (Permute, 77),
    "identity_zero": (Empty, 78),
    "multidim_reduction": (MultidimReduction, 79),
    "upsample": (Upsample, 80),
    "fully_connected": (FullyConnected, 100),
    "convolution": (Convolution, 101),
    "deconvolution": (Deconvolution, 102),
    "embedding": (Embedding, 103),
    "channelwise_scale_bias": (Empty, 104),
    "entrywise_scale_bias": (Empty, 105),
    "channelwise_fully_connected": (ChannelwiseFullyConnected, 106),
    "gru": (Gru, 107),
    "cross_entropy": (CrossEntropy, 120),
    "mean_squared_error": (Empty, 121),
    "mean_absolute_error": (Empty, 122),
    "categorical_accuracy": (Empty, 123),
    "top_k_categorical_accuracy": (TopK, 124),
    "l2_norm2": (Empty, 125),
    "l1_norm": (Empty, 126),
    "matmul": (MatMul, 140),
    "dft_abs": (Empty, 141),
    "batch_normalization": (BatchNormalization, 160),
    "local_response_normalization": (LocalResponseNormalization, 161),
    "dropout": (Dropout, 162),
    "selu_dropout": (SeluDropout, 163),
    "entrywise_batch_normalization": (EntrywiseBatchNormalization, 164),
    "layer_norm": (LayerNorm, 165),
    "instance_norm": (InstanceNorm, 166),
    "elu": (Elu, 180),
    "identity": (Empty, 181),
    "leaky_relu": (LeakyRelu, 182),
    "log_softmax": (Empty, 183),
    "relu": (Empty, 184),
    "softmax": (Softmax, 185),
    "bilinear_resize": (BilinearResize, 200),
    "rotation": (Empty, 201),
    "composite_image_transformation": (Empty, 202),
    "cutout": (Empty, 203),
    "covariance": (Variance, 300),
    "variance": (Variance, 301),
    "channelwise_mean": (Empty, 302),
    "mini_batch_index": (Empty, 303),
    "mini_batch_size": (Empty, 304),
    "argmax": (Empty, 305),
    "argmin": (Empty, 306),
    "one_hot": (OneHot, 307),
    "channelwise_softmax": (ChannelwiseSoftmax, 309),
    "dist_embedding": (DistEmbedding, 311),
    "uniform_hash": (Empty, 312),
    "rowwise_weights_norms": (Empty, 313),
    "external": (External, 314),
    "categorical_random": (Empty, 406),
    "discrete_random": (DiscreteRandom, 407),
    "zero": (Zero, None),
    **{field: (OPERATORS[kind], None) for field, kind in KIND_BY_OLD_FIELD.items()},
}

# Layer types that a file may hold but that no release since 0.98 runs, and what to do about each.
RETIRED_LAYER_TYPES = {
    "target": "replace it by an explicit loss layer, as 0.98 requires",
    "reconstruction": "replace it by an explicit loss layer, as 0.98 requires",
    "motif_layer": "LBANN never expanded motifs; write out its layers",
}


class ParallelStrategy(Message, lenient=True):
    height_groups: int = wire(3)
    width_groups: int = wire(5)
    channel_groups: int = wire(7)
    filter_groups: int = wire(9)
    depth_groups: int = wire(13)
    grid_tag: int | None = wire(21)


class LayerMessage(Message):
    NOUN = "layer"

    name: str = wire(1)
    parents: tuple[str, ...] = wire(2, spaced=True)
    children: tuple[str, ...] = wire(3, spaced=True)
    weights: tuple[str, ...] = wire(4, spaced=True)
    device_allocation: str = wire(5)
    datatype: Choice = wire(6)
    hint_layer: str = wire(10)
    data_layout: str = wire(11)
    parallel_strategy: ParallelStrategy | None = wire(12)
    grid_tag: int | None = wire(13)
    freeze: bool = wire(401)
    num_neurons_from_data_reader: bool = wire()
    # No release reads these four.
    weights_data: tuple[Ignored, ...] = wire()
    top: str = wire()
    bottom: str = wire()
    type: str = wire()


LayerMessage.FIELDS.update({name: message_field(name, *declared) for name, declared in LAYER_TYPES.items()})
LayerMessage.FIELDS.update({name: message_field(name, Ignored, None) for name in RETIRED_LAYER_TYPES})
