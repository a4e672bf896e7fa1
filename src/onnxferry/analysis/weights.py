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
_BUFFER_NAME = re.compile(
    r"(?i)(^|[._/])(mask|cache|cached|buffer|table|freq|freqs|basis|anchors?|running_mean|running_var|pe)($|[._/:\d])"
    r"|_(scales?|zero_point)$"
)
# These are trained, whatever else their names hold: `mask_head.conv.weight`, `relative_position_bias_table`.
_PARAMETER_NAME = re.compile(
    r"(?i)(^|[._/])(weight|bias|kernel|gamma|beta|token|embed(dings?)?|bias_table|(layer|logit)_scale)([_:]\d+)*$"
)
_MADE_UP_NAME = re.compile(r"(?i)(^|/)(val|const(?!_fold)|constant|scalar)($|[_.:\d])")
_LARGEST_MASK, _MASKING_VALUE = 2**22, 1e4


def role_of(value: ir.Value, tensor: ir.TensorProtocol) -> WeightRole:
    name = value.name or ""
    if role := _stated_role(value, tensor):
        return role
    is_weight = is_dotted(name) or (value.is_initializer() and tensor.size > 1)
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
    is_fixed = not tensor.size or _is_named_as_table(name, tensor) or _MADE_UP_NAME.search(name)
    return not is_fixed and not _is_mask(tensor, is_named_as_parameter=bool(_PARAMETER_NAME.search(name)))


def _stated_role(value: ir.Value, tensor: ir.TensorProtocol) -> WeightRole | None:
    """The role by the word of the model's source, or by the notes of PyTorch's newer exporter."""
    role: WeightRole | None = value.meta.get(ROLE)
    if role or tensor.dtype not in FLOAT_TYPES or not tensor.size:
        return role
    if kind := value.metadata_props.get("pkg.torch.export.graph_signature.InputSpec.kind"):
        return "parameter" if kind == "PARAMETER" else "buffer"
    sources = names_in_note(value.metadata_props.get("pkg.onnxscript.optimizer.folded_from", ""))
    if any(map(_PARAMETER_NAME.search, sources)):
        return None
    return "buffer" if any(map(_BUFFER_NAME.search, sources)) else None


def _is_named_as_table(name: str, tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype not in FLOAT_TYPES or bool(_BUFFER_NAME.search(name) and not _PARAMETER_NAME.search(name))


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
