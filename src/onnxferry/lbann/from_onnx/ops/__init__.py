"""One converter for each ONNX op, in modules by family. Importing a module registers its converters."""

from onnxferry.lbann.from_onnx.ops import (  # noqa: F401
    activations,
    convolution,
    indexing,
    noise,
    normalization,
    operators,
    pooling,
    products,
    reductions,
    resize,
    shaping,
)
from onnxferry.lbann.from_onnx.registry import CONVERTERS

__all__ = ["CONVERTERS"]
