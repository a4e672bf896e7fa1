"""Products of matrices, and determinants."""

import functools

from onnxferry.graph.einsum import einsum_terms
from onnxferry.graph.op_attributes import gemm_factors, gemm_order
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.arithmetic import add
from onnxferry.tensorflow.converters.reduction import opaque
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.tensors import Computed, TensorOperand, onnx_type


def multiply(n: Call, a: TensorOperand, b: TensorOperand) -> TfTensor:
    """NumPy's matmul. An operand that is held with its last two axes swapped is used as it is."""
    swapped = [t.rank > 1 and t.order == tuple(gemm_order(True, t.rank)) for t in (a, b)]
    x, y = (t.get(t.order if swap else None) for t, swap in zip((a, b), swapped, strict=True))
    x, y = x[None] if a.rank == 1 else x, y[:, None] if b.rank == 1 else y
    product = functools.partial(tf.linalg.matmul, transpose_a=swapped[0], transpose_b=swapped[1])
    z = n.kernel("BatchMatMulV2", product, x, y)
    if 0 in (a.count, b.count):
        # oneDNN ends the process if a bias is fused into a product of nothing.
        z = tf.zeros_like(z)
    elif b.count is None or max(a.rank, b.rank) > 2:
        # A run may show that it is one. And into batches oneDNN fuses a scale and a mask, which it fails to broadcast.
        z = opaque(z)
    return tf.squeeze(z, [-2] * (a.rank == 1) + [-1] * (b.rank == 1)) if 1 in (a.rank, b.rank) else z


@converter("MatMul")
def matmul(n: Call) -> TfTensor:
    a, b = n.tensor(0), n.ranked(1)
    if a.shape is None and b.rank <= 2:
        # With an axis in front, a vector is a matrix too.
        y = n.kernel("BatchMatMulV2", tf.linalg.matmul, a.get()[None], b.get() if b.rank == 2 else b.get()[:, None])[0]
        return y if b.rank == 2 else y[..., 0]
    return multiply(n, n.ranked(0), b)


@converter("Gemm", precise=True, note="Integers only with whole `alpha` and `beta`.")
def gemm(n: Call) -> TfTensor:
    a, b = n.ranked(0, 2 if n.schema.since_version < 29 else None), n.ranked(1, 2)
    a = a.transposed(gemm_order(True, a.rank)) if n.attr("transA") else a
    y = multiply(n, a, Computed(b.get(), (1, 0)) if n.attr("transB") else b)
    alpha, beta = gemm_factors(n.attr, onnx_type(a), has_addend=n.has(2))

    def scaled(x: TfTensor, factor: float) -> TfTensor:
        return x if factor == 1 else x * n.constant(factor, x.dtype).get()

    return add(scaled(y, alpha), scaled(n[2], beta)) if beta else scaled(y, alpha)


@converter("Einsum", precise=True)
def einsum(n: Call) -> TfTensor:
    terms, result = einsum_terms(n.attr("equation"))
    operands = [tensor.get() for tensor in n.tensors()]
    # ONNX Runtime and PyTorch broadcast a letter's size of 1, and TensorFlow does not.
    sizes = [_lettered(term, x) for term, x in zip(terms, operands, strict=True)]
    wide = {letter for each in sizes for letter, _, size in each if size != 1}
    for place, each in enumerate(sizes):
        if ones := [(letter, axis) for letter, axis, size in each if size == 1 and letter in wide]:
            operands[place] = tf.squeeze(operands[place], [axis for _, axis in ones])
            terms[place] = "".join(letter for letter in terms[place] if letter not in dict(ones))
    return n.kernel("Einsum", functools.partial(tf.einsum, f"{','.join(terms)}->{result}"), *operands)


def _lettered(term: str, x: TfTensor) -> list[tuple[str, int, int | None]]:
    """Each letter of an operand, with its axis and size."""
    front, _, back = term.partition("...")
    axes = zip(front + back, [*range(len(front)), *range(-len(back), 0)], strict=True)
    return [(letter, axis, None if x.shape.rank is None else x.shape[axis]) for letter, axis in axes]


@converter("Det", precise=True)
def det(n: Call) -> TfTensor:
    return tf.linalg.det(n[0])
