"""The table of the standard's ops on TensorFlow, from the converters' declarations."""

import onnx

from onnxferry.graph.schemas import STANDARD_OPS, qualified
from onnxferry.tensorflow.registry import NEWEST_OPSETS, OLDEST_OPSET, converters

# Deprecated ops, with what an upgrade makes of them.
UPGRADED = {"Scatter": "ScatterElements", "Upsample": "Resize"}
INTRODUCTION = f"""\
# ONNX ops on TensorFlow

How [`to-tf`](tensorflow.md) treats each op of the standard, up to opset {NEWEST_OPSETS[""]}. A model older than opset
{OLDEST_OPSET} is upgraded first. "Function" means that ONNX's own definition of the op is converted in its place.
`onnxferry check MODEL.onnx --target tensorflow` answers for one model, attributes and ranks included.
"""


def pages() -> dict[str, str]:
    rows, missing = [], []
    for domain, op_type in sorted(STANDARD_OPS):
        name = qualified(domain, op_type)
        if declared := converters().get((domain, op_type)):
            rows.append(f"| `{name}` | converter | {declared.note} |")
        elif onnx.defs.get_schema(op_type, domain).all_function_opset_versions:  # type: ignore[attr-defined]
            rows.append(f"| `{name}` | function | |")
        elif op_type in UPGRADED:
            rows.append(f"| `{name}` | upgrade | It becomes `{UPGRADED[op_type]}`. |")
        else:
            missing.append(f"- `{name}`")
    supported = [f"## Converted: {len(rows)} ops", "", "| Op | By | Notes |", "|---|---|---|", *rows]
    refused = [f"## Refused: {len(missing)} ops", "", *missing]
    return {"tensorflow-ops.md": "\n".join([INTRODUCTION, *supported, "", *refused, ""])}
