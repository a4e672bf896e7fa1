"""A TensorFlow function to an ONNX model, at the oldest opset that can express it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.errors import UnsupportedError, listed
from onnxferry.graph import scopes
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.graph.names import UniqueNames
from onnxferry.graph.schemas import least_ir_version
from onnxferry.ops.body import NewerOpsetNeededError
from onnxferry.ops.definition import FormError
from onnxferry.ops.registry import Registry
from onnxferry.tensorflow.from_tf.builder import TfBuilder, element_type
from onnxferry.tensorflow.from_tf.canonicalize import canonicalize
from onnxferry.tensorflow.from_tf.values import Resource, Unconverted, Value, causes_of, refusal
from onnxferry.tensorflow.from_tf.walking import FunctionWalker
from onnxferry.tensorflow.library import tf, working

LEAST_OPSET = 17
_DOMAIN_VERSIONS = {"ai.onnx.ml": 2}


@dataclass(frozen=True)
class State:
    """A variable that the function assigns to. It becomes an input, whose default is its saved value, and an output."""

    variable: str
    input: str
    dtype: str
    #: The place of its handle among the function's captured inputs.
    capture: int

    @property
    def output(self) -> str:
        return f"next_{self.input}"

    def __str__(self) -> str:
        return f"The variable {self.variable} is state: feed each run's {self.output} to the next as {self.input}."


def convert_function(function: Any, label: str, registry: Registry) -> tuple[ir.Model, list[State]]:
    """Converts a signature of a SavedModel. Ops that `registry` defines stay in the model, to be lowered."""
    specs = tf.nest.flatten(function.structured_input_signature, expand_composites=True)
    input_names = [str(spec.name) for spec in specs]
    explicit = function.inputs[: len(specs)]
    output_names = list(names_of_outputs(function.structured_outputs, input_names).values())
    _check_signature(label, dict(zip(input_names, explicit, strict=True)), function.outputs, output_names)
    resources = _captured_resources(function)
    opset, state = LEAST_OPSET, dict[Resource, Array]()
    # A converter may need a newer opset, and a variable may turn out to be assigned to after it was read.
    while True:
        b = TfBuilder(opset, {*input_names, *output_names})
        inputs = {name: _input(name, x.dtype, x.shape) for name, x in zip(input_names, explicit, strict=True)}
        names = {variable: _state_name(b, variable, [*input_names, *output_names]) for variable in state}
        b.state = {key: _input(names[key], tf.as_dtype(array.dtype), array.shape) for key, array in state.items()}
        state_inputs = dict(b.state)
        captured = [resources[id(x)] if id(x) in resources else _captured(b, x) for x in function.captured_inputs]
        try:
            with working():
                results = FunctionWalker(b, registry, resources).run(function.graph, [*inputs.values(), *captured])
        except NewerOpsetNeededError as needed:
            opset = needed.opset
            continue
        if b.assigned.keys() <= state.keys():
            break
        state |= b.assigned
    if causes := causes_of(results) | b.lost_effects:
        ordered = sorted(causes, key=lambda cause: (cause.op, cause.path))
        raise refusal(label, ordered)
    outputs: dict[str, Any] = dict(zip(output_names, results, strict=True))
    captures = {resources.get(id(handle)): place for place, handle in enumerate(function.captured_inputs)}
    if strays := [variable.name for variable in state if variable not in captures]:
        raise UnsupportedError(f"{label}: it assigns to {listed(strays)}, which is not a variable of the saved model.")
    states = [State(key.name, names[key], tf.as_dtype(array.dtype).name, captures[key]) for key, array in state.items()]
    outputs |= {each.output: b.state[key] for each, key in zip(states, state, strict=True)}
    defaults = {state_inputs[key]: array for key, array in state.items()}
    return _model(b, [*inputs.values(), *defaults], outputs, defaults), states


def names_of_outputs(keys: Collection[str], input_names: Collection[str]) -> dict[str, str]:
    """By the sorted keys of a signature's results. In ONNX, an output cannot have the name of an input."""
    names = UniqueNames({*keys, *input_names}, separator="_")
    return {key: names.fresh(f"{key}_output") if key in input_names else key for key in sorted(keys)}


def _state_name(b: TfBuilder, variable: Resource, signature: Collection[str]) -> str:
    """One whose output, too, has a name that the signature lacks."""
    while f"next_{(name := b.fresh_name(f'state_{variable.name}'))}" in signature:
        pass
    return name


def _check_signature(label: str, inputs: Mapping[str, Any], outputs: Sequence[Any], output_names: list[str]) -> None:
    if unranked := sorted(name for name, tensor in inputs.items() if tensor.shape.rank is None):
        raise UnsupportedError(
            f"{label}: ONNX needs the rank of each input, and the signature has none for {listed(unranked)}. "
            "Save it with a shape such as tf.TensorSpec([None, None])."
        )
    for name, tensor in [*inputs.items(), *zip(output_names, outputs, strict=True)]:
        if tensor.dtype.is_complex or tensor.dtype in (tf.variant, tf.resource):
            raise UnsupportedError(
                f"{label}: {name} has the type {tensor.dtype.name}, which no ONNX runtime takes. "
                "Save the model with plain tensors in its signature, such as a real and an imaginary part."
            )


def _captured_resources(function: Any) -> dict[Any, Resource]:
    names = {id(variable.handle): variable.name.removesuffix(":0") for variable in function.variables}
    handles = [x for x in function.captured_inputs if x.dtype == tf.resource]
    return {id(handle): Resource(handle, names.get(id(handle), "variable")) for handle in handles}


def _captured(b: TfBuilder, tensor: Any) -> Value:
    try:
        element_type(tensor.dtype)
    except FormError as error:
        return Unconverted(frozenset([Diagnostic(None, f"The model holds a value that is no tensor: {error}")]))
    return b.from_array(np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype))


def _input(name: str, dtype: Any, shape: Any) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(element_type(dtype)), shape=ir.Shape(list(shape)))


def _model(
    b: TfBuilder, inputs: Sequence[ir.Value], results: Mapping[str, ir.Value], defaults: Mapping[ir.Value, Array]
) -> ir.Model:
    outputs = b.as_outputs(results.values())
    for output, name in zip(outputs, results, strict=True):
        output.name = name
    for value, array in defaults.items():
        value.const_value = ir.tensor(array, name=value.name)
    graph = ir.Graph(inputs, outputs, nodes=b.nodes, initializers=[*b.constants, *defaults], name="graph")
    graph.opset_imports[""] = b.opset
    ir_version = least_ir_version({"": b.opset})
    model = ir.Model(graph, ir_version=ir_version, producer_name="onnxferry")
    canonicalize(model)
    for domain in sorted({node.domain for node in scopes.nodes(model)} - {""}):
        graph.opset_imports[domain] = _DOMAIN_VERSIONS.get(domain, 1)
    return model
