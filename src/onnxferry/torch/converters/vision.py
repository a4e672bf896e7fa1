"""Ops that sample images or signals, and that choose boxes."""

from onnxferry.analysis.types import dims
from onnxferry.errors import UnsupportedError
from onnxferry.graph.op_attributes import resize_mode, resize_repeats, resizes_by_sizes
from onnxferry.torch.call import TorchCall, keywords, option
from onnxferry.torch.dtypes import literal
from onnxferry.torch.registry import converter
from onnxferry.torch.values import Term, code_of

_USUAL_ROUNDING = "round_prefer_floor"


@converter("Resize", note="Integers only with `mode=nearest`.")
def resize(n: TorchCall) -> str:
    mode, mapping = resize_mode(n.attr, has_floats=n.is_float()), n.attr("coordinate_transformation_mode")
    has_sizes = resizes_by_sizes(n.node)
    if (native := _interpolation(n, mode, mapping, has_sizes)) is not None:
        return native
    options = [
        option("axes", n.attr("axes"), None),
        option("mode", mode, "nearest"),
        option("mapping", mapping, "half_pixel"),
        option("rounding", n.attr("nearest_mode") if mode == "nearest" else _USUAL_ROUNDING, _USUAL_ROUNDING),
        option("policy", n.attr("keep_aspect_ratio_policy"), "stretch"),
        option("antialias", bool(n.attr("antialias")), False),
        option("exclude_outside", bool(n.attr("exclude_outside")), False),
        option("cubic", n.attr("cubic_coeff_a"), -0.75),
    ]
    target = f"sizes={n.listed(3)}" if has_sizes else f"scales={n.listed(2)}"
    region = (
        f", region={n.listed(1)}, outside={literal(n.attr('extrapolation_value'))}"
        if mapping == "tf_crop_and_resize"
        else ""
    )
    return f"resize({n[0]}, {target}{keywords(*options)}{region})"


def _interpolation(n: TorchCall, mode: str, mapping: str, has_sizes: bool) -> str | None:
    """`F.interpolate`, where it takes its samples from the same places."""
    old, new, given = n.shape(0), dims(n.node.outputs[0]), n.known(3 if has_sizes else 2)
    if not old or not new or not given or not 3 <= len(old) <= 5 or old[:2] != new[:2] or not n.is_float():
        return None
    is_plain = (
        not n.attr("antialias") and not n.attr("exclude_outside") and n.attr("keep_aspect_ratio_policy") == "stretch"
    )
    if (
        not is_plain
        or [axis % len(old) for axis in n.attr("axes") or range(len(old))] != list(range(len(old)))[-len(given) :]
    ):
        return None
    spatial = given[2 - len(old) :]
    if len(spatial) != len(old) - 2 or (not has_sizes and any(item != 1 for item in given[: 2 - len(old)])):
        return None
    is_whole = not has_sizes and all(not isinstance(item, Term) and item >= 1 and item == int(item) for item in spatial)
    if is_whole:
        factors = tuple(map(int, spatial))
        target = option("scale_factor", factors[0] if len(set(factors)) == 1 else factors, None)
    elif has_sizes:
        target = option("size", tuple(spatial), None)
    else:
        return None
    if mode == "nearest":
        if not is_whole or not resize_repeats(n.attr, factors):
            return None
        options = [target]
    else:
        name = {
            ("linear", 3): "linear",
            ("linear", 4): "bilinear",
            ("linear", 5): "trilinear",
            ("cubic", 4): "bicubic",
        }.get((mode, len(old)))
        never_one = is_whole or all(isinstance(size, int) and size > 1 for size in spatial)
        if name is None or (mode == "cubic" and n.attr("cubic_coeff_a") != -0.75):
            return None
        if mapping not in ("half_pixel", "align_corners") and not (mapping == "pytorch_half_pixel" and never_one):
            return None
        options = [target, option("mode", name, None), option("align_corners", mapping == "align_corners", False)]
    call = f"F.interpolate({n[0]}{keywords(*options)})"
    return n.stateless("nn.Upsample", options, call) if is_whole else call


@converter("GridSample", note="Unless `mode=nearest`: not integers, and 2 spatial axes, or 3 with `mode=linear`.")
def grid_sample(n: TorchCall) -> str:
    if n.attr("mode") == "nearest":
        return f"nearest_samples({n[0]}, {n[1]}, {n.attr('padding_mode')!r}, {bool(n.attr('align_corners'))})"
    mode = {"linear": "bilinear", "cubic": "bicubic"}[n.attr("mode")]
    if n.rank(0) not in ((4,) if mode == "bicubic" else (4, 5)) or not n.is_float():
        raise UnsupportedError(
            f"PyTorch has no {mode} sampling of {n.dtype(0).name.lower()} over {n.rank(0) - 2} axes."
        )
    padding = option("padding_mode", n.attr("padding_mode"), "zeros")
    options = keywords(
        option("mode", mode, "bilinear"), padding, option("align_corners", bool(n.attr("align_corners")), None)
    )
    if n.dtype(0) == n.dtype(1) and n.dtype(0).bitwidth > 16:
        return f"F.grid_sample({n[0]}, {n[1]}{options})"
    return f"F.grid_sample({n[0]}.double(), {n[1]}.double(){options}).to({n[0]}.dtype)"


@converter("RoiAlign", is_precise=True)
def roi_align(n: TorchCall) -> str:
    is_centred = n.attr("coordinate_transformation_mode") == "half_pixel"
    bins = code_of((n.attr("output_height"), n.attr("output_width")))
    boxes = f"{n[1]} * {literal(n.attr('spatial_scale'))}"
    averages = n.attr("mode") == "avg"
    return f"roi_align({n[0]}, {boxes}, {n[2]}, {bins}, {n.attr('sampling_ratio')}, {is_centred}, {averages})"


@converter("NonMaxSuppression")
def non_max_suppression(n: TorchCall) -> str:
    limits = ", ".join(code_of(n.number(place, default)) for place, default in ((2, 0), (3, 0.0), (4, None)))
    return f"non_max_suppression({n[0]}, {n[1]}, {limits}, centred={bool(n.attr('center_point_box'))})"


@converter("DFT")
def fourier_transform(n: TorchCall) -> str:
    flags = f"inverse={bool(n.attr('inverse'))}, onesided={bool(n.attr('onesided'))}"
    return f"fourier_transform({n[0]}, {n.number(1)}, {n.number(2, -2)}, {flags})"


@converter("STFT")
def short_time_transform(n: TorchCall) -> str:
    return f"short_time_transform({n[0]}, {n.number(1)}, {n.optional(2)}, {n.number(3)}, {bool(n.attr('onesided'))})"
