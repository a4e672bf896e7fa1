"""Shapes, indices and lists."""

import torch
from torch import Tensor


def require_rank(x: Tensor, rank: int) -> None:
    """The code that follows was written for the rank that the original model declared."""
    if x.ndim != rank:
        raise ValueError(f"a tensor has {x.ndim} axes where the model declares {rank}")


def reshape_keeping_zeros(x: Tensor, shape: list[int]) -> Tensor:
    """A size of 0 stands for the size that the axis has now."""
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def unsqueeze_all(x: Tensor, axes: list[int]) -> Tensor:
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


def expand_with(x: Tensor, shape: list[int]) -> Tensor:
    """Broadcasts against a shape, in which a size may be 1 too."""
    return x.expand(torch.broadcast_shapes(x.shape, shape))


def split_evenly(x: Tensor, count: int, dim: int) -> tuple[Tensor, ...]:
    """Only the last part may be smaller."""
    size = -(-x.shape[dim] // count)
    return tuple(x.tensor_split([size * part for part in range(1, count)], dim))


def slice_axes(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None, steps: list[int] | None
) -> Tensor:
    """Slices, with steps that may be negative."""
    for place, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = axes[place] if axes else place, steps[place] if steps else 1
        size = x.shape[axis]
        taken = range(size)[max(start, -size) : end : step]
        places = torch.arange(len(taken), device=x.device) * taken.step + taken.start
        x = x.index_select(axis, places)
    return x


def pad_axes(x: Tensor, pads: list[int], axes: list[int] | None, mode: str, value: float) -> Tensor:
    """`pads` has the amounts before each axis, and then those after. A negative one crops."""
    count = len(pads) // 2
    for axis, before, after in zip(axes or range(count), pads[:count], pads[count:], strict=True):
        if before == after == 0:
            continue
        start = min(max(-before, 0), x.shape[axis])
        size = max(x.shape[axis] - start + min(after, 0), 0)
        total = x.shape[axis] + before + after
        x = x.narrow(axis, start, size)
        places = torch.arange(total, device=x.device) - max(before, 0)
        if mode == "constant":
            shape = list(x.shape)
            shape[axis] = 1
            x = torch.cat([x, x.new_full(shape, value)], axis)
            places = torch.where((places >= 0) & (places < size), places, size)
        elif mode == "reflect" and size > 1:
            places = size - 1 - (places % (2 * size - 2) - (size - 1)).abs()
        else:
            places = places % size if mode == "wrap" else places.clamp(0, size - 1)
        x = x.index_select(axis, places)
    return x


def counted_range(start: float, limit: float, step: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like torch.arange, but empty if the step leads away from the limit."""
    if not dtype.is_floating_point:
        count = max(-((start - limit) // step), 0)
        return (torch.arange(count, device=device) * step + start).to(dtype)
    first, last, delta = torch.tensor([start, limit, step], dtype=dtype).tolist()
    count = max(int(torch.tensor((last - first) / delta, dtype=torch.float64).ceil()), 0)
    return (torch.arange(count, dtype=torch.float64, device=device) * delta + first).to(dtype)


def from_start(indices: Tensor, size: int) -> Tensor:
    """Counts negative indices from the end."""
    return torch.where(indices < 0, indices + size, indices).long()


def one_hot_with(indices: Tensor, depth: int, values: Tensor, axis: int) -> Tensor:
    """`values` has the value for off, and then that for on. An index out of range gives none."""
    is_hot = from_start(indices.long(), depth)[..., None] == torch.arange(depth, device=indices.device)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


def flat_indices(indices: Tensor, sizes: torch.Size) -> Tensor:
    """The places in a flattened tensor of the coordinates along the last axis."""
    places = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    for axis, size in enumerate(sizes):
        coordinates = torch.arange(size, device=indices.device)[indices[..., axis]]
        places = places * size + coordinates
    return places


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int) -> Tensor:
    end = batch_dims + indices.shape[-1]
    batch, sizes, rest = x.shape[:batch_dims], x.shape[batch_dims:end], x.shape[end:]
    samples = torch.arange(batch.numel(), device=x.device)
    samples = samples.reshape([*batch, *[1] * (indices.ndim - 1 - batch_dims)])
    return x.reshape(batch.numel(), sizes.numel(), *rest)[samples, flat_indices(indices, sizes)]


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str | None) -> Tensor:
    sizes, width = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :].numel()
    places = flat_indices(indices, sizes).reshape(-1, 1).expand(-1, width)
    rows, updates = x.reshape(sizes.numel(), width), updates.reshape(places.shape)
    if reduction is None:
        return rows.scatter(0, places, updates).reshape(x.shape)
    return rows.scatter_reduce(0, places, updates, reduction).reshape(x.shape)


def write_to_cache(cache: Tensor, update: Tensor, starts: Tensor | None, axis: int, wraps: bool) -> Tensor:
    """Writes each sample's update along an axis, from its own start."""
    cache, update = cache.movedim(axis, 1), update.movedim(axis, 1)
    places = torch.arange(update.shape[1], device=cache.device)
    places = places if starts is None else starts[:, None] + places
    samples = torch.arange(cache.shape[0], device=cache.device)[:, None]
    places = places % cache.shape[1] if wraps else places
    return cache.index_put((samples, places), update).movedim(1, axis)


def reverse_prefixes(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverses the first steps of each sample. The axes are time, then batch."""
    steps = torch.arange(x.shape[0], device=x.device)[:, None]
    sources = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x[sources, torch.arange(x.shape[1], device=x.device)]


def stable_top_k(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Of equal elements the first wins, which torch.topk does not promise."""
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k)


def unique_slices(x: Tensor, dim: int | None, is_sorted: bool) -> tuple[Tensor, ...]:
    """The distinct slices, where each first occurs, which one each slice is, and their counts."""
    x = x.flatten() if dim is None else x
    _, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True, dim=dim)
    places = torch.arange(len(inverse), device=x.device)
    firsts = torch.full_like(counts, len(inverse)).scatter_reduce(0, inverse, places, "amin")
    if not is_sorted:
        firsts, order = firsts.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return x.index_select(dim or 0, firsts), firsts, inverse, counts


def inserted(items: list[Tensor], place: int, item: Tensor) -> list[Tensor]:
    if abs(place) > len(items):
        raise IndexError(f"a list of {len(items)} has no place {place}")
    return [*items[:place], item, *items[place:]]


def erased(items: list[Tensor], place: int) -> list[Tensor]:
    items = list(items)
    del items[place]
    return items
