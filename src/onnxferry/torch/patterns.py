"""Finds the layers that exporters write as several nodes, so that each becomes one layer again."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxferry.analysis.result import Analysis
from onnxferry.analysis.types import dims
from onnxferry.analysis.weights import role_of
from onnxferry.data import Array
from onnxferry.graph.activations import spelled_activation
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.patterns import Found, Pattern, PatternMatcher, does_nothing
from onnxferry.graph.schemas import stated_attributes
from onnxferry.graph.scopes import is_read_once
from onnxferry.graph.tensors import FLOAT_TYPES
from onnxferry.training import TRAINING


@dataclass
class OpStep:
    """A node, or several nodes as one op. `node` is the last of them, and has the outputs."""

    node: ir.Node
    op_type: str
    inputs: list[ir.Value | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    #: The node that gives the layer its name, if that is not the last.
    named: ir.Node | None = None


_Build = Callable[[Analysis, ir.Node, Found], OpStep | None]
_RULES: dict[str, list[tuple[Pattern, _Build]]] = {}


def step_for(node: ir.Node, analysis: Analysis) -> OpStep:
    """The layer that ends with this node, or else the node itself."""
    if (
        not node.domain
        and node.op_type in _RULES
        and (node.outputs[0].dtype in FLOAT_TYPES or node.op_type == "Unsqueeze")
    ):
        for pattern, build in _RULES[node.op_type]:
            for found in matches(analysis, pattern, node.outputs[0], {}):
                # A constant of a higher rank would have added axes.
                keeps_rank = "x" not in found or _rank(found["x"]) == _rank(node.outputs[0])
                if keeps_rank and (step := build(analysis, node, found)) is not None:
                    return step
    return OpStep(node, node.op_type, list(node.inputs))


def _rule(*patterns: Pattern) -> Callable[[_Build], _Build]:
    def declare(build: _Build) -> _Build:
        for pattern in patterns:
            _RULES.setdefault(pattern[0].partition(":")[0], []).append((pattern, build))
        return build

    return declare


def matches(analysis: Analysis, pattern: Pattern, value: ir.Value | None, found: Found) -> Iterator[Found]:
    return _matcher(analysis).matches(pattern, value, found)


def _matcher(analysis: Analysis) -> PatternMatcher:
    def accepts(node: ir.Node) -> bool:
        return node not in analysis.problems and TRAINING not in node.meta

    return PatternMatcher(
        lambda node: does_nothing(node) and TRAINING not in node.meta, accepts, functools.partial(_fixed, analysis)
    )


def _fixed(analysis: Analysis, value: ir.Value) -> Array | None:
    """The contents of a constant of one element that is not trained."""
    if (array := analysis.array(value)) is None or array.size != 1:
        return None
    tensor = constant_tensor(value)
    return array if tensor is None or role_of(value, tensor, ()) == "buffer" else None


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def _kept_axes(analysis: Analysis, reduced: ir.Value) -> list[int] | None:
    """The axes of a reduction that keeps them, counted from the first."""
    node, rank = _producer(reduced), _rank(reduced)
    axes = analysis.array(node.inputs[1]) if len(node.inputs) > 1 else None
    if axes is None or not rank or not node.attributes.get_int("keepdims", 1):
        return None
    return sorted(axis % rank for axis in axes.ravel().tolist())


_TRANSPOSED = ("Transpose:transposed", "weight")


@_rule(("Add", ("MatMul:product", "x", [_TRANSPOSED, "weight"]), "bias"), ("MatMul:product", "x", _TRANSPOSED))
def _linear(analysis: Analysis, node: ir.Node, found: Found) -> OpStep | None:
    weights, is_transposed = [found[name] for name in ("weight", "bias") if name in found], "transposed" in found
    if any(constant_tensor(weight) is None for weight in weights) or len(shape := dims(weights[0]) or ()) != 2:
        return None
    if is_transposed and list(_producer(found["transposed"]).attributes.get_ints("perm", [1, 0])) != [1, 0]:
        return None
    if "bias" in found and (dims(found["bias"]) != (shape[not is_transposed],) or not is_read_once(found["product"])):
        return None
    attributes = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": int(is_transposed)}
    return OpStep(node, "Gemm", [found["x"], *weights], attributes, _producer(found["product"]))


@_rule(("Reshape", ("Gemm:rows", ("Reshape:flat", "x"), "weight", "bias")))
def _linear_on_rows(analysis: Analysis, node: ir.Node, found: Found) -> OpStep | None:
    """Gemm took only matrices, so exporters join the leading axes before it, and part them again."""
    gemm, (old, flat, new) = _producer(found["rows"]), map(dims, (found["x"], found["flat"], node.outputs[0]))
    if not old or not flat or not new or None in old or (old[:-1], old[-1]) != (new[:-1], flat[-1]):
        return None
    if gemm.attributes.get_int("transA", 0) or _rank(found["bias"]) != 1 or not is_read_once(found["rows"]):
        return None
    attributes = stated_attributes(gemm)
    return OpStep(node, "Gemm", [found["x"], found["weight"], found["bias"]], attributes, gemm)


@_rule(("Add", ("Conv:plain", "x", "weight"), ("Reshape:column", "bias")))
def _convolution_with_bias(analysis: Analysis, node: ir.Node, found: Found) -> OpStep | None:
    convolution, shape = _producer(found["plain"]), dims(found["weight"])
    if not shape or any(convolution.inputs[2:]) or not is_read_once(found["plain"]):
        return None
    if dims(found["bias"]) != shape[:1] or dims(found["column"]) != (1, shape[0], *[1] * (len(shape) - 2)):
        return None
    attributes = stated_attributes(convolution)
    return OpStep(node, "Conv", [found["x"], found["weight"], found["bias"]], attributes, convolution)


def _deviation(x: Pattern) -> Pattern:
    return "Sqrt", ("Add", ("ReduceMean:variance", [("Pow", x, 2), ("Mul", x, x)]), "epsilon")


def _normalized(x: Pattern) -> Pattern:
    return [("Div", x, _deviation(x)), ("Mul", x, [("Reciprocal", _deviation(x)), ("Div", 1, _deviation(x))])]


_SCALED = ("Mul", _normalized(("Sub", "x", ("ReduceMean:mean", "x"))), "weight")


@_rule(("Add", _SCALED, "bias"), _SCALED, ("Mul", _normalized("x"), "weight"))
def _normalization(analysis: Analysis, node: ir.Node, found: Found) -> OpStep | None:
    shape, count, epsilon = dims(found["x"]), _rank(found["weight"]), _fixed(analysis, found["epsilon"])
    if not shape or not count or epsilon is None:
        return None
    weights = [found[name] for name in ("weight", "bias") if name in found]
    if any(constant_tensor(weight) is None or dims(weight) != shape[-count:] for weight in weights):
        return None
    last_axes = list(range(len(shape) - count, len(shape)))
    if any(_kept_axes(analysis, found[name]) != last_axes for name in ("mean", "variance") if name in found):
        return None
    op_type = "LayerNormalization" if "mean" in found else "RMSNormalization"
    return OpStep(node, op_type, [found["x"], *weights], {"axis": -count, "epsilon": epsilon.flat[0], "stash_type": 1})


@_rule(("Mul",), ("Div",))
def _activation(analysis: Analysis, node: ir.Node, found: Found) -> OpStep | None:
    spelled = spelled_activation(_matcher(analysis), node)
    if spelled is None or _rank(spelled.x) != _rank(node.outputs[0]):
        return None
    return OpStep(node, spelled.op_type, [spelled.x], dict(spelled.attributes))


@_rule(("Mul", ("Gelu:gate", "opening"), "other"))
def _geglu(analysis: Analysis, node: ir.Node, found: Found) -> OpStep | None:
    is_exact = _producer(found["gate"]).attributes.get_string("approximate", "none") == "none"
    if not is_exact or not is_read_once(found["gate"]) or constant_tensor(found["other"]) is not None:
        return None
    return OpStep(node, "GeGLU", [found["opening"], found["other"]])


_SHIFTED = ("Sub", "x", ("ReduceMax:largest", "x"))
_TOTAL = ("ReduceSum:total", ("Exp", _SHIFTED))


@_rule(("Div", ("Exp", _SHIFTED), _TOTAL), ("Sub", _SHIFTED, ("Log", _TOTAL)))
def _softmax(analysis: Analysis, node: ir.Node, found: Found) -> OpStep | None:
    first, second = (_kept_axes(analysis, found[name]) for name in ("largest", "total"))
    if first is None or first != second or len(first) != 1:
        return None
    return OpStep(node, "Softmax" if node.op_type == "Div" else "LogSoftmax", [found["x"]], {"axis": first[0]})


def _corrected_near_zero(near_one: Pattern, plain: Pattern, inverse: Pattern) -> Pattern:
    corrected = "Where", ("Equal", near_one, 1), "x", ("Mul", plain, ("Div", "x", inverse))
    return "Where", ("Less", ("Abs", "x"), 0.5), corrected, plain


# Spelled out, the next three have a gradient of NaN for some finite numbers.
@_rule(("Reciprocal", ("Add", ("Exp", ("Neg", "x")), 1)))
def _sigmoid(analysis: Analysis, node: ir.Node, found: Found) -> OpStep:
    return OpStep(node, "Sigmoid", [found["x"]])


@_rule(_corrected_near_zero(("Add", "x", 1), ("Log", ("Add", "x", 1)), ("Sub", ("Add", "x", 1), 1)))
def _log1p(analysis: Analysis, node: ir.Node, found: Found) -> OpStep:
    return OpStep(node, "Log1p", [found["x"]])


@_rule(_corrected_near_zero(("Exp", "x"), ("Sub", ("Exp", "x"), 1), ("Log", ("Exp", "x"))))
def _expm1(analysis: Analysis, node: ir.Node, found: Found) -> OpStep:
    return OpStep(node, "Expm1", [found["x"]])


@_rule(("Mul", "x", ("Sigmoid", "x")))
def _silu(analysis: Analysis, node: ir.Node, found: Found) -> OpStep:
    return OpStep(node, "Swish", [found["x"]], {"alpha": 1.0})


@_rule(("Unsqueeze", ("Unsqueeze",)))
def _new_axes(analysis: Analysis, node: ir.Node, found: Found) -> OpStep | None:
    """Exporters write `x[:, None, None]` one axis at a time."""
    x, steps = node.outputs[0], list[int]()
    while (source := x.producer()) and (source.domain, source.op_type) == ("", "Unsqueeze"):
        if source in analysis.problems or source.inputs[0] is None or (steps and not is_read_once(x)):
            break
        if (axis := analysis.scalar(source.inputs[1])) is None or not (rank := _rank(x)):
            break
        x, steps = source.inputs[0], [axis % rank, *steps]
    if len(steps) < 2 or constant_tensor(x) is not None or x in analysis.contents:
        return None
    axes: list[int] = []
    for new in steps:
        axes = [new, *(axis + (axis >= new) for axis in axes)]
    return OpStep(node, "Unsqueeze", [x], {"axes": axes})


@_rule(("Concat", ("Unsqueeze",)))
def _stack(analysis: Analysis, node: ir.Node, found: Found) -> OpStep | None:
    rank, axis, parts = _rank(node.outputs[0]), node.attributes.get_int("axis"), []
    if rank is None or rank < 2 or axis is None or node in analysis.problems:
        return None
    for value in node.inputs:
        source = None if value is None else value.producer()
        if source is None or (source.domain, source.op_type, len(source.inputs)) != ("", "Unsqueeze", 2):
            return None
        if (added := analysis.scalar(source.inputs[1])) is None or added % rank != axis % rank:
            return None
        parts.append(source.inputs[0])
    return OpStep(node, "Concat", parts, {"axis": axis, "new_axis": 1})
