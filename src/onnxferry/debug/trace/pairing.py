"""Finds the values of two models that stand for the same thing: by name, by their numbers, and by their neighbours."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array, storable
from onnxferry.debug.flat import Flat
from onnxferry.debug.trace.quantized import (
    DEQUANTIZE,
    QUANTIZE,
    after_quantizing,
    dequantized,
    is_read_only_by,
    quantization_of,
)
from onnxferry.debug.trace.spool import Spool
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_array

Pairs = dict[ir.Value, ir.Value]

# How many numbers of a value are looked at. Fewer than the least could be alike by chance.
_MOST_NUMBERS, _LEAST_NUMBERS = 256, 4
# Distances are shares of how much the numbers vary. Beyond the first, two values differ; within the second, they tie.
_FARTHEST, _TIE = 0.5, 1e-6
# One distance must be this many times another to count as larger.
_CLEARLY = 2
# Attention masks would drown the other numbers.
_LARGEST = 1e4
# Names count as coincidences if the numbers contradict most of them, and at least this many.
_LEAST_CONTRADICTIONS = 4
# A guess is dropped if what follows from it is this many times closer than it is.
_MOST_RECOVERY = 100


def pairs_by_name(ours: Flat, theirs: Flat) -> Pairs:
    """The values that both have at the same depth of loops: at one place, or else under a name that is unique."""
    names = Counter(value.name for value in scopes.values(ours.model))
    by_name = defaultdict(list)
    for value in scopes.values(theirs.model):
        by_name[value.name].append(value)
    pairs = {}
    for value in scopes.values(ours.model):
        other = theirs.values.get(ours.place(value))
        if other is None and names[value.name] == 1 and len(by_name[value.name]) == 1:
            other = by_name[value.name][0]
        if other is not None and len(ours.loops(value.graph)) == len(theirs.loops(other.graph)):
            pairs[value] = other
    return pairs


def paired_names(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Inputs or outputs pair by name. The rest pair in their order, if both have as many."""
    own, other = dict.fromkeys(ours), dict.fromkeys(theirs)
    only_own, only_other = ([name for name in a if name not in b] for a, b in ((own, other), (other, own)))
    renamed = dict(zip(only_own, only_other, strict=True)) if len(only_own) == len(only_other) else {}
    return {name: name for name in own if name in other} | renamed


class _Sketch(NamedTuple):
    """A value in its first iteration."""

    loops: int
    #: None unless it is a tensor.
    shape: tuple[int, ...] | None
    #: Some of them, from places that depend on the shape alone. None unless they are floats, or quantized ones.
    numbers: Array | None


_Sketches = dict[ir.Value, _Sketch]


def pairs_by_evidence(ours: Spool, theirs: Spool) -> Pairs:
    """For two runs on the same inputs."""
    own, other = ({value: _sketch(spool, value) for value in spool} for spool in (ours, theirs))
    named = _named(ours.flat, theirs.flat, own, other)
    ends = _ends(ours.flat.model.graph, theirs.flat.model.graph)
    pairs = named | {value: twin for value, twin in ends.items() if value in own and twin in other}
    if all(value in pairs and _op_of(value) == _op_of(pairs[value]) for value in own):
        return pairs
    nearest = _nearest(own, other)
    agreements = [
        _distance(own[v], other[named[v]]) <= _CLEARLY * d + _TIE for v, (_, d) in nearest.items() if v in named
    ]
    if agreements.count(False) >= max(_LEAST_CONTRADICTIONS, agreements.count(True) + 1):
        pairs = {value: twin for value, twin in pairs.items() if value in ends}
    return _without_detours(_completed(pairs, nearest, own, other), pairs, own, other)


def _op_of(value: ir.Value) -> str | None:
    return node.op_type if (node := value.producer()) else None


def _sketch(spool: Spool, value: ir.Value) -> _Sketch:
    iteration, data = next(spool.items(value))
    data = dequantized(data, quantization_of(value))
    if not isinstance(data, np.ndarray):
        return _Sketch(len(iteration), None, None)
    if "float" not in data.dtype.name:
        return _Sketch(len(iteration), data.shape, None)
    numbers = storable(data.ravel()[_places(data.size)]).astype(np.float64)
    return _Sketch(len(iteration), data.shape, np.nan_to_num(numbers).clip(-_LARGEST, _LARGEST))


@functools.lru_cache(256)
def _places(size: int) -> Array:
    return np.arange(size) if size <= _MOST_NUMBERS else np.random.default_rng(0).integers(size, size=_MOST_NUMBERS)


def _distance(a: _Sketch, b: _Sketch) -> float:
    if a.numbers is None or b.numbers is None or a.shape != b.shape:
        return np.inf
    spread = max(a.numbers.std(), b.numbers.std()) if a.numbers.size else 0
    return float(np.linalg.norm(a.numbers - b.numbers) / (spread * a.numbers.size**0.5 or 1))


def _ends(ours: ir.Graph, theirs: ir.Graph) -> Pairs:
    pairs: Pairs = {}
    for sides in ((ours.inputs, theirs.inputs), (ours.outputs, theirs.outputs)):
        own, other = ({str(value.name): value for value in side if not value.is_initializer()} for side in sides)
        pairs |= {own[name]: other[twin] for name, twin in paired_names(own, other).items()}
    return {value: twin for value, twin in pairs.items() if not is_read_only_by(twin, QUANTIZE)}


def _named(ours: Flat, theirs: Flat, own: _Sketches, other: _Sketches) -> Pairs:
    pairs = {}
    for value, twin in pairs_by_name(ours, theirs).items():
        if is_read_only_by(value, QUANTIZE) == is_read_only_by(twin, QUANTIZE):
            pairs[value] = twin
        else:
            pairs |= dict.fromkeys(after_quantizing(value), after_quantizing(twin)[0])

    def fits(a: _Sketch, b: _Sketch) -> bool:
        """Not if a rewrite has kept the name for another kind of value, or for another layout."""
        if a.shape is None or b.shape is None:
            return a.shape == b.shape
        is_rearranged = a.shape != b.shape and np.prod(a.shape) == np.prod(b.shape)
        return (a.numbers is None) == (b.numbers is None) and not is_rearranged

    return {a: b for a, b in pairs.items() if a in own and b in other and fits(own[a], other[b])}


def _is_candidate(value: ir.Value, sketch: _Sketch) -> bool:
    """Of a value that is quantized and dequantized, only the last form is."""
    is_between = _op_of(value) == QUANTIZE and is_read_only_by(value, DEQUANTIZE)
    is_passing = is_between or is_read_only_by(value, QUANTIZE)
    return sketch.numbers is not None and value.producer() is not None and not is_passing


def _nearest(own: _Sketches, other: _Sketches) -> dict[ir.Value, tuple[ir.Value, float]]:
    """The values that are each other's nearest, with their distance. Copies pair in their order."""
    groups: defaultdict[object, tuple[dict[ir.Value, Array], ...]] = defaultdict(lambda: ({}, {}))
    for side, sketches in enumerate((own, other)):
        for value, sketch in sketches.items():
            numbers: Any = sketch.numbers
            if _is_candidate(value, sketch) and numbers.size >= _LEAST_NUMBERS and np.ptp(numbers):
                groups[sketch.loops, sketch.shape][side][value] = numbers
    found = {}
    for ours, theirs in filter(all, groups.values()):
        twins, matrix = list(theirs), np.stack(list(theirs.values()))
        squares, variances = np.square(matrix).mean(axis=1), matrix.var(axis=1)
        least, choices = np.full(len(twins), np.inf), {}
        for value, numbers in ours.items():
            gaps = squares + (numbers @ numbers - 2 * (matrix @ numbers)) / numbers.size
            distances = np.sqrt(np.abs(gaps) / np.maximum(variances, numbers.var()))
            least = np.minimum(least, distances)
            choices[value] = np.flatnonzero(distances <= distances.min() + _TIE), float(distances.min())
        for value, (places, distance) in choices.items():
            if distance <= _FARTHEST and (free := places[distance <= least[places] + _TIE]).size:
                found[value], least[free[0]] = (twins[free[0]], distance), -np.inf
    return found


def _completed(
    known: Pairs, nearest: dict[ir.Value, tuple[ir.Value, float]], own: _Sketches, other: _Sketches
) -> Pairs:
    """A value pairs with the result of the same op on the same inputs, which a large fault leaves in common.

    If the weights differ, the numbers must not clearly tell otherwise. Else it pairs with its nearest.
    """
    pairs, taken = dict(known), set(known.values())
    closest = {each: distance for value, (twin, distance) in nearest.items() for each in (value, twin)}

    def choices(value: ir.Value, node: ir.Node) -> Iterator[list[ir.Value]]:
        anchor = next((pairs[each] for each in node.inputs if each in pairs), None)
        twins = {
            twin: list(itertools.zip_longest(node.inputs, reader.inputs))
            for reader in (anchor.consumers() if anchor is not None else ())
            for twin in reader.outputs
            if reader.op_type == node.op_type and twin.index() == value.index()
            if twin in other and twin not in taken and _is_candidate(twin, other[twin])
            if own[value][:2] == other[twin][:2]
        }
        twins = {t: read for t, read in twins.items() if all(pairs[a] is b for a, b in read if a in pairs)}
        yield [twin for twin, read in twins.items() if all(a in pairs or _is_same_weight(a, b) for a, b in read)]
        limits = {twin: min(closest.get(value, np.inf), closest.get(twin, np.inf)) for twin in twins}
        yield [twin for twin in twins if _distance(own[value], other[twin]) <= _CLEARLY * limits[twin] + _TIE]
        yield [nearest[value][0]] if value in nearest and nearest[value][0] not in taken else []

    for value, sketch in own.items():
        if value not in pairs and (node := value.producer()) is not None and _is_candidate(value, sketch):
            for twin in next((found for found in choices(value, node) if len(found) == 1), ()):
                pairs[value] = twin
                taken.add(twin)
    return pairs


def _is_same_weight(a: ir.Value | None, b: ir.Value | None) -> bool:
    first, second = constant_array(a), constant_array(b)
    return a is b if first is None or second is None else np.array_equal(first, second)


def _without_detours(pairs: Pairs, known: Pairs, own: _Sketches, other: _Sketches) -> Pairs:
    """A rewrite that moves a factor to another node changes the values between the two, and nothing after them."""
    distances: dict[ir.Value, float] = {}
    for value in reversed(own):
        later = [distances[made] for node in value.consumers() for made in node.outputs if made in distances]
        distance = _distance(own[value], other[pairs[value]]) if value in pairs else None
        if distance is not None and (value in known or not later or distance <= _MOST_RECOVERY * max(later)):
            distances[value] = distance
        elif later:
            distances[value] = max(later)
            pairs.pop(value, None)
    return pairs
