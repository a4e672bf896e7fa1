"""Runs the rules on a model for one target, while the target's runtime loads the model."""

import contextlib
import functools
from collections.abc import Container

import onnx_ir as ir

from onnxferry.checks.checked_model import CheckedModel
from onnxferry.checks.findings import Finding
from onnxferry.checks.rule import CheckContext, Objection, repair_by
from onnxferry.checks.rules import all_rules
from onnxferry.runtime import isolation
from onnxferry.targets.base import Target


def examine(subject: CheckedModel, target: Target, skipped: Container[str] = ()) -> CheckContext:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(subject.loadable()) if target.can_load else None
        verdict = file and stack.enter_context(isolation.meanwhile(functools.partial(target.load, file)))
        inquiry, seen = CheckContext(subject, target, verdict or None), set()
        for rule in all_rules():
            for fault in () if rule.code in skipped else rule.find(inquiry):
                place = None if fault.place is None else subject.original(fault.place)
                # Each call of a function finds the function's faults again.
                if (rule.code, place, fault.message) not in seen:
                    seen.add((rule.code, place, fault.message))
                    inquiry.objections.append(Objection(rule, fault, place))
        _ = inquiry.failure
    return inquiry


def findings(inquiry: CheckContext) -> list[Finding]:
    """Those for the model as a whole, then those at nodes, in the model's order."""
    order = {node: place for place, node in enumerate(inquiry.subject.nodes)}
    ordered = sorted(inquiry.objections, key=lambda o: order.get(o.place, -1) if isinstance(o.place, ir.Node) else -1)
    return [finding_of(inquiry, objection) for objection in ordered]


def finding_of(inquiry: CheckContext, objection: Objection) -> Finding:
    rule, fault, place, target = objection.rule, objection.fault, objection.place, inquiry.target
    fix = fault.fix or rule.fix
    if objection.rewrite is not None:
        fix = f"`onnxferry adapt` {repair_by(objection.rewrite)} By hand: {fix[:1].lower()}{fix[1:]}"
    name: str | bytes | None = (place.name or None) if isinstance(place, ir.Node) else None
    # protobuf gives a name that is not UTF-8 as bytes.
    node = name.decode(errors="backslashreplace") if isinstance(name, bytes) else name
    path = "" if place is None else inquiry.subject.paths.of(place)
    message = fault.message
    if isinstance(fault.place, ir.Node) and fault.place in inquiry.subject.facts.origins and rule.code in _OF_CALLS:
        call = inquiry.subject.original(inquiry.subject.facts.origins[fault.place][1])
        message = f"{message} The function is called at {inquiry.subject.paths.of(call)}."
    return Finding(rule.code, inquiry.severity(objection), node, path, target.name, message, fix)


# Faults that a function may have for one call and not for another.
_OF_CALLS = ("type-mismatch", "wrong-type", "shape-mismatch", "impossible-reshape", "index-out-of-range", "no-kernel")
