"""Random models of Loop, If, Scan and SequenceMap, three deep, each with its meaning written out in NumPy."""

import itertools
import random
from collections import defaultdict

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
SHAPE = [2, 3]
ELEMENTWISE = {"Add": np.add, "Sub": np.subtract, "Max": np.maximum, "Tanh": np.tanh, "Neg": np.negative}


class Scope:
    """A graph being built. Each of `steps` computes some of its values into a dict of all names."""

    def __init__(self, prefix, visible):
        self.prefix, self.visible = prefix, list(visible)
        self.nodes, self.initializers, self.steps, self.own = [], [], [], []


class Nesting:
    """`expected[path][iteration]` is each float value, and `runs[path]` the iterations in which each body ran."""

    def __init__(self, seed):
        self.chance, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.counter, self.constants, self.matrices = itertools.count(), {}, []
        self.expected, self.runs = defaultdict(dict), {}
        self.inputs = {"x": self.numbers.standard_normal(SHAPE, np.float32)}
        top = Scope("", ["x"])
        top.own.append("x")
        result = self.fill(top, depth=3)
        graph = helper.make_graph(top.nodes, "top", [info("x")], [info(result)], top.initializers)
        self.model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
        self.outputs = {result: self.run(top, self.constants | self.inputs, ())[result]}

    def run(self, scope, values, iteration):
        values = dict(values)
        for step in scope.steps:
            step(values, iteration)
        for name in scope.own:
            self.expected[scope.prefix + name][iteration] = values[name]
        if scope.prefix:
            self.runs[scope.prefix[:-1]].append(iteration)
        return values

    def name(self):
        return f"v{next(self.counter)}"

    def constant(self, scope, array):
        name = self.name()
        self.constants[name] = array
        if self.chance.random() < 0.5:
            scope.initializers.append(numpy_helper.from_array(array, name))
        else:
            scope.nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
        return name

    def add(self, scope, op, inputs, function, *, shaped=True, **attributes):
        name = self.name()
        scope.nodes.append(helper.make_node(op, inputs, [name], f"n{name}", **attributes))
        scope.steps.append(lambda values, _: values.update({name: function(*(values[each] for each in inputs))}))
        if shaped:
            scope.visible.append(name)
            scope.own.append(name)
        return name

    def pick(self, scope):
        return self.chance.choice(scope.visible)

    def fill(self, scope, depth):
        """Returns a value that depends on the nested part."""
        self.matrices.append(self.constant(scope, self.numbers.standard_normal((3, 3), np.float32)))
        last = self.add(scope, "MatMul", [scope.visible[-1], self.chance.choice(self.matrices)], np.matmul)
        for _ in range(self.chance.randint(0, 2)):
            op = self.chance.choice(list(ELEMENTWISE))
            last = self.add(scope, op, [last, self.pick(scope)][: ELEMENTWISE[op].nin], ELEMENTWISE[op])
        if depth:
            # ONNX Runtime cannot load a SequenceMap within another.
            kinds = [self.loop, self.loop, self.branch, self.scan, *[self.mapping] * ("map" not in scope.prefix)]
            last = self.chance.choice(kinds)(scope, last, depth - 1)
        self.matrices.pop()
        return self.add(scope, "Tanh", [self.add(scope, "Add", [last, self.pick(scope)], np.add)], np.tanh)

    def body(self, scope, node, label, given, depth):
        inner = Scope(f"{scope.prefix}{node}/{label}/", scope.visible + given)
        inner.own += given
        self.runs[inner.prefix[:-1]] = []
        return inner, self.fill(inner, depth)

    def finish(self, scope, node, step, *results):
        scope.nodes.append(node)
        scope.steps.append(step)
        scope.visible += results
        scope.own += results

    def loop(self, scope, start, depth):
        node, index, going, again, state, result = (self.name() for _ in range(6))
        count = self.chance.choice([0, 1, 2, 2, 3, 3])
        inner, following = self.body(scope, node, "body", [state], depth)
        inner.nodes.append(helper.make_node("Identity", [going], [again]))
        shape = self.chance.choice([SHAPE, None])
        inputs = [info(index, INT64, []), info(going, BOOL, []), info(state, shape=shape)]
        outputs = [info(again, BOOL, []), info(following, shape=shape)]
        graph = helper.make_graph(inner.nodes, node, inputs, outputs, inner.initializers)

        def step(values, iteration):
            values[result] = values[start]
            for at in range(count):
                values[result] = self.run(inner, values | {state: values[result]}, (*iteration, at))[following]

        given = [self.constant(scope, np.array(count)), self.constant(scope, np.array(True)), start]
        self.finish(scope, helper.make_node("Loop", given, [result], node, body=graph), step, result)
        return result

    def branch(self, scope, start, depth):
        node, result = self.name(), self.name()
        total = self.add(scope, "ReduceSum", [start], np.sum, shaped=False, keepdims=0)
        threshold = self.constant(scope, np.array(self.chance.uniform(-1, 1), np.float32))
        condition = self.add(scope, "Greater", [total, threshold], np.greater, shaped=False)
        bodies = {label: self.body(scope, node, label, [], depth) for label in ("then_branch", "else_branch")}
        graphs = {
            label: helper.make_graph(inner.nodes, label, [], [info(last, shape=None)], inner.initializers)
            for label, (inner, last) in bodies.items()
        }

        def step(values, iteration):
            inner, last = bodies["then_branch" if values[condition] else "else_branch"]
            values[result] = self.run(inner, values, iteration)[last]

        self.finish(scope, helper.make_node("If", [condition], [result], node, **graphs), step, result)
        return result

    def scan(self, scope, start, depth):
        node, state, piece, result = (self.name() for _ in range(4))
        slices = self.constant(scope, self.numbers.standard_normal([2, *SHAPE], np.float32))
        backward = self.chance.randint(0, 1)
        inner, following = self.body(scope, node, "body", [piece, state], depth)
        graph = helper.make_graph(inner.nodes, node, [info(state), info(piece)], [info(following)], inner.initializers)

        def step(values, iteration):
            values[result] = values[start]
            for at, array in enumerate(values[slices][:: -1 if backward else 1]):
                given = {state: values[result], piece: array}
                values[result] = self.run(inner, values | given, (*iteration, at))[following]

        attributes = {"body": graph, "num_scan_inputs": 1, "scan_input_directions": [backward]}
        self.finish(scope, helper.make_node("Scan", [start, slices], [result], node, **attributes), step, result)
        return result

    def mapping(self, scope, start, depth):
        node, item, mapped = f"map_{self.name()}", self.name(), self.name()
        items = self.add(scope, "SequenceConstruct", [start, self.pick(scope)], lambda *both: both, shaped=False)
        inner, last = self.body(scope, node, "body", [item], depth)
        graph = helper.make_graph(inner.nodes, node, [info(item)], [info(last)], inner.initializers)

        def step(values, iteration):
            given = enumerate(values[items])
            values[mapped] = [self.run(inner, values | {item: array}, (*iteration, at))[last] for at, array in given]

        self.finish(scope, helper.make_node("SequenceMap", [items], [mapped], node, body=graph), step)
        return self.add(scope, "SequenceAt", [mapped, self.constant(scope, np.array(1))], lambda both, at: both[at])


def info(name, dtype=FLOAT, shape=SHAPE):
    return helper.make_tensor_value_info(name, dtype, shape)
