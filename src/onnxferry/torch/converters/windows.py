"""Convolutions and pools."""

import math
from collections.abc import Sequence
from typing import Any

from onnxferry.errors import UnsupportedError
from onnxferry.graph.padding import Window, checked_windows, transposed_cuts
from onnxferry.torch.call import TorchCall, argument, keywords, option
from onnxferry.torch.dtypes import literal
from onnxferry.torch.program import Argument
from onnxferry.torch.registry import converter
from onnxferry.torch.values import Number, code_of, larger

_UP_TO_THREE = "Up to 3 spatial axes."


def windows(n: TorchCall, kernel: Sequence[Number]) -> list[Window]:
    sizes = [n.size(0, axis + 2) for axis in range(len(kernel))]
    return checked_windows(n.op_type, n.attr, sizes, kernel, maximum=larger)


def _each(slides: Sequence[Window], field: str) -> Any:
    """One number if all axes have the same."""
    items = tuple(getattr(slide, field) for slide in slides)
    return items[0] if all(item == items[0] for item in items) else items


def _is_symmetric(slides: Sequence[Window]) -> bool:
    return all(isinstance(slide.before, int) and 0 <= slide.before == slide.after for slide in slides)


def _padded(x: str, pairs: Sequence[tuple[Number, Number]], value: float = 0) -> str:
    amounts = tuple(item for pair in reversed(pairs) for item in pair)
    return f"F.pad({x}, {code_of(amounts)}{keywords(option('value', value, 0))})" if any(amounts) else x


def _kernel(n: TorchCall, place: int) -> list[Number]:
    kernel = n.attr("kernel_shape") or [n.size(place, axis) for axis in range(2, n.rank(place))]
    if not 1 <= len(kernel) <= 3:
        raise UnsupportedError(f"PyTorch has no convolution over {len(kernel)} axes.")
    return list(kernel)


def convolution_settings(n: TorchCall, x: str, weight: int) -> tuple[str, list[Window], list[Argument]]:
    """The input, padded if PyTorch's own padding will not do, and the options of the convolution."""
    slides = windows(n, _kernel(n, weight))
    is_symmetric = _is_symmetric(slides)
    options = [
        option("stride", _each(slides, "stride"), 1),
        option("padding", _each(slides, "before") if is_symmetric else 0, 0),
        option("dilation", _each(slides, "dilation"), 1),
        option("groups", n.attr("group"), 1),
    ]
    return x if is_symmetric else _padded(x, [(slide.before, slide.after) for slide in slides]), slides, options


def _convolved(n: TorchCall, kind: str, x: str, slides: Sequence[Window], options: list[Argument]) -> str:
    if (weight := n.constant(1)) is not None:
        first, second = weight.stored.shape[0], weight.stored.shape[1] * n.attr("group")
        inputs, outputs = (second, first) if kind == "Conv" else (first, second)
        arguments = [argument("in_channels", inputs), argument("out_channels", outputs)]
        arguments += [option("kernel_size", _each(slides, "kernel"), None), *options, option("bias", n.has(2), True)]
        if layer := n.layer(f"nn.{kind}{len(slides)}d", arguments, {"weight": 1, "bias": 2}):
            return f"{layer}({x})"
    name = "conv" if kind == "Conv" else "conv_transpose"
    return f"F.{name}{len(slides)}d({x}, {n[1]}{f', {n[2]}' if n.has(2) else ''}{keywords(*options)})"


@converter("Conv", note=_UP_TO_THREE)
def convolution(n: TorchCall) -> str:
    return _convolved(n, "Conv", *convolution_settings(n, n[0], 1))


@converter("ConvTranspose", note=_UP_TO_THREE)
def transposed_convolution(n: TorchCall) -> str:
    kernel = _kernel(n, 1)
    count = len(kernel)
    slides = windows(n, kernel)
    pairs = [(-before, -after) for before, after in transposed_cuts(n.attr, slides)]
    surplus = [end - start for start, end in pairs]
    is_native = all(
        isinstance(more, int) and isinstance(s.before, int) and s.before >= 0 and 0 <= more < s.stride
        for more, s in zip(surplus, slides, strict=True)
    )
    options = [
        option("stride", _each(slides, "stride"), 1),
        option("padding", _each(slides, "before") if is_native else 0, 0),
        option("output_padding", (surplus[0] if len(set(surplus)) == 1 else tuple(surplus)) if is_native else 0, 0),
        option("groups", n.attr("group"), 1),
        option("dilation", _each(slides, "dilation"), 1),
    ]
    if is_native or not n.has(2) or all(isinstance(item, int) and item <= 0 for pair in pairs for item in pair):
        y = _convolved(n, "ConvTranspose", n[0], slides, options)
        return y if is_native else _padded(y, pairs)
    # The added elements get the bias too.
    y = _padded(f"F.conv_transpose{count}d({n[0]}, {n[1]}{keywords(*options)})", pairs)
    return f"{y} + {n[2]}.reshape(-1{', 1' * count})"


def _native_pool(n: TorchCall, kind: str, x: str, slides: Sequence[Window], options: list[Argument]) -> str:
    kernel, stride = _each(slides, "kernel"), _each(slides, "stride")
    options = [option("stride", stride, kernel), *options]
    call = f"F.{kind.lower()}_pool{len(slides)}d({x}, {code_of(kernel)}{keywords(*options)})"
    if x != n[0]:
        return call
    return n.stateless(
        f"nn.{kind}Pool{len(slides)}d",
        [argument("kernel_size", kernel), option("stride", stride, None), *options[1:]],
        call,
    )


def _has_native_padding(n: TorchCall, slides: Sequence[Window]) -> bool:
    fits = _is_symmetric(slides) and all(2 * slide.before <= slide.kernel for slide in slides)
    return fits and len(slides) <= 3 and n.is_float()


def _native_options(n: TorchCall, slides: Sequence[Window]) -> list[Argument]:
    rounds_up = bool(n.attr("ceil_mode")) and not n.attr("auto_pad").startswith("SAME")
    return [option("padding", _each(slides, "before"), 0), option("ceil_mode", rounds_up, False)]


def _overhangs(n: TorchCall, slides: Sequence[Window]) -> list[tuple[Number, Number]]:
    """The padding that the windows reach."""
    if not n.attr("ceil_mode"):
        return [(slide.before, slide.after) for slide in slides]
    return [(slide.before, slide.overhang) for slide in slides]


def _geometry(n: TorchCall, slides: Sequence[Window]) -> str:
    """The arguments of `window_elements`."""
    lists = [[getattr(slide, field) for slide in slides] for field in ("kernel", "stride", "dilation")]
    return ", ".join(map(code_of, [*lists, _overhangs(n, slides)]))


@converter("MaxPool")
def max_pool(n: TorchCall) -> str | tuple[str, ...]:
    slides = windows(n, n.attr("kernel_shape"))
    dilation = option("dilation", _each(slides, "dilation"), 1)
    if n.wants(1) or len(slides) > 3 or not n.is_float():
        return n.unpack(f"max_pool_with_places({n[0]}, {_geometry(n, slides)}, {bool(n.attr('storage_order'))})", 2)
    if _has_native_padding(n, slides):
        return _native_pool(n, "Max", n[0], slides, [*_native_options(n, slides), dilation])
    return _native_pool(n, "Max", _padded(n[0], _overhangs(n, slides), -math.inf), slides, [dilation])


@converter("AveragePool", note="Not where a dilated window passes the pads and `count_include_pad=1`.")
def average_pool(n: TorchCall) -> str:
    slides, counts_pads = windows(n, n.attr("kernel_shape")), bool(n.attr("count_include_pad"))
    # In three dimensions, PyTorch wants an input that is no smaller than the kernel, and no 16-bit floats.
    is_native = len(slides) < 3 or (n.dtype(0).bitwidth > 16 and not any(slide.before for slide in slides))
    if is_native and _has_native_padding(n, slides) and _each(slides, "dilation") == 1:
        counting = option("count_include_pad", counts_pads or not any(slide.before for slide in slides), True)
        return _native_pool(n, "Avg", n[0], slides, [*_native_options(n, slides), counting])
    counted = [(slide.before, slide.after) if counts_pads else (0, 0) for slide in slides]
    return f"average_pool({n[0]}, {_geometry(n, slides)}, counted={code_of(counted)})"


@converter("LpPool", is_precise=True)
def lp_pool(n: TorchCall) -> str:
    elements = f"window_elements({n[0]}, {_geometry(n, windows(n, n.attr('kernel_shape')))}, 0)"
    return f"torch.linalg.vector_norm({elements}, {literal(n.attr('p'))}, dim=-1)"


@converter("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(n: TorchCall) -> str:
    shape = n.shape(0)
    axes = f"tuple(range(2, {n[0]}.ndim))" if shape is None else code_of(tuple(range(2, len(shape))))
    if axes == "()":
        return f"{n[0]}.abs()" if n.op_type == "GlobalLpPool" else n[0]
    if n.op_type == "GlobalLpPool":
        return f"torch.linalg.vector_norm({n[0]}, {literal(n.attr('p'))}, dim={axes}, keepdim=True)"
    call = f"{n[0]}.{'amax' if n.op_type == 'GlobalMaxPool' else 'mean'}(dim={axes}, keepdim=True)"
    if n.op_type == "GlobalMaxPool" or shape is None or len(shape) > 5:
        return call
    return n.stateless(f"nn.AdaptiveAvgPool{len(shape) - 2}d", [argument("output_size", 1)], call)


@converter("MaxUnpool")
def max_unpool(n: TorchCall) -> str:
    grown = [slide.size for slide in windows(n, n.attr("kernel_shape"))]
    shape = n.listed(2) if n.has(2) else code_of([n.size(0, 0), n.size(0, 1), *grown])
    return f"unpool({n[0]}, {n[1]}, {shape})"


@converter("Col2Im", is_precise=True)
def col2im(n: TorchCall) -> str:
    image = n.numbers(1)
    if image is None or (block := n.numbers(2, len(image))) is None:
        raise UnsupportedError("the number of the image's axes is not known.")
    slides = checked_windows(n.op_type, n.attr, [0] * len(image), [1] * len(image))
    strides, dilations = [slide.stride for slide in slides], [slide.dilation for slide in slides]
    pads = [(slide.before, slide.after) for slide in slides]
    return f"columns_to_image({n[0]}, {', '.join(map(code_of, (image, block, strides, dilations, pads)))})"


@converter("DeformConv", is_precise=True, note="2 spatial axes.")
def deformable_convolution(n: TorchCall) -> str:
    if n.rank(1) != 4:
        raise UnsupportedError("only a deformable convolution over 2 axes is converted.")
    slides = checked_windows(n.op_type, n.attr, [0, 0], [1, 1])
    settings = (code_of([getattr(slide, field) for slide in slides]) for field in ("stride", "dilation", "before"))
    y = f"deformable_conv2d({n[0]}, {n[1]}, {n[2]}, {n.optional(4)}, {', '.join(settings)})"
    return f"{y} + {n[3]}[:, None, None]" if n.has(3) else y
