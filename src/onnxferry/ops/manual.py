"""An op's documentation, from its definition: as text for the terminal, and as a Markdown page."""

from collections.abc import Sequence

import numpy as np

from onnxferry.data import Array, as_array, describe_data
from onnxferry.errors import one_line
from onnxferry.graph.schemas import qualified
from onnxferry.ops.definition import Attribute, Example, Op, Parameter
from onnxferry.ops.samples import input_name, output_name

Table = list[tuple[str, ...]]

_ELEMENTS_SHOWN = 8


def abilities(op: Op) -> str:
    parts = [name for name, function in (("body", op.body_function), ("kernel", op.kernel_function)) if function]
    return ", ".join(parts) or "schema only"


def facts(op: Op) -> list[str]:
    """Sentences on the op's names and on what can be done with it."""
    lines = [f"Version {op.version} of {f'the domain `{op.domain}`' if op.domain else 'the default domain'}."]
    if op.aliases:
        lines.append(f"Also known as {', '.join(f'`{qualified(*alias)}`' for alias in op.aliases)}.")
    body = "It can be rewritten in standard ops" if op.body_function else "It has no body in standard ops"
    return [*lines, f"{body}, and it has {'a' if op.kernel_function else 'no'} NumPy kernel."]


def tables(op: Op) -> dict[str, Table]:
    """Each section's rows, the heading first. Empty sections are left out."""
    sections: dict[str, Table] = {
        "Inputs": [("Name", "Type", "Meaning"), *map(_parameter_row, op.inputs)],
        "Outputs": [("Name", "Type", "Meaning"), *map(_parameter_row, op.outputs)],
        "Attributes": [("Name", "Type", "Default", "Meaning"), *map(_attribute_row, op.attributes.values())],
        "Types": [("Variable", "Stands for"), *((key, ", ".join(names)) for key, names in op.types.items())],
        "Examples": [("Name", "Attributes", "Tensors"), *(_example_row(op, example) for example in op.examples)],
    }
    return {title: rows for title, rows in sections.items() if len(rows) > 1}


def markdown(op: Op) -> str:
    parts = [f"# {op}", op.doc, " ".join(facts(op))]
    for title, rows in tables(op).items():
        parts += [f"## {title}", markdown_table(rows)]
    return "\n\n".join(parts) + "\n"


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(one_line(cell).replace("|", "\\|") for cell in row) + " |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def _parameter_row(parameter: Parameter) -> tuple[str, ...]:
    marks = [mark for mark in ("optional", "variadic") if getattr(parameter, mark)]
    return parameter.name, ", ".join([parameter.type, *marks]), parameter.doc


def _attribute_row(attribute: Attribute) -> tuple[str, ...]:
    default = "required" if attribute.required else "none" if attribute.default is None else _literal(attribute.default)
    return attribute.name, attribute.onnx_type.name.lower(), default, attribute.doc


def _example_row(op: Op, example: Example) -> tuple[str, ...]:
    inputs = [f"{input_name(op, at)}: {_array(item)}" for at, item in enumerate(example.inputs) if item is not None]
    expected = example.outputs if isinstance(example.outputs, Sequence) else ()
    outputs = [f"{output_name(op, at)}: {_array(item)}" for at, item in enumerate(expected) if item is not None]
    attributes = ", ".join(f"{key}={_literal(value)}" for key, value in example.attributes.items())
    return example.name, attributes, " gives ".join("; ".join(part) for part in (inputs, outputs) if part)


def _array(given: Array) -> str:
    array = as_array(given)
    return _literal(array.tolist()) if 0 < array.size <= _ELEMENTS_SHOWN else describe_data(array)


def _literal(value: object) -> str:
    if isinstance(value, np.ndarray):
        return _array(value)
    if isinstance(value, np.generic):
        return _literal(value.item())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else repr(value)
