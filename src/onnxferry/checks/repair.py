"""Checks a model and rewrites what was found, in turn, until its target takes it."""

import dataclasses
from collections import defaultdict

import onnx_ir as ir

from onnxferry.checks.checked_model import CheckedModel
from onnxferry.checks.examine import examine
from onnxferry.checks.rule import CheckContext, Effect, Violation
from onnxferry.checks.trial import TrialSettings
from onnxferry.errors import UnsupportedError
from onnxferry.graph.copying import copy_model
from onnxferry.graph.diagnostics import format_diagnostics, format_refusal
from onnxferry.graph.labels import label
from onnxferry.rewrites.context import Rewrite, RewriteContext
from onnxferry.rewrites.passes import PASSES, RETYPING, run_passes
from onnxferry.rewrites.types import ALLOW_LOSSY

# A rewrite can bring in nodes that need another, as a function's body does.
_MOST_ROUNDS = 16
_MOST_LINES = 20
_OF_TYPES = ("wrong-declaration", "wrong-type", "type-mismatch", "branch-mismatch", "loop-mismatch", "no-kernel")


def reach_target(
    rewriting: RewriteContext, checked: CheckedModel, trial: TrialSettings | None, originals: list[ir.Model]
) -> None:
    """Checks and rewrites in turn, until the target takes the model."""
    context = examine(checked, rewriting.target, trial)
    suspect = [violation for violation in context.violations if violation.code == "nan-weights"]
    rewriting.warnings += _lines(context, suspect)
    for _ in range(_MOST_ROUNDS):
        if not _rewrite(rewriting, context, originals):
            break
        context = examine(
            CheckedModel(rewriting.model, checked.registry), rewriting.target, trial, skipped=["nan-weights"]
        )
    rewriting.mark({})
    if remaining := _blocking(context) + [each for each in context.violations if each.code == "traced-constant"]:
        raise _refusal(context, remaining)
    if not rewriting.allow_lossy and (
        rounded := [each for each in context.violations if each.code == "lost-precision"]
    ):
        raise _refusal(context, [dataclasses.replace(violation, fix=ALLOW_LOSSY) for violation in rounded])
    rewriting.warnings += _lines(
        context, [o for o in context.violations if o.effect is not Effect.NOTE and o not in suspect]
    )


def _rewrite(rewriting: RewriteContext, context: CheckContext, originals: list[ir.Model]) -> bool:
    """One round: runs each rewrite that a violation asks for. Returns whether the model changed."""
    beyond_repair = [violation for violation in _blocking(context) if violation.rewrite is None]
    wanted = {violation.rewrite for violation in context.violations}
    # A wrong type may only follow from a node that is about to be repaired.
    if not wanted.isdisjoint(RETYPING) and all(each.code in _OF_TYPES for each in beyond_repair):
        wanted &= set(PASSES[: PASSES.index(RETYPING[-1]) + 1])
    # What a target lacks may yet go with a branch or a sequence. These will not.
    elif any(o.breaks_standard or o.code in ("undefined-op", "custom-op") for o in beyond_repair):
        raise _refusal(context, beyond_repair)
    marks: dict[ir.Node, set[Rewrite]] = defaultdict(set)
    for violation in context.violations:
        if violation.rewrite is not None and isinstance(violation.place, ir.Node):
            marks[violation.place].add(violation.rewrite)
    renamed = rewriting.note(
        "shadowing names changed at", (fault.place and fault.place.name for fault in context.checked.load_faults)
    )
    rewriting.mark(marks)

    def keep_repaired() -> None:
        # No runtime may take the original model, but one may take it now.
        if len(originals) == 1:
            originals.append(copy_model(rewriting.model))

    return run_passes(rewriting, wanted, keep_repaired) or renamed


def _blocking(context: CheckContext) -> list[Violation]:
    """The errors, and what the target tolerates if onnx's checker does not."""
    errors = context.errors()
    tolerated = [o for o in context.violations if o.breaks_standard and context.severity(o) != "error"]
    return errors + tolerated if tolerated and context.checked.checker_error else errors


def _refusal(context: CheckContext, violations: list[Violation]) -> UnsupportedError:
    heading = f"{label(context.checked.model)} cannot be adapted to {context.target.name}. What remains:"
    paths = context.checked.paths
    return UnsupportedError(format_refusal(heading, violations, paths, most_lines=_MOST_LINES, with_codes=True))


def _lines(context: CheckContext, violations: list[Violation]) -> list[str]:
    without_fixes = [dataclasses.replace(violation, fix="") for violation in violations]
    return format_diagnostics(without_fixes, context.checked.paths, with_codes=True)
