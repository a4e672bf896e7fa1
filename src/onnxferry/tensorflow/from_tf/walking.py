"""Converts a TensorFlow function op by op. Calls are inlined, and TensorFlow itself computes what is constant."""

import importlib
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir

from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.ops.definition import FormError
from onnxferry.ops.registry import Registry
from onnxferry.tensorflow.from_tf import control_flow, converters, dataflow, tf2onnx_handlers  # noqa: F401
from onnxferry.tensorflow.from_tf.builder import TfBuilder, element_type
from onnxferry.tensorflow.from_tf.custom_nodes import custom_node
from onnxferry.tensorflow.from_tf.registry import COMPLEX_CONVERTERS, CONVERTERS, TfOpConverter
from onnxferry.tensorflow.from_tf.values import (
    NO_CONVERTER,
    Complex,
    Resource,
    Unconverted,
    UnconvertedError,
    Value,
    causes_of,
)
from onnxferry.tensorflow.library import execute, folded, tf

_functions = importlib.import_module("tensorflow.python.ops.control_flow_util_v2")

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_PASSING = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "CheckNumerics", "CheckNumericsV2")
_PASSING_FIRST = ("PlaceholderWithDefault", "GuaranteeConst", "Print", "DeepCopy")
_WITHOUT_RESULT = ("NoOp", "Assert", "PrintV2")
WITHOUT_CONVERTER = ("Const", *_CALLS, *_PASSING, *_PASSING_FIRST, *_WITHOUT_RESULT, *dataflow.OP_TYPES)
# Attributes that do not bear on the results of a call that succeeds.
_HINTS = {
    *("use_cudnn_on_gpu", "grad_a", "grad_b", "grad_x", "grad_y", "validate_indices", "validate_shape", "seed"),
    *("seed2", "incompatible_shape_error", "sparse_gradient", "is_stable", "a_is_sparse", "b_is_sparse"),
}
# A constant may grow to this many elements, or to twice those that it is computed from.
_LARGEST_FOLDED = 4096


class FunctionWalker:
    """Goes through a function's ops in an order that keeps reads and writes of variables as they were."""

    def __init__(self, b: TfBuilder, registry: Registry, resources: dict[Any, Resource]) -> None:
        self.b, self._registry, self._resources = b, registry, resources
        self._scope = ""

    def run(self, graph: Any, arguments: Sequence[Value]) -> list[Value]:
        """The results of a FuncGraph."""
        values = {tensor.name: value for tensor, value in zip(graph.inputs, arguments, strict=True)}
        if any(op.type in dataflow.OP_TYPES for op in graph.get_operations()):
            return self._run_dataflow(graph, values)
        for op in graph.get_operations():
            if op.type not in _WITHOUT_RESULT and not (op.outputs and op.outputs[0].name in values):
                results = self._results(op, [values[tensor.name] for tensor in op.inputs])
                values.update((tensor.name, result) for tensor, result in zip(op.outputs, results, strict=True))
        return [values[tensor.name] for tensor in graph.outputs]

    def _run_dataflow(self, graph: Any, values: dict[str, Value]) -> list[Value]:
        operations = graph.get_operations()
        for op in operations:
            is_write = (not op.outputs and op.type not in _WITHOUT_RESULT) or _takes_reference(op)
            if is_write and op.type not in dataflow.OP_TYPES:
                self.b.lost_effects.add(self._refusal(op, "state is not converted beside TensorFlow 1's control flow."))
        try:
            return dataflow.Dataflow(self.b, graph, self._results).values(graph.outputs, ChainMap(values))
        except FormError as error:
            first = next(op for op in operations if op.type in dataflow.OP_TYPES)
            causes = frozenset([self._refusal(first, str(error))])
        except UnconvertedError as error:
            causes = error.causes
        return [Unconverted(causes)] * len(graph.outputs)

    def function(self, op: Any, name: str, shapes: Sequence[Any]) -> Any:
        """The graph of a function that the op calls, for arguments of these shapes."""
        return _functions.get_func_graph(op, list(shapes), name)

    def call(self, op: Any, name: str, tensors: Sequence[Any], arguments: Sequence[Value]) -> list[Value]:
        return self.run(self.function(op, name, [tensor.shape for tensor in tensors]), arguments)

    def _results(self, op: Any, inputs: list[Value]) -> list[Value]:
        if op.type in _PASSING:
            return inputs
        if op.type in _PASSING_FIRST:
            return inputs[:1]
        if op.type in _CALLS:
            return self.call(op, op.get_attr("f").name, op.inputs, inputs)
        if op.graph._is_function(op.type):
            return self.call(op, op.type, op.inputs, inputs)
        try:
            if causes := causes_of(inputs):
                raise UnconvertedError(causes | self._further_causes(op, Unconverted(causes)))
            results = self._folded(op, inputs) or self._converted(op, inputs)
        except FormError as error:
            causes = frozenset([self._refusal(op, str(error))])
        except UnconvertedError as error:
            causes = error.causes
        else:
            rest = Unconverted(frozenset([self._refusal(op, f"only its first {len(results)} outputs are converted.")]))
            return [*results, *[rest] * len(op.outputs)][: len(op.outputs)]
        if not op.outputs or _takes_reference(op) or any(isinstance(value, Resource) for value in inputs):
            self.b.lost_effects |= causes
        return [Unconverted(causes)] * len(op.outputs)

    def _refusal(self, op: Any, cause: str) -> Diagnostic:
        return Diagnostic(None, cause, path=self._scope + op.name, op=op.type)

    def _further_causes(self, op: Any, refused: Unconverted) -> frozenset[Diagnostic]:
        """What else is missing at an op that follows a refused one, so that one message names it all."""
        if op.type in control_flow.CONVERTERS:
            graphs = [_functions.get_func_graph(op, None, name) for name in control_flow.functions_of(op)]
            with self._inside(op):
                return causes_of(y for graph in graphs for y in self.run(graph, [refused] * len(graph.inputs)))
        if op.type in CONVERTERS or op.type in COMPLEX_CONVERTERS or self._is_defined(op):
            return frozenset()
        return frozenset([self._refusal(op, NO_CONVERTER)])

    @contextmanager
    def _inside(self, op: Any) -> Iterator[None]:
        outer, self._scope = self._scope, f"{self._scope}{op.name}/"
        try:
            yield
        finally:
            self._scope = outer

    def _folded(self, op: Any, inputs: list[Value]) -> list[Value] | None:
        if op.type == "Const":
            return [self.b.from_array(tf.make_ndarray(op.get_attr("value")))]
        if op.type in ("VarHandleOp", "HashTableV2") and (name := op.get_attr("shared_name").decode()):
            # TensorFlow 1 finds its variables and tables by name.
            if name not in self._resources:
                self._resources[name] = Resource(execute(op, [])[0], name)
            return [self._resources[name]]
        arrays = [array for value in inputs if (array := self.b.known(value)) is not None]
        if len(arrays) < len(inputs) or _takes_reference(op):
            return None
        limit = max(_LARGEST_FOLDED, 2 * sum(array.size for array in arrays))
        if op.type in CONVERTERS and any((y.shape.num_elements() or 0) > limit for y in op.outputs):
            return None
        results = folded(op, arrays)
        return None if results is None else [self.b.from_array(array) for array in results]

    def _converted(self, op: Any, inputs: list[Value]) -> list[Value]:
        b = self.b
        if op.type in control_flow.CONVERTERS:
            with self._inside(op):
                return control_flow.CONVERTERS[op.type](self, op, inputs)
        b.source, first = op, len(b.nodes)
        converter = CONVERTERS.get(op.type)
        if any(isinstance(value, Complex) for value in inputs):
            results = self._on_complex(op, inputs)
        elif converter is not None:
            results = self._apply(converter, op, inputs)
        elif self._is_defined(op):
            results = list(custom_node(b, "", op.type, inputs, _attributes(op, _own_attributes(op))))
        else:
            b.refuse(NO_CONVERTER)
        results = [self._typed(value, tensor) for value, tensor in zip(results, op.outputs, strict=False)]
        new = set(b.nodes[first:])
        for value, tensor in zip(results, op.outputs, strict=False):
            for part in (value.real, value.imag) if isinstance(value, Complex) else [value]:
                if isinstance(part, ir.Value) and part.producer() in new:
                    _refine_shape(part, tensor.shape)
        return results

    def _is_defined(self, op: Any) -> bool:
        return self._registry.lookup("", op.type) is not None

    def _on_complex(self, op: Any, inputs: list[Value]) -> list[Value]:
        if op.type in COMPLEX_CONVERTERS:
            return self._apply(COMPLEX_CONVERTERS[op.type], op, inputs)
        if op.type not in CONVERTERS or not CONVERTERS[op.type].linear:
            self.b.refuse("there is no converter for this op on complex numbers.")
        real, imag = (
            self._apply(CONVERTERS[op.type], op, [getattr(x, part) if isinstance(x, Complex) else x for x in inputs])
            for part in ("real", "imag")
        )
        return [Complex(x, y) if z.dtype.is_complex else x for x, y, z in zip(real, imag, op.outputs, strict=True)]

    def _apply(self, converter: TfOpConverter, op: Any, inputs: list[Any]) -> list[Any]:
        b = self.b
        defaults = {attribute.name: attribute.default_value for attribute in op.op_def.attr}
        for name in _own_attributes(op):
            is_set = name in op.node_def.attr and op.node_def.attr[name] != defaults[name]
            if is_set and name not in converter.attributes and name not in _HINTS:
                b.refuse(f"its attribute {name}={_attributes(op, [name])[name]!r} is not converted.")
        attributes = _attributes(op, [name for name in converter.attributes if name in defaults])
        if converter.widens:
            inputs = [b.widened(value) if isinstance(value, ir.Value) else value for value in inputs]

        def compute(*values: Any) -> Any:
            return converter.function(b, *_grouped(op, values), **attributes)

        result = b.keeping_layout(compute, inputs) if converter.pointwise else compute(*inputs)
        return list(result) if isinstance(result, Sequence) else [result]

    def _typed(self, value: Value, tensor: Any) -> Value:
        if isinstance(value, ir.Value):
            value = self.b.cast(value, element_type(tensor.dtype))
            if tensor.dtype.is_complex:
                return Complex(value, self.b.full(self.b.sizes(value), 0, self.b.dtype(value)))
        elif isinstance(value, Complex):
            return Complex(*(self.b.cast(part, element_type(tensor.dtype)) for part in (value.real, value.imag)))
        return value


def _takes_reference(op: Any) -> bool:
    """Whether it may write to a variable of TensorFlow 1."""
    return any(argument.is_ref for argument in op.op_def.input_arg)


def _refine_shape(value: ir.Value, shape: Any) -> None:
    """Adds what TensorFlow knows of a shape to what ONNX infers."""
    if shape.rank is None:
        return
    sizes = shape.as_list()
    if value.shape is not None and len(value.shape) == len(sizes):
        sizes = [own if isinstance(own, int) else size for own, size in zip(value.shape, sizes, strict=True)]
    value.shape = ir.Shape(sizes)
    if (inner := value.meta.get("channels_first")) is not None:
        inner.shape = ir.Shape([sizes[0], sizes[-1], *sizes[1:-1]])


def _own_attributes(op: Any) -> list[str]:
    """All but those that give the types and the number of the inputs and outputs."""
    counts = {argument.number_attr for argument in (*op.op_def.input_arg, *op.op_def.output_arg)}
    return [each.name for each in op.op_def.attr if each.type not in ("type", "list(type)") and each.name not in counts]


def _attributes(op: Any, names: Sequence[str]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        return value.decode() if isinstance(value, bytes) else value

    return {name: plain(op.get_attr(name)) for name in names}


def _grouped(op: Any, values: Sequence[Any]) -> list[Any]:
    """One item for each of the op's arguments, which is a list where the argument is one."""
    rest, groups = iter(values), []
    for argument in op.op_def.input_arg:
        if argument.number_attr:
            groups.append([next(rest) for _ in range(op.get_attr(argument.number_attr))])
        elif argument.type_list_attr:
            groups.append([next(rest) for _ in op.get_attr(argument.type_list_attr)])
        else:
            groups.append(next(rest))
    return groups
