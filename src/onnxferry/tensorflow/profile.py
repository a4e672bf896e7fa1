"""What a model is converted for. Both kinds of file come from the same converters, which ask this where they differ."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.tensorflow.containers import Item, shielded
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.tensors import NamedWeight, Order, TensorOperand, TfConstant, VariableFactory
from onnxferry.tensorflow.types import DType

# TensorFlow folds no larger result. And constants lie in the graph, which ends at 2 GB and is slow to load.
_MOST_FOLDED_BYTES, _MOST_CONSTANT_BYTES = 10 * 2**20, 2**26


@dataclass
class TfProfile:
    """What all nodes of one conversion to a SavedModel share."""

    #: Only LiteRT's built-in ops may follow from the graph. They have no lists of tensors, and no float64.
    built_in_only: ClassVar[bool] = False

    weights: VariableFactory = field(default_factory=VariableFactory)
    device: str = "cpu"
    #: What earlier attempts have learnt of each loop's values.
    loops: dict[ir.Node, Any] = field(default_factory=dict)
    _constant_bytes: int = 0

    def widened(self, x: TensorOperand, dtype: DType, order: Order) -> TfTensor:
        """An operand of an integer product. TensorFlow casts a constant once, and a variable in every run."""
        count = x.count or 0
        fits = count * dtype.size <= _MOST_FOLDED_BYTES and self._constant_bytes + count <= _MOST_CONSTANT_BYTES
        if not (isinstance(x, TfConstant) and x.dtype.size == 1 and fits) or self.built_in_only or self.weights.dry:
            return x.cast(dtype, order)
        self._constant_bytes += count
        return tf.cast(tf.constant(x.array().transpose(order or x.axes)), dtype)

    def shielded(self, item: Item) -> Item:
        """The same value, for use in a branch or a loop's body."""
        return item if self.built_in_only else shielded(item)

    def hint(self, y: TfTensor, built_in: str, *operands: TfTensor, **options: Any) -> TfTensor:
        """Notes that one built-in op of LiteRT computes `y` from these operands."""
        return y

    def note_scope(self, scope: str, node: ir.Node) -> None:
        """Notes that the ops in this name scope of the current graph are traced for the node."""


class ConstantFactory(VariableFactory):
    """A placeholder stands for each weight, which is read only when the graph is lowered."""

    def __init__(self) -> None:
        super().__init__()
        self.loaders: dict[Any, tuple[Hashable, Callable[[], NDArray[Any]]]] = {}

    def named_weight(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        return None

    def read(
        self,
        key: Hashable,
        load: Callable[[], NDArray[Any]],
        dtype: DType,
        shape: Sequence[Any],
        source: NamedWeight | None,
    ) -> TfTensor:
        placeholder = tf.raw_ops.Placeholder(dtype=dtype, shape=shape)
        self.loaders[placeholder.op] = key, load
        return placeholder


@dataclass
class LiteRtProfile(TfProfile):
    built_in_only: ClassVar[bool] = True

    weights: ConstantFactory = field(default_factory=ConstantFactory)
    #: By IdentityN, whose inputs are the general form and then the operands: the built-in op and its options.
    hints: dict[Any, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    _nodes: dict[tuple[Any, str], ir.Node] = field(default_factory=dict)

    def hint(self, y: TfTensor, built_in: str, *operands: TfTensor, **options: Any) -> TfTensor:
        marked = tf.identity_n([y, *operands])[0]
        self.hints[marked.op] = built_in, options
        return marked

    def note_scope(self, scope: str, node: ir.Node) -> None:
        self._nodes[tf.compat.v1.get_default_graph(), scope.rstrip("/")] = node

    def node_of(self, op: Any) -> ir.Node | None:
        scope = op.name
        while scope and (op.graph, scope) not in self._nodes:
            scope = scope.rpartition("/")[0]
        return self._nodes.get((op.graph, scope))
