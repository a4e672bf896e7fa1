"""Makes a model of one node out of an op's example."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array, as_array
from onnxferry.graph.schemas import least_ir_version, parameter_at
from onnxferry.graph.tensors import element_type, tensor_of, typed_attribute
from onnxferry.ops.definition import DeclaredDim, Example, Op, Parameter


def wanted_outputs(op: Op, example: Example) -> list[bool]:
    if example.outputs is None:
        return [True] * sum(not output.optional for output in op.outputs)
    if isinstance(example.outputs, int):
        return [True] * example.outputs
    return [array is not None for array in example.outputs]


def example_model(
    op: Op,
    example: Example,
    opset: int,
    *,
    shapes: Mapping[str, Sequence[DeclaredDim] | None] | None = None,
    wanted: Sequence[bool] | None = None,
    name: tuple[str, str] | None = None,
) -> tuple[ir.Model, dict[str, Array]]:
    """The model, whose outputs have no types yet, and what to feed it. `shapes` replaces inputs' declared shapes."""
    inputs: list[ir.Value | None] = []
    feeds: dict[str, Array] = {}
    for place, given in enumerate(example.inputs):
        if given is None:
            inputs.append(None)
            continue
        array, label = as_array(given), input_name(op, place)
        value = ir.Value(name=label, type=ir.TensorType(element_type(array)), shape=ir.Shape(array.shape))
        if label in example.constants or parameter_at(op.inputs, place).name in example.constants:
            value.const_value = tensor_of(array, label)
        else:
            feeds[label] = array
            if shapes is not None and label in shapes:
                dims = shapes[label]
                value.shape = None if dims is None else ir.Shape(dims)
        inputs.append(value)
    taken = {value.name for value in inputs if value is not None}
    outputs = []
    for place, is_wanted in enumerate(wanted_outputs(op, example) if wanted is None else wanted):
        label = output_name(op, place)
        label = f"{label}_out" if label in taken else label
        outputs.append(ir.Value(name=label if is_wanted else ""))
    domain, op_type = name or (op.domain, op.name)
    attributes = [make_attribute(op, key, value) for key, value in example.attributes.items() if value is not None]
    graph = ir.Graph(
        [value for value in inputs if value is not None and value.const_value is None],
        [value for value in outputs if value.name],
        nodes=[ir.Node(domain, op_type, inputs, attributes, outputs=outputs, name=op_type)],
        initializers=[value for value in inputs if value is not None and value.const_value is not None],
        opset_imports={domain: op.version, "": opset},
        name=op.name,
    )
    return ir.Model(graph, ir_version=max(10, least_ir_version({"": opset}))), feeds


def input_name(op: Op, place: int) -> str:
    return _name_at(op.inputs, place)


def output_name(op: Op, place: int) -> str:
    return _name_at(op.outputs, place)


def _name_at(parameters: Sequence[Parameter], place: int) -> str:
    parameter = parameter_at(parameters, place)
    return f"{parameter.name}_{place}" if parameter.variadic or place >= len(parameters) else parameter.name


def make_attribute(op: Op, name: str, value: Any) -> ir.Attr:
    if name not in op.attributes:
        return ir.convenience.convert_attribute(name, value)
    declared = op.attributes[name]
    return typed_attribute(name, declared.onnx_type, np.asarray(value) if declared.type is np.ndarray else value)
