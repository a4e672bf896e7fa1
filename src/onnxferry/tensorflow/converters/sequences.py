"""Sequences and optionals."""

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from onnxferry.errors import UnsupportedError
from onnxferry.graph.op_attributes import sequence_place
from onnxferry.tensorflow import containers
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.containers import (
    Item,
    OptionalValue,
    SequenceValue,
    ValueSpec,
    build_lists,
    element_at,
    kind_of,
)
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import (
    TfSize,
    all_known,
    asserted,
    ceiling,
    count_to,
    from_end,
    positive,
    size_of,
    vector,
)
from onnxferry.tensorflow.tensors import Computed, TensorOperand

# Up to this many, the pieces of a tensor are traced one by one, and keep their own static shapes.
_MOST_LISTED = 64


@converter("SequenceEmpty")
def empty(n: Call) -> SequenceValue:
    return SequenceValue.of(
        [], ValueSpec.declared(ir.TensorType(ir.DataType(n.attr("dtype", ir.DataType.FLOAT))), None)
    )


@converter("SequenceConstruct")
def construct(n: Call) -> SequenceValue:
    return SequenceValue.of(n.tensors(), kind_of(n.tensor(0)))


@converter("SequenceLength")
def length(n: Call) -> Any:
    count = n.sequence(0).length()
    return count if tf.is_tensor(count) else n.constant(count)


def _listed_place(sequence: SequenceValue, position: TfSize, *, inserts: bool = False) -> int | None:
    """None unless both the elements and a valid place are known."""
    if sequence.elements is None or not all_known([position]):
        return None
    return sequence_place(int(position), len(sequence.elements), inserts=inserts)


def _checked(place: TfSize, count: TfSize, last: int) -> TfTensor:
    place = from_end(place, count)
    inside = (place >= 0) & (place <= count + last)
    return asserted(place, inside, "a position lies outside its sequence")


@converter("SequenceAt")
def at(n: Call) -> TensorOperand:
    sequence, place = n.sequence(0), n.scalar(1)
    if sequence.elements is not None and (known := _listed_place(sequence, place)) is not None:
        return sequence.elements[known]
    return sequence.kind.tensor(element_at(sequence.handle(), from_end(place, sequence.length()), sequence.kind.dtype))


@converter("SequenceInsert")
def insert(n: Call) -> SequenceValue:
    sequence, x = n.sequence(0), n.tensor(1)
    count, kind = sequence.length(), sequence.kind.joined(replace(kind_of(x), sequence=True))
    place = n.scalar(2, count)
    if sequence.elements is not None and (known := _listed_place(sequence, place, inserts=True)) is not None:
        return SequenceValue(kind, [*sequence.elements[:known], x, *sequence.elements[known:]])
    grown = containers.append(sequence.handle(), x.get())
    if not n.has(2):
        return SequenceValue(kind, grown)
    place = _checked(place, count, 0)

    def moved(new: TfTensor) -> list[TfTensor]:
        return [element_at(grown, tf.where(new == place, count, new - tf.cast(new > place, tf.int64)), kind.dtype)]

    return SequenceValue(kind, build_lists(count + 1, [kind.dtype], moved)[0])


@converter("SequenceErase")
def erase(n: Call) -> SequenceValue:
    sequence, place = n.sequence(0), n.scalar(1, -1)
    count, kind = sequence.length(), sequence.kind
    if sequence.elements is not None and (known := _listed_place(sequence, place)) is not None:
        return SequenceValue.of([x for other, x in enumerate(sequence.elements) if other != known], kind)
    handle, place = sequence.handle(), _checked(place, count, -1)

    def moved(new: TfTensor) -> list[TfTensor]:
        return [element_at(handle, new + tf.cast(new >= place, tf.int64), kind.dtype)]

    return SequenceValue(kind, build_lists(count - 1, [kind.dtype], moved)[0])


@converter("SplitToSequence")
def split(n: Call) -> SequenceValue:
    x = n.ranked(0)
    held, axis = x.get(), positive(n.attr("axis"), x.rank)
    total, drops = size_of(held, axis), not n.has(1) and not n.attr("keepdims")
    each = n.scalar(1, 1) if not n.has(1) or n.ranked(1).rank == 0 else None
    if each is None:
        lengths = tf.cast(n[1], tf.int64)
        listed = n.ints(1) if n.tensor(1).count is not None else None
    else:
        lengths = tf.minimum(total - count_to(ceiling(total, each)) * each, each)
        listed = [min(each, total - start) for start in range(0, total, each)] if all_known((total, each)) else None
    if listed and len(listed) <= _MOST_LISTED:
        parts = tf.split(held, vector(listed), axis, len(listed))
        return SequenceValue.of(
            [Computed(tf.squeeze(p, [axis]) if drops else p, narrow=x.narrow) for p in parts], kind_of(x)
        )
    starts = tf.cumsum(lengths, exclusive=True)

    def piece(place: TfTensor) -> list[TfTensor]:
        return [tf.gather(held, place if drops else starts[place] + tf.range(lengths[place]), axis=axis)]

    shape = held.shape.as_list()
    shape[axis : axis + 1] = [] if drops else [None if n.has(1) else 1]
    (handle,) = build_lists(tf.size(lengths, tf.int64), [x.dtype], piece)
    return SequenceValue(ValueSpec(x.dtype, tuple(shape), x.narrow, sequence=True), handle)


@converter("ConcatFromSequence")
def concat(n: Call) -> TensorOperand:
    sequence, axis, stacks = n.sequence(0), n.attr("axis"), n.attr("new_axis")
    kind = sequence.kind
    if sequence.elements:
        return Computed(
            (tf.stack if stacks else tf.concat)([x.get() for x in sequence.elements], axis), narrow=kind.narrow
        )
    handle = sequence.handle()

    def turned(place: TfTensor) -> list[TfTensor]:
        x = element_at(handle, place, kind.dtype)
        return [_swapped(tf.expand_dims(x, axis) if stacks else x, axis)]

    rows = build_lists(sequence.length(), [kind.dtype], turned)[0] if stacks or axis else handle
    y = containers.concat_list(rows, kind.dtype)
    y = _swapped(y, axis)
    if kind.shape is not None:
        shape, axis = list(kind.shape), positive(axis, len(kind.shape) + bool(stacks))
        shape[axis : axis + (not stacks)] = [None]
        y = tf.ensure_shape(y, shape)
    return Computed(y, narrow=kind.narrow)


def _swapped(x: TfTensor, axis: int) -> TfTensor:
    """With this axis and the first changed over, at any rank."""
    if not axis:
        return x
    axes, other = tf.range(tf.rank(x)), axis if axis > 0 else axis + tf.rank(x)
    return tf.transpose(x, tf.where(axes == 0, other, tf.where(axes == other, 0, axes)))


@converter("Optional")
def optional(n: Call) -> Item:
    if n.has(0):
        kind = replace(kind_of(n.item(0)), optional=True)
        return containers.unflatten(iter(containers.flatten(n.item(0), kind)), kind)
    if (declared := n.attr("type")) is None:
        raise UnsupportedError("it has neither an input nor a type.")
    kind = replace(ValueSpec.declared(declared.type, None), optional=True, vacant=True)
    payload = containers.empty_list(kind.dtype) if kind.sequence else tf.zeros([0], kind.dtype)
    # Its shape must not be taken for that of the element.
    payload = payload if kind.sequence else tf.raw_ops.PlaceholderWithDefault(input=payload, shape=None)
    return OptionalValue(kind, payload, tf.constant(False))


@converter("OptionalHasElement")
def has_element(n: Call) -> Any:
    item = n.item(0) if n.has(0) else None
    return item.present if isinstance(item, OptionalValue) else n.constant(item is not None, tf.bool)


@converter("OptionalGetElement")
def get_element(n: Call) -> Item:
    item = n.item(0)
    return item.value() if isinstance(item, OptionalValue) else item
