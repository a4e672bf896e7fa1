"""One function for each of TensorFlow's ops. Importing this package registers them all."""

from onnxferry.tensorflow.from_tf.converters import (  # noqa: F401
    arithmetic,
    convolution,
    detection,
    hashing,
    images,
    indexing,
    lists,
    matrices,
    pooling,
    quantization,
    random,
    reductions,
    resources,
    scatters,
    shapes,
    signal,
    sparse,
    special,
    strings,
)
