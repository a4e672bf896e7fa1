"""The front end: turns any ONNX model into the plain form that a converter or a runtime works on."""

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

import onnx
import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.walk import analyse, trusting_analysis
from onnxferry.collector import collector_paused
from onnxferry.graph import scopes
from onnxferry.graph.cutting import needed_nodes
from onnxferry.graph.diagnostics import FAIL_ONLY_WHEN_RUN, Diagnostic
from onnxferry.graph.editing import drop_defaults, fold_defaults, sort_nodes
from onnxferry.graph.functions import inline_functions
from onnxferry.graph.origins import Origin, origin_of, tracked_copy
from onnxferry.graph.schemas import is_standard, opset_of
from onnxferry.ops.imports import require_imports
from onnxferry.ops.lowering import lower_ops
from onnxferry.ops.registry import Registry
from onnxferry.opsets.moving import move_opset, require_known_opset
from onnxferry.opsets.standard_functions import expand_standard_functions


@dataclass
class Prepared:
    """A sorted copy of a model, without functions. Its weights are shared with the original."""

    model: ir.Model
    original: ir.Model
    registry: Registry
    #: The nodes of `model` that could not be prepared, each with the cause.
    refused: dict[ir.Node, Diagnostic] = field(default_factory=dict)

    @functools.cached_property
    def analysis(self) -> Analysis:
        """Made on first use, which also writes each value's type and shape onto it."""
        return analyse(self.model, self.registry)

    @functools.cached_property
    def live_refusals(self) -> dict[ir.Node, Diagnostic]:
        """Those of `refused` that an output depends on, outside the branches that no input can reach."""
        live = needed_nodes(self.model.graph) if self.refused else []
        for node in live:
            live += [inner for _, body in scopes.bodies(node) for inner in needed_nodes(body)]
        return {node: self.refused[node] for node in live if node in self.refused and node not in self.analysis.dead}

    def fault(self, node: ir.Node, *, needs_shapes: bool = True) -> Diagnostic | None:
        """Why a converter must refuse a node of `model` that it reaches: it could not be prepared, or is not valid.

        ONNX Runtime runs some nodes that only onnx's shape inference rejects, such as a TopK of no elements. Those pass
        unless the converter `needs_shapes` from the analysis, which then has them only for STFT. So does a node
        that fails only when it runs, if it is in a body, which a run may skip.
        """
        problems = self.analysis.problems.get(node, [])
        if not needs_shapes or (node.op_type == "STFT" and node.outputs[0].shape is not None):
            problems = [problem for problem in problems if problem.code != "invalid-node"]
        if not needs_shapes and node.graph is not self.model.graph:
            problems = [problem for problem in problems if problem.code not in FAIL_ONLY_WHEN_RUN]
        return self.refused.get(node) or next((replace(problem, place=node) for problem in problems), None)

    def origin(self, node: ir.Node) -> Origin:
        """Where a node of `model` comes from. Its `source` is the node of `original`."""
        origin = origin_of(node)
        assert origin is not None, "every step hands origins on"
        return origin

    def in_original(self, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
        """The same for the nodes of `original`, in its order and once each."""
        found: dict[Diagnostic, None] = {}
        for item in diagnostics:
            if isinstance(node := item.place, ir.Node) and isinstance(source := self.origin(node).source, ir.Node):
                within = "" if source.op_type == node.op_type else f"in the {node.op_type} that it is rewritten to, "
                found[replace(item, place=source, message=within + item.message)] = None
            else:
                found[item] = None
        order: dict[object, int] = {node: n for n, node in enumerate(scopes.nodes(self.original))} if found else {}
        return sorted(found, key=lambda item: order.get(item.place, -1))


def prepare(
    model: ir.Model,
    registry: Registry,
    *,
    least_opset: int | None = None,
    accepts: Callable[[ir.Node], bool] = is_standard,
    overridden: Collection[str] | None = None,
) -> Prepared:
    """Copies, inlines, sorts, raises and lowers a model, which is left unchanged.

    Args:
        model: The model.
        registry: The definitions of custom ops.
        least_opset: The model is raised to this opset if it has an older one.
        accepts: Whether the caller takes a node as it is. Another is replaced by its body if its op is a custom one,
            and else by the function that the standard defines for the op. A standard op without a function stays.
        overridden: If given, the inputs with defaults become weights, but for these, which lose their defaults.

    Raises:
        OnnxferryError: The model as a whole is unusable: it has a cycle, say, or its functions expand too far.
    """
    if least_opset is not None:
        require_known_opset(model)
    with collector_paused():
        own = tracked_copy(model)
        if overridden is not None:
            drop_defaults(own.graph, [name for name in overridden if name in own.graph.initializers])
            fold_defaults(own.graph, [value for value in own.graph.inputs if value.is_initializer()])
        if least_opset is not None:
            require_imports(own, registry)
        inline_functions(own)
        sort_nodes(own)
        infer = trusting_analysis(registry)
        found: list[Diagnostic] = []
        # Even a model that keeps its opset may have had functions that were written for another.
        if 0 < (wanted := max(opset_of(own) or 0, least_opset or 0)) <= onnx.defs.onnx_opset_version():
            found += move_opset(own, wanted, infer)
        found += lower_ops(own, registry, lambda node: not accepts(node), early_ops=least_opset is not None).refused
        refused = {item.place for item in found}
        found += expand_standard_functions(own, lambda node: node not in refused and not accepts(node), infer)
    return Prepared(own, model, registry, {item.place: item for item in found if isinstance(item.place, ir.Node)})
