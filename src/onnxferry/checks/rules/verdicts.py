"""Rules that pass on what onnx's checker and the runtime say, where no other rule has explained it."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxferry import ort_messages
from onnxferry.analysis.onnx_node import tidy
from onnxferry.checks.bisect_load import failing_parts
from onnxferry.checks.rule import CheckContext, Effect, Violation, rule
from onnxferry.checks.rules import tensorrt
from onnxferry.graph.copying import copy_model
from onnxferry.io.saving import full_check
from onnxferry.rewrites import declarations, equivalents, node_forms
from onnxferry.targets.tensorrt_builder import BuildFailure


@rule(Effect.INVALID, "Correct the model as onnx's message says.", declarations.drop_declarations)
def onnx_checker(context: CheckContext) -> Iterator[Violation]:
    """onnx's full check refuses the model for a reason that no other rule has found.

    It stops at its first complaint, so there may be more. `adapt` repairs it only if inner declarations are the cause,
    or a default attribute that onnx overlooks.
    """
    # A custom op in the standard's domain stops the checker too.
    in_default = (
        o for o in context.violations if o.code == "custom-op" and isinstance(o.place, ir.Node) and not o.place.domain
    )
    if any(in_default) or any(violation.breaks_standard for violation in context.violations):
        return
    if message := context.checked.checker_error:
        place, cause = _named_in(context, message), f"{tidy(message).rstrip('.')}."
        stated, bare = copy_model(context.checked.model), copy_model(context.checked.model)
        if node_forms.write_out_defaults(stated) and full_check(stated) is None:
            yield Violation(place, cause, rewrite=node_forms.state_defaults)
        else:
            declarations.forget_inner(bare)
            yield Violation(place, cause, repairable=full_check(bare) is None)


@rule(Effect.REFUSED, "Load the model with the optimizer off.", equivalents.dodge_optimizer)
def optimizer_fails(context: CheckContext) -> Iterator[Violation]:
    """ONNX Runtime takes each node, but its graph optimizer fails on some together.

    A float64 Relu before a Clip is one case. Parts of the graph are loaded until the nodes are found.
    """
    for part in failing_parts(context):
        if part.optimizer and part.failure.kind == "refused":
            *before, node = part.nodes
            company = f" after {' and '.join(other.op_type for other in before[-3:])}" if before else ""
            yield Violation(
                node,
                f"the optimizer of {context.target.title} fails on {node.op_type}{company}: {part.failure.message}",
            )


@rule(Effect.REFUSED, "Change the node as the message says.", equivalents.replace_ops)
def runtime_refuses(context: CheckContext) -> Iterator[Violation]:
    """The runtime refuses the model for a reason that no other rule has found.

    Often a kernel lacks one value of an attribute. Parts of the graph are loaded until the node is found.
    """
    for part in failing_parts(context):
        if not part.optimizer and part.failure.kind == "refused":
            yield Violation(
                part.nodes[-1],
                f"{context.target.title} refuses it: {part.failure.message}",
                repairable=context.has_equivalent(part.nodes[-1]),
            )
    if context.failure is None or context.failure.kind != "refused" or context.errors() or failing_parts(context):
        return
    if isinstance(context.failure, BuildFailure):
        yield from tensorrt.refusals(context, context.failure)
    elif all(context.target.load_applies_to(node, opset) for node, opset in context.valid_nodes()):
        place, cause = (
            _named_in(context, context.failure.message),
            f"{context.target.title} refuses the model: {context.failure.message}",
        )
        yield Violation(place, cause, repairable=context.has_equivalent(place))


@rule(Effect.REFUSED, "Try another version of the runtime, and report it to the runtime's makers.")
def runtime_crashes(context: CheckContext) -> Iterator[Violation]:
    """The runtime crashes while it loads the model.

    It runs in a process of its own, so the check goes on. Running out of memory can look the same.
    """
    found = [part for part in failing_parts(context) if part.failure.kind == "crashed"]
    for part in found:
        yield Violation(part.nodes[-1], f"{context.target.title} crashes on it ({part.failure.message}).")
    if context.failure is not None and context.failure.kind == "crashed" and not found:
        yield Violation(None, f"{context.target.title} crashes on the model ({context.failure.message}).")


@rule(Effect.REFUSED, "If the model is merely large, allow more time with --timeout.")
def runtime_hangs(context: CheckContext) -> Iterator[Violation]:
    """The runtime does not finish loading the model in the time allowed.

    Its process is then ended.
    """
    if context.failure is not None and context.failure.kind == "hung":
        yield Violation(None, f"{context.target.title} hangs on the model: {context.failure.message}.")


def _named_in(context: CheckContext, message: str) -> ir.Node | None:
    """The node that a message names last, which for nested ones is the innermost."""
    for name in reversed(ort_messages.node_names(message)):
        if len(nodes := [node for node in context.checked.nodes if node.name == name]) == 1:
            return nodes[0]
    return None
