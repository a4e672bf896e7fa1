"""Matrix products with a transpose, a factor or an activation fused in."""

from collections.abc import Sized

import numpy as np
import onnx_ir as ir

from onnxferry.data import Array
from onnxferry.ops.body import Body
from onnxferry.ops.builtin.common import MICROSOFT, ramp, wide
from onnxferry.ops.builtin.fused.activations import activate, activate_array
from onnxferry.ops.definition import FLOATS, Attribute, Example, Input, Node, Op, Output

_PRODUCT = [
    Attribute("alpha", float, 1.0, "Multiplies the product."),
    Attribute("transA", int, 0, "If 1, the last two axes of `A` change places."),
    Attribute("transB", int, 0, "The same for `B`."),
]

FUSED_MATMUL = Op(
    MICROSOFT,
    "FusedMatMul",
    aliases=[f"{MICROSOFT}::TransposeMatMul"],
    doc="""MatMul of operands that may be transposed first, times a factor.

    A vector is never transposed. `transA` on a matrix is refused when `B` is a vector, because ONNX Runtime's result
    is then not the product that the attribute describes.
    """,
    inputs=[Input("A", "T"), Input("B", "T")],
    outputs=[Output("Y", "T")],
    types={"T": FLOATS},
    attributes=[
        *_PRODUCT,
        Attribute("transBatchA", int, 0, "If 1, the first axis of `A` moves behind its batch axes, before `transA`."),
        Attribute("transBatchB", int, 0, "The same for `B`."),
    ],
    examples=[
        Example([ramp(2, 3, 4), ramp(5, 4)], {"transB": 1, "alpha": 0.5}),
        Example([ramp(3, 2, 4), ramp(2, 4, 5)], {"transBatchA": 1}, name="batch_second"),
    ],
)
FUSED_GEMM = Op(
    MICROSOFT,
    "FusedGemm",
    doc="""Gemm followed by an activation: `activation(alpha * A @ B + beta * C)`.

    The activation is Relu, Tanh, Sigmoid, Softplus, Softsign, LeakyRelu, ThresholdedRelu, Elu, Selu, HardSigmoid or
    HardSwish, as in the standard; ScaledTanh, `alpha * tanh(beta * x)`; or ParametricSoftplus,
    `alpha * softplus(beta * x)`. Its parameters have no defaults.
    """,
    inputs=[Input("A", "T"), Input("B", "T"), Input("C", "T", "Broadcasts to the product.", optional=True)],
    outputs=[Output("Y", "T")],
    types={"T": FLOATS},
    attributes=[
        *_PRODUCT,
        Attribute("beta", float, 1.0, "Multiplies `C`."),
        Attribute("activation", str, None, "The activation's name."),
        *(
            Attribute(f"activation_{name}", float, None, f"The activation's `{name}`.")
            for name in ("alpha", "beta", "gamma")
        ),
    ],
    examples=[Example([ramp(2, 3), ramp(3, 4), ramp(4)], {"activation": "LeakyRelu", "activation_alpha": 0.1})],
)


def _order(node: Node, operand: str, rank: int) -> list[int]:
    """The order of axes in which the operand is multiplied."""
    order = list(range(rank))
    if node[f"transBatch{operand}"]:
        if rank < 3:
            node.refuse(f"transBatch{operand}", f"{operand} has no batch axis")
        order.insert(-1, order.pop(0))
    if node[f"trans{operand}"]:
        order[-2:] = reversed(order[-2:])
    return order


def _check_ranks(node: Node, left: Sized | None, right: Sized | None) -> None:
    if node["transA"] and right is not None and len(right) == 1 and (left is None or len(left) > 1):
        node.refuse("transA", "ONNX Runtime does not transpose A when B is a vector. Give B a last axis of 1")


@FUSED_MATMUL.kernel
def _matmul_kernel(node: Node, left: Array, right: Array) -> Array:
    _check_ranks(node, left.shape, right.shape)
    first, second = (wide(x).transpose(_order(node, name, x.ndim)) for name, x in [("A", left), ("B", right)])
    return np.asarray(first @ second * node["alpha"], left.dtype)


@FUSED_MATMUL.body
def _matmul_body(b: Body, node: Node, left: ir.Value, right: ir.Value) -> ir.Value:
    def arranged(name: str, x: ir.Value) -> ir.Value:
        if x.shape is None and not node[f"transBatch{name}"]:
            # Transpose needs the rank, and Einsum does not.
            return b.Einsum(x, equation="...ij->...ji") if node[f"trans{name}"] else x
        order = _order(node, name, b.rank(x))
        return x if order == sorted(order) else b.Transpose(x, perm=order)

    _check_ranks(node, b.shape(left), b.shape(right))
    first, second, alpha = arranged("A", left), arranged("B", right), node["alpha"]
    if alpha == 1:
        return b.MatMul(first, second)
    if abs(alpha) < 1 and b.dtype(left) == ir.DataType.FLOAT16:
        # The product may overflow float16 unless it is scaled down first.
        return b.MatMul(b.Mul(first, alpha), second)
    return b.Mul(b.MatMul(first, second), alpha)


@FUSED_GEMM.kernel
def _gemm_kernel(node: Node, left: Array, right: Array, offset: Array | None) -> Array:
    result = node["alpha"] * wide(left.T if node["transA"] else left) @ wide(right.T if node["transB"] else right)
    if offset is not None and node["beta"]:
        result = result + node["beta"] * wide(offset)
    return activate_array(node, result).astype(left.dtype)


@FUSED_GEMM.body
def _gemm_body(b: Body, node: Node, left: ir.Value, right: ir.Value, offset: ir.Value | None) -> ir.Value:
    attributes = {name: node[name] for name in ("alpha", "beta", "transA", "transB")}
    return activate(b, node, b.Gemm(left, right, offset, **attributes))
