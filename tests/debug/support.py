"""Models that the tests of view, extract and trace share."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxferry.data import flatten
from tests.onnx_models import CASES, cases, parse

EXAMPLES = Path(__file__).parents[2] / "examples"
NESTED_CASES = [*cases("control", "sequence"), CASES / "custom" / "contrib_op_in_loop"]
LOOP_IN_LOOP = CASES / "control" / "loop_in_loop_outer_initializers"
INNER = "outer_loop/body/inner_loop/body"


def same_bits(got, expected):
    def exact(values):
        return {key: (array.dtype, array.shape, array.tobytes()) for key, array in flatten(values).items()}

    return exact(got) == exact(expected)


def countdown():
    """x falls by 1 in each of 6 inner iterations. From 15.5 it is first negative, for Sqrt, at outer 2, inner 3."""
    return parse("""
    countdown (float[2] x) => (float[2] y) <int64 outer_count = {4}, int64 inner_count = {6}, float one = {1}> {
        [outer] y = Loop (outer_count, , x) <body = o (int64 i, bool go, float[2] a) => (bool again, float[2] b) {
            [inner] b, roots = Loop (inner_count, , a) <body = n (int64 j, bool on, float[2] c)
                    => (bool still, float[2] d, float[2] root) {
                [lower] d = Sub (c, one)
                [take_root] root = Sqrt (d)
                still = Identity (on)
            }>
            again = Identity (go)
        }>
    }""")


COUNTDOWN_INPUTS = {"x": np.array([15.5, 100], np.float32)}


def counter():
    """Adds 1 in each iteration, and stacks the sums."""
    return parse("""
    counter (int64 count) => (float total, float[n] sums) <float zero = {0}, float one = {1}> {
        [loop] total, sums = Loop (count, , zero) <body = b (int64 i, bool go, float sum)
                => (bool again, float next, float shown) {
            next = Add (sum, one)
            shown = Identity (next)
            again = Identity (go)
        }>
    }""")


def with_functions():
    """Block is called twice. It calls Scale, and holds a loop."""
    return parse(
        """
    main (float[n, 2] x) => (float[n, 2] y) {
        [first] h = lab.Block <factor = 2.0> (x)
        [second] y = lab.Block <factor = -3.0> (h)
    }
    <domain: "lab", opset_import: ["": 18, "lab": 1]>
    Block <factor> (given) => (made) {
        [scale] scaled = lab.Scale <by: float = @factor> (given)
        twice = Constant <value = int64 {2}> ()
        [repeat] made = Loop (twice, , scaled) <body = b (int64 i, bool go, float[n, 2] s) => (bool on, float[n, 2] t) {
            [add] t = Add (s, given)
            on = Identity (go)
        }>
    }
    <domain: "lab", opset_import: ["": 18]>
    Scale <by> (a) => (b) {
        k = Constant <value_float: float = @by> ()
        [multiply] b = Mul (a, k)
    }""",
        18,
        lab=1,
    )


def chain(count):
    names = ["x", *(f"v{at}" for at in range(count))]
    nodes = " ".join(f"[n{at}] {names[at + 1]} = Relu ({names[at]})" for at in range(count))
    return parse(f"g (float[2] x) => (float[2] {names[-1]}) {{ {nodes} }}")


def encoder(layers=4, fault=None):
    """Named as PyTorch's older exporter does. The layer of index `fault` has another weight in its `mlp`."""
    nodes, weights, last = ['["/embed/Tanh"] start = Tanh (x)'], [], "start"
    for at in range(layers):
        given = last
        for module, ops in (("attention", "MatMul Softmax Mul Tanh Add"), ("mlp", "MatMul Relu Mul Tanh Add")):
            for op in ops.split():
                name, second = f"{module}{at}{op}", {"MatMul": f", w{module}{at}", "Mul": ", x", "Add": f", {given}"}
                nodes.append(f'["/encoder/layer.{at}/{module}/{op}"] {name} = {op} ({last}{second.get(op, "")})')
                last = name
            corner = 0.6 if (module, at) == ("mlp", fault) else 0.5
            weights.append(f"float[2, 2] w{module}{at} = {{{corner}, 0.25, 0.125, 0.75}}")
    return parse(f"g (float[batch, 2] x) => (float[batch, 2] {last}) <{', '.join(weights)}> {{ {' '.join(nodes)} }}")


@dataclass
class Finding:
    path: str
    severity: str = "error"
    code: str = "E1"
    target: str = "onnx"
    message: str = "It is wrong."
    fix: str = "Mend it."
