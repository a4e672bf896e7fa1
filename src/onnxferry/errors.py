"""The exception behind every refusal, and helpers that word its message."""

import difflib
from collections.abc import Iterable


class OnnxferryError(Exception):
    """An input was refused. The message names the place, the cause and what to do."""


def listed(names: Iterable[object], limit: int = 8) -> str:
    """Joins names with commas, cutting a long list short."""
    items = [str(name) for name in names]
    if len(items) <= limit:
        return ", ".join(items)
    return f"{', '.join(items[:limit])} and {len(items) - limit} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known name, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def root_cause(error: BaseException) -> str:
    """The words of the innermost cause, on one short line."""
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).split())[:300]
