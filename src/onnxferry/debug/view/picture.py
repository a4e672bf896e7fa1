"""A view as an SVG picture, and the files that it shares with the page."""

from collections.abc import Iterator
from html import escape
from importlib import resources

from onnxferry.checks.findings import SEVERITIES
from onnxferry.debug.view.boxes import Box
from onnxferry.debug.view.cards import clipped, label_of
from onnxferry.debug.view.geometry import Frame, arrange, path_of
from onnxferry.debug.view.privacy import PathRemover
from onnxferry.debug.view.sheets import Layout

_PILLS = ("input", "output", "carried", "undefined")


def asset(name: str) -> str:
    return (resources.files("onnxferry.debug.view") / "page" / name).read_text(encoding="utf-8")


def picture(layout: Layout, root: Box, shareable: PathRemover) -> str:
    frame = arrange(layout, root)
    width, height = f"{frame.width:.7g}", f"{frame.height:.7g}"
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="graph" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}"><title>{escape(clipped(root.title, 200))}</title>'
        f'<style>{asset("graph.css")}</style><rect class="paper" width="100%" height="100%"/>'
    )
    return "\n".join([head, *_sheet(layout, root, frame, shareable), "</svg>\n"])


def _sheet(layout: Layout, box: Box, frame: Frame, shareable: PathRemover) -> Iterator[str]:
    sheet, labels = layout.sheets[box], []
    courses: set[tuple[str, str]] = set()
    for edge in sheet.edges:
        path, (top_x, top), (x, bottom) = path_of(layout, box, frame, edge)
        if (edge.line, path) in courses and not edge.labelled:
            continue
        courses.add((edge.line, path))
        far = " far" * (sheet.spots[edge.spots[-1]].row - sheet.spots[edge.spots[0]].row >= len(edge.spots))
        yield f'<path class="edge {edge.line}{far}" d="{path}"/>'
        if edge.upward:
            yield f'<path class="arrow {edge.line}" d="M{top_x:.7g} {top:.7g}l3.5 7h-7z"/>'
        elif edge.arrives or (edge.target and not edge.target.is_open):
            yield f'<path class="arrow {edge.line}" d="M{x:.7g} {bottom:.7g}l3.5 -7h-7z"/>'
        if edge.labelled and edge.source and (not edge.source.is_open or edge.ports[0] is None):
            labels.append(
                f'<text class="label" x="{top_x:.7g}" y="{top + 13:.7g}">{escape(label_of(edge.wire))}</text>'
            )
    yield from labels
    for spot, x in zip(sheet.spots, frame.xs, strict=True):
        if spot.box is not None:
            yield from _box(layout, spot.box, frame.frames.get(spot.box), (x, frame.tops[spot.row]), shareable)


def _box(
    layout: Layout, box: Box, frame: Frame | None, at: tuple[float, float], shareable: PathRemover
) -> Iterator[str]:
    card, (middle, top) = layout.cards[box], at
    width, height = (frame or card).width, (frame or card).height
    findings = [finding for each in ([box] if frame else box.walk()) for finding in each.findings]
    severity = next((name for name in SEVERITIES if any(finding.severity == name for finding in findings)), "")
    style = " ".join(filter(None, ["box", card.style, "open" if frame else "", severity]))
    notes = [
        str(box.place or box.module or box.title),
        *(f"{finding.severity}: {shareable(finding.message)}" for finding in box.findings),
    ]
    yield f'<g class="{style}" transform="translate({middle - width / 2:.7g} {top:.7g})">'
    if box.kind == "repeat" and not frame:
        yield f'<rect class="stack" x="4" y="4" width="{width:.7g}" height="{height:.7g}" rx="7"/>'
    yield f'<rect class="card" width="{width:.7g}" height="{height:.7g}" rx="{14 if box.kind in _PILLS else 7}">'
    yield f"<title>{escape(clipped(' | '.join(notes), 1000))}</title></rect>"
    x, anchor = (12, ' text-anchor="start"') if box.children else (width / 2, "")
    yield f'<text class="title" x="{x:.7g}" y="17"{anchor}>{escape(card.title)}</text>'
    for place, line in enumerate(card.lines[: bool(box.subtitle)] if frame else card.lines):
        kind = "subtitle" if place == 0 and box.subtitle else "row"
        yield f'<text class="{kind}" x="{x:.7g}" y="{30 + 13 * place}"{anchor}>{escape(line)}</text>'
    if frame:
        yield from _sheet(layout, box, frame, shareable)
    if severity:
        yield f'<circle class="badge" cx="{width - 2:.7g}" cy="2" r="8"/>'
        yield f'<text class="mark" x="{width - 2:.7g}" y="6">!</text>'
    yield "</g>"
