"""GroupQueryAttention: its declaration, its kernel and its body."""

from onnxferry.ops.builtin.transformer.group_query import body, kernel
from onnxferry.ops.builtin.transformer.group_query.declaration import GROUP_QUERY_ATTENTION

__all__ = ["GROUP_QUERY_ATTENTION", "body", "kernel"]
