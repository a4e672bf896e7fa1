"""Groups boxes by LBANN layer, gathers many inputs or outputs, and cuts large graphs into sections."""

import itertools
import math
import re
from collections import Counter, defaultdict

from onnxferry.debug.view.boxes import ENDS, Box, Scene
from onnxferry.debug.view.cards import FAMILY_OF, clipped
from onnxferry.errors import counted
from onnxferry.graph.exported_names import lbann_layer

#: A graph or module of more boxes than this is cut into sections.
LARGEST_WHOLE = 120
_SECTION, _MOST_SECTIONS = 48, 12
# More inputs or outputs than the first are gathered by name, and more than the second all in one box.
_MOST_APART, _MOST_ENDS = 4, 6
# More carried values than this go into the sections too.
_MOST_AT_BORDER = 24
_LAYER_ROWS = 4


def group_layers(scene: Scene) -> None:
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
    """A weight that layers share goes with the layer that reads it."""
    layer = None if box.node is None else lbann_layer(box.node)
    return layer and (re.sub(r"_p[0-9]+ \(shared\)$", "", layer[0]), layer[1])


def gather_ends(scene: Scene) -> None:
    """A decoder's `past_key_values.0.key` and its like would make the drawing wider than any window."""
    for holder, kind in itertools.product([box for box in scene.root.walk() if box.children], ("input", "output")):
        ends = [box for box in holder.children if box.kind == kind]
        if len(ends) <= _MOST_APART:
            continue
        by_stem = defaultdict(list)
        for box in ends:
            by_stem[re.split(r"[0-9./:]", box.title)[0].rstrip("_")].append(box)
        families = {f"{stem}…": boxes for stem, boxes in by_stem.items() if stem and len(boxes) > 2}
        if len(ends) - sum(len(boxes) - 1 for boxes in families.values()) > _MOST_ENDS:
            families = {f"{kind}s": ends}
        gathered: dict[Box, Box] = {}
        for title, boxes in families.items():
            group = Box("ends", title, counted(len(boxes), kind), parent=holder, side=boxes[0].side)
            for box in boxes:
                gathered[group.add(box)], box.side = group, None
        holder.children = list(dict.fromkeys(gathered.get(box, box) for box in holder.children))


def cut_into_sections(scene: Scene) -> None:
    for holder, pairs in scene.sibling_links(LARGEST_WHOLE).items():
        ends = [box for box in holder.children if box.kind in ENDS]
        kept = set(ends) if len(ends) <= _MOST_AT_BORDER else set()
        boxes = _in_order([box for box in holder.children if box not in kept], pairs)
        holder.children = [box for box in ends if box in kept and not _is_last(box)]
        _add_sections(holder, boxes, _crossings(boxes, pairs), 0, len(boxes))
        holder.children += [box for box in ends if box in kept and _is_last(box)]


def _is_last(end: Box) -> bool:
    return any(box.reads for box in end.walk())


def _in_order(boxes: list[Box], pairs: list[tuple[Box, Box]]) -> list[Box]:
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


def _crossings(boxes: list[Box], pairs: list[tuple[Box, Box]]) -> list[int]:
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
        section = holder.add(section_of(boxes[first:last]))
        if last - first > 2 * _SECTION:
            _add_sections(section, boxes, crossings, first, last)
        else:
            for box in boxes[first:last]:
                section.add(box)


def section_of(boxes: list[Box]) -> Box:
    """An empty box for these, named by the first and the last, and by what they do."""
    first, last = (clipped(b.subtitle if b.node is not None else b.title, 200) for b in (boxes[0], boxes[-1]))
    span = f"{first.rpartition('/')[2]} to {last.rpartition('/')[2]}"
    if all(box.module for box in (boxes[0], boxes[-1])):
        return Box("section", span, rows=[main_ops(boxes)])
    return Box("section", main_ops(boxes) or "values", span)


def main_ops(boxes: list[Box]) -> str:
    """The three that tell most: layers before arithmetic, and that before ops that only move data."""
    ops = Counter(each.title for box in boxes for each in box.walk() if each.node is not None)
    ranks: dict[str | None, int] = {"layer": 0, "pooling": 1, "activation": 1, None: 2, "shaping": 3}
    chosen = sorted(ops, key=lambda op: (ranks[FAMILY_OF.get(op)], -ops[op]))[:3]
    while len(chosen) > 1 and len(", ".join(chosen)) > 32:
        chosen.pop()
    return ", ".join(map(str, chosen))


def add_counts(scene: Scene) -> None:
    for box in scene.root.walk():
        if box.children and box.kind not in ("model", "ends"):
            box.rows.append(counted(box.node_count(), "node"))
