"""For each op with many forms, a function that draws one of them."""

import numpy as np

from tests.onnx_models import Case

DRAWS = {}
BIG = 2**63 - 1


class Dice:
    def __init__(self, *seed):
        self.random = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def numbers(self, count, low, high):
        return [self.number(low, high) for _ in range(count)]

    def shape(self, least=1, most=4, smallest=1):
        return self.numbers(self.number(least, most), smallest, 5)

    def floats(self, *shape, dtype="f"):
        return np.asarray(self.random.normal(size=shape), dtype)

    def ints(self, shape, low, high, dtype="int64"):
        return np.asarray(self.random.integers(low, high + 1, shape), dtype)

    def axis(self, rank):
        return self.number(-rank, rank - 1)

    def axes(self, rank, least=1):
        chosen = self.random.permutation(rank)[: self.number(least, rank)]
        return np.array([axis - self.pick(0, rank) for axis in chosen], np.int64)

    def maybe(self, value):
        return self.pick(value, None)


def draws(function):
    DRAWS[function.__name__] = function
    return function


def int64(values):
    return np.array(values, np.int64)


def window(d, rank, dilated=True):
    """A kernel, an input size that it fits, and the attributes."""
    kernel, mode = d.numbers(rank, 1, 3), d.pick("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    # ONNX Runtime pads for the undilated kernel, or refuses.
    dilations = d.pick([1] * rank, d.numbers(rank, 1, 2)) if dilated and "SAME" not in mode else [1] * rank
    size = [(k - 1) * dilation + d.number(1, 5) for k, dilation in zip(kernel, dilations, strict=True)]
    pads = [d.number(0, k - 1) for k in kernel * 2] if mode == "NOTSET" else None
    strides = d.pick([d.number(1, 2)] * rank, d.numbers(rank, 1, 3))
    return kernel, size, {"auto_pad": mode, "pads": pads, "strides": strides, "dilations": dilations}


@draws
def conv(d):
    kernel, size, form = window(d, d.pick(1, 2, 2, 3))
    groups, each, filters = d.numbers(3, 1, 3)
    inputs = [d.floats(2, groups * each, *size), d.floats(groups * filters, each, *kernel)]
    return Case("Conv", [*inputs, d.maybe(d.floats(groups * filters))], {**form, "group": groups}, any_rank=True)


@draws
def conv_transpose(d):
    kernel, size, form = window(d, d.pick(1, 2, 2, 3))
    groups, each, filters = d.numbers(3, 1, 2)
    form["output_padding"] = d.maybe([d.number(0, stride - 1) for stride in form["strides"]])
    if form["auto_pad"] != "VALID" and d.number(0, 3) == 0:
        steps = zip(size, form["strides"], kernel, form["dilations"], strict=True)
        full = [(n - 1) * stride + (k - 1) * dilation + 1 for n, stride, k, dilation in steps]
        form |= {"pads": None, "output_shape": [max(n - d.number(0, 3), 1) for n in full]}
    inputs = [d.floats(2, groups * each, *size), d.floats(groups * each, filters, *kernel)]
    return Case("ConvTranspose", [*inputs, d.maybe(d.floats(groups * filters))], {**form, "group": groups})


@draws
def pool(d):
    kernel, size, form = window(d, d.pick(1, 2, 2, 3))
    op = d.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool")
    if "SAME" in form["auto_pad"]:
        # With a stride beyond the kernel, ONNX Runtime's pads are negative.
        form["strides"] = np.minimum(form["strides"], kernel).tolist()
    form |= {"kernel_shape": kernel, "ceil_mode": d.number(0, 1) if form["auto_pad"] == "NOTSET" else 0}
    if op == "AveragePool" and form["ceil_mode"]:
        form["dilations"] = None
    own = {"MaxPool": "storage_order", "AveragePool": "count_include_pad", "LpPool": "p"}[op]
    x = d.floats(2, 3, *size)
    x = d.pick(x, x, x.astype("d"), (x * 2).astype("int8")) if op == "MaxPool" else x
    outputs = d.number(1, 2) if op == "MaxPool" else 1
    return Case(op, [x], {**form, own: d.number(0, 1) + 2 * (op == "LpPool")}, outputs, 22, any_rank=True)


@draws
def resize(d):
    mode = d.pick("nearest", "nearest", "linear", "cubic")
    mappings = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_crop_and_resize"
    form = {"mode": mode, "coordinate_transformation_mode": d.pick(*mappings.split()), "extrapolation_value": 7.0}
    form |= {"nearest_mode": d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")}
    form |= {"antialias": d.pick(0, 0, 1) * (mode != "nearest"), "cubic_coeff_a": d.pick(-0.75, -0.5)}
    form |= {"exclude_outside": d.number(0, 1) * (mode == "cubic"), "axes": d.maybe([2, 3])}
    x, front = d.floats(2, 3, *d.numbers(2, 4, 9)), 0 if form["axes"] else 2
    region = None
    if form["coordinate_transformation_mode"] == "tf_crop_and_resize":
        region = np.array([0] * front + [0.13, -0.21] + [1] * front + [0.87, 1.17], "f")
    if d.number(0, 1):
        return Case(
            "Resize", [x, region, np.array([1] * front + [d.pick(0.3, 0.5, 1.5, 2, 3) for _ in "hw"], "f")], form
        )
    if form["axes"]:
        form["keep_aspect_ratio_policy"] = d.pick("stretch", "not_larger", "not_smaller")
    return Case("Resize", [x, region, None, int64([2, 3][:front] + d.numbers(2, 2, 14))], form)


@draws
def pad(d):
    shape, mode = d.shape(smallest=4), d.pick("constant", "reflect", "edge", "wrap")
    axes = d.maybe(d.axes(len(shape)))
    pads = d.ints(2 * len(shape if axes is None else axes), d.pick(0, -1), 3 if mode != "reflect" else 1)
    return Case("Pad", [d.floats(*shape), pads, d.maybe(d.floats()), axes], {"mode": mode})


@draws
def slices(d):
    shape = d.shape(smallest=d.pick(0, 1, 1))
    axes = d.axes(len(shape))
    steps = int64([d.pick(1, 1, 2, 3, -1, -2) for _ in axes])
    starts = int64([d.pick(*d.numbers(4, -7, 7), BIG, -BIG - 1) for _ in axes])
    ends = int64([d.pick(*d.numbers(3, -7, 7), BIG if step > 0 else -BIG - 1) for step in steps])
    return Case("Slice", [d.floats(*shape), starts, ends, axes, steps])


@draws
def gather(d):
    shape = d.shape()
    x, axis, dtype = d.floats(*shape), d.axis(len(shape)), d.pick("int32", "int64")
    op = d.pick("Gather", "GatherElements", "GatherND")
    if op == "GatherND":
        batch = d.number(0, len(shape) - 1)
        outer = [*shape[:batch], *d.shape(0, 2)]
        columns = [d.ints(outer, -size, size - 1) for size in shape[batch : d.number(batch + 1, len(shape))]]
        return Case(op, [x, np.stack(columns, -1)], {"batch_dims": batch})
    outer = d.shape(0, 2, 0) if op == "Gather" else [d.number(1, size) for size in shape]
    return Case(op, [x, d.ints(outer, -shape[axis], shape[axis] - 1, dtype)], {"axis": axis}, any_rank=True)


@draws
def scatter(d):
    shape, mode, dtype = d.shape(), d.pick("none", "add", "mul", "max", "min"), d.pick("f", "int32")
    x = (d.floats(*shape) * 3).astype(dtype)
    if d.number(0, 1):
        axis, outer = d.axis(len(shape)), [d.number(1, size) for size in shape]
        if mode == "none":
            outer[axis] = 1
        inputs = [x, d.ints(outer, -shape[axis], shape[axis] - 1), (d.floats(*outer) * 3).astype(dtype)]
        return Case("ScatterElements", inputs, {"axis": axis, "reduction": mode})
    depth, outer = d.number(1, len(shape)), [1] if mode == "none" else d.shape(1, 2)
    indices = np.stack([d.ints(outer, -size, size - 1) for size in shape[:depth]], -1)
    return Case("ScatterND", [x, indices, (d.floats(*outer, *shape[depth:]) * 3).astype(dtype)], {"reduction": mode})


@draws
def reduction(d):
    name = d.pick("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
    x = d.floats(*d.shape(smallest=1 if name == "Mean" else d.pick(0, 1, 1, 1)))
    x = np.abs(x) if name == "LogSum" else d.pick(x, x, x.astype("d"))
    x = (x * 3).astype("int32") if name in ("Sum", "Mean", "Max", "L1", "L2") and x.size and d.number(0, 2) == 0 else x
    form = {"keepdims": d.number(0, 1), "noop_with_empty_axes": d.number(0, 1)}
    return Case(f"Reduce{name}", [x, d.pick(*[d.axes(x.ndim, 0)] * 3, None)], form, any_rank=True)


@draws
def along_an_axis(d):
    x = d.floats(*d.shape())
    ties, axis, (first, second) = np.round(x), d.axis(x.ndim), d.numbers(2, 0, 1)
    return d.pick(
        Case(d.pick("ArgMax", "ArgMin"), [ties], {"axis": axis, "keepdims": first, "select_last_index": second}),
        Case(
            "TopK",
            [d.pick(ties, ties.astype("int64")), int64([d.number(0, x.shape[axis])])],
            {"axis": axis, "largest": first},
            2,
        ),
        Case("CumSum", [x, int64(axis)], {"exclusive": first, "reverse": second}, any_rank=True),
        Case(d.pick("Softmax", "LogSoftmax", "Hardmax"), [x], {"axis": axis}, opset=d.pick(11, 13)),
        Case("Unique", [ties + 0], {"axis": d.maybe(axis), "sorted": first}, 4),
        Case("Compress", [x, d.ints(x.shape[axis], 0, 1, bool)], {"axis": d.maybe(axis)}, any_rank=True),
        Case("OneHot", [d.ints(x.shape, -5, 5), int64(4), d.floats(2)], {"axis": d.axis(x.ndim + 1)}),
        Case("LpNormalization", [ties], {"axis": axis, "p": 1 + first}, any_rank=True),
    )


@draws
def shapes(d):
    x = d.floats(*d.shape(2))
    axis, block = d.axis(x.ndim), d.number(1, 3)
    ones = int64([place - d.pick(0, x.ndim) for place, size in enumerate(x.shape) if size == 1])
    first = d.number(0, x.shape[axis])
    return d.pick(
        Case("Reshape", [x, int64(d.pick([0, -1], [-1, 0], [1, -1, x.shape[-1]], [0, 0, -1]))], any_rank=True),
        Case("Flatten", [x], {"axis": d.number(-x.ndim, x.ndim)}, any_rank=True),
        Case("Squeeze", [x, d.maybe(ones) if ones.size else None], any_rank=True),
        Case("Unsqueeze", [x, int64(d.pick([0], [-1], [x.ndim + 1, 0], [-1, 1]))], any_rank=True),
        Case(
            "Expand",
            [x, int64([2, *(d.pick(1, size if size > 1 else 3) for size in x.shape)][d.number(0, 2) :])],
            any_rank=True,
        ),
        Case("Tile", [x, d.ints(x.ndim, 0, 2)], any_rank=True),
        Case("Split", [x, int64([first, x.shape[axis] - first])], {"axis": axis}, 2, any_rank=True),
        Case("Split", [d.floats(2, d.pick(5, 6, 8))], {"axis": -1, "num_outputs": 3}, 3, any_rank=True),
        Case("Concat", [x, x * 2], {"axis": axis}, any_rank=True),
        Case("Shape", [x], {"start": d.number(-5, 5), "end": d.maybe(d.number(-5, 5))}, any_rank=True),
        Case("Trilu", [x, d.maybe(int64(d.number(-3, 3)))], {"upper": d.number(0, 1)}, any_rank=True),
        Case("DepthToSpace", [d.floats(2, 2 * block**2, 2, 3)], {"blocksize": block, "mode": d.pick("DCR", "CRD")}),
        Case("SpaceToDepth", [d.floats(2, 2, 2 * block, 3 * block)], {"blocksize": block}),
    )


@draws
def arithmetic(d):
    shape, dtype = d.shape(), d.pick("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "f", "d")
    other = [d.pick(1, size) for size in shape[d.number(0, len(shape)) :]]
    low, floats = 0 if dtype[0] == "u" else -100, dtype in "fd"
    x, y = d.ints(shape, low, 100, dtype), d.ints(other, low // 10, 9, dtype)
    y = np.where(y == 0, np.array(7, dtype), y)
    return d.pick(
        Case("Div", [x, y], any_rank=True),
        Case("Mod", [x, y], {"fmod": 1 if floats else d.number(0, 1)}, any_rank=True),
        Case("Mod", [x, y], {"fmod": 1}),
        Case("Pow", [d.ints(shape, 1, 4, d.pick("int32", "int64", "f")), d.ints(other, -2, 4, d.pick("int64", "f"))]),
        Case(
            "Range",
            [np.array(n, d.pick("int64") if not floats else dtype) for n in (*d.numbers(2, -9, 9), d.pick(-3, -1, 2))],
        ),
    )


@draws
def products(d):
    m, k, n = d.numbers(3, 1, 4)
    first, second = d.numbers(2, 0, 1)
    form = {"transA": first, "transB": second, "alpha": d.pick(1.0, 0.5), "beta": d.pick(1.0, 0.0, -2.0)}
    a, b, c = d.floats(m, k), d.floats(k, n), d.maybe(d.floats(*d.pick([], [n], [m, 1], [m, n])))
    left, right = d.pick([k], [m, k], [2, m, k], [3, 1, m, k]), d.pick([k], [k, n], [2, k, n])
    return d.pick(
        Case("Gemm", [a.T if first else a, b.T if second else b, c], form, any_rank=True),
        Case("MatMul", [d.floats(*left), d.floats(*right)], any_rank=len(right) < 3),
        Case(
            "Einsum",
            [d.floats(2, m, k), d.floats(2, k, n)],
            {"equation": d.pick("bij,bjk", "...ij, ...ja", "bij,bjk->kb")},
        ),
    )


@draws
def normalization(d):
    x = d.floats(2, 6, *d.numbers(d.number(1, 3), 2, 4)) + 3
    axis, form = d.axis(x.ndim), {"epsilon": d.pick(1e-5, 0.5)}
    scale, bias = d.floats(6), d.floats(6)
    return d.pick(
        Case("BatchNormalization", [x, scale, bias, d.floats(6), np.abs(d.floats(6))], form),
        Case("InstanceNormalization", [x, scale, bias], form),
        Case(
            "GroupNormalization",
            [x.astype("d"), scale.astype("d"), bias.astype("d")],
            {**form, "num_groups": d.pick(1, 2, 3)},
        ),
        Case(
            "LayerNormalization",
            [x, d.floats(*x.shape[axis:]), d.maybe(d.floats(*x.shape[axis:]))],
            {**form, "axis": axis},
            3,
        ),
        Case("LRN", [d.floats(2, 6, 3, 4)], {"size": d.pick(1, 3, 5), "alpha": 0.3, "beta": 0.6, "bias": 2.0}),
        Case(d.pick("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), [x]),
    )


@draws
def recurrent(d):
    op, direction = d.pick("RNN", "GRU", "LSTM"), d.pick("forward", "reverse", "bidirectional")
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[op]
    ways, (steps, batch, features, hidden) = 1 + (direction == "bidirectional"), d.numbers(4, 1, 4)
    inputs = [d.floats(steps, batch, features), *(d.floats(ways, gates * hidden, n) / 2 for n in (features, hidden))]
    inputs += [d.maybe(d.floats(ways, 2 * gates * hidden)), d.maybe(d.ints(batch, 0, steps, "int32"))]
    inputs += [d.maybe(d.floats(ways, batch, hidden)) for _ in range(1 + (op == "LSTM"))]
    form = {"direction": direction, "hidden_size": hidden, "clip": d.maybe(0.8)}
    if d.number(0, 1):
        names = ["Tanh", "Sigmoid", "Softsign", "Relu"] if d.number(0, 1) else ["HardSigmoid", "ScaledTanh", "Affine"]
        form["activations"] = [d.pick(*names) for _ in range(ways * functions)]
        if "Affine" in names:
            form |= {
                f"activation_{name}": np.abs(d.floats(ways * functions) / 2).tolist() for name in ("alpha", "beta")
            }
    if op == "LSTM":
        inputs.append(d.maybe(d.floats(ways, 3 * hidden)))
    form |= {"GRU": {"linear_before_reset": d.number(0, 1)}, "LSTM": {"input_forget": d.number(0, 1)}}.get(op, {})
    return Case(op, inputs, form, 2 + (op == "LSTM"))


@draws
def quantized(d):
    dtype = d.pick("uint8", "int8")
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = d.floats(*d.shape(2))
    axis, block = d.axis(x.ndim), d.pick(0, 0, 2)
    shape = [-(-size // 2) if place == axis % x.ndim else size for place, size in enumerate(x.shape)]
    shape = shape if block else d.pick([], [x.shape[axis]])
    scale, zero = np.abs(d.floats(*shape)) / 50 + np.float32(0.001), d.ints(shape, low, high, dtype)
    kernel, size, form = window(d, 2)
    image, weights = d.ints([2, 2, *size], 0, 255, "uint8"), d.ints([3, 2, *kernel], 0, 255, "uint8")
    tenth, middle = np.float32(0.1), np.uint8(120)
    rest = [np.abs(d.floats(3)) / 9, np.full(3, middle), np.float32(3), middle, d.ints(3, -99, 99, "int32")]
    return d.pick(
        Case("QuantizeLinear", [x, scale, zero], {"axis": axis, "block_size": block}),
        Case("DequantizeLinear", [d.ints(x.shape, low, high, dtype), scale, zero], {"axis": axis, "block_size": block}),
        Case("DynamicQuantizeLinear", [x * d.pick(0, 1, 1)], outputs=3),
        Case("ConvInteger", [image, weights, d.maybe(middle), d.maybe(middle)], form),
        Case("QLinearConv", [image, tenth, middle, weights, *rest], form),
        Case("MatMulInteger", [image, d.ints([size[1], 3], 0, 255, "uint8"), middle, d.ints(3, 0, 255, "uint8")]),
    )


@draws
def vision(d):
    rank = d.pick(2, 2, 3)
    mode = d.pick("linear", "nearest", "cubic" if rank == 2 else "linear")
    sampling = {"mode": mode, "padding_mode": d.pick("zeros", "border", "reflection"), "align_corners": d.number(0, 1)}
    corners = np.sort(d.floats(3, 2, 2) * 5 + 4, 1).reshape(3, 4)
    pooling = {"mode": d.pick("avg", "max"), "output_height": 2, "output_width": 3, "sampling_ratio": d.number(0, 2)}
    pooling |= {"coordinate_transformation_mode": d.pick("half_pixel", "output_half_pixel"), "spatial_scale": 0.7}
    limits = [int64([d.number(0, 9)]), np.float32([d.pick(0, 0.1, 0.5)]), d.maybe(np.float32([0.2]))]
    moving = [
        d.floats(2, 4, 5, 5),
        d.floats(2, 2, 2, 3),
        d.floats(2, 24, 3, 3),
        d.maybe(d.floats(2)),
        d.maybe(d.floats(2, 12, 3, 3)),
    ]
    return d.pick(
        Case("GridSample", [d.floats(2, 3, *d.numbers(rank, 2, 5)), d.floats(2, *[3] * rank, rank)], sampling),
        Case("GridSample", [d.floats(2, 3, *d.numbers(rank, 2, 5)), d.floats(2, *[3] * rank, rank) * 3], sampling),
        Case("RoiAlign", [d.floats(2, 3, 6, 7), corners, d.ints(3, 0, 1)], pooling),
        Case(
            "NonMaxSuppression",
            [np.abs(d.floats(2, 9, 4)), d.floats(2, 3, 9), *limits],
            {"center_point_box": d.number(0, 1)},
        ),
        Case(
            "DeformConv",
            moving,
            {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 1, 0, 1], "dilations": [1, 2]},
            opset=22,
        ),
        Case(
            "Col2Im",
            [d.floats(2, 12, 9), int64([5, 5]), int64([2, 3])],
            {"strides": [2, 1], "pads": [1, 1, 0, 1], "dilations": [1, 2]},
        ),
    )


@draws
def signals(d):
    parts, onesided = d.pick((1, 0), (1, 1), (2, 0))
    x, form = d.floats(2, 4, 6, parts), {"onesided": onesided, "inverse": 0 if onesided else d.number(0, 1)}
    return d.pick(
        Case("DFT", [x, d.maybe(int64(d.number(3, 8))), int64(d.pick(1, 2, -2))], form),
        Case(
            "STFT", [d.floats(2, 20, 1), int64(d.number(1, 4)), d.maybe(d.floats(8)), int64(8)], {"onesided": onesided}
        ),
    )


@draws
def tables(d):
    pieces = ["a", "fjørd", " ", "  ", "-", "--", "b c", "\t"]
    texts = np.array(["".join(d.pick(*pieces) for _ in range(d.number(0, 5))) for _ in range(6)], object).reshape(2, 3)
    labels = {"keys_floats": [0.0, 1.0, np.nan], "values_strings": ["no", "yes", "?"], "default_string": "other"}
    categories = {"cats_strings": ["a", "", " "], "cats_int64s": [4, 0, 2], "default_int64": -3}
    return d.pick(
        Case("StringSplit", [texts], {"delimiter": d.pick(None, "-", "--"), "maxsplit": d.pick(None, 0, 1, 2)}, 2),
        Case("StringSplit", [texts], {"maxsplit": d.pick(None, 0, 1, 2)}, 2),
        Case("LabelEncoder", [np.float32([[-0.0, 1, 2], [np.nan, 0, 1]])], labels, domain="ai.onnx.ml"),
        Case("CategoryMapper", [d.pick(texts, d.ints([2, 3], 0, 4))], categories, domain="ai.onnx.ml"),
        Case("Scaler", [d.floats(2, 3)], {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, -1.0]}, domain="ai.onnx.ml"),
    )
