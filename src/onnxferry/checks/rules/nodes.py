"""Rules that validate a node against the standard. The analysis finds most of these faults, each with its code."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from onnxferry.analysis.forms import type_problem
from onnxferry.checks.rule import CheckContext, Effect, Violation, rule
from onnxferry.graph.diagnostics import FAIL_ONLY_WHEN_RUN
from onnxferry.graph.schemas import standard_schema
from onnxferry.rewrites import branches, node_forms, operand_types, opsets, repairs
from onnxferry.rewrites.context import Rewrite

# In a branch that is ruled out, sizes that do not fit are no fault of the node's either.
_EXCUSED_IF_DEAD = (*FAIL_ONLY_WHEN_RUN, "shape-mismatch", "invalid-node")


def _noted(context: CheckContext, code: str) -> Iterator[Violation]:
    analysis = context.checked.analysis
    for node, problems in analysis.problems.items():
        if code not in _EXCUSED_IF_DEAD or node not in analysis.dead:
            yield from (Violation(node, problem.message) for problem in problems if problem.code == code)


def _of_form(context: CheckContext, code: str) -> Iterator[Violation]:
    """Each with a repair, where the node is written for another opset, or has a whole number for a float."""
    for fault in _noted(context, code):
        node = fault.place
        assert isinstance(node, ir.Node)
        opset = context.checked.analysis.opsets[node]
        if any(node_forms.integer_attributes(node, opset)):
            yield Violation(node, fault.message, rewrite=node_forms.make_attributes_floats)
        elif version := node_forms.opset_of_form(node, opset):
            yield Violation(node, f"{fault.message} It has the form of opset {version}.")
        else:
            yield Violation(node, fault.message, repairable=False)


def _casts(context: CheckContext, node: ir.Node) -> Rewrite | None:
    analysis = context.checked.analysis
    return operand_types.unify_types if operand_types.common_types(node, analysis.opsets[node] or 0, analysis) else None


@rule(Effect.INVALID, "Remove them.", repairs.move_lbann_attributes)
def lbann_attribute(context: CheckContext) -> Iterator[Violation]:
    """A standard node has the attributes `lbannOp` or `lbannDataLayout`.

    LBANN's own exporter wrote them on every node. They only tell where the node came from.
    """
    for node, names in repairs.lbann_attributes(context.checked.model):
        yield Violation(node, f"it has LBANN's {' and '.join(names)}, which the standard does not allow.")


@rule(
    Effect.INVALID,
    "Remove or correct the attribute, or export the model at the opset that it was written for.",
    node_forms.rewrite_forms,
)
def unknown_attribute(context: CheckContext) -> Iterator[Violation]:
    """A node has an attribute that its op lacks at the model's opset.

    Often the opset's number was changed without the nodes: `axes`, for one, became an input.
    """
    return _of_form(context, "unknown-attribute")


@rule(Effect.INVALID, "Give the attribute as the op's documentation has it.", node_forms.rewrite_forms)
def bad_attribute(context: CheckContext) -> Iterator[Violation]:
    """A required attribute is missing, or an attribute has the wrong type.

    An integer where a float belongs is the usual case.
    """
    yield from _of_form(context, "bad-attribute")
    analysis = context.checked.analysis
    for node, opset in analysis.opsets.items():
        if node.op_identifier()[:2] == ("", "Mod") and (opset or 0) < 28 and node not in analysis.problems:
            dtype, fmod = node.outputs[0].dtype if node.outputs else None, node.attributes.get("fmod")
            if dtype and dtype.is_floating_point() and (fmod is None or fmod.value == 0) and node not in analysis.dead:
                # ONNX Runtime loads it, and fails when it runs.
                yield Violation(
                    node,
                    "before opset 28, a Mod of floats needs the attribute fmod=1.",
                    effect=Effect.BROKEN,
                    repairable=False,
                )


@rule(Effect.INVALID, "Give the node the inputs and outputs that its op has at this opset.", node_forms.rewrite_forms)
def wrong_arity(context: CheckContext) -> Iterator[Violation]:
    """A node has too many or too few inputs or outputs.

    Several ops took attributes as inputs in later opsets, so the number depends on the opset.
    """
    return _of_form(context, "wrong-arity")


@rule(Effect.INVALID, "Cast one input to the other's type.", operand_types.unify_types)
def type_mismatch(context: CheckContext) -> Iterator[Violation]:
    """Inputs that must have one type have two.

    ONNX never converts a type by itself. Scripts that convert a model to float16 or int32 often leave such nodes.
    """
    for fault in _noted(context, "type-mismatch"):
        assert isinstance(fault.place, ir.Node)
        yield Violation(fault.place, fault.message, repairable=bool(_casts(context, fault.place)))


@rule(Effect.INVALID, "Cast the value to a type that the op takes.", opsets.move_opset)
def wrong_type(context: CheckContext) -> Iterator[Violation]:
    """An op is given a type that the standard does not allow it at the model's opset.

    Later opsets often allow more types. Otherwise `adapt` casts an operand such as a shape, if that loses nothing.
    """
    for fault in _noted(context, "wrong-type"):
        node = fault.place
        assert isinstance(node, ir.Node)
        newest = standard_schema(node.op_type, onnx.defs.onnx_opset_version(), node.domain)
        allowed = newest and not type_problem(node, newest) and not type_problem(node, newest, outputs=True)
        # A later opset takes the node as it is, so that comes before a cast.
        rewrite = opsets.move_opset if allowed and not node.domain else _casts(context, node)
        yield Violation(node, fault.message, rewrite=rewrite, repairable=False)


@rule(Effect.BROKEN, "Correct the shapes of the node's inputs.")
def shape_mismatch(context: CheckContext) -> Iterator[Violation]:
    """A node's inputs have sizes that do not fit each other.

    Such as sizes that do not broadcast, or a convolution whose weights are for another number of channels. A runtime
    may load the model, but it fails when the node runs.
    """
    return _noted(context, "shape-mismatch")


@rule(Effect.BROKEN, "Correct the new shape. Write -1 or 0 for a size that depends on the input.")
def impossible_reshape(context: CheckContext) -> Iterator[Violation]:
    """A Reshape asks for another number of elements than it is given.

    Both onnx's checker and ONNX Runtime take the model. It fails when the node runs, which in a branch may be rare.
    """
    return _noted(context, "impossible-reshape")


@rule(Effect.BROKEN, "Correct the index or the axis.")
def index_out_of_range(context: CheckContext) -> Iterator[Violation]:
    """A Gather has a constant index past the end of its axis.

    It fails when the node runs, or on a GPU gives a wrong value.
    """
    return _noted(context, "index-out-of-range")


@rule(Effect.INVALID, "Correct the node's attributes or inputs.", node_forms.rewrite_forms)
def invalid_node(context: CheckContext) -> Iterator[Violation]:
    """onnx's inference rejects the node for the types, shapes and constants that it is given.

    Such as an axis that the input lacks. The cause is in onnx's own words.
    """
    return _of_form(context, "invalid-node")


@rule(Effect.INVALID, "Make both branches give the same number of values, of the same types.")
def branch_mismatch(context: CheckContext) -> Iterator[Violation]:
    """The branches of an If differ in the number or the types of their outputs.

    Their shapes may differ.
    """
    return _noted(context, "branch-mismatch")


@rule(
    Effect.BROKEN, "Make the body take and give what its node passes it. Cast a carried value back before returning it."
)
def loop_mismatch(context: CheckContext) -> Iterator[Violation]:
    """The body of a Loop, Scan or SequenceMap does not fit its node, or a carried value changes its type.

    A carried value is fed back into the body, so a runtime that loads the model fails in the second iteration.
    """
    return _noted(context, "loop-mismatch")


@rule(Effect.INVALID, "Remove the branch.", branches.fold_ifs)
def dead_branch(context: CheckContext) -> Iterator[Violation]:
    """A node would fail, but it is in a branch that constants and fixed sizes rule out.

    PyTorch writes `squeeze` as an If on a size. Once that size is fixed, one branch no longer makes sense.
    """
    analysis = context.checked.analysis
    for node, problems in analysis.problems.items():
        for problem in problems:
            if node in analysis.dead and problem.code in _EXCUSED_IF_DEAD:
                yield Violation(node, f"it never runs, but would fail: {problem.message}")
