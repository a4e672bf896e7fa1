"""A view as indented text."""

from collections.abc import Iterator

from onnxferry.debug.view.boxes import GROUPS, Box, Wire
from onnxferry.debug.view.cards import clipped
from onnxferry.errors import counted, listed
from onnxferry.graph import scopes
from onnxferry.graph.schemas import qualified

_LONGEST_LINE = 2000


def tree(root: Box) -> str:
    """Groups are left out: text needs no folding."""
    head = f"{root.title}: {counted(root.node_count(), 'node')}"
    return "\n".join(clipped(line, _LONGEST_LINE) for line in (head, *_findings(root, "  "), *_children(root, "  ")))


def _children(holder: Box, indent: str) -> Iterator[str]:
    for box in holder.children:
        yield from _children(box, indent) if box.kind in GROUPS else _box(box, indent)


def _box(box: Box, indent: str) -> Iterator[str]:
    inner = f"{indent}  "
    if box.node is not None:
        name = box.subtitle.removesuffix(f" · {box.node.op_type}")
        layer = f"  ({box.title} layer)" if box.title != box.node.op_type else ""
        inputs = listed((wire.value.name for _, wire in box.reads), 12)
        outputs = listed((_typed(wire) for _, wire in box.writes), 12)
        yield f"{indent}{name} = {qualified(box.node.domain, box.node.op_type)}({inputs}) -> {outputs}{layer}"
    elif box.kind == "layer":
        yield f"{indent}{box.subtitle}  ({box.title} layer)"
    elif not box.children:
        yield from (f"{indent}{box.subtitle}: {_typed(wire)}" for _, wire in (*box.reads, *box.writes))
    if box.graph is not None:
        place = box.aliases[len(box.writes)] if box.node is not None else box.place
        captured = listed((value.name for value in scopes.captured(box.graph) if value.graph is not box.graph), 12)
        start = inner if box.node is not None else indent
        yield f"{start}{place.path if place else ''}/{f'  captures {captured}' if captured else ''}"
        inner = f"{start}  "
    yield from _findings(box, inner)
    yield from _children(box, inner)


def _typed(wire: Wire) -> str:
    return f"{wire.value.name}" if wire.type == "?" else f"{wire.value.name} {wire.type}"


def _findings(box: Box, indent: str) -> Iterator[str]:
    return (f"{indent}! {finding.severity} {finding.code}: {finding.message}" for finding in box.findings)
