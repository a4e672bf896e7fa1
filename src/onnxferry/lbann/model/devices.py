"""Which layers run on one device alone, and which give other results on a CPU than on a GPU."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.network import Layer, Network, Tensor
from onnxferry.lbann.model.operator_messages import NotEqual
from onnxferry.lbann.model.schema import Message

CPU_ONLY = frozenset(
    """argmax argmin unpooling rotation cutout composite_image_transformation categorical_random
    discrete_random""".split()  # noqa: SIM905
)
_GPU_ONLY = frozenset({"upsample", "uniform_hash", "permute", "multidim_reduction", "gru"})
_NEVER_NEGATIVE = frozenset({"relu", "abs", "square", "sigmoid", "exp", "softmax", "channelwise_softmax", "softplus"})
# These give no negative value if they read none.
_KEEP_SIGN = frozenset(
    """identity reshape split slice concatenation stop_gradient dropout permute crop tessellate upsample bilinear_resize
    pooling sum hadamard add multiply max min leaky_relu elu tanh sqrt""".split()  # noqa: SIM905
)


def needs_gpu(kind: str, params: Message) -> bool:
    """Whether a CPU build without oneDNN refuses the layer."""
    if isinstance(params, messages.Convolution):
        return params.groups not in (None, 1) or any(step != 1 for step in params.dilation)
    if isinstance(params, messages.Pooling):
        return params.pool_mode == "average_no_pad"
    return kind in _GPU_ONLY or (isinstance(params, messages.Softmax) and params.softmax_mode == "channel")


def softmax_floor(dtype: np.dtype[Any]) -> float:
    """The least probability that a GPU gives."""
    return math.sqrt(np.finfo(dtype).smallest_normal)


def gives_no_negative(kind: str, params: Message, *, reads_none: bool) -> bool:
    """Whether a layer's output cannot be negative. `reads_none` says so of all its inputs."""
    is_norm = isinstance(params, messages.LocalResponseNormalization) and min(params.lrn_k, params.lrn_alpha) >= 0
    return kind in _NEVER_NEGATIVE or (reads_none and (kind in _KEEP_SIGN or is_norm))


def never_negative(network: Network) -> set[str]:
    """The layers whose outputs cannot be negative."""
    found: set[str] = set()
    for layer in network.order:
        if gives_no_negative(layer.kind, layer.params, reads_none=_reads_only(layer, found)):
            found.add(layer.name)
    return found


def device_differences(network: Network, layers: list[Layer], outputs: list[Tensor]) -> dict[Layer, str]:
    """Those of the layers that make the outputs depend on the device, each with the cause."""
    causes = {
        layer: cause
        for layer in layers
        if not layer.pinned_to_cpu and (cause := device_difference(layer.params, layer.dtype))
    }
    if pools := [layer for layer in causes if layer.kind == "pooling"]:
        # Padding that counts as 0 only raises negative maxima to 0, as a relu before or after the layer does too.
        positive = never_negative(network)
        exposed = {tensor.layer for tensor in outputs}
        exposed.update(parent for layer in layers if layer.kind != "relu" for parent in layer.parents)
        for pool in pools:
            if pool.name not in exposed or _reads_only(pool, positive):
                del causes[pool]
    return causes


def _reads_only(layer: Layer, allowed: set[str]) -> bool:
    read = (layer.overwritten.get(index, tensor) for index, tensor in enumerate(layer.inputs))
    return all(tensor is not None and tensor.layer in allowed for tensor in read)


def device_difference(params: Message, dtype: DTypeLike | None) -> str | None:
    """How a layer that computes in this type gives other results on a CPU than on a GPU, if it does."""
    if isinstance(params, messages.Pooling) and params.pool_mode == "max" and any(params.pool_pads):
        return "a CPU counts the padding as 0, and a GPU ignores it"
    if isinstance(params, messages.LocalResponseNormalization):
        if params.window_width > 1 and params.lrn_alpha and params.lrn_beta:
            return "a CPU applies alpha to the sum of squares, and a GPU to their mean"
    elif isinstance(params, NotEqual) and params.inverted_on_gpu:
        return "up to LBANN 0.99, a GPU gives 1 for equal entries and a CPU gives 0"
    elif isinstance(params, messages.Softmax) and dtype == np.float16 and not params.floor_on_cpu:
        # In wider types the floor is at most 1.1e-19.
        return "in half precision, a GPU raises small results to 0.0078, and a CPU does not"
    return None
