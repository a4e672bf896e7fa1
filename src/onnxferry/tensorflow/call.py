"""What a converter is given: one node's inputs and attributes, and the means to convert its bodies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.nodes import Inferred, detached, infer_node
from onnxferry.analysis.result import Analysis
from onnxferry.analysis.symbolic import symbol
from onnxferry.analysis.types import Shape, TypeAndShape, without_symbols
from onnxferry.errors import UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.origins import origin_path
from onnxferry.graph.schemas import attribute_value
from onnxferry.tensorflow.containers import Item, SequenceValue
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.profile import TfProfile
from onnxferry.tensorflow.sizes import TfSize, shaped
from onnxferry.tensorflow.tensors import (
    Computed,
    NamedWeight,
    Order,
    TensorOperand,
    TfConstant,
    aligned,
    channels_last,
    onnx_type,
)
from onnxferry.tensorflow.types import DType, UnknownRankError, kernel_type


class AbandonedError(Exception):
    """A body's results are missing, because something that they depend on has been refused already."""


@dataclass
class Call:
    node: ir.Node
    schema: onnx.defs.OpSchema
    opset: int
    inputs: list[Item | None]
    analysis: Analysis
    profile: TfProfile
    #: Converts a body, given its inputs, and returns its outputs.
    run: Callable[[ir.Graph, Sequence[Item]], list[Item]]
    #: Reports that a type is computed in another.
    note_cast: Callable[[str, str], None]

    def __getitem__(self, place: int) -> TfTensor:
        """An input in ONNX's layout, or None if it is left out."""
        return self.tensor(place).get() if self.has(place) else None

    def has(self, place: int) -> bool:
        return place < len(self.inputs) and self.inputs[place] is not None

    def wants(self, place: int) -> bool:
        """Whether anything reads this output."""
        outputs = self.node.outputs
        return place < len(outputs) and scopes.is_used(outputs[place])

    def item(self, place: int) -> Item:
        item = self.inputs[place] if self.has(place) else None
        if item is None:
            raise UnsupportedError(f"input {place} is missing.")
        return item

    def tensor(self, place: int) -> TensorOperand:
        if not isinstance(item := self.item(place), TensorOperand):
            raise UnsupportedError(f"input {place} is not a tensor.")
        return item

    def tensors(self) -> list[TensorOperand]:
        return [self.tensor(place) for place in range(len(self.inputs))]

    def sequence(self, place: int) -> SequenceValue:
        if not isinstance(item := self.item(place), SequenceValue):
            raise UnsupportedError(f"input {place} is not a sequence.")
        return item

    def ranked(self, place: int, rank: int | None = None) -> TensorOperand:
        """An input of known rank. If TensorFlow cannot tell, it is `rank` or the model's word, checked in each run."""
        tensor, value = self.tensor(place), self.node.inputs[place]
        if tensor.shape is not None:
            return tensor
        if rank is None and (shape := self.analysis.likely_shape(value)) is not None:
            rank = len(shape)
        if rank is None:
            raise UnknownRankError(place)
        return Computed(tf.ensure_shape(tensor.get(), [None] * rank), narrow=tensor.narrow)

    def ranked_pair(self, first: int, second: int) -> tuple[TensorOperand, TensorOperand]:
        """Two inputs of one rank, which either may tell."""
        shape = self.tensor(second).shape
        x = self.ranked(first, None if shape is None else len(shape))
        return x, self.ranked(second, x.rank)

    def infer(self, contents: Sequence[NDArray[Any] | None], *, with_symbols: bool = False) -> Inferred:
        """The analysis of the node on TensorFlow's shapes, which may tell more than the model's."""
        types: list[TypeAndShape | None] = [None] * len(self.inputs)
        for place in filter(self.has, range(len(types))):
            x = self.tensor(place)
            shape: Shape | None = x.shape
            if with_symbols and shape:
                shape = tuple(symbol(f"?{place}.{axis}") if size is None else size for axis, size in enumerate(shape))
            types[place] = TypeAndShape(ir.TensorType(onnx_type(x)), shape)
        return infer_node(detached(self.node, types), self.opset, contents)

    def shaped(self, y: TfTensor) -> TfTensor:
        """Tells TensorFlow the result's sizes, as far as the shapes and the vector in the last input decide them."""
        contents = [*[None] * (len(self.inputs) - 1), known_contents(self.inputs[-1])]
        shape = next((output.shape for output in self.infer(contents, with_symbols=True).outputs), None)
        return y if shape is None else shaped(y, without_symbols(shape))

    def const(self, place: int) -> NDArray[Any] | None:
        return self.tensor(place).array() if self.has(place) else None

    def scalar(self, place: int, default: Any = None) -> TfSize:
        """An integer input of one element."""
        if not self.has(place):
            return default
        found = self.const(place)
        return tf.cast(tf.reshape(self[place], []), tf.int64) if found is None else int(found.item())

    def ints(self, place: int, count: int | None = None) -> list[TfSize]:
        """The elements of an integer input: Python's integers where they are known. Empty if it is left out."""
        if not self.has(place):
            return []
        tensor = self.tensor(place)
        if (found := tensor.array()) is not None:
            return [int(item) for item in found.ravel()]
        count = count if tensor.count is None else tensor.count
        if count is None:
            raise UnsupportedError(f"the length of input {place} is unknown.")
        elements = [None] * count if tensor.known is None else tensor.known.ravel().tolist()
        items = tf.unstack(tf.cast(tf.reshape(tensor.get(), [count]), tf.int64)) if count else []
        return [item if known is None else int(known) for item, known in zip(items, elements, strict=True)]

    def attr(self, name: str, default: Any = None) -> Any:
        return attribute_value(self.node, self.schema, name, default)

    def constant(self, data: Any, dtype: DType = tf.int64) -> TfConstant:
        return TfConstant.holding(self.profile.weights, data, dtype)

    def weight(self, name: str, data: Any, dtype: DType, place: int | None = None) -> TfTensor:
        """A weight in the node's attributes, or one that follows from this input and is trainable if that is."""
        origin = None if place is None else self.tensor(place)
        trainable = origin is None or bool(isinstance(origin, TfConstant) and origin.source and origin.source.trainable)
        made, name = self.constant(data, dtype), f"{origin_path(self.node)}/{name}"
        made.source = NamedWeight((name, made.array().tobytes()), name, trainable, tuple(range(made.rank)))
        return made.get()

    def pointwise(self, compute: Callable[..., TfTensor]) -> TensorOperand:
        """Applies a function to the inputs in the layout at hand."""
        given = [place for place in range(len(self.inputs)) if self.has(place)]
        operands, order = aligned([self.tensor(place) for place in given])
        by_place = dict(zip(given, operands, strict=True))
        return Computed(compute(*(by_place.get(place) for place in range(len(self.inputs)))), order)

    def kernel(self, name: str, compute: Callable[..., TfTensor], *operands: TfTensor) -> TfTensor:
        """`compute(*operands)`, by way of a wider type if TensorFlow's op `name` has no kernel for theirs."""
        dtype = operands[0].dtype
        wide = kernel_type(name, dtype)
        if wide == dtype:
            return compute(*operands)
        self.note_cast(dtype.name, wide.name)
        result = compute(*(tf.cast(x, wide) for x in operands))
        return tf.cast(result, dtype) if result.dtype == wide else result

    def image_order(self, rank: int, dtype: DType) -> Order:
        """The layout of convolutions and pools. Only 32-bit and 16-bit floats have channels-first kernels."""
        return None if self.profile.device == "gpu" and dtype in (tf.float32, tf.float16) else channels_last(rank)


def known_contents(item: Item | None) -> NDArray[Any] | None:
    """Those of a small constant, or what is known of a vector of sizes."""
    if isinstance(item, TfConstant) and item.small:
        return item.array().astype(item.narrow.numpy()) if item.narrow else item.array()
    return item.known if isinstance(item, TensorOperand) else None
