"""A copy of a model that rounds at random, and more coarsely than any runtime. Each noise gives other last bits.

How far its outputs move is how far two correct runs of the model may be apart.
"""

import math
import re

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.graph import scopes
from onnxferry.graph.builder import Builder
from onnxferry.graph.copying import copy_model
from onnxferry.graph.cutting import forget_computed_shapes
from onnxferry.graph.editing import hold_constants, put_after
from onnxferry.graph.number_types import is_exact
from onnxferry.graph.op_families import CASTS, EXACT
from onnxferry.graph.schemas import op_names
from onnxferry.proof.analysed import AnalysedModel, allow_additions, is_float
from onnxferry.proof.noise import read_around

_FLOAT, _DOUBLE, _HALF = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16
# The gap between 1 and the next number. Narrower floats are only ever stored, and their casts round what comes in.
_EPSILONS = {_DOUBLE: 2.0**-52, _FLOAT: 2.0**-23, _HALF: 2.0**-10, ir.DataType.BFLOAT16: 2.0**-7}
# Sums of thousands of terms are off by many gaps. 16-bit sums are made in float32, and rounded once.
_GAPS_IN_WIDE_TYPES = 16
_LARGEST_CONSTANT = 4096
#: The further input that tells how to round. ONNX Runtime lacks random ops in the newest opsets.
NOISE = "onnxferry.rounding_noise"
# Primes, so that the noise repeats along no axis.
_TABLE_SIZE, _STEP_BETWEEN_VALUES = 65521, 7919

# These round their result, and nothing else.
ROUNDED_ONCE = op_names("Add Sub Mul Div Sqrt Reciprocal")
# The error of these is relative to their terms, and does not stay when the result nears zero.
_RELATIVE = ROUNDED_ONCE | op_names(
    "AveragePool Conv ConvTranspose CumSum DequantizeLinear Einsum Exp Gemm GlobalAveragePool LeakyRelu MatMul Mean "
    "PRelu Pow ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceSum ReduceSumSquare Softmax Sum"
)
# Runtimes compute these by way of numbers near 1, so their error stays however small the result is.
_ABSOLUTE = op_names(
    "Acos Acosh Asinh Atanh Celu Cos Elu Erf GRU Gelu HardSigmoid HardSwish LSTM Log LogSoftmax Mish RNN "
    "ReduceLogSum ReduceLogSumExp Selu Sigmoid Sin Sinh Softplus Swish Tanh"
)
# Any other op may compute a part of its float64 result in float32, as one with a float attribute must.
_PRECISE = _RELATIVE | op_names("Cos Log LogSoftmax Sigmoid Sin Tanh")
_QUANTIZING = re.compile(r"(Dynamic)?Quantize|Q[A-Z]")


def rounding_model(analysed: AnalysedModel, narrowed_to: ir.DataType | None = None) -> ir.Model:
    """With `narrowed_to`, every float is rounded at least as coarsely as that type rounds it, the inputs too."""
    model = allow_additions(copy_model(analysed.model))
    jitter = _Jitter(analysed, scopes.taken_names(model), narrowed_to)
    for graph in list(scopes.graphs(model)):
        for node in list(graph):
            jitter.add_to(node)
    model.graph.inputs.append(jitter.table)
    hold_constants(model.graph, jitter.constants)
    forget_computed_shapes(model.graph)
    return model


def rounding_noise(run: int) -> Array:
    """Each second run rounds the other way than the one before, so that a tie falls both ways."""
    return np.random.default_rng(run // 2).uniform(-1, 1, _TABLE_SIZE).astype(np.float32) * (1 - 2 * (run % 2))


class _Jitter:
    def __init__(self, analysed: AnalysedModel, taken: set[str], narrowed_to: ir.DataType | None) -> None:
        self._analysed, self._b = analysed, Builder(taken)
        self._b.prefix = "rounding."
        self._least = _EPSILONS.get(narrowed_to, 0.0) if narrowed_to else 0.0
        self._rounded: set[ir.Value] = set()
        self._start = 0
        self.table = ir.Value(name=NOISE, type=ir.TensorType(_FLOAT), shape=ir.Shape([_TABLE_SIZE]))
        self.constants = self._b.constants

    def add_to(self, node: ir.Node) -> None:
        assert node.graph is not None
        original = next((self._analysed.values.get(str(value.name)) for value in node.outputs if value.name), None)
        source = original.producer() if original is not None else None
        is_custom = source is not None and self._analysed.custom_op(source) is not None
        is_users = source is not None and self._analysed.is_users(source)
        op = "" if is_custom else node.op_type
        quantizes = bool(_QUANTIZING.match(node.op_type)) and not is_users
        narrows = op in CASTS and _narrows(node)
        if (op in EXACT and not narrows and not self._least) or not self._is_worth_it(original):
            return
        is_precise = (op in _PRECISE or is_users) and not any(
            a.type == ir.AttributeType.FLOAT for a in node.attributes.values()
        )
        if op not in ROUNDED_ONCE or self._least:
            for place, value in enumerate(node.inputs):
                if value is not None and self._can_round(value) and self._reads_rounded(value, quantizes):
                    spares_exact = not quantizes or op == "QuantizeLinear"
                    node.replace_input_with(place, self._moved(value, is_precise or op in EXACT, spares_exact))
            node.graph.insert_before(node, self._take())
        # In a narrower type, what a node takes from a weight is rounded too. Within the model, its reader does that.
        if op in EXACT and not narrows and not (self._least and any(out.is_graph_output() for out in node.outputs)):
            return
        for value in filter(self._can_round, node.outputs):
            moved = self._moved(value, is_precise, True, absolute=op not in _RELATIVE and not narrows, op=op)
            put_after(value, moved, self._take())
            self._rounded.add(moved)

    def _is_worth_it(self, output: ir.Value | None) -> bool:
        """Rounding the values that a weight meets does as much as rounding that weight."""
        if output is None or output in self._analysed.variable or output.is_graph_output():
            return True
        shape = output.shape
        return shape is not None and shape.is_static() and math.prod(shape.numpy()) <= _LARGEST_CONSTANT

    def _can_round(self, value: ir.Value) -> bool:
        return bool(value.name) and is_float(value) and value.dtype in _EPSILONS

    def _reads_rounded(self, value: ir.Value, quantizes: bool) -> bool:
        """A sum is off by as much as if its terms were. For whole numbers, their scale stands in."""
        original = self._analysed.values.get(str(value.name))
        if value in self._rounded or original is None:
            return False
        return original in self._analysed.from_data or (quantizes and self._analysed.constant(original, 1) is not None)

    def _moved(
        self, value: ir.Value, is_precise: bool, spares_exact: bool, absolute: bool = False, op: str = ""
    ) -> ir.Value:
        b, dtype = self._b, value.dtype
        assert dtype is not None
        epsilon = _EPSILONS[_FLOAT if dtype == _DOUBLE and not is_precise else dtype]
        epsilon = max(epsilon, self._least)
        wide = b.cast(value, dtype if dtype == _DOUBLE else _FLOAT)
        width = epsilon * (_GAPS_IN_WIDE_TYPES if epsilon < 1e-4 else 1)
        noise = self._noise(wide)
        change = b.Mul(noise, width)
        if spares_exact and dtype.bitwidth > 16:
            # A number as round as 2.5 is the result of no rounding. Ties between such numbers must stay ties.
            change = b.Mul(change, b.cast(b.Not(b.Equal(b.cast(b.cast(wide, _HALF), dtype), wide)), dtype))
        moved = b.Mul(wide, b.Add(change, 1.0))
        if absolute:
            size: ir.Value | float = epsilon * 2
            if op not in _ABSOLUTE:
                largest = b.ReduceMax(b.Abs(wide), keepdims=0)
                size = b.Mul(b.Where(b.Less(largest, 1.0), largest, 1.0), epsilon * 2)
            moved = b.Add(moved, b.Mul(noise, size))
        return b.cast(moved, dtype)

    def _noise(self, like: ir.Value) -> ir.Value:
        """From the table, which each value starts to read at another place."""
        b, self._start = self._b, self._start + _STEP_BETWEEN_VALUES
        noise = read_around(b, self.table, self._start, b.Size(like), b.Shape(like))
        return b.cast(noise, like.dtype or _FLOAT)

    def _take(self) -> list[ir.Node]:
        nodes, self._b.nodes = self._b.nodes, []
        return nodes


def _narrows(cast: ir.Node) -> bool:
    source, target = cast.inputs[0], cast.outputs[0]
    if source is None or not source.dtype or not target.dtype or not is_float(target):
        return False
    return is_float(source) and not is_exact(source.dtype, target.dtype)
