"""Seeded graphs with nested control flow, shared weights and scoped names. ONNXFERRY_DRAWS=200 looks much harder."""

import itertools
import os
import random

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper

from tests.onnx_models import normal, parse
from tests.torch.support import assert_agree, written

SCOPES = ["", "/a/", "/a/b/", "/a/c/", "/blocks.0/", "/blocks.1/", "/blocks.1/fc/", "/seq/seq.0/", "/seq/seq.1/"]
WORDS = ["t", "t", "t", "query", "state", "step", "rows", "dtype", "len", "mask"]
WEIGHTS = {"a.b.weight": (3, 3), "blocks.1.fc.weight": (3, 3), "w": (3, 3), "a.b.bias": (3,), "gain": (3,)}
FIXED = {"zero": np.array(0), "two": np.array(2), "axis": np.array([0]), "half": np.float32(-0.5)}


def declared(name, kind=1, shape=None):
    return helper.make_tensor_value_info(name, kind, shape)


class Program:
    """Each value in a pool is a matrix of the input's shape."""

    def __init__(self, seed):
        self.dice, self.numbers, self.nodes, self.scope = random.Random(seed), itertools.count(), [], ""

    def name(self):
        return f"{self.dice.choice(WORDS)}{next(self.numbers)}"

    def op(self, op_type, *inputs, count=1, **attributes):
        outputs = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, f"{self.scope}n{outputs[0]}", **attributes))
        return outputs[0] if count == 1 else outputs

    def body(self, inputs, pool, depth, count, first=list):
        outer, self.nodes = self.nodes, []
        pool = self.steps(pool, self.dice.randint(0, 4), depth + 1)
        results = [*first(), *(self.op("Identity", self.dice.choice(pool[-4:])) for _ in range(count))]
        outputs = [declared(name, 9, []) for name in results[:-count]]
        outputs += [declared(name, shape=[None, 3]) for name in results[-count:]]
        graph, self.nodes = helper.make_graph(self.nodes, "body", inputs, outputs), outer
        return graph

    def is_positive(self, x):
        return self.op("Greater", self.op("ReduceSum", x, keepdims=0), "half")

    def steps(self, pool, count, depth=0):
        for _ in range(count):
            self.scope = self.dice.choice(SCOPES) if self.dice.random() < 0.4 else self.scope
            pool = [*pool, *self.step(pool, depth)]
        return pool

    def step(self, pool, depth):
        op, pick = self.op, self.dice.choice
        a, b, matrix = pick(pool[-2:]), pick(pool), pick([*WEIGHTS][:3])
        kind = pick(["unary", "binary", "linear", "attend", "split", "sizes", *["if", "loop", "scan"] * (depth < 2)])
        if kind == "unary":
            return [op(pick(["Relu", "Tanh", "Sigmoid", "Identity"]), op("Add", a, pick([b, "half"])))]
        if kind == "binary":
            return [op(pick(["Add", "Sub", "Max"]), a, b), op("Mul", b, pick(["gain", "half"]))]
        if kind == "linear":
            matrix = pick([matrix, op("Transpose", matrix), op("Identity", matrix)])
            return [op("Add", op("MatMul", a, matrix), pick(["a.b.bias", "gain", b]))]
        if kind == "attend":
            return [op("MatMul", op("Softmax", op("MatMul", op("Tanh", a), op("Transpose", op("Tanh", b)))), b)]
        if kind == "split":
            return op("Split", op("Concat", a, b, axis=1), count=2, axis=1, num_outputs=2)
        if kind == "sizes":
            return [op("Div", op("Reshape", a, op("Shape", b)), op("Cast", op("Size", b), to=1))]
        if kind == "if":
            then, otherwise = (self.body([], pool, depth, 2) for _ in "12")
            return op("If", self.is_positive(a), count=2, then_branch=then, else_branch=otherwise)
        states = [self.name() for _ in "12"]
        inputs = [declared(name, shape=[None, 3]) for name in states]
        if kind == "scan":
            body = self.body(
                [*inputs, declared(item := self.name(), shape=[None, 3])], [*pool, item, *states], depth, 3
            )
            items = op("Concat", op("Unsqueeze", a, "axis"), op("Unsqueeze", b, "axis"), axis=0)
            *results, rows = op("Scan", a, b, items, count=3, body=body, num_scan_inputs=1)
        else:
            inputs = [declared(self.name(), 7, []), declared(going := self.name(), 9, []), *inputs]
            condition = pick([lambda: [op("Identity", going)], lambda: [self.is_positive(states[0])]])
            body = self.body(inputs, [*pool, *states], depth, 3, condition)
            trips = pick(["two", op("Gather", op("Shape", a), "zero")])
            *results, rows = op("Loop", trips, op("Equal", "two", "two"), a, b, count=3, body=body)
        return [*results, op("ReduceSum", rows, "axis", keepdims=0)]

    def model(self):
        pool = self.steps(["x", "y"], 12)
        outputs = [declared(self.op("Identity", name)) for name in [*pool[-3:], self.dice.choice(pool)]]
        arrays = FIXED | {name: normal(*WEIGHTS[name], seed=seed) / 2 for seed, name in enumerate(WEIGHTS)}
        tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
        graph = helper.make_graph(self.nodes, "g", [declared(name, shape=["n", 3]) for name in "xy"], outputs, tensors)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ONNXFERRY_DRAWS", "12"))))
def test_a_drawn_program_agrees_with_onnx_runtime_and_trains_in_float64(seed, tmp_path):
    module, _ = written(model := Program(seed).model(), tmp_path)
    feeds = [{name: normal(rows, 3, seed=rows + place) for place, name in enumerate("xy")} for rows in (1, 3)]
    assert_agree(module, model, *feeds)
    assert len([*module.parameters()]) <= len(WEIGHTS)
    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in feeds[1].values()]
    results = module.double().train()(*inputs)
    assert {result.dtype for result in results} == {torch.float64}
    sum(result.sum() for result in results).backward()
    np.testing.assert_array_equal([x.detach() for x in inputs], [*feeds[1].values()])


def test_a_loops_counter_has_the_shape_that_its_body_declares(tmp_path):
    body = "b (int64[1] i, bool[1] c) => (bool[1] d, int64[1] row) { d = Less(i, last) row = Identity(i) }"
    model = parse(f"g (int64 n, bool[1] go, int64 last) => (int64[?, 1] y) {{ y = Loop<body = {body}>(n, go) }}")
    feeds = [{"n": np.array(3), "go": np.array([True]), "last": np.array(last)} for last in (1, 5)]
    assert_agree(written(model, tmp_path / "out")[0], model, *feeds)
