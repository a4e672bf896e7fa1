"""The ways in which exporters spell out GELU and hard swish."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxferry.graph.expressions import GELU_CUBIC
from onnxferry.graph.patterns import Pattern, PatternMatcher


class SpelledActivation(NamedTuple):
    """The node of the standard that computes the same."""

    op_type: str
    attributes: dict[str, str]
    x: ir.Value


def _plus(first: Pattern, second: Pattern) -> Pattern:
    return [("Add", first, second), ("Sum", first, second)]


def _over(dividend: Pattern, number: float) -> Pattern:
    return [("Div", dividend, number), ("Mul", dividend, 1 / number)]


def _gated(gate: Pattern, number: float) -> Pattern:
    """x * gate / number"""
    return [_over(("Mul", "x", gate), number), ("Mul", _over("x", number), gate), ("Mul", "x", _over(gate, number))]


def _clipped(x: Pattern, high: float) -> Pattern:
    def positive(y: Pattern) -> Pattern:
        return [("Relu", y), ("Max", y, 0)]

    return [("Clip", x, 0, high), ("Min", positive(x), high), positive(("Min", x, high))]


_ERF = "Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))]
_SQUARE = "Mul", ("Mul", "x", GELU_CUBIC), "x"
_CUBE = [("Mul", [("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))], GELU_CUBIC), ("Mul", _SQUARE, "x")]
_SLOPE = math.sqrt(2 / math.pi)
_TANH = "Tanh", [("Mul", _plus("x", _CUBE), _SLOPE), ("Mul", ("Mul", "x", _SLOPE), _plus(_SQUARE, 1))]
_HARD_SIGMOID = [("HardSigmoid:line", "x"), _clipped(_plus(_over("x", 6), 0.5), 1)]
_SPELLINGS: tuple[tuple[str, dict[str, str], Pattern], ...] = (
    ("Gelu", {"approximate": "none"}, _gated(_plus(_ERF, 1), 2)),
    ("Gelu", {"approximate": "tanh"}, _gated(_plus(_TANH, 1), 2)),
    ("HardSwish", {}, [_gated(_clipped(_plus("x", 3), 6), 6), ("Mul", "x", _HARD_SIGMOID)]),
)


def spelled_activation(matcher: PatternMatcher, node: ir.Node) -> SpelledActivation | None:
    """The activation that ends with this node. Its constants may have added axes, so callers compare the ranks."""
    for op_type, attributes, pattern in _SPELLINGS if node.op_type in ("Mul", "Div") else ():
        for found in matcher.matches(pattern, node.outputs[0], {}):
            if "line" not in found or _fits_hard_swish(found["line"].producer()):
                return SpelledActivation(op_type, attributes, found["x"])
    return None


def _fits_hard_swish(hard_sigmoid: ir.Node | None) -> bool:
    assert hard_sigmoid is not None
    get = hard_sigmoid.attributes.get_float
    return bool(np.float32(get("alpha", 0.2)) == np.float32(1 / 6) and get("beta", 0.5) == 0.5)
