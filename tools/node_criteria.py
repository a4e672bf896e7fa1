"""Runs `check` and `adapt` on ONNX's node tests, and exits with 1 if either falls short of what the docs say.

- No model that ONNX Runtime runs gets an error for ort-cpu.
- `adapt` refuses no model that passed before, and its proof refuses none at all.
- After `adapt`, the stated number of cases pass. A case that is wrong only then must be right in onnx's own evaluator.
"""

import sys
import tempfile
from contextlib import nullcontext
from typing import NamedTuple

import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import onnxferry
from tools.node_scoring import Score, judge_all, parse_options, score, summary

LEAST_PASSED, MOST_WRONG = 1931, 54


class Outcome(NamedTuple):
    before: Score
    after: Score
    #: With --allow-lossy, if that was needed.
    lossy: Score | None
    is_runtimes_fault: bool
    errors: list[str]


def on_ort(model):
    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [value.name for value in session.get_inputs()]
    return nullcontext(lambda inputs: session.run(None, dict(zip(names, inputs, strict=False))))


def on_reference(model):
    evaluator = ReferenceEvaluator(model)
    return nullcontext(lambda inputs: evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=False))))


def adapted(model, **options):
    with tempfile.TemporaryDirectory() as folder:
        onnxferry.adapt(model, "ort-cpu", out=f"{folder}/model.onnx", **options)
        return onnx.load(f"{folder}/model.onnx")


def fails_late(before):
    """Whether a kernel has refused the case, and not the loading, or Python's lack of a type."""
    return before.verdict == "refused" and "returned while running" in before.message


def judge(case):
    before, after = score(case, on_ort), score(case, lambda model: on_ort(adapted(model)))
    lossy = None
    if after.error_type is onnxferry.UnsupportedError and "--allow-lossy" in after.message:
        lossy = score(case, lambda model: on_ort(adapted(model, allow_lossy=True)))
    is_runtimes_fault = after.verdict == "wrong" and (
        before.verdict == "wrong" or score(case, lambda model: on_reference(adapted(model))).verdict == "passed"
    )
    findings = onnxferry.check(case.model).findings if before.verdict != "refused" or fails_late(before) else []
    errors = [f"{item.code}: {item.message}" for item in findings if item.severity == "error"]
    return Outcome(before, after, lossy, is_runtimes_fault, errors)


def is_fault(outcome):
    before, after = outcome.before, outcome.after
    return (
        (after.verdict == "wrong" and not outcome.is_runtimes_fault)
        or (before.verdict == "passed" and after.verdict != "passed")
        or after.error_type is onnxferry.MismatchError
    )


def main():
    options = parse_options(__doc__)
    outcomes = judge_all(judge, options.pattern)
    failures = []
    for name, outcome in outcomes.items():
        failures += [f"{name}: false error: {error}" for error in outcome.errors if not fails_late(outcome.before)]
        line = f"{name}: {outcome.before.verdict} before, {outcome.after.verdict} after: {outcome.after.message[:300]}"
        if is_fault(outcome):
            failures.append(line)
        elif outcome.lossy:
            print(f"{name}: needs --allow-lossy, and then: {outcome.lossy.verdict}")
        elif options.verbose and outcome.after.message:
            print(line)
    verdicts = [outcome.after.verdict for outcome in outcomes.values()]
    if not options.pattern and (verdicts.count("passed") < LEAST_PASSED or verdicts.count("wrong") > MOST_WRONG):
        failures.append(f"after adapt, at least {LEAST_PASSED} cases must pass, and at most {MOST_WRONG} be wrong.")
    ran = [outcome for outcome in outcomes.values() if outcome.before.verdict != "refused"]
    print(f"check: {len(ran)} models run, {sum(bool(outcome.errors) for outcome in ran)} of them with a false error")
    late = [outcome for outcome in outcomes.values() if fails_late(outcome.before)]
    print(
        f"check: {len(late)} models load and then fail, {sum(bool(outcome.errors) for outcome in late)} of them found"
    )
    print("ort:", summary(outcome.before for outcome in outcomes.values()))
    print(f"adapted: {summary(outcome.after for outcome in outcomes.values())}", *failures, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
