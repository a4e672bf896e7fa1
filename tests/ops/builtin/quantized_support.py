"""Seeded random inputs and forms of ops."""

import ml_dtypes
import numpy as np

from onnxferry.ops.samples import input_name
from tests.ops.support import OPSETS, check


def seeded(count):
    return map(np.random.default_rng, range(count))


def normal(rng, *shape, dtype=np.float32):
    return rng.normal(size=shape).astype(dtype)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def integers(rng, dtype, *shape, bits=None):
    limits = ml_dtypes.iinfo(dtype)
    spare = 0 if bits is None or limits.min == 0 else limits.bits - bits
    return np.asarray(rng.integers(int(limits.min) >> spare, (int(limits.max) >> spare) + 1, shape)).astype(dtype)


def scale(rng, *shape, unit=0.013):
    """Small multiples of one unit, so that many results lie on the middle of two steps."""
    return np.asarray(rng.integers(1, 7, shape) * unit, np.float32)


def parameters(rng, dtype, *, optional=True, unit=0.013):
    """A scale and a zero point, as scalars or vectors of one element."""
    shape = pick(rng, (), (), (1,))
    return [scale(rng, *shape, unit=unit), None if optional and rng.random() < 0.2 else integers(rng, dtype, *shape)]


def weights(rng, dtype, *shape):
    """A matrix, its scale and its zero point. With 7 bits no processor's kernel overflows."""
    per_column = pick(rng, (), (shape[-1],))
    return integers(rng, dtype, *shape, bits=7), scale(rng, *per_column), integers(rng, dtype, *per_column, bits=4)


def form(rng, op, inputs, data=(0,)):
    """An opset, fixed or symbolic sizes for the inputs at the places `data`, and the others mostly constants."""
    names = [input_name(op, place) for place in range(len(inputs))]
    symbolic = {names[at]: [f"{names[at]}_{axis}" for axis in range(inputs[at].ndim)] for at in data}
    constants = [name for name in names if name not in symbolic]
    return {
        "opset": pick(rng, *OPSETS),
        "shapes": pick(rng, "static", symbolic),
        "constants": pick(rng, constants, constants, ()),
    }


def check_exactly(op, inputs, attributes=None, **options):
    return check(op, inputs, attributes, rtol=0, atol=0, **options)
