"""Finds the nodes that `from-lbann` made of each LBANN layer."""

from dataclasses import dataclass, field

import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.exported_names import lbann_layer
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.to_onnx import marks


@dataclass(eq=False)
class Group:
    """The nodes that carry one layer's name and marks. Nothing says yet that they still compute that layer."""

    name: str
    kind: str
    nodes: list[ir.Node] = field(default_factory=list)
    # Its values that are read from outside.
    outputs: list[ir.Value] = field(default_factory=list)
    # The node at which to convert them all: the first whose result is needed.
    trigger: ir.Node | None = None

    @property
    def main(self) -> ir.Node:
        return next((node for node in self.nodes if node.name == self.name), self.nodes[-1])

    @property
    def data_layout(self) -> str:
        return self.main.metadata_props.get(marks.LAYOUT, "").lower()

    @property
    def declared_dims(self) -> Dims:
        """Those of its first output without the batch, or none if the model does not state them."""
        sizes = list(self.outputs[0].shape or ())[1:]
        dims = tuple(size for size in sizes if isinstance(size, int) and size > 0)
        return dims if len(dims) == len(sizes) else ()

    @property
    def sources(self) -> list[ir.Value]:
        """What its nodes read from outside, in the order of first use."""
        own = {value for node in self.nodes for value in node.outputs}
        return list(dict.fromkeys(value for node in self.nodes for value in scopes.reads(node) if value not in own))


def find_groups(nodes: list[ir.Node]) -> dict[ir.Node, Group]:
    groups: dict[tuple[str, str], Group] = {}
    for node in nodes:
        layer = lbann_layer(node)
        if layer is not None and all(layer) and " " not in layer[0] and layer[0].isprintable():
            groups.setdefault(layer, Group(*layer)).nodes.append(node)
    place = {node: index for index, node in enumerate(nodes)}
    found = {}
    for group in groups.values():
        members = set(group.nodes)
        for node in group.nodes:
            read = [value for value in node.outputs if value.is_graph_output() or set(value.consumers()) - members]
            group.outputs += read
            group.trigger = group.trigger or (node if read else None)
        # A node that was put into the middle of a layer has to run between its nodes.
        producers = [place.get(producer, -1) for value in group.sources if (producer := value.producer())]
        if group.trigger is not None and max(producers, default=-1) < place[group.trigger]:
            found.update(dict.fromkeys(group.nodes, group))
    return found
