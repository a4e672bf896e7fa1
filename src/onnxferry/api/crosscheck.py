"""The comparison that ends a conversion to or from TensorFlow."""

import logging
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxferry.api.inputs import Arrays, feeds_for
from onnxferry.api.run import require_agreement
from onnxferry.errors import OnnxferryError, listed
from onnxferry.graph.arrays import Data, flatten
from onnxferry.graph.comparison import ATOL, Comparison, compare_results
from onnxferry.ops.registry import Registry
from onnxferry.runtime.sessions import ort_session, reference_session

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Crosscheck:
    """On which inputs to compare, and how closely."""

    inputs: Arrays | None = None
    seed: int = 0
    dims: Mapping[str, int] | None = None
    rtol: float | None = None
    atol: float | None = None

    def feeds(self, model: ir.Model) -> dict[str, Data]:
        return feeds_for(model, self.inputs, self.seed, self.dims)

    def give_up(self, error: OnnxferryError) -> None:
        """For an original that does not run. That is the inputs' fault if they were made up, and otherwise an error."""
        if self.inputs is not None:
            raise error
        logger.warning(
            f"the result was NOT compared, because the original fails on made-up inputs. {error}\n"
            "Give inputs that it takes with --inputs, or their sizes with --dim."
        )

    def require(
        self, got: Mapping[str, Data], expected: Mapping[str, Data], source: str, random: Collection[str]
    ) -> str | None:
        """Refuses results that differ. Returns the verdict in words, if there was anything to compare."""
        if random:
            logger.warning(f"not compared, because they depend on random numbers: {listed(sorted(random))}.")
        names = [name for name in {**expected, **got} if name not in random]
        parts = [
            compare_results(
                {name: got.get(name)}, {name: expected.get(name)}, self.rtol, self._atol(expected.get(name))
            )
            for name in names
        ]
        comparison = Comparison([difference for part in parts for difference in part.differences])
        try:
            require_agreement(source, comparison)
        except OnnxferryError as error:
            raise OnnxferryError(
                f"{error}\nNothing was written. A quantized model may differ by a step where a value falls between "
                "two. If such a difference is acceptable, allow it with --atol or --rtol."
            ) from error
        inputs = f"inputs made up from seed {self.seed}" if self.inputs is None else "the given inputs"
        return (
            f"It matches {source} on {inputs}. The largest difference is {comparison.largest:.2g}." if names else None
        )

    def _atol(self, expected: Data) -> float | None:
        """Two runtimes add in different orders, so an element near zero carries the rounding of the large ones."""
        floats = [array for array in flatten({"": expected}).values() if array.dtype in (np.float32, np.float64)]
        if self.atol is not None or not floats:
            return self.atol
        # Masks are filled with numbers near the type's limit, which say nothing of the others' size.
        ordinary = [np.abs(array[np.abs(array) < 1e4]) for array in floats]
        return ATOL * max(float(magnitudes.max(initial=1)) for magnitudes in ordinary)


def run_onnx(model: ir.Model, registry: Registry, feeds: Mapping[str, Data]) -> tuple[dict[str, Data], str]:
    """The results, and what computed them: ONNX Runtime, or the reference evaluator for a model that it cannot load."""
    with ExitStack() as stack:
        try:
            session, name = stack.enter_context(ort_session(model, registry)), "ONNX Runtime"
        except OnnxferryError:
            session, name = stack.enter_context(reference_session(model, registry)), "onnx's reference evaluator"
        return session(feeds), name
