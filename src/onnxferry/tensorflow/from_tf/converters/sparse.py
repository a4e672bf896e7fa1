"""Sparse and ragged tensors."""

import numpy as np
import onnx_ir as ir

from onnxferry.graph.expressions import END, to_sparse
from onnxferry.tensorflow.from_tf.builder import INT32, INT64, TfBuilder
from onnxferry.tensorflow.from_tf.converters.indexing import strides_of
from onnxferry.tensorflow.from_tf.converters.scatters import (
    bincount_rows,
    count_of,
    invert_permutation,
    scatter_nd,
    segment_sizes,
    segments,
)
from onnxferry.tensorflow.from_tf.registry import converts


def _shaped(b: TfBuilder, x: ir.Value, sizes: ir.Value) -> ir.Value:
    """Gives the rank to a value whose shape is this vector."""
    rank = b.size(sizes, 0)
    if rank is None:
        b.refuse("the rank of its result is unknown.")
    x.shape = x.shape or ir.Shape([None] * rank)
    return x


@converts("SparseToDense")
def to_dense(b: TfBuilder, indices: ir.Value, shape: ir.Value, values: ir.Value, default: ir.Value) -> ir.Value:
    if not b.rank(indices):
        indices = b.reshape(indices, 1)
    dense = _shaped(b, b.Expand(default, b.vector(shape)), shape)
    if b.rank(indices) == 2 and b.size(indices, 1) is None:
        indices = b.Identity(indices)
        indices.shape = ir.Shape([None, b.rank(dense)])
    return scatter_nd(b, dense, indices, b.Expand(values, b.dim(indices, 0)), "Update")


@converts("SparseFillEmptyRows")
def fill_empty_rows(
    b: TfBuilder, indices: ir.Value, values: ir.Value, shape: ir.Value, default: ir.Value
) -> list[ir.Value]:
    rows = b.Gather(indices, np.int64(0), axis=1)
    is_empty = b.Equal(segment_sizes(b, rows, b.Gather(shape, [0])), 0)
    added = b.Squeeze(b.NonZero(is_empty), axes=[0])
    rows = b.Concat(rows, added, axis=0)
    # Equal rows keep their order.
    order = b.outputs("TopK", 2, rows, b.dim(rows, 0), largest=0)[1]
    fresh = b.pad(b.Unsqueeze(added, axes=[1]), b.ints(0, 0), b.ints(0, b.Sub(b.dim(indices, 1), 1)))
    all_values = b.Concat(values, b.Expand(default, b.dim(added, 0)), axis=0)
    moved_to = b.Slice(invert_permutation(b, order), [0], b.dim(values, 0))
    return [b.Gather(b.Concat(indices, fresh, axis=0), order), b.Gather(all_values, order), is_empty, moved_to]


@converts("SparseTensorDenseMatMul", widens=True)
def sparse_product(
    b: TfBuilder,
    indices: ir.Value,
    values: ir.Value,
    shape: ir.Value,
    dense: ir.Value,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
) -> ir.Value:
    rows, columns = (b.Gather(indices, np.int64(side ^ adjoint_a), axis=1) for side in (0, 1))
    terms = b.Mul(b.Gather(b.transpose(dense, [1, 0]) if adjoint_b else dense, columns), b.Unsqueeze(values, axes=[1]))
    return segments(b, terms, rows, b.Gather(shape, [int(adjoint_a)]), "add", 0)


def _rows_of(b: TfBuilder, splits: ir.Value) -> ir.Value:
    """The row of each value, from the places where rows begin."""
    marks = segment_sizes(b, b.Slice(splits, [1], [END]), b.Gather(splits, [-1]))
    return b.CumSum(marks, np.int64(0))


def _ragged_indices(b: TfBuilder, count: ir.Value, levels: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
    """The index of each value in the dense tensor, and its shape. Each level has the row of each of its items."""
    indices, shape = b.Unsqueeze(b.count_to(count), axes=[1]), [count]
    for rows in levels:
        starts = b.CumSum(segment_sizes(b, rows, b.dim(indices, 0)), np.int64(0), exclusive=1)
        places = b.Sub(b.count_to(b.dim(rows, 0)), b.Gather(starts, rows))
        indices = b.Concat(b.Gather(indices, rows), b.Unsqueeze(places, axes=[1]), axis=1)
        shape.append(count_of(b, places))
    return indices, b.ints(*shape)


def _from_splits(b: TfBuilder, splits: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
    return _ragged_indices(b, b.Sub(b.dim(splits[0], 0), 1), [_rows_of(b, b.vector(each)) for each in splits])


@converts("RaggedTensorToSparse")
def ragged_to_sparse(b: TfBuilder, splits: list[ir.Value], values: ir.Value) -> list[ir.Value]:
    if b.rank(values) != 1:
        b.refuse("its values must be a vector.")
    indices, shape = _from_splits(b, splits)
    return [indices, values, shape]


@converts("RaggedTensorToTensor")
def ragged_to_dense(
    b: TfBuilder,
    wanted: ir.Value,
    values: ir.Value,
    default: ir.Value,
    parts: list[ir.Value],
    *,
    row_partition_types: list[str],
) -> ir.Value:
    if set(row_partition_types) == {"ROW_SPLITS"}:
        indices, shape = _from_splits(b, parts)
    elif row_partition_types[0] == "FIRST_DIM_SIZE" and set(row_partition_types[1:]) == {"VALUE_ROWIDS"}:
        indices, shape = _ragged_indices(b, b.vector(parts[0]), [b.vector(rows) for rows in parts[1:]])
    else:
        b.refuse("its levels must all be row splits, or all row ids.")
    shape = b.ints(shape, b.sizes(values, range(1, b.rank(values))))
    wanted = shape if not b.rank(wanted) else b.Where(b.Less(b.vector(wanted), 0), shape, b.vector(wanted))
    dense = scatter_nd(b, _shaped(b, b.Expand(default, b.Max(shape, wanted)), shape), indices, values, "Update")
    return b.Slice(dense, b.Mul(wanted, 0), wanted)


@converts("RaggedRange")
def ragged_range(b: TfBuilder, starts: ir.Value, limits: ir.Value, steps: ir.Value) -> list[ir.Value]:
    spans = b.reshape(b.Add(b.Sub(limits, starts), b.Mul(steps, 0)), -1)
    if b.is_float(starts):
        lengths = b.cast(b.Ceil(b.Div(spans, steps)), INT64)
    else:
        lengths = b.cast(b.Div(b.Sub(b.Add(spans, steps), b.Sign(steps)), steps), INT64)
    splits = b.CumSum(b.Concat([0], b.Max(lengths, 0), axis=0), np.int64(0))
    rows = _rows_of(b, splits)
    places = b.cast(b.Sub(b.count_to(b.dim(rows, 0)), b.Gather(splits, rows)), b.dtype(starts))
    starts, steps = (b.Gather(b.Expand(each, b.sizes(spans)), rows) for each in (starts, steps))
    return [splits, b.Add(starts, b.Mul(places, steps))]


@converts("DenseToDenseSetOperation", widens=True)
def combine_sets(b: TfBuilder, x: ir.Value, y: ir.Value, *, set_operation: str) -> list[ir.Value]:
    if b.rank(x) != 2 or not b.dtype(x).is_integer():
        b.refuse("it is converted only for matrices of integers.")
    both = b.Concat(x, y, axis=1)
    ordered = b.outputs("TopK", 2, both, b.dim(both, 1), largest=0)[0]

    def matches(rows: ir.Value) -> ir.Value:
        return b.Equal(b.Unsqueeze(ordered, axes=[2]), b.Unsqueeze(rows, axes=[1]))

    in_x, in_y = (b.Greater(b.ReduceSum(b.cast(matches(rows), INT64), axes=[2], keepdims=0), 0) for rows in (x, y))
    is_first = b.Equal(b.ArgMax(b.cast(matches(ordered), INT32), axis=2, keepdims=0), b.count_to(b.dim(both, 1)))
    wanted = {"a-b": b.Not(in_y), "b-a": b.Not(in_x), "intersection": b.And(in_x, in_y), "union": is_first}
    return to_sparse(b, ordered, b.And(is_first, wanted[set_operation]))


@converts("RaggedBincount")
def ragged_bincount(
    b: TfBuilder, splits: ir.Value, x: ir.Value, size: ir.Value, weights: ir.Value, *, binary_output: bool
) -> ir.Value:
    shape = b.ints(b.Sub(b.dim(splits, 0), 1), b.vector(size))
    return bincount_rows(b, x, _rows_of(b, splits), shape, weights, binary_output)


@converts("SparseReorder")
def reorder(b: TfBuilder, indices: ir.Value, values: ir.Value, shape: ir.Value) -> list[ir.Value]:
    places = b.Gather(b.CumSum(b.Mul(indices, strides_of(b, shape)), np.int64(1)), np.int64(-1), axis=1)
    order = b.outputs("TopK", 2, places, b.dim(places, 0), largest=0)[1]
    return [b.Gather(indices, order), b.Gather(values, order)]
