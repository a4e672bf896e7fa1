"""Small ops of ONNX Runtime that converters and its own tools write."""

import math

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph.padding import sliding_window
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import INT64, MICROSOFT, NUMBERS, axis_of, one_of, ramp, softmax, wide
from onnxferry.ops.builtin.windows import window_places
from onnxferry.ops.definition import Attribute, Example, Input, Node, Op, Output

_ANY = {"T": (*NUMBERS, "bfloat16", "bool", "string")}
_FLOATS = {"T": ("float", "float16", "double")}

EXPAND_DIMS = Op(
    MICROSOFT,
    "ExpandDims",
    doc="The standard Unsqueeze, of one axis.",
    inputs=[Input("X", "T"), Input("axis", "int32", "A scalar.")],
    outputs=[Output("Y", "T")],
    types=_ANY,
    examples=[Example([ramp(2, 3), np.array(-1, np.int32)], constants=["axis"])],
)
EXPAND_DIMS.kernel(lambda node, x, axis: np.expand_dims(x, axis.item()))
EXPAND_DIMS.body(lambda b, node, x, axis: b.Unsqueeze(x, b.Reshape(b.cast(axis, INT64), [1])))

GATHER_ND = Op(
    MICROSOFT,
    "GatherND",
    doc="The standard GatherND, without batch axes, and with indices that may be int32.",
    inputs=[Input("data", "T"), Input("indices", "I")],
    outputs=[Output("output", "T")],
    types=_ANY | {"I": ("int32", "int64")},
    examples=[Example([ramp(2, 3, 2), np.array([[1, -1], [0, 1]], np.int32)])],
)
GATHER_ND.kernel(lambda node, data, indices: data[tuple(np.moveaxis(indices, -1, 0))])
GATHER_ND.body(lambda b, node, data, indices: b.GatherND(data, b.cast(indices, INT64)))

PAD = Op(
    MICROSOFT,
    "Pad",
    doc="The standard Pad of opset 11, whose `pads` may be a matrix of one row.",
    inputs=[Input("data", "T"), Input("pads", "int64"), Input("value", "T", "One number.", optional=True)],
    outputs=[Output("output", "T")],
    types=_FLOATS,
    attributes=[Attribute("mode", str, "constant", "Or reflect, or edge.")],
    examples=[Example([ramp(2, 3), np.array([[0, 2, 1, 0]]), np.array([5], np.float32)])],
)


@PAD.body
def _pad_body(b: Body, node: Node, data: ir.Value, pads: ir.Value, value: ir.Value | None) -> ir.Value:
    one_of(node, "mode", ("constant", "reflect", "edge"))
    return b.Pad(data, b.Reshape(pads, [-1]), value and b.Reshape(value, []), mode=node["mode"])


UNIQUE = Op(
    MICROSOFT,
    "Unique",
    doc="The distinct elements of a vector in the order in which they first occur.",
    inputs=[Input("x", "float")],
    outputs=[Output("y", "float"), Output("idx", "int64", "Where in `y` each of `x` is."), Output("counts", "int64")],
    examples=[Example([np.array([2, 1, 1, 3, 2], np.float32)])],
)


@UNIQUE.body
def _unique_body(b: Body, node: Node, x: ir.Value) -> list[ir.Value]:
    values, _, places, counts = b.outputs("Unique", 4, x, sorted=0)
    return [values, places, counts]


MATMUL_INTEGER_16 = Op(
    MICROSOFT,
    "MatMulInteger16",
    doc="MatMul of 16-bit integers, summed in 32 bits.",
    inputs=[Input("A", "int16"), Input("B", "int16")],
    outputs=[Output("Y", "int32")],
    examples=[Example([np.array([[300, -2]], np.int16), np.array([[400], [5]], np.int16)])],
)
MATMUL_INTEGER_16.kernel(lambda node, left, right: left.astype(np.int32) @ right.astype(np.int32))
MATMUL_INTEGER_16.body(lambda b, node, *operands: b.MatMul(*(b.cast(x, np.int32) for x in operands)))

CDIST = Op(
    MICROSOFT,
    "CDist",
    doc="""The distance of each row of A from each row of B.

    As in ONNX Runtime, the body computes its square as `|a|^2 + |b|^2 - 2 a.b`, which loses digits for close rows.
    """,
    inputs=[Input("A", "T", "(M, features)."), Input("B", "T", "(N, features).")],
    outputs=[Output("C", "T", "(M, N).")],
    types={"T": ("float", "double")},
    attributes=[Attribute("metric", str, "sqeuclidean", "Or euclidean.")],
    examples=[Example([ramp(2, 3), ramp(4, 3)], {"metric": "euclidean"})],
)


def _takes_root(node: Node) -> bool:
    return bool(one_of(node, "metric", ("euclidean", "sqeuclidean")) == "euclidean")


@CDIST.kernel
def _cdist_kernel(node: Node, left: Array, right: Array) -> Array:
    squares = np.array([((row - right) ** 2).sum(1) for row in left], left.dtype).reshape(len(left), len(right))
    return np.sqrt(squares) if _takes_root(node) else squares


@CDIST.body
def _cdist_body(b: Body, node: Node, left: ir.Value, right: ir.Value) -> ir.Value:
    rows, columns = b.ReduceSumSquare(left, axes=[1]), b.ReduceSumSquare(right, axes=[1], keepdims=0)
    squares = b.Max(b.Add(b.Gemm(left, right, rows, alpha=-2, transB=1), columns), 0)
    return b.Sqrt(squares) if _takes_root(node) else squares


UNFOLD_TENSOR = Op(
    MICROSOFT,
    "UnfoldTensor",
    doc="All windows of `size` elements along an axis, as PyTorch's `Tensor.unfold` gives them.",
    inputs=[Input("input", "T")],
    outputs=[Output("output", "T", "`dim` counts the windows, and a new last axis holds each.")],
    types=_ANY,
    attributes=[Attribute("dim", int, -1), Attribute("size", int, required=True), Attribute("step", int, 1)],
    examples=[Example([ramp(5, 2)], {"dim": 0, "size": 2, "step": 2})],
)


@UNFOLD_TENSOR.kernel
def _unfold_kernel(node: Node, x: Array) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(x, node["size"], node["dim"])
    return windows.take(range(0, windows.shape[node["dim"] % x.ndim], node["step"]), node["dim"] % x.ndim)


@UNFOLD_TENSOR.body
def _unfold_body(b: Body, node: Node, x: ir.Value) -> ir.Value:
    rank = b.rank(x)
    axis = axis_of(node, "dim", rank)
    windows = b.Gather(
        x, window_places(b, sliding_window(b.built_size(x, axis), node["size"], node["step"])), axis=axis
    )
    return b.Transpose(windows, perm=[*range(axis + 1), *range(axis + 2, rank + 1), axis + 1])


RELATIVE_POSITION_BIAS = Op(
    MICROSOFT,
    "RelativePositionBias",
    doc="""T5's attention bias: for each head, query and key, the table's entry for their distance.

    Half of the buckets hold one distance each, and the rest grow geometrically up to `max_distance`. With
    `is_bidirectional` each direction has half of the buckets; without it, later keys count as at distance 0.
    """,
    inputs=[
        Input("bias_table", "T", "Of shape (buckets, heads), but with its elements in the order of (heads, buckets)."),
        Input("query_length", "int64"),
        Input("key_length", "int64"),
    ],
    outputs=[Output("output", "T", "(1, heads, query_length, key_length).")],
    types=_FLOATS,
    attributes=[Attribute("max_distance", int, required=True), Attribute("is_bidirectional", int, 0)],
    examples=[
        Example(
            [np.arange(4, dtype=np.float32).reshape(4, 1), np.array(2), np.array(2)],
            {"max_distance": 8, "is_bidirectional": 1},
            outputs=[np.array([[[[0, 3], [1, 0]]]], np.float32)],
            constants=["bias_table"],
        )
    ],
)
_FARTHEST = 2**20


def _buckets(node: Node, count: int) -> Array:
    """The bucket of each place of a key relative to its query, from -max_distance to max_distance."""
    farthest, count = node["max_distance"], count // 2 if node["is_bidirectional"] else count
    if not 0 < (exact := count // 2) < farthest <= _FARTHEST:
        node.refuse("max_distance", f"it must be more than the {exact} exact distances, and at most {_FARTHEST}")
    places = np.arange(-farthest, farthest + 1)
    distances = abs(places) if node["is_bidirectional"] else -places.clip(max=0)
    growth = np.log(distances.clip(exact).astype(np.float32) / exact) / np.float32(math.log(farthest / exact))
    wide_buckets = (exact + (growth * (count - exact)).astype(np.int64)).clip(max=count - 1)
    return np.where(distances < exact, distances, wide_buckets) + count * (places > 0) * bool(node["is_bidirectional"])


@RELATIVE_POSITION_BIAS.kernel
def _position_kernel(node: Node, table: Array, queries: Array, keys: Array) -> Array:
    farthest, places = node["max_distance"], np.arange(keys.item()) - np.arange(queries.item())[:, None]
    return table.reshape(1, -1, len(table))[
        ..., _buckets(node, len(table))[places.clip(-farthest, farthest) + farthest]
    ]


@RELATIVE_POSITION_BIAS.body
def _position_body(b: Body, node: Node, table: ir.Value, *lengths: ir.Value) -> ir.Value:
    if (count := b.size(table, 0)) is None:
        node.refuse("input bias_table", "its number of buckets must be fixed")
    queries, keys = (b.count_to(length) for length in lengths)
    places = b.Sub(b.Add(keys, node["max_distance"]), b.Unsqueeze(queries, axes=[1]))
    buckets = b.Gather(_buckets(node, count), b.Clip(places, 0, 2 * node["max_distance"]))
    return b.Gather(b.Reshape(table, [1, -1, count]), buckets, axis=2)


BIAS_SOFTMAX = Op(
    MICROSOFT,
    "BiasSoftmax",
    doc="The softmax of `data + bias` over all axes from `axis` on.",
    inputs=[Input("data", "T"), Input("bias", "T", "Shaped as `data` from `axis` on. Its rows are repeated.")],
    outputs=[Output("output", "T")],
    types=_FLOATS,
    attributes=[
        Attribute("axis", int, 1),
        Attribute("is_inner_broadcast", int, None, "1 repeats each row in turn, 0 all rows together.", required=True),
    ],
    examples=[Example([ramp(2, 3, 4), ramp(2, 1, 4)], {"axis": 2, "is_inner_broadcast": 1})],
)


@BIAS_SOFTMAX.kernel
def _softmax_kernel(node: Node, x: Array, bias: Array) -> Array:
    rows, shifts = (wide(array).reshape(-1, math.prod(x.shape[node["axis"] :])) for array in (x, bias))
    times = len(rows) // len(shifts)
    rows = rows + (shifts.repeat(times, 0) if node["is_inner_broadcast"] else np.tile(shifts, (times, 1)))
    return np.asarray(softmax(rows), x.dtype).reshape(x.shape)


@BIAS_SOFTMAX.body
def _softmax_body(b: Body, node: Node, x: ir.Value, bias: ir.Value) -> ir.Value:
    rows = b.Flatten(b.precise(x), axis=node["axis"])
    width, step = b.dim(rows, 1), 1 if node["is_inner_broadcast"] else -1
    shifts = b.Reshape(b.precise(bias), b.ints(*(-1, 1)[::step], width))
    leading: tuple[ir.Value | int, ...] = (b.dim(shifts, 0 if step == 1 else 1), -1)
    total = b.Add(b.Reshape(rows, b.ints(*leading[::step], width)), shifts)
    return b.cast(b.Reshape(b.Softmax(total, axis=-1), b.Shape(x)), b.dtype(x))
