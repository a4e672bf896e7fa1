"""The values that a Loop or Scan carries from each iteration to the next."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxferry.graph import scopes


class Carried(NamedTuple):
    """A value that a Loop or Scan hands from each iteration to the next."""

    initial: ir.Value | None
    received: ir.Value
    returned: ir.Value
    final: ir.Value | None


def carried_by(node: ir.Node) -> Iterator[Carried]:
    """As many as a faulty node has whole."""
    body = dict(scopes.bodies(node)).get("body")
    if body is None or node.domain or node.op_type not in ("Loop", "Scan"):
        return
    inputs, received, returned = list(node.inputs), list(body.inputs), list(body.outputs)
    if node.op_type == "Loop":
        inputs, received, returned = inputs[2:], received[2:], returned[1:]
    else:
        scanned = node.attributes.get("num_scan_inputs")
        count = scanned.value if scanned is not None and isinstance(scanned.value, int) else 0
        inputs, received = inputs[len(inputs) - len(received) :], received[: len(received) - count]
    for place, three in enumerate(zip(inputs, received, returned, strict=False)):
        yield Carried(*three, node.outputs[place] if place < len(node.outputs) else None)
