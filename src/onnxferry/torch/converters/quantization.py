"""Quantizing, and the ops on quantized tensors. Integer products are summed in float64, which holds them exactly."""

from onnxferry.graph.op_attributes import quantizing_precision, scale_axis
from onnxferry.torch.builder import dtype_code
from onnxferry.torch.call import TorchCall, keywords
from onnxferry.torch.converters.arithmetic import converted
from onnxferry.torch.converters.windows import convolution_settings
from onnxferry.torch.dtypes import T
from onnxferry.torch.registry import converter

_FLOAT = dtype_code(T.FLOAT)


def _is_single(n: TorchCall, place: int) -> bool:
    return (shape := n.shape(place)) is not None and all(size == 1 for size in shape)


def _typed(n: TorchCall, place: int, dtype: T) -> str:
    """An input in this type, or the Python number that it holds."""
    if _is_single(n, place) and n.dtype(place).is_integer() and (known := n.known(place)):
        return str(known[0])
    code = n[place] if n.dtype(place) == dtype else f"{n[place]}.to({dtype_code(dtype)})"
    return f"{code}.reshape(())" if _is_single(n, place) and n.shape(place) != () else code


def _spread(n: TorchCall, place: int, dtype: T) -> str:
    """A scale or a zero point, in a form that broadcasts against input 0."""
    code, block = _typed(n, place, dtype), n.attr("block_size", 0)
    if _is_single(n, place):
        return code
    axis = scale_axis(n.attr, n.rank(0))
    if block:
        return f"{code}.repeat_interleave({block}, {axis}).narrow({axis}, 0, {n.size(0, axis)})"
    return code if axis == n.rank(0) - 1 else f"{code}.reshape(-1{', 1' * (n.rank(0) - 1 - axis)})"


def _quantized(n: TorchCall, scaled: str, zero: str) -> str:
    to = n.node.outputs[0].dtype or T.UINT8
    if to.is_integer():
        return f"saturate({scaled}, {zero}, {int(to.min)}, {int(to.max)}).to({dtype_code(to)})"
    return converted(n, f"({scaled} + {zero})", T.FLOAT, to)


@converter("QuantizeLinear", takes_any_type=True)
def quantize(n: TorchCall) -> str:
    precision = quantizing_precision(n.attr, n.dtype(1), n.translation.opset)
    x = n[0] if n.dtype(0) == precision else f"{n[0]}.to({dtype_code(precision)})"
    scaled = f"({x} / {_spread(n, 1, precision)})"
    return _quantized(
        n, scaled if precision == T.FLOAT else f"{scaled}.to({_FLOAT})", _spread(n, 2, T.FLOAT) if n.has(2) else "0"
    )


@converter("DequantizeLinear", takes_any_type=True)
def dequantize(n: TorchCall) -> str:
    x, zero = f"{n[0]}.to({_FLOAT})", _spread(n, 2, T.FLOAT) if n.has(2) else "0"
    y = f"{x if zero == '0' else f'({x} - {zero})'} * {_spread(n, 1, T.FLOAT)}"
    return y if n.result_dtype() == T.FLOAT else f"({y}).to({dtype_code(n.result_dtype())})"


@converter("DynamicQuantizeLinear")
def dynamic_quantize(n: TorchCall) -> tuple[str, ...]:
    return n.unpack(f"quantize_dynamically({n[0]})", 3)


def _lined_up(n: TorchCall, place: int, dtype: T, trailing: int) -> str:
    """One number, a vector with so many axes after its own, or a tensor of the operand's rank."""
    code = _typed(n, place, dtype)
    return (
        f"{code}.reshape(-1{', 1' * trailing})"
        if trailing and not _is_single(n, place) and n.rank(place) == 1
        else code
    )


def _centred(n: TorchCall, place: int, zero: int, trailing: int) -> str:
    offset = _lined_up(n, zero, T.DOUBLE, trailing) if n.has(zero) else "0"
    return f"{n[place]}.double()" if offset == "0" else f"({n[place]}.double() - {offset})"


def _requantized(n: TorchCall, sums: str, scale: str) -> str:
    scaled = f"({sums}).to({_FLOAT}) * ({scale} / {_typed(n, 6, T.FLOAT)})"
    return _quantized(n, scaled, _typed(n, 7, T.FLOAT))


@converter("MatMulInteger")
def matmul_integer(n: TorchCall) -> str:
    return f"({_centred(n, 0, 2, 1)} @ {_centred(n, 1, 3, 0)}).long().int()"


@converter("QLinearMatMul")
def qlinear_matmul(n: TorchCall) -> str:
    sums = n.let(f"{_centred(n, 0, 2, 1)} @ {_centred(n, 3, 5, 0)}")
    return _requantized(n, sums, f"{_lined_up(n, 1, T.FLOAT, 1)} * {_typed(n, 4, T.FLOAT)}")


def _convolved(n: TorchCall, zero: int, weight: int, weight_zero: int, bias: str = "") -> str:
    rank = n.rank(weight)
    x, slides, options = convolution_settings(n, _centred(n, 0, zero, rank - 2), weight)
    return f"F.conv{len(slides)}d({x}, {_centred(n, weight, weight_zero, rank - 1)}{bias}{keywords(*options)})"


@converter("ConvInteger", note="Up to 3 spatial axes.")
def conv_integer(n: TorchCall) -> str:
    return f"{_convolved(n, 2, 1, 3)}.round().long().int()"


@converter("QLinearConv", note="Up to 3 spatial axes.")
def qlinear_conv(n: TorchCall) -> str:
    sums = n.let(_convolved(n, 2, 3, 5, f", {n[8]}.double()" if n.has(8) else ""))
    return _requantized(n, sums, f"{_typed(n, 1, T.FLOAT)} * {_lined_up(n, 4, T.FLOAT, n.rank(3) - 2)}")
