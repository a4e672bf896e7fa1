"""Lays out each box's children once, all folded. `geometry` and the page then make room for those that unfold.

An edge that crosses a border is a chain of edges, one on each sheet, which meet at ports in the border.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

from onnxferry.debug.view import dot
from onnxferry.debug.view.boxes import Box, Line, Scene, Wire
from onnxferry.debug.view.cards import Card, card_of, label_width

#: On one sheet. Past this, the longest edges are drawn straight across, behind the boxes.
MOST_WAYPOINTS = 1500
# Past this many ports in a border, they share places.
_MOST_PORTS = 64
_INLET_SPACING = 36
# More edges than this meet a folded box as one bundle.
_MOST_SLOTS = 24


@dataclass
class Spot:
    """A child box, or without one a point that edges pass: a port in the first or last row, or a waypoint."""

    box: Box | None
    row: int
    x: int = 0


@dataclass
class Edge:
    #: None stands for the sheet's own border.
    source: Box | None
    target: Box | None
    wire: Wire
    line: Line
    #: Whether it ends at `target` itself, not at something within.
    arrives: bool = False
    #: Whether it runs from the last of its spots up to the first.
    upward: bool = False
    spots: list[int] = field(default_factory=list)
    #: At its upper and its lower end: how far from the middle of a folded box, and which port of an unfolded one.
    offsets: list[int] = field(default_factory=lambda: [0, 0])
    ports: list[int | None] = field(default_factory=lambda: [None, None])
    labelled: bool = False


@dataclass
class Sheet:
    spots: list[Spot] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    row_count: int = 2
    #: The spot of each wire that crosses the upper and the lower border.
    entries: dict[Wire, int] = field(default_factory=dict)
    exits: dict[Wire, int] = field(default_factory=dict)


class Layout:
    """`sheets` has one for each box that holds others, and `cards` the size and text of each box while folded."""

    def __init__(self, scene: Scene, traced: bool = False) -> None:
        self.sheets = {box: Sheet() for box in scene.root.walk() if box.children or box is scene.root}
        self._known: dict[tuple[Box, Box | None, Box | None, Wire, bool], Edge] = {}
        lineages = {box: box.lineage() for box in scene.root.walk()}
        for source, target, wire, line in scene.links():
            self._route(lineages[source], lineages[target], wire, line)
        outlets: defaultdict[Box, dict[Wire, None]] = defaultdict(dict)
        for sheet in self.sheets.values():
            for edge in sheet.edges:
                if edge.source is not None and edge.line != "carried":
                    outlets[edge.source][edge.wire] = None
        self.cards: dict[Box, Card] = {box: card_of(box, list(outlets[box]), traced) for box in lineages}
        # The order in which wires reach a box on its parent's sheet becomes that of its ports.
        self._orders: defaultdict[tuple[Box, int], list[Wire]] = defaultdict(list)
        for box, sheet in self.sheets.items():
            self._lay_out(box, sheet)
        for sheet in self.sheets.values():
            for edge in (edge for edge in sheet.edges if not edge.upward):
                if edge.source in self.sheets and edge.source is not None:
                    edge.ports[0] = self.sheets[edge.source].exits.get(edge.wire)
                if edge.target in self.sheets and edge.target is not None:
                    edge.ports[1] = self.sheets[edge.target].entries.get(edge.wire)

    def _route(self, down_to_source: list[Box], down_to_target: list[Box], wire: Wire, line: Line) -> None:
        pairs = enumerate(zip(down_to_source, down_to_target, strict=False))
        split = next((depth for depth, (one, other) in pairs if one is not other), None)
        if split is None:
            # A node that reads its own output.
            return
        hops: list[tuple[Box, Box | None, Box | None]] = [
            *((holder, child, None) for holder, child in itertools.pairwise(down_to_source[split:])),
            (down_to_source[split - 1], down_to_source[split], down_to_target[split]),
            *((holder, None, child) for holder, child in itertools.pairwise(down_to_target[split:])),
        ]
        for holder, source, target in hops:
            key = holder, source, target, wire, line == "carried"
            if key not in self._known:
                self._known[key] = Edge(source, target, wire, line)
                self.sheets[holder].edges.append(self._known[key])
            edge = self._known[key]
            edge.line = "captured" if line == "captured" else edge.line
            edge.arrives = edge.arrives or target is down_to_target[-1]

    def _lay_out(self, holder: Box, sheet: Sheet) -> None:
        if not holder.children:
            return
        index = {child: place for place, child in enumerate(holder.children)}
        inner = [(index[edge.source], index[edge.target]) for edge in sheet.edges if edge.source and edge.target]
        sides = ([index[child] for child in index if child.side == side] for side in ("top", "bottom"))
        rows = dot.rows_of(len(index), inner, *sides)
        sheet.spots = [Spot(child, row + 1) for child, row in zip(index, rows, strict=True)]
        sheet.row_count = max(rows) + 3
        sheet.entries = _add_ports(sheet, self._orders[holder, 1], 0)
        leaving = {edge.wire for edge in sheet.edges if edge.target is None}
        exits = [wire for wire in self._orders[holder, 0] if wire in leaving]
        sheet.exits = _add_ports(sheet, exits, sheet.row_count - 1)
        for edge in sheet.edges:
            start = index[edge.source] if edge.source else sheet.entries[edge.wire]
            end = index[edge.target] if edge.target else sheet.exits[edge.wire]
            backward = sheet.spots[start].row > sheet.spots[end].row
            edge.spots, edge.upward = [end, start] if backward else [start, end], backward or edge.line == "carried"
        _add_waypoints(sheet)
        self._place(holder, sheet)
        self._attach(sheet)

    def _place(self, holder: Box, sheet: Sheet) -> None:
        spots, weights = sheet.spots, {}
        for edge in sheet.edges:
            for start, end in itertools.pairwise(edge.spots):
                if spots[end].row - spots[start].row == 1:
                    # Long edges are straightened first.
                    weights[start, end] = (2, 1, 8)[(spots[start].box is None) + (spots[end].box is None)]
        in_order = [list(dict.fromkeys(ports.values())) for ports in (sheet.entries, sheet.exits)]
        if all(child.kind == "branch" for child in holder.children):
            in_order.append(list(range(len(holder.children))))
        widths = [self.cards[spot.box].width if spot.box else 2 for spot in spots]
        for spot, x in zip(spots, dot.centres_of(widths, [spot.row for spot in spots], weights, in_order), strict=True):
            spot.x = x

    def _attach(self, sheet: Sheet) -> None:
        """Gives each value a slot in the lower side of its edges' upper box, and the upper side of their lower one."""
        for end in (0, 1):
            slots: defaultdict[Box, dict[tuple[Wire, bool], list[Edge]]] = defaultdict(dict)
            for edge in sheet.edges:
                if (box := sheet.spots[edge.spots[-end]].box) is not None:
                    slots[box].setdefault((edge.wire, edge.upward), []).append(edge)
            for box, by_wire in slots.items():
                self._spread(sheet, box, end, list(by_wire.values()))

    def _spread(self, sheet: Sheet, box: Box, end: int, slots: list[list[Edge]]) -> None:
        """Orders the slots by where their edges lead, so that those do not cross at the box."""
        slots.sort(key=lambda edges: fmean(sheet.spots[edge.spots[-2 if end else 1]].x for edge in edges))
        firsts = [edges[0] for edges in slots]
        has_labels = end == 0 and self.cards[box].has_labels
        plain = min(_INLET_SPACING if end else 16, (self.cards[box].width - 16) / len(slots))
        plain = plain if len(slots) <= _MOST_SLOTS else 0
        rooms = [label_width(edge.wire) if has_labels and not edge.upward else plain for edge in firsts]
        left = -sum(rooms) / 2
        for edges, first, room in zip(slots, firsts, rooms, strict=True):
            for edge in edges:
                edge.offsets[end] = round(left + room / 2)
            left += room
            first.labelled = first.labelled or (has_labels and not first.upward)
            if box in self.sheets and first.line != "carried":
                self._orders[box, end != first.upward].append(first.wire)


def _add_ports(sheet: Sheet, wires: list[Wire], row: int) -> dict[Wire, int]:
    first, count = len(sheet.spots), min(len(wires), _MOST_PORTS)
    sheet.spots += [Spot(None, row) for _ in range(count)]
    return {wire: first + place * count // len(wires) for place, wire in enumerate(wires)}


def _add_waypoints(sheet: Sheet) -> None:
    """Gives each edge a spot in every row that it passes. The edges of one value share theirs until they part,
    and so do those of values that run between the same boxes.
    """
    lanes: defaultdict[object, list[Edge]] = defaultdict(list)
    many = len(sheet.edges) > MOST_WAYPOINTS // 4
    ends: defaultdict[Wire, set[int]] = defaultdict(set)
    for edge in sheet.edges:
        ends[edge.wire].add(edge.spots[1])
    courses = {wire: None if many else frozenset(spots) for wire, spots in ends.items()}
    for edge in sheet.edges:
        lanes[edge.spots[0], courses[edge.wire], edge.upward].append(edge)

    def length(edges: list[Edge]) -> int:
        return max(sheet.spots[edge.spots[1]].row for edge in edges) - sheet.spots[edges[0].spots[0]].row - 1

    room = MOST_WAYPOINTS
    for edges in sorted(lanes.values(), key=length):
        count = max(length(edges), 0)
        if (room := room - count) < 0:
            break
        first, row = len(sheet.spots), sheet.spots[edges[0].spots[0]].row
        sheet.spots += [Spot(None, row + 1 + step) for step in range(count)]
        for edge in edges:
            edge.spots[1:1] = range(first, first + sheet.spots[edge.spots[1]].row - row - 1)
