"""What a check reports."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

from onnxferry.graph.diagnostics import Diagnostic

Severity = Literal["error", "warning", "note"]
#: The worst first.
SEVERITIES: tuple[Severity, ...] = get_args(Severity)

_JSON_VERSION = 1
_JSON_KEYS = ("code", "severity", "node", "path", "target", "message", "fix", "file")


@dataclass(frozen=True, kw_only=True)
class Finding(Diagnostic):
    """One fault, for one target. It refers to the model by `path`, and its `place` is None.

    Attributes:
        code: The rule's code.
        severity: "error" if the target refuses the model or fails on it, "warning" if the model is invalid or
            suspect but the target tolerates it, or "note".
        node: The node's name. None if it has none, or if the fault is in no node.
        path: The path of the node or value. Empty for the model as a whole.
        target: The target for which it holds.
        message: The cause.
        fix: What to do.
        file: The model's file. None for a model in memory.
    """

    severity: Severity
    node: str | None
    target: str
    file: str | None = None


@dataclass(frozen=True)
class Verdict:
    """Whether a target takes the model, whichever codes are ignored. `basis` tells who was asked, in which version."""

    target: str
    takes: bool
    basis: str
    file: str | None = None
    #: On how many sets of inputs the target's runtime has run the model.
    runs: int = 0


@dataclass(frozen=True)
class Report:
    """The findings that are not ignored, and a verdict for each model and target. It is true only if it is `ok`."""

    findings: list[Finding]
    verdicts: list[Verdict]
    #: For a model from LBANN, the sentences that tell how to make the data of each input.
    feeding: dict[str, list[str]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> str:
        """What `check --json` prints."""
        findings = [{key: getattr(finding, key) for key in _JSON_KEYS} for finding in self.findings]
        verdicts = [asdict(verdict) for verdict in self.verdicts]
        return json.dumps({"version": _JSON_VERSION, "findings": findings, "verdicts": verdicts}, indent=1)
