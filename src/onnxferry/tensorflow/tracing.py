"""Walks a prepared graph, and has each node's converter add its ops to the TensorFlow graph that is being traced."""

import functools
import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxferry.analysis import values
from onnxferry.analysis.folding import fold
from onnxferry.analysis.operands import HIGHEST_RANK
from onnxferry.analysis.result import SMALL
from onnxferry.analysis.types import dims
from onnxferry.converter_table import refuse_unknown_choices, undefined
from onnxferry.data import Array
from onnxferry.errors import UnsupportedError
from onnxferry.graph import scopes
from onnxferry.graph.activations import spelled_activation
from onnxferry.graph.cutting import needed_nodes
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.op_families import SIZE_INPUTS
from onnxferry.graph.origins import origin_path
from onnxferry.graph.patterns import PatternMatcher, does_nothing
from onnxferry.graph.schemas import parameter_at, stated_attributes
from onnxferry.graph.tensors import tensor_of
from onnxferry.prepare import Prepared
from onnxferry.tensorflow.call import AbandonedError, Call, known_contents
from onnxferry.tensorflow.containers import Item, OptionalValue, SequenceValue, ValueSpec
from onnxferry.tensorflow.library import cause_of, tf
from onnxferry.tensorflow.preparation import schema_of
from onnxferry.tensorflow.profile import TfProfile
from onnxferry.tensorflow.ranks import at_any_rank
from onnxferry.tensorflow.registry import OpConverter, converters
from onnxferry.tensorflow.tensors import Computed, TensorOperand, TfConstant, WidenedTensor
from onnxferry.tensorflow.types import HALVES, INVALID

#: None stands for a value that is missing because its node was refused.
_Scope = MutableMapping[ir.Value, Item | None]


class Tracer:
    """Goes on past a node that it refuses, so that one pass finds them all."""

    def __init__(self, prepared: Prepared, profile: TfProfile) -> None:
        self._model, self._analysis, self._profile = prepared.model, prepared.analysis, profile
        self._fault, self._needed = prepared.fault, functools.cache(needed_nodes)
        self.refused: dict[ir.Node, Diagnostic] = {}
        #: Each node that computes one type in another, with the names of both.
        self.casts: dict[tuple[ir.Node, str, str], None] = {}
        self._initializers = {
            value: TfConstant.of(profile.weights, value.const_value, value)
            for graph in scopes.graphs(self._model)
            for value in graph.initializers.values()
            if value.const_value is not None
        }
        self._constants: dict[ir.Node, list[Item | None]] = {}

    def run(self, graph: ir.Graph, inputs: Mapping[ir.Value, Item | None], outer: _Scope | None = None) -> list[Item]:
        scope: _Scope = ChainMap(dict(inputs), self._initializers if outer is None else outer)  # type: ignore[arg-type]
        for node in self._needed(graph):
            scope.update(zip(node.outputs, self._outputs(node, scope), strict=True))
        if missing := [value for value in graph.outputs if value not in scope]:
            raise undefined(missing[0])
        results = [item for value in graph.outputs if (item := scope[value]) is not None]
        if len(results) < len(graph.outputs):
            raise AbandonedError
        return results

    def _outputs(self, node: ir.Node, scope: _Scope) -> list[Item | None]:
        given = [value for value in node.inputs if value is not None]
        try:
            if missing := [value for value in given if value not in scope]:
                raise undefined(missing[0])
            if node in self._constants:
                return self._constants[node]
            if fault := self._fault(node, needs_shapes=False):
                self.refused[node] = fault
            elif all(scope[value] is not None for value in given):
                with tf.name_scope(re.sub(r"[^A-Za-z0-9]+", "_", origin_path(node))[-80:].strip("_") or "node") as name:
                    self._profile.note_scope(name, node)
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
            self.refused[node] = Diagnostic(node, str(error))
        except INVALID as error:
            self.refused[node] = Diagnostic(node, f"its inputs or attributes do not fit: {cause_of(error)}")
        return [_stand_in(value) for value in node.outputs]

    def _convert(self, node: ir.Node, scope: _Scope) -> list[Item | None]:
        def run(body: ir.Graph, inputs: Sequence[Item]) -> list[Item]:
            if len(inputs) != len(body.inputs):
                raise UnsupportedError(f"its body takes {len(body.inputs)} inputs, but is given {len(inputs)}.")
            read = dict.fromkeys(value for inner in body for value in inner.inputs if value is not None)
            given = {value: scope[value] for value in read if value in scope} | dict(
                zip(body.inputs, inputs, strict=True)
            )
            return self.run(
                body, {value: item and self._profile.shielded(item) for value, item in given.items()}, scope
            )

        def note_cast(source: str, target: str) -> None:
            self.casts[node, source, target] = None

        declared, schema = converters()[node.domain, node.op_type], schema_of(self._model, node)
        assert schema is not None
        refuse_unknown_choices(node.op_type, stated_attributes(node))
        inputs = [None if value is None else scope[value] for value in node.inputs]
        call = Call(
            node, schema, self._model.opset_imports[node.domain], inputs, self._analysis, self._profile, run, note_cast
        )
        given = [item for item in inputs if item is not None]
        outputs = _folded(call) or at_any_rank(functools.partial(_with_known_sizes, declared), call)
        if self._profile.built_in_only and (activation := _hinted_activation(call, scope, outputs[0])):
            outputs = [activation]
        for item in [*given, *outputs] if node.op_type != "Constant" else ():
            if isinstance(item, TensorOperand) and item.narrow:
                note_cast(item.narrow.name.lower(), item.dtype.name)
        return outputs


def _applied(declared: OpConverter, call: Call) -> list[Item | None]:
    """The converter's results, one for each output, in the types that the schema ties to the inputs'."""
    formal = call.schema.inputs
    by_type = {
        parameter_at(formal, place).type_str: item
        for place, item in enumerate(call.inputs)
        if isinstance(item, TensorOperand) and parameter_at(formal, place).is_homogeneous
    }
    if declared.precise:
        wide = [
            WidenedTensor(item) if isinstance(item, TensorOperand) and item.dtype in HALVES else item
            for item in call.inputs
        ]
        call = replace(call, inputs=wide)
    results = declared.convert(call)
    results = [*results, *[None] * len(call.node.outputs)] if isinstance(results, tuple) else [results]
    outputs: list[Item | None] = []
    for place in range(len(call.node.outputs)):
        item = results[place] if place < len(results) else None
        if item is None and call.wants(place):
            raise UnsupportedError(f"output {place} does not exist with these inputs and attributes.")
        if item is not None and not isinstance(item, TensorOperand | SequenceValue | OptionalValue):
            item = Computed(item)
        source = by_type.get(parameter_at(call.schema.outputs, place).type_str)
        if isinstance(item, TensorOperand) and source is not None:
            if declared.precise and source.dtype in HALVES:
                item = Computed(tf.cast(item.get(item.order), source.dtype), item.order)
            item.narrow = source.narrow
        outputs.append(item)
    return outputs


def _hinted_activation(call: Call, scope: _Scope, y: Item | None) -> Item | None:
    """The node's output with a hint at LiteRT's own op, if it ends a GELU or a hard swish that is spelled out."""
    if not isinstance(y, Computed) or not y.dtype.is_floating or y.shape is None:
        return None
    matcher = PatternMatcher(does_nothing, lambda _: True, lambda value: known_contents(scope.get(value)))
    spelled = spelled_activation(matcher, call.node)
    if spelled is None or not isinstance(x := scope[spelled.x], TensorOperand) or x.shape is None or x.rank != y.rank:
        return None
    options = {"approximate": True} if spelled.attributes.get("approximate") == "tanh" else {}
    built_in = "GELU" if spelled.op_type == "Gelu" else "HARD_SWISH"
    return Computed(call.profile.hint(y.get(y.order), built_in, x.get(y.order), **options), y.order)


def _folded(call: Call) -> list[Item | None] | None:
    """The outputs as constants, if the inputs are small ones. None too if the node fails: it may never be reached."""
    constants = [item for item in call.inputs if isinstance(item, TfConstant) and item.small]
    if not constants or len(constants) < sum(item is not None for item in call.inputs):
        return None
    # The gradient must reach a weight.
    if any(item.source and item.source.trainable for item in constants) and not _is_setting(call.node):
        return None
    arrays = fold(call.node, call.opset, [known_contents(item) for item in call.inputs], SMALL)
    return None if arrays is None else _constants(call, arrays)


def _is_setting(node: ir.Node) -> bool:
    """Whether its result decides a shape, and so is of more use as a constant."""
    users = [use for value in node.outputs for use in value.uses()]
    return any(use.idx in SIZE_INPUTS.get(use.node.op_type, ()) for use in users) or node.op_type == "Shape"


def _constants(call: Call, arrays: Sequence[Array]) -> list[Item | None]:
    made = [TfConstant.of(call.profile.weights, tensor_of(array)) for array in arrays]
    return [*made, *[None] * (len(call.node.outputs) - len(made))]


def _with_known_sizes(declared: OpConverter, call: Call) -> list[Item | None]:
    """Converts the node. If it computes with a shape, its outputs keep what is known of that shape."""
    arrays = _known_sizes(call)
    if arrays and all(array.dtype != object for array in arrays):
        return _constants(call, arrays)
    outputs = _applied(declared, call)
    for output, array in zip(outputs, arrays, strict=False):
        if isinstance(output, Computed) and output.dtype.is_integer:
            output.known = array
    return outputs


def _known_sizes(call: Call) -> Sequence[Array]:
    tensors = [item for item in call.inputs if isinstance(item, TensorOperand)]
    if call.node.domain or call.node.op_type not in values.OPS or len(tensors) < sum(map(bool, call.inputs)):
        return ()
    are_sizes = (x.dtype in (tf.int32, tf.int64) and x.count is not None and x.count <= HIGHEST_RANK for x in tensors)
    if call.node.op_type != "Shape" and not all(are_sizes):
        return ()
    contents = [None if call.node.op_type == "Shape" else known_contents(item) for item in call.inputs]
    return call.infer(contents).contents


def _stand_in(value: ir.Value) -> Item | None:
    """Something of the value's type and shape, if those are known, with which to try the nodes that follow."""
    if not isinstance(value.type, ir.TensorType) or not value.dtype or value.shape is None:
        return None
    kind = ValueSpec.declared(value.type, dims(value))
    return Computed(tf.raw_ops.Placeholder(dtype=kind.dtype, shape=kind.shape), narrow=kind.narrow)
