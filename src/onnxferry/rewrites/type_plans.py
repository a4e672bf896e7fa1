"""In which other types one node can compute the same thing."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.forms import by_parameter
from onnxferry.analysis.types import type_name, type_string
from onnxferry.data import changed_by_cast
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor, fill_of
from onnxferry.graph.control_flow import body_layout
from onnxferry.graph.editing import TYPE_ATTRIBUTES
from onnxferry.graph.number_types import STAND_INS, is_exact
from onnxferry.graph.op_attributes import whole_gemm_factors
from onnxferry.graph.op_families import QUANTIZED, SCATTERING, SELECTING, WRAPPING, is_sign_blind
from onnxferry.graph.schemas import op_names, parameter_at, standard_schema
from onnxferry.rewrites.ranges import beyond_range
from onnxferry.targets.base import Target

_T = ir.DataType
# Each element of their results is an element of an input, so any type that holds the inputs gives the same.
_SELECTING = SELECTING | SCATTERING
_WHOLE_IN_INTEGERS = op_names("BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Div Mod Pow Range")
# Their meaning lies in their types.
_FIXED = QUANTIZED | op_names("BitCast BitShift CastLike Constant")


@dataclass(frozen=True)
class Slot:
    """A place at which a node, or a body of it, reads or writes a tensor."""

    kind: Literal["input", "output", "body input", "body output"]
    place: int
    value: ir.Value
    dtype: ir.DataType
    #: Slots of one variable change together.
    variable: str
    body: ir.Graph | None = None

    @property
    def writes(self) -> bool:
        return self.kind in ("output", "body input")


#: The new type of each slot that changes.
Plan = dict[Slot, ir.DataType]


def is_selecting(node: ir.Node) -> bool:
    return node.op_type in _SELECTING and node.attributes.get_string("reduction", "none") in ("none", "max", "min")


def ignores_sign(node: ir.Node, old: ir.DataType, new: ir.DataType) -> bool:
    return (old, new) == (_T.UINT64, _T.INT64) and is_sign_blind(node)


def stays_changed(node: ir.Node, old: ir.DataType, new: ir.DataType) -> bool:
    """Whether the next node may read a result as it is. Whole numbers must first wrap as their own type does."""
    return old.is_floating_point() or is_selecting(node) or not is_exact(old, new)


def is_taken(target: Target, node: ir.Node, opset: int, plan: Plan) -> bool:
    new = {(slot.kind, slot.place): dtype for slot, dtype in plan.items()}
    inputs = [new.get(("input", place), value and value.type) for place, value in enumerate(node.inputs)]
    outputs = [
        new.get(("output", place), value.type if value.name else None) for place, value in enumerate(node.outputs)
    ]
    return target.takes(node, opset, inputs, outputs)


def slots_of(node: ir.Node, opset: int) -> list[Slot]:
    """Empty for a node whose types must stay."""
    schema, values = standard_schema(node.op_type, opset, node.domain), [*node.inputs, *node.outputs]
    if schema is None or node.domain or node.op_type in _FIXED:
        return []
    if not all(isinstance(value.type, ir.TensorType) for value in values if value is not None and value.name):
        return []
    places: list[
        tuple[Literal["input", "output", "body input", "body output"], int, ir.Value, str, ir.Graph | None]
    ] = []
    if any(scopes.bodies(node)):
        # The trip count and the conditions keep their types.
        skipped, skipped_results, _ = body_layout(node)
        if node.op_type not in ("If", "Loop", "Scan") or (node.op_type == "Scan" and opset < 9):
            return []
        places += [("input", p, v, "", None) for p, v in enumerate(node.inputs) if p >= skipped and v is not None]
        places += [("output", p, v, "", None) for p, v in enumerate(node.outputs)]
        for _, body in scopes.bodies(node):
            places += [("body input", p, v, "", body) for p, v in enumerate(body.inputs) if p >= skipped]
            places += [("body output", p, v, "", body) for p, v in enumerate(body.outputs) if p >= skipped_results]
    else:
        inputs = [None if value is None else (place, value) for place, value in enumerate(node.inputs)]
        outputs = [(place, value) if value.name else None for place, value in enumerate(node.outputs)]
        places += [("input", *item, p.type_str, None) for p, item in by_parameter(schema.inputs, inputs)]
        places += [("output", *item, p.type_str, None) for p, item in by_parameter(schema.outputs, outputs)]
    slots = []
    for kind, place, value, variable, owner in places:
        if value.dtype is None or not isinstance(value.type, ir.TensorType):
            return []
        # Floats of one type stay of one type, since kernels often need that where the standard does not.
        together = not variable or (value.dtype.is_floating_point() and node.op_type != "Cast")
        if "(" not in variable:
            slots.append(Slot(kind, place, value, value.dtype, value.dtype.name if together else variable, owner))
    return slots


def plans_for(node: ir.Node, opset: int, without_double: bool) -> Iterator[Plan]:
    """Every plan that keeps the node's meaning: exact ones first, then those that change the least."""
    slots = slots_of(node, opset)
    variables = {slot.variable: [each for each in slots if each.variable == slot.variable] for slot in slots}
    options = [
        [
            None,
            *(
                new
                for new in STAND_INS.get(group[0].dtype, ())
                if may_change(node, opset, group, new) and not (without_double and new == _T.DOUBLE)
            ),
        ]
        for group in variables.values()
    ]

    def cost(choice: tuple[ir.DataType | None, ...]) -> tuple[int, int]:
        changed = [(group[0].dtype, new) for group, new in zip(variables.values(), choice, strict=True) if new]
        return sum(not is_exact(*pair) for pair in changed), len(changed)

    for choice in sorted(itertools.product(*options), key=cost)[1:]:
        yield {slot: new for group, new in zip(variables.values(), choice, strict=True) if new for slot in group}


def may_change(node: ir.Node, opset: int, group: list[Slot], new: ir.DataType) -> bool:
    """Whether the standard allows the slots of one variable this type, and the node then means the same."""
    schema, old = standard_schema(node.op_type, opset), group[0].dtype
    assert schema is not None
    for slot in group:
        parameters = schema.inputs if slot.kind == "input" else schema.outputs
        if slot.body is None and type_string(new) not in parameter_at(parameters, slot.place).types:
            return False
    if not any(slot.writes for slot in group):
        return node.op_type != "Cast" or node.outputs[0].dtype != _T.STRING
    if node.op_type == "Cast":
        # A Cast to a narrow type is there to round.
        return old == _T.DOUBLE
    if all(slot.writes for slot in group) and node.op_type != "ConstantOfShape":
        return bool(set(TYPE_ATTRIBUTES) & set(schema.attributes)) and (old.is_floating_point() or is_selecting(node))
    if old.is_floating_point():
        return True
    if node.op_type in ("ReduceMax", "ReduceMin") and 0 in (group[0].value.shape or ()):
        return False
    if node.op_type == "Gemm":
        whole = whole_gemm_factors(node) is not None
    else:
        whole = node.op_type in WRAPPING and node.attributes.get_string("reduction") != "mean"
    if new.is_integer():
        # Cast to bool, a sum that wraps to 0 would be false.
        return is_selecting(node) or (
            (whole or node.op_type in _WHOLE_IN_INTEGERS) and not (old == _T.BOOL and new == _T.UINT8)
        )
    # A float out of range does not wrap when it is cast back, and small types are often out of range.
    return is_selecting(node) or (whole and old.bitwidth >= 32)


def misfit(node: ir.Node, plan: Plan) -> str | None:
    """Names a constant that its new type cannot hold, if there is one."""
    for slot, new in plan.items():
        name, tensor = ("value", fill_of(node)) if slot.writes else (slot.value.name, constant_tensor(slot.value))
        if tensor is not None and not is_exact(tensor.dtype, new):
            array = tensor.numpy()
            if not tensor.dtype.is_floating_point():
                lost = array[changed_by_cast(array, new.numpy())]
            else:
                lost = array[np.abs(array) == largest] if (largest := beyond_range(array, new)) else np.empty(0)
            if len(lost):
                return f"its constant {name!r} holds {lost[0]}, which does not fit {type_name(new)}"
    return None
