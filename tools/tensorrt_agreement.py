"""Holds the verdicts of TensorRT's table and rules against those of NVIDIA's builder. Exits with 1 past the limits.

usage: python -m tools.tensorrt_agreement [RECORDED.tsv ...]

The cases are ONNX's node tests, and each op with each type. Without files the installed TensorRT for RTX builds each,
which takes some minutes. A file has a heading line, and then for each case either the columns `test` and `tensorrt`,
or `op`, `type` and `tensorrt`. The last is "ok" if an engine was built. Lines that start with # are skipped.
"""

import argparse
import csv
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

import onnxferry
from onnxferry.graph import scopes
from onnxferry.targets import tensorrt
from tools import tensorrt_probes

MOST_FALSE_PASSES, MOST_FALSE_ERRORS = 5, 20
#: A name, its models, and whether the builder takes any of them.
Case = tuple[str, list[onnx.ModelProto], bool]


def recorded(path: Path) -> Iterator[Case]:
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]
    for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE):
        if "test" in row:
            yield row["test"], [tensorrt_probes.node_tests()[row["test"]].model], row["tensorrt"] == "ok"
        elif not (models := list(tensorrt_probes.probes(row["op"], row["type"]))):
            sys.exit(f"{path}: no node test gives a model of {row['op']} for {row['type']}.")
        else:
            yield f"{row['op']} for {row['type']}", models, row["tensorrt"] == "ok"


def built() -> Iterator[Case]:
    cases = {name: [case.model] for name, case in tensorrt_probes.node_tests().items()}
    for op_type in tensorrt_probes.tests_by_op():
        for name in tensorrt_probes.TYPES:
            cases[f"{op_type} for {name}"] = list(tensorrt_probes.probes(op_type, name))
    for name, models in cases.items():
        if models:
            yield name, models, any(map(tensorrt_probes.is_built, models))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recorded", nargs="*", type=Path)
    files = parser.parse_args().recorded
    os.environ[tensorrt.SOURCE_VARIABLE] = "table"
    cases = [case for path in files for case in recorded(path)] if files else list(built())
    targets = ["tensorrt-rtx", "tensorrt"]
    wrong: dict[tuple[str, bool], list[str]] = {(target, takes): [] for target in targets for takes in (True, False)}
    for name, models, is_built in cases:
        # The builder cannot speak for what only full TensorRT has.
        is_beyond = any(map(tensorrt.needs_full_tensorrt, scopes.nodes(ir.from_proto(models[0]))))
        for target in targets[: 1 if is_beyond else 2]:
            if any(onnxferry.check(model, target).verdicts[0].takes for model in models) != is_built:
                wrong[target, not is_built].append(name)
    print(f"{len(cases):,} cases")
    for (target, takes), names in wrong.items():
        print(f"{target}: {len(names)} false {'passes' if takes else 'errors'}: {', '.join(names)}")
    return any(len(names) > (MOST_FALSE_PASSES if takes else MOST_FALSE_ERRORS) for (_, takes), names in wrong.items())


if __name__ == "__main__":
    sys.exit(main())
