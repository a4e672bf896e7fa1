"""Rotary position embedding."""

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.expressions import END
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import INT64, MICROSOFT, UP_TO_FLOAT, one_of, ramp, same_shape, wide
from onnxferry.ops.builtin.transformer import heads
from onnxferry.ops.definition import Attribute, Example, FormError, Input, Node, Op, Output

_CACHES = [ramp(6, 2), -ramp(6, 2)[::-1]]

ROTARY_EMBEDDING = Op(
    MICROSOFT,
    "RotaryEmbedding",
    doc="""Turns pairs of numbers in each head by angles that depend on the token's position.

    A pair `(x, y)` becomes `(x * cos - y * sin, y * cos + x * sin)`. What lies past `rotary_embedding_dim` in a head
    stays as it is. A cache with more columns than there are pairs is read as ONNX Runtime reads it: as if its
    elements were in rows of one for each pair.
    """,
    inputs=[
        Input("input", "T", "(batch, sequence, hidden) or (batch, heads, sequence, head)."),
        Input("position_ids", "int64", "(batch, sequence), or one number: the position of the first token."),
        Input("cos_cache", "T", "The cosines: (positions, pairs)."),
        Input("sin_cache", "T", "The sines: (positions, pairs)."),
    ],
    outputs=[Output("output", "T", "Shaped as `input`.")],
    types={"T": UP_TO_FLOAT},
    attributes=[
        Attribute(
            "interleaved", int, 0, "If 1, neighbours form a pair; otherwise the first half pairs with the second."
        ),
        Attribute("num_heads", int, 0, "Needed with `rotary_embedding_dim`."),
        Attribute("rotary_embedding_dim", int, 0, "How much of each head turns. 0 stands for all of it."),
        Attribute("is_packed_batching", int, 0, "Says that a row holds several sequences. It changes no result."),
        Attribute("scale", float, 1.0, "Has no effect, as in ONNX Runtime."),
    ],
    examples=[
        Example([ramp(2, 3, 8), np.array([2]), *_CACHES], name="offset"),
        Example(
            [ramp(1, 2, 3, 6), np.array([[4, 0, 1]]), *_CACHES],
            {"interleaved": 1, "num_heads": 2, "rotary_embedding_dim": 4},
            name="partial",
        ),
    ],
)


def angles(b: Body, positions: ir.Value, caches: list[ir.Value], head_axis: int) -> list[ir.Value]:
    """The cosines and sines of (batch or 1, sequence) positions, with an axis of 1 for the heads."""
    return [b.precise(b.Gather(cache, b.Unsqueeze(positions, axes=[head_axis]))) for cache in caches]


def rotate(b: Body, x: ir.Value, cos: ir.Value, sin: ir.Value, interleaved: bool, pairs: int | None) -> ir.Value:
    """Turns the first `pairs` pairs on the last of four axes; with None, as many as `cos` has columns."""
    half = b.ints(pairs or b.dim(cos, -1))
    whole = b.ints(2 * pairs) if pairs else b.Add(half, half)
    value = b.precise(x)
    if interleaved:
        first, second = (b.Slice(value, [start], whole, [3], [2]) for start in (0, 1))
    else:
        first, second = b.Slice(value, [0], half, [3]), b.Slice(value, half, whole, [3])
    parts = [b.Sub(b.Mul(first, cos), b.Mul(second, sin)), b.Add(b.Mul(second, cos), b.Mul(first, sin))]
    if interleaved:
        parts = [b.Reshape(b.Concat(*(b.Unsqueeze(part, axes=[4]) for part in parts), axis=4), b.ints(0, 0, 0, whole))]
    if not pairs or b.size(x, -1) != 2 * pairs:
        parts.append(b.Slice(value, whole, [END], [3]))
    return b.cast(b.Concat(*parts, axis=3) if len(parts) > 1 else parts[0], b.dtype(x))


def rotate_array(x: Array, positions: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """Turns (batch, heads, sequence, head) by (batch or 1, sequence) positions."""
    if ((positions < 0) | (positions >= len(cos))).any():
        raise FormError(f"input cos_cache: a position lies outside its {len(cos)} rows.")
    pairs = np.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turns = (wide(cos) + 1j * wide(sin))[positions[:, None]]
    turned = (wide(x[..., first]) + 1j * wide(x[..., second])) * turns
    result = x.copy()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def _pairs(node: Node, rank: int, width: int | None, columns: int | None) -> int | None:
    """How many pairs turn, if that is known."""
    if rank not in (3, 4):
        node.refuse("input input", f"it has {rank} axes, but needs 3 or 4")
    turning: int = node["rotary_embedding_dim"]
    if turning and not node["num_heads"] and rank == 3:
        node.refuse("num_heads", "it is needed with rotary_embedding_dim")
    if turning % 2 or (columns is not None and columns < turning // 2):
        node.refuse("rotary_embedding_dim", "it must be even, and at most twice the number of columns of cos_cache")
    head = heads.head_size(width, node["num_heads"]) if rank == 3 and node["num_heads"] else width if rank == 4 else 0
    if not turning and (head or 0) % 2:
        node.refuse("input input", f"its heads of {head} numbers do not divide into pairs. Set rotary_embedding_dim")
    return turning // 2 or columns


ROTARY_EMBEDDING.shapes(same_shape)


@ROTARY_EMBEDDING.kernel
def _kernel(node: Node, x: Array, positions: Array, cos: Array, sin: Array) -> Array:
    pairs = _pairs(node, x.ndim, x.shape[-1], cos.shape[1]) or 0
    split = x if x.ndim == 4 else heads.split_heads_array(x, node["num_heads"] or x.shape[2] // (2 * cos.shape[1]))
    if positions.ndim < 2:
        positions = positions.item() + np.arange(split.shape[2])[None]
    cos, sin = (cache.ravel()[: len(cache) * pairs].reshape(-1, pairs) for cache in (cos, sin))
    turned = rotate_array(split, positions, cos, sin, node["interleaved"] == 1)
    return turned if x.ndim == 4 else heads.merge_heads_array(turned)


@ROTARY_EMBEDDING.body
def _body(b: Body, node: Node, x: ir.Value, positions: ir.Value, cos: ir.Value, sin: ir.Value) -> ir.Value:
    rank = None if x.shape is None else len(x.shape)
    pairs = _pairs(node, rank or 4, b.size(x, -1), b.size(cos, 1))
    if positions.shape is None or len(positions.shape) < 2:
        steps = b.Unsqueeze(b.count_to(b.dim(x, -2)), axes=[0])
        if positions.shape is None:
            steps = b.Mul(steps, b.cast(b.Equal(b.Size(positions), 1), INT64))
        positions = b.Add(positions, steps)
    caches = [cos, sin]
    if pairs and b.size(cos, 1) != pairs:
        used = b.Mul(b.dim(cos, 0), [pairs])
        caches = [b.Reshape(b.Slice(b.Reshape(cache, [-1]), [0], used), [-1, pairs]) for cache in caches]
    cosines, sines = angles(b, positions, caches, head_axis=1 if rank == 4 else 2)
    if rank == 4:
        return rotate(b, x, cosines, sines, node["interleaved"] == 1, pairs)
    if rank is None:
        parts, width = heads.sequence_first(b, x), b.dim(x, -1)
        head = b.Div(width, [node["num_heads"]]) if node["num_heads"] else b.Mul(b.dim(cos, 1), [2])
        layout = b.ints(0, 0, -1, b.Where(b.Equal(b.Size(b.Shape(x)), 4), width, head))
        turned = rotate(b, b.Reshape(parts, layout), cosines, sines, node["interleaved"] == 1, pairs)
        return b.Reshape(b.Transpose(b.Reshape(turned, b.Shape(parts)), perm=[0, 2, 1, 3]), b.Shape(x))
    # A size of -1 would fail on an empty sequence.
    count, hidden = node["num_heads"], b.size(x, 2)
    if count:
        layout = b.ints(0, 0, count, heads.head_size(hidden, count) or b.Div(b.dim(x, 2), count))
    else:
        head = b.ints(2 * pairs if pairs else b.Mul(b.dim(cos, 1), [2]))
        layout = b.ints(0, 0, hidden // (2 * pairs) if hidden and pairs else b.Div(b.dim(x, 2), head), head)
    turned = rotate(b, b.Reshape(x, layout), cosines, sines, node["interleaved"] == 1, pairs)
    return b.Reshape(turned, b.ints(0, 0, b.dim(x, 2)))


M_ROTARY_EMBEDDING = Op(
    MICROSOFT,
    "MRotaryEmbedding",
    doc="RotaryEmbedding in which each pair turns by one of a token's three positions: its time, row or column.",
    inputs=[
        ROTARY_EMBEDDING.inputs[0],
        Input("position_ids", "int64", "(3, batch, sequence)."),
        *ROTARY_EMBEDDING.inputs[2:],
    ],
    outputs=ROTARY_EMBEDDING.outputs,
    types=ROTARY_EMBEDDING.types,
    attributes=[
        *(attribute for attribute in ROTARY_EMBEDDING.attributes.values() if attribute.name != "scale"),
        Attribute("scale", float, 1.0, "Multiplies the cosines and the sines."),
        Attribute("mrope_section", list[int], None, "How many pairs each position turns.", required=True),
        Attribute("mrope_layout", int, 0, "0 if the three take their pairs in runs, 1 if they take turns."),
    ],
    examples=[
        Example(
            [ramp(1, 2, 8), np.array([[[0, 1]], [[2, 3]], [[5, 4]]]), *_CACHES],
            {"mrope_section": [1, 0, 1], "num_heads": 2},
        )
    ],
)
M_ROTARY_EMBEDDING.shapes(same_shape)


@M_ROTARY_EMBEDDING.body
def _sections_body(b: Body, node: Node, x: ir.Value, positions: ir.Value, *caches: ir.Value) -> ir.Value:
    """Makes caches with a row for each token, for the body of RotaryEmbedding."""
    sections, pairs = node["mrope_section"], sum(node["mrope_section"])
    if len(sections) != 3 or min(sections) < 0 or b.size(caches[0], 1) not in (None, pairs):
        node.refuse("mrope_section", "it must be three numbers that sum to the number of columns of cos_cache")
    one_of(node, "mrope_layout", (0, 1))
    turns = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
    streams = turns if node["mrope_layout"] else np.repeat(range(3), sections).tolist()
    rows = b.Gather(b.Transpose(b.Flatten(positions, axis=1)), streams, axis=1)
    cos, sin = (b.GatherElements(cache, rows) for cache in caches)
    if node["scale"] != 1:
        cos, sin = (b.Mul(b.precise(cache), node["scale"]) for cache in (cos, sin))
    tokens = b.Reshape(b.count_to(b.dim(rows, 0)), b.ints(b.dim(positions, 1), b.dim(positions, 2)))
    tokens.shape = ir.Shape([None, None])
    return _body(b, node, x, tokens, cos, sin)
