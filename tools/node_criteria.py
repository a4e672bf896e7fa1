"""Holds `check` and `adapt` to ONNX's node tests, and exits with 1 if either falls short.

usage: python -m tools.node_criteria SCORER.py [NAME_PATTERN] [--verbose]

- No model that passes onnx's full check and loads in ONNX Runtime gets an error for ort-cpu.
- After `adapt`, ONNX Runtime passes at least 200 more cases, and gets none wrong that it did not get wrong before.

SCORER.py is node_tests.py of the acceptance material. Its `score` judges each case.
With a pattern, the gain is only shown.
"""

import argparse
import logging
import multiprocessing
import re
import runpy
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import onnx
from onnx.backend.test.loader import load_model_tests

import onnxferry

LEAST_GAIN = 200
# Set before the workers are forked.
cases: list[Any] = []
scorer: dict[str, Any] = {}


def false_errors(model: onnx.ModelProto) -> list[str] | None:
    """None for a model that onnx or ONNX Runtime refuses."""
    try:
        onnx.checker.check_model(model, full_check=True)
        scorer["on_ort"](model)
    except Exception:
        return None
    return [f"{item.code}: {item.message}" for item in onnxferry.check(model).findings if item.severity == "error"]


def judge(place: int) -> tuple[str, str, str, list[str] | None]:
    case = cases[place]
    before, _ = scorer["score"](case, scorer["on_ort"])
    after, cause = scorer["score"](case, scorer["on_adapted"])
    return before, after, f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}", false_errors(case.model)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scorer")
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--verbose", action="store_true", help="tell why each case that does not pass does not")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    scorer.update(runpy.run_path(options.scorer))
    cases.extend(case for case in load_model_tests(kind="node") if re.search(options.pattern, case.name))
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("fork")) as pool:
        results = list(pool.map(judge, range(len(cases)), chunksize=20))
    failures = []
    for case, (before, after, cause, errors) in zip(cases, results, strict=True):
        failures += [f"{case.name}: false error: {error}" for error in errors or ()]
        if (after == "wrong" and before != "wrong") or (before == "passed" and after != "passed"):
            failures.append(f"{case.name}: {before} before, {after} after: {cause}")
        elif options.verbose and after != "passed":
            print(f"{case.name}: {before} before, {after} after: {cause}")
    plain, adapted = (Counter(result[place] for result in results) for place in (0, 1))
    gain = adapted["passed"] - plain["passed"]
    if not cases or (gain < LEAST_GAIN and not options.pattern):
        failures.append(f"adapt gains {gain} cases, not {LEAST_GAIN}")
    print(*failures, sep="\n", end="\n" * bool(failures))
    print(f"check: {sum(result[3] is not None for result in results)} sound models", end=", ")
    print(f"{sum(bool(result[3]) for result in results)} with a false error")
    for name, tally in (("ort", plain), ("adapted", adapted)):
        print(
            f"{name}:", ", ".join(f"{tally[verdict]} {verdict}" for verdict in ("passed", "refused", "random", "wrong"))
        )
    print(f"adapt gains {gain}: {'FAILED' if failures else 'ok'}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
