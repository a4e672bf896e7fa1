"""Walks a prepared graph, and has each node's converter add its ops to the TensorFlow graph that is being traced."""

import functools
import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.origins import origin_path
from onnxferry.prepare import Prepared
from onnxferry.tensorflow.call import AbandonedError, Call, Context
from onnxferry.tensorflow.containers import Item, Kind, OptionalValue, SequenceValue, shielded
from onnxferry.tensorflow.library import cause_of, tf
from onnxferry.tensorflow.preparation import schema_of
from onnxferry.tensorflow.ranks import at_any_rank
from onnxferry.tensorflow.registry import Converter, converters
from onnxferry.tensorflow.tensors import SMALL, UNKNOWN, Computed, Constant, Tensor, Widened
from onnxferry.tensorflow.types import HALVES, INVALID, UnsupportedError

#: None stands for a value that is missing because its node was refused.
_Scope = MutableMapping[ir.Value, Item | None]
_MOST_SIZES = 64


class Tracer:
    """Goes on past a node that it refuses, so that one pass finds them all."""

    def __init__(self, prepared: Prepared, context: Context) -> None:
        self._model, self._context = prepared.model, context
        self._unfit = set(prepared.refused)
        self.refused: dict[ir.Node, str] = {}
        #: Each node that computes one type in another, with the names of both.
        self.casts: dict[tuple[ir.Node, str, str], None] = {}
        self._initializers = {
            value: Constant.of(context.weights, value.const_value)
            for graph in scopes.graphs(self._model)
            for value in graph.initializers.values()
            if value.const_value is not None
        }
        self._constants: dict[ir.Node, list[Item | None]] = {}

    def run(self, graph: ir.Graph, inputs: Mapping[ir.Value, Item | None], outer: _Scope | None = None) -> list[Item]:
        scope: _Scope = ChainMap(dict(inputs), self._initializers if outer is None else outer)  # type: ignore[arg-type]
        for node in graph:
            scope.update(zip(node.outputs, self._outputs(node, scope), strict=True))
        if undefined := [value.name for value in graph.outputs if value not in scope]:
            raise UnsupportedError(f"nothing computes the output {undefined[0]!r}.")
        results = [item for value in graph.outputs if (item := scope[value]) is not None]
        if len(results) < len(graph.outputs):
            raise AbandonedError
        return results

    def _outputs(self, node: ir.Node, scope: _Scope) -> list[Item | None]:
        given = [value for value in node.inputs if value is not None]
        try:
            if undefined := [value.name for value in given if value not in scope]:
                raise UnsupportedError(f"nothing computes its input {undefined[0]!r}.")
            if node in self._constants:
                return self._constants[node]
            if node not in self._unfit and all(scope[value] is not None for value in given):
                with tf.name_scope(re.sub(r"[^A-Za-z0-9]+", "_", origin_path(node))[-80:].strip("_") or "node"):
                    outputs = self._convert(node, scope)
                # An earlier trace of its loop may have assumed too much.
                self.refused.pop(node, None)
                if node.op_type == "Constant":
                    # A body that is traced again must find the same variables.
                    self._constants[node] = outputs
                return outputs
        except AbandonedError:
            pass
        except UnsupportedError as error:
            self.refused[node] = str(error)
        except INVALID as error:
            self.refused[node] = f"its inputs or attributes do not fit: {cause_of(error)}"
        return [_stand_in(value) for value in node.outputs]

    def _convert(self, node: ir.Node, scope: _Scope) -> list[Item | None]:
        def run(body: ir.Graph, inputs: Sequence[Item]) -> list[Item]:
            if len(inputs) != len(body.inputs):
                raise UnsupportedError(f"its body takes {len(body.inputs)} inputs, but is given {len(inputs)}.")
            read = dict.fromkeys(value for inner in body for value in inner.inputs if value is not None)
            given = {value: scope[value] for value in read if value in scope} | dict(
                zip(body.inputs, inputs, strict=True)
            )
            return self.run(body, {value: item and shielded(item) for value, item in given.items()}, scope)

        def note_cast(source: str, target: str) -> None:
            self.casts[node, source, target] = None

        declared, schema = converters()[node.domain, node.op_type], schema_of(self._model, node)
        assert schema is not None
        inputs = [None if value is None else scope[value] for value in node.inputs]
        call = Call(node, schema, inputs, self._context, run, note_cast)
        given = [item for item in inputs if item is not None]
        outputs = None
        if declared.folds and not declared.random and given and all(isinstance(i, Constant) and i.small for i in given):
            outputs = _folded(declared, call)
        outputs = outputs or at_any_rank(functools.partial(_with_known_sizes, declared), call)
        for item in [*given, *outputs] if node.op_type != "Constant" else ():
            if isinstance(item, Tensor) and item.narrow:
                note_cast(item.narrow.name.lower(), item.dtype.name)
        return outputs


def _applied(declared: Converter, call: Call) -> list[Item | None]:
    """The converter's results, one for each output, in the types that the schema ties to the inputs'."""
    formal = call.schema.inputs
    by_type = {
        formal[min(place, len(formal) - 1)].type_str: item
        for place, item in enumerate(call.inputs)
        if isinstance(item, Tensor) and formal[min(place, len(formal) - 1)].is_homogeneous
    }
    if declared.precise:
        wide = [Widened(item) if isinstance(item, Tensor) and item.dtype in HALVES else item for item in call.inputs]
        call = replace(call, inputs=wide)
    results = declared.convert(call)
    results = [*results, *[None] * len(call.node.outputs)] if isinstance(results, tuple) else [results]
    outputs: list[Item | None] = []
    for place in range(len(call.node.outputs)):
        item = results[place] if place < len(results) else None
        if item is None and call.wants(place):
            raise UnsupportedError(f"output {place} does not exist with these inputs and attributes.")
        if item is not None and not isinstance(item, Tensor | SequenceValue | OptionalValue):
            item = Computed(item)
        source = by_type.get(call.schema.outputs[min(place, len(call.schema.outputs) - 1)].type_str)
        if isinstance(item, Tensor) and source is not None:
            if declared.precise and source.dtype in HALVES:
                item = Computed(tf.cast(item.get(item.order), source.dtype), item.order)
            item.narrow = source.narrow
        outputs.append(item)
    return outputs


def _folded(declared: Converter, call: Call) -> list[Item | None] | None:
    """The outputs as constants. None if one is large, or if the node fails: it may never be reached."""
    try:
        with tf.init_scope():
            outputs = _applied(declared, call)
            for place, item in enumerate(outputs):
                if isinstance(item, Tensor) and not isinstance(item, Constant):
                    if (item.count or 0) > SMALL:
                        return None
                    outputs[place] = made = call.constant(item.get().numpy(), item.dtype)
                    made.narrow = item.narrow
    except INVALID:
        return None
    return outputs


def _with_known_sizes(declared: Converter, call: Call) -> list[Item | None]:
    """Converts the node. If it rearranges a shape, it is also run on what is known of that shape."""
    moved = call.inputs[declared.moves] if declared.moves else []
    partly = [_partly(item) for item in moved]
    settings = call.inputs[len(moved) :]
    if (
        all(item is None or isinstance(item, Constant) for item in moved)
        or any(known is None for known in partly)
        or all((known == UNKNOWN).all() for known in partly)
        or not all(item is None or (isinstance(item, Constant) and item.small) for item in settings)
    ):
        return _applied(declared, call)
    hints = _folded(declared, replace(call, inputs=[*map(call.constant, partly), *settings])) or []
    arrays = [hint.array() for hint in hints if isinstance(hint, Constant)]
    if arrays and all(UNKNOWN not in array for array in arrays):
        return [call.constant(array, call.tensor(0).dtype) for array in arrays]
    outputs = _applied(declared, call)
    for output, array in zip(outputs, arrays, strict=False):
        if isinstance(output, Computed):
            output.known = array
    return outputs


def _partly(item: Item | None) -> Any:
    if (
        not isinstance(item, Tensor)
        or item.dtype not in (tf.int32, tf.int64)
        or not 0 < (item.count or 0) <= _MOST_SIZES
    ):
        return None
    found = item.array() if item.known is None else item.known
    return np.full(item.sizes(), UNKNOWN) if found is None else found.astype(np.int64)


def _stand_in(value: ir.Value) -> Item | None:
    """Something of the value's type and shape, if those are known, with which to try the nodes that follow."""
    if not isinstance(value.type, ir.TensorType) or not value.dtype or value.shape is None:
        return None
    kind = Kind.declared(value.type, value.shape)
    return Computed(tf.raw_ops.Placeholder(dtype=kind.dtype, shape=kind.shape), narrow=kind.narrow)
