"""Decides what starts out unfolded: as much as can be read in a usual window."""

import re
from collections import Counter, deque

from onnxferry.debug.view.boxes import Box
from onnxferry.debug.view.geometry import arrange
from onnxferry.debug.view.sheets import Layout

#: In pixels. A view starts no wider than this, unless it is so with all folded.
WIDEST = 1300
MOST_IN_SIGHT = 150
# A model of no more boxes than this is easily surveyed, so it may be half as wide again.
_SMALL = 60
_TALLEST, _MOST_FOR_MODULES = 1100, 60
# Each try arranges all that is in sight.
_MOST_TRIES = 60


def unfold(layout: Layout, root: Box) -> None:
    """Bodies and functions unfold while the width allows. A module must also hold much of the model."""
    for box in layout.sheets:
        box.is_open = box is root
    widest = max(WIDEST * (1.5 if len(layout.cards) <= _SMALL else 1), arrange(layout, root).width)
    total = root.node_count()
    in_sight, pending = len(root.children), deque(_foldable(root))
    for _ in range(_MOST_TRIES):
        if not pending:
            return
        box = pending.popleft()
        box.is_open, count = True, in_sight + len(box.children)
        frame = arrange(layout, root) if count <= MOST_IN_SIGHT else None
        box.is_open = frame is not None and frame.width <= widest
        if frame is not None and box.is_open and box.kind in ("module", "repeat"):
            share = box.node_count() / total
            is_main = share > 1 / 2 and box.kind == "module" and count <= _MOST_FOR_MODULES
            box.is_open = is_main or (share > 1 / 4 and frame.height <= _TALLEST)
        if box.is_open:
            in_sight = count
            pending += _foldable(box) if box.kind != "repeat" else ()


def _foldable(holder: Box) -> list[Box]:
    boxes = [box for box in holder.children if box.children and box.kind not in ("layer", "section", "ends")]
    # To unfold `layer.1` and not `layer.0` would suggest that they differ.
    stems = {box: re.sub("[0-9]+", "", box.title) for box in boxes if box.kind == "module"}
    counts = Counter(stems.values())
    boxes = [box for box in boxes if box not in stems or counts[stems[box]] == 1]
    return sorted(boxes, key=Box.node_count, reverse=True)
