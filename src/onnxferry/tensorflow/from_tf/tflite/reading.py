"""Traces the subgraphs of a .tflite file."""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxferry.data import Array
from onnxferry.errors import InputError, UnsupportedError
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.ops.definition import FormError
from onnxferry.tensorflow.from_tf.tflite.builtins import BUILTINS, activated
from onnxferry.tensorflow.from_tf.values import NO_CONVERTER, refusal
from onnxferry.tensorflow.library import TfTensor, cause_of, tf
from onnxferry.tensorflow.litert import litert_module

schema = litert_module("schema_py_generated")

_OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_INT8_RANGE = {"quantization_min_val": -128, "quantization_max_val": 127}
# Given float inputs and quantized weights, these ops quantize their inputs as they run.
_HYBRID = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL")


class LiteFile:
    """A .tflite file. One without signatures gets one, whose keys are the names of its tensors."""

    def __init__(self, path: Path) -> None:
        self._path, self._data = path, path.read_bytes()
        try:
            self._model = schema.ModelT.InitFromPackedBuf(self._data, 0)
            #: By name: the subgraph, and the tensor for each key of its inputs and of its outputs.
            self.signatures = self._signatures()
        except (struct.error, IndexError, TypeError, ValueError) as error:
            raise InputError(f"{path}: this .tflite file is damaged or cut short.") from error

    def _signatures(self) -> dict[str, tuple[int, dict[str, int], dict[str, int]]]:
        def keyed(maps: Sequence[Any] | None) -> dict[str, int]:
            return {each.name.decode(): each.tensorIndex for each in maps or ()}

        def named(indices: Sequence[int]) -> dict[str, int]:
            return {(main.tensors[index].name or b"").decode() or f"tensor_{index}": index for index in indices}

        main, declared = self._model.subgraphs[0], self._model.signatureDefs or ()
        found = {s.signatureKey.decode(): (s.subgraphIndex, keyed(s.inputs), keyed(s.outputs)) for s in declared}
        return found or {"serving_default": (0, named(main.inputs), named(main.outputs))}

    def function(self, signature: str) -> Any:
        """The concrete function of a signature."""
        index, inputs, outputs = self.signatures[signature]
        graph = self._model.subgraphs[index]

        def traced(*arguments: TfTensor) -> dict[str, TfTensor]:
            values = self._run(graph, dict(zip(inputs.values(), arguments, strict=True)))
            return {name: self._value(graph, values, tensor) for name, tensor in outputs.items()}

        self._refuse(self._missing_ops(graph))
        try:
            specs = [
                tf.TensorSpec(_shape(graph.tensors[at]), _type(graph.tensors[at]), name) for name, at in inputs.items()
            ]
        except FormError as error:
            raise UnsupportedError(f"{self._path}: {error}") from error
        return tf.function(traced, autograph=False).get_concrete_function(*specs)

    def _refuse(self, causes: list[Diagnostic]) -> None:
        if causes:
            raise refusal(self._path, causes)

    def _name(self, op: Any) -> str:
        code = self._model.operatorCodes[op.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        return str(code.customCode.decode()) if code.customCode else _OP_NAMES.get(number, f"op {number}")

    def _cause(self, graph: Any, op: Any, cause: str) -> Diagnostic:
        names = [graph.tensors[index].name for index in (() if op.outputs is None else op.outputs)]
        return Diagnostic(None, cause, path=(names[0] if names and names[0] else b"?").decode(), op=self._name(op))

    def _missing_ops(self, graph: Any) -> list[Diagnostic]:
        causes = []
        for op in graph.operators or ():
            name = self._name(op)
            if name in ("IF", "WHILE"):
                causes += [cause for inner in self._bodies(op) for cause in self._missing_ops(inner)]
            elif name not in BUILTINS:
                causes.append(self._cause(graph, op, NO_CONVERTER))
            elif (
                name in _HYBRID
                and _is_quantized(graph.tensors[op.inputs[1]])
                and not _is_quantized(graph.tensors[op.outputs[0]])
            ):
                cause = (
                    "with dynamic-range quantization its results depend on LiteRT's kernels. Convert the float model."
                )
                causes.append(self._cause(graph, op, cause))
        return causes

    def _bodies(self, op: Any) -> list[Any]:
        parts = ("then", "else") if self._name(op) == "IF" else ("cond", "body")
        return [self._model.subgraphs[getattr(op.builtinOptions, f"{part}SubgraphIndex")] for part in parts]

    def _run(self, graph: Any, given: Mapping[int, TfTensor]) -> dict[int, TfTensor]:
        values = dict(given)
        for op in graph.operators or ():
            try:
                values.update(zip(op.outputs, self._results(graph, op, values), strict=True))
            except FormError as error:
                self._refuse([self._cause(graph, op, str(error))])
            except (ValueError, TypeError, IndexError, AttributeError) as error:
                self._refuse([self._cause(graph, op, f"TensorFlow has no equal of this form: {cause_of(error)}")])
        return values

    def _results(self, graph: Any, op: Any, values: dict[int, TfTensor]) -> list[TfTensor]:
        name = self._name(op)
        inputs = [None if index < 0 else self._value(graph, values, index) for index in op.inputs]
        if name in ("IF", "WHILE"):
            return self._control_flow(op, inputs)
        inputs = [
            x if x is None else _dequantized(x, graph.tensors[index])
            for x, index in zip(inputs, op.inputs, strict=True)
        ]
        results = tf.nest.flatten(BUILTINS[name](op.builtinOptions, *inputs))
        declared = [graph.tensors[index] for index in op.outputs]
        return [_stored(activated(op.builtinOptions, y), tensor) for y, tensor in zip(results, declared, strict=True)]

    def _control_flow(self, op: Any, inputs: list[TfTensor]) -> list[TfTensor]:
        def call(graph: Any, arguments: Sequence[TfTensor]) -> list[TfTensor]:
            values = self._run(graph, dict(zip(graph.inputs, arguments, strict=True)))
            return [self._value(graph, values, index) for index in graph.outputs]

        first, second = self._bodies(op)
        if self._name(op) == "IF":
            condition = tf.reshape(inputs[0], [])
            results = tf.cond(condition, lambda: call(first, inputs[1:]), lambda: call(second, inputs[1:]))
        else:
            # The file does not say which sizes the body changes. It keeps the ranks.
            shapes = [tf.TensorShape(None if x.shape.rank is None else [None] * x.shape.rank) for x in inputs]
            results = tf.while_loop(
                lambda *xs: tf.reshape(call(first, xs)[0], []), lambda *xs: call(second, xs), inputs, shapes
            )
        return list(tf.nest.flatten(results))

    def _value(self, graph: Any, values: dict[int, TfTensor], index: int) -> TfTensor:
        if index not in values:
            values[index] = tf.constant(self._contents(graph.tensors[index]))
        return values[index]

    def _contents(self, tensor: Any) -> Array:
        if tensor.isVariable or tensor.sparsity is not None or _type(tensor) == tf.string:
            raise FormError("it reads a variable, a sparse weight or a constant string, which is not converted.")
        buffer = self._model.buffers[tensor.buffer]
        # In a file of over 2 GiB, the weights follow the rest.
        data = self._data[buffer.offset : buffer.offset + buffer.size] if buffer.data is None else buffer.data
        return np.frombuffer(data, _type(tensor).as_numpy_dtype).reshape(() if tensor.shape is None else tensor.shape)


def _type(tensor: Any) -> Any:
    try:
        return tf.as_dtype(np.dtype(name) if (name := _TYPE_NAMES[tensor.type]) not in ("string", "bfloat16") else name)
    except (KeyError, TypeError) as error:
        raise FormError(f"the type {_TYPE_NAMES.get(tensor.type, tensor.type)} is not converted.") from error


def _shape(tensor: Any) -> list[int | None]:
    sizes = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    return [] if sizes is None else [None if size < 0 else int(size) for size in sizes]


def _is_quantized(tensor: Any) -> bool:
    scale = None if tensor.quantization is None else tensor.quantization.scale
    return scale is not None and bool(np.any(scale)) and _TYPE_NAMES.get(tensor.type, "").lstrip("u").startswith("int")


def _grid(tensor: Any) -> dict[str, Any]:
    """The arguments of TensorFlow's ops of quantization, which take int8 and not uint8."""
    if _type(tensor) not in (tf.int8, tf.uint8, tf.int32):
        raise FormError(f"quantization to {_type(tensor).name} is not converted.")
    scales, zeros = tensor.quantization.scale, tensor.quantization.zeroPoint - 128 * (_type(tensor) == tf.uint8)
    zeros = np.broadcast_to(zeros, scales.shape).astype(np.int32)
    if scales.size == 1:
        return {"scales": scales[0], "zero_points": zeros[0], **_INT8_RANGE}
    return {
        "scales": scales,
        "zero_points": zeros,
        "quantization_axis": tensor.quantization.quantizedDimension,
        **_INT8_RANGE,
    }


def _dequantized(x: TfTensor, tensor: Any) -> TfTensor:
    if not _is_quantized(tensor):
        return x
    grid = _grid(tensor)
    if x.dtype == tf.uint8:
        x = tf.cast(tf.cast(x, tf.int32) - 128, tf.int8)
    x = tf.bitcast(x, tf.qint32 if x.dtype == tf.int32 else tf.qint8)
    return tf.raw_ops.UniformDequantize(input=x, Tout=tf.float32, **grid)


def _stored(y: TfTensor, tensor: Any) -> TfTensor:
    if not _is_quantized(tensor):
        return tf.cast(y, _type(tensor))
    if _type(tensor) == tf.int32:
        raise FormError("a result that is quantized to int32 is not converted.")
    y = tf.bitcast(tf.raw_ops.UniformQuantize(input=y, Tout=tf.qint8, **_grid(tensor)), tf.int8)
    return tf.cast(tf.cast(y, tf.int32) + 128, tf.uint8) if _type(tensor) == tf.uint8 else y
