"""One converter for each layer type, in modules by family. Importing a module registers its converters."""

from onnxferry.lbann.to_onnx.layers import (  # noqa: F401
    activations,
    batch,
    convolution,
    custom,
    dense,
    images,
    indexing,
    losses,
    noise,
    normalization,
    operators,
    pooling,
    reductions,
    shaping,
)
from onnxferry.lbann.to_onnx.registry import CONVERTERS

__all__ = ["CONVERTERS"]
