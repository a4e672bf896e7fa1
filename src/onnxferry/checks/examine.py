"""Runs the rules on a model for one target, while the target's runtime loads the model."""

import contextlib
import functools
from collections.abc import Container

import onnx_ir as ir

from onnxferry.checks.checked_model import CheckedModel
from onnxferry.checks.findings import Finding
from onnxferry.checks.rule import CheckContext, Rule, Violation, repair_by
from onnxferry.checks.rules import all_rules
from onnxferry.graph.paths import Thing
from onnxferry.runtime import isolation
from onnxferry.targets.base import Target

# Faults that a function may have for one call and not for another.
_OF_CALLS = ("type-mismatch", "wrong-type", "shape-mismatch", "impossible-reshape", "index-out-of-range", "no-kernel")


def examine(checked: CheckedModel, target: Target, skipped: Container[str] = ()) -> CheckContext:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(checked.loadable()) if target.can_load else None
        wait_for_load = file and stack.enter_context(isolation.meanwhile(functools.partial(target.load, file)))
        context, seen = CheckContext(checked, target, wait_for_load or None), set()
        for rule in (rule for rule in all_rules() if rule.code not in skipped):
            for found in rule.find(context):
                place = None if found.place is None else checked.original(found.place)
                # Each call of a function finds the function's faults again.
                if (rule.code, place, found.message) not in seen:
                    seen.add((rule.code, place, found.message))
                    violation = _completed(found, rule, place, checked)
                    context.violations.append(violation)
                    context.found_at[violation] = found.place
        _ = context.failure
    return context


def findings(context: CheckContext) -> list[Finding]:
    """Those for the model as a whole, then those at nodes, in the model's order."""
    order: dict[Thing | None, int] = {node: place for place, node in enumerate(context.checked.nodes)}
    ordered = sorted(context.violations, key=lambda violation: order.get(violation.place, -1))
    return [_finding(context, violation) for violation in ordered]


def _completed(found: Violation, rule: Rule, place: Thing | None, checked: CheckedModel) -> Violation:
    message = found.message
    if rule.code in _OF_CALLS and isinstance(found.place, ir.Node) and found.place in checked.analysis.origins:
        call = checked.original(checked.analysis.origins[found.place][1])
        message = f"{message} The function is called at {checked.paths.of(call)}."
    rewrite = found.rewrite or (rule.rewrite if found.repairable else None)
    effect = found.effect or rule.effect
    return Violation(place, message, rule.code, found.fix or rule.fix, effect=effect, rewrite=rewrite)


def _finding(context: CheckContext, violation: Violation) -> Finding:
    place, fix = violation.place, violation.fix
    if violation.rewrite is not None:
        fix = f"`onnxferry adapt` {repair_by(violation.rewrite)} By hand: {fix[:1].lower()}{fix[1:]}"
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
