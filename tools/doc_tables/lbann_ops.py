"""The table of the ONNX ops that `to-lbann` converts. The layers are those that it writes for the test models."""

from collections import defaultdict

from onnxferry.io.loading import load_model
from onnxferry.lbann.from_onnx.registry import converters
from onnxferry.lbann.from_onnx.support import LbannOptions, translate
from onnxferry.ops.registry import load_registry
from tests.lbann.from_onnx.cases import CASES, NOISE
from tests.lbann.from_onnx.support import model_of

INTRODUCTION = """\
# ONNX ops in LBANN

[`to-lbann`](to-lbann.md) converts these {count} ops, and `check --target lbann` accepts the same. Any other standard op
is computed during the conversion if its operands are constants, and an `If` with a constant condition becomes its
branch. No op may work along the axis that holds the batch.

A node becomes some of the layers and operators in its row. Those that only reshape, broadcast or hold constants are not
listed.
"""
PLUMBING = {"reshape", "tessellate", "weights_layer", "constant"}


def written_layers() -> dict[str, set[str]]:
    layers, registry = defaultdict(set), load_registry()
    models = [make() for make in CASES.values()] + [model_of("[2,9] x", f"y = {body}") for body in NOISE]
    for model in models:
        op_types = {node.name: node.op_type for node in model.graph.node}
        for device in (None, "gpu"):
            for step in translate(load_model(model), registry, LbannOptions(device)).net.steps:
                layers[op_types.get(step.name.partition(".")[0])].add(step.kind)
    return layers


def pages() -> dict[str, str]:
    layers, rows = written_layers(), ["| Op | Layers | Notes |", "|---|---|---|"]
    for (_, name), declared in sorted(converters().items()):
        kinds = ", ".join(f"`{kind}`" for kind in sorted(layers[name] - PLUMBING or layers[name])) or "none"
        note = "Through its definition in the ONNX standard." if declared.convert is None else declared.note
        rows.append(f"| {name} | {kinds} | {note} |")
    return {"to-lbann-ops.md": INTRODUCTION.format(count=len(converters())) + "\n" + "\n".join(rows) + "\n"}
