"""Gives a model functions that define its custom ops, so that the file carries their meaning."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.constants import stand_in
from onnxferry.graph.editing import constant_nodes
from onnxferry.graph.ir_versions import version_for_function
from onnxferry.graph.schemas import opset_of
from onnxferry.ops.body import OLDEST_OPSET, Body
from onnxferry.ops.calls import bind, build_body
from onnxferry.ops.definition import FormError, Op
from onnxferry.ops.ort_kernels import is_known, runs_custom_node
from onnxferry.ops.samples import input_name
from onnxferry.opsets.moving import raise_ir_version


class LocalFunctions:
    """Nodes of one op share a function where their bodies are equal. Further forms are overloads."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._forms: dict[Hashable, ir.Function] = {}
        self._counts = Counter(key[:2] for key in model.functions)
        self._calls: list[tuple[ir.Node, ir.Function]] = []

    def define(self, op: Op, node: ir.Node) -> Sequence[ir.Node]:
        """Finds or builds the node's function, and returns that function's nodes."""
        try:
            graph = self._graph(op, node, with_constants=False)
            form: Hashable = (_domain_for(node), node.op_type, *node.attributes, _fingerprint(graph))
        except FormError:
            # The body needs the values of some inputs, so it serves this node alone.
            graph, form = self._graph(op, node, with_constants=True), node
        if form not in self._forms:
            name = _domain_for(node), node.op_type
            self._counts[name] += 1
            overload = f"form{self._counts[name]}" if self._counts[name] > 1 else ""
            declared = [ir.Attr(key, ir.AttributeType.UNDEFINED, None) for key in node.attributes]
            self._forms[form] = ir.Function(*name, overload, graph=graph, attributes=declared)
        self._calls.append((node, self._forms[form]))
        return list(graph)

    def add_to_model(self) -> None:
        for node, function in self._calls:
            node.domain, node.overload = function.domain, function.overload
            self._model.functions[function.identifier()] = function
            self._model.opset_imports.setdefault(function.domain, 1)
            raise_ir_version(self._model, version_for_function(function))
        self._calls.clear()

    def _graph(self, op: Op, node: ir.Node, *, with_constants: bool) -> ir.Graph:
        formal = [stand_in(actual or ir.Value(), input_name(op, place)) for place, actual in enumerate(node.inputs)]
        if not with_constants:
            for value in formal:
                value.const_value = None
        b = Body(opset_of(self._model) or OLDEST_OPSET, {str(value.name) for value in formal})
        inputs = [actual and value for value, actual in zip(formal, node.inputs, strict=True)]
        made = build_body(op, bind(op, node), inputs, b)
        outputs = [value or b.op("Identity", np.zeros(0, np.float32)) for value in made]
        constants = constant_nodes(b.constants)
        for value in formal:
            value.const_value = None
        graph = ir.Graph(
            formal, outputs, nodes=[*constants, *b.nodes], opset_imports={"": b.opset}, doc_string=op.summary
        )
        graph.name = op.name
        return graph


def _domain_for(node: ir.Node) -> str:
    """The node's own domain, so that a runtime with a kernel for the op still uses it, unless that cannot work."""
    if not node.domain:
        return "onnxferry"
    # ONNX Runtime ignores a function that is named like one of its own ops, even one that it cannot run.
    shadowed = is_known(node) and not runs_custom_node(node)
    return f"onnxferry.{node.domain}" if shadowed else node.domain


def _fingerprint(graph: ir.Graph) -> bytes:
    """Forgets the shapes and types of the graph's own values, which are one caller's, and serializes it."""
    for value in scopes.defined(graph):
        value.type = value.shape = None
    return b"".join(ir.serde.serialize_node(node).SerializeToString() for node in graph) + bytes([len(graph.inputs)])
