"""The comparison of a model before and after, which ends `adapt`, `to-tf` and `from-tf`."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxferry.graph.comparison import ATOL, Comparison, compare_results
from onnxferry.graph.data import Data, flatten, storable

# Five steps of an 8-bit number.
_COARSE_SHARE = 0.02
# In powers of two: how large a mask's value is at least, and how far it stands above the other values.
_MASK_BITS, _MASK_GAP = 14, 8
_Results = Mapping[str, Data]


@dataclass(frozen=True)
class Crosscheck:
    rtol: float | None = None
    atol: float | None = None

    def compare(self, after: _Results, before: _Results, coarse: Collection[str]) -> Comparison:
        """By default the absolute tolerance follows each output's size, as rounding errors do.

        `coarse` are the outputs that follow from quantized or 16-bit results.
        """
        got, expected, differences = flatten(after), flatten(before), []
        for name in {**expected, **got}:
            pair, atol = [{name: side[name]} if name in side else {} for side in (got, expected)], self.atol
            if atol is None and name in expected and (numbers := storable(expected[name])).dtype.kind in "fiu":
                rounds = name in coarse or name.partition("[")[0] in coarse
                atol = max(ATOL, _size_of(numbers) * (_COARSE_SHARE if rounds else ATOL))
                if rounds and numbers.itemsize == 1 and name in got and got[name].dtype == expected[name].dtype:
                    pair, atol = [{name: side[name].astype(float)} for side in (got, expected)], max(atol, 1)
            differences += compare_results(pair[0], pair[1], self.rtol, atol).differences
        return Comparison(differences)

    def doubts(self, before: _Results, comparison: Comparison) -> Iterator[str]:
        """The outputs that would have agreed whatever the conversion did."""
        expected = flatten(before)
        for item in comparison.differences:
            if (numbers := storable(expected[item.name])).dtype.kind != "f" or not numbers.size:
                continue
            if np.isnan(numbers).all():
                yield f"{item.name} holds only NaN"
            elif self.atol is None and 0 < _size_of(numbers) * _COARSE_SHARE < item.largest <= ATOL:
                yield f"{item.name} differs, but its values are as small as the tolerance"


def _size_of(numbers: NDArray[Any]) -> float:
    """The largest value, apart from those of a mask: beside -1e9, any error would pass for rounding."""
    sizes = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)].astype(float))
    exponents = np.frexp(sizes)[1]
    for below, above in itertools.pairwise(np.unique(exponents)):
        if above >= _MASK_BITS and above - below >= _MASK_GAP:
            return float(sizes[exponents <= below].max())
    return float(sizes.max(initial=0))
