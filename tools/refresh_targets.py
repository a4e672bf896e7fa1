"""Rewrites a target's data from a local copy of its vendor's table of operators.

usage: python -m tools.refresh_targets ort-cuda OperatorKernels.md --version 1.32.0
       python -m tools.refresh_targets tensorrt operators.md

The tables are docs/OperatorKernels.md of microsoft/onnxruntime and docs/operators.md of onnx/onnx-tensorrt.
TensorRT's restrictions are prose, so they are printed, to be held against targets/tensorrt_limits.py.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DATA = Path(__file__).resolve().parent.parent / "src/onnxferry/targets/data"
CUDA_HEADING = "## Operators implemented by CUDAExecutionProvider"
# The other domains are made by ONNX Runtime's optimizer for its own use.
CUDA_DOMAINS = {"ai.onnx": "", "ai.onnx.ml": "ai.onnx.ml::", "com.microsoft": "com.microsoft::"}
TENSORRT_TYPES = {
    **{name.upper(): name for name in ("bool", "int4", "int8", "int32", "int64", "uint8")},
    "FP32": "float",
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP8": "float8e4m3fn",
    "FP4": "float4e2m1",
}


def rows(text: str) -> Iterator[list[str]]:
    """The first four cells of each row of a Markdown table."""
    for line in text.splitlines():
        if line.startswith("|"):
            yield [*(cell.strip() for cell in line[1:].split("|")), "", "", ""][:4]


def cuda_data(text: str, version: str) -> dict[str, Any]:
    """Each kernel is the first and last version of the op that it serves, and what its type variables stand for."""
    if CUDA_HEADING not in text:
        raise ValueError("it has no table for the CUDA provider")
    ops: dict[str, list[list[Any]]] = {}
    prefix, name = None, ""
    for first_cell, _, versions, types in rows(text.partition(CUDA_HEADING)[2].partition("\n## ")[0]):
        if domain := re.fullmatch(r"\*\*Operator Domain:\*\* \*(.*)\*", first_cell):
            prefix = CUDA_DOMAINS.get(domain[1])
        elif prefix is not None and (numbers := [int(number) for number in re.findall(r"\d+", versions)]):
            name = prefix + first_cell if first_cell else name
            variables = {
                variable: " ".join(sorted(re.sub(r"\btensor\((\w+)\)", r"\1", kinds).replace(",", " ").split()))
                for variable, kinds in re.findall(r"\*\*(\w+)\*\* = ([^<]*)", types)
            }
            ops.setdefault(name, []).append([numbers[0], numbers[-1], variables])
    return {"version": version, "ops": {name: joined(kernels) for name, kernels in ops.items()}}


def joined(kernels: list[list[Any]]) -> list[list[Any]]:
    result: list[list[Any]] = []
    for first, last, types in sorted(kernels, key=lambda kernel: kernel[:2]):
        if result and result[-1][1] + 1 == first and result[-1][2] == types:
            result[-1][1] = last
        else:
            result.append([first, last, types])
    return result


def tensorrt_data(text: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The data, and the vendor's restrictions by op."""
    head = re.search(r"TensorRT ([\d.]+) supports [^.]*?opset (\d+) to opset (\d+)", text)
    if head is None:
        raise ValueError("it does not say which version and opsets it is for")
    ops, restrictions = {}, {}
    for name, supported, types, restriction in rows(text):
        if supported.startswith("Y"):
            spellings = types.replace(",", " ").split()
            if unknown := [spelling for spelling in spellings if spelling not in TENSORRT_TYPES]:
                raise ValueError(f"{name} has the unknown type {unknown[0]}")
            ops[name] = " ".join(sorted(TENSORRT_TYPES[spelling] for spelling in spellings))
            restrictions.update({name: restriction} if restriction else {})
    data = {"version": head[1], "opsets": [int(head[2]), int(head[3])], "restricted": sorted(restrictions), "ops": ops}
    return data, restrictions


def as_text(data: dict[str, Any]) -> str:
    """JSON with a line for each op, so that a refresh gives a readable diff."""
    if not data["ops"]:
        raise ValueError("it lists no op")
    head = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in data.items() if key != "ops")
    ops = ",\n".join(f"  {json.dumps(name)}: {json.dumps(facts)}" for name, facts in sorted(data["ops"].items()))
    return f'{{\n{head} "ops": {{\n{ops}\n }}\n}}\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=["ort-cuda", "tensorrt"])
    parser.add_argument("table", type=Path)
    parser.add_argument("--version", help="for ort-cuda: the release or commit that the table is from")
    options = parser.parse_args()
    if options.target == "ort-cuda" and not options.version:
        parser.error("ONNX Runtime's table does not state its version: give --version")
    try:
        text = options.table.read_text(encoding="utf-8")
        data, notes = tensorrt_data(text) if options.target == "tensorrt" else (cuda_data(text, options.version), {})
        (DATA / f"{options.target}.json").write_text(as_text(data), encoding="utf-8")
    except (OSError, ValueError) as error:
        sys.exit(f"{options.table}: {error}")
    for name, note in notes.items():
        print(f"{name}: {note}")
    print(f"{options.target}: {len(data['ops'])} ops, for version {data['version']}")


if __name__ == "__main__":
    main()
