"""Ops that pick elements by index, and that put them there."""

import re

from onnxferry.analysis.slices import ENDLESS, refuse_disputed_cuts, reverses_axis
from onnxferry.errors import UnsupportedError
from onnxferry.graph.op_attributes import refuse_scalar_non_zero
from onnxferry.torch.call import TorchCall, argument, keywords, option
from onnxferry.torch.converters.arithmetic import ordered
from onnxferry.torch.converters.shapes import fixed_ints
from onnxferry.torch.registry import converter
from onnxferry.torch.values import Number, Term, code_of

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _subscript(x: str, parts: dict[int, str], rank: int | None) -> str | None:
    """`x[:, a, b]`, with these parts at these axes. None if that takes a rank that is not known."""
    if rank is not None:
        parts = {axis % rank: part for axis, part in parts.items()}
        if min(parts) > 1 and min(parts) == rank - 1:
            parts = {-1: parts[rank - 1]}
    if min(parts) >= 0:
        return f"{x}[{', '.join(parts.get(axis, ':') for axis in range(max(parts) + 1))}]"
    return f"{x}[..., {', '.join(parts.get(axis, ':') for axis in range(min(parts), 0))}]" if max(parts) < 0 else None


def _rank(n: TorchCall) -> int | None:
    return None if n.shape(0) is None else n.rank(0)


@converter("Slice")
def slice_(n: TorchCall) -> str:
    axes, steps = fixed_ints(n, 3), fixed_ints(n, 4)
    starts, ends = (n.numbers(place, None if axes is None else len(axes)) for place in (1, 2))
    refuse_disputed_cuts(ends or (), steps or ())
    is_plain = (axes is not None or not n.has(3)) and (min(steps or [1]) > 0 if steps is not None else not n.has(4))
    if starts is not None and ends is not None and is_plain:
        rows = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
        parts = {axis: _range(start, end, step) for axis, start, end, step in rows}
        parts = {axis: part for axis, part in parts.items() if part != ":"}
        if not parts:
            return n[0]
        if (code := _subscript(n[0], parts, _rank(n))) is not None:
            return code
    if axes and starts and ends and steps and all(_reverses(*row) for row in zip(starts, ends, steps, strict=True)):
        return f"{n[0]}.flip({code_of(axes)})"
    return f"slice_axes({n[0]}, {', '.join(n.listed(place) for place in range(1, 5))})"


def _range(start: Number, end: Number, step: int) -> str:
    is_open = not isinstance(end, Term) and end >= ENDLESS
    return f"{'' if start == 0 else start}:{'' if is_open else end}" + (f":{min(step, ENDLESS)}" if step != 1 else "")


def _reverses(start: Number, end: Number, step: int) -> bool:
    return isinstance(start, int) and isinstance(end, int) and step == -1 and reverses_axis(start, end)


@converter("Gather", note="A table of weights becomes `nn.Embedding`, which rejects negative indices.")
def gather(n: TorchCall) -> str:
    axis, table = n.attr("axis"), n.constant(0)
    if table is not None and axis == 0 and len(table.stored.shape) == 2 and isinstance(n.held[1], str):
        rows, width = table.stored.shape
        arguments = [argument("num_embeddings", rows), argument("embedding_dim", width)]
        arguments.append(option("padding_idx", n.training.get("padding_idx"), None))
        is_embedding = n.training or re.search(r"(?i)embed|\.weight", table.name)
        if is_embedding and (layer := n.layer("nn.Embedding", arguments, {"weight": 0})):
            return f"{layer}({n[1]})"
    if n.training:
        return f"F.embedding({n[1]}, {n[0]}{keywords(option('padding_idx', n.training['padding_idx'], None))})"
    known = n.known(1)
    index = code_of(known[0]) if known and n.shape(1) == () else n[1]
    if known and n.shape(1) == (1,) and isinstance(known[0], int):
        index = f"[{known[0]}]"
    return str(_subscript(n[0], {axis: index}, _rank(n)))


@converter("GatherElements")
def gather_elements(n: TorchCall) -> str:
    return f"{n[0]}.gather({n.attr('axis')}, from_start({n[1]}, {n.size(0, n.attr('axis'))}))"


@converter("GatherND")
def gather_nd(n: TorchCall) -> str:
    if n.attr("batch_dims") == 0 and (n.shape(1) or [0])[-1] != 0:
        return f"{n[0]}[{n[1]}.unbind(-1)]"
    return f"gather_nd({n[0]}, {n[1]}, {n.attr('batch_dims')})"


def _reduction(n: TorchCall) -> str | None:
    reduction = _REDUCTIONS[n.attr("reduction")]
    if reduction == "mean" and not n.is_float():
        raise UnsupportedError("PyTorch rounds the mean of integers otherwise.")
    return reduction


@converter("ScatterElements", note="Not the mean of integers.")
def scatter_elements(n: TorchCall) -> str:
    arguments = f"{n.attr('axis')}, from_start({n[1]}, {n.size(0, n.attr('axis'))}), {n[2]}"
    reduction = _reduction(n)
    return f'{n[0]}.scatter_reduce({arguments}, "{reduction}")' if reduction else f"{n[0]}.scatter({arguments})"


@converter("ScatterND", note="Not the mean of integers.")
def scatter_nd(n: TorchCall) -> str:
    reduction, depth = _reduction(n), (n.shape(1) or [None])[-1]
    if reduction is None and isinstance(depth, int) and depth > 0:
        return f"{n[0]}.index_put({n[1]}.unbind(-1), {n[2]})"
    return f"scatter_nd({n[0]}, {n[1]}, {n[2]}, {reduction!r})"


@converter("TensorScatter")
def tensor_scatter(n: TorchCall) -> str:
    wraps = n.attr("mode") == "circular"
    return f"write_to_cache({n[0]}, {n[1]}, {n.optional(2)}, {n.attr('axis')}, wraps={wraps})"


@converter("Compress")
def compress(n: TorchCall) -> str:
    axis = n.attr("axis")
    return f"{n[0]}{'.flatten()' if axis is None else ''}.index_select({axis or 0}, {n[1]}.nonzero()[:, 0])"


@converter("NonZero")
def non_zero(n: TorchCall) -> str:
    refuse_scalar_non_zero(n.shape(0))
    return f"{n[0]}.nonzero().T"


@converter("ReverseSequence")
def reverse_sequence(n: TorchCall) -> str:
    if n.attr("time_axis") == 0:
        return f"reverse_prefixes({n[0]}, {n[1]})"
    return f"reverse_prefixes({n[0]}.transpose(0, 1), {n[1]}).transpose(0, 1)"


@converter("TopK", takes_uint64=True)
def top_k(n: TorchCall) -> tuple[str, ...]:
    x = ordered(n, n[0])
    values, indices = n.unpack(f"stable_top_k({x}, {n.number(1)}, {n.attr('axis')}, {bool(n.attr('largest'))})", 2)
    return ordered(n, values), indices


@converter("Unique")
def unique(n: TorchCall) -> tuple[str, ...]:
    return n.unpack(f"unique_slices({n[0]}, {n.attr('axis')}, {bool(n.attr('sorted'))})", 4)


@converter("ArrayFeatureExtractor", domain="ai.onnx.ml")
def array_feature_extractor(n: TorchCall) -> str:
    return f"torch.atleast_2d({n[0]}[..., {n[1]}.flatten()])"
