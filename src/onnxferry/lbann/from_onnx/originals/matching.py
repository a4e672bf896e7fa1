"""Tells whether some nodes are exactly those that `from-lbann` makes of a layer."""

from collections.abc import Callable, Collection, Mapping

import onnx_ir as ir

from onnxferry.analysis.symbolic import Size
from onnxferry.graph.schemas import attribute_key
from onnxferry.lbann.from_onnx.values import Const, NodeInput, Sizes


class Matcher:
    """Compares a fresh conversion, the pattern, with a model's nodes.

    Args:
        known: Gives what is known of a value that comes from outside the nodes.
        nodes: The model's nodes for this layer.
        parameters: The pattern's values that stand for weights. Any constant of the same type matches them.
        batch: The pattern's value that holds the batch size, and that size in the model.
    """

    def __init__(
        self,
        known: Callable[[ir.Value], NodeInput],
        nodes: Collection[ir.Node],
        parameters: Collection[ir.Value],
        batch: tuple[ir.Value, Size],
    ) -> None:
        self._known, self._nodes, self._parameters, self._batch = known, set(nodes), set(parameters), batch
        # The constant that each parameter has met.
        self.weights: dict[ir.Value, Const] = {}

    def matches(self, pairs: Mapping[ir.Value, ir.Value], operands: Mapping[ir.Value, ir.Value]) -> bool:
        """Both arguments map the pattern's values to the model's: the results to compare, and what they read."""
        met, pending = dict(operands), list(pairs.items())
        while pending:
            pattern, actual = pending.pop()
            if pattern in met:
                if met[pattern] is not actual:
                    return False
            elif (node := pattern.producer()) is None:
                if not self._same_constant(pattern, actual):
                    return False
            else:
                other = actual.producer()
                if other not in self._nodes or pattern.index() != actual.index() or not _same_op(node, other):
                    return False
                met[pattern] = actual
                pending += [(a, b) for a, b in zip(node.inputs, other.inputs, strict=True) if a and b]
        return True

    def _same_constant(self, pattern: ir.Value, actual: ir.Value) -> bool:
        node = actual.producer()
        found = self._transposed_weights(node) if node in self._nodes else self._known(actual)
        if pattern is self._batch[0]:
            # A constant that its readers broadcast is made for one sample.
            is_size = isinstance(found, Const) or (isinstance(found, Sizes) and found.is_a_shape)
            return is_size and isinstance(found, Const | Sizes) and found.array().tolist() in ([self._batch[1]], [1])
        if not isinstance(found, Const) or found.dtype != pattern.dtype or list(found.shape) != pattern.shape:
            return False
        if pattern in self._parameters:
            return self.weights.setdefault(pattern, found) is found
        return pattern.const_value is not None and pattern.const_value.tobytes() == found.tensor.tobytes()

    def _transposed_weights(self, node: ir.Node) -> Const | None:
        """In the files of release 0.1.0, the matrix of a channel-wise fully connected layer passes a Transpose."""
        source = node.inputs[0] if node.op_type == "Transpose" and node.inputs and not node.attributes else None
        if source is None or source.producer() in self._nodes or not isinstance(stored := self._known(source), Const):
            return None
        tensor = ir.LazyTensor(lambda: ir.Tensor(stored.array().T), stored.dtype, ir.Shape(stored.shape[::-1]))
        return Const(tensor, stored.source)


def _same_op(pattern: ir.Node, actual: ir.Node) -> bool:
    def form(node: ir.Node) -> object:
        attributes = {name: attribute_key(attribute) for name, attribute in node.attributes.items()}
        return node.domain, node.op_type, [bool(value and value.name) for value in node.inputs], attributes

    return form(pattern) == form(actual)
