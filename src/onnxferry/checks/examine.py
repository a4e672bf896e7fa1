"""Runs the rules on a model for one target, while the target's runtime loads the model."""

import contextlib
import functools
import shlex
from collections.abc import Callable, Container

import onnx_ir as ir

from onnxferry.checks.checked_model import CheckedModel
from onnxferry.checks.findings import Finding
from onnxferry.checks.rule import CheckContext, Rule, Violation, repair_by
from onnxferry.checks.rules import all_rules
from onnxferry.checks.trial import TrialSettings
from onnxferry.graph.origins import origin_of
from onnxferry.graph.paths import Thing
from onnxferry.runtime import isolation
from onnxferry.targets.base import Failure, Target

# Faults that a function may have for one call and not for another.
_OF_CALLS = ("type-mismatch", "wrong-type", "shape-mismatch", "impossible-reshape", "index-out-of-range", "no-kernel")
# The target lacks the node's op.
_OF_OPS = ("undefined-op", "custom-op", "unsupported-op", "unconverted")


def examine(
    checked: CheckedModel, target: Target, settings: TrialSettings | None, skipped: Container[str] = ()
) -> CheckContext:
    """Without `settings`, the model is not run."""
    with contextlib.ExitStack() as stack:
        context, seen = CheckContext(checked, target, settings), set()
        if target.can_load and (file := stack.enter_context(checked.loadable())):
            load: Callable[[], Failure | None] = functools.partial(target.load, file)
            if settings is not None and target.can_run:
                # The session that tells whether the model loads also serves the trial.
                context.session = stack.enter_context(target.session(file))
                load = functools.partial(isolation.or_failure, context.session.open)
            context.wait_for_load = stack.enter_context(isolation.meanwhile(load))
        for rule in (rule for rule in all_rules() if rule.code not in skipped):
            for found in rule.find(context):
                place = None if found.place is None else checked.original(found.place)
                # Each call of a function finds the function's faults again.
                if (rule.code, place, found.message) not in seen:
                    seen.add((rule.code, place, found.message))
                    violation = _completed(found, rule, place)
                    context.violations.append(violation)
                    context.found_at[violation] = found.place
        _ = context.failure, context.trial
    return context


def findings(context: CheckContext) -> list[Finding]:
    """Those for the model as a whole, then those at nodes, in the model's order."""
    order: dict[Thing | None, int] = {node: place for place, node in enumerate(context.checked.nodes)}
    ordered = sorted(context.violations, key=lambda violation: order.get(violation.place, -1))
    return [_finding(context, violation) for violation in ordered]


def _completed(found: Violation, rule: Rule, place: Thing | None) -> Violation:
    message = found.message
    origin = origin_of(found.place) if isinstance(found.place, ir.Node) else None
    if rule.code in _OF_CALLS and origin is not None and origin.calls:
        message = f"{message} The function is called at {origin.calls[-1]}."
    rewrite = found.rewrite or (rule.rewrite if found.repairable else None)
    effect = found.effect or rule.effect
    return Violation(place, message, rule.code, found.fix or rule.fix, effect=effect, rewrite=rewrite)


def _finding(context: CheckContext, violation: Violation) -> Finding:
    place, fix = violation.place, violation.fix
    if violation.rewrite is not None:
        fix = f"`onnxferry adapt` {repair_by(violation.rewrite)} By hand: {fix[:1].lower()}{fix[1:]}"
    elif (
        violation.code in _OF_OPS
        and isinstance(place, ir.Node)
        and (ends := _ends_before(context.checked.model, place))
    ):
        cut = " ".join(f"--to {shlex.quote(name)}" for name in ends)
        fix = f"{fix} Or cut it off, since only outputs follow it: `onnxferry extract MODEL {cut} -o OUT.onnx`."
    node = (place.name or None) if isinstance(place, ir.Node) else None
    return Finding(
        None,
        violation.message,
        violation.code,
        fix,
        path="" if place is None else context.checked.paths.of(place),
        op=violation.op,
        severity=context.severity(violation),
        node=node,
        target=context.target.name,
    )


def _ends_before(model: ir.Model, node: ir.Node) -> list[str]:
    """The outputs that the model has without a last node, such as a ZipMap. Empty for any other node."""
    read = [value for value in node.inputs if value and (p := value.producer()) and p.op_type != "Constant"]
    if node.graph is not model.graph or not read or any(value.uses() for value in node.outputs):
        return []
    ends = (each for value in model.graph.outputs for each in (read if value.producer() is node else [value]))
    return list(dict.fromkeys(str(value.name) for value in ends))
