"""The file that `ops new` writes."""

import json
import re
from pathlib import Path

from onnxferry.errors import InputError, OutputError, UsageError
from onnxferry.graph.schemas import STANDARD_OPS
from onnxferry.io.files import check_output, replacing
from onnxferry.ops.definition import split_name
from onnxferry.ops.registry import Registry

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
    """The op in standard ONNX ops, which `onnxferry adapt` needs. Refuse a form with node.refuse(name, why)."""
    return b.Mul(b.Tanh(x), node["alpha"])
'''


def write_starting_file(full_name: str, out: Path | None, registry: Registry) -> Path:
    domain, name = split_name(full_name)
    if "::" not in full_name or not name.isidentifier():
        raise UsageError(f"a new op is named DOMAIN::NAME, as in com.example::Swish, not {full_name!r}.")
    if (domain, name) in STANDARD_OPS or registry.lookup(domain, name) is not None:
        raise InputError(f"{full_name} is defined already. Choose another domain or name.")
    path = out or Path(_file_name(name))
    check_output(path)
    if path.exists():
        raise OutputError(f"{path}: the file exists. Choose another with -o.")
    with replacing(path) as (draft,):
        draft.write_text(_starting_file(domain, name), encoding="utf-8")
    return path


def _starting_file(domain: str, name: str) -> str:
    """Python source that defines a working op of this name."""
    return _TEMPLATE.format(domain=json.dumps(domain, ensure_ascii=False), name=json.dumps(name, ensure_ascii=False))


def _file_name(name: str) -> str:
    """Such as `my_op.py` for MyOp."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    return f"{re.sub(r'[^a-z0-9]+', '_', words.lower()).strip('_')[:60] or 'op'}.py"
