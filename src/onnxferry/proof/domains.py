"""Which values an input may hold, as far as the nodes that read it tell."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.symbolic import Dim
from onnxferry.analysis.types import dims
from onnxferry.graph import scopes
from onnxferry.graph.control_flow import body_layout
from onnxferry.graph.op_families import CASTS, COMPARISONS, MOVED_INPUTS
from onnxferry.graph.schemas import parameter_at
from onnxferry.proof import operands
from onnxferry.proof.analysed import AnalysedModel, is_float

_HANDED_ON = MOVED_INPUTS | dict.fromkeys(CASTS, slice(1))
_LARGEST_VOCABULARY = 4096


@dataclass
class Domain:
    #: Indices must be below each of these sizes.
    tables: list[Dim] = field(default_factory=list)
    #: Lengths must be from 1 up to each of these sizes.
    lengths: list[Dim] = field(default_factory=list)
    #: The lowest and the highest value, for an input that steers an op, such as `pads`.
    span: tuple[int, int] | None = None
    #: The one value that is likely to fit, such as the declared shape of a Reshape's output.
    fixed: list[Any] | None = None
    is_mask: bool = False
    #: Whether a built-in custom op reads it. Those take few forms of their integer inputs, and do not all check them.
    is_fragile: bool = False
    #: Whether an op of the user's reads it, of which nothing is known.
    is_opaque: bool = False
    #: Whether sizes or indices follow from it, or whole numbers from a float. Extreme values would then be invalid.
    is_restricted: bool = False
    #: Whether sizes follow from it.
    decides_sizes: bool = False
    #: Bounds for a float, which it stays strictly within.
    low: float = -math.inf
    high: float = math.inf
    is_divisor: bool = False
    #: Whether it is a matrix that must not be singular.
    is_inverted: bool = False
    #: Whether an op picks its largest or smallest elements, so that ties among those matter.
    is_ranked: bool = False
    #: For a weight, the number of products in each sum.
    fan_in: int = 1
    #: The constants that it is compared with, or the words that the model knows.
    notable: list[Any] = field(default_factory=list)


class Domains:
    """Finds the domain of any value of a model."""

    def __init__(self, analysed: AnalysedModel) -> None:
        self._analysed = analysed

    def of(self, value: ir.Value) -> Domain:
        domain = Domain(is_mask="mask" in str(value.name).lower(), decides_sizes=value in self._sizing)
        domain.is_restricted = domain.decides_sizes or value in self._indexing
        if value.dtype and value.dtype.is_integer() and set(dims(value) or ()) <= {1}:
            domain.is_restricted |= value in self._ending_loops
        for node, place in _readers(value):
            if (op := self._analysed.custom_op(node)) is not None:
                domain.is_mask |= "mask" in parameter_at(op.inputs, place).name.lower()
                domain.is_opaque |= self._analysed.is_users(node)
            if node.domain and not self._analysed.is_users(node):
                domain.is_fragile = True
            if not self._analysed.is_users(node):
                self._note_use(domain, node, place)
        if value.dtype == ir.DataType.STRING:
            domain.notable = self._vocabulary
        return domain

    def _note_use(self, domain: Domain, node: ir.Node, place: int) -> None:
        use = node.op_type, place
        domain.tables += operands.table_sizes(node, place)
        domain.lengths += operands.length_limits(node, place)
        domain.span = operands.SPANS.get(use, domain.span)
        domain.fixed = self._fitting_value(node, place) or domain.fixed
        low, high = operands.BOUNDS.get(use, (-math.inf, math.inf))
        domain.low, domain.high = max(domain.low, low), min(domain.high, high)
        domain.is_divisor |= use in operands.DIVISORS
        domain.is_inverted |= use == ("Inverse", 0)
        domain.is_ranked |= node.op_type in ("ArgMax", "ArgMin", "Hardmax", "TopK")
        domain.fan_in = max(domain.fan_in, operands.fan_in(node, place))
        if (op := self._analysed.custom_op(node)) and parameter_at(op.inputs, place).name.lower().endswith("_scale"):
            domain.low = max(domain.low, 0)
        if node.op_type == "Cast" and (target := node.outputs[0].dtype) is not None:
            domain.is_mask |= target == ir.DataType.BOOL and not is_float(node.inputs[0])
            if target.is_integer() and is_float(node.inputs[0]):
                domain.is_restricted, domain.low = True, max(domain.low, -math.inf if target.is_signed() else 0)
        if node.op_type in COMPARISONS and len(node.inputs) == 2:
            other = node.inputs[1 - place]
            if (constant := self._analysed.constant(other, _LARGEST_VOCABULARY)) is not None:
                domain.notable += list(dict.fromkeys(constant.ravel().tolist()))
            elif other not in self._analysed.from_data and not is_float(other):
                # As in `range(size) < length`.
                domain.lengths += [size for size in dims(other) or () if size != 1][-1:]

    def _fitting_value(self, node: ir.Node, place: int) -> list[Any] | None:
        def declared(value: ir.Value) -> list[Any] | None:
            shape = self._analysed.analysis.declared.get(value, (None, None))[1]
            return list(shape) if shape and all(isinstance(size, int) for size in shape) else None

        use, operand = (node.op_type, place), node.inputs[place]
        count = (dims(operand) or (None,))[0]
        if use in operands.OUTPUT_SHAPES:
            return declared(node.outputs[0])
        if use in operands.AXES and isinstance(count, int):
            ones = [axis for axis, size in enumerate(dims(node.inputs[0]) or ()) if size == 1]
            return ones[:count] if node.op_type == "Squeeze" else list(range(count))
        if use in operands.SCALES and isinstance(count, int):
            return [1.0] * min(count, 2) + [2.0] * (count - 2)
        if use == ("Split", 1) and all(shapes := list(map(declared, node.outputs))):
            axis = node.attributes.get_int("axis", 0)
            return [shape[axis] for shape in shapes if shape and -len(shape) <= axis < len(shape)]
        return None

    @functools.cached_property
    def _sizing(self) -> set[ir.Value]:
        return self._leading_to(operands.SIZES, through_floats=True)

    @functools.cached_property
    def _indexing(self) -> set[ir.Value]:
        return self._leading_to({*operands.SPANS, *operands.AXES, *operands.INDICES}, through_floats=False)

    @functools.cached_property
    def _ending_loops(self) -> set[ir.Value]:
        """A `while` loop has no trip count, and compares its counter with one of these."""
        bodies = (body for body, owner in self._analysed.owners.items() if owner.op_type == "Loop")
        return self._analysed.deciding((value for body in bodies for value in body.outputs[:1]), lambda value: False)

    def _leading_to(self, uses: Iterable[tuple[str, int]], *, through_floats: bool) -> set[ir.Value]:
        """The values whose elements have a say in these operands, or in the integer inputs of a built-in custom op."""
        uses, pending = set(uses), []
        for node in self._analysed.nodes:
            is_built_in = bool(node.domain) and not self._analysed.is_users(node) and not through_floats
            for place, value in enumerate(node.inputs):
                if value is not None and ((node.op_type, place) in uses or (is_built_in and not is_float(value))):
                    pending.append(value)
        return self._analysed.deciding(pending, lambda value: is_float(value) and not through_floats)

    @functools.cached_property
    def _vocabulary(self) -> list[str]:
        words: list[Any] = []
        for node in self._analysed.nodes:
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.STRINGS and not attribute.is_ref():
                    words += attribute.value[:_LARGEST_VOCABULARY]
            for value in node.inputs:
                if value is not None and value.dtype == ir.DataType.STRING:
                    words += _elements(self._analysed.constant(value))
        return [word for word in dict.fromkeys(words) if isinstance(word, str)]


def thresholds(analysed: AnalysedModel, nodes: Iterable[ir.Node]) -> tuple[list[float], list[int]]:
    """The numbers at which these nodes change their behaviour: all of them, and those that sizes or counts meet."""
    numbers: dict[float, None] = {}
    counts: dict[int, None] = {}
    for node in nodes:
        if node.op_type in COMPARISONS or node.op_type in ("Clip", "Min", "Max", "Mod"):
            for value in node.inputs:
                for number in _elements(analysed.constant(value, largest=4)):
                    if isinstance(number, int | float) and math.isfinite(number):
                        numbers[number] = None
                        if type(number) is int:
                            counts[number] = None
        elif analysed.is_users(node):
            numbers |= {a.value: None for a in node.attributes.values() if a.type == ir.AttributeType.FLOAT}
    return list(numbers), list(counts)


def _elements(array: NDArray[np.generic] | None) -> list[Any]:
    return [] if array is None else list(array.ravel().tolist())


def _readers(start: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Each node that reads the value's elements, which may have been moved or cast on their way, with the place."""
    pending, seen = [start], {start}
    while pending:
        for node, place in pending.pop().uses():
            yield node, place
            onward: list[ir.Value] = []
            if place in range(len(node.inputs))[_HANDED_ON.get(node.op_type, slice(0))]:
                onward = list(node.outputs)
            elif node.op_type in ("Loop", "Scan") and place >= body_layout(node).first_input:
                onward = [value for _, body in scopes.bodies(node) for value in body.inputs[place : place + 1]]
            pending += [value for value in onward if value not in seen]
            seen.update(onward)
