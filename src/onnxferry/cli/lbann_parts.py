"""Prints the table of `from-lbann --list`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxferry.cli.terminal import print_result, print_table
from onnxferry.errors import listed

if TYPE_CHECKING:
    from onnxferry.lbann.to_onnx.outline import ModelPart


def print_parts(parts: Sequence["ModelPart"]) -> None:
    rows = [
        (
            "*" if part.is_default else "",
            part.name,
            part.layer_type,
            "?" if part.shape is None else str(list(part.shape)),
            part.role,
            f"{part.layer_count:,}",
            f"{part.parameter_count:,}",
            listed(part.reads, 3),
        )
        for part in parts
    ]
    print_table([("", "Tensor", "Layer type", "Shape", "Role", "Layers", "Parameters", "Computed from"), *rows])
    print_result(
        "* marks the outputs. Choose others with --output NAME, and make any tensor an input with --from NAME."
    )
