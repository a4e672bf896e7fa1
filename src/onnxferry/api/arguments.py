"""What the public functions do alike with their arguments."""

from collections.abc import Iterable

from onnxferry.errors import UsageError


def check_other_runtime(compare: str | None, runtime: str) -> None:
    if compare == runtime:
        raise UsageError(f"--compare needs another runtime than {runtime}, which runs the model.")


def names_in(given: str | Iterable[str]) -> list[str]:
    """One name, or several."""
    return [given] if isinstance(given, str) else list(given)
