"""Rules on what happens when the model runs. Only a model that loads, and has no error so far, is run."""

import shlex
from collections.abc import Iterator

import onnx_ir as ir

from onnxferry.analysis.symbolic import UNNAMED
from onnxferry.analysis.types import shape_text
from onnxferry.checks.rule import CheckContext, Effect, Violation, rule
from onnxferry.errors import listed
from onnxferry.graph import scopes
from onnxferry.graph.schemas import is_standard
from onnxferry.ops.ort_kernels import needs_bound_buffers
from onnxferry.proof.search import describe_feeds
from onnxferry.rewrites import custom_ops, declarations, equivalents, node_forms, traced_sizes
from onnxferry.rewrites.context import Rewrite

_HOW_TO_BIND = "Use ONNX Runtime's I/O binding, or `onnxferry adapt --target onnx`."


@rule(Effect.REFUSED, "Change the node as the message says.", equivalents.replace_ops)
def run_fails(context: CheckContext) -> Iterator[Violation]:
    """The runtime loads the model, but a node fails whatever it is given.

    Many kernels check their attributes and the shapes of their operands only when they run. A node is blamed only if
    no made-up value steers it, and it fails in the same way at every size that is tried. In a branch of an If this is
    a warning, since exporters write assertions that way.
    """
    for failed in context.trial.always:
        node = failed.node
        assert node is not None
        rewrite = _way_round(context, node)
        yield Violation(
            node,
            f"{context.target.title} loads the model, but fails whenever it runs this node: {failed.attempt.cause}",
            effect=Effect.SUSPECT if _is_in_branch(context, node) else _of_kernel(context),
            rewrite=rewrite,
            repairable=rewrite is not None,
        )


@rule(Effect.REFUSED, "Correct the inputs, or the node that refuses them. `onnxferry trace` shows what it is given.")
def fails_on_inputs(context: CheckContext) -> Iterator[Violation]:
    """The model fails on the inputs that were given with --inputs.

    They have the types and shapes that the model declares. Their values may be the cause, as an index that is out of
    range is.
    """
    always = {failed.node for failed in context.trial.always}
    for failed in context.trial.on_given:
        if failed.node not in always:
            yield Violation(failed.node, f"{context.target.title} fails {failed}", effect=_of_kernel(context))


@rule(Effect.REFUSED, "Load the model with the optimizer off.", equivalents.dodge_optimizer)
def optimized_run_fails(context: CheckContext) -> Iterator[Violation]:
    """The model runs with ONNX Runtime's optimizer off, and fails with it on.

    The optimizer has put a kernel in the place of some nodes that takes fewer forms than they do.
    """
    for failed in context.trial.of_optimizer[:1]:
        yield Violation(
            failed.node,
            f"with its optimizer on, and only then, {context.target.title} fails {failed}",
            effect=_of_kernel(context),
            repairable=context.has_equivalent(failed.node),
        )


@rule(Effect.SUSPECT, "Remove the shape from value_info, or correct it.", declarations.correct_sizes)
def stale_shape(context: CheckContext) -> Iterator[Violation]:
    """A value declares a number, or the name of another size, for an axis whose size varies in its own way.

    It is left behind when an input is made dynamic, or when an axis grows and keeps its name. ONNX Runtime trusts it:
    it folds a Shape into a wrong number, or fails as it reuses a buffer. Where a run shows that, this is an error.
    """
    trial = context.trial
    harm = f" So a default session gives a wrong result: {trial.wrong_result}." if trial.wrong_result else ""
    for failed in trial.of_declarations[:1]:
        harm = f" So {context.target.title} fails {failed}"
    told = {violation.place for violation in context.violations if violation.code == "wrong-declaration"}
    inferred = declarations.stale_sizes(context.checked.prepared) if context.has_open_sizes else []
    first_axes = {stale.value: stale for stale in reversed([*inferred, *trial.stale])}
    effect = Effect.REFUSED if harm else None
    for stale in reversed(first_axes.values()):
        place = stale.value.producer() or stale.value
        if harm or context.checked.original(place) not in told:
            source = context.checked.original(stale.value)
            assert isinstance(source, ir.Value)
            declared = f"{source.name!r} is declared {shape_text(stale.declared)}"
            yield Violation(place, f"{declared}, but its axis {stale.axis} {stale.truth}.{harm}", effect=effect)
    if harm and not first_axes:
        yield Violation(None, f"a shape that is declared inside the model is wrong.{harm}", effect=effect)


@rule(Effect.SUSPECT, "Give each size that varies on its own a name of its own.", declarations.rename_sizes)
def shared_size_name(context: CheckContext) -> Iterator[Violation]:
    """Axes of the model's inputs have one name, but the nodes work on sizes that differ.

    One name means one size. ONNX Runtime does not enforce that for inputs, and then fails as it reuses a buffer. It is
    an error if that happens on the inputs that were given.
    """
    for (value, axis), attempt in {(v, a): attempt for v, a, attempt in reversed(context.trial.clashes)}.items():
        assert value.shape is not None
        declarations.flag_size(value, axis)
        cause = f"axis {axis} of {value.name!r} is named {str(value.shape[axis])!r}, as an earlier one is, but"
        feeds = describe_feeds(attempt.feeds)
        if attempt.failure is None:
            yield Violation(value, f"{cause} they differ in the given inputs: {feeds}.")
        else:
            is_given = context.settings is not None and any(attempt.feeds is each for each in context.settings.given)
            harm = f"they need not be equal. For that name alone, {context.target.title} fails on {feeds}"
            yield Violation(value, f"{cause} {harm}: {attempt.cause}", effect=Effect.REFUSED if is_given else None)


@rule(Effect.SUSPECT, "Write 0 or -1 for that size, or declare the axis as fixed.", traced_sizes.free_sizes)
def traced_size(context: CheckContext) -> Iterator[Violation]:
    """An axis is declared dynamic, but a Reshape holds the size that it had when the model was traced.

    It comes from a Python number in the exported code, as in `x.view(1, -1)`. The model then runs at that size only.
    """
    if context.freeing.suspects:
        return
    for node, change in context.freeing.changes.items():
        sizes = listed(f"{_axis(name)} = {size}" for name, size in change.traced.items())
        cause = f"the Reshape asks for {shape_text(change.asked)}, which holds the traced size {sizes}"
        yield Violation(
            node, f"{cause}, though that is declared dynamic. It should ask for {shape_text(change.wanted)}."
        )


@rule(Effect.SUSPECT, "Fix the size with `adapt --pin` or --shape, or export the model without int() on its sizes.")
def traced_constant(context: CheckContext) -> Iterator[Violation]:
    """A Reshape holds a traced size, and another constant may have been computed from that size.

    It may be a divisor, a scale, a position or a length. The file does not tell whether it has to follow the size, so
    a freed Reshape could let the model run and give wrong numbers. `adapt` refuses the model until the size is fixed.
    """
    for node, (what, traced) in context.freeing.suspects.items():
        sizes = listed(f"{_axis(name)} = {size}" for name, size in traced.items())
        is_named = not any(name.startswith(UNNAMED) for name in traced)
        way = (
            " ".join(f"--pin {shlex.quote(f'{name}={size}')}" for name, size in traced.items())
            if is_named
            else "--shape"
        )
        yield Violation(
            node,
            f"a Reshape holds the traced size {sizes}, and this {what} may or may not have to follow it.",
            fix=f"Fix the size with `adapt {way}`, or export the model without int() on its sizes.",
        )


@rule(Effect.SUSPECT, "Export the model so that the node follows that size, or fix it with `adapt --pin` or --shape.")
def one_size_only(context: CheckContext) -> Iterator[Violation]:
    """An axis is declared dynamic, but the model runs at only one of the sizes that were tried.

    Mostly a constant has kept the size of the example that the model was exported with.
    """
    told = {name for change in context.freeing.changes.values() for name in change.traced}
    for name, size, others, failed in context.trial.fixed:
        if name not in told:
            cause = f"{_axis(name)} is declared dynamic, and works at {size}, but not at {listed(others)}"
            where = f"{failed.node.op_type} fails" if failed.node else "It fails"
            yield Violation(failed.node, f"{cause}. {where} {failed}")


@rule(Effect.NOTE, "Give real inputs with --inputs, or size the made-up ones with --dim or --shape.")
def not_run(context: CheckContext) -> Iterator[Violation]:
    """No inputs could be made up on which the model runs.

    That need not be the model's fault: its inputs may have to fit each other in a way that it does not declare.
    """
    if context.trial.not_run is not None and not context.trial.runs and not context.errors():
        node, cause = context.trial.not_run
        if node is not None and needs_bound_buffers(node):
            yield Violation(node, f"the model was not run, since {cause}", fix=_HOW_TO_BIND)
            return
        yield Violation(
            node, f"the model was not run, since no inputs could be made up for it. In the attempt, {cause}"
        )


def _of_kernel(context: CheckContext) -> Effect | None:
    """The target's own kernel may take what its stand-in refuses."""
    return Effect.SUSPECT if context.target.has_stand_in else None


def _is_in_branch(context: CheckContext, node: ir.Node) -> bool:
    return node in scopes.nodes_inside(each for each in context.checked.prepared.nodes if each.op_type == "If")


def _way_round(context: CheckContext, node: ir.Node) -> Rewrite | None:
    if node_forms.explicit_pads(node):
        return node_forms.write_out_pads
    if is_standard(node):
        return equivalents.replace_ops if context.has_equivalent(node) else None
    op = context.checked.registry().find(context.checked.model, node)
    return custom_ops.lower_custom_ops if op is not None and op.body_function else None


def _axis(name: str) -> str:
    return name.removeprefix(UNNAMED)
