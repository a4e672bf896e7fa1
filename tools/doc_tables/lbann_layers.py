"""The table of LBANN's layers. The ONNX ops are those that each converter really writes for the test models."""

import logging
import tempfile
from collections import defaultdict
from pathlib import Path

import onnxferry
from onnxferry.lbann.model.operator_messages import KIND_BY_OLD_FIELD, OPERATORS
from onnxferry.lbann.model.releases import FIRST_RELEASE
from onnxferry.lbann.to_onnx.layers import CONVERTERS
from tests.lbann.recordings import RECORDINGS
from tests.lbann.unrecorded import UNRECORDED, convert_unrecorded

INTRODUCTION = """\
# LBANN layers

`from-lbann` converts every layer and operator below. "Compared" says whether the tests hold the conversion against
what a real LBANN computed on a CPU. The others follow LBANN's source, and are tested against NumPy alone.
No GPU build of LBANN has been run.

The ONNX ops are those of the usual forms in single precision.
Ops that only reshape, cast or fetch a size are not listed.
"""
PLUMBING = {"Cast", "Identity", "Reshape", "Shape", "Squeeze", "Unsqueeze"}


def written_ops() -> dict[str, set[str]]:
    ops = defaultdict(set)
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            models = [convert_unrecorded(Path(folder), case) for case in UNRECORDED.values()]
        models += [onnxferry.from_lbann(**each.structure_arguments()) for each in RECORDINGS.values()]
    finally:
        logging.disable(logging.NOTSET)
    for node in (node for model in models for node in model.graph):
        if "lbannOp" in node.metadata_props and node.inputs[0].name != "batch_size.Gather":
            ops[node.metadata_props["lbannOp"]].add(f"{node.domain}::{node.op_type}".removeprefix("::"))
    return ops


def releases(kind: str) -> str:
    if kind == "zero":
        return "0.98"
    first = FIRST_RELEASE.get(kind, "0.98")
    return first if first == "0.105" else f"{first} on"


def table(kinds: list[str], title: str, ops: dict[str, set[str]]) -> str:
    rows = [f"| {title} | ONNX ops | Releases | Compared | Notes |", "|---|---|---|---|---|"]
    for kind in kinds:
        declared, written = CONVERTERS[kind], sorted(ops[kind] - PLUMBING or ops[kind]) or ["none"]
        cells = f"`{kind}`", ", ".join(written), releases(kind), "yes" if declared.compared else "no", declared.note
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def pages() -> dict[str, str]:
    ops = written_ops()
    layers = table(sorted(CONVERTERS.keys() - OPERATORS.keys()), "Layer", ops)
    operators = table(sorted(OPERATORS), "Operator", ops)
    about = (
        f"An `operator_layer` holds one of these {len(OPERATORS)}, as `AddOperator` for `add`. "
        f"Up to 0.102, {len(KIND_BY_OLD_FIELD)} of them were layer types of their own, as `add {{}}`."
    )
    return {"lbann-layers.md": f"{INTRODUCTION}\n## Layers\n\n{layers}\n\n## Operators\n\n{about}\n\n{operators}\n"}
