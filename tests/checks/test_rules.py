"""For each rule, a model with that one fault, and the same model without it."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import helper

from onnxferry.checks.rules import all_rules
from onnxferry.ops.ort_kernels import own_block_size
from tests.checks.support import adapted, branches, edited, found, function, graph, loop, with_weights
from tests.onnx_models import normal, saved

FLAG, COUNT, DOUBLES = "bool c, float[2, 3] x", "int64 n, float[2, 3] x", ("double[2, 3] x", "double[2, 3] y")
RELU = "[n] y = Relu(x)"


@dataclass
class Case:
    #: Makes the faulty model if given true, else the sound one.
    make: object
    path: str
    severity: str = "error"
    target: str = "ort-cpu"
    repairable: bool = False
    fixture: str = ""


def changed(edit, nodes=RELU, **options):
    return lambda bad: edited(graph(nodes, **options), edit if bad else id)


def either(faulty, sound, *arguments, **options):
    return lambda bad: graph(faulty if bad else sound, *arguments, **options)


def weighted(edit):
    def make(bad):
        model = with_weights(graph("[n] y = Add(x, w)"), w=normal(2, 3))
        return edited(model, lambda model: bad and edit(model.graph.initializer[0]))

    return make


def external(location):
    def edit(tensor):
        onnx.external_data_helper.set_external_data(tensor, location)
        tensor.ClearField("raw_data")

    return edit


def attribute(name, value):
    return lambda model: model.graph.node[0].attribute.append(helper.make_attribute(name, value))


def convolution(dtype, channels=1):
    model = graph("[n] y = Conv(x, w)", f"{dtype}[1, 1, 4, 4] x", f"{dtype}[1, 1, 3, 3] y")
    return with_weights(model, w=normal(1, channels, 2, 2).astype({"float": "f4", "double": "f8"}[dtype]))


def squeeze_if(size):
    test = "s = Shape<start = 1>(x)  c = Equal(s, one)"
    then, otherwise = "[squeeze] r = Squeeze(x, one)  p = Unsqueeze(r, one)", "q = Neg(x)"
    kind = f"float[2, {size}]"
    return graph(f"{test}  {branches(then, otherwise, 'p', 'q')}", f"{kind} x", f"{kind} y", "int64[1] one = {1}")


def clipped(dtype):
    held = f"{dtype} low = {{-1}}, {dtype} high = {{1}}"
    return graph("r = Relu(x)  [n] y = Clip(r, low, high)", f"{dtype}[3] x", f"{dtype}[3] y", held)


def recurrent(layout):
    model = graph(
        f"[n] y = RNN<hidden_size = 2, layout = {layout}>(x, w, r)", "float[2, 2, 3] x", "float[?, ?, ?, 2] y"
    )
    return with_weights(model, w=normal(1, 2, 3), r=normal(1, 2, 2))


def dilated(padding):
    model = graph(f"[n] y = Conv<{padding}, dilations = [2, 2]>(x, w)", "float[N, 1, 8, 8] x", "float[N, 1, 8, 8] y")
    return with_weights(model, w=normal(1, 1, 3, 3))


def flattened(first):
    model = graph("[n] a = Reshape(x, s)  y = MatMul(a, w)", "float[N, 2, 3] x", "float[N, 4] y")
    return with_weights(model, s=np.int64([first, -1]), w=normal(6, 4))


def two_lengths(second):
    nodes = (
        "a = Neg(x)  b = Relu(a)  q = ReduceSum(b, one)  c = Neg(z)  d = Tanh(c)  e = Mul(d, q)  y = ReduceSum(e, one)"
    )
    return graph(nodes, f"float[2, L, 4] x, float[2, {second}, 4] z", "float[2, 1, 4] y", "int64[1] one = {1}")


def blocked_convolution(bad, sizes=None):
    depth, filters = sizes or ((3, 8) if (own_block_size() == 16) == bad else (12, 16))
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17, "com.microsoft.nchwc" : 1]>'
        f"g (float[1, {depth}, 2, 2] x) => (float[1, {filters}, 2, 2] y) {{ [n] y = com.microsoft.nchwc.Conv(x, w) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(filters, depth, 1, 1), "w"))
    return model


@pytest.fixture
def nchwc():
    if own_block_size() is None:
        pytest.skip("ONNX Runtime has no NCHWc ops here")


CASES = {
    "negative-size": Case(
        lambda bad: graph(RELU, f"float[{-1 if bad else 'N'}, 3] x", "float[?, 3] y"), "x", "warning", repairable=True
    ),
    "loop-input-shape": Case(
        changed(
            lambda model: model.graph.node[0].attribute[0].g.input[0].type.tensor_type.ClearField("shape"),
            loop("t = Neg(s)"),
            inputs=COUNT,
        ),
        "loop",
        repairable=True,
    ),
    "weights-as-inputs": Case(
        lambda bad: with_weights(graph("y = Add(x, w)", f"float[2, 3] x{', float[3] w' * bad}"), w=normal(3)),
        "",
        "warning",
    ),
    "unused-import": Case(lambda bad: graph(RELU, com_microsoft=40 if bad else 1), "", repairable=True),
    "run-fails": Case(
        lambda bad: dilated('auto_pad = "SAME_UPPER"' if bad else "pads = [2, 2, 2, 2]"), "n", repairable=True
    ),
    "stale-shape": Case(
        lambda bad: graph(
            "[n] h = Relu(x)  s = Shape<end = 1>(h)  f = Cast<to = 1>(s)  y = Div(h, f)",
            "float[N, 4] x",
            "float[N, 4] y",
            f"float[{2 if bad else 'N'}, 4] h",
        ),
        "n",
        repairable=True,
    ),
    "shared-size-name": Case(lambda bad: two_lengths("L" if bad else "M"), "z", "warning", repairable=True),
    "traced-size": Case(lambda bad: flattened(1 if bad else 0), "n", "warning", repairable=True),
    "traced-constant": Case(
        lambda bad: graph(
            "a = Reshape(x, s)  [n] y = Div(a, c)",
            "float[T, 6] x",
            "float[T, 2, 3] y",
            f"int64[3] s = {{{5 if bad else 0}, 2, 3}}, float c = {{5}}",
        ),
        "n",
        "warning",
    ),
    "one-size-only": Case(
        lambda bad: with_weights(
            graph(
                "[n] y = Concat<axis = 1>(x, w)" if bad else "y = Concat<axis = 0>(x, w)",
                "float[N, 3] x",
                "float[?, ?] y",
            ),
            w=normal(5, 3),
        ),
        "n",
        "warning",
    ),
    "not-run": Case(
        lambda bad: (
            graph(
                "s = Add(k, far)  [n] y = Gather(x, s)", "float[2, 3] x, int64 k", "float[3] y", "int64 far = {1000000}"
            )
            if bad
            else graph(RELU)
        ),
        "n",
        "note",
    ),
    "malformed": Case(changed(attribute("alpha", 2.0), "[n] y = Elu<alpha = 1.0>(x)"), "n"),
    "duplicate-name": Case(either("a = Neg(x) [n] a = Abs(a) y = Neg(a)", "a = Neg(x) b = Abs(a) y = Neg(b)"), "n"),
    "undefined-value": Case(either("[n] a = Add(x, z) y = Neg(a)", "a = Add(x, x) y = Neg(a)"), "n"),
    "outer-value-returned": Case(
        lambda bad: graph(branches("", first="float[2, 3] x") if bad else branches("p = Identity(x)"), FLAG),
        "choose",
        repairable=True,
    ),
    "cycle": Case(either("[n] a = Add(x, b) b = Neg(a) y = Neg(b)", "a = Add(x, x) b = Neg(a) y = Neg(b)"), "n"),
    "unsorted-nodes": Case(
        either("[n] y = Neg(a) a = Abs(x)", "a = Abs(x) y = Neg(a)"), "n", "warning", repairable=True
    ),
    "shadowed-name": Case(
        either(loop("t = Neg(x)", "float[2, 3] x"), loop("t = Neg(s)"), COUNT), "loop", "warning", repairable=True
    ),
    "duplicate-node-name": Case(
        either("[n] a = Abs(x) [n] y = Neg(a)", "[m] a = Abs(x) [n] y = Neg(a)"), "Neg#1", repairable=True
    ),
    "unnamed-graph": Case(changed(lambda model: model.graph.ClearField("name")), "", "warning", repairable=True),
    "recursive-function": Case(
        lambda bad: graph("y = local.F(x)", after=function(f"[n] b = {'local.F' if bad else 'Neg'}(a)"), local=1),
        "local::F/n",
    ),
    "outside-data": Case(weighted(external("../weights.bin")), "n"),
    "external-data": Case(weighted(external("weights.bin")), "n"),
    "tensor-data": Case(weighted(lambda tensor: setattr(tensor, "raw_data", tensor.raw_data[:8])), "n"),
    "nan-weights": Case(
        weighted(lambda tensor: setattr(tensor, "raw_data", np.float32([1, 2, 3, np.nan, 5, 6]).tobytes())),
        "n",
        "warning",
    ),
    "lbann-attribute": Case(changed(attribute("lbannOp", "relu")), "n", repairable=True),
    "unknown-attribute": Case(either("[n] y = Elu<alfa = 1.0>(x)", "y = Elu<alpha = 1.0>(x)"), "n"),
    "bad-attribute": Case(either("[n] y = Concat(x)", "y = Concat<axis = 0>(x)"), "n"),
    "wrong-arity": Case(either("[n] y = Neg(x, x)", "y = Neg(x)"), "n"),
    "type-mismatch": Case(either("[n] a = Add(x, n) y = Neg(a)", "y = Add(x, x)", COUNT), "n", repairable=True),
    "wrong-type": Case(
        lambda bad: graph(RELU, "int32[3] x", "int32[3] y", opset=13 if bad else 14), "n", repairable=True
    ),
    "shape-mismatch": Case(lambda bad: convolution("float", 2 if bad else 1), "n"),
    "impossible-reshape": Case(
        lambda bad: graph(
            "[n] y = Reshape(x, s)", "float[N, 4, 4] x", "float[N, ?] y", f"int64[2] s = {{0, {16 - bad}}}"
        ),
        "n",
    ),
    "index-out-of-range": Case(
        lambda bad: graph("[n] y = Gather(x, i)", outputs="float[3] y", held=f"int64 i = {{{1 + bad}}}"), "n"
    ),
    "invalid-node": Case(either("[n] y = Softmax<axis = 2>(x)", "y = Softmax<axis = 1>(x)"), "n"),
    "branch-mismatch": Case(
        either(branches("p = Cast<to = 7>(x)", first="int64[2, 3] p"), branches("p = Neg(x)"), FLAG), "choose"
    ),
    "loop-mismatch": Case(
        either(loop("t = Cast<to = 11>(s)", given="double[2, 3] t"), loop("t = Neg(s)"), COUNT), "loop"
    ),
    "dead-branch": Case(lambda bad: squeeze_if(3 if bad else "N"), "choose/then_branch/squeeze", repairable=True),
    "missing-shape": Case(
        lambda bad: graph(RELU, outputs="float[] y" if bad else "float[2, 3] y"), "y", "warning", repairable=True
    ),
    "wrong-declaration": Case(
        lambda bad: graph("[n] a = Abs(x) y = Add(a, x)", held=f"float[2, {3 + bad}] a"),
        "n",
        "warning",
        repairable=True,
    ),
    "ir-version": Case(changed(lambda model: setattr(model, "ir_version", 99)), "", repairable=True),
    "opset-version": Case(lambda bad: graph(RELU, opset=25 if bad else 24), "", "warning", "tensorrt", repairable=True),
    "missing-opset": Case(
        lambda bad: graph("[n] y = ai.onnx.ml.Binarizer(x)", **{} if bad else {"ai_onnx_ml": 1}),
        "n",
        target="onnx",
        repairable=True,
    ),
    "op-not-in-opset": Case(lambda bad: graph("[n] y = Gelu(x)", opset=17 if bad else 20), "n", repairable=True),
    "function-opset": Case(
        lambda bad: graph("y = local.F(x)", after=function("[n] b = Softmax(a)", opset=11 if bad else 16), local=1),
        "local::F/n",
        target="onnx",
        repairable=True,
    ),
    "undefined-op": Case(either("[n] a = acme.Foo(x) y = Neg(a)", RELU, acme=1), "n"),
    "custom-op": Case(
        either("[n] y = com.microsoft.Gelu(x)", RELU, com_microsoft=1), "n", target="onnx", repairable=True
    ),
    "another-processor": Case(blocked_convolution, "n", repairable=True, fixture="nchwc"),
    "unknown-processor": Case(
        lambda bad: blocked_convolution(False, (3, 16) if bad else None), "n", "warning", fixture="nchwc"
    ),
    "nonstandard-op": Case(
        either(
            "[n] y = SimplifiedLayerNormalization(x, w)", "y = LayerNormalization(x, w)", held="float[3] w = {1, 2, 3}"
        ),
        "n",
        "warning",
        repairable=True,
    ),
    "sequence": Case(lambda bad: graph(RELU, f"float[2, 3] x{', seq(float[3]) s' * bad}"), "s", target="tensorrt"),
    "unsupported-op": Case(either("[n] y = Swish(x)", RELU, opset=24), "n", target="tensorrt", repairable=True),
    "no-kernel": Case(lambda bad: convolution("double" if bad else "float"), "n", repairable=True),
    "restriction": Case(
        lambda bad: graph("[n] y = Dropout(x, r, c)", f"{FLAG}, float r") if bad else graph("y = Dropout(x)"),
        "n",
        target="tensorrt",
    ),
    "not-built": Case(
        lambda bad: graph("[n] y = NonZero(x)", outputs="int64[2, ?] y") if bad else graph(RELU),
        "n",
        "warning",
        "tensorrt",
        fixture="builder",
    ),
    "foldable-if": Case(lambda bad: squeeze_if(1 if bad else "N"), "choose", "note", "tensorrt", repairable=True),
    "lost-precision": Case(lambda bad: graph(RELU, *DOUBLES * bad), "n", "warning", "tensorrt"),
    "cpu-fallback": Case(either("[n] y = Acos(x)", "y = Cos(x)"), "n", "note", "ort-cuda"),
    "unconverted": Case(
        either("[n] y = Softsign(x)", RELU, opset=18), "n", target="lbann", repairable=True, fixture="fake_converter"
    ),
    "onnx-checker": Case(
        lambda bad: graph(
            "a = Abs(x) [n] b = Neg(a) y = Neg(b)", "float[N] x", "float[N] y", "float[2] a, float[3] b" * bad
        ),
        "n",
        target="onnx",
        repairable=True,
    ),
    "optimizer-fails": Case(lambda bad: clipped("double" if bad else "float"), "n", repairable=True),
    "runtime-refuses": Case(lambda bad: recurrent(int(bad)), "n", repairable=True),
    "runtime-crashes": Case(
        either("a = Abs(x) [n] b = Asinh(a) y = Neg(b)", RELU), "n", target="tensorrt", fixture="fake_tensorrt"
    ),
    "runtime-hangs": Case(either("y = Acosh(x)", RELU), "", target="tensorrt", fixture="fake_tensorrt"),
}


def test_every_rule_has_a_case():
    # These need a damaged file, given inputs, or a stand-in for the runtime: see test_trial.py.
    elsewhere = ["unreadable", "fails-on-inputs", "optimized-run-fails"]
    assert sorted([*CASES, *elsewhere]) == sorted(rule.code for rule in all_rules())


@pytest.fixture(params=CASES)
def case(request):
    if CASES[request.param].fixture:
        request.getfixturevalue(CASES[request.param].fixture)
    return request.param, CASES[request.param]


def test_the_fault_alone_is_found_at_its_place(case, tmp_path):
    code, case = case
    timeout = 1 if code == "runtime-hangs" else 60
    model = saved(case.make(True), tmp_path / "model.onnx")
    assert found(model, case.target, timeout=timeout) == [(code, case.severity, case.path)]


def test_without_the_fault_nothing_is_found(case):
    _, case = case
    assert found(case.make(False), case.target) == []


@pytest.mark.parametrize("case", [code for code, case in CASES.items() if case.repairable], indirect=True)
def test_adapt_repairs_it(case, tmp_path):
    _, case = case
    assert found(adapted(case.make(True), case.target, tmp_path), case.target) == []
