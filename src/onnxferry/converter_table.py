"""The table of one framework's converters, by ONNX op. Its conversion, `check` and its page in the docs read it."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import onnx
import onnx_ir as ir

from onnxferry.errors import UnsupportedError, listed
from onnxferry.graph.padding import AUTO_PADS
from onnxferry.ops.discovery import modules_below

_Converter = TypeVar("_Converter")
_F = TypeVar("_F", bound=Callable[..., Any])

#: Models are raised to this opset at least. The converters take each later version as it is.
OLDEST_OPSET = 24
#: By domain, the last opset that the converters were written for. An op that changed later is refused.
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "com.microsoft": 1}

_POOLS = "AveragePool LpPool MaxPool"
# The values that converters know, by ops and attribute. So a converter may put such an attribute's text into code.
_CHOICES: dict[tuple[str, str], Sequence[object]] = {
    (f"Conv ConvInteger ConvTranspose QLinearConv {_POOLS}", "auto_pad"): AUTO_PADS,
    (_POOLS, "ceil_mode"): (0, 1),
    ("BitShift", "direction"): ("LEFT", "RIGHT"),
    ("DepthToSpace SpaceToDepth", "mode"): ("DCR", "CRD"),
    ("Gelu", "approximate"): ("none", "tanh"),
    ("GridSample Resize", "mode"): ("nearest", "linear", "cubic"),
    ("GridSample", "padding_mode"): ("zeros", "border", "reflection"),
    ("LpNormalization", "p"): (1, 2),
    ("Normalizer", "norm"): ("MAX", "L1", "L2"),
    ("Pad", "mode"): ("constant", "reflect", "edge", "wrap"),
    ("Resize", "coordinate_transformation_mode"): (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    ),
    ("Resize", "keep_aspect_ratio_policy"): ("stretch", "not_larger", "not_smaller"),
    ("Resize", "nearest_mode"): ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    ("RoiAlign", "coordinate_transformation_mode"): ("half_pixel", "output_half_pixel"),
    ("RoiAlign", "mode"): ("avg", "max"),
    ("ScatterElements ScatterND", "reduction"): ("none", "add", "mul", "max", "min", "mean"),
    ("StringNormalizer", "case_change_action"): ("NONE", "LOWER", "UPPER"),
    ("TensorScatter", "mode"): ("linear", "circular"),
    ("TfIdfVectorizer", "mode"): ("TF", "IDF", "TFIDF"),
    ("TreeEnsemble", "aggregate_function"): range(4),
    ("TreeEnsemble", "post_transform"): range(4),
    ("TreeEnsembleRegressor", "aggregate_function"): ("AVERAGE", "SUM", "MIN", "MAX"),
}
_CHOICES_BY_OP = {(op, name): values for (ops, name), values in _CHOICES.items() for op in ops.split()}


class ConverterTable(Generic[_Converter]):
    """`kind` makes an entry of a function and its traits. The modules of `package` declare the entries."""

    def __init__(self, kind: Callable[..., _Converter], package: str) -> None:
        self._kind, self._package, self._is_loaded = kind, package, False
        self._entries: dict[tuple[str, str], _Converter] = {}

    def converter(self, op_types: str, *, domain: str = "", **traits: Any) -> Callable[[_F], _F]:
        """Declares a function as the converter of these ops, which are separated by spaces."""

        def declare(convert: _F) -> _F:
            self.add(op_types, self._kind(convert, **traits), domain)
            return convert

        return declare

    def add(self, op_types: str, entry: _Converter, domain: str = "") -> None:
        for op_type in op_types.split():
            assert (domain, op_type) not in self._entries, f"{op_type} has two converters"
            self._entries[domain, op_type] = entry

    def converters(self) -> Mapping[tuple[str, str], _Converter]:
        """By domain and op."""
        if not self._is_loaded:
            list(modules_below(importlib.import_module(self._package)))
            self._is_loaded = True
        return self._entries


def why_not_converted(schema: onnx.defs.OpSchema | None, has_converter: bool) -> str | None:
    """What stands against a node's op at the model's opset, if anything."""
    if schema is None:
        return "the op does not exist at the model's opset."
    if not has_converter:
        return "there is no converter for the op."
    if schema.since_version > NEWEST_OPSETS[schema.domain]:
        return f"the op changed at opset {schema.since_version}, after its converter was written."
    return None


def refuse_unknown_choices(op_type: str, attributes: Mapping[str, Any]) -> None:
    """Refuses an attribute that picks one of several meanings, and names none of them."""
    # Some exporters leave these empty, which ONNX Runtime takes.
    may_be_empty = ("auto_pad",) if attributes.get("mode", "nearest") == "nearest" else ("nearest_mode",)
    for name, value in attributes.items():
        if value == "" and name in may_be_empty:
            continue
        if (known := _CHOICES_BY_OP.get((op_type, name))) is not None and value not in known:
            raise UnsupportedError(f"its {name} is {value!r}, not one of {listed(known)}.")


def undefined(value: ir.Value) -> UnsupportedError:
    return UnsupportedError(f"nothing computes the value {value.name!r}.")


def unknown_rank(what: str) -> str:
    return f"the rank of {what} is unknown. Declare it, or the shapes of the model's inputs."
