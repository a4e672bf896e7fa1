"""What there is to say against a node or a model, and the one way to put many such things into a message."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxferry.errors import counted, listed, printable
from onnxferry.graph.origins import origin_of
from onnxferry.graph.paths import Paths, Thing
from onnxferry.graph.schemas import qualified

#: The code for a node that lacks only an input's type or rank, as nodes do after one that is refused.
UNKNOWN_INPUT = "unknown-input"
#: The codes for a valid node that fails if it runs. A model works if its runs do not take that node's branch.
FAIL_ONLY_WHEN_RUN = ("impossible-reshape", "index-out-of-range")


@dataclass(frozen=True)
class Diagnostic:
    """One fault, or one thing that the user should know.

    Attributes:
        place: The node, value or body. None for the model as a whole.
        message: The cause, as a sentence that begins in lower case.
        code: The kind of fault, for programs to branch on.
        fix: What to do.
        path: The path of the place in the user's model. By default it follows from the place's origin.
        op: The op of the node there, with its domain. By default it follows from the place too.
    """

    place: Thing | None = field(repr=False)
    message: str
    code: str = ""
    fix: str = ""
    path: str = ""
    op: str = ""

    def __post_init__(self) -> None:
        origin = origin_of(self.place) if isinstance(self.place, ir.Node | ir.Value) else None
        node = self.place if origin is None else origin.source
        if origin is not None and not self.path:
            object.__setattr__(self, "path", str(origin))
        if isinstance(node, ir.Node) and not self.op:
            object.__setattr__(self, "op", qualified(node.domain, node.op_type))


def root_causes(diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """Leaves out what may only follow from the others."""
    return [item for item in diagnostics if item.code != UNKNOWN_INPUT] or list(diagnostics)


def grouped(
    diagnostics: Iterable[Diagnostic], paths: Paths | None = None
) -> dict[tuple[str, str, str, str], dict[str, None]]:
    """By op, message, fix and code, the paths of the nodes."""
    groups: dict[tuple[str, str, str, str], dict[str, None]] = {}
    for item in diagnostics:
        places = groups.setdefault((item.op, item.message, item.fix, item.code), {})
        if item.op:
            places[_path(item, paths)] = None
    return groups


def format_diagnostics(
    diagnostics: Iterable[Diagnostic], paths: Paths | None = None, *, most_paths: int = 3, with_codes: bool = False
) -> list[str]:
    """A line for each op and cause, as in `Conv (2 nodes, at a, b): cause. Fix.` Each fix is given once.

    `paths` names the places that have no origin.
    """
    lines, fixes = [], {""}
    for (op, message, fix, code), places in grouped(diagnostics, paths).items():
        parts = [f"{op} ({counted(len(places), 'node')}, at {listed(places, most_paths)}):"] if op else []
        parts.append(message)
        if fix not in fixes:
            parts.append(fix)
            fixes.add(fix)
        if with_codes and code:
            parts.append(f"[{code}]")
        lines.append(printable(" ".join(parts)))
    return lines


def format_refusal(
    heading: str,
    diagnostics: Iterable[Diagnostic],
    paths: Paths | None = None,
    *,
    most_paths: int = 3,
    most_lines: int = 50,
    with_codes: bool = False,
) -> str:
    """An error's message: the heading, and the diagnostics indented below it."""
    lines = format_diagnostics(diagnostics, paths, most_paths=most_paths, with_codes=with_codes)
    if len(lines) > most_lines:
        lines[most_lines:] = [f"and {len(lines) - most_lines:,} more, which `onnxferry check` lists"]
    return "\n  ".join([printable(heading), *lines])


def _path(diagnostic: Diagnostic, paths: Paths | None) -> str:
    if diagnostic.path or diagnostic.place is None:
        return diagnostic.path
    return str(paths.of(diagnostic.place) if paths else diagnostic.place.name or diagnostic.op)
