"""Puts the nodes that a `Body` builds in the place of a node."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxferry.graph import scopes
from onnxferry.graph.editing import detach, drop_unused, hold_constants, replace_node
from onnxferry.ops.body import Body


def replace_by_body(
    node: ir.Node, b: Body, build: Callable[[], ir.Value | Sequence[ir.Value | None]], home: ir.Graph | None = None
) -> None:
    """`build` makes the outputs. If it raises, the model stays as it was.

    New weights go into `home`, by default the node's graph, which every builder that shares them must see.
    """
    home = node.graph if home is None else home
    assert home is not None
    try:
        made = build()
    except Exception:
        detach(b.nodes)
        raise
    # Small constants stay with their nodes, where shape inference reads them.
    b.constants = [value for value in b.constants if not isinstance(value.const_value, ir.LazyTensor)]
    inputs = replace_node(node, b, [made] if isinstance(made, ir.Value) else made)
    read = (value for each in scopes.nodes(b.nodes) for value in each.inputs if value is not None)
    hold_constants(home, [v for v in read if isinstance(v.const_value, ir.LazyTensor) and v.graph is None])
    drop_unused(inputs)
