"""Arithmetic, casts and reductions."""

import torch
import torch.nn.functional as F
from torch import Tensor


def floored_remainder(x: Tensor, y: Tensor) -> Tensor:
    """Like x % y, and a zero too has the sign of y."""
    rest = x % y
    return torch.where(rest == 0, torch.zeros_like(rest).copysign(y), rest)


def truncated_quotient(a: int, b: int) -> int:
    """Like a // b, but rounds towards zero."""
    return a // b if a * b >= 0 else -(-a // b)


def integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.is_floating_point():
        return (x.double() ** exponent.double()).to(x.dtype)
    return (x.long() ** exponent.long()).to(x.dtype)


def unsigned_right_shift(x: Tensor, bits: Tensor) -> Tensor:
    """Shifts an int64 as if it had no sign."""
    halved = (x >> 1) & (2**63 - 1)
    return torch.where(bits == 0, x, halved >> (bits - 1))


def geglu(gate: Tensor, x: Tensor) -> Tensor:
    """Like F.gelu(gate) * x. For a negative gate F.gelu may be off by 1e-6, which x would scale."""
    return gate * torch.erfc(gate * -(0.5**0.5)) * 0.5 * x


def half_softmax(x: Tensor, dim: int) -> Tensor:
    """Rounds after each step, as ONNX defines it. Only a sum that would overflow stays wider."""
    if x.dtype != torch.float16 or x.numel() == 0:
        return F.softmax(x, dim)
    powers = (x - x.amax(dim, keepdim=True)).exp()
    total = powers.sum(dim, keepdim=True, dtype=torch.float32)
    return (powers / torch.where(total.half().isinf(), total, total.half())).half()


def log_softmax(x: Tensor, dim: int) -> Tensor:
    """Unlike F.log_softmax, it does not round the log of a probability near 1 to 0."""
    if x.numel() == 0:
        return x
    largest, place = x.max(dim, keepdim=True)
    x = x - largest
    return x - x.exp().scatter(dim, place, 0).sum(dim, keepdim=True).log1p()


def to_float8(x: Tensor, dtype: torch.dtype, saturate: bool) -> Tensor:
    """Without `saturate`, what is too large becomes infinite, or NaN if the type lacks that."""
    largest, x = torch.finfo(dtype).max, x.float()
    if saturate:
        return x.clamp(-largest, largest).to(dtype)
    if dtype == torch.float8_e4m3fn:
        x = torch.where(x.abs() > 464, torch.nan, x)
    return x.to(dtype)


def round_to_float4(x: Tensor) -> Tensor:
    """The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with its sign."""
    x = x.float().nan_to_num(0.0).clamp(-6, 6)
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return torch.round(x / step) * step


def round_up_to_power_of_two(x: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(x.double().abs().clamp(2.0**-127, 2.0**127))
    bits = torch.where(x.isnan(), 255, exponent - (mantissa == 0.5).int() + 127)
    return bits.to(torch.uint8).view(torch.float8_e8m0fnu)


def saturate(x: Tensor, zero: Tensor | float, low: int, high: int) -> Tensor:
    """Rounds, adds the zero point and clamps. NaN becomes the lowest value."""
    return (torch.round(x) + zero).nan_to_num(low).clamp(low, high)


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns x as uint8, with the scale and the zero point."""
    low, high = torch.aminmax(F.pad(x.flatten(), (0, 1)))
    scale = torch.where(high == low, 1.0, (high - low) / high.new_tensor(255))
    zero = saturate(-low / scale, 0, 0, 255)
    return saturate(x / scale, zero, 0, 255).byte(), scale, zero.byte()


def dropout_with_mask(x: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    kept = torch.rand(x.shape, device=x.device) >= ratio
    return x * kept / (1 - ratio), kept


def reduced_axes_last(x: Tensor, axes: list[int] | None, keepdim: bool, empty_is_none: bool) -> Tensor:
    """Joins the axes into a last one. No axes mean all of them, unless `empty_is_none`."""
    everything = [] if empty_is_none else list(range(x.ndim))
    axes = sorted({axis % x.ndim for axis in axes}) if axes else everything
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [1 if axis in axes else x.shape[axis] for axis in range(x.ndim)]
    kept = shape if keepdim else [shape[axis] for axis in others]
    x = x.permute([*others, *axes])
    return x.reshape([*kept, x.shape[len(others) :].numel()])


def lowest_and_highest(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -torch.inf, torch.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def extreme(x: Tensor, is_largest: bool) -> Tensor:
    """The largest or smallest element along the last axis, which may be empty."""
    if x.shape[-1] == 0:
        return x.new_full(x.shape[:-1], lowest_and_highest(x.dtype)[not is_largest])
    return x.amax(-1) if is_largest else x.amin(-1)


def integer_mean(x: Tensor, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
    total = x.sum(dim, keepdim)
    return torch.div(total, max(x.numel() // max(total.numel(), 1), 1), rounding_mode="trunc")


def shifted_by_one(x: Tensor, dim: int, first: int) -> Tensor:
    """Moves the elements one place up along an axis, with `first` in front."""
    x = x.movedim(dim, -1)
    return F.pad(x, (1, 0), value=first)[..., :-1].movedim(-1, dim)


def layer_statistics(x: Tensor, axis: int, eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the inverse standard deviation of the axes from `axis` on."""
    variance, mean = torch.var_mean(x, list(range(x.ndim))[axis:], correction=0, keepdim=True)
    return mean, torch.rsqrt(variance + eps)


def batch_norm_step(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, decay: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalizes by the batch's statistics, and also returns the new running ones."""
    rows = x.movedim(1, -1) if x.ndim > 1 else x[:, None]
    new_var, new_mean = torch.var_mean(rows.flatten(0, -2), 0, correction=0)
    y = ((rows - new_mean) * torch.rsqrt(new_var + eps) * scale + bias).to(x.dtype)
    y = y.movedim(-1, 1) if x.ndim > 1 else y[:, 0]
    return y, new_mean.to(mean.dtype).lerp(mean, decay), new_var.to(var.dtype).lerp(var, decay)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    num_heads: int | None = None,
    width: int | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Rotates `width` features of [batch, heads, time, size], or [batch, time, heads * size]."""
    heads = x.transpose(1, 2) if num_heads is None else x.unflatten(-1, (num_heads, -1))
    width = width or heads.shape[-1]
    cos, sin = cos[:, :, None, : width // 2], sin[:, :, None, : width // 2]
    a, b = (heads[..., 0:width:2], heads[..., 1:width:2]) if interleaved else heads[..., :width].chunk(2, -1)
    turned = torch.stack([cos * a - sin * b, sin * a + cos * b], -1 if interleaved else -2).flatten(-2)
    y = torch.cat([turned, heads[..., width:]], -1)
    return y.transpose(1, 2) if num_heads is None else y.flatten(2)
