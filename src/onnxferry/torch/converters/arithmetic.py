"""Ops that work on each element, and activations."""

import functools
import math

import numpy as np

from onnxferry.errors import UnsupportedError
from onnxferry.graph.schemas import default_attributes
from onnxferry.graph.scopes import is_read_once
from onnxferry.torch.builder import dtype_code
from onnxferry.torch.call import TorchCall, argument, keywords, option
from onnxferry.torch.dtypes import T, literal
from onnxferry.torch.registry import converter

_FUNCTIONS = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Round Sin Sinh Sqrt Tan"
)
_OPERATORS = {
    "Add": "+",
    "Sub": "-",
    "Mul": "*",
    "Equal": "==",
    "And": "&",
    "Or": "|",
    "Xor": "^",
    "BitwiseAnd": "&",
    "BitwiseOr": "|",
    "BitwiseXor": "^",
}
_ORDERINGS = {"Less": "<", "LessOrEqual": "<=", "Greater": ">", "GreaterOrEqual": ">="}
_ACTIVATIONS = {
    "Relu": ("F.relu", "nn.ReLU"),
    "Sigmoid": ("torch.sigmoid", "nn.Sigmoid"),
    "Tanh": ("torch.tanh", "nn.Tanh"),
    "Softplus": ("F.softplus", "nn.Softplus"),
    "Softsign": ("F.softsign", "nn.Softsign"),
    "HardSwish": ("F.hardswish", "nn.Hardswish"),
    "Mish": ("F.mish", "nn.Mish"),
}
# By op: the function, the layer, and the name and the default of `alpha` there.
_WITH_ALPHA = {
    "LeakyRelu": ("F.leaky_relu", "nn.LeakyReLU", "negative_slope", 0.01),
    "Elu": ("F.elu", "nn.ELU", "alpha", 1.0),
    "Celu": ("F.celu", "nn.CELU", "alpha", 1.0),
}


def operands(n: TorchCall, first: int = 0, second: int = 1) -> tuple[str, str]:
    """Two inputs of one type. One of them may be a Python number."""
    if (number := n.scalar(second, beside=first)) is not None:
        return n[first], number
    return n.scalar(first, beside=second) or n[first], n[second]


def _is_number(n: TorchCall, place: int) -> bool:
    return n.scalar(place, beside=1 - place) is not None


@converter(_FUNCTIONS)
def function(n: TorchCall) -> str:
    call = f"torch.{n.op_type.lower()}({n[0]})"
    return f"{call}.to({n[0]}.dtype)" if n.op_type == "Erf" and not n.is_float() else call


@converter("Sign")
def sign(n: TorchCall) -> str:
    return f"torch.where({n[0]}.isnan(), {n[0]}, {n[0]}.sign())" if n.is_float() else f"{n[0]}.sign()"


@converter("Neg Reciprocal Not BitwiseNot")
def prefix(n: TorchCall) -> str:
    return {"Neg": "-", "Reciprocal": "1 / "}.get(n.op_type, "~") + n[0]


@converter(" ".join(_OPERATORS))
def operator(n: TorchCall) -> str:
    pair = operands(n)
    if (neutral := {"And": "True", "Or": "False"}.get(n.op_type)) in pair:
        return pair[pair[0] == neutral]
    if n.op_type == "Add" and n.is_float() and pair[1].startswith("(-"):
        return f"{pair[0]} - ({pair[1][2:]}"
    return f" {_OPERATORS[n.op_type]} ".join(pair[::-1] if n.op_type == "Equal" and _is_number(n, 0) else pair)


@converter(" ".join(_ORDERINGS), takes_uint64=True)
def ordering(n: TorchCall) -> str:
    sign, (a, b) = _ORDERINGS[n.op_type], (ordered(n, code) for code in operands(n))
    return f"{b} {sign.translate(str.maketrans('<>', '><'))} {a}" if _is_number(n, 0) else f"{a} {sign} {b}"


def ordered(n: TorchCall, code: str) -> str:
    """Flips the highest bit of a uint64, which makes its order that of an int64, and back."""
    return f"({code} ^ -(2**63))" if T.UINT64 in n.widened else code


@converter("Div")
def divide(n: TorchCall) -> str:
    a, b = operands(n)
    if not n.is_float():
        return f'torch.div({a}, {b}, rounding_mode="trunc")'
    # `number / tensor` multiplies by the reciprocal, and so rounds twice.
    return f"torch.div({a}, {b})" if _is_number(n, 0) and not _is_number(n, 1) and a != "1.0" else f"{a} / {b}"


@converter("Mod")
def modulo(n: TorchCall) -> str:
    divisor = n.scalar(1, beside=0) or n[1]
    if n.attr("fmod"):
        return f"torch.fmod({n[0]}, {divisor})"
    return f"floored_remainder({n[0]}, {n[1]})" if n.is_float() else f"{n[0]} % {divisor}"


@converter("Pow")
def power(n: TorchCall) -> str:
    if not n.is_float():
        return f"integer_power({n[0]}, {n[1]})"
    if (exponent := n.scalar(1, beside=0)) is not None:
        return f"{n[0]} ** {exponent.removesuffix('.0')}"
    return f"{n[0]} ** {n[1]}" if n.dtype(0) == n.dtype(1) else f"({n[0]}.double() ** {n[1]}.double()).to({n[0]}.dtype)"


@converter("Sum Mean")
def total(n: TorchCall) -> str:
    terms = [n[place] for place in range(len(n.inputs))]
    code = " + ".join(terms) if len(terms) <= 8 else f"sum([{', '.join(terms[1:])}], {terms[0]})"
    return f"({code}) / {len(terms)}" if n.op_type == "Mean" else code


@converter("Max Min", takes_uint64=True)
def extreme(n: TorchCall) -> str:
    if len(n.inputs) == 2 and (_is_number(n, 0) or _is_number(n, 1)) and "nan" not in "".join(pair := operands(n)):
        tensor, bound = pair if _is_number(n, 1) else pair[::-1]
        return f"{tensor}.clamp({'min' if n.op_type == 'Max' else 'max'}={bound})"
    terms, name = [ordered(n, n[place]) for place in range(len(n.inputs))], f"torch.{n.op_type.lower()}imum"
    return ordered(n, functools.reduce(lambda a, b: n.let(f"{name}({a}, {b})"), terms))


@converter("Clip")
def clip(n: TorchCall) -> str:
    places = [place for place in (1, 2) if n.has(place)]
    bounds = {place: n.scalar(place, beside=0) for place in places}
    if None in bounds.values():
        bounds = {place: n[place] if n.shape(place) == () else f"{n[place]}.reshape(())" for place in places}
    if bounds == {1: "0.0", 2: "6.0"}:
        return n.stateless("nn.ReLU6", [], f"F.relu6({n[0]})")
    if len(bounds) == 2:
        return f"{n[0]}.clamp({bounds[1]}, {bounds[2]})"
    return f"{n[0]}.clamp({'min' if 1 in bounds else 'max'}={bounds[places[0]]})" if bounds else n[0]


@converter("Where")
def where(n: TorchCall) -> str:
    return f"torch.where({n[0]}, {', '.join(operands(n, 1, 2))})"


@converter("IsInf")
def is_infinite(n: TorchCall) -> str:
    x = n[0] if n.is_float() else f"{n[0]}.float()"
    names = {(1, 1): "isinf", (1, 0): "isposinf", (0, 1): "isneginf"}
    name = names.get((bool(n.attr("detect_positive")), bool(n.attr("detect_negative"))))
    return f"torch.{name}({x})" if name else f"torch.zeros_like({x}, dtype=torch.bool)"


@converter("BitShift", takes_uint64=True)
def bit_shift(n: TorchCall) -> str:
    declared = n.node.outputs[0].dtype
    if n.attr("direction") == "LEFT":
        return f"{n[0]} << {n[1]}"
    return f"unsigned_right_shift({n[0]}, {n[1]})" if declared == T.UINT64 else f"{n[0]} >> {n[1]}"


@converter(" ".join(_ACTIVATIONS))
def activation(n: TorchCall) -> str:
    name, layer = _ACTIVATIONS[n.op_type]
    if n.op_type == "Relu" and _may_be_overwritten(n):
        return n.stateless(layer, [option("inplace", True, False)], f"F.relu_({n[0]})")
    return n.stateless(layer, [], f"{name}({n[0]})")


def _may_be_overwritten(n: TorchCall) -> bool:
    """Whether the input is a new tensor that nothing else reads, not even a backward pass."""
    x = n.inputs[0]
    if x is None or (source := x.producer()) is None or source.graph is not n.node.graph or not is_read_once(x):
        return False
    is_new = source.op_type in ("Conv", "BatchNormalization") or (
        source.op_type in ("Add", "Sum") and len(source.inputs) > 1
    )
    return is_new and x is source.outputs[0] and n.is_float() and isinstance(n.held[0], str)


@converter(" ".join(_WITH_ALPHA))
def activation_with_alpha(n: TorchCall) -> str:
    name, layer, keyword, default = _WITH_ALPHA[n.op_type]
    alpha = option(keyword, n.attr("alpha"), default)
    return n.stateless(layer, [alpha], f"{name}({n[0]}{keywords(alpha)})")


@converter("Selu")
def selu(n: TorchCall) -> str:
    if all(
        math.isclose(n.attr(name), usual.value, rel_tol=1e-7) for name, usual in default_attributes(n.schema).items()
    ):
        return n.stateless("nn.SELU", [], f"F.selu({n[0]})")
    return f"{literal(n.attr('gamma'))} * F.elu({n[0]}, alpha={literal(n.attr('alpha'))})"


@converter("Gelu")
def gelu(n: TorchCall) -> str:
    approximate = option("approximate", n.attr("approximate"), "none")
    return n.stateless("nn.GELU", [approximate], f"F.gelu({n[0]}{keywords(approximate)})")


@converter("GeGLU", is_precise=True, accepts=lambda node: node.attributes.get_string("approximate", "none") == "none")
def geglu(n: TorchCall) -> str:
    return f"geglu({n[0]}, {n[1]})"


@converter("Swish")
def swish(n: TorchCall) -> str:
    if n.attr("alpha") == 1:
        return n.stateless("nn.SiLU", [], f"F.silu({n[0]})")
    return f"{n[0]} * torch.sigmoid({literal(n.attr('alpha'))} * {n[0]})"


@converter("HardSigmoid")
def hard_sigmoid(n: TorchCall) -> str:
    alpha, beta = n.attr("alpha"), n.attr("beta")
    if (alpha, beta) == (np.float32(1 / 6), 0.5):
        return n.stateless("nn.Hardsigmoid", [], f"F.hardsigmoid({n[0]})")
    return f"({literal(alpha)} * {n[0]} + {literal(beta)}).clamp(0, 1)"


@converter("ThresholdedRelu")
def thresholded_relu(n: TorchCall) -> str:
    return f"torch.where({n[0]} > {literal(n.attr('alpha'))}, {n[0]}, 0)"


@converter("PRelu")
def prelu(n: TorchCall) -> str:
    slope, shape = n.constant(1), n.shape(0) or ()
    if slope is not None and len(shape) >= 2 and n.is_float():
        full = (1,) * (len(shape) - len(slope.stored.shape)) + slope.stored.shape
        count = argument("num_parameters", slope.size)
        if slope.size == full[1] and (layer := n.layer("nn.PReLU", [count], {"weight": 1}, flattened=True)):
            return f"{layer}({n[0]})"
    return f"torch.where({n[0]} < 0, {n[0]} * {n[1]}, {n[0]})"


@converter("Softmax")
def softmax(n: TorchCall) -> str:
    dim = last_as_negative(n, n.attr("axis"))
    if n.dtype(0) == T.FLOAT16:
        return f"half_softmax({n[0]}, dim={dim})"
    return n.stateless("nn.Softmax", [option("dim", dim, None)], f"F.softmax({n[0]}, dim={dim})")


@converter("LogSoftmax", is_precise=True)
def log_softmax(n: TorchCall) -> str:
    return f"log_softmax({n[0]}, dim={last_as_negative(n, n.attr('axis'))})"


def last_as_negative(n: TorchCall, axis: int) -> int:
    return -1 if axis > 1 and axis == len(n.shape(0) or ()) - 1 else axis


@converter("Hardmax")
def hardmax(n: TorchCall) -> str:
    axis = n.attr("axis")
    return f"torch.zeros_like({n[0]}).scatter({axis}, {n[0]}.argmax({axis}, keepdim=True), 1)"


@converter("Cast CastLike", takes_any_type=True, note="Not from or to strings, and not to 6-bit floats.")
def cast(n: TorchCall) -> str:
    return converted(n, n[0], n.dtype(0), n.result_dtype())


def converted(n: TorchCall, x: str, source: T, to: T) -> str:
    """`x` as values of an ONNX type, in the type that holds it. The node may have an attribute `saturate`."""
    if to == source:
        return x
    if to in (T.INT4, T.UINT4, T.INT2, T.UINT2):
        low = int(to.min)
        wrapped = f"(({x}.long() + {-low}) % {2**to.bitwidth} - {-low})" if low else f"({x}.long() % {2**to.bitwidth})"
        return f"{wrapped}.to({dtype_code(to)})"
    if to == T.FLOAT4E2M1:
        return f"round_to_float4({x})"
    if to == T.FLOAT8E8M0:
        if not n.attr("saturate", 1) or n.attr("round_mode", "up") != "up":
            raise UnsupportedError("only a saturating cast to float8e8m0 that rounds up is converted.")
        return f"round_up_to_power_of_two({x})"
    if to.bitwidth == 8 and to.is_floating_point():
        return f"to_float8({x}, {dtype_code(to)}, saturate={bool(n.attr('saturate', 1))})"
    method = {T.INT64: "long", T.INT32: "int", T.BOOL: "bool", T.DOUBLE: "double"}.get(to)
    return f"{x}.{method}()" if method else f"{x}.to({dtype_code(to)})"


@converter("BitCast", takes_any_type=True, note="Not between types of fewer than 8 bits.")
def bit_cast(n: TorchCall) -> str:
    if n.dtype(0).bitwidth < 8:
        raise UnsupportedError("PyTorch has no tensors of fewer than 8 bits.")
    return f"{n[0]}.to({fixed_dtype(n.dtype(0))}).view({fixed_dtype(n.result_dtype())})"


def fixed_dtype(dtype: T) -> str:
    return dtype_code(dtype).replace("DTYPE_", "torch.")
