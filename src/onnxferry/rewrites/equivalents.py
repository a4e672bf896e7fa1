"""Writes a standard op in terms of others: by a formula of ours, or by the function that the standard gives it."""

from collections import defaultdict

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnxferry.analysis.nodes import type_proto
from onnxferry.analysis.result import TypeAndShape
from onnxferry.errors import counted
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.editing import hold_constants, replace_node
from onnxferry.graph.functions import inline_call
from onnxferry.graph.schemas import opset_of, qualified, standard_schema
from onnxferry.opsets.raising import upgrade_node
from onnxferry.opsets.upgrades import UpgradeError
from onnxferry.rewrites.context import RewriteContext, name_of, restart
from onnxferry.rewrites.formulas import FORMULAS, Formula, relu_as_max


def has_equivalent(node: ir.Node, opset: int) -> bool:
    formula = None if node.domain else FORMULAS.get(node.op_type)
    return bool(formula and formula.applies(node)) or _function_version(node, opset) is not None


def replace_ops(job: RewriteContext) -> None:
    """Writes the op in terms of other standard ops."""
    job.inline()
    replacer = Replacer(job)
    with job.analysed() as facts:
        for node in [node for node in scopes.nodes(job.model.graph) if job.is_marked(node)]:
            replacer.replace(node, facts.opsets[node] or 1)
    replacer.report()


def dodge_optimizer(job: RewriteContext) -> None:
    """Puts equal ops in place of the nodes, which the optimizer leaves alone."""
    job.inline()
    replacer = Replacer(job)
    with job.analysed() as facts:
        for node in [node for node in scopes.nodes(job.model.graph) if job.is_marked(node)]:
            group = [*node.predecessors(), node]
            if relus := [each for each in group if each.op_type == "Relu" and not each.domain and each.graph]:
                replacer.apply(relus[0], relu_as_max)
            else:
                any(replacer.replace(each, facts.opsets.get(each) or 1) for each in reversed(group) if each.graph)
    replacer.report()


class Replacer:
    """Replaces typed nodes of the job's graph, and lists what it did."""

    def __init__(self, job: RewriteContext) -> None:
        self._job = job
        self._taken = scopes.taken_names(job.model)
        self._b = Builder(self._taken)
        self._done: dict[str, list[str]] = defaultdict(list)

    def replace(self, node: ir.Node, opset: int) -> bool:
        """Returns whether the node had an equivalent. `opset` is the version of its domain."""
        formula = None if node.domain else FORMULAS.get(node.op_type)
        if formula is not None and formula.applies(node):
            return self.apply(node, formula)
        if (function := _function(node, opset)) is None:
            return False
        name, model = qualified(node.domain, node.op_type), self._job.model
        current = opset_of(model) or 1
        written_for = function.opset_imports.get("", current)
        if written_for > current:
            return False
        try:
            for inner in list(scopes.nodes(function)) if written_for < current else ():
                if not inner.domain and not any(attribute.is_ref() for attribute in inner.attributes.values()):
                    upgrade_node(inner, written_for, current, self._taken)
        except UpgradeError:
            return False
        self._done[name].append(name_of(node))
        inline_call(model, node, function, self._taken)
        if node.domain and all(other.domain != node.domain for other in scopes.nodes(model)):
            model.opset_imports.pop(node.domain, None)
        return True

    def apply(self, node: ir.Node, formula: Formula) -> bool:
        graph, b = node.graph, restart(self._b, node)
        if graph is None or any(value is not None and value.dtype is None for value in node.inputs):
            return False
        self._done[node.op_type].append(name_of(node))
        replace_node(node, b, formula.build(b, node))
        hold_constants(graph, b.constants)
        return True

    def report(self) -> None:
        for name, nodes in self._done.items():
            self._job.changes.append(f"{name}: {counted(len(nodes), 'node')} written in other standard ops")


def _function_version(node: ir.Node, opset: int) -> int | None:
    schema = standard_schema(node.op_type, opset, node.domain)
    versions = [] if schema is None else schema.all_function_opset_versions  # type: ignore[attr-defined]
    return max((version for version in versions if version <= opset), default=None)


def _function(node: ir.Node, opset: int) -> ir.Function | None:
    schema, version = standard_schema(node.op_type, opset, node.domain), _function_version(node, opset)
    if schema is None or version is None:
        return None
    try:
        proto = onnx.FunctionProto.FromString(_body(schema, node, version))
    except (ValueError, RuntimeError, IndexError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    if not proto.node or len(proto.input) < len(node.inputs) or len(proto.output) < len(node.outputs):
        return None
    # It names all the op's outputs, but may compute only those that the node has.
    del proto.output[len(node.outputs) :]
    function = ir.serde.deserialize_function(proto)
    for inner in scopes.nodes(function):
        # With a name, each copy tells in its path which node it stands for.
        inner.name = inner.name or inner.op_type
    for name, declared in schema.attributes.items():
        if declared.default_value.type:
            function.attributes[name] = ir.serde.deserialize_attribute(declared.default_value)
    return function


def _body(schema: OpSchema, node: ir.Node, version: int) -> bytes:
    if version not in schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        return schema.get_function_with_opset_version(version)  # type: ignore[attr-defined, no-any-return]
    if any(value is not None and value.type is None for value in node.inputs):
        return b""
    types = [type_proto(TypeAndShape.of(value)).SerializeToString() for value in node.inputs]
    proto = ir.serde.serialize_node(node).SerializeToString()
    return schema.get_context_dependent_function_with_opset_version(version, proto, types)  # type: ignore[attr-defined, no-any-return]
