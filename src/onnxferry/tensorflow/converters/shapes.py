"""Ops that read shapes, or that give the same elements another shape or order."""

from typing import Any

from onnxferry.errors import UnsupportedError
from onnxferry.graph.op_attributes import block_move, split_lengths
from onnxferry.tensorflow.call import Call, known_contents
from onnxferry.tensorflow.converters.reduction import held_axis
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import (
    MOST_BROADCAST_AXES,
    all_known,
    positive,
    product,
    reshape,
    shaped,
    size_of,
    tiled_to,
    vector,
)
from onnxferry.tensorflow.tensors import Computed, Order, TensorOperand, TfConstant, channels_last


@converter("Shape")
def shape(n: Call) -> TensorOperand:
    x, part = n.tensor(0), slice(n.attr("start"), n.attr("end"))
    if x.shape is None:
        return Computed(tf.shape(x.get(), tf.int64)[part])
    return Computed(vector(x.sizes()[part]))


@converter("Size")
def size(n: Call) -> Any:
    x = n.tensor(0)
    return tf.size(x.get(x.order), tf.int64) if x.count is None else n.constant(x.count)


@converter("Reshape")
def reshape_to(n: Call) -> TfTensor:
    x, target, wanted = n.tensor(0), n[1], known_contents(n.tensor(1))
    if not n.attr("allowzero") and (wanted is None or not all(wanted.flat)):
        count = tf.size(target)
        target = tf.where(target == 0, tf.pad(tf.shape(x.get(), tf.int64), [[0, count]])[:count], target)
    return n.shaped(tf.reshape(x.get(), target))


@converter("Flatten")
def flatten(n: Call) -> TfTensor:
    x, axis = n.tensor(0), n.attr("axis")
    if x.shape is None:
        found = tf.shape(x.get(), tf.int64)
        return reshape(x.get(), [tf.reduce_prod(found[:axis]), tf.reduce_prod(found[axis:])])
    return reshape(x.get(), [product(x.sizes()[:axis]), product(x.sizes()[axis:])])


@converter("Squeeze")
def squeeze(n: Call) -> TfTensor:
    x = n[0]
    if not n.has(1) or n.tensor(1).count == 0:
        return tf.squeeze(x)
    if n.const(1) is not None:
        return tf.squeeze(x, n.ints(1))
    found = tf.shape(x, tf.int64)
    y = tf.reshape(x, tf.boolean_mask(found, ~_marked(n[1], tf.size(found, tf.int64))))
    count = n.tensor(1).count
    return y if x.shape.rank is None or count is None else shaped(y, [None] * (x.shape.rank - count))


@converter("Unsqueeze")
def unsqueeze(n: Call) -> TfTensor:
    x, count = n[0], n.tensor(1).count
    if n.const(1) is not None and (x.shape.rank is not None or count == 1):
        axes = n.ints(1)
        for axis in axes if x.shape.rank is None else sorted(positive(a, x.shape.rank + len(axes)) for a in axes):
            x = tf.expand_dims(x, axis)
        return x
    found = tf.shape(x, tf.int64)
    rank = tf.size(found, tf.int64) + tf.size(n[1], tf.int64)
    y = tf.reshape(x, tf.tensor_scatter_nd_update(tf.ones([rank], tf.int64), tf.where(~_marked(n[1], rank)), found))
    return y if x.shape.rank is None or count is None else shaped(y, [None] * (x.shape.rank + count))


def _marked(axes: TfTensor, rank: TfTensor) -> TfTensor:
    return tf.reduce_any(tf.range(rank)[:, None] == tf.reshape(axes, [-1]) % rank, 1)


@converter("Transpose")
def transpose(n: Call) -> TensorOperand:
    x, axes = n.tensor(0), n.attr("perm")
    if axes is None:
        return Computed(tf.transpose(x.get())) if x.shape is None else x.transposed(range(x.rank)[::-1])
    if sorted(axes) != list(range(n.ranked(0, len(axes)).rank)):
        raise UnsupportedError(f"perm={axes} is no order of the input's axes.")
    return n.ranked(0, len(axes)).transposed(axes)


@converter("Concat")
def concat(n: Call) -> TensorOperand:
    parts = n.tensors()
    lead = next((part for part in parts if part.order), None)
    if lead is None:
        return Computed(tf.concat([part.get() for part in parts], n.attr("axis")))
    parts = [n.ranked(place, lead.rank) for place in range(len(parts))]

    def transposes(order: Order) -> int:
        moved = sum(part.is_transposed_for(order) for part in parts if not isinstance(part, TfConstant))
        return moved + (order is not None and n.node.outputs[0].is_graph_output())

    # A new token must not make a whole cache take its order.
    order = min([lead.order, None, *(part.order for part in parts)], key=transposes)
    axis = positive(n.attr("axis"), lead.rank)
    return Computed(tf.concat([part.get(order) for part in parts], order.index(axis) if order else axis), order)


@converter("Split")
def split(n: Call) -> tuple[TensorOperand, ...]:
    x, count = n.tensor(0), len(n.node.outputs)
    held, axis = x.get(x.order), held_axis(x, n.attr("axis"))
    lengths = n.ints(1, count) or split_lengths(size_of(held, axis), count)
    parts = tf.split(held, vector(lengths), axis, count)
    if x.shape is not None and not all_known(lengths):
        for part, length in zip(parts, lengths, strict=True):
            shaped(part, [length if other == axis else size for other, size in enumerate(held.shape)])
    return tuple(Computed(part, x.order) for part in parts)


@converter("Expand")
def expand(n: Call) -> TfTensor:
    x, target = n[0], tf.reshape(n[1], [-1])
    expanded = tiled_to if max(n.tensor(1).count or 0, x.shape.rank or 0) > MOST_BROADCAST_AXES else tf.broadcast_to
    return n.shaped(expanded(x, tf.broadcast_dynamic_shape(tf.shape(x, tf.int64), target)))


@converter("Tile")
def tile(n: Call) -> TfTensor:
    x = n[0]
    if x.dtype == tf.uint16:
        # The one type that the kernel leaves out.
        return tf.bitcast(tf.tile(tf.bitcast(x, tf.int16), n[1]), tf.uint16)
    return n.shaped(tf.tile(x, n[1]))


@converter("DepthToSpace SpaceToDepth")
def move_blocks(n: Call) -> TensorOperand:
    x = n.ranked(0, 4)
    parts, order, result = block_move(n.node.op_type, n.attr, x.sizes())
    if n.node.op_type == "SpaceToDepth" or (last := n.image_order(4, x.dtype)) is None:
        return Computed(reshape(tf.transpose(reshape(x.get(), parts), order), result))
    # The three axes that the channels are cut into stay last, and so does the one that is left of them.
    held = 0, 4, 5, 1, 2, 3
    blocks = reshape(x.get(last), [parts[axis] for axis in held])
    moved = tf.transpose(blocks, [held.index(order[axis]) for axis in channels_last(6)])
    return Computed(reshape(moved, [result[axis] for axis in last]), last)
