"""Compares a model's results with values that the user gives."""

import logging
from collections.abc import Mapping

import onnx_ir as ir

from onnxferry.errors import InputError, MismatchError, listed
from onnxferry.graph.comparison import Comparison
from onnxferry.graph.data import Data, flatten
from onnxferry.io.sources import Arrays
from onnxferry.io.values import describe_sources, read_values

logger = logging.getLogger(__name__)

_PROBLEMS_SHOWN = 12


def expected_outputs(model: ir.Model, expect: Arrays) -> dict[str, Data]:
    expected = read_values(expect, model, "output")
    if not expected:
        raise InputError(f"{describe_sources(expect, 'output')}: there is nothing in it to compare with.")
    return expected


def covered_by(expected: Mapping[str, Data], results: Mapping[str, Data]) -> dict[str, Data]:
    """The results that have expected values. A warning names the others."""
    keys = flatten(expected).keys()
    kept = {name: data for name, data in results.items() if name in expected or keys & flatten({name: data})}
    if skipped := [name for name, data in results.items() if name not in kept and data is not None]:
        logger.warning(f"not compared, for lack of expected values: {listed(skipped)}.")
    return kept


def require_agreement(source: str, comparison: Comparison, result: object = None) -> None:
    if comparison.agrees:
        return
    lines = [f"the results differ from {source}:", *comparison.problems[:_PROBLEMS_SHOWN]]
    if len(comparison.problems) > _PROBLEMS_SHOWN:
        lines.append(f"and {len(comparison.problems) - _PROBLEMS_SHOWN:,} more")
    raise MismatchError("\n  ".join(lines), result)
