"""The inferred shapes, values and constraints, held against what ONNX Runtime computes."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from onnxferry.analysis.symbolic import Expr, broadcast, evaluate, maximum, minimum, symbol
from onnxferry.analysis.types import dims
from onnxferry.analysis.walk import analyse
from onnxferry.io.loading import load_model
from onnxferry.ops.registry import load_registry
from tests.onnx_models import parse

ENDS = [-(2**63), -7, -3, -1, 0, 1, 2, 5, 2**31 - 1, 2**63 - 1]


def ints(*numbers):
    return f"Constant<value_ints=[{', '.join(map(str, numbers))}]>()"


def shapes_of(text, opset=18, **domains):
    model = load_model(parse(text, opset, **domains))
    analysis = analyse(model, load_registry())
    return {value.name: dims(value) for node in model.graph for value in node.outputs}, analysis


def held_to_ort(proto, assignments):
    """Checks every claim at each assignment of sizes. Returns how many runs and how many claims that took."""
    model = load_model(proto)
    analysis = analyse(model, load_registry())
    values = [value for node in model.graph for value in node.outputs if value.name]
    del proto.graph.output[:], proto.graph.value_info[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in values)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    runs = claims = 0
    for given in assignments:
        sizes = dict(given)
        feeds = {
            x.name: np.ones([evaluate(size, sizes) for size in dims(x)], x.dtype.numpy()) for x in model.graph.inputs
        }
        broken = [constraint for _, constraint in analysis.violations(sizes)]
        if any(constraint.assumed for constraint in broken):
            continue
        try:
            results = session.run(None, feeds)
        except (Fail, InvalidArgument, RuntimeException):
            continue
        where = f"at {given} in {onnx.printer.to_text(proto)}"
        # ONNX Runtime overlooks many a mismatch between empty tensors.
        if all(result.size for result in results):
            assert not broken, f"{broken[0]} {where}"
        elif broken:
            continue
        runs += 1
        for value, result in zip(values, results, strict=True):
            shape = dims(value)
            assert shape is None or len(shape) == result.ndim, f"{value.name} {where}"
            pairs = list(zip(shape or (), result.shape, strict=False))
            if value in analysis.contents:
                pairs += zip(analysis.contents[value].ravel().tolist(), result.ravel().tolist(), strict=True)
            for claimed, real in pairs:
                if isinstance(claimed, Expr) and claimed.name:
                    sizes.setdefault(claimed.name, real)
                found = evaluate(claimed, sizes)
                assert found in (None, real), f"{value.name}: {claimed} is {real} {where}"
                claims += found is not None
    return runs, claims


def random_step(random, x, y):
    """Nodes that make the tensor `y` of four axes from `x`, and perhaps from the input `other`."""

    def pick(*choices):
        return choices[random.integers(len(choices))]

    axis, kernel, stride, pad = pick(2, 3, -1), pick(1, 2, 3), pick(1, 2, 3), pick(0, 1)
    pads = f"pads=[{min(pad, kernel - 1)}, 0, {pick(0, kernel - 1)}, {min(pad, kernel - 1)}]"
    padding = pick(pads, pads, 'auto_pad="VALID"', 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"')
    window = f"kernel_shape=[{kernel}, {kernel}], strides=[{stride}, {pick(1, 2)}], {padding}"
    weights = f"{y}s = {ints(2, 2, kernel, kernel)} {y}w = ConstantOfShape({y}s)"
    size = f"{y}s = Shape<start=2, end=3>({pick(x, 'other')}) {y}k = {ints(pick(-2, 1, 2, 3))}"
    size += f" {y}n = {pick('Add', 'Sub', 'Mul', 'Div', 'Min', 'Max')}({y}s, {y}k)"
    cut = f"{y}a = {ints(axis)} {y}b = {ints(pick(*ENDS))}"
    scales = f"Constant<value_floats=[1.0, 1.0, {pick(0.5, 1.5, 2.0, 0.3)}, {pick(1.0, 3.0)}]>()"
    return pick(
        f"{y} = Add({x}, other)",
        f"{y} = Concat<axis={axis}>({x}, {pick(x, 'other')})",
        f"{y} = Transpose<perm=[0, 1, 3, 2]>({x})",
        f"{y} = MatMul({x}, other)",
        f"{weights} {y} = {pick('Conv', 'ConvTranspose')}<{window}>({x}, {y}w)",
        f"{y} = {pick('MaxPool', 'AveragePool')}<{window}, ceil_mode={pick(0, 1)}>({x})",
        f"{cut} {y}e = {ints(pick(*ENDS))} {y}t = {ints(pick(1, 1, 2, -1, -2))} "
        f"{y} = Slice({x}, {y}b, {y}e, {y}a, {y}t)",
        f"{size} {cut} {y} = Slice({x}, {pick(f'{y}b, {y}n', f'{y}n, {y}b')}, {y}a)",
        f"{y}p = {ints(0, 0, pick(-1, 0, 2), 1, 0, 0, 1, 0)} {y} = Pad({x}, {y}p)",
        f"{y}f = {scales} {y} = Resize({x}, , {y}f)",
        f"{y}, {y}r = Split<axis={axis}, num_outputs=2>({x})",
        f"{size} {y}h = {ints(0, 2)} {y}m = {ints(-1)} {y}c = Concat<axis=0>({y}h, {y}n, {y}m) "
        f"{y} = Reshape({x}, {y}c)",
        f"{size} {y}h = {ints(1, 1, 1)} {y}c = Concat<axis=0>({y}h, {y}n) {y} = {pick('Expand', 'Tile')}({x}, {y}c)",
        f"{size} {y}l = Squeeze({y}n) {y}o = Constant<value_int={pick(0, 1, 4)}>() {y}d = Constant<value_int="
        f"{pick(1, 2, -1)}>() {y}r = Range({y}o, {y}l, {y}d) {y}z = Sub({y}r, {y}r) {y} = Gather<axis=3>({x}, {y}z)",
    )


def test_no_claim_about_a_random_graph_is_false():
    random, runs, claims = np.random.default_rng(0), 0, 0
    for _ in range(250):
        steps = " ".join(random_step(random, f"v{place}", f"v{place + 1}") for place in range(3))
        proto = parse(f"g (float[N, 2, H, W] v0, float[N, 2, A, B] other) => (v3) {{ {steps} }}", 19)
        assignments = []
        for _ in range(8):
            height, width = random.choice([1, 1, 2, 3, 4, 7, 12], 2).tolist()
            a, b = int(random.choice([1, height, width])), int(random.choice([1, width, 5]))
            assignments.append({"N": int(random.integers(1, 3)), "H": height, "W": width, "A": a, "B": b})
        counts = held_to_ort(proto, assignments)
        runs, claims = runs + counts[0], claims + counts[1]
    assert runs > 500
    assert claims > 10 * runs


def test_arithmetic_on_sizes_equals_that_on_numbers():
    random = np.random.default_rng(0)
    grid = [{"a": a, "b": b} for a, b in itertools.product([0, 1, 2, 5, 33], repeat=2)]

    def draw(depth):
        """An expression, and its value at each point of the grid."""
        if not depth:
            leaf = ["a", "b", -3, 1, 2, 4][random.integers(6)]
            return symbol(leaf) if isinstance(leaf, str) else leaf, np.array([point.get(leaf, leaf) for point in grid])
        (x, xs), (y, ys), k = draw(depth - 1), draw(random.integers(depth)), int(random.choice([-2, 2, 3, 4, 6]))
        choices = [
            lambda: (x + y, xs + ys),
            lambda: (x - y, xs - ys),
            lambda: (x * y, xs * ys),
            lambda: (x // k, xs // k),
            lambda: (x % k, xs % k),
            lambda: (x // (y * y + 1), xs // (ys * ys + 1)),
            lambda: (minimum(x, y), np.minimum(xs, ys)),
            lambda: (maximum(x, y), np.maximum(xs, ys)),
        ]
        return choices[random.integers(len(choices))]()

    for _ in range(600):
        size, expected = draw(3)
        assert [evaluate(size, point) for point in grid] == expected.tolist(), size


def test_either_of_two_symbols_may_be_the_one_that_is_broadcast():
    size = broadcast(symbol("a"), symbol("b"))
    assert [evaluate(size, {"a": a, "b": b}) for a, b in [(1, 5), (5, 1), (0, 1), (1, 1)]] == [5, 5, 0, 1]


def test_a_cache_grows_by_the_new_tokens():
    shapes, _ = shapes_of("g (float[N, past] a, float[N, new] b) => (y) { y = Concat<axis=1>(a, b) }")
    assert shapes["y"] == (symbol("N"), symbol("past") + symbol("new"))


def test_a_name_that_reads_like_a_sum_is_only_a_name():
    proto = parse("g (float[past] a, float[total] b) => (y) { y = Add(a, b) }")
    proto.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "past + 1"
    assert held_to_ort(proto, [{"past": 4, "past + 1": 4}, {"past": 1, "past + 1": 7}]) == (2, 2)


def test_strides_join_and_a_skip_connection_tells_which_sizes_work():
    shapes, analysis = shapes_of(
        """g (float[1, 1, H] x) => (y) {
            a = MaxPool<kernel_shape=[2], strides=[2]>(x)  b = MaxPool<kernel_shape=[4], strides=[4]>(a)
            s = Constant<value_floats=[1.0, 1.0, 8.0]>()  up = Resize(b, , s)  y = Concat<axis=1>(x, up) }"""
    )
    assert str(shapes["b"][2]) == "H // 8"
    assert [height for height in range(1, 30) if not analysis.violations({"H": height})] == [8, 16, 24]


def test_a_stale_declaration_is_not_believed():
    text = """g (float[N, 3] x, int64[K] s) => (y) <float[1, 3] a, float[7, 7] b> {
        a = Neg(x)  b = Reshape(a, s)  y = Neg(b) }"""
    shapes, _ = shapes_of(text)
    assert (shapes["a"], shapes["y"]) == ((symbol("N"), 3), None)


def test_sizes_of_one_iteration_do_not_leave_a_loop():
    proto = parse(
        """g (float[N, 2] x) => (y) {
            s = Shape<end=1>(x)  n = Squeeze(s)
            y, kept, stack = Loop(n, , x, x) <body = b (int64 i, bool c, float[1, 2] grown, float[1, 2] same) => (
                bool d, float[1, 2] more, float[1, 2] next, float[1, 2] each) {
                d = Identity(c)  more = Concat<axis=0>(grown, x)  next = Neg(same)  each = Neg(x) }> }""",
        18,
    )
    for value in [*proto.graph.node[2].attribute[0].g.input[2:], *proto.graph.node[2].attribute[0].g.output[1:]]:
        value.type.tensor_type.ClearField("shape")
    model = load_model(proto)
    analyse(model)
    grown, kept, stack = map(dims, model.graph[2].outputs)
    n = symbol("N")
    assert (grown[0].is_named, grown[1], kept, stack) == (False, 2, (n, 2), (n, n, 2))
    assert held_to_ort(proto, [{"N": 1}, {"N": 3}])[0] == 2


def test_sizes_pass_through_functions_and_custom_ops():
    shapes, _ = shapes_of(
        """g (float[N, L] x) => (y) { a = local.Twice(x)  b = com.microsoft.Gelu(a)  y = Flatten<axis=0>(b) }
        <domain: "local", opset_import: ["": 18]> Twice (p) => (q) { q = Concat<axis=1>(p, p) }""",
        local=1,
        com_microsoft=1,
    )
    assert shapes["y"] == (1, 2 * symbol("N") * symbol("L"))


@pytest.mark.parametrize("step", ["Concat<axis=0>({0}, other)", "MaxPool<kernel_shape=[2], strides=[2]>({0})"])
def test_expressions_do_not_grow_without_bound(step):
    nodes = " ".join(f"a{i} = {step.format(f'v{i}')} v{i + 1} = Add(a{i}, v{i})" for i in range(60))
    shapes, _ = shapes_of(f"g (float[N, 1, H] v0, float[M, 1, H] other) => (v60) {{ {nodes} }}")
    assert len(str(shapes["v60"])) < 1000
