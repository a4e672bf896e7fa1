"""What the public functions do alike with their arguments."""

from collections.abc import Iterable


def names_in(given: str | Iterable[str]) -> list[str]:
    """One name, or several."""
    return [given] if isinstance(given, str) else list(given)
