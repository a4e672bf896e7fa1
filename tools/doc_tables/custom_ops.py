"""A page for each built-in op, and their index."""

from onnxferry.ops.manual import abilities, markdown, markdown_table
from onnxferry.ops.registry import builtin_ops

INTRODUCTION = """\
# Built-in ops

An op with a body can be rewritten in standard ops. One with only a kernel can be run.
[Custom ops](../custom-ops.md) says how to use them and how to define more.

"""


def pages() -> dict[str, str]:
    ops = sorted((op for op, _ in builtin_ops()), key=lambda op: (op.domain, op.name))
    files = {op: f"{op.domain or 'default'}.{op.name}.md" for op in ops}
    rows = [("Op", "Has", "Does"), *((f"[{op}]({files[op]})", abilities(op), op.summary) for op in ops)]
    index = f"{INTRODUCTION}{markdown_table(rows)}\n"
    return {"ops/README.md": index, **{f"ops/{files[op]}": markdown(op) for op in ops}}
