"""Scores a runtime on ONNX's node tests. A case passes only if count, lengths, shapes, types and values all match."""

import argparse
import logging
import multiprocessing
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

_T = TypeVar("_T")
#: Opens a model as a function from its inputs to its outputs, both in order.
Backend = Callable[[onnx.ModelProto], AbstractContextManager[Callable[[list[Any]], Any]]]
VERDICTS = ("passed", "refused", "random", "wrong")
# Each runtime draws its own random numbers.
_RANDOM = re.compile("bernoulli|training_dropout")
# Set before the workers are forked, since onnx takes long to make the cases.
_cases: list[TestCase] = []


class Score(NamedTuple):
    verdict: str
    error_type: type[Exception] | None = None
    message: str = ""


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose names match")
    parser.add_argument("--verbose", action="store_true", help="tell why each case that does not pass does not")
    return parser.parse_args()


def judge_all(judge: Callable[[TestCase], _T], pattern: str) -> dict[str, _T]:
    """What `judge` gives for each case whose name matches, on two cores."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    _cases[:] = [case for case in load_model_tests(kind="node") if re.search(pattern, case.name)]
    if not _cases:
        raise SystemExit(f"no case matches {pattern!r}.")
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("fork")) as pool:
        results = pool.map(_judge_at, [judge] * len(_cases), range(len(_cases)), chunksize=20)
        return {case.name: result for case, result in zip(_cases, results, strict=True)}


def score(case: TestCase, backend: Backend) -> Score:
    try:
        with backend(case.model) as run:
            results = [(_plain(run(_plain(inputs))), _plain(outputs)) for inputs, outputs in case.data_sets]
    except Exception as error:
        return Score("refused", type(error), " ".join(str(error).split()))
    try:
        for found, expected in results:
            _assert_equal(found, expected, case.rtol, case.atol)
    except AssertionError as error:
        return Score("random" if _RANDOM.search(case.name) else "wrong", None, " ".join(str(error).split()))
    return Score("passed")


def summary(scores: Iterable[Score]) -> str:
    tally = Counter(each.verdict for each in scores)
    return ", ".join(f"{tally[verdict]} {verdict}" for verdict in dict.fromkeys([*VERDICTS, *tally]))


def _judge_at(judge: Callable[[TestCase], _T], place: int) -> _T:
    return judge(_cases[place])


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if value is None else np.asarray(value)


def _assert_equal(found: Any, expected: Any, rtol: float, atol: float) -> None:
    assert type(found) is type(expected), f"expected {type(expected).__name__}"
    if not isinstance(expected, np.ndarray):
        assert len(found or ()) == len(expected or ()), "the lengths differ"
        for pair in zip(found or (), expected or (), strict=True):
            _assert_equal(*pair, rtol, atol)
    elif expected.dtype.kind in "OUS":
        assert (found.shape, _texts(found)) == (expected.shape, _texts(expected)), "the texts differ"
    else:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), f"unexpected {found.dtype}{found.shape}"
        if expected.dtype.isbuiltin == 2:
            # bfloat16 and the narrower types, for which the cases' tolerance is below one rounding step.
            found, expected, rtol = found.astype(float), expected.astype(float), max(rtol, 2**-6)
        np.testing.assert_allclose(found, expected, rtol=rtol, atol=atol)


def _texts(array: np.ndarray) -> list[str]:
    return [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
