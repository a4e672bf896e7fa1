"""Rules on what TensorRT asks beyond ops and types, and on what its builder says."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxferry.analysis.nodes import detached
from onnxferry.analysis.result import Analysis
from onnxferry.analysis.types import TypeAndShape, type_name
from onnxferry.checks.rule import CheckContext, Effect, Violation, rule
from onnxferry.graph.cutting import upstream
from onnxferry.graph.schemas import (
    STANDARD_OPS,
    attribute_key,
    default_attributes,
    is_standard,
    qualified,
    standard_schema,
)
from onnxferry.opsets.moving import means_the_same
from onnxferry.rewrites import custom_ops, equivalents, folding, loops, opsets, tensorrt
from onnxferry.rewrites.context import Rewrite
from onnxferry.targets.tensorrt import TensorRt, TensorRtRtx, blamed_nodes, is_foreign, needs_full_tensorrt
from onnxferry.targets.tensorrt_builder import BuildFailure
from onnxferry.targets.tensorrt_limits import Breach, Limit, Remedy, broken_limits, quantized_value

_REWRITES: dict[Remedy, Rewrite] = {
    Remedy.OTHER_OPS: equivalents.replace_ops,
    Remedy.FOLD: folding.fold_constants,
    Remedy.RENAME: tensorrt.rename_branch_outputs,
    Remedy.COMPLETE_LOOP: tensorrt.complete_loops,
    Remedy.UNROLL: tensorrt.unroll_loops,
    Remedy.REQUANTIZE: tensorrt.requantize,
    Remedy.WIDEN: tensorrt.widen_casts,
    Remedy.COPY_WEIGHTS: tensorrt.copy_weights,
}
_SET = "If that follows from an input, fix it with `adapt --set NAME=VALUE` or `--pin NAME=SIZE`."
_FIXES = {
    Remedy.FOLD: _SET,
    Remedy.UNROLL: "Give the Loop a fixed trip count, as with `adapt --set NAME=VALUE`, or export one step of it.",
    Remedy.REQUANTIZE: "Quantize the model symmetrically, to int8 or int4.",
}


@rule(Effect.REFUSED, "Export the model so that the node keeps this condition.", equivalents.replace_ops)
def restriction(context: CheckContext) -> Iterator[Violation]:
    """The target has the op, but refuses it in this form, or computes something else.

    TensorRT needs the branches of an If to agree in rank, a Loop's carried values to keep their shapes, and many axes
    to be constants. It builds an engine from a GRU with layout=1, and ignores that attribute.
    """
    target, checked = context.target, context.checked
    if not isinstance(target, TensorRt):
        return
    # Full TensorRT may refuse what its stand-in has built.
    is_open = {
        Breach.MISCOMPUTED: True,
        Breach.REFUSED: not context.loaded,
        Breach.REFUSED_BY_RTX: not context.loaded and isinstance(target, TensorRtRtx),
        Breach.REFUSED_BY_FULL: not isinstance(target, TensorRtRtx) and (not context.loaded or target.has_stand_in),
    }
    graph = checked.model.graph
    for value in dict.fromkeys([*graph.inputs, *graph.outputs, *graph.initializers.values()]):
        if not context.loaded and not value.uses() and value.producer() is None and is_foreign(value):
            yield Violation(
                value, f"{value.name!r} is {type_name(value.type)}, which {target.title} lacks.", repairable=False
            )
    if len(axes := tensorrt.placeholder_axes(graph)) > 1:
        value, axis = axes[0]
        cause = f"{len(axes)} axes of inputs have a name such as {str((value.shape or ())[axis])!r}"
        message = f"{cause}, and {target.title} takes axes of one name to have one size."
        yield Violation(value, message, fix="Give each its own name, or none.", rewrite=tensorrt.drop_placeholders)
    if not context.loaded:
        for node in tensorrt.quantizers_named_twice(graph):
            message = f"{target.title} needs its name to differ from those of the nodes in all other graphs."
            yield Violation(node, message, fix="Rename the node.", rewrite=tensorrt.rename_quantizers)
    analysis, broken = checked.analysis, {slot.holder for slot, _ in checked.broken_tensors}
    for node, opset in analysis.opsets.items():
        unread = any(checked.original(value.producer() or value) in broken for value in node.inputs if value)
        if opset is None or node in analysis.problems or unread or node.op_identifier() in checked.model.functions:
            continue
        if not target.has_op(node.domain, node.op_type, opset):
            yield from _taken_by_mistake(context, target, node, opset) if context.loaded else ()
            continue
        nearest = target.nearest_opset(node.domain, opset)
        if opset != nearest and ("", node.op_type) in STANDARD_OPS and _is_misread(node, opset, nearest):
            cause = f"{target.title} reads {node.op_type} as opset {nearest} has it, and this one differs."
            yield Violation(node, cause, rewrite=opsets.move_opset)
        for limit in broken_limits(node, analysis):
            if is_open[limit.breach]:
                yield _violation(context, node, limit)


def _is_misread(node: ir.Node, opset: int, nearest: int) -> bool:
    """Types and defaults do not count: TensorRT has its own types, and skips unknown attributes."""
    untyped = detached(node, [None if value is None else TypeAndShape() for value in node.inputs])
    schema = standard_schema(node.op_type, opset)
    for name, default in default_attributes(schema).items() if schema else ():
        if name in node.attributes and attribute_key(node.attributes[name]) == attribute_key(default):
            del untyped.attributes[name]
    return not (means_the_same(node, opset, nearest) or means_the_same(untyped, opset, nearest))


def _taken_by_mistake(context: CheckContext, target: TensorRt, node: ir.Node, opset: int) -> Iterator[Violation]:
    """For an op that the builder took, although the table lacks it. Otherwise the builder is the newer of the two."""
    if node.domain and ("", node.op_type) in STANDARD_OPS:
        is_defined = context.checked.registry().lookup(node.domain, node.op_type, opset) is not None
        cause = f"{target.title} ignores the domain {node.domain}, and takes this for the standard's {node.op_type}."
        yield Violation(node, cause, rewrite=custom_ops.lower_custom_ops if is_defined else None, repairable=False)
    elif target.has_stand_in and is_standard(node):
        cause = f"{target.answerer} has {node.op_type}, but {target.title} lacks it."
        yield Violation(node, cause, repairable=context.has_equivalent(node))


def _violation(context: CheckContext, node: ir.Node, limit: Limit) -> Violation:
    analysis = context.checked.analysis
    match limit.remedy:
        case Remedy.OTHER_OPS:
            is_repairable = context.has_equivalent(node)
        case Remedy.FOLD:
            is_repairable = not _follow_inputs(node.inputs[1:], analysis)
        case Remedy.UNROLL:
            is_repairable = loops.fixed_trips(node, analysis) > 0
        case Remedy.REQUANTIZE:
            is_repairable = (dtype := quantized_value(node).dtype) is not None and dtype.is_integer()
        case _:
            is_repairable = True
    return Violation(
        node,
        f"for {node.op_type}, {context.target.title} {limit.text}.",
        fix=_SET if node.op_type == "If" and limit.remedy is Remedy.OTHER_OPS else _FIXES.get(limit.remedy, ""),
        rewrite=_REWRITES[limit.remedy] if is_repairable else None,
        repairable=False,
    )


def _follow_inputs(values: Iterable[ir.Value | None], analysis: Analysis) -> bool:
    """Whether only a run tells what one of these holds."""
    _, border = upstream(filter(None, values), lambda value: analysis.array(value) is not None)
    return any(value.is_graph_input() and analysis.array(value) is None for value in border)


@rule(Effect.SUSPECT, "Build the engine with full TensorRT, or fix the sizes with `adapt --shape`.")
def not_built(context: CheckContext) -> Iterator[Violation]:
    """No engine was built, for a reason that may not be the model's. The verdict then comes from the table.

    TensorRT for RTX, which answers where full TensorRT does not start, lacks NonZero and most plug-ins. And a model
    with dynamic sizes is built for made-up ones, which it may not take.
    """
    target, failure = context.target, context.failure if isinstance(context.target, TensorRt) else None
    if not isinstance(target, TensorRt) or not isinstance(failure, BuildFailure) or context.errors():
        return
    if any(refusals(context, failure)):
        return
    if lacking := _beyond_the_builder(context):
        for node in {node.op_type: node for node in reversed(lacking)}.values():
            cause = f"{target.answerer} lacks this {qualified(node.domain, node.op_type)}, which {target.title} has."
            yield Violation(node, f"{cause} No engine was built.")
    else:
        yield Violation(None, f"{target.answerer} built no engine {failure.message}")


def refusals(context: CheckContext, failure: BuildFailure) -> Iterator[Violation]:
    """What the builder holds against the model itself."""
    assert isinstance(context.target, TensorRt)
    beyond = {node.op_type for node in _beyond_the_builder(context)}
    for node, complaint in blamed_nodes(failure.complaints, context.checked.model) if failure.is_certain else ():
        # Only the parser's complaint about another op is surely no consequence of what the stand-in lacks.
        if not beyond or (complaint.op_type and complaint.op_type not in beyond):
            cause = f"{context.target.answerer} refuses {'it' if node else 'the model'}: {complaint.text}"
            yield Violation(node, cause, repairable=context.has_equivalent(node))


def _beyond_the_builder(context: CheckContext) -> list[ir.Node]:
    has_stand_in = isinstance(context.target, TensorRt) and context.target.has_stand_in
    return [node for node in context.checked.analysis.opsets if has_stand_in and needs_full_tensorrt(node)]
