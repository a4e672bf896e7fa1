"""Rules on what one target has. A runtime that loads the model has it all, so then its tables are not consulted."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxferry.analysis.result import type_name, type_string
from onnxferry.checks.rule import CheckContext, Effect, Violation, rule
from onnxferry.errors import did_you_mean, listed
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.schemas import STANDARD_OPS, qualified
from onnxferry.ops.calls import bind
from onnxferry.ops.definition import FormError
from onnxferry.rewrites import branches, custom_ops, equivalents, opsets, sequences, types
from onnxferry.rewrites.type_plans import plans_for

_LBANN_OPS = {
    "External": "It stands for an LBANN layer from a shared library.",
    "UniformHash": "It stands for LBANN's uniform_hash layer.",
}


def _judged(q: CheckContext, *, standard: bool, with_faulty: bool = False) -> Iterator[tuple[ir.Node, int]]:
    if q.loaded:
        return
    for node, opset in q.sound_nodes(with_faulty=with_faulty):
        if ((node.domain, node.op_type) in STANDARD_OPS) == standard:
            yield node, opset


@rule(Effect.REFUSED, "Define the op: `onnxferry ops new DOMAIN::NAME` starts a file, and --ops FILE.py passes it.")
def undefined_op(q: CheckContext) -> Iterator[Violation]:
    """A node's op is not standard, the target lacks it, and no plug-in defines it.

    `from-lbann` writes two such ops, `lbann::External` and `lbann::UniformHash`. Checking goes on past the node, with
    the types that the model declares for its outputs.
    """
    registry = q.subject.registry()
    for node, opset in _judged(q, standard=False, with_faulty=True):
        if registry.lookup(node.domain, node.op_type, opset) or q.target.has_op(node.domain, node.op_type, opset):
            continue
        name = qualified(node.domain, node.op_type)
        known = [qualified(*each) for each in [*sorted(STANDARD_OPS), *(n for op in registry for n in op.names)]]
        near = [other for other in known if other.rpartition("::")[2].lower() == node.op_type.lower()]
        about = _LBANN_OPS.get(node.op_type) if node.domain == "lbann" else None
        hint = f" {about}" if about else did_you_mean(name, near or (known if not node.domain else ()))
        fix = f"Define the op: `onnxferry ops new {name}` starts a file, and --ops FILE.py passes it."
        message = f"{name} is not in {q.target.title}, and no plug-in defines it yet.{hint}"
        yield Violation(node, message, effect=None if node.domain else Effect.INVALID, fix=fix)


@rule(Effect.REFUSED, "Export the model without this op.", custom_ops.lower_custom_ops)
def custom_op(q: CheckContext) -> Iterator[Violation]:
    """The target lacks a custom op that the op library defines, or lacks it for these types.

    `onnxferry ops` lists the library.
    """
    for node, opset in _judged(q, standard=False):
        op, name = q.subject.registry().lookup(node.domain, node.op_type, opset), qualified(node.domain, node.op_type)
        if op is None or q.target.converts or q.target.takes(node, opset):
            continue
        has_it = q.target.has_op(node.domain, node.op_type, opset)
        cause = f"{q.target.title} has no {name}{f' for {_types(node)}' * has_it}."
        try:
            if not any(attribute.is_ref() for attribute in node.attributes.values()):
                bind(op, node)
            obstacle = "" if op.body_function else " The op has no body in standard ops: only `onnxferry run` runs it."
        except FormError as error:
            obstacle = f" The node does not fit the op's definition: {error}"
        yield Violation(node, cause + obstacle, repairable=not obstacle)


@rule(Effect.TOLERATED, "Export the model without this op.", custom_ops.lower_custom_ops)
def nonstandard_op(q: CheckContext) -> Iterator[Violation]:
    """An op that only some runtimes know is in the standard's own domain.

    ONNX Runtime puts SimplifiedLayerNormalization and a few others there. onnx's checker then refuses the model.
    """
    faulty = {violation.place for violation in q.violations if violation.code in ("undefined-op", "custom-op")}
    for node in q.subject.nodes:
        is_own = node.op_identifier() in q.subject.model.functions or ("", node.op_type) in STANDARD_OPS
        if not node.domain and not is_own and node not in faulty:
            op = q.subject.registry().lookup("", node.op_type)
            cause = f"{node.op_type} is in the standard's domain, but is no standard op."
            yield Violation(node, cause, repairable=op is not None)


@rule(Effect.REFUSED, "Export the model with tensors in place of lists.", sequences.remove_sequences)
def sequence(q: CheckContext) -> Iterator[Violation]:
    """The model uses sequences, and the target has none.

    They come from Python lists in the exported code. For a sequence input, `adapt` needs `--pin NAME=LENGTH`.
    """
    if q.target.has_sequences or q.loaded:
        return
    graph = q.subject.model.graph
    for value in dict.fromkeys([*graph.inputs, *graph.outputs]):
        if isinstance(value.type, ir.SequenceType):
            fix = f"Give its length to `adapt`, as --pin {value.name}=N." if value.is_graph_input() else ""
            yield Violation(value, f"{value.name!r} is a sequence, which {q.target.title} lacks.", fix=fix)
    for node, _ in _judged(q, standard=True):
        if node.op_type in sequences.SEQUENCE_OPS:
            yield Violation(node, f"{node.op_type} works on a sequence, which {q.target.title} lacks.")


@rule(Effect.REFUSED, "Export the model without this op, or at another opset.", equivalents.replace_ops)
def unsupported_op(q: CheckContext) -> Iterator[Violation]:
    """The target lacks a standard op, at least at the model's opset.

    TensorRT has no training ops, for one, and ONNX Runtime has gaps in its newest and oldest opsets.
    """
    for node, opset in _judged(q, standard=True):
        if not q.target.has_op(node.domain, node.op_type, opset):
            elsewhere = any(q.target.has_op(node.domain, node.op_type, v) for v in q.target.opsets.get(node.domain, ()))
            name = "the training op " * node.domain.endswith("training") + qualified(node.domain, node.op_type)
            cause = f"{q.target.title} lacks {name}{f' at opset {opset}' * elsewhere}."
            yield Violation(
                node, cause, repairable=q.has_equivalent(node), rewrite=opsets.move_opset if elsewhere else None
            )


@rule(Effect.REFUSED, "Cast the node's inputs to a type that the target has for this op.", types.convert_types)
def no_kernel(q: CheckContext) -> Iterator[Violation]:
    """The target has the op, but not for these types.

    The standard allows more types than any runtime has: ONNX Runtime has no float64 Conv and no Where on bool.
    """
    for node, opset in q.sound_nodes():
        if q.loaded and (node.op_type not in q.target.refuses_late or node in q.subject.facts.dead):
            continue
        kinds = [value.type for value in [*node.inputs, *node.outputs] if value is not None]
        passes_sequence = not q.target.has_sequences and any(isinstance(kind, ir.SequenceType) for kind in kinds)
        if not passes_sequence and not q.target.converts and not q.target.takes(node, opset):
            cause = f"{q.target.title} has no {qualified(node.domain, node.op_type)} for {_types(node)}."
            convertible = any(plans_for(node, opset, q.target.rounds_doubles)) or q.has_equivalent(node)
            yield Violation(node, cause, repairable=convertible)


@rule(Effect.REFUSED, "Export the model so that the node keeps this condition.", equivalents.replace_ops)
def restriction(q: CheckContext) -> Iterator[Violation]:
    """The target has the op, but not in this form.

    TensorRT needs the branches of an If to agree in rank, a Loop's carried values to keep their shapes, and many axes
    to be constants. An If on a size can be folded once `adapt --pin NAME=SIZE` fixes that size.
    """
    facts, broken = q.subject.facts, {slot.holder for slot, _ in q.subject.broken_tensors}
    for node, opset in () if q.loaded else facts.opsets.items():
        unread = any(q.subject.original(value.producer() or value) in broken for value in node.inputs if value)
        if opset is None or node in facts.problems or unread:
            continue
        for text in q.target.restrictions(node, facts):
            is_if = node.op_type == "If"
            fix = "If its condition is on a size, fix that size with `adapt --pin NAME=SIZE`." if is_if else ""
            yield Violation(
                node, f"for {node.op_type}, {q.target.title} {text}.", fix=fix, repairable=q.has_equivalent(node)
            )


@rule(Effect.NOTE, "Export the model without the test.", branches.fold_ifs)
def foldable_if(q: CheckContext) -> Iterator[Violation]:
    """The condition of an If follows from fixed sizes, but TensorRT would build both branches.

    It then holds the branch that never runs to all its rules too.
    """
    facts = q.subject.facts
    for node in facts.opsets if q.target.builds_both_branches else ():
        if node.op_identifier()[:2] == ("", "If") and node not in facts.problems:
            condition = facts.scalar(node.inputs[0])
            if condition is not None and constant_tensor(node.inputs[0]) is None:
                yield Violation(node, f"its condition is always {str(bool(condition)).lower()}.")


@rule(Effect.SUSPECT, "Check that float32 is enough, and that no value passes its range.")
def lost_precision(q: CheckContext) -> Iterator[Violation]:
    """The model has float64 values, and the target computes them in float32.

    TensorRT does so without failing, and clamps constants that float32 cannot hold.
    """
    if q.target.rounds_doubles:
        nodes = [node for node in q.subject.facts.opsets if "double" in "".join(_spellings(node))]
        for node in nodes[:1]:
            others = f", here and at {len(nodes) - 1:,} more nodes" * (len(nodes) > 1)
            yield Violation(node, f"{q.target.title} computes float64 in float32{others}.")


@rule(Effect.NOTE, "If it is slow, export the model at another opset or with other types.")
def cpu_fallback(q: CheckContext) -> Iterator[Violation]:
    """The CUDA provider has no kernel for a node, so it runs on the CPU.

    The result is the same, but the node's inputs and outputs are copied between the devices.
    """
    facts = q.subject.facts
    for node, opset in facts.opsets.items():
        # What follows from constants and fixed sizes is folded before the nodes are placed.
        if (
            opset
            and node not in facts.problems
            and q.target.falls_back(node, opset)
            and facts.array(node.outputs[0]) is None
        ):
            yield Violation(
                node, f"{qualified(node.domain, node.op_type)} for {_types(node)} runs on the CPU at opset {opset}."
            )


@rule(
    Effect.REFUSED,
    "Give any flag that the cause names to `to-tf` or `to-lbann`. Otherwise export the model without that part.",
    equivalents.replace_ops,
)
def unconverted(q: CheckContext) -> Iterator[Violation]:
    """The converter to TensorFlow or to LBANN refuses a node, or the model.

    The cause is in the converter's own words.
    """
    if not q.target.converts:
        return
    errors = q.errors()
    is_invalid = any(violation.breaks_standard for violation in errors)
    if isinstance(q.refusals, Exception):
        # A converter need not make sense of an invalid model, whose faults are told already.
        if is_invalid:
            return
        raise q.refusals
    faulty = {place and q.subject.original(place) for place in q.faulty_places()}
    for refusal in q.refusals:
        node = refusal.place if isinstance(refusal.place, ir.Node) else None
        is_told = is_invalid if node is None else node in faulty
        if not is_told:
            cause = f"{refusal.message} {refusal.fix}".rstrip(". ")
            yield Violation(node, f"{cause}.", repairable=q.has_equivalent(node))


def _spellings(node: ir.Node) -> list[str]:
    kinds = (type_string(value.type) for value in [*node.inputs, *node.outputs] if value is not None)
    return list(dict.fromkeys(kind for kind in kinds if kind))


def _types(node: ir.Node) -> str:
    return listed(map(type_name, _spellings(node))).replace(", ", " and ") or "these types"
