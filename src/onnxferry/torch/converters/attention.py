"""The usual forms of attention and of rotary embeddings. Other forms go through the standard's functions."""

import onnx_ir as ir

from onnxferry.graph.schemas import stated_attributes
from onnxferry.torch.call import TorchCall, keywords, option
from onnxferry.torch.dtypes import T
from onnxferry.torch.registry import converter

_UNUSED = {"softcap": 0, "left_window_size": -1, "right_window_size": -1, "softmax_precision": None}


def _is_plain(node: ir.Node) -> bool:
    given = stated_attributes(node)
    if any(given.get(name, default) != default for name, default in _UNUSED.items()):
        return False
    has_both_masks = any(node.inputs[3:]) and given.get("is_causal")
    # PyTorch's kernel rounds 16-bit floats in other places than the standard's function.
    is_wide = bool(node.inputs) and node.inputs[0] is not None and node.inputs[0].dtype in (T.FLOAT, T.DOUBLE)
    return is_wide and not has_both_masks and not any(node.inputs[4:]) and not any(y.name for y in node.outputs[1:])


@converter("Attention", accepts=_is_plain, note="The standard's function, with a cache, a cap, windows or 16 bits.")
def attention(n: TorchCall) -> str:
    is_merged = n.rank(0) == 3
    heads = [n.attr("q_num_heads"), n.attr("kv_num_heads")] if is_merged else [n.ranked(0)[1], n.ranked(1)[1]]
    tensors = [n[0], n[1], n[2] if n.dtype(2) == n.dtype(0) else f"{n[2]}.to({n[0]}.dtype)"]
    if is_merged:
        counts = zip(tensors, [*heads, heads[1]], strict=True)
        tensors = [n.let(f"{x}.unflatten(-1, ({count}, -1)).transpose(1, 2)") for x, count in counts]
    if n.has(3):
        is_boolean = n.dtype(3) == T.BOOL
        mask = n[3] if is_boolean or n.dtype(3) == n.dtype(0) else f"{n[3]}.to({n[0]}.dtype)"
        if (length := n.ranked(1)[-2]) is None or length != n.ranked(3)[-1]:
            # Keys beyond the end of the mask are not attended to.
            missing = n.size(1, -2) - n.size(3, -1)
            mask = n.let(f"F.pad({mask}, (0, {missing}), value={'False' if is_boolean else '-torch.inf'})")
        tensors.append(mask if n.rank(3) > 1 else f"{mask}[None]")
    options = keywords(
        option("is_causal", bool(n.attr("is_causal")), False),
        option("scale", n.attr("scale"), None),
        option("enable_gqa", heads[0] is None or heads[0] != heads[1], False),
    )
    y = f"F.scaled_dot_product_attention({', '.join(tensors)}{options})"
    return f"{n.let(y)}.transpose(1, 2).flatten(2)" if is_merged else y


@converter("RotaryEmbedding")
def rotary_embedding(n: TorchCall) -> str:
    cos, sin = (f"{n[place]}[{n[3]}]" if n.has(3) else n[place] for place in (1, 2))
    options = keywords(
        option("num_heads", n.attr("num_heads") if n.rank(0) == 3 else None, None),
        option("width", n.attr("rotary_embedding_dim") or None, None),
        option("interleaved", bool(n.attr("interleaved")), False),
    )
    return f"apply_rotary({n[0]}, {cos}, {sin}{options})"
