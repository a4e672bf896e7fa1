"""Normalizations."""

import numpy as np

from onnxferry.analysis.types import fixed_sizes
from onnxferry.analysis.weights import is_neutral
from onnxferry.errors import UnsupportedError
from onnxferry.graph.tensors import tensor_of
from onnxferry.torch.builder import dtype_code
from onnxferry.torch.call import TorchCall, argument, keywords, option
from onnxferry.torch.dtypes import T, literal
from onnxferry.torch.program import Argument, StateEntry
from onnxferry.torch.registry import converter
from onnxferry.torch.values import code_of

_NO_BATCHES_YET = {"num_batches_tracked": StateEntry(T.INT64, (), lambda: np.zeros((), np.int64))}


def _epsilon(n: TorchCall) -> Argument:
    return option("eps", n.attr("epsilon"), 1e-5)


def _like_input(n: TorchCall, place: int) -> str:
    return n[place] if n.dtype(place) == n.dtype(0) else f"{n[place]}.to({n[0]}.dtype)"


def _is_missing(n: TorchCall, place: int) -> bool:
    """Whether a scale or a bias is left out, or fixed at what changes nothing."""
    if (constant := n.constant(place)) is None:
        return not n.has(place)
    return constant.role == "buffer" and is_neutral(tensor_of(constant.stored.read()), place)


def _scale_and_bias(n: TorchCall) -> str:
    """The arguments of a function, each after a comma."""
    places = () if _is_missing(n, 1) and _is_missing(n, 2) else (1,) if _is_missing(n, 2) else (1, 2)
    return "".join(f", {n[place]}" for place in places)


def _channels(n: TorchCall) -> int | None:
    """The count of channels, if a layer could hold the scale."""
    scale = n.constant(1)
    return scale.size if scale is not None and n.dtype(1) == n.dtype(0) else None


@converter("BatchNormalization", note="It follows `train()` and `eval()`, unless the node has `training_mode`.")
def batch_normalization(n: TorchCall) -> str | tuple[str, ...]:
    rank, channels = n.rank(0), _channels(n)
    if n.attr("training_mode"):
        inputs = ", ".join(n[place] for place in range(5))
        return n.unpack(f"batch_norm_step({inputs}, {literal(n.attr('momentum'))}, {literal(n.attr('epsilon'))})", 3)
    x = n[0] if rank > 1 else f"{n[0]}[:, None]"
    momentum = round(1 - float(literal(n.training.get("decay", n.attr("momentum")))), 12)
    arguments = [argument("num_features", channels), _epsilon(n), option("momentum", momentum, 0.1)]
    tensors = {"weight": 1, "bias": 2, "running_mean": 3, "running_var": 4}
    if n.training.get("is_entrywise"):
        arguments.append(option("affine", False, True))
        tensors = {"running_mean": 3, "running_var": 4}
    # The layers have no form for more than three spatial axes, so those are joined.
    shape, x = (f".view_as({x})", f"{x}.flatten(2)") if rank > 5 else ("", x)
    kind = f"{'Lbann' if n.training else 'nn.'}BatchNorm{rank - 2 if 3 <= rank <= 5 else 1}d"
    biased = ["unbiased = False"] if n.training and not n.training["is_unbiased"] else []
    if channels and (layer := n.layer(kind, arguments, tensors, further=_NO_BATCHES_YET, adjustments=biased)):
        y = f"{layer}({x}){shape}"
    elif n.training:
        raise UnsupportedError("it shares only some of its weights, or has them in another type than its input.")
    else:
        mean, variance, scale, bias = (_like_input(n, place) for place in (3, 4, 1, 2))
        y = f"F.batch_norm({x}, {mean}.detach(), {variance}.detach(), {scale}, {bias}{keywords(_epsilon(n))}){shape}"
    return y if rank > 1 else f"{y}[:, 0]"


@converter("InstanceNormalization")
def instance_normalization(n: TorchCall) -> str:
    shape, channels = n.shape(0) or (), _channels(n)
    arguments = [argument("num_features", channels), _epsilon(n), option("affine", True, False)]
    # PyTorch's layer refuses a single position.
    fits = channels and 3 <= len(shape) <= 5 and any(size != 1 for size in shape[2:])
    if fits and (layer := n.layer(f"nn.InstanceNorm{len(shape) - 2}d", arguments, {"weight": 1, "bias": 2})):
        return f"{layer}({n[0]})"
    return f"torch.group_norm({n[0]}, {n.size(0, 1)}{_scale_and_bias(n)}{keywords(_epsilon(n))})"


@converter("GroupNormalization")
def group_normalization(n: TorchCall) -> str:
    groups, channels = n.attr("num_groups"), _channels(n)
    arguments = [argument("num_groups", groups), argument("num_channels", channels), _epsilon(n)]
    if channels and (layer := n.layer("nn.GroupNorm", arguments, {"weight": 1, "bias": 2})):
        return f"{layer}({n[0]})"
    return f"torch.group_norm({n[0]}, {groups}{_scale_and_bias(n)}{keywords(_epsilon(n))})"


@converter("LayerNormalization RMSNormalization")
def layer_normalization(n: TorchCall) -> tuple[str, ...]:
    axis, is_rms = n.attr("axis"), n.op_type == "RMSNormalization"
    epsilon = option("eps", n.attr("epsilon"), None) if is_rms else _epsilon(n)
    function, sizes = "F.rms_norm" if is_rms else "F.layer_norm", fixed_sizes(n.shape(1))
    # Where the input's last size is not known, a scale of more than one element tells it.
    fits = sizes is not None and (sizes == (n.shape(0) or ())[axis:] or (axis == -len(sizes) and 1 not in sizes))
    if sizes and fits and n.dtype(1) == n.dtype(0) and (not n.has(2) or n.shape(2) == sizes):
        arguments = [argument("normalized_shape", sizes[0] if len(sizes) == 1 else sizes), epsilon]
        tensors = {"weight": 1} if _is_missing(n, 2) else {"weight": 1, "bias": 2}
        arguments += [] if is_rms else [option("bias", "bias" in tensors, True)]
        if layer := n.layer("nn.RMSNorm" if is_rms else "nn.LayerNorm", arguments, tensors):
            y = f"{layer}({n[0]})"
        else:
            y = f"{function}({n[0]}, {code_of(sizes)}{_scale_and_bias(n)}{keywords(epsilon)})"
    else:
        y = f"{function}({n[0]}, {n[0]}.shape[{axis}:]{keywords(epsilon)})"
        y = f"{y} * {n[1]}" if n.dtype(1) == n.dtype(0) else f"{y}.to({n[1]}.dtype) * {n[1]}"
        y += f" + {n[2]}" if n.has(2) else ""
    if not n.wants(1) and not n.wants(2):
        return (y,)
    x = f"{n[0]}.to({dtype_code(T(n.attr('stash_type')))})"
    return y, *n.unpack(f"layer_statistics({x}, {axis}, {literal(n.attr('epsilon'))})", 2)


@converter("LpNormalization", is_precise=True)
def lp_normalization(n: TorchCall) -> str:
    norm = n.let(f"torch.linalg.vector_norm({n[0]}, {n.attr('p')}, {n.attr('axis')}, keepdim=True)", "norm")
    return f"{n[0]} / torch.where({norm} == 0, 1, {norm})"


@converter("LRN", is_precise=True)
def local_response_normalization(n: TorchCall) -> str:
    size = n.attr("size")
    options = [
        option("alpha", n.attr("alpha"), 1e-4),
        option("beta", n.attr("beta"), 0.75),
        option("k", n.attr("bias"), 1.0),
    ]
    if size % 2:
        call = f"F.local_response_norm({n[0]}, {size}{keywords(*options)})"
        return n.stateless("nn.LocalResponseNorm", [argument("size", size), *options], call)
    # A window of even size leans the other way in PyTorch.
    return f"F.local_response_norm({n[0]}.flip(1), {size}{keywords(*options)}).flip(1)"


@converter("Scaler", domain="ai.onnx.ml")
def scaler(n: TorchCall) -> str:
    offset, scale = (
        f"torch.tensor({code_of(n.attr(name, [default]))}, {n.options()})"
        for name, default in (("offset", 0), ("scale", 1))
    )
    return f"(({n[0]} - {offset}) * {scale}).to({dtype_code(T.FLOAT)})"


@converter("Binarizer", domain="ai.onnx.ml")
def binarizer(n: TorchCall) -> str:
    return f"({n[0]}.double() > {literal(float(n.attr('threshold')))}).to({n[0]}.dtype)"
