"""Validates the sizes that a model declares against those that its runs have."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.symbolic import Expr
from onnxferry.analysis.types import declared_dims, dims
from onnxferry.checks.runs import RecordedSession, bare_copy
from onnxferry.comparison import largest_finite
from onnxferry.data import flatten
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.randomness import random_outputs
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.tolerance import Allowance, judge
from onnxferry.rewrites.declarations import StaleSize, contradicted_sizes
from onnxferry.runtime.remote import Values

_MOST_AXES = 6
# Without shapes the optimizer fuses other nodes, so only a difference far beyond rounding tells of a wrong size.
_SHARE_OF_LARGEST = 0.02


def clashing_axes(model: ir.Model, feeds: Values) -> list[tuple[ir.Value, int]]:
    """The axes of inputs that have the name of an earlier axis, and another size."""
    sizes: dict[str, int] = {}
    axes = _named_axes(model, feeds)
    return [(value, axis) for name, value, axis, size in axes if sizes.setdefault(name, size) != size]


def with_one_axis_longer(model: ir.Model, feeds: Values) -> Iterator[Values]:
    """For each axis that has the name of an earlier one, the same inputs with that axis repeated."""
    axes, seen, count = list(_named_axes(model, feeds)), set(), 0
    for name, value, axis, _ in axes:
        if name in seen and (count := count + 1) <= _MOST_AXES:
            yield feeds | {str(value.name): np.repeat(np.asarray(feeds[str(value.name)]), 2, axis)}
        seen.add(name)


def observed_stale_sizes(
    analysed: AnalysedModel, inputs: Sequence[Values], opened: Callable[..., RecordedSession]
) -> list[StaleSize]:
    """Runs a copy that gives the shapes of those values whose declared sizes no analysis can confirm."""
    doubtful = _doubtful(analysed)
    if not doubtful or not inputs:
        return []
    model = bare_copy(analysed)
    b, own = Builder(scopes.taken_names(model)), {value.name: value for value in scopes.defined(model.graph)}
    watched = [*(value for value in analysed.inputs if isinstance(value.type, ir.TensorType)), *doubtful]
    model.graph.outputs.clear()
    model.graph.outputs.extend(b.Shape(own[value.name]) for value in watched)
    model.graph.extend(b.nodes)
    session = opened(model, optimize=False)
    runs = [[np.asarray(shape).tolist() for shape in session(feeds).values()] for feeds in inputs]
    return contradicted_sizes(analysed, [dict(zip(watched, shapes, strict=True)) for shapes in runs])


def is_doubtful_in_bodies(analysed: AnalysedModel) -> bool:
    """Whether a body declares a number that no analysis can confirm. No run can give the shapes in there."""
    declared = analysed.analysis.declared
    return any(
        isinstance(size, int) and (dims(value) or ())[axis : axis + 1] != (size,)
        for body in analysed.owners
        for value in scopes.defined(body)
        if value in declared
        for axis, size in enumerate(declared[value].shape or ())
    )


def differing_output(analysed: AnalysedModel, got: Values, expected: Values) -> str | None:
    random = random_outputs(analysed.model.graph)
    have, want = (
        flatten({name: data for name, data in side.items() if name not in random}) for side in (got, expected)
    )
    for name, array in want.items():
        if name in have and (array.dtype.kind not in "OU" or have[name].shape != array.shape):
            allowance = Allowance(0, _SHARE_OF_LARGEST * largest_finite(array) + 1e-5)
            if problem := judge(name, have[name], array, allowance).difference.problem:
                return f"{name!r} has {problem}"
    return None


def _named_axes(model: ir.Model, feeds: Values) -> Iterator[tuple[str, ir.Value, int, int]]:
    """A runtime takes any text for a name, `?` too."""
    for value in model.graph.inputs:
        if isinstance(data := feeds.get(str(value.name)), np.ndarray):
            for axis, (size, real) in enumerate(zip(value.shape or (), data.shape, strict=False)):
                if isinstance(size, ir.SymbolicDim) and size.value:
                    yield str(size.value), value, axis, real


def _doubtful(analysed: AnalysedModel) -> list[ir.Value]:
    """The inner values that declare a number or a shared name where the analysis has no size in the inputs' terms."""
    graph, declared = analysed.model.graph, analysed.analysis.declared
    known = {size for value in analysed.inputs for size in declared_dims(value) or () if isinstance(size, Expr)}
    return [
        value
        for node in graph
        for value in node.outputs
        if isinstance(value.type, ir.TensorType)
        and not value.is_graph_output()
        and value in declared
        and any(
            (isinstance(size, int) or size in known)
            and (value.shape is None or declared_dims(value)[axis : axis + 1] == (None,))  # type: ignore[index]
            for axis, size in enumerate(declared[value].shape or ())
        )
    ]
