"""Builds ONNX nodes from expressions, as in `b.Div(1.0, b.Sqrt(x))`."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray
from onnx.defs import OpSchema

from onnxferry.graph.names import UniqueNames
from onnxferry.graph.schemas import type_source
from onnxferry.graph.tensors import ir_type, tensor_of

# A Python number takes the type of the operands beside it; a list of integers is int64.
Operand = ir.Value | NDArray[Any] | np.generic | float | Sequence[int] | None

_ARRAYS = np.ndarray, np.generic
_INT64 = ir.DataType.INT64


class Builder:
    """Collects nodes and the constants that they read. Each value gets a name and, where it follows, a type."""

    #: Equal constants of up to this many elements are made once. That keeps a second copy of each.
    largest_shared: float = math.inf

    def __init__(self, taken_names: set[str] | None = None) -> None:
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []
        # Put before the name of each node and value made from now on.
        self.prefix = ""
        self.fresh_name = UniqueNames(taken_names).fresh
        self._constants: dict[Hashable, ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return self.__dict__.setdefault(op_type, functools.partial(self.op, op_type))  # type: ignore[no-any-return]

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Adds a standard node with one output."""
        return self.node(op_type, operands, attributes).outputs[0]

    def node(
        self,
        op_type: str,
        operands: Sequence[Operand],
        attributes: dict[str, Any] | None = None,
        *,
        outputs: int = 1,
        domain: str = "",
    ) -> ir.Node:
        """Adds a node of any domain, with any number of outputs. Attributes that are None are left out."""
        typed = operands[1:] if op_type in ("Where", "DequantizeLinear") else operands
        dtype = _first_type(typed)
        inputs = [item if item is None or type(item) is ir.Value else self._operand(item, dtype) for item in operands]
        if op_type == "Cast" and attributes:
            dtype = ir_type(attributes["to"])
            attributes = attributes | {"to": int(dtype)}
        elif op_type == "ConstantOfShape":
            fill = (attributes or {}).get("value")
            dtype = ir.DataType.FLOAT if fill is None else getattr(fill, "dtype", None)
        name, values = self.fresh_name(self.prefix + op_type), []
        for index in range(outputs):
            fixed, operand = type_source(op_type, index, domain)
            tied = inputs[operand] if operand and operand < len(inputs) and op_type != "Where" else None
            known = fixed or (dtype if tied is None else tied.dtype)
            values.append(_value(self.fresh_name(f"{name}.output{index}") if index else name, known))
        given = {key: value for key, value in attributes.items() if value is not None} if attributes else None
        converted = ir.convenience.convert_attributes(given) if given else ()
        node = ir.Node(domain, op_type, inputs, converted, outputs=values, name=name)
        self.nodes.append(node)
        return node

    def constant(self, value: Any, dtype: ir.DataType | DTypeLike | None = None) -> ir.Value:
        """A constant, made once however often it is asked for."""
        with np.errstate(over="ignore"):
            array = np.asarray(value, None if dtype is None else ir_type(dtype).numpy())
        key: Hashable = object()
        if array.size <= self.largest_shared:
            key = array.dtype, array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()
        if key not in self._constants:
            tensor = tensor_of(array, self.fresh_name("constant"))
            shape = ir.Shape(array.shape, frozen=True)
            made = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
            self._constants[key] = made
            self.constants.append(made)
        return self._constants[key]

    def cast(self, value: ir.Value, dtype: ir.DataType | DTypeLike) -> ir.Value:
        """The value in that type, without a node if it has that type already."""
        dtype = ir_type(dtype)
        return value if value.dtype == dtype else self.op("Cast", value, to=int(dtype))

    def restart(self, prefix: str) -> None:
        """Begins another set of nodes, with constants of its own. The names stay taken."""
        self.nodes, self.constants, self._constants, self.prefix = [], [], {}, prefix

    def _operand(self, operand: Any, dtype: ir.DataType | None) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, _ARRAYS):
            return self.constant(operand)
        if isinstance(operand, Sequence):
            return self.constant(operand, _INT64)
        if dtype is None:
            raise TypeError(f"the number {operand} stands beside no operand of known type")
        return self.constant(operand, dtype)


def with_named_inputs(schema: OpSchema, operands: Sequence[Operand], attributes: dict[str, Any]) -> list[Operand]:
    """The operands, and those that it takes out of `attributes` since this version of the op has them as inputs."""
    inputs = list(operands)
    for place, parameter in enumerate(schema.inputs):
        if parameter.name in attributes and parameter.name not in schema.attributes:
            inputs += [None] * (place + 1 - len(inputs))
            inputs[place] = attributes.pop(parameter.name)
    while inputs and inputs[-1] is None:
        inputs.pop()
    return inputs


def _first_type(operands: Sequence[Operand]) -> ir.DataType | None:
    for operand in operands:
        if isinstance(operand, ir.Value):
            if (declared := operand.type) is not None:
                return declared.dtype
        elif isinstance(operand, _ARRAYS):
            return ir.DataType.from_numpy(operand.dtype)
    return None


def _value(name: str, dtype: ir.DataType | None) -> ir.Value:
    return ir.Value(name=name, type=None if dtype is None else ir.TensorType(dtype))
