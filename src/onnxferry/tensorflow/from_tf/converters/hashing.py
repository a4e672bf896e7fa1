"""The hash buckets of integers, as Keras's Hashing layer computes them: FarmHash of their decimal digits."""

import functools

import numpy as np
import onnx_ir as ir

from onnxferry.ops.builtin.strings.fingerprints import K0, K1, K2
from onnxferry.tensorflow.from_tf.builder import INT64, TfBuilder
from onnxferry.tensorflow.from_tf.registry import converts

_UINT64 = ir.DataType.UINT64
_POWERS_OF_TEN = np.array([10**exponent for exponent in range(20)], np.uint64)


class _Digits:
    """The text of each integer, which is never built: ONNX cannot read the bytes of a string."""

    def __init__(self, b: TfBuilder, x: ir.Value) -> None:
        self._b, self._is_negative, bits = b, b.Less(x, 0), b.cast(x, _UINT64)
        self._size = b.select(self._is_negative, b.Sub(0, bits), bits)
        further = b.cast(b.GreaterOrEqual(b.Unsqueeze(self._size, axes=[-1]), _POWERS_OF_TEN[1:]), INT64)
        self.length = b.Add(b.Add(b.ReduceSum(further, axes=[-1], keepdims=0), 1), b.cast(self._is_negative, INT64))

    def read(self, start: ir.Value | int, count: int) -> ir.Value:
        """This many bytes as a little-endian number. Bytes outside the text are arbitrary."""
        b = self._b
        places = b.Add(b.Unsqueeze(b.Add(b.Mul(self.length, 0), start), axes=[-1]), list(range(count)))
        exponents = b.Clip(b.Sub(b.Unsqueeze(b.Sub(self.length, 1), axes=[-1]), places), 0, 19)
        digits = b.Mod(b.Div(b.Unsqueeze(self._size, axes=[-1]), b.Gather(_POWERS_OF_TEN, exponents)), 10)
        is_sign = b.And(b.Unsqueeze(self._is_negative, axes=[-1]), b.Equal(places, 0))
        codes = b.Where(is_sign, ord("-"), b.Add(b.cast(digits, INT64), ord("0")))
        # CumSum adds integers exactly.
        total = b.CumSum(b.Mul(codes, [256**place for place in range(count)]), np.int64(-1))
        return b.cast(b.Gather(total, np.int64(-1), axis=-1), _UINT64)


@converts("StringToHashBucketFast")
def hash_bucket(b: TfBuilder, x: ir.Value, *, num_buckets: int) -> ir.Value:
    if "digits_of" not in x.meta:
        b.refuse("ONNX cannot read the bytes of a string. Only integers that are written as text can be hashed.")
    text = _Digits(b, b.cast(x.meta["digits_of"], INT64))
    length = b.cast(text.length, _UINT64)
    factor = b.Add(b.Mul(length, 2), K2)

    def add(*terms: ir.Value) -> ir.Value:
        return functools.reduce(b.Add, terms)

    def rotate(value: ir.Value, bits: int) -> ir.Value:
        return b.BitwiseOr(b.BitShift(value, bits, direction="RIGHT"), b.BitShift(value, 64 - bits, direction="LEFT"))

    def stir(value: ir.Value) -> ir.Value:
        return b.BitwiseXor(value, b.BitShift(value, 47, direction="RIGHT"))

    def mix(first: ir.Value, second: ir.Value) -> ir.Value:
        stirred = stir(b.Mul(b.BitwiseXor(first, second), factor))
        return b.Mul(stir(b.Mul(b.BitwiseXor(second, stirred), factor)), factor)

    def last(count: int) -> ir.Value:
        return text.read(b.Sub(text.length, count), min(count, 8))

    early, late = b.Add(text.read(0, 1), b.Mul(text.read(b.Div(text.length, 2), 1), 256)), b.Mul(last(1), 4)
    result = b.Mul(stir(b.BitwiseXor(b.Mul(early, K2), b.Mul(b.Add(length, late), K0))), K2)
    from_4 = mix(b.Add(length, b.Mul(text.read(0, 4), 8)), last(4))
    head, tail = text.read(0, 8), last(8)
    raised = b.Add(head, K2)
    from_8 = mix(b.Add(b.Mul(rotate(tail, 37), factor), raised), b.Mul(b.Add(rotate(raised, 25), tail), factor))
    head, second, tail = b.Mul(head, K1), text.read(8, 8), b.Mul(tail, factor)
    from_17 = mix(
        add(rotate(b.Add(head, second), 43), rotate(tail, 30), b.Mul(last(16), K2)),
        add(head, rotate(b.Add(second, K2), 18), tail),
    )
    for least, hashed in ((4, from_4), (8, from_8), (17, from_17)):
        result = b.select(b.Less(text.length, least), result, hashed)
    return b.Mod(result, num_buckets)
