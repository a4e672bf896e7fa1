"""Compares a model's results with values that the user gives, or with those of another run."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxferry.comparison import Comparison
from onnxferry.data import Data, covered_by, flatten
from onnxferry.errors import InputError, MismatchError, listed, with_lines
from onnxferry.graph.randomness import random_outputs
from onnxferry.io.sources import Arrays
from onnxferry.io.values import describe_sources, read_values
from onnxferry.ops.registry import load_registry
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.search import Draw
from onnxferry.proof.tolerance import Allowance, judge, why_it_shows_nothing
from onnxferry.proof.trial import Terms, Trial
from onnxferry.runtime.remote import Side, Values

logger = logging.getLogger(__name__)


def expected_outputs(model: ir.Model, expect: Arrays) -> dict[str, Data]:
    expected = read_values(expect, model, "output")
    if not expected:
        raise InputError(f"{describe_sources(expect, 'output')}: there is nothing in it to compare with.")
    return expected


def results_to_compare(expected: Mapping[str, Data], results: Mapping[str, Data]) -> dict[str, Data]:
    """Those that have expected values. A warning names the others."""
    kept = covered_by(expected, results)
    if skipped := [name for name, data in results.items() if name not in kept and data is not None]:
        logger.warning(f"not compared, for lack of expected values: {listed(skipped)}.")
    return kept


@dataclass(frozen=True)
class RunComparison(Comparison):
    """How the outputs of one run agree with those of another, or with recorded ones."""

    #: The outputs whose agreement shows nothing, each with the cause.
    doubts: dict[str, str]

    def require_agreement(self, source: str, result: object = None) -> None:
        if self.problems:
            raise MismatchError(with_lines(f"the results differ from {source}:", self.problems), result)


def compare_runs(
    model: ir.Model, feeds: Values, got: Values, expected: Values, terms: Terms, *, is_given: bool = False
) -> RunComparison:
    """By the rules of a proof. The model runs again only to measure its rounding, where the two seem to differ.

    Values that the user has given may well be constant or empty, and must be met by random outputs too.
    """
    have, want, settings = flatten(got), flatten(expected), terms.settings
    allowance = Allowance(settings.rtol, settings.atol, is_recorded=True)
    agreements = {key: judge(key, have[key], want[key], allowance) for key in want if key in have}
    doubts = {key: why for key, array in want.items() if (why := why_it_shows_nothing([array]))}
    if have.keys() != want.keys() or doubts or any(each.difference.problem for each in agreements.values()):
        side, analysed = Side.onnx(model), AnalysedModel(model, load_registry(terms.ops))
        random = set() if is_given else random_outputs(analysed.model.graph)
        with Trial(analysed, side, side, terms, random) as trial:
            agreements = trial.agreements(got, expected, Draw(feeds, expected), is_recorded=True)
            doubts = {key: why for key, why in doubts.items() if trial.is_doubtful(key, why)}
        doubts |= dict.fromkeys(sorted(random), "random, and not compared")
    doubts |= {key: "unstable under rounding" for key, each in agreements.items() if each.is_unstable}
    doubts = {key: why for key, why in doubts.items() if not is_given or why == "all NaN"}
    return RunComparison([each.difference for each in agreements.values()], doubts)
