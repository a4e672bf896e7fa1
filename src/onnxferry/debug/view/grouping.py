"""Groups boxes by LBANN layer, cuts large graphs into sections, and decides what starts out unfolded."""

import itertools
import math
import os
import re
from collections import Counter, deque

from onnxferry.debug.view.boxes import Box, Scene
from onnxferry.errors import counted

#: A graph of more boxes than this is cut into sections.
LARGEST_WHOLE = 400
#: A view starts with about this many boxes in sight.
MOST_IN_SIGHT = 600
_SECTION, _MOST_SECTIONS = 80, 16
# More inputs or outputs than this go into the sections too.
_MOST_AT_BORDER = 24
_LAYER_ROWS = 4


def group_layers(scene: Scene) -> None:
    """A layer's main node has the layer's name, and its other nodes add their op to it."""
    for holder in [box for box in scene.root.walk() if box.children]:
        children, holder.children = holder.children, []
        for layer, run in itertools.groupby(children, _layer_of):
            boxes = list(run)
            if layer is None:
                holder.children += boxes
            elif len(boxes) == 1:
                boxes[0].title, boxes[0].subtitle = layer[1], f"{layer[0]} · {boxes[0].title}"
                holder.add(boxes[0])
            else:
                group = holder.add(Box("layer", layer[1], layer[0]))
                for box in boxes:
                    group.add(box)
                main = next((box for box in boxes if box.node is not None and box.node.name == layer[0]), None)
                group.rows = main.rows[:_LAYER_ROWS] if main else []


def _layer_of(box: Box) -> tuple[str, str] | None:
    if box.node is None:
        return None
    marked = box.node.attributes.get("lbannOp")
    kind = box.node.metadata_props.get("lbannOp") or (marked and marked.value)
    if not isinstance(kind, str) or not box.node.name:
        return None
    suffix = rf"(\.{re.escape(box.node.op_type)}(\.[0-9]+)?|_p[0-9]+ \(shared\))$"
    return re.sub(suffix, "", str(box.node.name)), kind


def cut_into_sections(scene: Scene) -> None:
    large = [box for box in scene.root.walk() if len(box.children) > LARGEST_WHOLE]
    if not large:
        return
    pairs: dict[Box, set[tuple[Box, Box]]] = {box: set() for box in large}
    for source, target, _, line in scene.links():
        for holder, start, end in _parting(source, target):
            if holder in pairs and line != "carried":
                pairs[holder].add((start, end))
    for holder in large:
        ends = [box for box in holder.children if box.kind in ("input", "output", "carried")]
        kept = set(ends) if len(ends) <= _MOST_AT_BORDER else set()
        boxes = _in_order([box for box in holder.children if box not in kept], pairs[holder])
        holder.children = [box for box in ends if box in kept]
        _add_sections(holder, boxes, _crossings(boxes, pairs[holder]), 0, len(boxes))


def _parting(source: Box, target: Box) -> list[tuple[Box, Box, Box]]:
    """The innermost box around both, and its children that hold them."""
    steps = zip(source.lineage(), target.lineage(), strict=False)
    return next(([(one.parent, one, other)] for one, other in steps if one is not other and one.parent), [])


def _in_order(boxes: list[Box], pairs: set[tuple[Box, Box]]) -> list[Box]:
    """Each input or weight goes before its first reader, and each output after what computes it."""
    place = {box: float(index) for index, box in enumerate(boxes)}
    moved: dict[Box, float] = {}
    for start, end in pairs:
        if start in place and end in place:
            if start.kind in ("input", "weight", "undefined") or start.side == "top":
                moved[start] = min(moved.get(start, math.inf), place[end] - 0.25)
            elif end.kind == "output" or end.side == "bottom":
                moved[end] = place[start] + 0.25
    for box in boxes:
        box.side = None
    return sorted(boxes, key=(place | moved).__getitem__)


def _crossings(boxes: list[Box], pairs: set[tuple[Box, Box]]) -> list[int]:
    """For the gap before each box, how many boxes before it are read after it."""
    place = {box: index for index, box in enumerate(boxes)}
    last: dict[int, int] = {}
    for start, end in pairs:
        if start in place and end in place:
            last[place[start]] = max(last.get(place[start], place[start]), place[end])
    changes = [0] * (len(boxes) + 1)
    for first, final in last.items():
        changes[first + 1] += 1
        changes[final + 1] -= 1
    return list(itertools.accumulate(changes))


def _add_sections(holder: Box, boxes: list[Box], crossings: list[int], start: int, end: int) -> None:
    leaves = math.ceil((end - start) / _SECTION)
    levels = max(1, math.ceil(math.log(leaves, _MOST_SECTIONS)))
    count = max(2, round(leaves ** (1 / levels)))
    size = (end - start) / count
    cuts = [start]
    for part in range(1, count):
        middle, reach = start + round(part * size), int(size / 5)
        cuts.append(min(range(middle - reach, middle + reach + 1), key=lambda at: (crossings[at], abs(at - middle))))
    for first, last in itertools.pairwise([*cuts, end]):
        section = holder.add(Box("section", f"Part {first + 1:,} to {last:,}", _theme(boxes[first:last])))
        if last - first > 2 * _SECTION:
            _add_sections(section, boxes, crossings, first, last)
        else:
            for box in boxes[first:last]:
                section.add(box)


def _theme(boxes: list[Box]) -> str:
    """The module that all the names share, or else the commonest ops."""
    shared = os.path.commonprefix([box.subtitle for box in boxes if box.node or box.children])  # noqa: RUF071
    module = re.sub(r"[^/.]*$", "", shared).strip("/.")
    return module or ", ".join(title for title, _ in Counter(box.title for box in boxes).most_common(3))


def unfold(scene: Scene, most: int = MOST_IN_SIGHT) -> None:
    """Unfolds bodies and functions, outer ones first, while there is room. Each box says how much it holds."""
    for box in scene.root.walk():
        if box.children and box.kind != "model":
            box.rows.append(counted(box.node_count(), "node"))
    in_sight, pending = len(scene.root.children), deque(scene.root.children)
    while pending:
        box = pending.popleft()
        if box.children and box.kind not in ("layer", "section") and in_sight + len(box.children) <= most:
            box.is_open, in_sight = True, in_sight + len(box.children)
            pending += box.children
