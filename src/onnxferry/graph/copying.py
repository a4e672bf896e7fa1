"""Copies graphs. Unlike onnx-ir's `clone`, it takes unsorted nodes and undefined values, and keeps them so."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.tensors import shared_copy


class Copier:
    """Copies nodes and graphs. The tensors' data is shared.

    Args:
        values: What to use in place of these values. It grows by each value that is copied. A value that is read
            but defined by nothing that was copied gets a copy that nothing defines either.
        rename: Gives each copied node and value its name.
        arguments: If given, the attributes that references to a function's attributes stand for.
    """

    def __init__(
        self,
        values: dict[ir.Value, ir.Value | None] | None = None,
        rename: Callable[[str], str] | None = None,
        arguments: Mapping[str, ir.Attr] | None = None,
    ) -> None:
        self.values = {} if values is None else values
        #: The nodes and values that it has made, at any depth.
        self.made: list[ir.Node | ir.Value] = []
        self._rename, self._arguments = rename, arguments

    def graph(self, graph: ir.Graph) -> ir.Graph:
        made = ir.Graph(
            [value for value in map(self.value, graph.inputs) if value is not None],
            [],
            nodes=(),
            initializers=[value for value in map(self.value, graph.initializers.values()) if value is not None],
            doc_string=graph.doc_string,
            opset_imports=dict(graph.opset_imports),
            name=graph.name,
            metadata_props=dict(graph.metadata_props),
        )
        nodes = self.nodes(graph)
        unnamed = [node for node in nodes if node.name is None]
        made.extend(nodes)
        for node in unnamed:
            node.name = None
        for output in graph.outputs:
            value = self.value(output)
            # A value of an outer scope cannot belong to two graphs, so one of the same name stands for it.
            foreign = value is None or value.graph not in (None, made)
            made.outputs.append(
                self._fresh(value or output, (value or output).name) if foreign or value is None else value
            )
        return made

    def nodes(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        return [self._node(node) for node in nodes]

    def value(self, value: ir.Value | None) -> ir.Value | None:
        if value is not None and value not in self.values:
            self.values[value] = self._fresh(value, self._name(value.name))
        return None if value is None else self.values[value]

    def _fresh(self, value: ir.Value, name: str | None) -> ir.Value:
        made = ir.Value(
            name=name,
            type=copy.deepcopy(value.type) if type(value.type) is not ir.TensorType else copy.copy(value.type),
            shape=None if value.shape is None else value.shape.copy(),
            doc_string=value.doc_string,
            const_value=None if value.const_value is None else shared_copy(value.const_value),
        )
        made.metadata_props.update(value.metadata_props)
        made.meta.update(value.meta)
        self.made.append(made)
        return made

    def _name(self, name: str | None) -> str | None:
        return self._rename(name) if name and self._rename else name

    def _node(self, node: ir.Node) -> ir.Node:
        made = ir.Node(
            node.domain,
            node.op_type,
            [self.value(value) for value in node.inputs],
            [copied for attribute in node.attributes.values() if (copied := self._attribute(attribute)) is not None],
            overload=node.overload,
            outputs=[self.value(value) or ir.Value(name="") for value in node.outputs],
            version=node.version,
            name=self._name(node.name),
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )
        made.meta.update(node.meta)
        self.made.append(made)
        return made

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        if attribute.is_ref():
            if self._arguments is None:
                return attribute
            given = self._arguments.get(str(attribute.ref_attr_name))
            if given is None:
                return None
            if given.type == ir.AttributeType.GRAPH and not given.is_ref():
                # A body belongs to one node, and goes on reading the caller's values.
                outer: dict[ir.Value, ir.Value | None] = {value: value for value in scopes.captured(given.value)}
                return ir.Attr(attribute.name, given.type, Copier(outer, self._rename).graph(given.value))
            return ir.Attr(attribute.name, given.type, given.value, given.ref_attr_name)
        if attribute.type == ir.AttributeType.GRAPH:
            value = self.graph(attribute.value)
            return ir.Attr(attribute.name, attribute.type, value, doc_string=attribute.doc_string)
        if attribute.type == ir.AttributeType.GRAPHS:
            graphs = [self.graph(graph) for graph in attribute.value]
            return ir.Attr(attribute.name, attribute.type, graphs, doc_string=attribute.doc_string)
        return attribute


def copy_model(model: ir.Model) -> ir.Model:
    functions = [
        ir.Function(f.domain, f.name, f.overload, graph=Copier().graph(f.graph), attributes=list(f.attributes.values()))
        for f in model.functions.values()
    ]
    made = ir.Model(Copier().graph(model.graph), functions=functions, **model_header(model))
    made.meta.update(model.meta)
    return made


def model_header(model: ir.Model) -> dict[str, Any]:
    """What a model that stands in for this one takes over, as keywords of `ir.Model`."""
    fields = "ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string"
    return {field: getattr(model, field) for field in fields} | {"metadata_props": dict(model.metadata_props)}
