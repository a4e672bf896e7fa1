"""Frees the sizes that tracing has left in a Reshape, where the model declares them dynamic.

At the traced sizes each Reshape asks for the shape that it asked for before, so the results there stay the same. A
size is freed only if its place in the new shape follows from the order of the elements, if no node that is left
demands the traced value, and if no other constant may have been computed from it.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.operands import as_size
from onnxferry.analysis.result import Analysis
from onnxferry.analysis.symbolic import UNNAMED, Expr, Size, evaluate, exact_quotient, is_numbered, symbol
from onnxferry.analysis.types import dims, shape_text, with_axis_symbols
from onnxferry.analysis.walk import analyse
from onnxferry.errors import listed
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder, Operand
from onnxferry.graph.editing import drop_unused, put_before
from onnxferry.graph.origins import origin_path, source_of, tracked_copy
from onnxferry.ops.registry import Registry
from onnxferry.proof.sizes import Sizes
from onnxferry.rewrites.context import RewriteContext, restart
from onnxferry.rewrites.traced_constants import suspect_constants

# Each round frees the Reshapes that the one before has uncovered.
_MOST_ROUNDS = 100


@dataclass(frozen=True)
class FreedShape:
    have: tuple[Size, ...]
    asked: tuple[Size, ...]
    wanted: tuple[Size, ...]
    #: The symbols that it gains, with their traced values.
    traced: Sizes


@dataclass
class Freeing:
    #: For each Reshape that holds a traced size.
    changes: dict[ir.Node, FreedShape] = field(default_factory=dict)
    #: The nodes that forbid those changes, each with its constant and the traced sizes that this may follow.
    suspects: dict[ir.Node, tuple[str, Sizes]] = field(default_factory=dict)

    @property
    def traced(self) -> Sizes:
        """A Reshape that a rewrite brought in, as from an op's body, does not tie the original to any size."""
        own = (change for node, change in self.changes.items() if _first_source(node).op_type == "Reshape")
        return {name: size for change in own for name, size in change.traced.items()}


def plan_freeing(model: ir.Model, analysis: Analysis, registry: Registry) -> Freeing:
    """`analysis` is of the model or of a copy."""
    refused: set[str] = set()
    while any(_traced_values(analysis, {}, refused)):
        freeing, traced, stuck = _attempt(model, registry, refused)
        if not stuck:
            return freeing
        refused |= stuck
        if traced.keys() <= refused:
            break
    return Freeing()


def free_sizes(context: RewriteContext) -> bool:
    """Makes the Reshape follow the size."""
    inlined = context.inline()
    freeing = plan_freeing(context.model, analyse(tracked_copy(context.model), context.registry), context.registry)
    if freeing.suspects:
        return inlined
    b = context.builder()
    for node, change in freeing.changes.items():
        _apply(b, context.model, node, change)
    if traced := freeing.traced:
        sizes = listed(f"{name} = {size}" for name, size in traced.items())
        context.traced_sizes |= {name: size for name, size in traced.items() if not name.startswith(UNNAMED)}
        context.warnings.append(
            f"the original was traced at {sizes}, so no other size can be compared with it. No other constant seems "
            "to follow from that: confirm it with --inputs and --expect of another size."
        )
    freed = (f"{origin_path(node)} to {shape_text(change.wanted)}" for node, change in freeing.changes.items())
    return context.note("traced sizes freed", freed) or inlined


def _first_source(node: ir.Node) -> ir.Node:
    while (source := source_of(node)) not in (None, node):
        assert source is not None
        node = source
    return node


def _attempt(model: ir.Model, registry: Registry, refused: Collection[str]) -> tuple[Freeing, Sizes, set[str]]:
    """Frees a copy. Returns the changes, the traced sizes, and those of them that some node still demands."""
    copy, traced, freeing = tracked_copy(model), Sizes(), Freeing()
    b, made = Builder(scopes.taken_names(copy)), set[ir.Node]()
    for _ in range(_MOST_ROUNDS):
        analysis = analyse(copy, registry)
        traced |= _traced_values(analysis, traced, refused)
        reshapes = (node for node in scopes.nodes(copy.graph) if node.op_identifier()[:2] == ("", "Reshape"))
        found = {node: change for node in reshapes if (change := _freed(node, analysis, traced))}
        if not found:
            break
        for node, change in found.items():
            _apply(b, copy, node, change)
            made.update(b.nodes)
            source = source_of(node)
            assert source is not None
            # A Reshape may gain one symbol in one round, and another in the next.
            first = freeing.changes.get(source, change)
            freeing.changes[source] = FreedShape(change.have, first.asked, change.wanted, first.traced | change.traced)
    else:
        return freeing, traced, set(traced)
    if analysis.problems or _broken(analysis, traced):
        return freeing, traced, set(traced)
    stuck = {name for name, size in traced.items() if _broken(analysis, traced | {name: 2 * size + 1})}
    if not stuck and (own := freeing.traced):
        nodes = (node for node in analysis.opsets if node not in made)
        for node, (what, size) in suspect_constants(nodes, analysis, own, _factors(freeing, own)).items():
            freeing.suspects[source_of(node) or node] = what, {name: own[name] for name in sorted(size.symbols)}
    return freeing, traced, stuck


def _factors(freeing: Freeing, traced: Sizes) -> dict[int, Expr]:
    """Of sizes that Reshapes only hold as their product, each may have been any of its factors."""
    wanted = [size for change in freeing.changes.values() for size in change.wanted if isinstance(size, Expr)]
    sizes = dict.fromkeys(wanted).keys()
    merged = (size for size in sizes if len(size.symbols) > 1 and sizes.isdisjoint(map(symbol, size.symbols)))
    counts = {size: math.prod(traced[name] for name in size.symbols) for size in merged if size.symbols <= set(traced)}
    return {
        factor: size
        for size, count in counts.items()
        for low in range(2, min(math.isqrt(count), 2**16) + 1)
        for factor in (low, count // low)
        if count % low == 0
    }


def _broken(analysis: Analysis, sizes: Sizes) -> bool:
    return any(not constraint.assumed for _, constraint in analysis.violations(sizes))


def _traced_values(analysis: Analysis, known: Sizes, refused: Collection[str]) -> Sizes:
    """The one value that a node allows a symbol of the inputs, where two sizes must be equal."""
    found = dict(known)
    # A branch may be meant for one size alone.
    in_branches = scopes.nodes_inside(node for node in analysis.opsets if node.op_type == "If")
    for node, constraints in analysis.constraints.items():
        for constraint in constraints if node not in in_branches else ():
            if constraint.relation != "equal to" or constraint.assumed:
                continue
            gap = constraint.left - constraint.right
            if not isinstance(gap, Expr) or () not in gap.terms or any(map(is_numbered, gap.symbols)):
                continue
            guesses = _by_position(node, analysis) if node.op_type == "Reshape" else {}
            for guess in _guesses(node, analysis, gap, guesses):
                if solved := _solved(gap, guess | found):
                    found = solved
                    break
            else:
                # The other symbols have no one value, as those of an image before a dense layer have not.
                found = {name: 1 for name in list(guesses)[:1] if guesses[name] == 1} | found
    return {name: size for name, size in found.items() if name not in refused}


def _guesses(node: ir.Node, analysis: Analysis, gap: Expr, by_position: Sizes) -> Iterator[Sizes]:
    """Values for all of the symbols, or for all but one. The likeliest come first."""
    yield {}
    if node.op_type != "Reshape":
        return
    yield by_position
    ahead = dict(list(by_position.items())[:-1])
    solved = _solved(gap, ahead) or {}
    # [B, T, 8] to [4, 6, 4] may have merged heads into either axis, and [B, T, 8] to [10, 8] has merged B and T.
    is_clear = len(_asked(node, analysis) or ()) == len(by_position) or set(ahead.values()) == {1}
    if is_clear and all(size > 1 for name, size in solved.items() if name not in ahead):
        yield ahead
    # Leading axes that one Reshape merges into rows, a later one may split again.
    merged: dict[tuple[str, ...], None] = {}
    for other in (each for each in analysis.opsets if each.op_type == "Reshape"):
        asked, shape = _asked(other, analysis) or [], dims(other.inputs[0]) or ()
        for names in merged:
            sizes = [size for size in asked[:-1][: len(names)] if isinstance(size, int) and size > 0]
            if len(sizes) == len(names) and sizes[-1] > 1:
                yield dict(zip(names, sizes, strict=True))
        names = tuple(size.name for size in shape[:-1] if isinstance(size, Expr) and size.name)
        if len(names) == len(shape) - 1 > 1 and set(names) == gap.symbols and asked[1:] == [shape[-1]]:
            merged[names] = None
    yield from (dict.fromkeys(names[:-1], 1) for names in merged)


def _by_position(node: ir.Node, analysis: Analysis) -> Sizes:
    """The leading symbols of a Reshape's input, each with what is asked for on the same axis."""
    guesses = {}
    for size, asked in zip(dims(node.inputs[0]) or (), _asked(node, analysis) or (), strict=False):
        if not (isinstance(size, Expr) and size.name and isinstance(asked, int) and asked > 0):
            break
        guesses[size.name] = asked
    return guesses


def _solved(gap: Expr, sizes: Sizes) -> Sizes | None:
    """With the value of the one symbol that is missing, at which `gap` is 0, if it is linear in that symbol."""
    missing = sorted(gap.symbols - sizes.keys())
    if len(missing) != 1:
        return sizes if evaluate(gap, sizes) == 0 else None
    zero, one, far = (evaluate(gap, sizes | {missing[0]: size}) for size in (0, 1, 1000))
    if zero is None or one is None or one == zero or far != zero + 1000 * (one - zero) or zero % (zero - one):
        return None
    return sizes | {missing[0]: size} if (size := zero // (zero - one)) > 0 else None


def _asked(node: ir.Node, analysis: Analysis) -> list[Size] | None:
    operand = node.inputs[1] if len(node.inputs) == 2 and node not in analysis.problems else None
    array = None if operand is None else analysis.contents.get(operand, analysis.array(operand))
    sizes = [None] if array is None else [as_size(item) for item in array.ravel().tolist()]
    return None if None in sizes else [size for size in sizes if size is not None]


def _freed(node: ir.Node, analysis: Analysis, traced: Sizes) -> FreedShape | None:
    asked, shape, result = _asked(node, analysis), dims(node.inputs[0]), dims(node.outputs[0])
    if asked is None or shape is None or result is None:
        return None
    have, now = ([size for size in sizes if size is not None] for sizes in (shape, result))
    # A size of -1 takes up whatever the others leave out.
    stated = {name for size, own in zip(now, asked, strict=True) if own != -1 for name in _symbols(size)}
    fixed = [evaluate(size, traced) for size in now]
    wanted = [size if own != -1 or n is None else n for size, own, n in zip(now, asked, fixed, strict=True)]
    if not any(name in traced and name not in stated for size in have for name in _symbols(size)):
        return None
    gained: Sizes = {}
    for name, axis in _placed(have, fixed, traced, stated, asked):
        if axis is None or (rest := exact_quotient(wanted[axis], traced[name])) is None:
            return None
        wanted[axis], gained[name] = rest * symbol(name), traced[name]
    for axis, own in enumerate(asked):
        others = math.prod(size for place, size in enumerate(wanted) if place != axis)
        if own == -1 and (rest := exact_quotient(math.prod(have), others)) is not None:
            wanted[axis] = rest
    if wanted == now or not gained:
        return None
    return FreedShape(tuple(have), tuple(asked), tuple(wanted), gained)


def _placed(
    have: list[Size], fixed: list[int | None], traced: Sizes, stated: set[str], asked: list[Size]
) -> Iterator[tuple[str, int | None]]:
    """Each traced symbol of the input, with the axis of the result that holds its elements. None if that is unclear.

    An axis spans a range of the running product of the sizes. A symbol goes where its own range lies.
    """
    known = list(itertools.takewhile(lambda size: size is not None, fixed))
    ends = list(itertools.accumulate(known, lambda a, b: a * b, initial=1))  # type: ignore[operator]
    start, free = 1, list(range(len(known)))
    for size in have:
        if (length := evaluate(size, traced)) is None:
            return
        end, names = start * length, sorted(_symbols(size) - stated)
        within = [axis for axis in free if start <= ends[axis] and ends[axis + 1] <= end]
        around = [axis for axis in range(len(known)) if start % ends[axis] == 0 and ends[axis + 1] % end == 0]
        is_product = isinstance(exact_quotient(size, math.prod(map(symbol, _symbols(size)))), int)
        for name in names:
            equal = [axis for axis in within if known[axis] == traced[name]]
            if not is_product or (len(equal) > 1 and len(names) > 1 and traced[name] != 1):
                yield name, None
            elif equal:
                free.remove(equal[0])
                within.remove(equal[0])
                yield name, equal[0]
            else:
                # A size of 1 between two axes could belong to either, unless a -1 has taken it up.
                wide = [axis for axis in around if known[axis] != 1]
                wide = [axis for axis in wide if asked[axis] == -1] or wide
                yield name, wide[0] if len(wide) == 1 else None
        if size == 1 and within:
            free.remove(within[0])
        start = end


def _symbols(size: Size) -> frozenset[str]:
    return size.symbols if isinstance(size, Expr) else frozenset()


def _apply(b: Builder, model: ir.Model, node: ir.Node, change: FreedShape) -> None:
    old = node.inputs[1]
    restart(b, node)
    copies = not node.attributes.get_int("allowzero", 0)
    sizes: list[Size] = [
        0 if copies and isinstance(size, Expr) and change.have[axis : axis + 1] == (size,) else size
        for axis, size in enumerate(change.wanted)
    ]
    # A new -1 would also take up a size that stays traced, where the Reshape has to fail.
    is_whole = math.prod(change.wanted) == math.prod(change.have)
    open_axes = [axis for axis, size in enumerate(sizes) if isinstance(size, Expr)]
    if open_axes := [axis for axis in open_axes if is_whole or change.asked[axis] == -1]:
        sizes[next((axis for axis in open_axes if change.asked[axis] == -1), open_axes[-1])] = -1
    if all(isinstance(size, int) for size in sizes):
        shape = b.constant(sizes, ir.DataType.INT64)
    else:
        shape = b.Concat(*(_computed(b, model, node, change, axis, size) for axis, size in enumerate(sizes)), axis=0)
    node.replace_input_with(1, shape)
    put_before(node, b)
    drop_unused([old])


def _computed(b: Builder, model: ir.Model, node: ir.Node, change: FreedShape, axis: int, size: Size) -> Operand:
    """One size as a vector: what was asked for, with each traced factor replaced by the size of an input."""
    if isinstance(size, int):
        return np.array([size], np.int64)
    if size in change.have:
        return b.Gather(b.Shape(node.inputs[0]), [change.have.index(size)])
    names = sorted(size.symbols & change.traced.keys())
    value = b.Gather(b.Shape(node.inputs[0]) if change.asked[axis] == 0 else node.inputs[1], [axis])
    for name in names:
        source, place = next(
            (each, place)
            for each in model.graph.inputs
            for place, own in enumerate(with_axis_symbols(each, dims(each) or ()))
            if own == symbol(name)
        )
        value = b.Mul(b.Div(value, [change.traced[name]]), b.Gather(b.Shape(source), [place]))
    return value
