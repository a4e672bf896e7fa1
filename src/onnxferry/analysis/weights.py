"""Which of a model's constants training would change. ONNX does not say, so their names and forms must tell."""

import re

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.result import SMALL
from onnxferry.data import storable
from onnxferry.graph.exported_names import names_in_note
from onnxferry.graph.origins import origin_of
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


def role_of(value: ir.Value, tensor: ir.TensorProtocol) -> WeightRole:
    name = value.name or ""
    if role := _stated_role(value, tensor):
        return role
    is_weight = (is_dotted(name) or value.is_initializer()) and (tensor.size > 1 or _is_named_as_parameter(name))
    # The bodies of ops bring small constants of their own.
    is_weight = is_weight and (origin_of(value) is not None or tensor.size > SMALL)
    return "parameter" if is_weight and _looks_learned(name, tensor) else "buffer"


def is_table(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """Whether it is no parameter even where a layer reads it as its kernel, matrix or bias."""
    if role := _stated_role(value, tensor):
        return role == "buffer"
    # A layer may well call its weight a scale.
    return _is_named_as_table(name := value.name or "", tensor) and not name.endswith("scale")


def _looks_learned(name: str, tensor: ir.TensorProtocol) -> bool:
    """By its name and values: it is no table, no mask, and no constant that an exporter has named."""
    is_named_as_parameter = _is_named_as_parameter(name)
    is_made_up = not is_named_as_parameter and _MADE_UP_NAME.match(_last_part(name))
    is_fixed = not tensor.size or is_made_up or _is_named_as_table(name, tensor)
    return not is_fixed and not _is_mask(tensor, is_named_as_parameter)


def _stated_role(value: ir.Value, tensor: ir.TensorProtocol) -> WeightRole | None:
    """The role by the word of the model's source, or by the notes of PyTorch's newer exporter."""
    role: WeightRole | None = value.meta.get(ROLE)
    if role or tensor.dtype not in FLOAT_TYPES or not tensor.size:
        return role
    if kind := value.metadata_props.get("pkg.torch.export.graph_signature.InputSpec.kind"):
        return "parameter" if kind == "PARAMETER" else "buffer"
    sources = names_in_note(value.metadata_props.get("pkg.onnxscript.optimizer.folded_from", ""))
    if any(map(_is_named_as_parameter, sources)):
        return None
    return "buffer" if any(_is_named_as_table(source, tensor) for source in sources) else None


def _is_named_as_table(name: str, tensor: ir.TensorProtocol) -> bool:
    is_named = _TABLE_NAME.search(_last_part(name)) or name.lower().endswith(("_scale", "_scales", "_zero_point"))
    return tensor.dtype not in FLOAT_TYPES or bool(is_named and not _is_named_as_parameter(name))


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
