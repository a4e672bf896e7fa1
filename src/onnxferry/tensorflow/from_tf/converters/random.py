"""Random numbers. They have TensorFlow's distribution and are drawn anew in each run, but are not the same numbers."""

import math
import zlib
from typing import Any

import onnx_ir as ir

from onnxferry.tensorflow.from_tf.builder import DOUBLE, FLOAT, INT64, TfBuilder, element_type
from onnxferry.tensorflow.from_tf.registry import converts

# After this many draws, fewer than one number in 10^20 is still out of range.
_DRAWS = 16


def _draw(b: TfBuilder, kind: str, shape: ir.Value, dtype: ir.DataType) -> ir.Value:
    like = b.full(b.vector(shape), 0, DOUBLE if dtype == DOUBLE else FLOAT)
    if not b.is_in_subgraph:
        return b.op(f"Random{kind}Like", like)

    # ONNX Runtime seeds a node by its place in its own graph, so two bodies would draw the same numbers.
    # A term with a seed sets this node apart, and the one without sets each session apart.
    def fraction() -> ir.Value:
        seed = float(zlib.crc32(b.fresh_name("noise").encode()) % 2**24)
        total = b.Add(b.RandomUniformLike(like), b.RandomUniformLike(like, seed=seed))
        return b.Sub(total, b.Floor(total))

    if kind == "Uniform":
        return fraction()
    # Box and Muller's transform.
    radius = b.Sqrt(b.Mul(b.Log(b.Sub(1, fraction())), -2))
    return b.Mul(radius, b.Sin(b.Mul(fraction(), math.tau)))


@converts("RandomUniform")
def uniform(b: TfBuilder, shape: ir.Value, *, dtype: Any) -> ir.Value:
    numbers = _draw(b, "Uniform", shape, element_type(dtype))
    # Rounding to 16 bits must not reach 1.
    steps = {"float16": 2**10, "bfloat16": 2**7}.get(dtype.name)
    return numbers if steps is None else b.Div(b.Floor(b.Mul(numbers, steps)), steps)


@converts("RandomStandardNormal")
def normal(b: TfBuilder, shape: ir.Value, *, dtype: Any) -> ir.Value:
    return _draw(b, "Normal", shape, element_type(dtype))


@converts("TruncatedNormal")
def truncated_normal(b: TfBuilder, shape: ir.Value, *, dtype: Any) -> ir.Value:
    def redraw(_: ir.Value, numbers: ir.Value) -> list[ir.Value]:
        return [b.Where(b.Less(b.Abs(numbers), 2), numbers, _draw(b, "Normal", shape, b.dtype(numbers)))]

    return b.loop(_DRAWS, [b.full(b.vector(shape), 2, DOUBLE if dtype.size == 8 else FLOAT)], redraw)[0]


@converts("RandomUniformInt")
def uniform_integers(b: TfBuilder, shape: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    def bits(count: int) -> ir.Value:
        return b.cast(b.Mul(_draw(b, "Uniform", shape, DOUBLE), 2**count), INT64)

    low, high = b.cast(low, INT64), b.cast(high, INT64)
    return b.Add(low, b.Mod(b.Add(b.Mul(bits(31), 2**32), bits(32)), b.Sub(high, low)))


@converts("RandomShuffle")
def shuffle(b: TfBuilder, x: ir.Value) -> ir.Value:
    if not b.rank(x):
        return x
    return b.gather(x, b.outputs("TopK", 2, _draw(b, "Uniform", b.dim(x, 0), DOUBLE), b.dim(x, 0))[1])


@converts("Multinomial", widens=True)
def choose(b: TfBuilder, logits: ir.Value, count: ir.Value) -> ir.Value:
    """The largest of the logits after Gumbel noise, which needs no constant count."""
    chances = _draw(b, "Uniform", b.ints(b.dim(logits, 0), b.vector(count), b.dim(logits, 1)), FLOAT)
    noisy = b.Sub(b.Unsqueeze(b.cast(logits, FLOAT), axes=[1]), b.Log(b.Neg(b.Log(chances))))
    return b.ArgMax(noisy, axis=-1, keepdims=0)
