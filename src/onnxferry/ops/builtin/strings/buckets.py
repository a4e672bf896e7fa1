"""StringToHashBucket and StringToHashBucketFast."""

from collections.abc import Callable

import numpy as np

from onnxferry.data import Array
from onnxferry.ops.builtin.strings.common import CONTRIB, each, only, texts
from onnxferry.ops.builtin.strings.fingerprints import fingerprint64, murmur64
from onnxferry.ops.definition import Example, Input, Node, Op, Output, TensorInfo


def _bucket_op(name: str, doc: str, hashed: Callable[[bytes], int], expected: list[int]) -> Op:
    op = Op(
        CONTRIB,
        name,
        doc=doc,
        inputs=[Input("input", "string"), Input("num_buckets", "int64", "One positive number.")],
        outputs=[Output("output", "int64", "The hash of each string, modulo `num_buckets`.")],
        examples=[Example([texts("Hello", "TensorFlow", "2.x"), np.array([3])], outputs=[np.array(expected)])],
    )
    op.shapes(lambda node, x, count: TensorInfo(None, x.shape))

    @op.kernel
    def kernel(node: Node, x: Array, count: Array) -> Array:
        buckets = only(node, "num_buckets", count)
        if buckets < 1:
            node.refuse("num_buckets", f"it must be positive, not {buckets}")
        return each(lambda text: hashed(text.encode()) % buckets, x, np.int64)

    return op


BUCKET = _bucket_op(
    "StringToHashBucket",
    """Puts each string into the bucket that `tf.strings.to_hash_bucket` gives.

    onnxruntime-extensions 0.15 gives another bucket than TensorFlow for a string whose bytes are a multiple of 8.
    """,
    murmur64,
    [2, 0, 1],
)
BUCKET_FAST = _bucket_op(
    "StringToHashBucketFast",
    """Puts each string into the bucket that `tf.strings.to_hash_bucket_fast` gives.

    The hash is FarmHash's Fingerprint64, with which the model was trained. onnxruntime-extensions 0.15 uses the hash
    of its C++ library instead, and so gives other buckets than TensorFlow does.
    """,
    fingerprint64,
    [0, 2, 2],
)
