"""Gives the inputs and outputs of a converted model the names that the user asks for."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxferry.errors import InputError, UsageError, did_you_mean, listed


def rename_signature(graph: ir.Graph, new_names: Mapping[str, str]) -> None:
    """An old name is that of an input or output, or of the layer whose first tensor it is."""
    if not new_names:
        return
    signature = {str(value.name): value for value in (*graph.inputs, *graph.outputs)}
    renamed: dict[ir.Value, str] = {}
    for old, new in new_names.items():
        if not isinstance(new, str) or not new.strip() or not new.isprintable():
            raise UsageError(f"--rename gives {old!r} the name {new!r}, but a name must be printable and not empty.")
        value = signature.get(old) or signature.get(f"{old}_0") or signature.get(f"{old}_0_raw")
        if value is None:
            raise InputError(
                f"--rename names {old!r}, which is not an input or output of the converted model. Those are: "
                f"{listed(signature)}.{did_you_mean(str(old), signature)}"
            )
        if renamed.setdefault(value, new) != new:
            raise UsageError(f"--rename gives {value.name!r} two names: {renamed[value]!r} and {new!r}.")
    values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    taken = {value.name for value in values if value not in renamed}
    for value, new in renamed.items():
        if new in taken:
            raise InputError(f"--rename gives {value.name!r} the name {new!r}, which another value has. Pick another.")
        taken.add(new)
    for value, new in renamed.items():
        value.name = new
