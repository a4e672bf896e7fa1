"""Leaves out the reshapes that only LBANN needs, which keep a runtime from fusing nodes and from reusing buffers.

They become Identity nodes. So each layer keeps its node, and `to-lbann` finds it.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxferry.lbann.model.network import Dims, Layer
from onnxferry.lbann.to_onnx import marks
from onnxferry.lbann.to_onnx.context import LayerContext

#: The layers that treat each entry of their first axis alike, with the rank at which they need no Reshape of their own.
STACKED_RANKS = {"channelwise_fully_connected": 2, "channelwise_softmax": 2, "matmul": 3}
# With the batch, as many as LiteRT's products take.
_MOST_AXES = 4


def skip_reshapes(
    c: LayerContext, nodes: list[ir.Node], layer_of: Mapping[ir.Node, Layer], outputs: Collection[ir.Value]
) -> bool:
    """Returns whether any node changed."""
    reshapes = _Reshapes(c, layer_of, outputs)
    for node in nodes:
        if marks.INDICES in node.metadata_props:
            reshapes.skip_around(node)
    for node in nodes:
        if node.op_type in ("MatMul", "Softmax"):
            reshapes.unmerge_around(node)
    return reshapes.modified


def unmerge_axis(nodes: Iterable[ir.Node], count: int) -> None:
    """Adapts the nodes of such layers to operands that have `count` axes in place of their first."""
    for node in nodes:
        if node.op_type == "Softmax":
            node.attributes["axis"] = ir.AttrInt64("axis", node.attributes["axis"].as_int() + count - 1)
        elif node.op_type == "Transpose":
            moved = [axis + count - 1 for axis in node.attributes["perm"].as_ints()[2:]]
            node.attributes["perm"] = ir.AttrInt64s("perm", [*range(count + 1), *moved])


def leading_dims(dims: Dims, merged: Dims) -> Dims:
    """The axes of `dims` that make up the first of `merged`, which has as many entries. Empty unless several do."""
    count = len(dims) - len(merged) + 1
    return dims[:count] if count > 1 and dims[count:] == merged[1:] else ()


@dataclass
class _Reshapes:
    c: LayerContext
    layer_of: Mapping[ir.Node, Layer]
    outputs: Collection[ir.Value]
    modified: bool = False
    _seen: set[ir.Node] = field(default_factory=set)

    def skip_around(self, transpose: ir.Node) -> None:
        """LBANN flattens a tensor to permute it."""
        source, result = _source(transpose), transpose.outputs[0]
        if self._is_private(source):
            self._skip(self._earlier(source), self.c.dims(source))
        self._skip(self._later(result), self.c.dims(result))

    def unmerge_around(self, start: ir.Node) -> None:
        """LBANN's products take one leading axis, so models merge theirs first. ONNX's take any number."""
        c, (nodes, values) = self.c, self._stacked_part(start)
        entries = [value for value in values if value.producer() not in nodes]
        exits = [reader for value in values for reader in value.consumers() if reader not in nodes]
        if not entries or not all(map(self._is_plain_reshape, exits)) or any(x in self.outputs for x in values):
            return
        first, *others = (
            [leading_dims(c.dims(x), c.dims(entry)) for _, x in self._earlier(entry) if x not in values]
            for entry in entries
        )
        shaped = list(filter(c.has_dims, values))
        room = _MOST_AXES + 1 - max(len(c.dims(value)) for value in shaped)
        common = [dims for dims in first if 0 < len(dims) <= room and all(dims in each for each in others)]
        if not common:
            return
        unmerge_axis(nodes, len(common[-1]))
        for value in shaped:
            self._set_dims(value, (*common[-1], *c.dims(value)[1:]))
        for entry in entries:
            self._skip(self._earlier(entry), c.dims(entry))
        for value in shaped:
            self._skip(self._later(value), c.dims(value))

    def _stacked_part(self, start: ir.Node) -> tuple[set[ir.Node], Collection[ir.Value]]:
        """The connected nodes that share a first axis, and their values with it. Empty if it was looked at before."""
        nodes: set[ir.Node] = set()
        values: dict[ir.Value, None] = {}
        pending: list[ir.Node | None] = [start]
        is_new = True
        while pending:
            if (node := pending.pop()) is None or node in nodes or not self._is_stacked(node):
                continue
            if node in self._seen:
                is_new = False
                continue
            nodes.add(node)
            operands = node.inputs if self.layer_of[node].kind == "matmul" else node.inputs[:1]
            for value in (*operands, *node.outputs):
                if value is not None and value not in values:
                    values[value] = None
                    pending += [value.producer(), *value.consumers()]
        self._seen |= nodes
        return (nodes, values) if is_new else (set(), [])

    def _is_stacked(self, node: ir.Node) -> bool:
        kind = self._plain_kind(node)
        if kind in ("reshape", "gather"):
            keeps_axis = node.op_type == "Transpose" and node.attributes["perm"].as_ints()[1] == 1
            return keeps_axis or node.op_type == "Identity"
        if kind == "matmul":
            return node.op_type in ("MatMul", "Transpose") and len(self.c.dims(node.outputs[0])) == STACKED_RANKS[kind]
        return kind in STACKED_RANKS and node.op_type in ("MatMul", "Add", "Softmax")

    def _plain_kind(self, node: ir.Node) -> str | None:
        layer = self.layer_of.get(node)
        is_special = layer is None or layer.hint or layer.overwritten or layer.sized_by_reader or layer.dtype
        return None if layer is None or is_special else layer.kind

    def _is_plain_reshape(self, node: ir.Node) -> bool:
        return node.op_type == "Reshape" and self._plain_kind(node) in ("reshape", "gather")

    def _is_private(self, value: ir.Value) -> bool:
        return len(value.uses()) == 1 and value not in self.outputs

    def _earlier(self, value: ir.Value) -> Iterator[tuple[ir.Node, ir.Value]]:
        """The Reshapes that lead to this value and to no other, each with its input."""
        while (node := value.producer()) and self._is_plain_reshape(node):
            value = _source(node)
            yield node, value
            if not self._is_private(value):
                return

    def _later(self, value: ir.Value) -> Iterator[tuple[ir.Node, ir.Value]]:
        while self._is_private(value) and self._is_plain_reshape(node := value.consumers()[0]):
            value = node.outputs[0]
            yield node, value

    def _skip(self, walk: Iterable[tuple[ir.Node, ir.Value]], dims: Dims) -> None:
        """Skips the Reshapes up to the last value that has these dims."""
        chain = list(walk)
        length = max((place for place, (_, x) in enumerate(chain, 1) if self.c.dims(x) == dims), default=0)
        for node, _ in chain[:length]:
            if node.name and node.name not in self.c.network.layers:
                node.name = self.c.fresh_name(f"{node.name.rpartition('.Reshape')[0]}.Identity")
            node.op_type = "Identity"
            node.resize_inputs(1)
            self._set_dims(node.outputs[0], dims)
            self.modified = True

    def _set_dims(self, value: ir.Value, dims: Dims) -> None:
        self.c.shaped(value, dims)
        if value.shape is not None:
            self.c.declare_shape(value)


def _source(node: ir.Node) -> ir.Value:
    assert node.inputs[0] is not None
    return node.inputs[0]
