"""The exceptions behind every refusal, and helpers that word their messages."""

import difflib
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager


class OnnxferryError(Exception):
    """Any refusal. The message names the place, the cause and what to do. Each one is of a kind below."""


class UsageError(OnnxferryError):
    """The arguments are wrong or contradict each other, whatever the files hold. The command exits with 2."""


class InputError(OnnxferryError):
    """A model, file, array or plug-in is missing or damaged, or does not fit what else was given."""


class UnsupportedError(OnnxferryError):
    """The input may be sound, but there is no exact way to do the job, or it is past a stated limit."""


class MissingExtraError(UnsupportedError, ImportError):
    """A package of an optional extra is not installed."""

    def __init__(self, package: str, extra: str = "tensorflow") -> None:
        super().__init__(package, extra)

    def __str__(self) -> str:
        package, extra = self.args
        return (
            f"this needs {package}, which is not installed. It comes with onnxferry[{extra}]. In a clone, run "
            f"`pip install '.[{extra}]'`, or the same with `pipx install --force` or `uv tool install`."
        )


class RunError(OnnxferryError):
    """A runtime refused to load the model, failed while it ran, crashed, or ran out of time."""


class MismatchError(OnnxferryError):
    """Results differ from what they were compared with, or a required comparison could not be made.

    Attributes:
        result: What the function had computed by then, where it has something to show.
    """

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result


class OutputError(OnnxferryError):
    """An output could not be written, or would have replaced something that must be kept."""


@contextmanager
def failing_to(runtime: str, action: str, longest: int | None = None) -> Iterator[None]:
    """Turns a runtime's exceptions, which have no common base, into a `RunError`, and drops its warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (OnnxferryError, MemoryError):
        raise
    except Exception as error:
        raise RunError(f"{runtime} cannot {action} the model: {one_line(error.__cause__ or error, longest)}") from error


def check_choice(name: str, given: object, choices: Sequence[object]) -> None:
    """None among the choices stands for the default, and is not offered."""
    if given not in choices:
        offered = " or ".join(f'"{each}"' for each in choices if each is not None)
        raise UsageError(f"{name} must be {offered}, not {given!r}.")


def listed(names: Iterable[object], limit: int = 8) -> str:
    """Joins names with commas, cutting a long list short."""
    items = [printable(str(name)) for name in names]
    if len(items) <= limit:
        return ", ".join(items)
    return f"{', '.join(items[:limit])} and {len(items) - limit} more"


def more_than(limit: int, items: Sized) -> list[str]:
    """The line that ends a list which is cut short, if it is."""
    return [f"and {len(items) - limit:,} more"] if len(items) > limit else []


def with_lines(head: str, lines: Sequence[str], limit: int = 12) -> str:
    """A message with its details indented below it."""
    return "\n  ".join([head, *lines[:limit], *more_than(limit, lines)])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def named(noun: str, names: Sequence[str]) -> str:
    """Such as `layers 'a', 'b'`."""
    return f"{noun}{'s' if len(names) > 1 else ''} {listed(map(repr, names), 4)}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known name, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def root_cause(error: BaseException) -> str:
    """The words of the innermost cause, on one short line."""
    while error.__cause__ is not None:
        error = error.__cause__
    return one_line(error, 300)


def one_line(text: object, longest: int | None = None) -> str:
    return " ".join(str(text).split())[:longest]


def encodable(text: str) -> str:
    """A file's name need not be UTF-8, but a string in an ONNX model must."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """Escapes line breaks and control characters, so that a name in a model cannot forge a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
