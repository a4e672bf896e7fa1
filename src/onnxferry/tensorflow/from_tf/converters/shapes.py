"""Ops that make tensors, or give their elements another shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.tensorflow.from_tf.builder import INT64, TfBuilder
from onnxferry.tensorflow.from_tf.registry import converts


@converts("Shape", linear=True)
def shape(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.sizes(x)


@converts("ShapeN")
def shapes(b: TfBuilder, tensors: list[ir.Value]) -> list[ir.Value]:
    return [b.sizes(x) for x in tensors]


@converts("Size", linear=True)
def size(b: TfBuilder, x: ir.Value) -> ir.Value:
    known = b.known(b.sizes(x))
    return b.Size(x) if known is None else b.constant(known.prod())


@converts("Rank", linear=True)
def rank(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.Size(b.Shape(x)) if x.shape is None else b.constant(b.rank(x))


@converts("EnsureShape", linear=True)
def ensure_shape(b: TfBuilder, x: ir.Value, *, shape: Any) -> ir.Value:
    # The new node can have the shape that TensorFlow vouches for.
    return b.Identity(x)


@converts("BroadcastArgs")
def broadcast_shapes(b: TfBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    length = b.Max(b.dim(first, 0), b.dim(second, 0))
    first, second = (b.pad(x, b.Sub(length, b.dim(x, 0)), b.ints(0), b.constant(1, x.dtype)) for x in (first, second))
    return b.Where(b.Equal(first, 1), second, first)


@converts("Reshape", linear=True)
def reshape(b: TfBuilder, x: ir.Value, sizes: ir.Value) -> ir.Value:
    return b.reshape(x, b.vector(sizes))


@converts("ExpandDims", linear=True)
def expand_dims(b: TfBuilder, x: ir.Value, axis: ir.Value) -> ir.Value:
    return b.Unsqueeze(x, b.vector(axis))


@converts("Squeeze", linear=True)
def squeeze(b: TfBuilder, x: ir.Value, *, squeeze_dims: list[int]) -> ir.Value:
    return b.Squeeze(x, axes=squeeze_dims or None)


@converts("Transpose", linear=True)
def transpose(b: TfBuilder, x: ir.Value, perm: ir.Value) -> ir.Value:
    axes = b.fixed(perm, "permutation")
    return b.transpose(x, [axis % len(axes) for axis in axes])


@converts("ConcatV2", linear=True)
def concatenate(b: TfBuilder, parts: list[ir.Value], axis: ir.Value) -> ir.Value:
    along = b.fixed(axis, "axis")
    if any("channels_first" in part.meta for part in parts) and all(part.shape is not None for part in parts):
        count = b.rank(parts[0])
        moved = [0, *range(2, count), 1][along]
        return b.channels_last(b.Concat(*map(b.channels_first, parts), axis=moved))
    return b.Concat(*parts, axis=along)


@converts("Concat", linear=True)
def concatenate_v1(b: TfBuilder, axis: ir.Value, parts: list[ir.Value]) -> ir.Value:
    return concatenate(b, parts, axis)


@converts("Pack", linear=True)
def stack(b: TfBuilder, parts: list[ir.Value], *, axis: int) -> ir.Value:
    return b.Concat(*(b.reshape(x, 1) if b.shape(x) == [] else b.Unsqueeze(x, axes=[axis]) for x in parts), axis=axis)


@converts("Unpack", linear=True)
def unstack(b: TfBuilder, x: ir.Value, *, axis: int) -> list[ir.Value]:
    return [b.gather(x, np.int64(at), axis) for at in range(len(b.source.outputs))]


@converts("Split", linear=True)
def split(b: TfBuilder, axis: ir.Value, x: ir.Value) -> Sequence[ir.Value]:
    return b.split(x, len(b.source.outputs), b.fixed(axis, "axis"))


@converts("SplitV", linear=True)
def split_by_sizes(b: TfBuilder, x: ir.Value, sizes: ir.Value, axis: ir.Value) -> Sequence[ir.Value]:
    along, sizes = b.fixed(axis, "axis"), b.vector(sizes)
    if (known := b.known(sizes)) is None or -1 in known:
        rest = b.Sub(b.dim(x, along), b.ReduceSum(b.Max(sizes, 0)))
        sizes = b.Where(b.Less(sizes, 0), rest, sizes)
    return b.outputs("Split", len(b.source.outputs), x, sizes, axis=along)


@converts("Tile", linear=True)
def tile(b: TfBuilder, x: ir.Value, repeats: ir.Value) -> ir.Value:
    return x if b.shape(x) == [] else b.Tile(b.widened(x), b.vector(repeats))


@converts("BroadcastTo", linear=True)
def broadcast(b: TfBuilder, x: ir.Value, sizes: ir.Value) -> ir.Value:
    return b.Expand(x, b.vector(sizes))


@converts("Fill", linear=True)
def fill(b: TfBuilder, sizes: ir.Value, filler: ir.Value) -> ir.Value:
    return b.Expand(filler, b.vector(sizes))


@converts("ZerosLike", linear=True)
def zeros_like(b: TfBuilder, x: ir.Value) -> ir.Value:
    if not isinstance(x, ir.Value):
        b.refuse("it is converted only for tensors.")
    return b.Expand(b.zero(b.dtype(x)), b.sizes(x))


@converts("OnesLike")
def ones_like(b: TfBuilder, x: ir.Value) -> ir.Value:
    return b.full(b.sizes(x), 1, b.dtype(x))


@converts("Range", widens=True)
def arange(b: TfBuilder, start: ir.Value, limit: ir.Value, step: ir.Value) -> ir.Value:
    if not b.is_float(start):
        return b.Range(start, limit, step)
    # ONNX Runtime adds the step again and again, so that its errors grow.
    start, limit, step = map(b.precise, (start, limit, step))
    count = b.cast(b.Ceil(b.Abs(b.Div(b.Sub(limit, start), step))), INT64)
    return b.Add(start, b.Mul(b.cast(b.count_to(count), b.dtype(start)), step))


@converts("LinSpace", widens=True)
def linspace(b: TfBuilder, start: ir.Value, stop: ir.Value, count: ir.Value) -> ir.Value:
    steps = b.cast(b.count_to(b.cast(count, INT64)), b.dtype(start))
    return b.Add(start, b.Mul(steps, b.Div(b.Sub(stop, start), b.cast(b.Max(b.Sub(count, 1), 1), b.dtype(start)))))


def pad_sides(b: TfBuilder, paddings: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The two columns of TensorFlow's table of paddings."""
    paddings = b.cast(paddings, INT64)
    return b.Gather(paddings, np.int64(0), axis=1), b.Gather(paddings, np.int64(1), axis=1)


@converts("Pad PadV2", linear=True)
def pad(b: TfBuilder, x: ir.Value, paddings: ir.Value, filler: ir.Value | None = None) -> ir.Value:
    before, after = pad_sides(b, paddings)
    if "channels_first" not in x.meta:
        return b.pad(x, before, after, filler)
    order = [0, -1, *range(1, b.rank(x) - 1)]
    return b.channels_last(b.pad(b.channels_first(x), b.Gather(before, order), b.Gather(after, order), filler))


@converts("MirrorPad", linear=True)
def mirror_pad(b: TfBuilder, x: ir.Value, paddings: ir.Value, *, mode: str) -> ir.Value:
    before, after = pad_sides(b, paddings)
    if mode == "REFLECT" and b.is_float(x):
        return b.Pad(b.widened(x), b.ints(before, after), mode="reflect")
    edge, known = int(mode == "SYMMETRIC"), b.known(paddings)
    for axis in range(b.rank(x)):
        if known is None or known[axis].any():
            length, first = b.dim(x, axis), b.Gather(before, [axis])
            places = b.Sub(b.count_to(b.Add(b.Add(first, length), b.Gather(after, [axis]))), first)
            places = b.Max(places, b.Sub(-edge, places))
            x = b.gather(x, b.Min(places, b.Sub(b.Add(b.Mul(length, 2), edge - 2), places)), axis)
    return x


@converts("SpaceToDepth DepthToSpace")
def move_blocks(b: TfBuilder, x: ir.Value, *, block_size: int, data_format: str) -> ir.Value:
    if data_format not in ("NHWC", "NCHW"):
        b.refuse(f"the format {data_format} is not converted.")
    x = b.move_axis(x, 1, -1) if data_format == "NCHW" else x
    n, h, w, c = (b.dim(x, axis) for axis in range(4))
    blocks: tuple[int | ir.Value, ...]
    if b.source.type == "SpaceToDepth":
        h, w = b.Div(h, block_size), b.Div(w, block_size)
        blocks, sizes = (n, h, block_size, w, block_size, c), (n, h, w, b.Mul(c, block_size**2))
    else:
        c = b.Div(c, block_size**2)
        blocks, sizes = (n, h, w, block_size, block_size, c), (n, b.Mul(h, block_size), b.Mul(w, block_size), c)
    result = b.reshape(b.transpose(b.reshape(x, *blocks), [0, 1, 3, 2, 4, 5]), *sizes)
    return b.channels_first(result) if data_format == "NCHW" else result


@converts("SpaceToBatchND")
def space_to_batch(b: TfBuilder, x: ir.Value, block_shape: ir.Value, paddings: ir.Value) -> ir.Value:
    blocks = b.fixed(block_shape, "block shape")
    count, rest = len(blocks), range(len(blocks) + 1, b.rank(x))
    before, after = (b.ints(0, side, *[0] * len(rest)) for side in pad_sides(b, paddings))
    padded = pad(b, x, b.transpose(b.reshape(b.ints(before, after), 2, b.rank(x)), [1, 0]))
    padded.shape = padded.shape or ir.Shape([None] * b.rank(x))
    outer = [b.Div(b.dim(padded, axis + 1), block) for axis, block in enumerate(blocks)]
    pairs = [size for pair in zip(outer, blocks, strict=True) for size in pair]
    cut = b.reshape(padded, b.dim(x, 0), *pairs, b.sizes(x, rest))
    perm = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *(axis + count for axis in rest)]
    result = b.reshape(b.transpose(cut, perm), b.Mul(b.dim(x, 0), int(np.prod(blocks))), *outer, b.sizes(x, rest))
    # With a convolution and BatchToSpaceND after it, this is how TensorFlow dilates.
    result.meta["in_space"] = padded, blocks
    return result


@converts("BatchToSpaceND")
def batch_to_space(b: TfBuilder, x: ir.Value, block_shape: ir.Value, crops: ir.Value) -> ir.Value:
    blocks = b.fixed(block_shape, "block shape")
    count, rest = len(blocks), range(len(blocks) + 1, b.rank(x))
    space = list(range(1, count + 1))
    whole, its_blocks = x.meta.get("in_space", (None, None))
    if its_blocks != blocks:
        batch = b.Div(b.dim(x, 0), int(np.prod(blocks)))
        cut = b.reshape(x, *blocks, batch, b.sizes(x, range(1, b.rank(x))))
        perm = [count, *(at for axis in range(count) for at in (count + 1 + axis, axis)), *(at + count for at in rest)]
        whole = b.reshape(b.transpose(cut, perm), batch, b.Mul(b.sizes(x, space), blocks), b.sizes(x, rest))
    if (known := b.known(crops)) is not None and not known.any():
        return whole  # type: ignore[no-any-return]
    before, after = pad_sides(b, crops)
    ends = b.Sub(b.sizes(whole, space), after)
    if "channels_first" in whole.meta:
        return b.channels_last(b.Slice(b.channels_first(whole), before, ends, [axis + 1 for axis in space]))
    return b.Slice(whole, before, ends, space)
