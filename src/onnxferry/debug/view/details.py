"""What a view says of nodes and weights."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.analysis.types import TypeAndShape, describe_type
from onnxferry.data import storable
from onnxferry.debug.series import measure, number
from onnxferry.errors import OnnxferryError, more_than
from onnxferry.graph.constants import stored_tensor
from onnxferry.graph.schemas import opset_of, standard_schema
from onnxferry.graph.tensors import array_of
from onnxferry.ops import manual
from onnxferry.ops.definition import Op
from onnxferry.ops.registry import Registry

#: A larger weight is not read for its statistics.
LARGEST_READ_BYTES = 2**30
_SHOWN_IN_BOX, _SHOWN_IN_PANEL, _LONGEST_TEXT = 4, 32, 2000
_FIRST_SHOWN, _MOST_ROWS, _BINS, _CHUNK = 8, 5, 32, 2**20
# What reading a damaged tensor can raise.
_DAMAGE = OnnxferryError, ValueError, TypeError, OSError


def weight_of(value: ir.Value) -> ir.TensorProtocol | None:
    try:
        return stored_tensor(value)
    except _DAMAGE:
        return None


def parameter_names(model: ir.Model, registry: Registry, node: ir.Node) -> tuple[list[str], list[str]]:
    """What the op calls each of the node's inputs and outputs. Empty where it does not say."""
    version = model.opset_imports.get(node.domain, opset_of(model) or 1)
    declared: Any = standard_schema(node.op_type, version, node.domain) if 0 < version < 2**31 else None
    declared = declared or registry.find(model, node) or model.functions.get(node.op_identifier())
    if declared is None:
        return [""] * len(node.inputs), [""] * len(node.outputs)
    return _padded(declared.inputs, len(node.inputs)), _padded(declared.outputs, len(node.outputs))


def _padded(parameters: Sequence[Any], count: int) -> list[str]:
    names = [str(parameter.name) for parameter in parameters][:count]
    return names + [""] * (count - len(names))


def weight_rows(weights: list[tuple[str, ir.Value]]) -> list[str]:
    """Such as `scale, B float32[64]` and `axes = [0]`."""
    runs = itertools.groupby(weights, lambda weight: _in_short(weight[1]))
    rows = [f"{', '.join(name for name, _ in run if name)} {short}".lstrip() for short, run in runs]
    return rows if len(rows) <= _MOST_ROWS else [*rows[: _MOST_ROWS - 1], "and more"]


def _in_short(value: ir.Value) -> str:
    tensor = weight_of(value)
    if tensor is not None and 0 <= tensor.size <= _SHOWN_IN_BOX and len(tensor.shape) <= 1:
        try:
            return f"= {_literal(array_of(tensor).tolist(), digits=3)}"
        except _DAMAGE:
            pass
    return describe_type(value) if tensor is None else _type_of(tensor)


def _type_of(tensor: ir.TensorProtocol) -> str:
    return str(TypeAndShape.of_tensor(tensor))


def _values(array: NDArray[Any]) -> list[str]:
    """All of them in their shape, or the first few."""
    if 0 < array.size <= _SHOWN_IN_PANEL:
        return ["values", _literal(array.tolist())]
    return ["first values", _literal(array.flat[:_FIRST_SHOWN].tolist(), digits=4)]


def weight_facts(tensor: ir.TensorProtocol) -> dict[str, Any]:
    """Its statistics as `facts`, and for a larger one a `histogram`."""
    try:
        if tensor.dtype != ir.DataType.STRING and tensor.nbytes > LARGEST_READ_BYTES:
            return {"facts": [["not read", f"it is larger than {LARGEST_READ_BYTES >> 30} GiB"]]}
        array = array_of(tensor)
    except _DAMAGE as error:
        return {"facts": [["unreadable", str(error)]]}
    facts = [_values(array)]
    if array.size <= 1 or array.dtype.kind in "Oc":
        return {"facts": facts}
    low, high, total, count, nonfinite = (column[0].item() for column in measure([array])[1][:5])
    facts += [["elements", f"{array.size:,}"], *([["NaN or infinite", f"{nonfinite:,}"]] if nonfinite else [])]
    if not count:
        return {"facts": facts}
    mean, squares, counts = total / count, 0.0, np.zeros(_BINS, np.int64)
    binned = array.size > _SHOWN_IN_PANEL and 0 < high - low < math.inf
    flat = array.ravel()
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK):
            chunk = storable(flat[start : start + _CHUNK]).astype(np.float64)
            chunk = chunk[np.isfinite(chunk)] if nonfinite else chunk
            squares += float(np.square(chunk - mean).sum())
            if binned:
                bins = ((chunk - low) / (high - low) * _BINS).astype(np.intp)
                counts += np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS)
    facts += [
        ["range", f"{number(low)} to {number(high)}"],
        ["mean", number(mean)],
        ["deviation", number(math.sqrt(squares / count))],
        ["zeros", f"{1 - np.count_nonzero(flat) / flat.size:.1%}"],
    ]
    return {"facts": facts, "histogram": counts.tolist()} if binned else {"facts": facts}


def attributes_of(node: ir.Node) -> list[tuple[str, str]]:
    graphs = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
    return [
        (name, _attribute(item)) for name, item in node.attributes.items() if item.type not in graphs or item.is_ref()
    ]


def op_manual(op: Op, shareable: Callable[[str], str]) -> dict[str, Any]:
    tables = {title: rows[1:] for title, rows in manual.tables(op).items() if title != "Examples"}
    return {"paragraphs": [*shareable(op.doc).split("\n\n"), " ".join(manual.facts(op))], "tables": tables}


def _attribute(attribute: ir.Attr) -> str:
    if attribute.is_ref():
        return f"the caller's {attribute.ref_attr_name}"
    if attribute.type == ir.AttributeType.TENSOR:
        tensor = attribute.value
        with contextlib.suppress(*_DAMAGE):
            if 0 < tensor.size <= _SHOWN_IN_PANEL:
                return f"{_type_of(tensor)} = {_values(array_of(tensor))[1]}"
        return f"a tensor, {_type_of(tensor)}"
    return _literal(attribute.value)[:_LONGEST_TEXT]


def _literal(value: object, digits: int = 7) -> str:
    if isinstance(value, list | tuple):
        more = more_than(_SHOWN_IN_PANEL, value)
        return f"[{', '.join([*(_literal(item, digits) for item in value[:_SHOWN_IN_PANEL]), *more])}]"
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return f'"{value[:_LONGEST_TEXT]}"'
    return (
        f"{value:.{digits}g}"
        if isinstance(value, float)
        else str(value).lower()
        if isinstance(value, bool)
        else str(value)
    )
