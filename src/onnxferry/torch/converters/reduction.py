"""Ops that reduce along axes, and products of matrices."""

import re

from onnxferry.errors import UnsupportedError
from onnxferry.graph.op_attributes import gemm_factors, gemm_order
from onnxferry.torch.call import TorchCall, argument, keywords, option
from onnxferry.torch.converters.arithmetic import last_as_negative
from onnxferry.torch.converters.shapes import fixed_ints
from onnxferry.torch.dtypes import T, literal
from onnxferry.torch.registry import converter
from onnxferry.torch.values import code_of

# `{x}` is the input, and `{over}` says along what.
_REDUCTIONS = {
    "ReduceSum": "{x}.sum({over})",
    "ReduceMean": "{x}.mean({over})",
    "ReduceMax": "{x}.amax({over})",
    "ReduceMin": "{x}.amin({over})",
    "ReduceProd": "{x}.prod({over})",
    "ReduceL1": "{x}.abs().sum({over})",
    "ReduceL2": "torch.linalg.vector_norm({x}, {over})",
    "ReduceSumSquare": "{x}.square().sum({over})",
    "ReduceLogSum": "{x}.sum({over}).log()",
    "ReduceLogSumExp": "{x}.logsumexp({over})",
}
_FOR_INTEGERS = {
    "ReduceMean": "integer_mean({x}, {over})",
    "ReduceL2": "torch.linalg.vector_norm({x}.double(), {over})",
    "ReduceLogSum": "{x}.sum({over}).double().log()",
    "ReduceLogSumExp": "{x}.double().logsumexp({over})",
}


@converter("ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1")
@converter("ReduceProd ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp", is_precise=True)
def reduce(n: TorchCall) -> str:
    formula = _REDUCTIONS[n.op_type] if n.is_float() else _FOR_INTEGERS.get(n.op_type, _REDUCTIONS[n.op_type])
    axes, shape = fixed_ints(n, 1) if n.has(1) else [], n.shape(0)
    keeps, is_extreme = bool(n.attr("keepdims")), n.op_type in ("ReduceMax", "ReduceMin")
    if axes == [] and shape and not n.attr("noop_with_empty_axes"):
        axes = list(range(len(shape)))
    if (
        axes
        and shape != ()
        and (len(axes) == 1 or n.op_type != "ReduceProd")
        and not (is_extreme and 0 in (shape or ()))
    ):
        dim = last_as_negative(n, axes[0]) if len(axes) == 1 else tuple(axes)
        code = formula.format(x=n[0], over=f"dim={code_of(dim)}{keywords(option('keepdim', keeps, False))}")
    else:
        x = f"reduced_axes_last({n[0]}, {n.listed(1)}, {keeps}, {bool(n.attr('noop_with_empty_axes'))})"
        code = f"extreme({x}, {n.op_type == 'ReduceMax'})" if is_extreme else formula.format(x=x, over="dim=-1")
    return code if n.is_float() or is_extreme else f"{code}.to({n[0]}.dtype)"


@converter("ArgMax ArgMin")
def arg_extreme(n: TorchCall) -> str:
    axis = n.attr("axis")
    call = f"{n.op_type.lower()}(dim={axis}{keywords(option('keepdim', bool(n.attr('keepdims')), False))})"
    return f"{n.size(0, axis) - 1} - {n[0]}.flip({axis}).{call}" if n.attr("select_last_index") else f"{n[0]}.{call}"


@converter("CumSum CumProd")
def cumulative(n: TorchCall) -> str:
    name, axis = n.op_type.lower(), n.number(1)
    x = f"{n[0]}.flip({axis})" if n.attr("reverse") else n[0]
    if n.attr("exclusive"):
        x = f"shifted_by_one({x}, {axis}, {int(name == 'cumprod')})"
    y = f"{x}.{name}({axis}{'' if n.is_float() or n.dtype(0) == T.INT64 else ', dtype=torch.int32'})"
    return f"{y}.flip({axis})" if n.attr("reverse") else y


@converter("LogCumSumExp", is_precise=True)
def log_cumsum_exp(n: TorchCall) -> str:
    return f"{n[0]}.logcumsumexp({n.attr('axis')})"


def linear_layer(n: TorchCall, *, transposed: bool, has_bias: bool) -> str | None:
    if (weight := n.constant(1)) is None or len(weight.stored.shape) != 2 or not isinstance(n.held[0], str):
        return None
    outputs, inputs = weight.stored.shape[::-1] if transposed else weight.stored.shape
    arguments = [argument("in_features", inputs), argument("out_features", outputs), option("bias", has_bias, True)]
    return n.layer(
        "nn.Linear", arguments, {"weight": 1, "bias": 2} if has_bias else {"weight": 1}, transposed=transposed
    )


def transposed_matrix(code: str) -> str:
    return code.removesuffix(".T") if code.endswith(".T") else f"{code}.T"


@converter("MatMul", note="PyTorch multiplies integer matrices only on the CPU.")
def matmul(n: TorchCall) -> str:
    layer = linear_layer(n, transposed=True, has_bias=False)
    return f"{layer}({n[0]})" if layer else f"{n[0]} @ {n[1]}"


@converter("Gemm", note="Integers only with whole `alpha` and `beta`.")
def gemm(n: TorchCall) -> str:
    alpha, beta = gemm_factors(n.attr, n.node.outputs[0].dtype or n.dtype(0), has_addend=n.has(2))
    a = f"{n[0]}.mT" if n.attr("transA") and gemm_order(True, n.rank(0)) != [0] else n[0]
    weight = n.shape(1)
    has_bias = beta == 1 and weight is not None and n.shape(2) == (weight[0 if n.attr("transB") else 1],)
    if alpha == 1 and (layer := linear_layer(n, transposed=not n.attr("transB"), has_bias=has_bias)):
        product, beta = f"{layer}({a})", 0 if has_bias else beta
    elif alpha == 1 and has_bias and (layer := linear_layer(n, transposed=not n.attr("transB"), has_bias=False)):
        # The bias is computed, or belongs to another layer: exporters store equal tensors once.
        product = f"{layer}({a})"
    elif alpha == 1 and (has_bias or beta == 0) and n.attr("transB") and n.is_float():
        return f"F.linear({a}, {n[1]}{f', {n[2]}' if has_bias else ''})"
    else:
        product = f"{a} @ {transposed_matrix(n[1]) if n.attr('transB') else n[1]}"
    product = product if alpha == 1 else f"{literal(alpha)} * ({product})"
    return product if beta == 0 else f"{product} + {n[2]}" if beta == 1 else f"{product} + {literal(beta)} * {n[2]}"


@converter("Einsum")
def einsum(n: TorchCall) -> str:
    equation = n.attr("equation").replace(" ", "")
    if not re.fullmatch(r"[A-Za-z.,]*(->[A-Za-z.]*)?", equation):
        raise UnsupportedError("its equation is not valid.")
    code = f'torch.einsum("{equation}", {", ".join(n[place] for place in range(len(n.inputs)))})'
    return code if n.is_float() else f"{code}.to({n[0]}.dtype)"


@converter("Det", is_precise=True)
def determinant(n: TorchCall) -> str:
    return f"torch.linalg.det({n[0]})"
