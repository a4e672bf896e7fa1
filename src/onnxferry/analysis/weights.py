"""Which of a model's constants training would change. ONNX does not say, so their names, forms and uses must tell."""

import re
from collections.abc import Iterable
from typing import cast

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.result import SMALL
from onnxferry.data import storable
from onnxferry.graph.constants import stored_tensor
from onnxferry.graph.exported_names import names_in_note
from onnxferry.graph.op_families import RESHAPING
from onnxferry.graph.origins import origin_of
from onnxferry.graph.reachability import reached
from onnxferry.graph.schemas import op_names
from onnxferry.graph.tensors import FLOAT_TYPES, array_of
from onnxferry.training import ROLE, WeightRole

_DOTTED = re.compile(r"[\w-]+(\.[\w-]+)+")
# The patterns below are for a name's last part. The others name modules, and `mask_head` has kernels like any other.
_TABLES = "mask|masked_bias|cache|cached|buffer|table|freq|freqs|basis|anchors?|running_mean|running_var|pe"
_TABLE_NAME = re.compile(rf"(?i)(^|_)({_TABLES})($|[_\d])")
# These are trained, whatever else they hold: `mask_token`, `relative_position_bias_table`, `mask_fcn1_w`.
_PARAMETER_NAME = re.compile(
    r"(?i)(^|(?<!masked)_)("
    r"(weights?|bias|kernel|gamma|beta|token|embed(dings?)?|bias_table|(layer|logit)_scale|[wb]_\d)[_\d]*$"
    r"|(conv|fcn?|logits)\d*_[wb]$"
    rf"|(weight|bias)_(?!(.*_)?({_TABLES}|scales?|zero_point)($|[_\d]))"
    r")"
)
_MADE_UP_NAME = re.compile(r"(?i)(val|const(?!_fold)|constant|scalar)($|[_\d])")
_LARGEST_MASK, _MASKING_VALUE = 2**22, 1e4

_VIEWS = RESHAPING | op_names("Cast Transpose")
_PRODUCTS = op_names("Einsum Gemm MatMul")
_NORMS = op_names("GroupNormalization InstanceNormalization LayerNormalization RMSNormalization")
#: The places of the inputs that a layer holds as its parameters.
_LAYER_INPUTS = {
    **dict.fromkeys(op_names("Einsum MatMul PRelu"), (1,)),
    **dict.fromkeys(_NORMS | op_names("BatchNormalization Conv ConvTranspose Gemm"), (1, 2)),
    **dict.fromkeys(op_names("GRU LSTM RNN"), (1, 2, 3)),
}


Uses = Iterable[tuple[ir.Node, int]]


def role_of(source: ir.Value | None, tensor: ir.TensorProtocol, uses: Uses | None = None) -> WeightRole:
    """The role of a stored constant, or of one computed from its `main_source`, in these uses or else in all."""
    if source is not None and (role := source.meta.get(ROLE)):
        return cast("WeightRole", role)
    if tensor.dtype not in FLOAT_TYPES or not tensor.size:
        return "buffer"
    if source is not None:
        if role := _noted_role(source):
            return role
        # The bodies of ops bring small constants of their own.
        if _is_table(source) or (origin_of(source) is None and tensor.size <= SMALL):
            return "buffer"
        stored = tensor if uses is None else stored_tensor(source)
        # What is folded from a mask need not look like one, nor the reverse.
        if _looks_learned(source, tensor) and (stored is None or stored is tensor or _looks_learned(source, stored)):
            return "parameter"
        uses = (use for view in reached([source], _views) for use in view.uses()) if uses is None else uses
    # One use of each kind is enough, and each may read the whole tensor. An Add counts by what it adds to.
    kinds = {(node.domain, node if node.op_type == "Add" else node.op_type, at): (node, at) for node, at in uses or ()}
    return "parameter" if any(_is_held_by_layer(*use, source, tensor) for use in kinds.values()) else "buffer"


def main_source(operands: Iterable[tuple[ir.Value | None, bool]], size: int) -> ir.Value | None:
    """The stored constant whose role passes to `size` numbers that are computed from some, each trained or not.

    A kernel times its mask is still a kernel, and a table times a learned number is still a table.
    """
    ranks = {}
    for value, is_trained in operands:
        tensor = None if value is None else stored_tensor(value)
        if value and tensor is not None and tensor.dtype in FLOAT_TYPES and (tensor.size > 1 or size == 1):
            ranks[value] = not is_trained, _is_table(value), not value.is_initializer()
    return min(ranks, key=ranks.__getitem__, default=None)


def is_neutral(tensor: ir.TensorProtocol, place: int) -> bool:
    """Whether a norm's scale (input 1) is all ones, or its bias all zeros. PyTorch writes those for missing ones."""
    return bool((storable(array_of(tensor)) == (place == 1)).all())


def is_uniform(tensor: ir.TensorProtocol) -> bool:
    array = storable(array_of(tensor))
    return bool(array.size and array.min() == array.max())


def _is_view(node: ir.Node) -> bool:
    return not node.domain and node.op_type in _VIEWS


def _views(value: ir.Value) -> list[ir.Value]:
    return [view for node, place in value.uses() if not place and _is_view(node) for view in node.outputs]


def _stored_matrix(node: ir.Node) -> ir.Value | None:
    """What a product reads as its second operand, if that is stored."""
    matrix = node.inputs[1] if node.op_type in _PRODUCTS and len(node.inputs) > 1 else None
    while matrix and (view := matrix.producer()) and _is_view(view):
        matrix = view.inputs[0]
    return matrix if matrix and stored_tensor(matrix) is not None else None


def _is_held_by_layer(node: ir.Node, place: int, source: ir.Value | None, tensor: ir.TensorProtocol) -> bool:
    """Whether the node reads it as its kernel, matrix, bias, scale, slope or embedding."""
    is_initializer, is_vector = bool(source and source.is_initializer()), tensor.shape[-1:] == (tensor.size,)
    if node.domain:
        return False
    if node.op_type == "Add":
        # What a model's code adds by itself, such as an offset, is in a Constant node, unlike its weights.
        matrices = (x for x in map(_stored_matrix, node.predecessors()) if x and x.is_initializer() <= is_initializer)
        widths = (size for matrix in matrices for size in cast("ir.TensorProtocol", stored_tensor(matrix)).shape)
        return is_vector and tensor.size in widths and not _is_mask(tensor, False)
    if node.op_type == "Gather":
        is_named = source is not None and "embed" in str(source.name).lower()
        return is_initializer and is_named and not place and len(tensor.shape) == 2
    if place not in _LAYER_INPUTS.get(node.op_type, ()):
        return False
    if node.op_type in _NORMS:
        return not is_neutral(tensor, place)
    if node.op_type in _PRODUCTS and not (len(tensor.shape) == 2 if place == 1 else is_vector):
        return False
    # A kernel that sums or averages does not start out as a layer's would.
    is_kernel = place == 1 and len(tensor.shape) > 1 and node.op_type != "PRelu" and tensor.size > 1
    return not (is_kernel and (is_uniform(tensor) or _is_mask(tensor, False)))


def _is_table(value: ir.Value) -> bool:
    """Whether its name says that it is no parameter, even where a layer reads it."""
    # A layer may well call its weight a scale.
    return _is_named_as_table(name := value.name or "") and not name.endswith("scale")


def _looks_learned(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """By its name and values: it is no table, no mask, no plain number, and no constant that an exporter has named."""
    name = value.name or ""
    if not (is_dotted(name) or value.is_initializer()) or _is_named_as_table(name):
        return False
    is_named_as_parameter = _is_named_as_parameter(name)
    if not is_named_as_parameter and (tensor.size == 1 or _MADE_UP_NAME.match(_last_part(name))):
        return False
    return not _is_mask(tensor, is_named_as_parameter)


def _noted_role(value: ir.Value) -> WeightRole | None:
    """The role by the notes of PyTorch's newer exporter."""
    if kind := value.metadata_props.get("pkg.torch.export.graph_signature.InputSpec.kind"):
        return "parameter" if kind == "PARAMETER" else "buffer"
    sources = names_in_note(value.metadata_props.get("pkg.onnxscript.optimizer.folded_from", ""))
    if any(map(_is_named_as_parameter, sources)):
        return None
    return "buffer" if any(map(_is_named_as_table, sources)) else None


def _is_named_as_table(name: str) -> bool:
    is_named = _TABLE_NAME.search(_last_part(name)) or name.lower().endswith(("_scale", "_scales", "_zero_point"))
    return bool(is_named and not _is_named_as_parameter(name))


def _is_named_as_parameter(name: str) -> bool:
    return bool(_PARAMETER_NAME.search(_last_part(name)))


def _last_part(name: str) -> str:
    """Without what exporters add: it is `mask` in `attention.mask.1` and in `attention/mask/read:0`."""
    parts = reversed(re.split(r"[./:]", name))
    return next((part for part in parts if not re.fullmatch(r"\d*|read(_+\d+)?", part)), "")


def is_dotted(name: str | None) -> bool:
    """Whether a tensor is named as frameworks name their parameters: `encoder.0.weight`."""
    return bool(name and _DOTTED.fullmatch(name) and re.search(r"\..*[A-Za-z]|^[^.]+\.[^.]+\.", name))


def _is_mask(tensor: ir.TensorProtocol, is_named_as_parameter: bool) -> bool:
    """Whether it holds two values alone, or an infinity.

    A bias may start so, but GPT-2 calls its mask a bias too: square, of 0 and either 1 or what a softmax turns to 0.
    """
    is_square = len(tensor.shape) > 1 and tensor.shape[-1] == tensor.shape[-2]
    if tensor.size == 1 or (not is_square and (is_named_as_parameter or tensor.size > _LARGEST_MASK)):
        return False
    array = storable(array_of(tensor))
    if tensor.size > _LARGEST_MASK and len(np.unique(array.flat[:SMALL])) > 2:
        return False
    low, high = array.min(), array.max()
    if not np.isfinite([low, high]).all():
        return True
    if low == high or array.size == 2 or not ((array == low) | (array == high)).all():
        return False
    return not is_named_as_parameter or (low, high) == (0, 1) or bool(high == 0 and low <= -_MASKING_VALUE)
