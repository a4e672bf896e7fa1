"""The tables of the standard's ops on TensorFlow and on PyTorch, from the converters' declarations."""

import onnx

from onnxferry.converter_table import NEWEST_OPSETS, OLDEST_OPSET
from onnxferry.graph.schemas import STANDARD_OPS, qualified
from onnxferry.tensorflow import registry as tensorflow
from onnxferry.torch import registry as torch

# Deprecated ops, with what an upgrade makes of them.
UPGRADED = {"Scatter": "ScatterElements", "Upsample": "Resize"}
INTRODUCTION = """\
# ONNX ops on {title}

How {command} treats each op of the standard, up to opset {newest}. A model older than opset
{oldest} is upgraded first. "Function" means that ONNX's own definition of the op is converted in its place.
`onnxferry check MODEL.onnx --target {target}` answers for one model, attributes and ranks included.
"""


def page(registry, **words) -> str:
    rows, missing = [], []
    for domain, op_type in sorted(STANDARD_OPS):
        name = qualified(domain, op_type)
        if declared := registry.converters().get((domain, op_type)):
            rows.append(f"| `{name}` | converter | {declared.note} |")
        elif onnx.defs.get_schema(op_type, domain).all_function_opset_versions:
            rows.append(f"| `{name}` | function | |")
        elif op_type in UPGRADED:
            rows.append(f"| `{name}` | upgrade | It becomes `{UPGRADED[op_type]}`. |")
        else:
            missing.append(f"- `{name}`")
    introduction = INTRODUCTION.format(newest=NEWEST_OPSETS[""], oldest=OLDEST_OPSET, **words)
    supported = [f"## Converted: {len(rows)} ops", "", "| Op | By | Notes |", "|---|---|---|", *rows]
    refused = [f"## Refused: {len(missing)} ops", "", *missing]
    return "\n".join([introduction, *supported, "", *refused, ""])


def pages() -> dict[str, str]:
    return {
        "tensorflow-ops.md": page(
            tensorflow, title="TensorFlow", command="[`to-tf`](tensorflow.md)", target="tensorflow"
        ),
        "torch-ops.md": page(torch, title="PyTorch", command="[`to-torch`](to-torch.md)", target="torch"),
    }
