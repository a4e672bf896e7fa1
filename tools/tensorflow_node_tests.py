"""Runs ONNX's node tests on the TensorFlow backend, and exits with 1 if the failures are not the listed ones.

The list is tensorflow_node_tests.toml, beside this file.
"""

import sys
import tomllib
from contextlib import nullcontext
from pathlib import Path

from tools.node_scoring import judge_all, parse_options, score, summary

LIST = Path(__file__).with_suffix(".toml")


def on_tensorflow(model):
    # TensorFlow does not survive a fork, so each worker imports it.
    from onnxferry.tensorflow import backend

    return nullcontext(backend.prepare(model).run)


def judge(case):
    return score(case, on_tensorflow)


def changes(scores, causes):
    listed = {name: cause for cause in causes for name in cause["cases"]}
    for name, (verdict, _, text) in scores.items():
        cause = listed.get(name, {"verdict": "passed", "cause": "not listed"})
        # Random numbers may agree by chance.
        allowed = (cause["verdict"], "passed") if cause["verdict"] == "random" else (cause["verdict"],)
        if verdict == "wrong" or verdict not in allowed or cause.get("message", "") not in text:
            yield f"{name}: {verdict}, but listed as {cause['verdict']} ({cause['cause']}). {text[:300]}"


def main():
    options = parse_options(__doc__)
    expected = tomllib.loads(LIST.read_text(encoding="utf-8"))
    scores = judge_all(judge, options.pattern)
    found = list(changes(scores, expected["failures"]))
    if not options.pattern and len(scores) != expected["cases"]:
        found.append(f"{len(scores)} cases ran, but there should be {expected['cases']}.")
    if options.verbose:
        print(
            *(f"{name}: {each.verdict}: {each.message[:300]}" for name, each in scores.items() if each.message),
            sep="\n",
        )
    print(*found, summary(scores.values()), sep="\n")
    if found:
        print(f"If this is as intended, change {LIST.name}.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
