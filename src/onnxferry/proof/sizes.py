"""Chooses sizes for the symbolic dimensions of a model's inputs, such that its nodes can run."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral

import onnx_ir as ir

from onnxferry.analysis.constraints import Constraint
from onnxferry.analysis.symbolic import Expr, evaluate
from onnxferry.analysis.types import describe_type, dims, with_axis_symbols
from onnxferry.errors import InputError, UsageError, did_you_mean, listed
from onnxferry.io.coercion import fits_shape
from onnxferry.proof.analysed import AnalysedModel

Sizes = dict[str, int]

# Sizes of 1 would hide mistakes in broadcasting.
FIRST_AXIS, OTHER_AXES = 2, 3
_LARGEST_SIZE = 2**15
_MOST_STEPS, _MOST_BRANCHES = 40, 4


class InputSizes:
    """The shapes of a model's inputs, each size a number or the name of a symbol.

    Args:
        analysed: The model.
        given: The sizes of named dimensions, and the lengths of sequence inputs.
        shapes: The whole shapes of inputs.
    """

    def __init__(self, analysed: AnalysedModel, given: Mapping[str, int], shapes: Mapping[str, Sequence[int]]) -> None:
        #: What the user has chosen.
        self.fixed = chosen_sizes(analysed.inputs, given, shapes)
        inputs = {str(value.name): value for value in analysed.inputs}
        self._shapes = {name: _symbolic_shape(value, len(shapes.get(name, "??"))) for name, value in inputs.items()}
        self._axes: dict[str, int] = {}
        for shape in self._shapes.values():
            self._axes = {size: axis for axis, size in enumerate(shape) if isinstance(size, str)} | self._axes
        ordered = (size for shape in self._shapes.values() for size in shape if isinstance(size, str))
        self.free = [name for name in dict.fromkeys(ordered) if name not in self.fixed]
        self._always, self._in_bodies = _constraints(analysed, set(self._axes))

    def shape(self, name: str, sizes: Sizes) -> list[int]:
        return [sizes[size] if isinstance(size, str) else size for size in self._shapes[name]]

    def by_axis(self, ladder: Sequence[int] = (FIRST_AXIS, OTHER_AXES)) -> Sizes:
        """One size for each axis. The last of `ladder` is for all further ones."""
        return {name: ladder[min(self._axes[name], len(ladder) - 1)] for name in self.free} | self.fixed

    def is_first_axis(self, name: str) -> bool:
        return self._axes[name] == 0

    def near(self, wanted: Sizes) -> Iterator[Sizes]:
        """Sizes near the wanted ones that meet what every run demands, then also what each body demands."""
        wanted = self._with_sums(wanted | self.fixed)
        everything = [constraint for body in self._in_bodies for constraint in body]
        for further in ([], everything, *self._in_bodies[:_MOST_BRANCHES]) if everything else ([],):
            yield self._solved(wanted, [*self._always, *further])

    def _with_sums(self, sizes: Sizes) -> Sizes:
        """Exporters name a size `past + new`, or `total_x` beside `past_x` and `x`."""
        sizes = dict(sizes)
        for name in self.free:
            rest = name.removeprefix("total_")
            terms = [f"past_{rest}", rest] if rest != name else [term.strip() for term in name.split("+")]
            if len(terms) > 1 and all(term in sizes or term.isdecimal() for term in terms):
                sizes[name] = sum(sizes[term] if term in sizes else int(term) for term in terms)
        return sizes

    def _solved(self, sizes: Sizes, constraints: list[Constraint]) -> Sizes:
        """Changes one symbol at a time, so that the first constraint that is broken comes ever later."""
        for _ in range(_MOST_STEPS):
            if (place := _first_broken(constraints, sizes)) == len(constraints):
                break
            broken = constraints[place]
            names = [name for name in reversed(self.free) if name in broken.symbols]
            changes = (sizes | {name: size} for name in names for size in _candidates(broken, sizes, name))
            together = (sizes | dict.fromkeys(names, size) for size in _steps(1) if len(names) > 1)
            better = (
                changed
                for changed in itertools.chain(changes, together)
                if broken.holds(changed) and _first_broken(constraints[:place], changed) == place
            )
            if (found := next(better, None)) is None:
                constraints = [*constraints[:place], *constraints[place + 1 :]]
            else:
                sizes = found
        return sizes


def chosen_sizes(
    inputs: Sequence[ir.Value], given: Mapping[str, int], shapes: Mapping[str, Sequence[int]], least: int = 0
) -> Sizes:
    """The size of each symbol that `--dim` and `--shape` fix in these inputs. Refuses what does not fit them."""
    sizes = {name: checked_size(name, size, least) for name, size in given.items()}
    require_sized(inputs, given)
    for name, shape in shapes.items():
        for size, wanted in bound_symbols(input_named(inputs, name, "--shape"), shape, "--shape", least):
            if sizes.setdefault(size, wanted) != wanted:
                raise UsageError(f"--shape gives {size!r} the size {wanted}, but it is also given as {sizes[size]}.")
    return sizes


def checked_size(name: str | None, size: object, least: int = 0, most: int = 2**63 - 1) -> int:
    """A size that the user has given to an input or a dimension."""
    if not isinstance(size, Integral) or not least <= int(size) <= most:
        limit = f"to {most:,}" if most < 2**63 - 1 else "up"
        raise UsageError(f"a size of {name!r} must be a whole number from {least} {limit}, not {size!r}.")
    return int(size)


def bound_symbols(value: ir.Value, shape: Sequence[int], flag: str, least: int = 0) -> list[tuple[str, int]]:
    """The size that each open axis of an input gets from this shape. Refuses one that does not fit."""
    shape = [checked_size(value.name, size, least) for size in shape]
    declared = _symbolic_shape(value, len(shape))
    if not fits_shape(declared, shape):
        raise InputError(
            f"{flag}: {value.name!r} is {describe_type(value)}, so it cannot have the shape {list(shape)}."
        )
    return [(size, wanted) for size, wanted in zip(declared, shape, strict=True) if isinstance(size, str)]


def named_dimensions(inputs: Iterable[ir.Value]) -> list[str]:
    sizes = (size for value in inputs for size in dims(value) or ())
    return list(dict.fromkeys(str(size) for size in sizes if isinstance(size, Expr) and size.is_named))


def require_sized(inputs: Sequence[ir.Value], names: Iterable[str]) -> None:
    """Refuses a name that stands neither for a dimension of these inputs, nor for a sequence among them."""
    known = [*named_dimensions(inputs), *(str(v.name) for v in inputs if isinstance(v.type, ir.SequenceType))]
    for name in names:
        if name not in known:
            hint = did_you_mean(str(name), known) or f" The named ones are: {listed(known) or 'none'}."
            raise InputError(f"no input has a dimension named {name!r}, and none is a sequence of that name.{hint}")


def input_named(inputs: Iterable[ir.Value], name: str, flag: str) -> ir.Value:
    known = {str(value.name): value for value in inputs}
    if name not in known:
        hint = did_you_mean(str(name), known) or f" It has {listed(known) or 'none'}."
        raise InputError(f"{flag}: the model has no input {name!r}.{hint}")
    return known[name]


def _symbolic_shape(value: ir.Value, unknown_rank: int) -> list[int | str]:
    shape = dims(value)
    sizes = with_axis_symbols(value, (None,) * unknown_rank if shape is None else shape)
    return [size if isinstance(size, int) else str(size) for size in sizes]


def _constraints(analysed: AnalysedModel, symbols: set[str]) -> tuple[list[Constraint], list[list[Constraint]]]:
    """Those on the inputs' sizes that hold in every run, and those of each body."""
    by_graph: dict[ir.Graph | None, dict[Constraint, None]] = {analysed.model.graph: {}}
    for node, constraints in analysed.analysis.constraints.items():
        for constraint in constraints:
            if constraint.symbols and constraint.symbols <= symbols and node not in analysed.analysis.dead:
                by_graph.setdefault(node.graph, {})[constraint] = None
    always, *in_bodies = (list(constraints) for constraints in by_graph.values())
    return always, in_bodies


def _first_broken(constraints: list[Constraint], sizes: Sizes) -> int:
    return next((place for place, each in enumerate(constraints) if each.holds(sizes) is False), len(constraints))


def _candidates(broken: Constraint, sizes: Sizes, name: str) -> Iterator[int]:
    """The sizes to try for one symbol: what would close the gap, then ever larger ones, then smaller ones."""
    now = sizes[name]
    left, right = evaluate(broken.left, sizes) or 0, evaluate(broken.right, sizes) or 0
    exact = [now + right - left, now + left - right] if broken.relation != "divisible by" else []
    yield from (size for size in exact if 0 < size <= _LARGEST_SIZE)
    yield from _steps(now + 1)
    yield from range(now - 1, 0, -1)


def _steps(start: int) -> Iterator[int]:
    yield from range(start, start + 256)
    yield from range((start + 256) // 16 * 16, 2048, 16)
    yield from range(2048, _LARGEST_SIZE + 1, 512)
