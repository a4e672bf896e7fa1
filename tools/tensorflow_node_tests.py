"""Runs ONNX's node tests on the TensorFlow backend, and exits with 1 if the failures are not the listed ones.

usage: python -m tools.tensorflow_node_tests SCORER [PATTERN]

SCORER is the strict scorer, node_tests.py. The list is tensorflow_node_tests.toml, beside this file.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LIST = Path(__file__).with_suffix(".toml")
# One process for the names of even length, and one for the others.
HALVES = ("(..)*$", ".(..)*$")


def scored(scorer: Path, pattern: str) -> tuple[dict[str, tuple[str, str]], Counter[str]]:
    """The verdict and the message of each case that does not pass, and the number of cases with each verdict."""
    done = subprocess.run([sys.executable, "-B", scorer, pattern], capture_output=True, text=True)
    *lines, last = done.stdout.splitlines() or [""]
    if not (tally := re.findall(r"(\d+) (passed|refused|random|wrong)", last)) or last.startswith("test_"):
        sys.exit(f"the scorer ended early, with status {done.returncode}:\n{done.stdout[-500:]}{done.stderr[-2000:]}")
    failures = [line.split(": ", 2) for line in lines if line.startswith("test_")]
    return {name: (verdict, text) for name, verdict, text in failures}, Counter({key: int(n) for n, key in tally})


def changes(failures: dict[str, tuple[str, str]], causes: list[dict], pattern: str) -> list[str]:
    listed = {name: cause for cause in causes for name in cause["cases"] if re.search(pattern, name)}
    found = []
    for name in sorted(failures.keys() | listed.keys()):
        verdict, text = failures.get(name, ("passed", ""))
        cause = listed.get(name, {"verdict": "passed"})
        # Random numbers may agree by chance.
        allowed = (cause["verdict"], "passed") if cause["verdict"] == "random" else (cause["verdict"],)
        if verdict == "wrong" or verdict not in allowed or cause.get("message", "") not in text:
            found.append(
                f"{name}: {verdict}, but listed as {cause['verdict']} ({cause.get('cause', 'not listed')}). {text}"
            )
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scorer", type=Path)
    parser.add_argument("pattern", nargs="?", default="")
    options = parser.parse_args()
    expected = tomllib.loads(LIST.read_text(encoding="utf-8"))
    with ThreadPoolExecutor(len(HALVES)) as pool:
        halves = list(pool.map(lambda half: scored(options.scorer, f"^(?={half}).*?(?:{options.pattern})"), HALVES))
    failures = {name: failure for found, _ in halves for name, failure in found.items()}
    tally = sum((counts for _, counts in halves), Counter())
    found = changes(failures, expected["failures"], options.pattern)
    if not tally or (not options.pattern and tally.total() != expected["cases"]):
        found.append(f"{tally.total()} cases ran, but there should be {expected['cases']}.")
    print(*found, ", ".join(f"{tally[key]} {key}" for key in ("passed", "refused", "random", "wrong")), sep="\n")
    if found:
        print(f"If this is as intended, change {LIST.name}.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
