"""Ops that read or change a shape, and that make tensors."""

from collections.abc import Sequence

from onnxferry.analysis.symbolic import always_at_least
from onnxferry.analysis.types import dims
from onnxferry.errors import UnsupportedError
from onnxferry.graph.op_attributes import noise_shift_and_scale
from onnxferry.torch.call import TorchCall, keywords, option
from onnxferry.torch.converters.arithmetic import last_as_negative
from onnxferry.torch.dtypes import T, literal
from onnxferry.torch.program import DEVICE
from onnxferry.torch.registry import converter
from onnxferry.torch.sizes import shape_items
from onnxferry.torch.values import Held, Number, Term, code_of

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def spread(items: Sequence[Number]) -> str:
    """Sizes as the arguments of a method."""
    return ", ".join(map(code_of, items)) or "()"


def fixed_ints(n: TorchCall, place: int) -> list[int] | None:
    array = n.array(place)
    return None if array is None else [int(item) for item in array.flat]


@converter("Identity", takes_any_type=True)
def identity(n: TorchCall) -> Held | None:
    if "dropout" in n.training:
        kind = "nn.AlphaDropout" if n.training.get("is_alpha") else "nn.Dropout"
        return f"{n.layer(kind, [option('p', n.training['dropout'], None)])}({n[0]})"
    if "noise" in n.training:
        kind, first, *rest = n.training["noise"]
        if kind == "bernoulli":
            drawn = f"torch.bernoulli({n[0]}, {literal(first)})"
        elif kind == "gaussian":
            drawn = f"torch.randn_like({n[0]}) * {literal(rest[0])} + {literal(first)}"
        else:
            drawn = f"torch.rand_like({n[0]}) * {literal(rest[0] - first)} + {literal(first)}"
        return f"{drawn} if self.training else {n[0]}"
    return f"{n[0]}.detach()" if n.training.get("stops_gradient") else n.held[0]


@converter("Constant", note="Not a sparse one.")
def constant(n: TorchCall) -> str:
    raise UnsupportedError("sparse constants are not converted.")


@converter("Shape", takes_any_type=True)
def shape(n: TorchCall) -> Held:
    start, end = n.attr("start"), n.attr("end")
    if (sizes := n.shape(0)) is None:
        return f"torch.tensor({n[0]}.shape[{start}:{end}], {n.options()})"
    return shape_items(n, [n.size(0, axis) for axis in range(len(sizes))[start:end]])


@converter("Size", takes_any_type=True)
def size(n: TorchCall) -> Held:
    known = n.translation.analysis.scalar(n.node.outputs[0])
    return shape_items(n, n.b.number(f"{n[0]}.numel()", known))


@converter("Reshape", takes_any_type=True)
def reshape(n: TorchCall) -> str:
    old, new, sizes = n.shape(0), dims(n.node.outputs[0]), n.known(1)
    if old and new and None not in new:
        kept = min(len(old), len(new)) - 1
        if old == new:
            return n[0]
        if kept and old[:kept] == new[:kept] and len(old) > len(new):
            return n.stateless("nn.Flatten", [option("start_dim", kept, 1)], f"{n[0]}.flatten({kept})")
        if kept and old[:kept] == new[:kept] and len(old) < len(new) and sizes and 0 not in sizes[kept:]:
            return f"{n[0]}.unflatten(-1, {code_of(tuple(sizes[kept:]))})"
    if sizes is None:
        return (
            f"{n[0]}.reshape({n.listed(1)})" if n.attr("allowzero") else f"reshape_keeping_zeros({n[0]}, {n.listed(1)})"
        )
    if not n.attr("allowzero"):
        sizes = [n.size(0, axis) if item == 0 else item for axis, item in enumerate(sizes)]
    return f"{n[0]}.reshape({spread(sizes)})"


@converter("Flatten", takes_any_type=True)
def flatten(n: TorchCall) -> str:
    axis, rank = n.attr("axis"), len(n.shape(0) or ())
    if axis == 1 and rank > 1:
        return n.stateless("nn.Flatten", [], f"{n[0]}.flatten(1)")
    if rank and axis == rank:
        return f"{n[0]}.reshape(-1, 1)"
    return f"{n[0]}.reshape({n[0]}.shape[:{axis}].numel(), {n[0]}.shape[{axis}:].numel())"


@converter("Squeeze", takes_any_type=True)
def squeeze(n: TorchCall) -> str:
    if not n.has(1) or n.shape(1) == (0,):
        return f"{n[0]}.squeeze()"
    axes = n.known(1)
    return f"{n[0]}.squeeze({spread(axes) if axes else n.listed(1)})"


@converter("Unsqueeze", takes_any_type=True)
def unsqueeze(n: TorchCall) -> str:
    axes, rank = n.step.attributes.get("axes") or fixed_ints(n, 1), None if n.shape(0) is None else n.rank(0)
    if axes is not None and len(axes) == 1:
        return f"{n[0]}.unsqueeze({axes[0]})"
    if not axes or rank is None:
        return f"unsqueeze_all({n[0]}, {n.listed(1)})"
    added = {axis % (rank + len(axes)) for axis in axes}
    return f"{n[0]}[{', '.join('None' if axis in added else ':' for axis in range(max(added) + 1))}]"


@converter("Transpose", takes_any_type=True)
def transpose(n: TorchCall) -> str:
    if (order := n.attr("perm")) is None:
        if n.shape(0) is None:
            return f"{n[0]}.permute(list(reversed(range({n[0]}.ndim))))"
        order = list(reversed(range(n.rank(0))))
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if order == [1, 0]:
        return f"{n[0]}.T"
    return (
        f"{n[0]}.transpose({spread(moved)})"
        if len(moved) == 2
        else f"{n[0]}.permute({spread(order)})"
        if moved
        else n[0]
    )


@converter("Concat", takes_any_type=True)
def concat(n: TorchCall) -> str:
    parts = ", ".join(n[place] for place in range(len(n.inputs)))
    if n.step.attributes.get("new_axis"):
        return f"torch.stack([{parts}]{keywords(option('dim', n.attr('axis'), 0))})"
    return (
        f"torch.cat([{parts}]{keywords(option('dim', last_as_negative(n, n.attr('axis')), 0))})"
        if "," in parts
        else parts
    )


@converter("Split", takes_any_type=True)
def split(n: TorchCall) -> tuple[str, ...]:
    axis, count = n.attr("axis"), len(n.node.outputs)
    sizes, dim = fixed_ints(n, 1), keywords(option("dim", last_as_negative(n, axis), 0))
    total = sum(sizes) if sizes else n.ranked(0)[axis] if n.shape(0) and not n.has(1) else None
    if isinstance(total, int) and total > 0 and total % count == 0 and len(set(sizes or [0])) == 1:
        return n.unpack(f"{n[0]}.chunk({count}{dim})", count)
    if n.has(1):
        return n.unpack(f"{n[0]}.split({n.listed(1)}{dim})", count)
    return n.unpack(f"split_evenly({n[0]}, {count}, {axis})", count)


@converter("Expand", takes_any_type=True)
def expand(n: TorchCall) -> str:
    old, new, wanted = n.shape(0), dims(n.node.outputs[0]), n.known(1)
    if old is None or new is None or wanted is None:
        return f"expand_with({n[0]}, {n.listed(1)})"
    sizes = []
    for back in range(len(new), 0, -1):
        item = wanted[-back] if back <= len(wanted) else 1
        if back > len(old) or (old[-back] == 1 and item != 1):
            sizes.append(item)
        elif item == 1 or (old[-back] is not None and old[-back] == new[-back]):
            sizes.append(-1)
        else:
            return f"expand_with({n[0]}, {n.listed(1)})"
    return n[0] if all(item == -1 for item in sizes) else f"{n[0]}.expand({spread(sizes)})"


@converter("Tile")
def tile(n: TorchCall) -> str:
    repeats = n.known(1)
    return f"{n[0]}.repeat({n.listed(1) if repeats is None else spread(repeats)})"


@converter("Pad")
def pad(n: TorchCall) -> str:
    mode, pads = n.attr("mode"), n.known(1)
    axes, value = fixed_ints(n, 3), n.number(2, 0)
    if pads is not None and n.shape(0) is not None and (axes is not None or not n.has(3)):
        rank, count = n.rank(0), len(pads) // 2
        pairs = {axis % rank: (pads[place], pads[count + place]) for place, axis in enumerate(axes or range(count))}
        first = min((axis for axis, pair in pairs.items() if pair != (0, 0)), default=rank)
        if first == rank:
            return n[0]
        if mode != "constant":
            # PyTorch pads all but the first one or two axes in these modes.
            first = min(first, 2)
        amounts = tuple(item for axis in reversed(range(first, rank)) for item in pairs.get(axis, (0, 0)))
        is_fixed = all(isinstance(item, int) and item >= 0 for item in amounts)
        # PyTorch passes the value as a double.
        if mode == "constant" and (n.dtype(0).bitwidth < 64 or n.is_float() or value == 0):
            return f"F.pad({n[0]}, {code_of(amounts)}{keywords(option('value', value or 0, 0))})"
        if mode in ("reflect", "edge") and is_fixed and n.is_float() and first > 0 and rank - first <= 3:
            lengths = n.ranked(0)
            fits = all(not isinstance(s := lengths[axis], int) or max(pair) < s for axis, pair in pairs.items())
            if fits or mode == "edge":
                return f'F.pad({n[0]}, {code_of(amounts)}, mode="{_PAD_MODES[mode]}")'
    return f'pad_axes({n[0]}, {n.listed(1)}, {n.listed(3)}, "{mode}", {code_of(value)})'


@converter("Trilu")
def trilu(n: TorchCall) -> str:
    diagonal = option("diagonal", n.number(1, 0), 0)
    return f"torch.{'triu' if n.attr('upper') else 'tril'}({n[0]}{keywords(diagonal)})"


@converter("DepthToSpace SpaceToDepth")
def shuffle(n: TorchCall) -> str:
    block, is_channel_major = n.attr("blocksize"), n.attr("mode") == "CRD"
    if n.op_type == "DepthToSpace":
        x = n[0] if is_channel_major else f"{n[0]}.unflatten(1, ({block**2}, -1)).transpose(1, 2).flatten(1, 2)"
        return f"F.pixel_shuffle({x}, {block})"
    y = f"F.pixel_unshuffle({n[0]}, {block})"
    return y if is_channel_major else f"{y}.unflatten(1, (-1, {block**2})).transpose(1, 2).flatten(1, 2)"


@converter("ConstantOfShape", takes_any_type=True)
def constant_of_shape(n: TorchCall) -> str:
    tensor, sizes = n.attr("value"), n.known(0)
    value = 0 if tensor is None else tensor.numpy().ravel()[0]
    shape = n.listed(0) if sizes is None else code_of(tuple(sizes))
    if literal(value) in ("0", "0.0", "False", "1", "1.0", "True"):
        return f"torch.{'ones' if value else 'zeros'}({spread(sizes) if sizes else shape}, {n.options()})"
    return f"torch.full({shape}, {literal(value)}, {n.options()})"


@converter("Range")
def arange(n: TorchCall) -> str:
    start, limit, delta = (n.number(place) for place in range(3))
    options = f"device={DEVICE}" if n.result_dtype() == T.INT64 else n.options()
    if start == 0 and delta == 1 and (n.is_size(1) if isinstance(limit, Term) else limit >= 0):
        return f"torch.arange({code_of(limit)}, {options})"
    first, last = (None if known is None else known.item() for known in map(n.elements, (0, 1)))
    if delta == 1 and not n.is_float() and first is not None and last is not None and always_at_least(last, first):
        return f"torch.arange({spread([start, limit])}, {options})"
    return f"counted_range({spread([start, limit, delta])}, {n.options()})"


@converter("EyeLike")
def eye_like(n: TorchCall) -> str:
    return f"torch.ones({n[0]}.shape, {n.options()}).triu({n.attr('k')}).tril({n.attr('k')})"


@converter("OneHot")
def one_hot(n: TorchCall) -> str:
    return f"one_hot_with({n[0]}, int({code_of(n.number(1))}), {n[2]}, {n.attr('axis')})"


@converter("RandomNormal RandomNormalLike RandomUniform RandomUniformLike", note="`seed` is not used.")
def random(n: TorchCall) -> str:
    shape = f"{n[0]}.shape" if n.inputs else code_of(n.attr("shape"))
    code = f"torch.{'randn' if 'Normal' in n.op_type else 'rand'}({shape}, {n.options()})"
    shift, scale = noise_shift_and_scale(n.op_type, n.attr)
    return code + (f" * {literal(scale)}" if scale != 1 else "") + (f" + {literal(shift)}" if shift else "")


@converter("Bernoulli", note="`seed` is not used.")
def bernoulli(n: TorchCall) -> str:
    return f"torch.bernoulli({n[0]}).to({n.options()})"


@converter("Multinomial", note="`seed` is not used.")
def multinomial(n: TorchCall) -> str:
    return f"torch.multinomial({n[0]}.softmax(1), {n.attr('sample_size')}, replacement=True).to({n.options()})"


@converter("Dropout", note="Unless the model says when it drops, it does so in training mode. `seed` is not used.")
def dropout(n: TorchCall) -> tuple[str, ...]:
    ratio, is_training = n.number(1, 0.5), n.number(2, False)
    if is_training is not False:
        return n.unpack(f"dropout_with_mask({n[0]}, {code_of(ratio)} if {is_training} else 0)", 2)
    if isinstance(ratio, Term) or not 0 <= ratio <= 1 or n.wants(1):
        return n[0], f"torch.ones_like({n[0]}, dtype=torch.bool)"
    return (f"{n.layer('nn.Dropout', [option('p', ratio, None)])}({n[0]})",)
