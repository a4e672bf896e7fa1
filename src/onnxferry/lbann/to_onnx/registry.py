"""The declaration of a layer type: its conversion, the rules for its parents, and its row in the docs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import onnx_ir as ir

from onnxferry.lbann.model.schema import Message

if TYPE_CHECKING:
    from onnxferry.lbann.to_onnx.context import LayerContext

# Called with the context, the layer's parameters and one value for each parent.
LayerConverter = Callable[..., "ir.Value | Sequence[ir.Value]"]


@dataclass(frozen=True)
class LayerType:
    kind: str
    convert: LayerConverter
    # How many parents it takes; None is one or more.
    parents: int | None = 1
    same_shapes: bool = False
    # "size" lets a hint layer set the output's size, and "shape" only rearrange its entries.
    hint: Literal["size", "shape"] | None = None
    has_weights: bool | Callable[[Any], bool] = False
    is_loss: bool = False
    # Whether a recorded run of a real LBANN confirms the conversion.
    compared: bool = True
    note: str = ""

    def uses_weights(self, params: Message) -> bool:
        return self.has_weights(params) if callable(self.has_weights) else self.has_weights


CONVERTERS: dict[str, LayerType] = {}


def converts(*kinds: str, **traits: Any) -> Callable[[LayerConverter], LayerConverter]:
    """Registers a converter for these layer types. `traits` are the other fields of LayerType."""

    def register(convert: LayerConverter) -> LayerConverter:
        CONVERTERS.update({kind: LayerType(kind, convert, **traits) for kind in kinds})
        return convert

    return register


def entrywise(kind: str, expression: Callable[..., ir.Value], parents: int = 1, **traits: Any) -> None:
    """Registers an operator that has no parameters, as an expression of the context and its operands."""

    def convert(c: "LayerContext", params: Message, *operands: ir.Value) -> ir.Value:
        return expression(c, *operands)

    converts(kind, parents=parents, same_shapes=True, hint="shape", **traits)(convert)
