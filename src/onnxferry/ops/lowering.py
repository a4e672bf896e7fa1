"""Puts standard ops in place of custom ones, at every depth and in functions."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxferry.analysis.types import contradict
from onnxferry.analysis.walk import analyse, shapes_restored, trusting_analysis
from onnxferry.collector import collector_paused
from onnxferry.errors import counted, did_you_mean, listed
from onnxferry.graph import nchwc, scopes
from onnxferry.graph.diagnostics import UNKNOWN_INPUT, Diagnostic, format_refusal, root_causes
from onnxferry.graph.editing import drop_imports, sort_nodes
from onnxferry.graph.functions import inline_functions
from onnxferry.graph.labels import label
from onnxferry.graph.origins import track_origins
from onnxferry.graph.schemas import STANDARD_OPS, least_ir_version, opset_of, qualified
from onnxferry.ops.body import OLDEST_OPSET, Body, NewerOpsetNeededError
from onnxferry.ops.calls import bind, build_body
from onnxferry.ops.definition import FormError, Op, UnknownInputError
from onnxferry.ops.imports import require_imports
from onnxferry.ops.local_functions import LocalFunctions
from onnxferry.ops.registry import Registry, is_custom
from onnxferry.ops.replacing import replace_by_body
from onnxferry.opsets.moving import raise_ir_version, raise_opset

logger = logging.getLogger(__name__)

#: The codes of the diagnostics: the op has no definition, or it has none for this node.
UNDEFINED_OP, UNSUPPORTED_FORM = "undefined-op", "unsupported-form"
# Before this opset no axis could be negative, which shape inference does not notice.
_OLDEST_HOST = 11
# ONNX Runtime takes these at any opset, and its optimizers write them there. The standard has them from this one.
_EARLY_OPS = {"LayerNormalization": 17, "ThresholdedRelu": 10}


@dataclass
class Lowering:
    """What `lower_ops` did."""

    #: The number of nodes, by "domain::Name".
    replaced: Counter[str] = field(default_factory=Counter)
    refused: list[Diagnostic] = field(default_factory=list)
    #: The opset before and after, if it had to rise.
    opsets: tuple[int | None, int] | None = None
    inlined_calls: int = 0
    #: The values whose declared shapes were dropped, since their ops give others.
    wrong_shapes: list[str] = field(default_factory=list)
    as_functions: bool = False
    #: How many of the replaced nodes let ONNX Runtime's own kernel round their input to 8 bits.
    rounding: int = 0

    def changes(self) -> list[str]:
        """Each change, in words."""
        how = "defined by a function" if self.as_functions else "rewritten in standard ops"
        lines = [f"{name}: {counted(count, 'node')} {how}" for name, count in sorted(self.replaced.items())]
        if self.wrong_shapes:
            lines.append(f"wrongly declared shapes dropped: {listed(self.wrong_shapes, 4)}")
        if self.inlined_calls:
            lines.append(f"functions that hold custom ops: {self.inlined_calls:,} calls inlined")
        return lines + ([f"opset raised from {self.opsets[0] or 'none'} to {self.opsets[1]}"] if self.opsets else [])


def lower_ops(
    model: ir.Model,
    registry: Registry,
    select: Callable[[ir.Node], bool] | None = None,
    *,
    as_functions: bool = False,
    early_ops: bool = False,
) -> Lowering:
    """Replaces the custom nodes that `select` picks, or all, by their bodies, in place.

    A function that holds such a node is inlined, since a body depends on each caller's types and attributes.

    Args:
        model: The model.
        registry: The definitions.
        select: Asked once before functions are inlined, and once after, when the nodes' inputs have their types.
        as_functions: Keep each node, and give the model a function that defines it.
        early_ops: Also raise the opset for ops that ONNX Runtime had before the standard, if no node is picked.
    """

    def chosen(node: ir.Node) -> bool:
        return is_custom(model, node) and (select is None or select(node))

    lowering = Lowering(as_functions=as_functions)
    if not any(map(chosen, scopes.nodes(model))) and not (early_ops and opset_of_early_ops(model)):
        return lowering
    track_origins(model)
    before = opset_of(model)
    require_imports(model, registry)
    with collector_paused():
        lowering.inlined_calls = inline_functions(model, chosen)
        sort_nodes(model)
        if needed := opset_of_early_ops(model):
            raise_opset(model, needed, trusting_analysis(registry))
        with shapes_restored(model) as forget:
            for value in _wrongly_shaped(model, registry):
                lowering.wrong_shapes.append(str(value.name))
                forget(value)
            rewriter = _Rewriter(model, registry, lowering, as_functions)
            for node in [node for node in scopes.nodes(model.graph) if chosen(node)]:
                rewriter.rewrite(node)
            rewriter.finish()
    if (after := opset_of(model)) is not None and after != before:
        lowering.opsets = before, after
    return lowering


def _wrongly_shaped(model: ir.Model, registry: Registry) -> list[ir.Value]:
    """Analyses the model, and gives the inner values and custom nodes' outputs whose declared shapes are false.

    Nothing has held the exporter of a model with custom ops to its shapes. tf2onnx declares CropAndResize's in the
    wrong layout, and onnxruntime-genai declares each Constant a scalar.
    """
    analysis = analyse(model, registry, trust_declarations=True)
    return [
        value
        for value, found in analysis.conflicts.items()
        if (node := value.producer()) is not None
        and node not in analysis.in_calls
        and contradict(analysis.declared[value].shape, found.shape)
        and (not value.is_graph_output() or registry.find(model, node))
    ]


def opset_of_early_ops(model: ir.Model) -> int | None:
    """The opset that the model must move to, if it holds ops that ONNX Runtime had before the standard did."""
    needed = max((_EARLY_OPS.get(node.op_type, 0) for node in scopes.nodes(model) if not node.domain), default=0)
    return needed if needed > (opset_of(model) or needed) else None


def warn_of_rounding(lowering: Lowering) -> None:
    """Tells the user where ONNX Runtime was less exact on the original than on the result."""
    if lowering.rounding:
        logger.warning(
            f"accuracy_level ({counted(lowering.rounding, 'node')}) lets ONNX Runtime round the input, at level 4 to 8 "
            "bits. The standard ops do not, so their results are more exact than the original's, and can differ."
        )


def how_to_define(name: str) -> str:
    return f"Define the op: `onnxferry ops new {name}` starts a file, and --ops FILE.py passes it."


def similar_ops(node: ir.Node, registry: Registry) -> str:
    """A hint for an op that has no definition: those of its name in any domain or letter case, or else near ones."""
    known = [*sorted(STANDARD_OPS), *(name for op in registry for name in op.names)]
    if node.op_identifier()[:2] in known:
        return " Another version of its domain has the op."
    near = [each for each in known if each[1].lower() == node.op_type.lower()] or ([] if node.domain else known)
    return did_you_mean(qualified(node.domain, node.op_type), [qualified(*each) for each in near])


def undefined_op(node: ir.Node, registry: Registry) -> Diagnostic:
    message = f"the op has no definition.{similar_ops(node, registry)}"
    return Diagnostic(node, message, UNDEFINED_OP, how_to_define("DOMAIN::NAME"))


def describe_refusals(model: ir.Model, refused: Sequence[Diagnostic]) -> str:
    causes = root_causes(refused)
    return format_refusal(f"{label(model)}: custom ops stand in the way, at {counted(len(causes), 'node')}:", causes)


class _Rewriter:
    def __init__(self, model: ir.Model, registry: Registry, lowering: Lowering, as_functions: bool) -> None:
        self._model, self._registry, self._lowering = model, registry, lowering
        self._functions = LocalFunctions(model) if as_functions else None
        self._taken = scopes.taken_names(model)
        self._shared: dict[Hashable, ir.Value] = {}
        self._domains: set[str] = set()

    def rewrite(self, node: ir.Node) -> None:
        op = self._registry.find(self._model, node)
        name = qualified(node.domain, node.op_type)
        try:
            if op is None:
                self._lowering.refused.append(undefined_op(node, self._registry))
                return
            bind(op, node)
            may_stay = self._functions is None and opset_of(self._model)
            opset = (_OLDEST_HOST if may_stay else OLDEST_OPSET) if op.body_function else 0
            while True:
                try:
                    self._move_to(opset)
                    self._replace(op, node) if self._functions is None else self._functions.define(op, node)
                    break
                except NewerOpsetNeededError as needed:
                    opset = needed.opset
        except FormError as error:
            code = UNKNOWN_INPUT if isinstance(error, UnknownInputError) else UNSUPPORTED_FORM
            self._lowering.refused.append(Diagnostic(node, str(error), code))
            return
        self._lowering.replaced[name] += 1
        self._lowering.rounding += self._functions is None and rounds_input(node)
        self._domains.add(node.domain)

    def finish(self) -> None:
        if self._functions is not None:
            self._functions.add_to_model()
        if self._domains:
            # Quantizers raise the opset for 4-bit types, but leave the IR version where it was.
            raise_ir_version(self._model, least_ir_version({"": opset_of(self._model) or OLDEST_OPSET}))
        drop_imports(self._model, self._domains)

    def _move_to(self, opset: int) -> None:
        if opset > (opset_of(self._model) or 0):
            if self._functions is not None:
                self._functions.add_to_model()
            raise_opset(self._model, opset, trusting_analysis(self._registry))
            self._taken |= scopes.taken_names(self._model)

    def _replace(self, op: Op, node: ir.Node) -> Sequence[ir.Node]:
        opset = opset_of(self._model) or OLDEST_OPSET
        b = Body(max(opset, OLDEST_OPSET), self._taken, self._shared)
        b.prefix = f"{node.name or node.op_type}."

        def build() -> Sequence[ir.Value | None]:
            outputs = build_body(op, bind(op, node), list(node.inputs), b)
            if opset < OLDEST_OPSET and not b.holds_at(opset):
                raise NewerOpsetNeededError(opset + 1)
            node.metadata_props.pop(nchwc.NOTE, None)
            return outputs

        replace_by_body(node, b, build, self._model.graph)
        return b.nodes


def rounds_input(node: ir.Node) -> bool:
    """Whether the node lets ONNX Runtime round its input for speed."""
    level = node.attributes.get("accuracy_level") if node.domain == "com.microsoft" else None
    return level is not None and isinstance(level.value, int) and level.value > 1
