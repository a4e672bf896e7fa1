"""The public `check`."""

from collections.abc import Iterable

from onnxferry.api.targets import target_named
from onnxferry.checks.checked_model import CheckedModel
from onnxferry.checks.examine import examine, findings
from onnxferry.checks.findings import Report, Verdict
from onnxferry.checks.rules import rule_named
from onnxferry.errors import UsageError
from onnxferry.io.lbann_metadata import feeding_instructions
from onnxferry.io.loading import ModelSource
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import load_registry
from onnxferry.runtime import isolation


def check(
    model: ModelSource,
    target: str | Iterable[str] = "ort-cpu",
    *,
    ops: OpSource | Iterable[OpSource] = (),
    ignore: str | Iterable[str] = (),
    timeout: float = isolation.DEFAULT_SECONDS,
) -> Report:
    """Finds all that is wrong with a model for each target, at any depth.

    The report has `findings`, `verdicts` with one for each target, and `ok`: whether no finding is an error.
    It is true only if it is ok.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        target: One or more of "onnx", "ort-cpu", "ort-cuda", "tensorrt", "tensorflow" and "lbann".
        ops: Further custom ops: definitions, or Python files that hold them.
        ignore: The codes whose findings are left out.
        timeout: The seconds that a runtime may take to load the model, after which it counts as hung.

    Raises:
        InputError: The model cannot be read at all. A fault in it is a finding, not an exception.
    """
    targets = [target_named(name) for name in dict.fromkeys([target] if isinstance(target, str) else target)]
    ignored = {rule_named(code).code for code in ([ignore] if isinstance(ignore, str) else ignore)}
    if not targets:
        raise UsageError("name at least one target.")
    checked, report = CheckedModel.read(model, lambda: load_registry(ops)), Report([], [])
    report.feeding.update(feeding_instructions(checked.model.metadata_props))
    with isolation.time_limit(timeout):
        for each in targets:
            context = examine(checked, each)
            report.findings.extend(finding for finding in findings(context) if finding.code not in ignored)
            report.verdicts.append(Verdict(each.name, not context.errors(), each.basis))
    return report


def explain(code: str) -> str:
    """What a finding's code means, how severe it is, and what to do.

    Args:
        code: Such as "no-kernel".
    """
    return rule_named(code).explanation
