"""The comparison of a model before and after, which ends `adapt`, `to-tf` and `from-tf`."""

import itertools
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.api.run import require_agreement
from onnxferry.errors import OnnxferryError, listed
from onnxferry.graph.comparison import ATOL, Comparison, compare_results
from onnxferry.graph.data import Data, flatten, storable
from onnxferry.ops.registry import Registry
from onnxferry.proof.inputs import Arrays, feeds_for
from onnxferry.runtime.sessions import ort_session, reference_session

logger = logging.getLogger(__name__)

# Five steps of an 8-bit number.
_COARSE_SHARE = 0.02
# In powers of two: how large a mask's value is at least, and how far it stands above the other values.
_MASK_BITS, _MASK_GAP = 14, 8
_Results = Mapping[str, Data]


class Unchecked(str):
    """Says that the results were not compared, and why."""


@dataclass(frozen=True)
class Crosscheck:
    """On which inputs to compare, and how closely."""

    inputs: Arrays | None = None
    seed: int = 0
    dims: Mapping[str, int] | None = None
    rtol: float | None = None
    atol: float | None = None
    #: Whether the inputs of one bool are false. They are made up true.
    flags_off: bool = False

    @property
    def which(self) -> str:
        made_up = f"inputs made up from seed {self.seed}" + " with every flag false" * self.flags_off
        return made_up if self.inputs is None else "the given inputs"

    def feeds(self, model: ir.Model) -> dict[str, Data]:
        feeds = feeds_for(model, self.inputs, self.seed, self.dims)
        if self.inputs is None:
            feeds |= {name: np.full_like(flag, not self.flags_off) for name, flag in _flags(feeds).items()}
        return feeds

    def second(self, feeds: _Results) -> Self | None:
        """The comparison that reaches the other branches, if made-up flags choose between some."""
        return replace(self, flags_off=True) if self.inputs is None and not self.flags_off and _flags(feeds) else None

    def give_up(self, error: OnnxferryError) -> None:
        """For an original that does not run. That is the inputs' fault if they were made up, and otherwise an error."""
        if self.inputs is not None:
            raise error
        logger.warning(
            f"the result was NOT compared, because the original fails on {self.which}. {error}\n"
            "Give inputs that it takes with --inputs, or their sizes with --dim."
        )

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

    def verdict(self, after: _Results, before: _Results, original: str, where: str, coarse: Collection[str]) -> str:
        """Tells in a sentence that the results agree, or is `Unchecked`. Refuses if they differ."""
        comparison = self.compare(after, before, coarse)
        try:
            require_agreement(f"those of {original} ({self.which}; {where})", comparison)
        except OnnxferryError as error:
            advice = "Nothing was written. Try real inputs with --inputs, or allow more with --rtol and --atol."
            raise OnnxferryError(f"{error}\n{advice}") from None
        if doubts := list(self._doubts(before, comparison)):
            return Unchecked(
                f"the comparison on {self.which} shows little: {listed(doubts, 3)}. Try other inputs with --inputs."
            )
        loose = f" Since the model rounds coarsely, {_COARSE_SHARE:.0%} of an output's largest value was allowed."
        loose *= bool(coarse) and self.atol is None and comparison.largest > ATOL
        return (
            f"The results match on {self.which} ({where}). The largest difference is {comparison.largest:.2g}.{loose}"
        )

    def require(
        self, after: _Results, before: _Results, where: str, coarse: Collection[str], random: Collection[str]
    ) -> str | None:
        """The `verdict` on the outputs that are not random. None, after a warning, if they prove nothing."""
        if random:
            logger.warning(f"not compared, because they depend on random numbers: {listed(sorted(random))}.")
        after, before = ({name: side[name] for name in side if name not in random} for side in (after, before))
        if not after and not before:
            return None
        if isinstance(verdict := self.verdict(after, before, "the original", where, coarse), Unchecked):
            logger.warning(verdict)
            return None
        return verdict

    def _doubts(self, before: _Results, comparison: Comparison) -> Iterator[str]:
        """The outputs that would have agreed whatever the conversion did."""
        expected = flatten(before)
        for item in comparison.differences:
            if (numbers := storable(expected[item.name])).dtype.kind != "f" or not numbers.size:
                continue
            if np.isnan(numbers).all():
                yield f"{item.name} holds only NaN"
            elif self.atol is None and 0 < _size_of(numbers) * _COARSE_SHARE < item.largest <= ATOL:
                yield f"{item.name} differs, but its values are as small as the tolerance"


def run_onnx(model: ir.Model, registry: Registry, feeds: Mapping[str, Data]) -> tuple[dict[str, Data], str]:
    """The results, and what computed them: ONNX Runtime, or the reference evaluator for a model that it cannot load."""
    with ExitStack() as stack:
        try:
            session, name = stack.enter_context(ort_session(model, registry)), "ONNX Runtime"
        except OnnxferryError:
            session, name = stack.enter_context(reference_session(model, registry)), "onnx's reference evaluator"
        return session(feeds), name


def _flags(feeds: _Results) -> dict[str, NDArray[Any]]:
    arrays = {name: data for name, data in feeds.items() if isinstance(data, np.ndarray)}
    return {name: array for name, array in arrays.items() if array.dtype == bool and array.size == 1}


def _size_of(numbers: NDArray[Any]) -> float:
    """The largest value, apart from those of a mask: beside -1e9, any error would pass for rounding."""
    sizes = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)].astype(float))
    exponents = np.frexp(sizes)[1]
    for below, above in itertools.pairwise(np.unique(exponents)):
        if above >= _MASK_BITS and above - below >= _MASK_GAP:
            return float(sizes[exponents <= below].max())
    return float(sizes.max(initial=0))
