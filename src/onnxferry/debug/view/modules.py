"""Folds a graph by the modules that its exporter named, and finds the blocks that repeat."""

import heapq
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

import onnx_ir as ir

from onnxferry.debug.view.boxes import ENDS, Box, Scene
from onnxferry.debug.view.grouping import main_ops, section_of
from onnxferry.graph.exported_names import module_path

#: A graph of more boxes than this is folded by its modules.
LARGEST_FLAT = 30
DEEPEST_MODULE = 12
_SMALLEST_MODULE, _SHORTEST_STRETCH = 3, 5
# Keras has no nested names, but `block_8_expand` and `block_8_project`.
_NUMBERED_PREFIX = re.compile(r"^([A-Za-z]+_?[0-9]+)_(?=[A-Za-z])")
# Where each module waits for another, so many are weighed to be split.
_MOST_CANDIDATES = 32

Module = tuple[str, ...]
_Readers = Mapping[Box, list[Box]]


def fold_modules(scene: Scene) -> None:
    for holder, pairs in scene.sibling_links(LARGEST_FLAT).items():
        boxes = [box for box in holder.children if box.kind not in ENDS]
        readers: _Readers = defaultdict(list)
        for start, end in pairs:
            readers[start].append(end)
        modules = _modules(boxes, readers)
        ends = [box for box in holder.children if box.kind in ENDS]
        last = [box for box in ends if box.reads]
        holder.children = [box for box in ends if not box.reads]
        _nest(holder, boxes, modules, readers)
        holder.children += last


def module_of(node: ir.Node) -> Module | None:
    """Such as `("encoder", "layer.3", "attention")`. None if the node does not tell."""
    if (path := module_path(node)) is None:
        return None
    # A list of blocks needs no box of its own.
    titles = re.sub(r"(?<=[^0-9])/(?=[0-9]+(/|$))", ".", "/".join(_NUMBERED_PREFIX.sub(r"\1/", part) for part in path))
    return tuple(filter(None, titles.split("/")))[:DEEPEST_MODULE]


def _modules(boxes: list[Box], readers: _Readers) -> dict[Box, Module]:
    """A node that names no module goes with those that read it, or else with those that it reads."""
    known = {box: module for box in boxes if box.node is not None and (module := module_of(box.node)) is not None}
    for box in reversed(boxes):
        if box not in known and (around := [known[reader] for reader in readers[box] if reader in known]):
            known[box] = _shared(around)
    before: defaultdict[Box, list[Module]] = defaultdict(list)
    for box in boxes:
        known.setdefault(box, _shared(before[box]))
        for reader in readers[box]:
            before[reader].append(known[box])
    return known


def _shared(modules: list[Module]) -> Module:
    return tuple(os.path.commonprefix(modules))  # noqa: RUF071


def _nest(holder: Box, boxes: list[Box], modules: Mapping[Box, Module], readers: _Readers) -> None:
    depth = len(_shared([modules[box] for box in boxes]))
    keys: dict[Box, Hashable] = {box: modules[box][depth] if modules[box][depth:] else box for box in boxes}
    children: list[Box] = []
    for run in _runs(keys, readers) if any(isinstance(key, str) for key in keys.values()) else [[b] for b in boxes]:
        if len(run) < _SMALLEST_MODULE:
            children += run
            continue
        module = _shared([modules[box] for box in run])
        children.append(Box("module", "/".join(module[depth:]), rows=[main_ops(run)], module="/".join(module)))
        _nest(children[-1], run, modules, readers)
    parts = Counter(child.module for child in children if child.module)
    for child in children:
        if parts[child.module] > 1:
            child.subtitle = f"one of {parts[child.module]} parts"
    for child in _fold_stretches(_fold_repeats(children, holder), len(boxes)):
        holder.add(child)


def _runs(keys: Mapping[Box, Hashable], readers: _Readers) -> Iterator[list[Box]]:
    """The boxes of each key, in an order in which no edge runs back. A key comes twice only where it must."""
    boxes = list(keys)
    places = {box: place for place, box in enumerate(boxes)}
    # An edge that runs back belongs to a cycle, and is no obstacle.
    later = {box: [reader for reader in readers[box] if places.get(reader, -1) > places[box]] for box in boxes}
    awaited = Counter(reader for box in boxes for reader in later[box])
    from_outside = Counter(keys[reader] for box in boxes for reader in later[box] if keys[reader] != keys[box])
    ready: defaultdict[Hashable, list[int]] = defaultdict(list)
    # The places of ready boxes whose key waits for no other: those of single boxes, and those of modules.
    whole: tuple[list[int], list[int]] = [], []
    done: set[Box] = set()

    def release(box: Box) -> None:
        heapq.heappush(ready[keys[box]], places[box])
        if not from_outside[keys[box]]:
            heapq.heappush(whole[keys[box] is not box], places[box])

    for box in boxes:
        if not awaited[box]:
            release(box)
    is_module = False
    while len(done) < len(boxes):
        # Single boxes stay together, and so do modules.
        heap = whole[is_module] or whole[not is_module]
        heap = heap or ready[min(itertools.islice(ready, _MOST_CANDIDATES), key=from_outside.__getitem__)][:1]
        first = boxes[heapq.heappop(heap)]
        if first in done:
            continue
        run, is_module = [], keys[first] is not first
        while ready[keys[first]]:
            run.append(box := boxes[heapq.heappop(ready[keys[first]])])
            done.add(box)
            for reader in later[box]:
                awaited[reader] -= 1
                from_outside[keys[reader]] -= keys[reader] != keys[box]
                if not awaited[reader]:
                    release(reader)
                if keys[reader] != keys[box] and not from_outside[keys[reader]]:
                    heapq.heappush(whole[keys[reader] is not reader], ready[keys[reader]][0])
        del ready[keys[first]]
        yield run


def _fold_repeats(children: list[Box], holder: Box) -> list[Box]:
    folded = []
    for _, same in itertools.groupby(children, _signature):
        run = list(same)
        note = f"{len(run):,} blocks of the same ops"
        if len(run) == 1:
            folded += run
        elif len(run) == len(children) and holder.kind == "module":
            holder.kind, holder.subtitle = "repeat", note
            folded += run
        else:
            title = " to ".join(dict.fromkeys([run[0].title, run[-1].title]))
            folded.append(Box("repeat", title, note, [main_ops(run)]))
            for box in run:
                folded[-1].add(box)
    return folded


def _signature(box: Box) -> Hashable:
    """Equal for blocks whose names differ in numbers alone, with the same ops on matrices of the same shapes."""
    if box.kind not in ("module", "repeat", "function"):
        return box
    # Exporters put an Identity where two weights happen to be equal, and compute sizes in the first block alone.
    ops = Counter(
        (each.title, *(wire.type for _, wire in each.reads if not wire.sources and len(wire.value.shape or ()) > 1))
        for each in box.walk()
        if each.node is not None
        and each.title != "Identity"
        and not all(w.type.startswith("int64") for _, w in each.writes)
    )
    return re.sub("[_0-9]+", "", box.title), frozenset(ops.items())


def _fold_stretches(children: list[Box], total: int) -> list[Box]:
    """Where most nodes are in modules, long stretches of others would hide those."""
    if 2 * sum(not child.children for child in children) > total:
        return children
    folded = []
    for is_plain, same in itertools.groupby(children, lambda child: not child.children):
        run = list(same)
        if is_plain and len(run) >= _SHORTEST_STRETCH:
            folded.append(section_of(run))
            for box in run:
                folded[-1].add(box)
        else:
            folded += run
    return folded
