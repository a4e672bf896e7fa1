"""What a check reports."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    """One fault, for one target.

    Attributes:
        code: The rule's code.
        severity: "error" if the target refuses the model or fails on it, "warning" if the model is invalid or
            suspect but the target tolerates it, or "note".
        node: The node's name. None if it has none, or if the fault is in no node.
        path: The path of the node or value. Empty for the model as a whole.
        target: Who objects.
        message: The cause.
        fix: What to do.
    """

    code: str
    severity: Severity
    node: str | None
    path: str
    target: str
    message: str
    fix: str


@dataclass(frozen=True)
class Verdict:
    """Whether a target takes the model, whichever codes are ignored. `basis` tells who was asked, in which version."""

    target: str
    takes: bool
    basis: str


@dataclass(frozen=True)
class Report:
    """The findings that are not ignored, and a verdict for each target. It is true only if it is `ok`."""

    findings: list[Finding]
    verdicts: list[Verdict]

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok
