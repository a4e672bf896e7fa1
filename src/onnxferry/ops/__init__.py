"""The means to define a custom op. The names in `__all__` are public; see `Op`."""

from onnxferry.ops.body import Body
from onnxferry.ops.definition import FLOATS, Attribute, Example, Input, Node, Op, Output, TensorInfo

__all__ = ["FLOATS", "Attribute", "Body", "Example", "Input", "Node", "Op", "Output", "TensorInfo"]
