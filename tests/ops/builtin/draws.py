"""Seeded choices for property tests."""

import numpy as np

from tests.ops.support import OPSETS

# Results in float16 agree to a few of its steps, which are 1e-3 apart near 1.
TOLERANCES = {np.float16: {"rtol": 4e-3, "atol": 4e-3}, np.float32: {}, np.float64: {"rtol": 1e-6, "atol": 1e-7}}


class Draw:
    def __init__(self, seed, dtypes=(np.float32,)):
        self.random = np.random.default_rng(seed)
        self.dtype = self.one_of(*dtypes)

    def one_of(self, *choices):
        return choices[self.random.integers(len(choices))]

    def maybe(self, value, chance=0.5):
        return value if self.random.random() < chance else None

    def size(self, least=1, most=4):
        return int(self.random.integers(least, most + 1))

    def floats(self, *shape):
        return np.asarray(self.random.normal(size=shape)).astype(self.dtype)

    def ints(self, least, most, *shape, dtype=np.int32):
        return self.random.integers(least, most + 1, shape).astype(dtype)

    def form(self):
        """A host opset, static or dynamic shapes, and the tolerance of the type."""
        shapes = self.one_of("static", "symbolic")
        return {"opset": self.one_of(*OPSETS), "shapes": shapes, **TOLERANCES[self.dtype]}
