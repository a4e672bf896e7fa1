"""Fixes what the user pins: the size of a named dimension, or the length of a sequence input."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxferry.analysis.symbolic import Expr
from onnxferry.analysis.types import TypeAndShape, dims, without_symbols
from onnxferry.errors import InputError, counted
from onnxferry.graph.editing import put_first
from onnxferry.graph.labels import label
from onnxferry.proof.sizes import checked_size, require_sized
from onnxferry.rewrites.context import RewriteContext

LONGEST_SEQUENCE = 10_000


def sort_pins(model: ir.Model, pins: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    """The sizes of dimensions, and the lengths of sequences."""
    sequences = [str(value.name) for value in model.graph.inputs if isinstance(value.type, ir.SequenceType)]
    require_sized(model.graph.inputs, pins)
    pins = {name: checked_size(name, size) for name, size in pins.items()}
    lengths = {
        name: checked_size(name, size, most=LONGEST_SEQUENCE) for name, size in pins.items() if name in sequences
    }
    return {name: size for name, size in pins.items() if name not in lengths}, lengths


def pin_dimensions(context: RewriteContext, sizes: Mapping[str, int]) -> None:
    graph = context.model.graph
    for value in [*graph.inputs, *graph.outputs] if sizes else ():
        if (shape := dims(value)) is not None:
            pinned = tuple(sizes.get(str(size), size) if isinstance(size, Expr) else size for size in shape)
            TypeAndShape(value.type, pinned).apply(value)
    context.note("dimensions pinned", (f"{name} to {size}" for name, size in sizes.items()))


def split_sequences(context: RewriteContext, lengths: Mapping[str, int]) -> None:
    for value in [value for value in context.model.graph.inputs if value.name in lengths]:
        _split_input(context, value, lengths[str(value.name)])


def _split_input(context: RewriteContext, value: ir.Value, length: int) -> None:
    """The tensors are named as in an .npz file. They may differ in the sizes that the sequence leaves open."""
    graph, b, kind, shape = context.model.graph, context.builder(), value.type, dims(value)
    assert isinstance(kind, ir.SequenceType)
    names = [f"{value.name}[{place}]" for place in range(length)]
    if taken := [name for name in names if b.fresh_name(name) != name]:
        raise InputError(f"{label(context.model)}: the name {taken[0]!r} is taken, so {value.name!r} cannot be split.")
    fixed = None if shape is None else without_symbols(shape)
    items = [ir.Value(name=n, type=kind.elem_type, shape=None if fixed is None else ir.Shape(fixed)) for n in names]
    whole = b.SequenceConstruct(*items) if items else b.SequenceEmpty(dtype=int(kind.dtype or ir.DataType.FLOAT))
    place = graph.inputs.index(value)
    value.replace_all_uses_with(whole, replace_graph_outputs=True)
    graph.inputs.pop(place)
    for item in reversed(items):
        graph.inputs.insert(place, item)
    whole.name, whole.type, whole.shape = value.name, kind, value.shape
    put_first(graph, b.nodes)
    first = f": {names[0]} and so on" if length > 1 else ""
    context.changes.append(f"the sequence input {value.name} is now {counted(length, 'tensor')}{first}")
