"""Where everything on a sheet goes, once some of its boxes are unfolded. `page/geometry.js` does the same."""

import itertools
import math
from dataclasses import dataclass

from onnxferry.debug.view.boxes import Box
from onnxferry.debug.view.dot import SPACING
from onnxferry.debug.view.sheets import Edge, Layout

MARGIN, HEADING, LABEL_DROP = 16, 34, 16
_CLOSEST = 12


@dataclass
class Frame:
    """A sheet as it is drawn. All is relative to its box's upper left corner."""

    width: float
    height: float
    #: The middle of each spot, and the top and the bottom of each row.
    xs: list[float]
    tops: list[float]
    bottoms: list[float]
    #: Those of its children that are unfolded.
    frames: dict[Box, "Frame"]


def arrange(layout: Layout, box: Box) -> Frame:
    """Moves each spot right by as much as those left of it need, so that what was in line stays in line."""
    sheet = layout.sheets[box]
    frames = {child: arrange(layout, child) for child in box.children if child.is_open}
    shown = [(frames.get(spot.box) or layout.cards[spot.box]) if spot.box else None for spot in sheet.spots]
    halves = [each.width / 2 if each else 0 for each in shown]
    xs, rights, shift = [0.0] * len(shown), [-math.inf] * sheet.row_count, 0.0
    for x, group in itertools.groupby(
        sorted(range(len(xs)), key=lambda at: sheet.spots[at].x), lambda at: sheet.spots[at].x
    ):
        column = list(group)
        shift = max(shift, *(rights[sheet.spots[at].row] + SPACING - 2 + halves[at] - x for at in column))
        for at in column:
            xs[at] = max(x + shift, rights[sheet.spots[at].row] + SPACING - 2 + halves[at])
            rights[sheet.spots[at].row] = xs[at] + halves[at]
    heading = layout.cards[box].heading_width if box.parent else 0
    clearances = [heading if spot.row == 0 else half + MARGIN for spot, half in zip(sheet.spots, halves, strict=True)]
    left = min((x - clearance for x, clearance in zip(xs, clearances, strict=True)), default=0)
    xs = [x - left for x in xs]
    width = max([heading, *(x + half + MARGIN for x, half in zip(xs, halves, strict=True))])
    frame = Frame(width, 0, xs, [], [], frames)
    _straighten(layout, box, frame, halves, heading)

    heights, sideways = [float(HEADING if box.parent else 0), *[0.0] * (sheet.row_count - 1)], [0.0] * sheet.row_count
    for spot, each in zip(sheet.spots, shown, strict=True):
        heights[spot.row] = max(heights[spot.row], each.height if each else 0)
    for edge in sheet.edges:
        for at, (start, end) in zip(edge.spots, itertools.pairwise(_track(layout, box, frame, edge)), strict=False):
            sideways[sheet.spots[at].row] = max(sideways[sheet.spots[at].row], abs(end - start))
    y = 0.0
    for row, (height, distance) in enumerate(zip(heights, sideways, strict=True)):
        frame.tops.append(y)
        frame.bottoms.append(y + height)
        least = 12 if row == 0 else 26 if row == sheet.row_count - 2 else 36
        y += height + least + min(56, math.floor(distance / 7))
    frame.height = frame.tops[-1]
    return frame


def _straighten(layout: Layout, box: Box, frame: Frame, halves: list[float], heading: float) -> None:
    """Moves ports and waypoints in line with the box, or the port of an unfolded one, at their edge's end."""
    sheet, xs = layout.sheets[box], frame.xs
    wanted: dict[int, float] = {}
    for edge in sheet.edges:
        track = _track(layout, box, frame, edge)
        ends = [end for end in (-1, 0) if sheet.spots[edge.spots[end]].box]
        unfolded = [end for end in ends if sheet.spots[edge.spots[end]].box in frame.frames]
        for end in unfolded or (ends if len(ends) == 1 else []):
            for at in edge.spots:
                if sheet.spots[at].box is None:
                    wanted.setdefault(at, track[end])
    rows: list[list[int]] = [[] for _ in range(sheet.row_count)]
    for at in sorted(range(len(xs)), key=xs.__getitem__):
        rows[sheet.spots[at].row].append(at)
    for number, row in enumerate(rows):
        # Once in each direction, so that a bundle of edges can move either way.
        for place in [*range(len(row)), *reversed(range(len(row)))]:
            if row[place] in wanted:
                least = (
                    xs[row[place - 1]] + halves[row[place - 1]] + _CLOSEST if place else MARGIN if number else heading
                )
                after = row[place + 1 : place + 2]
                most = xs[after[0]] - halves[after[0]] - _CLOSEST if after else frame.width - MARGIN
                xs[row[place]] = max(least, min(most, wanted[row[place]]))


def _track(layout: Layout, box: Box, frame: Frame, edge: Edge) -> list[float]:
    """The edge's x in each row."""
    track = [frame.xs[at] for at in edge.spots]
    for end, port in enumerate(edge.ports):
        child = layout.sheets[box].spots[edge.spots[-end]].box
        inner = frame.frames.get(child) if child else None
        track[-end] += inner.xs[port] - inner.width / 2 if inner and port is not None else edge.offsets[end]
    return track


def path_of(layout: Layout, box: Box, frame: Frame, edge: Edge) -> tuple[str, tuple[float, float], tuple[float, float]]:
    """An SVG path, with its upper and its lower end. It bends only between rows, so it meets no box."""
    spots, track = [layout.sheets[box].spots[at] for at in edge.spots], _track(layout, box, frame, edge)
    first = spots[0].box
    start = frame.tops[spots[0].row] + ((frame.frames.get(first) or layout.cards[first]).height if first else 0)
    path, y = f"M{track[0]:.7g} {start:.7g}", start
    for (upper, lower), (x, next_x) in zip(itertools.pairwise(spots), itertools.pairwise(track), strict=True):
        y = frame.tops[lower.row]
        leaves, lands = (
            frame.bottoms[upper.row] + (LABEL_DROP if upper.row else 0),
            y - (6 if lower is spots[-1] else 0),
        )
        middle = (leaves + lands) / 2
        path += f"V{leaves:.7g}C{x:.7g} {middle:.7g} {next_x:.7g} {middle:.7g} {next_x:.7g} {lands:.7g}V{y:.7g}"
    return path, (track[0], start), (track[-1], y)
