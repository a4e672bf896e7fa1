"""The control flow of TensorFlow 1, in which Switch and Merge choose, and Enter and Exit bound a loop."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from onnxferry.graph.reachability import post_order, reached
from onnxferry.ops.definition import FormError
from onnxferry.tensorflow.from_tf.builder import TfBuilder
from onnxferry.tensorflow.from_tf.collecting import origin
from onnxferry.tensorflow.from_tf.control_flow import choose, loop, truth
from onnxferry.tensorflow.from_tf.values import Unconverted, UnconvertedError, Value, causes_of

OP_TYPES = ("Switch", "RefSwitch", "Merge", "Enter", "RefEnter", "Exit", "LoopCond", "NextIteration")
_Values = ChainMap[str, Value]
# A predicate's name, and the value that it must have.
_Condition = tuple[str, int]


class Dataflow:
    """Converts the ops that a tensor needs, each in the scope of the If or Loop that it belongs to."""

    def __init__(self, b: TfBuilder, graph: Any, convert: Callable[[Any, list[Value]], list[Value]]) -> None:
        self._b, self._graph, self._convert = b, graph, convert
        self._conditions: dict[Any, frozenset[_Condition]] = {}
        self._enters, self._merges = defaultdict(list), defaultdict(list)
        for op in graph.get_operations():
            if op.type.endswith("Enter"):
                self._enters[op.get_attr("frame_name")].append(op)
            elif op.type == "Merge":
                self._merges[op.name.rpartition("/")[0]].append(op)

    def values(self, tensors: Sequence[Any], known: _Values) -> list[Value]:
        pending = list(tensors)
        while pending:
            op = pending[-1].op
            if pending[-1].name in known:
                pending.pop()
            elif op.type == "Exit":
                self._loop(op, known)
            elif op.type == "Merge":
                self._branches(op, known)
            elif missing := [x for x in op.inputs if x.name not in known]:
                pending += missing
            else:
                inputs = [known[x.name] for x in op.inputs]
                results = inputs[:1] * len(op.outputs) if op.type in OP_TYPES else self._convert(op, inputs)
                known.update(zip((y.name for y in op.outputs), results, strict=True))
        return [known[tensor.name] for tensor in tensors]

    def _loop(self, end: Any, known: _Values) -> None:
        decision = end.inputs[0].op.inputs[1].op
        # TensorFlow lists consumers in an order that changes from run to run.
        consumers = sorted(decision.outputs[0].consumers(), key=lambda op: op.name)
        switches = [op for op in consumers if op.inputs[0].op.type == "Merge"]
        merges = [op.inputs[0].op for op in switches]
        # This also converts what the loop only reads, before the loop.
        self.values([op.outputs[0] for op in self._enters[merges[0].inputs[0].op.get_attr("frame_name")]], known)
        inputs = [known[op.inputs[0].name] for op in merges]
        if causes := causes_of(inputs):
            raise UnconvertedError(causes)

        def given(tensors: Iterable[Any], values: Sequence[Value]) -> _Values:
            return known.new_child({tensor.name: value for tensor, value in zip(tensors, values, strict=True)})

        def condition(values: Sequence[Value]) -> Value:
            return self.values(decision.inputs, given((op.outputs[0] for op in merges), values))[0]

        def body(values: Sequence[Value]) -> list[Value]:
            return self.values([op.inputs[1] for op in merges], given((op.outputs[0] for op in merges), values))

        shapes = {
            at: op.outputs[0].shape.most_specific_compatible_shape(op.inputs[1].shape) for at, op in enumerate(merges)
        }
        for switch, value in zip(switches, loop(self._b, inputs, shapes, condition, body, {}), strict=True):
            known.update({op.outputs[0].name: value for op in switch.outputs[0].consumers()})

    def _branches(self, merge: Any, known: _Values) -> None:
        if (choice := self._choice(merge)) is None:
            raise FormError("this Merge does not end a tf.cond or a tf.while_loop.")
        name = choice[0]
        # The results of one tf.cond share a scope.
        merges = {
            op: found[1]
            for op in self._merges[merge.name.rpartition("/")[0]]
            if (found := self._choice(op)) and found[0] == name
        }
        (predicate,) = self.values([self._graph.get_tensor_by_name(name)], known)
        if isinstance(predicate, Unconverted):
            raise UnconvertedError(predicate.causes)
        self.values(self._read_from_outside([x for op in merges for x in op.inputs], name), known)

        def branch(wanted: int) -> Callable[[], list[Value]]:
            return lambda: self.values([op.inputs[first ^ wanted] for op, first in merges.items()], known.new_child())

        results = choose(self._b, truth(self._b, predicate), branch(1), branch(0))  # type: ignore[arg-type]
        known.update({op.outputs[0].name: value for op, value in zip(merges, results, strict=True)})
        if any(op.outputs[1].consumers() for op in merges):
            raise FormError("the index that a Merge gives is not converted.")

    def _choice(self, merge: Any) -> _Condition | None:
        """The predicate that decides between the two inputs, and its value for the first."""
        if len(merge.inputs) != 2 or merge.inputs[1].op.type == "NextIteration":
            return None
        first, second = map(self._conditions_of, merge.inputs)
        return next(((name, value) for name, value in sorted(first - second) if (name, 1 - value) in second), None)

    def _read_from_outside(self, tensors: list[Any], predicate: str) -> list[Any]:
        by_name = self._graph.get_tensor_by_name

        def is_inside(tensor: Any) -> bool:
            return any(name == predicate for name, _ in self._conditions_of(tensor))

        def read(name: str) -> list[str]:
            return [x.name for x in by_name(name).op.inputs] if is_inside(by_name(name)) else []

        found = map(by_name, sorted(reached((tensor.name for tensor in tensors), read)))
        return [tensor for tensor in found if not is_inside(tensor) and tensor.op.type != "NextIteration"]

    def _conditions_of(self, tensor: Any) -> frozenset[_Condition]:
        """What must hold for the tensor to be computed."""

        def inputs(op: Any) -> list[Any]:
            return [x for x in op.inputs if x.op.type != "NextIteration"]

        def missing(op: Any) -> list[Any]:
            return [each for each in [*(x.op for x in inputs(op)), *op.control_inputs] if each not in self._conditions]

        for op in post_order([tensor.op], missing):
            sets = [*map(self._known_conditions, inputs(op)), *(self._conditions[each] for each in op.control_inputs)]
            self._conditions[op] = frozenset.intersection(*sets) if op.type == "Merge" else frozenset().union(*sets)
        return self._known_conditions(tensor)

    def _known_conditions(self, tensor: Any) -> frozenset[_Condition]:
        op = tensor.op
        if not op.type.endswith("Switch") or op.inputs[1].op.type == "LoopCond":
            return self._conditions[op]
        return self._conditions[op] | {(origin(op.inputs[1]).name, tensor.value_index)}
