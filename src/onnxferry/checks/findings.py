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
        rewrite: The kind of rewrite by which `adapt` may repair it, if there is one.
    """

    code: str
    severity: Severity
    node: str | None
    path: str
    target: str
    message: str
    fix: str
    rewrite: str | None = None
