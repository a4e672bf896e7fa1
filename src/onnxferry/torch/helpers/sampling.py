"""Resizing, regions, boxes and Fourier transforms."""

import torch
import torch.nn.functional as F
from torch import Tensor


def source_coordinates(old: int, new: int, scale: Tensor, mapping: str, start: float, end: float) -> Tensor:
    """Where in the input each element of the output lies."""
    places = torch.arange(new, dtype=torch.float32)
    if mapping == "asymmetric":
        return places / scale
    if mapping == "align_corners":
        return places * (old - 1) / max(new - 1, 1)
    if mapping == "tf_crop_and_resize":
        first, last = torch.tensor([start, end], dtype=torch.float32)
        if new == 1:
            return places + (first + last) / 2 * (old - 1)
        return first * (old - 1) + places * (last - first) * (old - 1) / (new - 1)
    if mapping == "pytorch_half_pixel" and new == 1:
        return places
    if mapping == "half_pixel_symmetric":
        shift = old / 2 * (1 - torch.div(new, scale * old))
        return (shift + (places.double() + 0.5) / scale - 0.5).float()
    return (places + 0.5) / scale - 0.5


def interpolate_axis(
    x: Tensor, axis: int, sources: Tensor, cubic: float | None, squeeze: float | None, exclude_outside: bool
) -> Tensor:
    """Linear, or cubic with that coefficient. `squeeze` widens the filter against aliasing."""
    size, support = x.shape[axis], 1 if cubic is None else 2
    reach = -int(-support // (squeeze or 1))
    places = sources.floor()[:, None] + torch.arange(1 - reach, reach + 1)
    d = ((places - sources[:, None]) * (squeeze or 1)).abs().double()
    if cubic is None:
        weights = F.relu(1 - d)
    else:
        far = torch.where(d < 2, (((d - 5) * d + 8) * d - 4) * cubic, 0)
        weights = torch.where(d <= 1, ((cubic + 2) * d - (cubic + 3)) * d * d + 1, far)
    if exclude_outside:
        weights = weights * ((places >= 0) & (places < size))
    if exclude_outside or squeeze:
        weights = (weights / weights.sum(1, keepdim=True)).nan_to_num(0)
    taps = x.movedim(axis, -1)[..., places.long().clamp(0, size - 1).to(x.device)]
    return (taps * weights.to(x)).sum(-1).movedim(-1, axis)


def resize(
    x: Tensor,
    sizes: list[int] | None = None,
    scales: list[float] | None = None,
    axes: list[int] | None = None,
    mode: str = "nearest",
    mapping: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    policy: str = "stretch",
    antialias: bool = False,
    exclude_outside: bool = False,
    cubic: float = -0.75,
    region: list[float] | None = None,
    outside: float = 0.0,
) -> Tensor:
    """ONNX's Resize, axis by axis. Coordinates are float32, so that ties fall the same way."""
    axes = axes or list(range(x.ndim))
    old = torch.tensor([x.shape[axis] for axis in axes], dtype=torch.float32)
    if sizes is None:
        factors = torch.tensor(scales, dtype=torch.float32)
        sizes = (old * factors).long().tolist()
    else:
        factors = (torch.tensor(sizes, dtype=torch.float32) / old).nan_to_num(1)
        if policy != "stretch":
            factors = (factors.min() if policy == "not_larger" else factors.max()).expand(len(axes))
            sizes = (old * factors + 0.5).long().tolist()
    region, is_outside = region or [0.0] * len(axes) + [1.0] * len(axes), []
    for place, axis in enumerate(axes):
        size, scale, bounds = x.shape[axis], factors[place], region[place :: len(axes)]
        if scale == 1 and bounds == [0, 1]:
            continue
        sources = source_coordinates(size, sizes[place], scale, mapping, *bounds)
        if mode == "nearest":
            rest = sources - sources.floor()
            # ONNX Runtime takes what is this near to the middle for a tie.
            up = {"round_prefer_floor": rest - 0.5 > 1e-6, "round_prefer_ceil": rest - 0.5 >= -1e-6, "ceil": rest > 0}
            places = (sources.floor() + up.get(rounding, 0)).long().clamp(0, size - 1)
            x = x.index_select(axis, places.to(x.device))
        else:
            squeeze = min(float(scale), 1.0) if antialias else None
            x = interpolate_axis(x, axis, sources, cubic if mode == "cubic" else None, squeeze, exclude_outside)
        if mapping == "tf_crop_and_resize":
            is_outside.append((axis, (sources < 0) | (sources > size - 1)))
    for axis, mask in is_outside:
        x = x.movedim(axis, -1).masked_fill(mask.to(x.device), outside).movedim(-1, axis)
    return x


def nearest_samples(x: Tensor, grid: Tensor, padding_mode: str, align_corners: bool) -> Tensor:
    """ONNX's GridSample, which rounds a place and then mirrors it. F.grid_sample differs at ties."""
    units = (grid if grid.dtype == torch.float64 else grid.float()).flip(-1)
    indices, is_outside = [], torch.zeros_like(grid[..., 0], dtype=torch.bool)
    for size, unit in zip(x.shape[2:], units.unbind(-1), strict=True):
        places = ((unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2).round()
        if padding_mode == "reflection":
            period = max(2 * size - 2, 1) if align_corners else 2 * size
            places = torch.minimum(places % period, (-places if align_corners else -places - 1) % period)
        elif padding_mode == "zeros":
            is_outside = is_outside | ~((places >= 0) & (places < size))
        indices.append(places.nan_to_num(0).clamp(0, size - 1).long())
    images = torch.arange(x.shape[0], device=x.device).reshape(-1, *[1] * len(indices))
    return x.movedim(1, -1)[(images, *indices)].masked_fill(is_outside[..., None], 0).movedim(-1, 1)


def region_taps(
    start: Tensor, end: Tensor, bins: int, ratio: int, size: int, centred: bool
) -> list[tuple[Tensor, Tensor]]:
    """For each bin's samples along one axis: the two elements beside them, with their weights."""
    step = (end - start if centred else (end - start).clamp(min=1)) / bins
    count = ratio if ratio > 0 else max(int(step.ceil()), 0)
    within = (torch.arange(count).to(step) + 0.5) * step / max(count, 1)
    places = (start + torch.arange(bins).to(step) * step)[:, None] + within
    is_near, places = (places >= -1) & (places <= size), places.clamp(0, size - 1)
    below, rest = places.floor().long(), places - places.floor()
    return [(below, (1 - rest) * is_near), ((below + 1).clamp(max=size - 1), rest * is_near)]


def roi_align(
    x: Tensor, boxes: Tensor, images: Tensor, bins: tuple[int, int], ratio: int, centred: bool, averages: bool
) -> Tensor:
    """Pools each box of its image. A maximum is that of the weighted corners of the samples."""
    pooled = x.new_zeros(len(boxes), x.shape[1], *bins)
    for place, (left, top, right, bottom) in enumerate(boxes - (0.5 if centred else 0)):
        corners = torch.stack(
            [
                x[images[place]][:, rows][..., columns] * row_weights[..., None, None] * weights
                for rows, row_weights in region_taps(top, bottom, bins[0], ratio, x.shape[2], centred)
                for columns, weights in region_taps(left, right, bins[1], ratio, x.shape[3], centred)
            ]
        )
        if corners.numel():
            pooled[place] = corners.sum(0).mean((2, 4)) if averages else corners.amax((0, 3, 5))
    return pooled


def non_max_suppression(
    boxes: Tensor, scores: Tensor, most: int, overlap: float, least: float | None, centred: bool
) -> Tensor:
    """A row of image, class and box for each box that no better one of its class overlaps."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        first, second = first - second / 2, first + second / 2
    low, high = torch.minimum(first, second), torch.maximum(first, second)
    areas, chosen = (high - low).prod(-1), []
    for image, by_class in enumerate(scores):
        for label, row in enumerate(by_class):
            rest = row.argsort(descending=True, stable=True)
            rest = rest if least is None else rest[row[rest] > least]
            for _ in range(most):
                if len(rest) == 0:
                    break
                best, rest = int(rest[0]), rest[1:]
                chosen.append([image, label, best])
                sides = high[image, rest].minimum(high[image, best]) - low[image, rest].maximum(low[image, best])
                shared = F.relu(sides).prod(-1)
                rest = rest[~(shared / (areas[image, rest] + areas[image, best] - shared) > overlap)]
    return torch.tensor(chosen, dtype=torch.int64, device=boxes.device).reshape(-1, 3)


def as_complex(x: Tensor) -> Tensor:
    """From a last axis that holds the real part, and perhaps the imaginary one."""
    return torch.complex(x[..., 0], x[..., 1:].sum(-1))


def fourier_transform(x: Tensor, length: int | None, axis: int, inverse: bool, onesided: bool) -> Tensor:
    """The last axis holds the real and the imaginary parts."""
    axis, z = axis % x.ndim, as_complex(x.double())
    if inverse and onesided:
        return torch.fft.irfft(z, length, axis)[..., None].to(x.dtype)
    z = torch.fft.ifft(z, length, axis) if inverse else torch.fft.fft(z, length, axis)
    z = z.narrow(axis, 0, z.shape[axis] // 2 + 1) if onesided else z
    return torch.view_as_real(z).to(x.dtype)


def short_time_transform(x: Tensor, step: int, window: Tensor | None, length: int | None, onesided: bool) -> Tensor:
    length = length or (x.shape[1] if window is None else len(window))
    frames = (x if x.ndim == 3 else x[..., None]).double().unfold(1, length, step)
    frames = frames if window is None else frames * window
    return fourier_transform(frames.transpose(2, 3), None, 2, False, onesided).to(x.dtype)
