"""Walks a traced TensorFlow graph, folds its constants, and has each other op's lowering give it in built-in ops."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.result import SMALL
from onnxferry.data import Array
from onnxferry.errors import UnsupportedError
from onnxferry.graph.reachability import reached
from onnxferry.ops.discovery import modules_below
from onnxferry.tensorflow.library import TfTensor, folded, tf
from onnxferry.tensorflow.profile import LiteRtProfile
from onnxferry.tensorflow.to_tflite.graph import LiteShape, LiteSubgraph, LiteTensor, constant, emit_all, widened
from onnxferry.tensorflow.to_tflite.kernels import copied
from onnxferry.tensorflow.types import HALVES, DType

_F = TypeVar("_F", bound=Callable[..., Any])
#: Stands where an op could not be lowered. It is a fault only if an output needs it.
REFUSED = "REFUSED"
NO_LISTS = "LiteRT has no built-in ops for a sequence whose length only a run tells."
# A folded constant may take this many bytes more than its inputs. So quantized weights are never widened in the file.
_MOST_GROWTH = 1 << 18
_LOWERINGS: dict[str, Callable[..., Any]] = {}


def lowers(op_types: str) -> Callable[[_F], _F]:
    """Declares a function of a `TfOp` and its inputs, which returns the output or a list of the outputs."""

    def declare(lower: _F) -> _F:
        _LOWERINGS.update(dict.fromkeys(op_types.split(), lower))
        return lower

    return declare


def expands(op_types: str) -> Callable[[_F], _F]:
    """The same for a function that takes and returns TensorFlow's tensors, and is made of simpler ops."""

    def declare(expand: _F) -> _F:
        lowers(op_types)(lambda op, *inputs: op.expanded(functools.partial(expand, op), inputs))
        return expand

    return declare


@functools.cache
def _lowerings() -> Mapping[str, Callable[..., Any]]:
    list(modules_below(importlib.import_module("onnxferry.tensorflow.to_tflite.lowerings")))
    return _LOWERINGS


def held_dtype(dtype: DType) -> np.dtype[Any]:
    """16-bit floats are computed in float32."""
    if dtype in HALVES:
        return np.dtype(np.float32)
    return np.dtype(object if dtype in (tf.variant, tf.resource) else dtype.as_numpy_dtype)


def blank_like(x: TfTensor, given: LiteTensor | None = None) -> LiteTensor:
    """`given` is a value of `x`, which tells what a list holds."""
    if x.dtype == tf.variant:
        if given is None:
            raise UnsupportedError(NO_LISTS)
        return LiteTensor(given.dtype, (None,))
    if x.shape.rank is None:
        raise UnsupportedError("LiteRT needs the rank of each tensor, and one here is known only in a run.")
    return LiteTensor(held_dtype(x.dtype), tuple(x.shape.as_list()))


@dataclass
class TfOp:
    """What a lowering is given."""

    raw: Any
    walker: "GraphWalker"
    #: The ONNX node that it was traced for.
    node: ir.Node | None

    @property
    def type(self) -> str:
        return str(self.raw.type)

    @property
    def shape(self) -> LiteShape:
        """That of the first output."""
        return blank_like(self.raw.outputs[0]).shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return held_dtype(self.raw.outputs[0].dtype)

    def attr(self, name: str) -> Any:
        value = self.raw.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value

    def known(self, x: LiteTensor, what: str) -> Any:
        """A constant as Python's numbers."""
        if x.data is None:
            raise UnsupportedError(f"LiteRT needs a constant for {what}.")
        return x.data.tolist()

    def expanded(self, compute: Callable[..., Any], inputs: Sequence[LiteTensor]) -> list[LiteTensor]:
        """Traces a function of TensorFlow's ops, and lowers that."""
        with tf.__internal__.FuncGraph("expansion").as_default() as graph:
            given = [tf.raw_ops.Placeholder(dtype=tf.as_dtype(x.dtype), shape=x.shape) for x in inputs]
            results = tf.nest.flatten(compute(*given))
        return self.walker.walk(graph, zip(given, inputs, strict=True), results, self.node)

    def body(self, graph: Any, arguments: Sequence[LiteTensor], outputs: Sequence[TfTensor]) -> LiteSubgraph:
        """A function as a subgraph, whose inputs are the arguments that are not constants."""
        results = self.walker.walk(graph, zip(graph.inputs, arguments, strict=True), outputs, self.node)
        return subgraph([x for x in arguments if not x.is_fixed], results)


def subgraph(inputs: list[LiteTensor], results: Sequence[LiteTensor]) -> LiteSubgraph:
    """Each output gets a tensor of its own, which an operator computes."""
    outputs: list[LiteTensor] = []
    for x in results:
        outputs.append(copied(x) if x.producer is None or x.is_fixed or x in outputs else x)
    return LiteSubgraph(inputs, outputs)


@dataclass
class GraphWalker:
    profile: LiteRtProfile
    _weights: dict[Any, LiteTensor] = field(default_factory=dict)

    def walk(
        self,
        graph: Any,
        arguments: Iterable[tuple[TfTensor, LiteTensor]],
        outputs: Sequence[TfTensor],
        outer: ir.Node | None = None,
    ) -> list[LiteTensor]:
        values = {x.name: given for x, given in arguments}
        for raw in _needed(graph, outputs):
            if raw.outputs[0].name not in values:
                op = TfOp(raw, self, self.profile.node_of(raw) or outer)
                results = self._lowered(op, [values[x.name] for x in raw.inputs])
                values.update((x.name, y) for x, y in zip(raw.outputs, results, strict=False))
        return [values[x.name] for x in outputs]

    def _lowered(self, op: TfOp, inputs: list[LiteTensor]) -> list[LiteTensor]:
        try:
            if any(x.made_by(REFUSED) and raw.shape.rank is None for x, raw in zip(inputs, op.raw.inputs, strict=True)):
                raise UnsupportedError
            results = self._folded(op, inputs)
            if results is None:
                if op.type not in _lowerings():
                    raise UnsupportedError(_missing(op.type))
                results = _lowerings()[op.type](op, *inputs)
            return results if isinstance(results, list) else [results]
        except UnsupportedError as error:
            outputs = [LiteTensor(held_dtype(x.dtype), tuple(x.shape if x.shape.rank else ())) for x in op.raw.outputs]
            return emit_all(REFUSED, inputs, outputs, node=op.node, cause=str(error))

    def _folded(self, op: TfOp, inputs: Sequence[LiteTensor]) -> Any:
        raw, outputs = op.raw, op.raw.outputs
        if op.type == "Const":
            return _constant(tf.make_ndarray(raw.get_attr("value")))
        if op.type == "Placeholder":
            if raw not in self.profile.weights.loaders:
                # It stands for the output of a node that has been refused already.
                return blank_like(outputs[0])
            key, load = self.profile.weights.loaders[raw]
            if key not in self._weights:
                self._weights[key] = _constant(load())
            return self._weights[key]
        arrays = [x.data for x in inputs if x.data is not None]
        if len(outputs) == 1 and outputs[0].shape.num_elements() == 0 and op.dtype.kind != "O":
            return constant(np.zeros(outputs[0].shape, op.dtype))
        if len(arrays) < len(inputs) or op.type in _NEVER_FOLDED:
            return None
        if op.type == "Cast" and is_quantized_weight(inputs[0]):
            return None
        room = sum(array.nbytes for array in arrays) + _MOST_GROWTH
        if any((x.shape.num_elements() or 0) * x.dtype.size > room for x in outputs):
            return None
        results = folded(raw, arrays)
        return None if results is None else [_constant(array) for array in results]


# Their lowerings handle constants without a copy, or need more than the op's kernel.
_NEVER_FOLDED = {"Identity", "IdentityN", "EnsureShape", "DeepCopy", "Transpose", "InplaceUpdate"}


def is_quantized_weight(x: LiteTensor) -> bool:
    return x.data is not None and x.dtype in (np.int8, np.uint8) and x.rank > 1


def _constant(array: Array) -> LiteTensor:
    if array.dtype == np.float16 and array.size > SMALL:
        return widened(constant(array))
    return constant(array, np.float32 if array.dtype.name in ("float16", "bfloat16") else None)


def _needed(graph: Any, outputs: Sequence[TfTensor]) -> list[Any]:
    found = reached((x.op for x in outputs), lambda op: (x.op for x in op.inputs))
    return [op for op in graph.get_operations() if op in found]


def _missing(op_type: str) -> str:
    return NO_LISTS if "TensorList" in op_type else f"LiteRT has no built-in op for TensorFlow's {op_type}."
