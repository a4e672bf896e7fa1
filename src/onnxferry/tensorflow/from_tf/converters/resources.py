"""Variables and lookup tables."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.builder import Builder
from onnxferry.tensorflow.from_tf.builder import INT64, STRING, TfBuilder
from onnxferry.tensorflow.from_tf.converters.indexing import gather, gather_nd
from onnxferry.tensorflow.from_tf.converters.scatters import scatter_nd
from onnxferry.tensorflow.from_tf.registry import converts
from onnxferry.tensorflow.from_tf.values import Resource
from onnxferry.tensorflow.library import cause_of, tf


def _saved(b: TfBuilder, variable: Resource, dtype: Any) -> Array:
    try:
        return np.asarray(
            tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=dtype).numpy(), dtype.as_numpy_dtype
        )
    except tf.errors.OpError as error:
        b.refuse(f"the variable {variable.name} has no value: {cause_of(error)}")


@converts("ReadVariableOp")
def read(b: TfBuilder, variable: Resource, *, dtype: Any) -> Any:
    if variable in b.state:
        return b.state[variable]
    if variable not in b.weights:
        b.weights[variable] = b.from_array(_saved(b, variable, dtype))
    return b.weights[variable]


def _real(b: TfBuilder, variable: Resource, dtype: Any) -> ir.Value:
    if dtype.is_complex:
        b.refuse("it is not converted for a complex variable.")
    return read(b, variable, dtype=dtype)  # type: ignore[no-any-return]


def _write(b: TfBuilder, variable: Resource, value: ir.Value, dtype: Any) -> list[ir.Value]:
    old = _real(b, variable, dtype)
    if variable not in b.assigned:
        b.assigned[variable] = _saved(b, variable, dtype)
    if (
        not b.source.inputs[-1].shape.is_compatible_with(b.assigned[variable].shape)
        and b.source.type == "AssignVariableOp"
    ):
        b.refuse(f"it changes the shape of the variable {variable.name}.")
    # Otherwise the conversion starts again, with the variable as an input.
    if variable in b.state:
        b.state[variable] = b.Identity(b.cast(value, b.dtype(old)))
        b.state[variable].shape = old.shape
    return []


@converts("AssignVariableOp")
def assign(b: TfBuilder, variable: Resource, value: ir.Value, *, dtype: Any) -> list[ir.Value]:
    return _write(b, variable, value, dtype)


@converts("AssignAddVariableOp AssignSubVariableOp", widens=True)
def add_to(b: TfBuilder, variable: Resource, change: ir.Value, *, dtype: Any) -> list[ir.Value]:
    old = b.widened(_real(b, variable, dtype))
    return _write(b, variable, b.op("Add" if "Add" in b.source.type else "Sub", old, change), dtype)


@converts(
    " ".join(f"ResourceScatter{nd}{kind}" for nd in ("", "Nd") for kind in ("Update", "Add", "Sub", "Max", "Min"))
)
def scatter_into(
    b: TfBuilder, variable: Resource, indices: ir.Value, updates: ir.Value, *, use_locking: bool = True
) -> list[ir.Value]:
    dtype, kind = b.source.inputs[2].dtype, b.source.type.removeprefix("ResourceScatter")
    old = _real(b, variable, dtype)
    if not kind.startswith("Nd"):
        updates = b.Expand(updates, b.ints(b.sizes(indices), b.sizes(old, range(1, b.rank(old)))))
        indices = b.Unsqueeze(b.vector(indices), axes=[1])
    return _write(b, variable, scatter_nd(b, old, indices, updates, kind.removeprefix("Nd")), dtype)


@converts("ResourceGather")
def gather_rows(b: TfBuilder, variable: Resource, indices: ir.Value, *, batch_dims: int, dtype: Any) -> ir.Value:
    return gather(b, _real(b, variable, dtype), indices, b.constant(batch_dims), batch_dims=batch_dims)


@converts("ResourceGatherNd")
def gather_elements(b: TfBuilder, variable: Resource, indices: ir.Value, *, dtype: Any) -> ir.Value:
    return gather_nd(b, _real(b, variable, dtype), indices)


@converts("VariableV2")
def read_reference(b: TfBuilder, *, shape: Any, dtype: Any, container: str, shared_name: str) -> Any:
    """A variable of TensorFlow 1. It can only be read inside a graph."""

    def fetch() -> Any:
        return tf.identity(
            tf.raw_ops.VariableV2(shape=shape, dtype=dtype, container=container, shared_name=shared_name)
        )

    try:
        return b.from_array(np.asarray(tf.compat.v1.wrap_function(fetch, [])().numpy(), dtype.as_numpy_dtype))
    except tf.errors.OpError as error:
        b.refuse(f"the variable has no value: {cause_of(error)}")


@converts("VarIsInitializedOp")
def has_value(b: TfBuilder, variable: Resource) -> ir.Value:
    return b.constant(tf.raw_ops.VarIsInitializedOp(resource=variable.handle).numpy())


@converts("VariableShape")
def shape(b: TfBuilder, variable: Resource) -> ir.Value:
    return b.constant(tf.raw_ops.VariableShape(input=variable.handle, out_type=tf.int64).numpy())


@converts("LookupTableSizeV2")
def table_size(b: TfBuilder, table: Resource) -> ir.Value:
    return b.constant(tf.raw_ops.LookupTableSizeV2(table_handle=table.handle).numpy())


@converts("LookupTableFindV2")
def look_up(b: TfBuilder, table: Resource, x: ir.Value, default: ir.Value) -> ir.Value:
    types = {"Tkeys": b.source.inputs[1].dtype, "Tvalues": b.source.outputs[0].dtype}
    try:
        keys, values = (each.numpy() for each in tf.raw_ops.LookupTableExportV2(table_handle=table.handle, **types))
    except tf.errors.OpError as error:
        b.refuse(f"its table cannot be read: {cause_of(error)}")
    if keys.ndim != 1 or values.ndim != 1:
        b.refuse("it is converted only for tables of single keys and values.")
    if not keys.size:
        return b.Expand(default, b.sizes(x))
    order = np.argsort(keys)
    rows = _row_of_text(b, x, keys[order]) if x.dtype == STRING else _row_of_number(b, b.cast(x, INT64), keys[order])
    return b.select(b.Less(rows, 0), default, b.Gather(b.constant(values[order]), rows))


def _row_of_text(b: TfBuilder, x: ir.Value, keys: Array) -> ir.Value:
    try:
        texts = [key.decode() for key in keys]
    except UnicodeDecodeError:
        b.refuse("its table has a key that is not UTF-8, which ONNX's strings must be.")
    attributes = {"keys_strings": texts, "values_int64s": list(range(len(texts))), "default_int64": -1}
    (rows,) = Builder.node(b, "LabelEncoder", [x], attributes, domain="ai.onnx.ml").outputs
    rows.type, rows.shape = ir.TensorType(INT64), x.shape
    return rows


def _row_of_number(b: TfBuilder, x: ir.Value, keys: Array) -> ir.Value:
    """A binary search in sorted keys, which needs no op of ai.onnx.ml. -1 for a number that is no key."""
    table, rows = b.constant(keys, INT64), b.full(b.sizes(x), 0, INT64)
    for bit in reversed(range((len(keys) - 1).bit_length())):
        later = b.Min(b.Add(rows, 1 << bit), len(keys) - 1)
        rows = b.Where(b.Less(x, b.Gather(table, later)), rows, later)
    return b.Where(b.Equal(b.Gather(table, rows), x), rows, -1)
