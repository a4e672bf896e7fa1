"""The public `adapt`: check, rewrite what was found, check again, and compare."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxferry.api.targets import target_named
from onnxferry.checks.checked_model import CheckedModel
from onnxferry.checks.examine import examine, finding_of
from onnxferry.checks.rule import CheckContext, Effect, Objection
from onnxferry.errors import OnnxferryError, counted, listed
from onnxferry.graph.copying import copy_model
from onnxferry.graph.labels import label
from onnxferry.graph.schemas import qualified
from onnxferry.io.loading import ModelSource
from onnxferry.ops.definition import Op
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.crosscheck import Crosscheck, Unchecked
from onnxferry.proof.inputs import Arrays
from onnxferry.proof.rounding import coarse_outputs
from onnxferry.proof.trial import Trial
from onnxferry.rewrites.context import Rewrite, RewriteContext
from onnxferry.rewrites.order import OF_FORM, OF_NODES
from onnxferry.rewrites.pins import apply_pins
from onnxferry.runtime import isolation
from onnxferry.targets.base import Target

logger = logging.getLogger(__name__)

# A rewrite can bring in nodes that need another, as a function's body does.
_MOST_ROUNDS = 12
_MOST_LINES = 20


@dataclass(frozen=True)
class Adapted:
    model: ir.Model
    changes: list[str]
    #: What is known of the result, in sentences.
    proof: list[str]


def adapt(
    model: ModelSource,
    target: str,
    *,
    ops: OpSource | Iterable[OpSource] = (),
    as_functions: bool = False,
    pin: Mapping[str, int] | None = None,
    compare: bool = True,
    inputs: Arrays | None = None,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float = isolation.DEFAULT_SECONDS,
) -> ir.Model:
    """Rewrites a model as far as it must for the standard and the target to take it. Write the result with `save`.

    The changes are logged as information. Lost precision, and a comparison that could not be made, are warnings.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        target: "onnx", "ort-cpu", "ort-cuda", "tensorrt", "tensorflow" or "lbann".
        ops: Further custom ops: definitions, or Python files that hold them.
        as_functions: Keep custom ops, and put their definitions into the model as functions.
        pin: Sizes to fix in the result: those of named dimensions, and the lengths of sequence inputs.
        compare: Run the model before and after, and compare the results.
        inputs: For that, the inputs by name, or an .npz file. By default they are made up from `seed`.
        seed: For inputs that are made up.
        dims: The sizes of their named dimensions.
        rtol: The relative tolerance for floats. By default 1e-4, and wider for 16-bit outputs.
        atol: The absolute tolerance. By default 1e-5 of each output's largest value, and at least 1e-5. For an
            output that follows from quantized or 16-bit results it is 2% of that value.
        timeout: The seconds that a runtime may take to load a model, and that a run of the comparison may take.

    Raises:
        OnnxferryError: The target cannot be reached, or the results differ. The message says what remains.
    """
    check = Crosscheck(inputs, seed, dims, rtol, atol) if compare else None
    adapted = adapt_model(model, target, ops, as_functions, pin or {}, check, timeout)
    for line in [*adapted.changes, *adapted.proof]:
        logger.info(line)
    return adapted.model


def adapt_model(
    source: ModelSource,
    target_name: str,
    ops: OpSource | Iterable[OpSource],
    as_functions: bool,
    pins: Mapping[str, int],
    check: Crosscheck | None,
    timeout: float,
) -> Adapted:
    """What the command and the function share."""
    sources = [ops] if isinstance(ops, Op | str | os.PathLike) else list(ops)
    target, registry = target_named(target_name), load_registry(sources)
    subject = CheckedModel.read(source, lambda: registry)
    trial = None if check is None else Trial(**vars(check))
    job = RewriteContext(subject.model, registry, target, as_functions)
    originals: list[Path | ir.Model] = [subject.file or copy_model(subject.model)] if trial else []
    split = [str(v.name) for v in job.model.graph.inputs if isinstance(v.type, ir.SequenceType) and v.name in pins]
    with isolation.time_limit(timeout):
        if pins:
            apply_pins(job, pins)
            subject = CheckedModel(job.model, subject.registry, subject.flaws)
        inquiry = examine(subject, target)
        coarse = coarse_outputs(job.model) if trial else set()
        suspect = [objection for objection in inquiry.objections if objection.rule.code == "nan-weights"]
        job.warnings += _lines(inquiry, suspect)
        for _ in range(_MOST_ROUNDS):
            if not _rewrite(job, inquiry, originals):
                break
            inquiry = examine(CheckedModel(job.model, subject.registry), target, skipped=["nan-weights"])
        job.mark({})
        if remaining := _blocking(inquiry):
            raise _refusal(target, inquiry, remaining)
        job.warnings += _lines(
            inquiry, [o for o in inquiry.objections if o.effect is not Effect.NOTE and o not in suspect]
        )
        proof = [f"It is valid ONNX, and {target.name} takes it ({target.basis})."]
        if trial is not None and (job.changes or trial.inputs is not None):
            outcome = trial.run(
                originals, job.model, sources, split=split, coarse=coarse, must_run_on_ort=target.name == "ort-cpu"
            )
            (job.warnings if isinstance(outcome, Unchecked) else proof).append(outcome)
    for warning in dict.fromkeys(job.warnings):
        logger.warning(warning)
    return Adapted(job.model, job.changes, proof)


def _rewrite(job: RewriteContext, inquiry: CheckContext, originals: list[Path | ir.Model]) -> bool:
    """One round: runs each rewrite that an objection asks for. Returns whether the model changed."""
    beyond_repair = [objection for objection in _blocking(inquiry) if objection.rewrite is None]
    # What a target lacks may yet go with a branch or a sequence. These will not.
    if any(o.effect.breaks_standard or o.rule.code in ("undefined-op", "custom-op") for o in beyond_repair):
        raise _refusal(inquiry.target, inquiry, beyond_repair)
    wanted = {objection.rewrite for objection in inquiry.objections}
    marks: dict[ir.Node, set[Rewrite]] = defaultdict(set)
    for objection in inquiry.objections:
        if objection.rewrite is not None and isinstance(objection.place, ir.Node):
            marks[objection.place].add(objection.rewrite)
    before = len(job.changes)
    job.note("shadowing names changed at", (flaw.place and flaw.place.name for flaw in inquiry.subject.flaws))
    job.mark(marks)
    for job.rewrite in OF_FORM:
        if job.rewrite in wanted:
            job.rewrite(job)
    if len(originals) == 1 and len(job.changes) > before and wanted & set(OF_NODES):
        # No runtime may take the model as it came, but one may now.
        originals.append(copy_model(job.model))
    for job.rewrite in OF_NODES:
        if job.rewrite in wanted:
            job.rewrite(job)
    return len(job.changes) > before


def _blocking(inquiry: CheckContext) -> list[Objection]:
    """The errors, and what the target tolerates if onnx's checker does not."""
    errors = inquiry.errors()
    tolerated = [o for o in inquiry.objections if o.effect.breaks_standard and inquiry.severity(o) != "error"]
    return errors + tolerated if tolerated and inquiry.subject.checker_complaint else errors


def _refusal(target: Target, inquiry: CheckContext, objections: list[Objection]) -> OnnxferryError:
    lines = _lines(inquiry, objections, with_fix=True)
    more = [f"and {len(lines) - _MOST_LINES:,} more, which `onnxferry check` lists"] * (len(lines) > _MOST_LINES)
    head = f"{label(inquiry.subject.model)} cannot be adapted to {target.name}. What remains:"
    return OnnxferryError("\n  ".join([head, *lines[:_MOST_LINES], *more]))


def _lines(inquiry: CheckContext, objections: list[Objection], *, with_fix: bool = False) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for objection in objections:
        finding, node = finding_of(inquiry, objection), objection.place
        fix = f" {objection.fault.fix or objection.rule.fix}" * with_fix
        op = qualified(node.domain, node.op_type) if isinstance(node, ir.Node) else ""
        groups[op, f"{finding.message}{fix} [{finding.code}]"].append(finding.path)
    return [
        f"{op} ({counted(len(paths), 'node')}, at {listed(paths, 3)}): {text}" if op else text
        for (op, text), paths in groups.items()
    ]
