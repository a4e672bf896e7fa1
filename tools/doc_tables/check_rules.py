"""The table of check's rules."""

from onnxferry.checks.rule import Rule, repair_by
from onnxferry.checks.rules import FAMILIES, rules_of

INTRODUCTION = """\
# The rules of `check`

`onnxferry check --explain CODE` tells more of each. [`check`](check.md) explains the severities, and
[`adapt`](adapt.md) the repairs.
"""


def row(rule: Rule) -> str:
    repair = "" if rule.rewrite is None else repair_by(rule.rewrite)
    return f"| `{rule.code}` | {rule.summary} | {rule.effect.value} | {rule.fix} | {repair} |"


def pages() -> dict[str, str]:
    head = "| Code | Fault | Severity | Fix by hand | `adapt` |\n|---|---|---|---|---|"
    tables = [
        "\n".join([f"\n## {title}\n", head, *map(row, rules_of(family)), ""]) for family, title in FAMILIES.items()
    ]
    return {"check-rules.md": INTRODUCTION + "".join(tables)}
