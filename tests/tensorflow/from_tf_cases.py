"""Small TensorFlow functions with inputs at the edges of their ops' domains. TensorFlow itself gives the answers.

Each case is a function and what draws its inputs. Inputs are drawn at several sizes, the last of which is empty.
"""

import functools
import itertools
import zlib
from dataclasses import dataclass

import numpy as np
import onnxruntime

from onnxferry.tensorflow.library import tf

raw = tf.raw_ops
SIZES = (7, 1, 12, 0)
EDGES = [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-8, -1e-8, 1e-25, 6, -7, 9, 80, -80, 1e10, -1e10]
EDGES += [np.inf, -np.inf, np.nan]


@dataclass(frozen=True)
class Case:
    function: object
    inputs: tuple
    sizes: tuple = SIZES
    #: For results that are sums of terms of about 1. Other results must have the right digits, however small.
    atol: float = 1e-30

    def draws(self, name):
        for size in self.sizes:
            random = np.random.default_rng([zlib.crc32(name.encode()), size])
            yield [np.asarray(draw(random, size)) for draw in self.inputs]

    def specs(self, name):
        """An axis is dynamic if its size differs between the draws."""
        for place, arrays in enumerate(zip(*self.draws(name), strict=True)):
            sizes = [each[0] if len(set(each)) == 1 else None for each in zip(*(x.shape for x in arrays), strict=True)]
            yield tf.TensorSpec(sizes, tf.as_dtype(arrays[0].dtype), f"x{place}")

    def flat(self, *arguments):
        return {f"y{place}": y for place, y in enumerate(tf.nest.flatten(self.function(*arguments)))}

    def traced(self, name):
        return tf.function(self.flat, autograph=False).get_concrete_function(*self.specs(name))


def assert_equal_to_tensorflow(case, name, function, model):
    """In a session with the default optimizations, as users have."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for arrays in case.draws(name):
        expected = function(*map(tf.constant, arrays))
        feeds = {value.name: arrays[int(value.name[1:])] for value in session.get_inputs()}
        for key, got in zip(expected, session.run(list(expected), feeds), strict=True):
            wanted, where = np.asarray(expected[key]), f"{key}, for inputs of shapes {[x.shape for x in arrays]}"
            if expected[key].dtype == tf.string:
                wanted = np.vectorize(bytes.decode, [object])(wanted)
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), where
            if wanted.dtype.kind == "f":
                rtol = {2: 2e-3, 4: 2e-5, 8: 1e-11}[wanted.itemsize]
                np.testing.assert_allclose(got, wanted, rtol, case.atol, err_msg=where)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=where)


CASES = {}


def case(name, function, *inputs, **options):
    assert name not in CASES, name
    CASES[name] = Case(function, inputs, **options)


summed = functools.partial(case, atol=2e-5)
#: TensorFlow refuses empty inputs to these.
filled = functools.partial(case, atol=2e-5, sizes=SIZES[:-1])


def _shape(sizes, n):
    """Each size is a number, or an expression such as "n" or "n+3"."""
    return [size if isinstance(size, int) else n + int(size[1:] or 0) for size in sizes]


def floats(*sizes, scale=1, dtype="f"):
    return lambda random, n: (random.normal(size=_shape(sizes, n)) * scale).astype(dtype)


def uniform(*sizes):
    return lambda random, n: random.random(_shape(sizes, n), np.float32)


def ints(low, high, *sizes, dtype="int32"):
    """From `low` to below `high`, each of which may follow the size too."""
    return lambda random, n: random.integers(*_shape([low, high], n), _shape(sizes, n)).astype(dtype)


def among(values, *sizes, dtype="f"):
    return lambda random, n: np.array(values, dtype)[random.integers(len(values), size=_shape(sizes, n))]


def exactly(values, dtype="f"):
    return lambda random, n: np.array(values, dtype)


def integer_edges(dtype):
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, -1, -2, -7, 33, 2**24 + 1, -(2**24) - 1, 2**31, 2**32 + 5, 2**53 + 1, -(2**53) - 1]
    return [value for value in [*values, info.min + 1, info.max - 1, info.max] if info.min <= value <= info.max]


def pairs(values, dtype="f", others=None):
    """Two inputs that broadcast to every pair."""
    return exactly([[value] for value in values], dtype), exactly(values if others is None else others, dtype)


def weights(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f") / 3


def each(function, *choices):
    """The results for every combination of the choices, which follow the inputs as arguments."""
    return lambda *inputs: [function(*inputs, *choice) for choice in itertools.product(*choices)]


BOTH, PADDINGS, ONCE = (False, True), ("SAME", "VALID"), (1,)
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
TEXTS = ["", " ", "a", "A b", "  a  b ", "a,b,,c", ",", "é, Ü", "x\ty\nz", "a::b:c", "Don't STOP!"]

# Arithmetic
for op in [
    "Abs",
    "Ceil",
    "Floor",
    "Neg",
    "Sqrt",
    "Rsqrt",
    "Exp",
    "Expm1",
    "Log",
    "Log1p",
    "Reciprocal",
    "Square",
    "Round",
    "Rint",
    "Sign",
    "Erfc",
    "Relu",
    "Relu6",
]:
    case(op, lambda x, op=op: getattr(raw, op)(**{"features" if "Relu" in op else "x": x}), exactly(EDGES), sizes=ONCE)
for op in [
    "Sin",
    "Cos",
    "Tan",
    "Asin",
    "Acos",
    "Atan",
    "Sinh",
    "Cosh",
    "Tanh",
    "Asinh",
    "Acosh",
    "Atanh",
    "Erf",
    "IsNan",
    "IsInf",
    "IsFinite",
]:
    case(op, lambda x, op=op: getattr(raw, op)(x=x), exactly([x for x in EDGES if abs(x) != 1e10]), sizes=ONCE)
for name in ["sigmoid", "softplus", "softsign", "elu", "selu", "leaky_relu", "gelu", "silu"]:
    case(name, getattr(tf.nn, name), exactly([x for x in EDGES if abs(x) != np.inf]), sizes=ONCE, atol=2e-7)
for dtype in ("float16", "float64"):
    functions = [tf.math.erfc, tf.math.log1p, tf.math.expm1, tf.sign, tf.round, lambda x: x % 0.75, lambda x: x // 2]
    case(f"special {dtype}", lambda x, fs=functions: [f(x) for f in fs], exactly([*EDGES[:16], 20], dtype), sizes=ONCE)
case("erfc tail", lambda x: tf.math.log(tf.math.erfc(x)), exactly(np.linspace(0.1, 9, 200)), sizes=ONCE)
COMPARISONS = [
    "Equal",
    "NotEqual",
    "Less",
    "LessEqual",
    "Greater",
    "GreaterEqual",
    "Maximum",
    "Minimum",
    "AddV2",
    "Sub",
    "Mul",
]
for op in [
    *COMPARISONS,
    *["RealDiv", "FloorDiv", "FloorMod", "TruncateMod", "TruncateDiv", "Pow", "SquaredDifference"],
]:
    case(op, lambda x, y, op=op: getattr(raw, op)(x=x, y=y), *pairs(EDGES), sizes=ONCE)
for op in ["DivNoNan", "MulNoNan", "Xlogy", "Xlog1py", "Xdivy", "Atan2"]:
    case(op, lambda x, y, op=op: getattr(raw, op)(x=x, y=y), *pairs([x for x in EDGES if x != 1e-25]), sizes=ONCE)
for dtype in INTEGERS:
    values = integer_edges(dtype)
    call = lambda x, y, op: getattr(raw, op)(x=x, y=y)  # noqa: E731
    case(f"compare {dtype}", each(call, COMPARISONS), *pairs(values, dtype), sizes=ONCE)
    divisions = ["FloorDiv", "FloorMod", "TruncateDiv", *["TruncateMod"] * (dtype in INTEGERS[3:])]
    case(f"divide {dtype}", each(call, divisions), *pairs(values, dtype, values[1:]), sizes=ONCE)
    case(f"bits {dtype}", each(call, ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]), *pairs(values, dtype), sizes=ONCE)
    case(f"shift {dtype}", each(call, ["LeftShift", "RightShift"]), *pairs(values, dtype), sizes=ONCE)
    unary = [tf.bitwise.invert, tf.nn.relu, lambda x: tf.clip_by_value(x, 2, 100), lambda x: raw.PopulationCount(x=x)]
    unary += [tf.abs, tf.sign, tf.negative] * (dtype != "uint8")
    case(f"unary {dtype}", lambda x, fs=unary: [f(x) for f in fs], exactly(values, dtype), sizes=ONCE)
    targets = [tf.int8, tf.uint8, tf.int32, tf.int64, tf.bool, tf.float32]
    case(f"cast {dtype}", each(tf.cast, targets), exactly(values, dtype), sizes=ONCE)
    reductions = [tf.reduce_sum, tf.reduce_prod, tf.reduce_max, tf.reduce_min]
    case(
        f"reduce {dtype}",
        each(lambda x, f, axis: f(x, axis), reductions, [0, -1, None]),
        among(values, "n", 5, dtype=dtype),
    )
    case(f"select {dtype}", tf.where, among(BOTH, "n", dtype=bool), *[among(values, "n", dtype=dtype)] * 2)
    case(
        f"top {dtype}",
        lambda x: [*tf.math.top_k(x, 3), tf.argmax(x, 1), tf.cumsum(x, 1)],
        among(values, "n+1", 9, dtype=dtype),
    )
case("integer power", tf.pow, *pairs([0, 1, -1, 3, -7, 11], "int64", [0, 1, 2, 17, 39]), sizes=ONCE)
case("integer mean", lambda x: tf.reduce_mean(x, 1), among([-7, 3, 2**24 + 1, 0], "n", 3, dtype="int32"))
case("cast floats", each(tf.cast, [tf.int32, tf.bool, tf.float16]), among(EDGES[:17], "n"))
case(
    "where NaN",
    lambda x: [tf.where(x > 0, tf.math.log(x), 0.0), tf.where(tf.math.is_nan(x), 0.0, x)],
    among(EDGES, "n", 3),
)
case("where rows", lambda c, x: tf.compat.v1.where(c, x, -x), among(BOTH, "n", dtype=bool), among(EDGES, "n", 3))
case("logic", lambda a, b: [a & b, a | ~b, a ^ b, a == b, tf.where(a, b, ~b)], *[among(BOTH, "n", dtype=bool)] * 2)
case("clip", lambda x: raw.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=2.0), exactly(EDGES[:-1]), sizes=ONCE)
case("bucketize", lambda x: raw.Bucketize(input=x, boundaries=[-1, 0, 0.5, 0.5, 9]), among(EDGES, "n", 9))
case("bucketize integers", lambda x: raw.Bucketize(input=x, boundaries=[-1.5, 0, 2.5]), ints(-4, 4, "n", 3))
summed("add_n and bias", lambda x: [tf.add_n([x, x, -x]), tf.nn.bias_add(x, weights(3))], floats("n", 2, 3))
summed("softmax", lambda x: [tf.nn.softmax(x), tf.nn.log_softmax(x, 1)], floats("n", 2, 3, scale=100))
summed(
    "cross entropy",
    lambda x, y: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=y),
    floats("n", 4, scale=200),
    uniform("n", 4),
)
summed(
    "sparse cross entropy",
    lambda x, y: raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=y),
    floats("n", 4, scale=200),
    ints(0, 4, "n"),
)

# Reductions
for name in ["sum", "mean", "prod", "max", "min", "logsumexp", "euclidean_norm", "variance"]:
    function = each(getattr(tf.math, f"reduce_{name}"), [0, -1, [0, 2], [], None], BOTH)
    summed(f"reduce_{name}", function, floats("n", 2, 3))
    summed(f"reduce_{name} edges", function, among([0, 1, -2, 3, 4, np.inf, -np.inf, np.nan], "n+1", 2, 3))
case(
    "all and any",
    each(lambda x, f, axis: f(x, axis), [tf.reduce_all, tf.reduce_any], [0, 1, [], None]),
    among(BOTH, "n", 2, dtype=bool),
)
case("argmax ties", each(lambda x, f, axis: f(x, axis), [tf.argmax, tf.argmin], [0, -1]), among([0, 1, 2], "n+1", 6))
case("argmax NaN", lambda x: [tf.argmax(x, 1), tf.argmin(x, 1)], among([0, 1, 2, np.nan], "n+1", 6))
summed(
    "running",
    each(lambda x, f, *options: f(x, *options), [tf.cumsum, tf.math.cumprod], [0, -1], BOTH, BOTH),
    floats("n", 3),
)
case(
    "sort",
    lambda x: [tf.sort(x), tf.argsort(x, stable=True), tf.argsort(x, 0, "DESCENDING")],
    among([0, 1, -2, np.inf], "n+1", 6),
)
case("argsort integers", lambda x: tf.argsort(x, stable=True), among(integer_edges("int32"), "n+1", dtype="int32"))
case("in_top_k", lambda x, y: tf.math.in_top_k(y, x, 2), among([0, 1, 2, 3, 4, np.nan], "n", 4), ints(-1, 5, "n"))
case(
    "searchsorted",
    each(lambda x, y, side: tf.searchsorted(tf.sort(x), y, side), ["left", "right"]),
    ints(0, 5, 2, "n+1"),
    ints(-1, 7, 2, 9),
)
case(
    "unique", lambda x, y: [*tf.unique_with_counts(x), *tf.unique(y)], ints(-3, 3, "n"), among([0, 2, -1, np.nan], "n")
)
summed("l2", lambda x: [tf.nn.l2_loss(x), tf.math.l2_normalize(x, 1), tf.norm(x, axis=1)], floats("n", 3))

# Shapes and indices
case(
    "shapes",
    lambda x: [tf.shape(x), tf.size(x), tf.rank(x), tf.zeros_like(x), tf.ones_like(x), *tf.shape_n([x, x])],
    floats("n", 3),
)
case(
    "reshape",
    lambda x: [tf.reshape(x, [-1, 6]), tf.reshape(x, [3, tf.shape(x)[0], 2]), tf.squeeze(x[:, :1], 1), x[..., None]],
    floats("n", 2, 3),
)
case(
    "join",
    lambda x: [
        tf.concat([x, -x], -1),
        tf.stack([x, x], -2),
        *tf.unstack(x, axis=1),
        tf.transpose(x),
        tf.tile(x, [2, 1]),
    ],
    floats("n", 3),
)
case(
    "split",
    lambda x: [*tf.split(x, 2, 1), *tf.split(x, [1, -1, 0], -1), *tf.split(x, [tf.shape(x)[0] // 2, -1])],
    floats("n", 4),
)
case(
    "fill",
    lambda n, x: [tf.fill([n, 2], x), tf.broadcast_to(x, [2, n]), tf.eye(n), tf.sequence_mask([1, 3], n)],
    ints("n", "n+1"),
    floats(),
)
summed(
    "range",
    lambda n: [
        tf.range(n),
        tf.range(n, -3, -2),
        tf.range(0.0, tf.cast(n, "float32") * 50, 0.1),
        tf.linspace(0.0, 1.0, n + 1),
    ],
    ints("n", "n+1"),
)
case(
    "broadcast shapes",
    lambda x, y: tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(y)),
    floats("n", 1),
    floats(2, 1, 3),
)
case(
    "pad",
    lambda x, p: [tf.pad(x, [[1, 2], [0, 1]]), tf.pad(x, p, constant_values=-7)],
    ints(0, 9, "n", 2),
    ints(0, 3, 2, 2),
)
case(
    "mirror pad",
    each(lambda x, p, mode: tf.pad(x, p, mode), ["REFLECT", "SYMMETRIC"]),
    floats("n+3", 3),
    ints(0, 3, 2, 2),
)
case("blocks", lambda x: [tf.nn.space_to_depth(x, 2), tf.nn.depth_to_space(x, 2)], floats("n+1", 2, 4, 8))
case(
    "space to batch",
    lambda x: [y := tf.space_to_batch(x, [2, 3], [[1, 1], [0, 2]]), tf.batch_to_space(-y, [2, 3], [[0, 1], [2, 0]])],
    floats("n+1", 2, 4, 2),
)
KEYS = np.s_[
    ::-1,
    1:,
    -1:0:-1,
    -20::-1,
    20:-20:-2,
    :-20,
    (..., -1),
    (None, ..., None, 0),
    (slice(None), None, -2),
    (slice(1, 1), 1),
]
case("slices", lambda x: [x[key] for key in KEYS], floats("n", 2, 3))
case(
    "dynamic slices",
    each(lambda x, a, b, step: x[a:b:step], [1, 2, -1, -3]),
    floats("n", 2),
    ints(-14, 14),
    ints(-14, 14),
    sizes=range(12),
)
case(
    "dynamic index",
    lambda x, i: [x[i], x[:, i], x[i:], x[:: i * 2 + 1], tf.slice(x, [0, i + 2], [-1, 1])],
    floats("n+2", 4),
    ints(-2, 2),
    sizes=range(8),
)
case(
    "slice update",
    lambda x: raw.TensorStridedSliceUpdate(
        input=x, begin=[0, 1], end=[0, 3], strides=[1, 1], value=x[:, :2], begin_mask=1, end_mask=1
    ),
    floats("n", 3),
)
case(
    "gather",
    lambda x, i: [tf.gather(x, i, axis=1), tf.gather(x, i, batch_dims=1), tf.gather(x, i, axis=2, batch_dims=1)],
    floats("n+1", 3, 4, 2),
    ints(0, 3, "n+1", 5),
)
case("gather_nd", lambda x, i: [tf.gather_nd(x, i), tf.gather_nd(x, i[:, :1])], floats(3, 3, 2), ints(0, 3, "n", 2))
case("one_hot", each(lambda i, axis: tf.one_hot(i, 3, 5.0, -np.inf, axis), [-1, 0, 1]), ints(-4, 5, "n", 2))
case(
    "mask", lambda x: [tf.where(x), tf.boolean_mask(x, x[:, 0] > 0), tf.repeat(x, 2, 0)], among([0, 1, np.nan], "n", 2)
)
case(
    "reverse",
    lambda x, n: [tf.reverse(x, [0, -1]), tf.reverse_sequence(x, n, 2, 0)],
    floats("n+1", 2, 3),
    ints(0, 4, "n+1"),
)
case("roll", lambda x, k: [tf.roll(x, k, 0), tf.roll(x, [-4, 1, 9], [1, 0, 1])], floats("n", 3), ints(-30, 30))
case(
    "partition",
    lambda x, p: [
        *(parts := tf.dynamic_partition(x, p, 3)),
        tf.dynamic_stitch(tf.dynamic_partition(tf.range(tf.size(p)), p, 3), parts),
    ],
    floats("n", 2),
    ints(0, 3, "n"),
)
case("difference", lambda x, y: raw.ListDiff(x=x, y=y), ints(0, 5, "n"), ints(0, 5, 2))
for name in ("update", "add", "sub", "max", "min"):
    summed(
        f"scatter {name}", getattr(tf, f"tensor_scatter_nd_{name}"), floats(2, 2, 3), ints(0, 2, "n", 2), floats("n", 3)
    )
summed("scatter_nd", lambda i, x: tf.scatter_nd(i, x, [3]), ints(0, 3, "n", 1), floats("n"))
for name in ("sum", "prod", "max", "min", "mean"):
    summed(
        f"unsorted {name}",
        functools.partial(getattr(tf.math, f"unsorted_segment_{name}"), num_segments=5),
        floats("n", 2),
        ints(-1, 4, "n"),
    )
    summed(
        f"segment {name}",
        lambda x, i, name=name: getattr(tf.math, f"segment_{name}")(x, tf.cumsum(i)),
        floats("n", 2),
        ints(0, 3, "n"),
    )
SPARSE_SEGMENTS = [tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n]
summed(
    "sparse segments",
    each(lambda x, i, f, count: f(x, i, tf.cumsum(i), num_segments=count), SPARSE_SEGMENTS, [None, 30]),
    floats(3, 2),
    ints(0, 3, "n"),
)
summed(
    "bincount",
    lambda x, w: [
        tf.math.bincount(x),
        tf.math.bincount(x, w, maxlength=3),
        tf.math.bincount(x, minlength=9, binary_output=True),
        tf.math.bincount(x, maxlength=4, axis=-1),
    ],
    ints(0, 6, "n", 4),
    floats("n", 4),
)
case("histogram", lambda x: tf.histogram_fixed_width(x, [-1.0, 2.0], 6), among(EDGES[:15], "n", 3))
case("invert permutation", lambda x: tf.math.invert_permutation(tf.argsort(x)), floats("n+1"))

# Matrices
summed("matmul", each(lambda x, y, a, b: tf.matmul(x, y, a, b), BOTH, BOTH), floats("n", 3, 3), floats(1, 3, 3))
summed("matmul of nothing", lambda x: tf.matmul(x, x, transpose_a=True), floats("n", 3))
case(
    "integer matmul",
    tf.matmul,
    ints(-(2**20), 2**20, "n", 3, dtype="int64"),
    ints(-(2**30), 2**30, 3, 2, dtype="int64"),
)
filled(
    "einsum",
    each(lambda x, y, text: tf.einsum(text, x, y), ["bij,jk->bik", "...j,...j->...", "aBc,Bc->a"]),
    floats("n", 3, 3),
    floats(3, 3),
)
filled(
    "inverse",
    lambda x: [tf.linalg.inv(x + 5 * tf.eye(3), True), tf.linalg.det(x), tf.linalg.trace(x), tf.linalg.cross(x, x * x)],
    floats("n", 3, 3),
)
case(
    "band",
    lambda x, k: [tf.linalg.band_part(x, k, 0), tf.linalg.band_part(x, -1, k)],
    among(EDGES, 2, "n+2", 4),
    ints(-2, 3),
)
case(
    "diagonals",
    each(
        lambda x, k: [
            y := tf.linalg.diag_part(x, k=k),
            tf.linalg.diag(y, k=k, padding_value=9),
            tf.linalg.set_diag(x, -y, k=k),
        ],
        [0, 1, -1],
    ),
    among(EDGES, 2, "n+2", 4),
)
case(
    "tensor diagonal",
    lambda x: [y := tf.linalg.tensor_diag(x), tf.linalg.tensor_diag_part(y), tf.linalg.diag(x, num_rows=3, num_cols=2)],
    floats("n+1", 2),
)

# Windows. Each is tried with fixed sizes too, which have other forms in ONNX.
IMAGE, VOLUME = floats(2, "n+7", "n+8", 4), floats(1, "n+4", 5, "n+5", 2)
WINDOWS = {
    "conv": each(
        lambda x, k, s, p: tf.nn.conv2d(x, weights(k, 2, 4, 3), s, p),
        [1, 3],
        [1, 2, 4],
        [*PADDINGS, [[0, 0], [2, 0], [0, 1], [0, 0]]],
    ),
    "conv dilated": each(
        lambda x, s, p: tf.nn.conv2d(x, weights(3, 2, 4, 3), s, p, dilations=[2, 3]), [1, 2], PADDINGS
    ),
    "conv in batches": each(lambda x, p: tf.nn.atrous_conv2d(x, weights(3, 2, 4, 3), 2, p), PADDINGS),
    "conv through space to batch": each(
        lambda x, p: tf.nn.depthwise_conv2d(x, weights(3, 2, 4, 2), [1] * 4, p, dilations=[2, 3]), PADDINGS
    ),
    "conv grouped": tf.function(lambda x: tf.nn.conv2d(x, weights(3, 3, 2, 6), 2, "SAME"), autograph=False),
    "conv 1d": lambda x: tf.nn.convolution(x[0], weights(3, 4, 2), padding="SAME", dilations=2),
    "conv depthwise": each(
        lambda x, s, p: tf.nn.depthwise_conv2d(x, weights(3, 2, 4, 2), [1, s, s, 1], p), [1, 3], PADDINGS
    ),
    "conv transposed": each(
        lambda x, k, s, p: tf.nn.conv2d_transpose(
            tf.nn.conv2d(x, weights(k, 2, 4, 3), s, p), weights(k, 2, 4, 3), tf.shape(x), s, p
        ),
        [1, 3],
        [1, 2, 3],
        PADDINGS,
    ),
    "max pool": each(lambda x, *options: tf.nn.max_pool2d(x - 9, *options), [1, 2, 3], [1, 2, 5], PADDINGS),
    "max pool after pad": lambda x: tf.nn.max_pool2d(tf.pad(x - 9, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "VALID"),
    "average pool after pad": lambda x: tf.nn.avg_pool2d(tf.pad(x - 9, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "SAME"),
    "max pool places": each(
        lambda x, p, batch: tf.nn.max_pool_with_argmax(x, 3, 2, p, include_batch_in_index=batch), PADDINGS, BOTH
    ),
    "average pool": each(tf.nn.avg_pool2d, [1, 2, 3], [1, 2, 5], PADDINGS),
    "patches": each(
        lambda x, s, p: tf.image.extract_patches(x, [1, 3, 2, 1], [1, s, s, 1], [1, 2, 1, 1], p), [1, 3], PADDINGS
    ),
    "dilation": each(
        lambda x, p: tf.nn.dilation2d(x, weights(3, 2, 4), [1, 2, 1, 1], p, "NHWC", [1, 1, 2, 1]), PADDINGS
    ),
    "batch norm": each(
        lambda x, training, share: raw.FusedBatchNormV3(
            x=x,
            scale=weights(4),
            offset=-weights(4),
            mean=weights(4),
            variance=weights(4) ** 2,
            is_training=training,
            exponential_avg_factor=share,
        )[: 3 if training else 1],
        BOTH,
        [1.0, 0.25],
    ),
    "lrn": lambda x: tf.nn.lrn(x, 1, 2.0, 0.5, 0.75),
    "layout": lambda x: [
        y := tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 4, 4), 1, "SAME") + weights(4)),
        tf.concat([y, x], -1),
        y * tf.reduce_mean(y, [1, 2], True),
        tf.reduce_max(y + x, [1, 2]),
        tf.shape(y),
    ],
}
for name, function in WINDOWS.items():
    summed(name, function, IMAGE, sizes=(0, 1, 2, 3, 6))
    summed(f"{name}, fixed", function, IMAGE, sizes=(1,))
summed(
    "volumes",
    each(
        lambda x, p: [
            tf.nn.conv3d(x, weights(2, 3, 2, 2, 3), [1, 2, 1, 3, 1], p),
            tf.nn.max_pool3d(x, 2, 3, p),
            tf.nn.avg_pool3d(x, 3, 2, p),
        ],
        PADDINGS,
    ),
    VOLUME,
)
summed("conv of no images", lambda x: tf.nn.conv2d(x, weights(3, 3, 2, 2), 1, "SAME"), floats("n", 4, 4, 2))

# Images
CORNERS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
for op in ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea"):
    corners = CORNERS[: 2 if op == "ResizeArea" else 3]
    function = each(
        lambda x, size, options, op=op: getattr(raw, op)(images=x, size=size, **options),
        [[1, 1], [5, 3], [12, 14], [31, 9]],
        corners,
    )
    # With its corners aligned, a single row has no area.
    summed(op, function, floats(2, "n+2" if op == "ResizeArea" else "n+1", "n+2", 2))
    summed(f"{op}, fixed", function, floats(1, 6, 7, 2), sizes=ONCE)
FILTERS = ["bilinear", "bicubic", "lanczos3", "gaussian", "mitchellcubic"]
summed(
    "antialias",
    each(lambda x, method: tf.image.resize(x, [4, 9], method, antialias=True), FILTERS),
    floats(1, "n+1", "n+2", 2),
)
filled(
    "crop and resize",
    each(
        lambda x, boxes, method: tf.image.crop_and_resize(x, boxes * 1.2, [0, 1, 0], [3, 2], method, 7),
        ["bilinear", "nearest"],
    ),
    floats(2, "n+1", 5, 2),
    uniform(3, 4),
)
COLOURS = among([0, 0.25, 0.3, 0.9, 1], 2, "n", 5, 3)
filled("hsv", lambda x: [tf.image.rgb_to_hsv(x), tf.image.hsv_to_rgb(x)], COLOURS)
filled("contrast", lambda x: tf.image.adjust_contrast(x, 1.7), COLOURS)
filled("hue", each(tf.image.adjust_hue, [-0.3, 0.6]), COLOURS)
filled("saturation", each(tf.image.adjust_saturation, [0, 0.3, 4]), COLOURS)
case(
    "suppression",
    lambda boxes, scores: [
        tf.image.non_max_suppression(boxes, scores, 4, 0.2),
        *raw.NonMaxSuppressionV4(
            boxes=boxes,
            scores=scores,
            max_output_size=5,
            iou_threshold=0.1,
            score_threshold=0.0,
            pad_to_max_output_size=True,
        ),
    ],
    uniform("n", 4),
    among([-1, 0, 1, 2], "n"),
)
for shared in (1, 3):
    filled(
        f"suppression by class {shared}",
        each(
            lambda boxes, scores, pad: tf.image.combined_non_max_suppression(
                boxes * 1.5, scores, 2, 7, 0.2, pad_per_class=pad
            ),
            BOTH,
        ),
        uniform(2, "n", shared, 4),
        floats(2, "n", 3),
    )
filled(
    "ctc",
    each(
        lambda x, lengths, merge, blank: raw.CTCGreedyDecoder(
            inputs=x, sequence_length=lengths, merge_repeated=merge, blank_index=blank
        ),
        BOTH,
        [-1, 0],
    ),
    floats("n", 3, 3),
    ints(0, "n+1", 3),
)
TIES = exactly(np.arange(-140, 400) / 4)
case(
    "fake quantization",
    each(
        lambda x, low, bits, narrow: tf.quantization.fake_quant_with_min_max_args(x, low, 127.5 + low, bits, narrow),
        [0, -20.2],
        [4, 8, 12],
        BOTH,
    ),
    TIES,
    sizes=ONCE,
)
case(
    "fake quantization by channel",
    lambda x: tf.quantization.fake_quant_with_min_max_vars_per_channel(x, [-1, 0.0], [2, 1.0]),
    floats("n", 2),
)
case(
    "quantize and dequantize",
    each(
        lambda x, signed, mode: tf.quantization.quantize_and_dequantize_v2(
            x, -64, 63.5, signed, range_given=True, round_mode=mode
        ),
        BOTH,
        ["HALF_UP", "HALF_TO_EVEN"],
    ),
    TIES,
    sizes=ONCE,
)


# Signals
def parts(z):
    return [tf.math.real(z), tf.math.imag(z)]


filled(
    "fft",
    each(
        lambda x, y, f: parts(f(tf.complex(x, y))), [tf.signal.fft, tf.signal.ifft, tf.signal.fft2d, tf.signal.ifft3d]
    ),
    floats(2, 3, "n"),
    floats(2, 3, "n"),
)
filled(
    "rfft",
    each(
        lambda x, length: [*parts(z := tf.signal.rfft(x, [length])), tf.signal.irfft(z * z * 0.1, [length])], [4, 5, 16]
    ),
    floats("n", 6),
)
filled("rfft2d", lambda x: [*parts(z := tf.signal.rfft2d(x, [4, 5])), tf.signal.irfft2d(z, [3, 6])], floats("n", 3, 6))
filled(
    "stft",
    lambda x: [tf.abs(z := tf.signal.stft(x, 12, 5)), tf.signal.inverse_stft(z, 12, 5), tf.signal.dct(x[:, :8])],
    floats(2, "n+30"),
)
filled(
    "complex",
    lambda x, y: [
        tf.math.angle(z := tf.complex(x, y)),
        *parts(tf.exp(tf.math.conj(z)) / (z + 9)),
        *parts(tf.reduce_sum(z[::-1])),
    ],
    floats("n"),
    floats("n"),
)
case("modulus", lambda x, y: tf.abs(tf.complex(x, y)), *pairs([0, 3, -4, 1e-30, 1e30]), sizes=ONCE)


# Strings, tables, and sparse and ragged tensors
def strings(*sizes):
    return among(TEXTS, *sizes, dtype=object)


def sparse(x):
    return [x.indices, x.values, x.dense_shape]


def ragged(x, lengths):
    return tf.RaggedTensor.from_tensor(x, lengths)


case(
    "split text",
    each(lambda x, mark: [(y := tf.strings.split(x, mark)).to_tensor("?"), y.row_splits], [None, " ", "::"]),
    strings("n"),
)
case("split text once", lambda x: tf.strings.split(x, ",", 1).values, strings("n"))
case("split at bytes", each(lambda x, skip: sparse(tf.compat.v1.string_split(x, ", ", skip)), BOTH), strings("n"))
case("letter case", lambda x: [tf.strings.lower(x), tf.strings.upper(x)], strings("n", 2))
case(
    "replace",
    lambda x: [
        tf.strings.regex_replace(x, r"[!-,\.]", ""),
        tf.strings.regex_replace(x, "a", "aa"),
        tf.strings.regex_full_match(x, "a.*"),
    ],
    strings("n"),
)
case(
    "join text",
    lambda x: [
        tf.strings.join([x, "k", x], "-"),
        x + x,
        x == "a",
        *each(tf.strings.reduce_join, [0, [1, 0], None], BOTH, ["+"])(x),
    ],
    strings("n+1", 2),
)
case(
    "move text",
    lambda x: [
        tf.gather(x, [1, 0]),
        x[::-1, 0],
        tf.pad(x, [[0, 1], [1, 0]]),
        tf.where(x == "", "?", x),
        tf.unique(x[:, 0])[0],
        tf.tile(x, [1, 2]),
    ],
    strings("n+2", 2),
)
case(
    "numbers as text",
    lambda x: [y := tf.strings.as_string(x), tf.strings.to_number(y, tf.int64), tf.strings.as_string(x > 0)],
    among(integer_edges("int64"), "n", dtype="int64"),
)
ROWS = floats("n", 4), ints(0, 5, "n")
case(
    "ragged",
    lambda x, n: [
        (r := ragged(x, n)).to_tensor(9),
        r.to_tensor(shape=[3, 2]),
        *sparse(r.to_sparse()),
        r.value_rowids(),
    ],
    *ROWS,
)
case(
    "ragged gather", lambda x, n: [(r := tf.gather(ragged(x, n), [0, 0])).values, r.row_splits], *ROWS, sizes=SIZES[:-1]
)
case(
    "ragged range",
    each(lambda x, y, step: [(r := tf.ragged.range(x, y, step)).values, r.row_splits], [1, 2, -3]),
    ints(-4, 4, "n"),
    ints(-4, 4, "n"),
)
case(
    "sparse",
    lambda x: [
        *sparse((s := tf.sparse.fill_empty_rows(tf.sparse.from_dense(x), 5.0))[0]),
        s[1],
        tf.sparse.to_dense(s[0]),
        tf.sparse.sparse_dense_matmul(s[0], [[1.0], [2.0]]),
    ],
    among([0, 0, 1, 2], "n", 2),
)
case(
    "sparse reshape",
    lambda x: sparse(tf.sparse.reshape(tf.sparse.from_dense(x), [2, -1])),
    among([0, 0, 1, 2], "n+1", 4),
)
case(
    "sets",
    each(lambda x, y, f: sparse(f(x, y)), [tf.sets.union, tf.sets.intersection, tf.sets.difference]),
    ints(-2, 3, "n+1", 3),
    ints(-2, 3, "n+1", 2),
)
filled(
    "lstm cell",
    each(
        lambda x, peephole, clip: raw.LSTMBlockCell(
            x=x,
            cs_prev=x * 3,
            h_prev=-x,
            w=weights(4, 8),
            wci=weights(2),
            wcf=-weights(2),
            wco=weights(2),
            b=weights(8),
            cell_clip=clip,
            use_peephole=peephole,
        ),
        BOTH,
        [-1, 0.5],
    ),
    floats("n", 2),
)


# Control flow and TensorArrays
def prefixes(x):
    array = tf.TensorArray(x.dtype, 0, dynamic_size=True, infer_shape=False, element_shape=[None])
    return tf.while_loop(lambda i, _: i < tf.size(x), lambda i, a: (i + 1, a.write(i, x[: i + 1])), (0, array))[
        1
    ].concat()


def with_gaps(x):
    array = tf.TensorArray(x.dtype, 4, clear_after_read=False).write(2, x).write(0, -x)
    return [array.stack(), array.read(2), array.gather([3, 0]), array.size()]


case("cond", lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: (x * 2, 1), lambda: (x[1:], 2)), floats("n"))
case(
    "case",
    lambda i, x: tf.switch_case(i, [lambda: x, lambda: -x, lambda: x * x]),
    ints(-1, 5),
    floats(2),
    sizes=range(12),
)
case(
    "while",
    lambda n: tf.while_loop(
        lambda i, x: i < n,
        lambda i, x: (i + 1, tf.concat([x, [i]], 0)),
        (0, tf.constant([5])),
        (tf.TensorShape([]), tf.TensorShape([None])),
        maximum_iterations=9,
    ),
    ints("n", "n+1"),
)
summed(
    "map and scan",
    lambda x: [
        tf.map_fn(lambda row: tf.map_fn(tf.square, row), x),
        tf.scan(tf.add, x, tf.zeros(3), reverse=True),
        tf.foldl(tf.multiply, x, tf.ones(3)),
    ],
    floats("n+1", 3),
)
case("map of no rows", lambda x: tf.map_fn(tf.negative, x), floats("n", 3))
case("concat of an array", prefixes, floats("n"))
case("array with gaps", with_gaps, floats("n", 2))
case("assertion", lambda x: [tf.debugging.assert_less(x, 99.0), tf.debugging.check_numerics(x, "x")][1], floats("n"))
case(
    "segments with NaN",
    each(lambda x, i, f: f(x, i, 3), [tf.math.unsorted_segment_max, tf.math.unsorted_segment_min]),
    among(EDGES, "n", 9),
    ints(0, 3, "n"),
)
case("select uint64", lambda x: tf.where(x > 2, x, x * x), among(integer_edges("uint64"), "n", dtype="uint64"))


def partly_filled(x, count):
    array = tf.TensorArray(x.dtype, 4, element_shape=[2])
    last = tf.TensorArray(x.dtype, 1, element_shape=[2])

    def step(i, array, last):
        return (
            i + 1,
            array.write(i, x * tf.cast(i + 1, x.dtype)),
            last.write(0, x + tf.cast(i, x.dtype)),
        )

    return [each.stack() for each in tf.while_loop(lambda i, *_: i < count, step, (0, array, last))[1:]]


case("arrays that a loop fills in part", partly_filled, floats(2), ints("n", "n+1"), sizes=range(5))
case(
    "branch with a result that nothing needs",
    lambda x: tf.cond(x[0] > 0, lambda: (x, tf.math.zeta(x, x)), lambda: (-x, x))[0],
    floats(2),
)


def well_conditioned(x):
    return tf.matmul(x, x, True) + tf.eye(3)


SYSTEMS = floats("n", 3, 3), floats("n", 3, 2)
filled("solve", each(lambda x, y, adjoint: tf.linalg.solve(x + 5 * tf.eye(3), y, adjoint), BOTH), *SYSTEMS)
filled(
    "solve triangular",
    each(lambda x, y, *options: tf.linalg.triangular_solve(x + 5 * tf.eye(3), y, *options), BOTH, BOTH),
    *SYSTEMS,
)
filled("cholesky", lambda x: tf.linalg.cholesky(well_conditioned(x)), SYSTEMS[0])
summed("nth element", each(lambda x, reverse: raw.NthElement(input=x, n=1, reverse=reverse), BOTH), floats("n", 4))
case("unravel", lambda x: [tf.unravel_index(x, [2, 3, 4]), tf.unravel_index(x[0], [6, 4])], ints(0, 24, "n+1"))
case("sparse transpose", lambda x: sparse(tf.sparse.transpose(tf.sparse.from_dense(x))), among([0, 0, 1, 2], "n", 3, 2))
summed(
    "conv of any rank",
    lambda x: raw.Conv(input=x, filter=weights(3, 2, 4, 2), strides=[1, 2, 1, 1], padding="SAME"),
    IMAGE,
)
summed("lgamma", tf.math.lgamma, exactly([*EDGES, 2, 0.1, 3.7, -0.3, -4.75, 1234.5]), sizes=ONCE)
HASHED = [
    0,
    -(2**63),
    2**63 - 1,
    *(sign * (9876543210123456789 // 10**cut) for cut in range(1, 19) for sign in (1, -1)),
]
case(
    "hash integers",
    lambda x: tf.strings.to_hash_bucket_fast(tf.as_string(x), 1000003),
    among(HASHED, "n", 40, dtype="int64"),
)
