"""The public `run`."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir

from onnxferry.api.targets import runtime_named
from onnxferry.errors import OnnxferryError, listed
from onnxferry.graph.comparison import Comparison, compare_results
from onnxferry.graph.data import Data, flatten
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.ops.plugins import OpSource
from onnxferry.proof.inputs import Arrays, arrays_from, feeds_for
from onnxferry.runtime import isolation
from onnxferry.runtime.remote import RemoteSession, Side, op_sources

logger = logging.getLogger(__name__)


def run(
    model: ModelSource,
    inputs: Arrays | None = None,
    *,
    runtime: str = "ort",
    ops: OpSource | Iterable[OpSource] = (),
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    expect: Arrays | None = None,
    compare: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> dict[str, Data]:
    """Runs a model, custom ops included, and returns its outputs by name.

    A tensor is a NumPy array, a sequence is a list, and an absent optional is None.

    Args:
        model: A path, a ModelProto or an onnx_ir.Model. It is left unchanged.
        inputs: The inputs by name, or an .npz file. By default they are made up from `seed`.
        runtime: "ort", "reference" or "tensorflow".
        ops: Further custom ops: definitions, or Python files that hold them.
        seed: For inputs that are made up.
        dims: The sizes of their named dimensions.
        expect: Outputs by name, or an .npz file, that the results must match.
        compare: Another runtime, whose results they must match.
        rtol: The relative tolerance for floats. By default 1e-4, and wider for 16-bit floats.
        atol: The absolute tolerance. By default 1e-5, and wider for 16-bit floats.

    Raises:
        OnnxferryError: The model or the inputs are refused, or the results differ.
    """
    own, ops = load_model(model), op_sources(ops)
    feeds = feeds_for(own, inputs, seed, dims)
    references = references_for(own, ops, feeds, expect, compare)
    results = run_model(own, ops, feeds, runtime)
    for name, reference in references.items():
        require_agreement(name, compare_results(*reference(results), rtol, atol))
    return results


def run_model(model: ir.Model, ops: list[OpSource], feeds: Mapping[str, Data], runtime: str = "ort") -> dict[str, Data]:
    with isolation.time_limit(math.inf), RemoteSession(Side(runtime, model, runtime_named(runtime)), ops) as session:
        return session(feeds)


_Results = dict[str, Data]


def references_for(
    model: ir.Model, ops: list[OpSource], feeds: Mapping[str, Data], expect: Arrays | None, compare: str | None
) -> dict[str, Callable[[_Results], tuple[_Results, _Results]]]:
    """What the results are to be held to, by name. Each gives the results that it covers and their expected values."""
    references: dict[str, Callable[[_Results], tuple[_Results, _Results]]] = {}
    if expect is not None:
        source = "the expected values" if isinstance(expect, Mapping) else str(expect)
        expected = arrays_from(expect, {value.name for value in model.graph.outputs})
        if not expected:
            raise OnnxferryError(f"{source}: there is nothing in it to compare with.")

        def covered(results: _Results) -> tuple[_Results, _Results]:
            keys = flatten(expected).keys()
            kept = {name: data for name, data in results.items() if name in expected or keys & flatten({name: data})}
            if skipped := [name for name, data in results.items() if name not in kept and data is not None]:
                logger.warning(f"not compared, for lack of expected values: {listed(skipped)}.")
            return kept, expected

        references[source] = covered
    if compare is not None:
        runtime_named(compare)
        references[f"the {compare} runtime"] = lambda results: (results, run_model(model, ops, feeds, compare))
    return references


def require_agreement(source: str, comparison: Comparison) -> None:
    if not comparison.agrees:
        lines = [f"  {problem}" for problem in comparison.problems[:12]]
        more = [f"  and {len(comparison.problems) - 12:,} more"] if len(comparison.problems) > 12 else []
        raise OnnxferryError("\n".join([f"the results differ from {source}:", *lines, *more]))
