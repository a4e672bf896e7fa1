"""Rules on what one target has. A runtime that loads the model has it all, so then its tables are not consulted."""

import itertools
from collections.abc import Iterator

import onnx_ir as ir

from onnxferry.analysis.types import type_name, type_string
from onnxferry.checks.rule import CheckContext, Effect, Violation, rule
from onnxferry.errors import listed
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.nchwc import NCHWC, is_untold
from onnxferry.graph.schemas import STANDARD_OPS, is_standard, qualified
from onnxferry.ops.calls import bind
from onnxferry.ops.definition import FormError
from onnxferry.ops.lowering import how_to_define, similar_ops
from onnxferry.ops.ort_kernels import is_for_another_processor
from onnxferry.rewrites import branches, custom_ops, equivalents, opsets, sequences, signs, types
from onnxferry.rewrites.type_plans import plans_for

_LBANN_OPS = {
    "External": "It stands for an LBANN layer from a shared library.",
    "UniformHash": "It stands for LBANN's uniform_hash layer.",
}


def _nodes_to_check(
    context: CheckContext, *, standard: bool, with_faulty: bool = False
) -> Iterator[tuple[ir.Node, int]]:
    if context.loaded:
        return
    for node, opset in context.valid_nodes(with_faulty=with_faulty):
        if is_standard(node) == standard:
            yield node, opset


@rule(Effect.REFUSED, how_to_define("DOMAIN::NAME"))
def undefined_op(context: CheckContext) -> Iterator[Violation]:
    """A node's op is not standard, the target lacks it, and no plug-in defines it.

    `from-lbann` writes two such ops, `lbann::External` and `lbann::UniformHash`. Checking goes on past the node, with
    the types that the model declares for its outputs.
    """
    registry = context.checked.registry()
    for node, opset in _nodes_to_check(context, standard=False, with_faulty=True):
        if registry.lookup(node.domain, node.op_type, opset) or context.target.has_op(node.domain, node.op_type, opset):
            continue
        name = qualified(node.domain, node.op_type)
        about = _LBANN_OPS.get(node.op_type) if node.domain == "lbann" else None
        hint, fix = f" {about}" if about else similar_ops(node, registry), how_to_define(name)
        if (
            node.op_type == "ATen"
            and (inner := node.attributes.get("operator"))
            and inner.type == ir.AttributeType.STRING
        ):
            hint = f" It stands for PyTorch's operator aten::{inner.value}."
            fix = "Export the model again without the ATen fallback, as with `torch.onnx.export(dynamo=True)`."
        message = f"{name} is not in {context.target.title}, and no plug-in defines it yet.{hint}"
        yield Violation(node, message, effect=None if node.domain else Effect.INVALID, fix=fix)


@rule(Effect.REFUSED, "Export the model without this op.", custom_ops.lower_custom_ops)
def custom_op(context: CheckContext) -> Iterator[Violation]:
    """The target lacks a custom op that the op library defines, or lacks it for these types.

    `onnxferry ops` lists the library.
    """
    for node, opset in _nodes_to_check(context, standard=False):
        op, name = (
            context.checked.registry().lookup(node.domain, node.op_type, opset),
            qualified(node.domain, node.op_type),
        )
        if signs.unsigned_types(node):
            fix = "Quantize the model again with one of those types."
            yield Violation(node, f"{name} does not take int8 beside uint8.", fix=fix, rewrite=signs.unify_signs)
            continue
        if op is None or context.target.converts or context.target.takes(node, opset):
            continue
        has_it = context.target.has_op(node.domain, node.op_type, opset)
        cause = f"{context.target.title} has no {name}{f' for {_types(node)}' if has_it else ''}."
        try:
            if not any(attribute.is_ref() for attribute in node.attributes.values()):
                bind(op, node)
            obstacle = "" if op.body_function else " The op has no body in standard ops: only `onnxferry run` runs it."
        except FormError as error:
            obstacle = f" The node does not fit the op's definition: {error}"
        yield Violation(node, cause + obstacle, repairable=not obstacle)


@rule(Effect.REFUSED, "Save the model again at the level ORT_ENABLE_EXTENDED.", custom_ops.lower_custom_ops)
def another_processor(context: CheckContext) -> Iterator[Violation]:
    """ONNX Runtime saved the model in the NCHWc layout of another kind of processor than this machine's.

    It loads such a model, and then fails or computes wrong numbers.
    """
    if context.target.can_load and not context.checked.broken_tensors:
        for node in context.checked.nodes:
            if (
                node.domain == NCHWC
                and context.target.has_op(NCHWC, node.op_type, 1)
                and is_for_another_processor(node)
            ):
                yield Violation(node, "its channels are not in blocks of the size that ONNX Runtime uses here.")


@rule(Effect.SUSPECT, "Run `onnxferry adapt --target onnx --nchwc-block N`, which gives a model for any machine.")
def unknown_processor(context: CheckContext) -> Iterator[Violation]:
    """ONNX Runtime saved the model in the NCHWc layout, and the file does not tell for which kind of processor.

    On the other kind it runs, and computes wrong numbers. N is 16 if the machine that saved it had AVX-512 or was an
    ARM, and else 8.
    """
    if context.target.can_load and not context.checked.broken_tensors:
        for node in itertools.islice(filter(is_untold, context.checked.nodes), 1):
            yield Violation(node, "the results are right only on the kind of processor that saved this model.")


@rule(Effect.TOLERATED, "Export the model without this op.", custom_ops.lower_custom_ops)
def nonstandard_op(context: CheckContext) -> Iterator[Violation]:
    """An op that only some runtimes know is in the standard's own domain.

    ONNX Runtime puts SimplifiedLayerNormalization and a few others there. onnx's checker then refuses the model.
    """
    faulty = {violation.place for violation in context.violations if violation.code in ("undefined-op", "custom-op")}
    for node in context.checked.nodes:
        is_own = node.op_identifier() in context.checked.model.functions or ("", node.op_type) in STANDARD_OPS
        if not node.domain and not is_own and node not in faulty:
            op = context.checked.registry().lookup("", node.op_type)
            cause = f"{node.op_type} is in the standard's domain, but is no standard op."
            yield Violation(node, cause, repairable=op is not None)


@rule(Effect.REFUSED, "Export the model with tensors in place of lists.", sequences.remove_sequences)
def sequence(context: CheckContext) -> Iterator[Violation]:
    """The model uses sequences, and the target has none.

    They come from Python lists in the exported code. For a sequence input, `adapt` needs `--pin NAME=LENGTH`.
    """
    if context.target.has_sequences or context.loaded:
        return
    graph = context.checked.model.graph
    for value in dict.fromkeys([*graph.inputs, *graph.outputs]):
        if isinstance(value.type, ir.SequenceType):
            fix = f"Give its length to `adapt`, as --pin {value.name}=N." if value.is_graph_input() else ""
            yield Violation(value, f"{value.name!r} is a sequence, which {context.target.title} lacks.", fix=fix)
    for node, _ in _nodes_to_check(context, standard=True):
        if node.op_type in sequences.SEQUENCE_OPS:
            yield Violation(node, f"{node.op_type} works on a sequence, which {context.target.title} lacks.")


@rule(Effect.REFUSED, "Export the model without this op, or at another opset.", equivalents.replace_ops)
def unsupported_op(context: CheckContext) -> Iterator[Violation]:
    """The target lacks a standard op, at least at the model's opset.

    TensorRT has no training ops, for one, and ONNX Runtime has gaps in its newest and oldest opsets.
    """
    for node, opset in _nodes_to_check(context, standard=True):
        if not context.target.has_op(node.domain, node.op_type, opset):
            elsewhere = any(
                context.target.has_op(node.domain, node.op_type, v) for v in context.target.opsets.get(node.domain, ())
            )
            name = qualified(node.domain, node.op_type)
            if node.domain.endswith("training"):
                name = f"the training op {name}"
            cause = f"{context.target.title} lacks {name}{f' at opset {opset}' if elsewhere else ''}."
            yield Violation(
                node, cause, repairable=context.has_equivalent(node), rewrite=opsets.move_opset if elsewhere else None
            )


@rule(Effect.REFUSED, "Cast the node's inputs to a type that the target has for this op.", types.convert_types)
def no_kernel(context: CheckContext) -> Iterator[Violation]:
    """The target has the op, but not for these types.

    The standard allows more types than any runtime has: ONNX Runtime has no float64 Conv and no Where on bool.
    """
    for node, opset in context.valid_nodes():
        if context.loaded and (
            node.op_type not in context.target.refuses_late or node in context.checked.analysis.dead
        ):
            continue
        kinds = [value.type for value in [*node.inputs, *node.outputs] if value is not None]
        passes_sequence = not context.target.has_sequences and any(isinstance(kind, ir.SequenceType) for kind in kinds)
        if not passes_sequence and not context.target.converts and not context.target.takes(node, opset):
            cause = f"{context.target.title} has no {qualified(node.domain, node.op_type)} for {_types(node)}."
            convertible = any(plans_for(node, opset, context.target.rounds_doubles)) or context.has_equivalent(node)
            if (unsigned := signs.unsigned_types(node)) and context.target.takes(node, opset, *unsigned):
                fix = "Quantize the model again with uint8 activations. A Cast would change the numbers."
                yield Violation(node, cause, fix=fix, rewrite=signs.unify_signs)
            else:
                yield Violation(node, cause, repairable=convertible)


@rule(Effect.NOTE, "Export the model without the test.", branches.fold_ifs)
def foldable_if(context: CheckContext) -> Iterator[Violation]:
    """The condition of an If follows from fixed sizes, but TensorRT would build both branches.

    It then applies all its rules to the branch that never runs too.
    """
    if not context.target.builds_both_branches:
        return
    analysis = context.checked.analysis
    for node, condition in branches.fixed_conditions(analysis.opsets, analysis).items():
        if constant_tensor(node.inputs[0]) is None:
            yield Violation(node, f"its condition is always {str(condition).lower()}.")


@rule(Effect.SUSPECT, "Check that float32 is enough, and that no value passes its range.")
def lost_precision(context: CheckContext) -> Iterator[Violation]:
    """The model has float64 values, and the target computes them in float32.

    TensorRT does so without failing, and clamps constants that float32 cannot hold.
    """
    if context.target.rounds_doubles:
        nodes = [node for node in context.checked.analysis.opsets if "double" in "".join(_type_strings(node))]
        for node in nodes[:1]:
            others = f", here and at {len(nodes) - 1:,} more nodes" if len(nodes) > 1 else ""
            yield Violation(node, f"{context.target.title} computes float64 in float32{others}.")


@rule(Effect.NOTE, "If it is slow, export the model at another opset or with other types.")
def cpu_fallback(context: CheckContext) -> Iterator[Violation]:
    """The CUDA provider has no kernel for a node, so it runs on the CPU.

    The result is the same, but the node's inputs and outputs are copied between the devices.
    """
    analysis = context.checked.analysis
    for node, opset in analysis.opsets.items():
        # What follows from constants and fixed sizes is folded before the nodes are placed.
        if (
            opset
            and node not in analysis.problems
            and context.target.falls_back(node, opset)
            and analysis.array(node.outputs[0]) is None
        ):
            yield Violation(
                node, f"{qualified(node.domain, node.op_type)} for {_types(node)} runs on the CPU at opset {opset}."
            )


@rule(
    Effect.REFUSED,
    "Give any flag that the cause names to the command that converts. Otherwise export the model without that part.",
    equivalents.replace_ops,
)
def unconverted(context: CheckContext) -> Iterator[Violation]:
    """The converter to TensorFlow, LiteRT, PyTorch or LBANN refuses a node, or the model.

    The cause is in the converter's own words.
    """
    if not context.target.converts:
        return
    errors = context.errors()
    is_invalid = any(violation.breaks_standard for violation in errors)
    if isinstance(context.refusals, Exception):
        # A converter need not make sense of an invalid model, whose faults are told already.
        if is_invalid:
            return
        raise context.refusals
    faulty = {place and context.checked.original(place) for place in context.faulty_places()}
    for refusal in context.refusals:
        node = refusal.place if isinstance(refusal.place, ir.Node) else None
        is_told = is_invalid if node is None else node in faulty
        if not is_told:
            cause = f"{refusal.message} {refusal.fix}".rstrip(". ")
            yield Violation(node, f"{cause}.", repairable=context.has_equivalent(node))


def _type_strings(node: ir.Node) -> list[str]:
    kinds = (type_string(value.type) for value in [*node.inputs, *node.outputs] if value is not None)
    return list(dict.fromkeys(kind for kind in kinds if kind))


def _types(node: ir.Node) -> str:
    return listed(map(type_name, _type_strings(node))).replace(", ", " and ") or "these types"
