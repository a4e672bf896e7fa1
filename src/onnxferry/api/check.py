"""The public `check`."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from onnxferry.api.arguments import names_in
from onnxferry.api.targets import target_named
from onnxferry.checks.checked_model import CheckedModel
from onnxferry.checks.examine import examine, findings
from onnxferry.checks.findings import Finding, Report, Verdict
from onnxferry.checks.rules import rule_named
from onnxferry.checks.trial import TrialSettings
from onnxferry.errors import InputError, UnsupportedError, UsageError
from onnxferry.io.lbann_metadata import feeding_instructions
from onnxferry.io.loading import ModelSource
from onnxferry.io.sources import Arrays
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.proof.settings import Settings
from onnxferry.runtime import isolation
from onnxferry.targets.base import Target


def check(
    model: ModelSource | Sequence[ModelSource],
    target: str | Iterable[str] = "ort-cpu",
    *,
    ops: OpSource | Iterable[OpSource] = (),
    ignore: str | Iterable[str] = (),
    warnings_as_errors: bool = False,
    run: bool = True,
    inputs: Arrays | Sequence[Arrays] | None = None,
    shape: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    timeout: float = isolation.DEFAULT_SECONDS,
) -> Report:
    """Finds all that is wrong with a model for each target, at any depth. For ONNX Runtime it also runs the model.

    The report has `findings`, `verdicts` with one for each model and target, and `ok`: whether no finding is an error.
    It is true only if it is ok.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model, or a list of those. It is left unchanged.
        target: One or more of "onnx", "ort-cpu", "ort-cuda", "tensorrt", "tensorrt-rtx", "tensorflow", "tflite",
            "torch" and "lbann".
        ops: Further custom ops: definitions, or Python files that hold them.
        ignore: The codes whose findings are left out.
        warnings_as_errors: Report each warning as an error. The verdicts stay true to the target.
        run: Run the model, on the given inputs and on made-up ones of several sizes.
        inputs: For that, the inputs by name or an .npz file, or a list of those.
        shape: The whole shapes of inputs that are made up.
        dims: The sizes of named dimensions in those.
        seed: For inputs that are made up.
        timeout: The seconds that a runtime may take to load the model or to run it once.

    Raises:
        InputError: A single model cannot be read at all. In a list, that is the finding "unreadable". A fault in a
            model is a finding, not an exception.
    """
    targets = [target_named(name) for name in dict.fromkeys(names_in(target))]
    ignored = {rule_named(code).code for code in names_in(ignore)}
    sources = list(model) if isinstance(model, list | tuple) else [model]
    if not targets or not sources:
        raise UsageError(f"name at least one {'model' if targets else 'target'}.")
    runs = run and any(each.can_run for each in targets)
    if not runs and (inputs is not None or shape or dims):
        raise UsageError("--inputs, --shape and --dim are for a run, which needs an ort target and no --no-run.")
    settings = Settings(inputs=inputs, shape=shape, dims=dims, seed=seed, timeout=timeout)
    registry, report = functools.cache(lambda: load_registry(ops)), Report([], [])
    if any(each.can_run for each in targets):
        isolation.start_early()
    for source in sources:
        file = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        try:
            checked = CheckedModel.read(source, registry)  # type: ignore[arg-type]
        except (InputError, UnsupportedError) as error:
            if source is model:
                raise
            results = [_unreadable(each, error) for each in targets]
        else:
            if len(sources) == 1:
                report.feeding.update(feeding_instructions(checked.model.metadata_props))
            trial = TrialSettings.of(checked.model, settings) if runs else None
            with isolation.time_limit(timeout):
                results = [_examined(checked, each, trial) for each in targets]
        for verdict, found in results:
            report.verdicts.append(replace(verdict, file=file))
            for finding in (finding for finding in found if finding.code not in ignored):
                severity = "error" if warnings_as_errors and finding.severity == "warning" else finding.severity
                report.findings.append(replace(finding, file=file, severity=severity))
    return report


def _examined(checked: CheckedModel, target: Target, trial: TrialSettings | None) -> tuple[Verdict, list[Finding]]:
    context = examine(checked, target, trial)
    return Verdict(target.name, not context.errors(), target.basis, runs=context.trial.runs), findings(context)


def _unreadable(target: Target, error: Exception) -> tuple[Verdict, list[Finding]]:
    rule = rule_named("unreadable")
    finding = Finding(None, str(error), rule.code, rule.fix, severity="error", node=None, target=target.name)
    return Verdict(target.name, takes=False, basis="not asked"), [finding]


def explain(code: str) -> str:
    """What a finding's code means, how severe it is, and what to do.

    Args:
        code: Such as "no-kernel".
    """
    return rule_named(code).explanation
