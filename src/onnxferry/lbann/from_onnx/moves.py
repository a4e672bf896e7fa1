"""Rearranges a sample with the few layers that LBANN has for it, each limited to two or three dimensions.

Whatever slicing, joining and tiling cannot do is a `gather` with a table of indices. LBANN's `permute` needs a GPU and
an optional library, so transposes are gathers too.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnxferry.data import Array
from onnxferry.graph.padding import flat_positions
from onnxferry.lbann.from_onnx.net import InexpressibleError, Net, Sample, without_leading_ones
from onnxferry.lbann.model.limits import FLOAT_LIMIT, why_no_table
from onnxferry.lbann.model.network import Dims, with_size

# As an index, it reads a zero.
NOWHERE = -1


def around(dims: Dims, first: int, last: int | None = None) -> tuple[int, int, int]:
    """The numbers of entries before the axes from `first` up to `last`, along them, and after them."""
    last = first + 1 if last is None else last
    return math.prod(dims[:first]), math.prod(dims[first:last]), math.prod(dims[last:])


def check_table(choices: int, entries: int) -> None:
    if choices > FLOAT_LIMIT:
        raise InexpressibleError(
            f"it must tell {choices:,} places apart, and LBANN's floats count up to {FLOAT_LIMIT:,}."
        )
    if cause := why_no_table(entries):
        raise InexpressibleError(cause)


def gather(net: Net, x: Sample, first: int, last: int, table: Array) -> Sample:
    """Replaces the axes from `first` up to `last` by those of a table of flat indices into them."""
    dims = (*x.dims[:first], *table.shape, *x.dims[last:])
    outer, count, inner = around(x.dims, first, last)
    # LBANN gathers the rows or the columns of a matrix, so the smaller of the two sides goes into the table.
    if 1 < inner <= outer:
        check_table(count * inner, table.size * inner)
        table, count, inner = flat_indices([table.ravel(), np.arange(inner)], (count, inner)), count * inner, 1
    elif 1 < outer < inner:
        check_table(count * outer, table.size * outer)
        table, count, outer = flat_indices([np.arange(outer), table.ravel()], (outer, count)), count * outer, 1
    check_table(count, table.size)
    indices = net.table(table.ravel())
    if inner > 1:
        return net.add("gather", [x.view(count, inner), indices], (table.size, inner), axis=0).view(*dims)
    return net.add("gather", [x.view(outer, count), indices], (outer, table.size), axis=1).view(*dims)


def flat_indices(by_axis: Sequence[Array], dims: Dims) -> Array:
    """Every combination of the indices along each axis, as a flat index. One that lies outside becomes NOWHERE."""
    check_table(math.prod(dims), math.prod(indices.size for indices in by_axis))
    return flat_positions(by_axis, dims, NOWHERE)


def pick(net: Net, x: Sample, wanted: Mapping[int, Array]) -> Sample:
    """Takes these indices along each of some axes. An index outside the axis gives zeros."""
    scattered = {}
    for axis, indices in wanted.items():
        start, stop = int(indices[0]), int(indices[0]) + len(indices)
        if start >= 0 and stop <= x.dims[axis] and np.array_equal(indices, np.arange(start, stop)):
            (x,) = split(net, x, axis, (start, stop))
        else:
            scattered[axis] = indices
    if not scattered:
        return x
    first, last = min(scattered), max(scattered) + 1
    check_table(math.prod(x.dims[first:last]), 0)
    by_axis = [scattered.get(axis, np.arange(x.dims[axis])) for axis in range(first, last)]
    return gather(net, x, first, last, flat_indices(by_axis, x.dims[first:last]))


def transpose(net: Net, x: Sample, order: Sequence[int]) -> Sample:
    dims = tuple(x.dims[axis] for axis in order)
    kept = [axis for axis, size in enumerate(x.dims) if size > 1]
    wanted = [kept.index(axis) for axis in order if x.dims[axis] > 1]
    moved = [place for place, axis in enumerate(wanted) if place != axis]
    if not moved:
        return x.view(*dims)
    x, first, last = x.view(*(x.dims[axis] for axis in kept)), moved[0], moved[-1] + 1
    count = math.prod(x.dims[first:last])
    check_table(count, count)
    table = np.arange(count).reshape(x.dims[first:last]).transpose([axis - first for axis in wanted[first:last]])
    return gather(net, x, first, last, table).view(*dims)


def split(net: Net, x: Sample, axis: int, points: Sequence[int]) -> list[Sample]:
    """The pieces between each two neighbouring points."""
    if tuple(points) == (0, x.dims[axis]):
        return [x]
    view, at = _three_dims(x.dims, axis)
    sizes = [stop - start for start, stop in itertools.pairwise(points)]
    step = net.add("slice", [x.view(*view)], view, axis=at, slice_points=tuple(points)).step
    step.shapes = [with_size(view, at, size) for size in sizes]
    return [Sample(step, with_size(x.dims, axis, size), output) for output, size in enumerate(sizes)]


def join(net: Net, pieces: Sequence[Sample], axis: int) -> Sample:
    if len(pieces) == 1:
        return pieces[0]
    dims = with_size(pieces[0].dims, axis, sum(x.dims[axis] for x in pieces))
    view, at = _three_dims(dims, axis)
    inputs = [x.view(*with_size(view, at, x.dims[axis])) for x in pieces]
    return net.add("concatenation", inputs, view, axis=at).view(*dims)


def _three_dims(dims: Dims, axis: int) -> tuple[Dims, int]:
    """At most three dims, and the place of an axis among them."""
    short = without_leading_ones(dims)
    if len(short) <= 3 and axis >= len(dims) - len(short):
        return short, axis - len(dims) + len(short)
    return around(dims, axis), 1


def repeat(net: Net, x: Sample, dims: Dims) -> Sample:
    """Broadcasts or tiles to these dims, each a multiple of the sample's own."""
    have = (1,) * (len(dims) - len(x.dims)) + x.dims
    # Neighbouring axes count as one if all of them stay, or all are broadcast.
    groups: list[tuple[int, int]] = []
    for size, wanted in zip(have, dims, strict=True):
        if groups and (size == wanted == 1 or (size == wanted and groups[-1][0] == groups[-1][1])):
            groups[-1] = groups[-1][0] * size, groups[-1][1] * wanted
        elif groups and size == groups[-1][0] == 1:
            groups[-1] = 1, groups[-1][1] * wanted
        elif wanted > 1:
            groups.append((size, wanted))
    current, goal = tuple(size for size, _ in groups), tuple(wanted for _, wanted in groups)
    if len(goal) <= 3 and current != goal:
        return net.add("tessellate", [x.view(*current)], goal, dims=goal).view(*dims)
    for axis, wanted in enumerate(goal):
        if current[axis] != wanted:
            source, current = around(current, axis), with_size(current, axis, wanted)
            x = net.add("tessellate", [x.view(*source)], around(current, axis), dims=around(current, axis))
    return x.view(*dims)
