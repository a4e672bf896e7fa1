"""Runs many iterations of an observed Loop in one call of the runtime, which stacks every value of the body.

A call from Python costs several times as much as an iteration of a few small nodes. Whatever is unusual about a batch,
its iterations are stepped through in its place.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array, Data
from onnxferry.errors import OnnxferryError
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.constants import fixed_tensor
from onnxferry.graph.randomness import is_random
from onnxferry.runtime.control import LoopBatch
from onnxferry.runtime.pieces import computing_nodes, piece

# A loop must have run this many iterations for a second session to be worth loading.
_STEPPED_FIRST = 64
_FEWEST_ROWS, _MOST_ROWS, _MOST_BYTES = 8, 1024, 2**20
_INT64, _BOOL = ir.TensorType(ir.DataType.INT64), ir.TensorType(ir.DataType.BOOL)


@runtime_checkable
class BatchObserver(Protocol):
    def batch_limit(self, node: ir.Node) -> int:
        """How many iterations of this Loop it could now take at once."""

    def take_batch(self, node: ir.Node, indices: range, columns: Mapping[ir.Value, Array]) -> bool:
        """Is shown the body's values, each stacked. If it returns False, the iterations are stepped through."""


def can_batch(body: ir.Graph) -> bool:
    """Another session would draw other numbers, and round float16 elsewhere."""
    values = [*scopes.defined(body), *body.outputs]
    is_exact = all(isinstance(v.type, ir.TensorType) and v.dtype != ir.DataType.FLOAT16 for v in values)
    return is_exact and not any(is_random(node) or any(scopes.bodies(node)) for node in body)


class LoopBatcher:
    def __init__(
        self,
        model: ir.Model,
        node: ir.Node,
        load: Callable[[ir.Model], Callable[[Mapping[str, Data]], dict[str, Any]]],
        observer: BatchObserver,
    ) -> None:
        self._model, self._node, self._load, self._observer = model, node, load, observer
        body = self._body = node.attributes["body"].as_graph()
        self._nodes = computing_nodes(body)
        made = [value for each in self._nodes for value in each.outputs if value.name]
        self._stacked = list(dict.fromkeys([*made, *body.outputs]))
        # ONNX Runtime stacks whatever has as many bytes.
        self._unsure = [value for value in self._stacked if value.shape is None or not value.shape.is_static()]
        used = [*body.inputs, *(value for each in self._nodes for value in scopes.reads(each)), *body.outputs]
        self._read = [value for value in dict.fromkeys(used) if value not in set(made)]
        #: What a batch needs from the scope.
        self.captured = [v for v in self._read[len(body.inputs) :] if fixed_tensor(model, v) is None]
        self._session: Callable[[Sequence[Data]], list[Any]] | None = None
        self._to_step: float = _STEPPED_FIRST
        self._rows = 1

    def run(self, inputs: Sequence[Any], most: float, captured: Callable[[], Sequence[Data]]) -> LoopBatch | None:
        """Up to `most` iterations from the one that has these inputs. None if that one is to be stepped through."""
        if self._to_step > 0:
            self._to_step -= 1
            return None
        if (most := min(most, self._observer.batch_limit(self._node))) < _FEWEST_ROWS:
            return None
        given = [*inputs, *captured()]
        try:
            self._session = self._session or self._open(given)
            results = self._session([np.array(min(most, self._rows), np.int64), *given])
        except OnnxferryError:
            self._to_step = math.inf
            return None
        columns = dict(zip(self._stacked, results, strict=False))
        outputs = [columns[value] for value in self._body.outputs]
        first, count = inputs[0].item(), len(outputs[0])
        self._rows = min(_MOST_ROWS, _MOST_BYTES * count // sum(column.nbytes for column in results))
        self._to_step = count - 1 if self._rows >= _FEWEST_ROWS else math.inf
        # The condition and the carried values, as they come in and as they go out.
        passed = list(zip(inputs[1:], outputs, strict=False))
        if any((shapes != shapes[0]).any() for shapes in results[len(columns) :]) or any(
            before.shape != after.shape[1:] for before, after in passed
        ):
            return None
        received = [np.arange(first, first + count, dtype=np.int64).reshape(count, *inputs[0].shape)]
        received += [np.concatenate([before[None], after[:-1]]) for before, after in passed]
        columns = dict(zip(self._body.inputs, received, strict=True)) | columns
        if not self._observer.take_batch(self._node, range(first, first + count), columns):
            return None
        self._to_step = 0 if self._rows >= _FEWEST_ROWS else math.inf
        return LoopBatch(count, outputs)

    def _open(self, given: Sequence[Data]) -> Callable[[Sequence[Data]], list[Any]]:
        """It takes a trip count, the body's inputs and what that captures. It gives `_stacked`, then the shapes."""
        fed = dict(zip([*self._body.inputs, *self.captured], given, strict=True))
        made = [value for value in self._stacked if value not in self._read]
        model = piece(self._model, self._nodes, self._read, made, fed, declare_shapes=False)
        body, b = model.graph, Builder(scopes.taken_names(model))
        inputs, carried_count = list(body.inputs), len(self._body.inputs) - 2
        copies = {value.name: value for value in scopes.defined(body)}
        body.inputs.clear()
        body.outputs.clear()

        def new(kind: Any, shape: ir.Shape | None = None) -> ir.Value:
            return ir.Value(name=b.fresh_name("given"), type=kind, shape=shape)

        trips, step, going = (new(kind, ir.Shape([])) for kind in (_INT64, _INT64, _BOOL))
        carried, first = inputs[2 : 2 + carried_count], new(_INT64)
        initial = [new(value.type) for value in carried]
        body.inputs.extend([step, going, *carried])
        index = ir.Node("", "Add", [first, step], outputs=[inputs[0]], name=b.fresh_name("index"))
        stacked = [copies[v.name] if v in made else b.Identity(copies[v.name]) for v in self._stacked]
        stacked += [b.Shape(copies[value.name]) for value in self._unsure]
        passed = [b.Identity(copies[value.name]) for value in list(self._body.outputs)[: 1 + carried_count]]
        body.extend([index, *b.nodes])
        body.sort()
        body.outputs.extend([*passed, *stacked])
        results = [new(value.type) for value in [*carried, *stacked]]
        loop = ir.Node("", "Loop", [trips, inputs[1], *initial], [ir.AttrGraph("body", body)], outputs=results)
        outer = [trips, first, inputs[1], *initial, *inputs[2 + carried_count :]]
        wanted = results[carried_count:]
        model.graph = ir.Graph(outer, wanted, nodes=[loop], opset_imports=dict(body.opset_imports), name="batch")
        session = self._load(model)
        return lambda data: list(session({str(v.name): each for v, each in zip(outer, data, strict=True)}).values())
