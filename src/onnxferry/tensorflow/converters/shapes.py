"""Ops that read shapes, or that give the same elements another shape or order."""

from typing import Any

from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.reduction import held_axis
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import (
    MOST_BROADCAST_AXES,
    all_known,
    ceiling,
    larger,
    positive,
    product,
    reshape,
    shaped,
    size_of,
    tiled_to,
    vector,
)
from onnxferry.tensorflow.tensors import Computed, Order, TensorOperand, TfConstant
from onnxferry.tensorflow.types import UnconvertibleError


def known_sizes(tensor: TensorOperand) -> list[int | None] | None:
    """What is known of the elements of a vector of sizes. None if not even their number is."""
    found = tensor.array() if tensor.known is None else tensor.known
    if found is None:
        return None if tensor.count is None else [None] * tensor.count
    return [None if size is None else int(size) for size in found.ravel()]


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
    x, wanted, copies = n.tensor(0), known_sizes(n.tensor(1)), not n.attr("allowzero")
    target = n[1]
    if copies and (wanted is None or 0 in wanted or None in wanted):
        count = tf.size(target)
        target = tf.where(target == 0, tf.pad(tf.shape(x.get(), tf.int64), [[0, count]])[:count], target)
    y = tf.reshape(x.get(), target)
    if wanted is None:
        return y
    old = list(x.shape or ())
    copied = [axis for axis, size in enumerate(wanted) if copies and size == 0]
    new = [(old[axis] if axis < len(old) else None) if axis in copied else size for axis, size in enumerate(wanted)]
    if -1 in wanted:
        have = [size for axis, size in enumerate(old) if axis not in copied]
        rest = [size for axis, size in enumerate(wanted) if axis not in copied and size != -1]
        follows = x.shape is not None and all([*have, *rest])
        new[wanted.index(-1)] = product(have) // product(rest) if follows else None
    return shaped(y, new)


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
        raise UnconvertibleError(f"perm={axes} is no order of the input's axes.")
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
    lengths = n.ints(1, count)
    if not lengths:
        total = size_of(held, axis)
        each = ceiling(total, count)
        lengths = [larger(total - place * each, 0) - larger(total - (place + 1) * each, 0) for place in range(count)]
    parts = tf.split(held, vector(lengths), axis, count)
    if x.shape is not None and not all_known(lengths):
        for part, length in zip(parts, lengths, strict=True):
            shaped(part, [length if other == axis else size for other, size in enumerate(held.shape)])
    return tuple(Computed(part, x.order) for part in parts)


@converter("Expand")
def expand(n: Call) -> TfTensor:
    x, wanted, target = n[0], known_sizes(n.tensor(1)), tf.reshape(n[1], [-1])
    expanded = tiled_to if max(len(wanted or ()), x.shape.rank or 0) > MOST_BROADCAST_AXES else tf.broadcast_to
    y = expanded(x, tf.broadcast_dynamic_shape(tf.shape(x, tf.int64), target))
    if wanted is None or x.shape.rank is None:
        return y
    rank = max(len(wanted), x.shape.rank)
    pairs = zip([1] * (rank - x.shape.rank) + x.shape.as_list(), [1] * (rank - len(wanted)) + wanted, strict=True)
    return shaped(y, [new if old == 1 or (old is None and new != 1) else old for old, new in pairs])


@converter("Tile")
def tile(n: Call) -> TfTensor:
    x, repeats = n[0], known_sizes(n.tensor(1))
    if x.dtype == tf.uint16:
        # The one type that the kernel leaves out.
        return tf.bitcast(tf.tile(tf.bitcast(x, tf.int16), n[1]), tf.uint16)
    y = tf.tile(x, n[1])
    if repeats is None or x.shape.rank is None:
        return y
    return shaped(y, [None if None in pair else product(pair) for pair in zip(x.shape, repeats, strict=True)])


@converter("DepthToSpace")
def depth_to_space(n: Call) -> TensorOperand:
    x, block = n.ranked(0, 4), n.attr("blocksize")
    batch, depth, height, width = x.sizes()
    depth //= block * block
    parts, axes = [block, block, depth], [0, 1, 3, 2, 4, 5]
    if n.choice("mode", "DCR", "CRD") == "CRD":
        parts, axes = [depth, block, block], [0, 1, 4, 2, 5, 3]
    if n.image_order(4, x.dtype) is None:
        blocks = tf.transpose(reshape(x.get(), [batch, *parts, height, width]), _channels_first(axes))
        return Computed(reshape(blocks, [batch, depth, height * block, width * block]))
    blocks = tf.transpose(reshape(x.get((0, 2, 3, 1)), [batch, height, width, *parts]), axes)
    return Computed(reshape(blocks, [batch, height * block, width * block, depth]), (0, 2, 3, 1))


def _channels_first(axes: list[int]) -> list[int]:
    """The same rearrangement, from and to tensors whose channels come before their rows."""
    moved = [(0, 4, 5, 1, 2, 3)[axis] for axis in axes]
    return [moved[0], moved[5], *moved[1:5]]


@converter("SpaceToDepth")
def space_to_depth(n: Call) -> TfTensor:
    x, block = n.ranked(0, 4), n.attr("blocksize")
    batch, depth, height, width = x.sizes()
    height, width = height // block, width // block
    axes = [0, 3, 5, 1, 2, 4] if n.choice("mode", "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    blocks = tf.transpose(reshape(x.get(), [batch, depth, height, block, width, block]), axes)
    return reshape(blocks, [batch, depth * block * block, height, width])
