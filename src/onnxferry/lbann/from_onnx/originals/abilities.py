"""Which of LBANN's layers can be written for which device and data layout."""

from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.operator_messages import OPERATORS
from onnxferry.lbann.model.releases import FIRST_RELEASE
from onnxferry.lbann.model.schema import Message

# `external` would make LBANN load a library that the ONNX model names. The cross-grid layers need subgrids, which the
# ONNX model does not record, `dist_embedding` a special build, and `zero` ended with 0.98.
NEVER_WRITTEN = frozenset({"input", "external", "cross_grid_sum", "cross_grid_sum_slice", "dist_embedding", "zero"})
_MODEL_PARALLEL = OPERATORS.keys() | set(
    """batchwise_reduce_sum bernoulli categorical_accuracy concatenation constant covariance cross_entropy dropout dummy
    elu entrywise_batch_normalization entrywise_scale_bias evaluation fully_connected gaussian hadamard identity
    identity_zero in_top_k l1_norm l2_norm2 layer_norm leaky_relu log_softmax mean_absolute_error mean_squared_error
    mini_batch_index mini_batch_size one_hot reduction relu reshape rowwise_weights_norms selu_dropout slice softmax
    split stop_gradient sum tessellate top_k_categorical_accuracy uniform uniform_hash variance weighted_sum
    weights_layer""".split()  # noqa: SIM905
)


def needs_0_105(kind: str, params: Message) -> bool:
    return FIRST_RELEASE.get(kind) == "0.105" or (isinstance(params, messages.LayerNorm) and params.start_dim != 0)


def layout_for(kind: str, params: Message, wanted: str) -> str:
    """The wanted data layout, if the layer has it."""
    is_flat = not isinstance(params, messages.SliceLayer | messages.Concatenation) or params.axis == 0
    return wanted if wanted == "model_parallel" and kind in _MODEL_PARALLEL and is_flat else "data_parallel"
