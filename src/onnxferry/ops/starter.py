"""The file that `ops new` writes."""

import json
import re

_TEMPLATE = '''\
"""A custom op for onnxferry. It starts out as Y = alpha * tanh(X): replace that with what yours does.

Test it:  onnxferry ops test --ops THIS_FILE
Use it:   onnxferry adapt MODEL.onnx --target onnx --ops THIS_FILE -o OUT.onnx
"""

import numpy as np

from onnxferry.ops import FLOATS, Attribute, Example, Input, Op, Output

OP = Op(
    {domain},
    {name},
    doc="Computes `alpha * tanh(X)`.",
    inputs=[Input("X", "T", "Any shape.")],
    outputs=[Output("Y", "T", "The shape of X.")],
    types={{"T": FLOATS}},
    attributes=[Attribute("alpha", float, 1.0, "The scale of the result.")],
    examples=[Example([np.float32([0, 1])], {{"alpha": 2.0}}, outputs=[np.float32([0, 1.523188])])],
)


@OP.shapes
def shapes(node, x):
    """The outputs' types and shapes. Without this function, they follow from the body."""
    return x


@OP.kernel
def kernel(node, x):
    """The op in NumPy. It is enough for `onnxferry run`."""
    return node["alpha"] * np.tanh(x)


@OP.body
def body(b, node, x):
    """The op in standard ONNX ops, which `onnxferry adapt` needs. Turn a form down with node.refuse(name, why)."""
    return b.Mul(b.Tanh(x), node["alpha"])
'''


def starting_file(domain: str, name: str) -> str:
    """Python source that defines a working op of this name."""
    return _TEMPLATE.format(domain=json.dumps(domain, ensure_ascii=False), name=json.dumps(name, ensure_ascii=False))


def file_name(name: str) -> str:
    """Such as `my_op.py` for MyOp."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    return f"{re.sub(r'[^a-z0-9]+', '_', words.lower()).strip('_')[:60] or 'op'}.py"
