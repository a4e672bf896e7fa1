"""Pools and convolutions in forms that PyTorch's own do not have."""

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxferry.torch.helpers.elements import lowest_and_highest


def window_elements(
    x: Tensor, kernel: list[int], strides: list[int], dilations: list[int], pads: list[tuple[int, int]], fill: float
) -> Tensor:
    """The elements of each window, along a new last axis."""
    x = F.pad(x, [amount for pair in reversed(pads) for amount in pair], value=fill)
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        x = x.unfold(axis + 2, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.flatten(-len(kernel))


def average_pool(
    x: Tensor,
    kernel: list[int],
    strides: list[int],
    dilations: list[int],
    pads: list[tuple[int, int]],
    counted: list[tuple[int, int]],
) -> Tensor:
    """Of the pads, only the `counted` part adds to the divisor."""
    ones = x.new_ones(1, 1, *x.shape[2:])
    ones = F.pad(ones, [amount for pair in reversed(counted) for amount in pair], value=1)
    rest = [(a - c, b - d) for (a, b), (c, d) in zip(pads, counted, strict=True)]
    counts = window_elements(ones, kernel, strides, dilations, rest, 0).sum(-1)
    return window_elements(x, kernel, strides, dilations, pads, 0).sum(-1) / counts.clamp(min=1)


def max_pool_with_places(
    x: Tensor,
    kernel: list[int],
    strides: list[int],
    dilations: list[int],
    pads: list[tuple[int, int]],
    column_major: bool,
) -> tuple[Tensor, Tensor]:
    """Also returns where in the flattened input each maximum first occurs."""
    spatial = list(range(2, x.ndim))
    order = [0, 1, *(spatial[::-1] if column_major else spatial)]
    places = torch.arange(x.numel(), device=x.device).reshape(x.permute(order).shape).permute(order)
    places = window_elements(places, kernel, strides, dilations, pads, -1)
    values = window_elements(x, kernel, strides, dilations, pads, lowest_and_highest(x.dtype)[0])
    is_best = (values == values.amax(-1, keepdim=True)) | values.isnan()
    first = (is_best & (places >= 0)).byte().argmax(-1, keepdim=True)
    return values.gather(-1, first)[..., 0], places.gather(-1, first)[..., 0]


def unpool(x: Tensor, places: Tensor, shape: list[int]) -> Tensor:
    zeros = x.new_zeros(torch.Size(shape).numel())
    return zeros.scatter(0, places.flatten(), x.flatten()).reshape(shape)


def columns_to_image(
    x: Tensor, image: list[int], block: list[int], strides: list[int], dilations: list[int], pads: list[tuple[int, int]]
) -> Tensor:
    """Like F.fold, for any number of axes and uneven pads."""
    size = torch.Size(image).numel()
    places = torch.arange(size, device=x.device).reshape(1, 1, *image)
    places = window_elements(places, block, strides, dilations, pads, size).flatten(0, -2).T
    columns = x.unflatten(1, (-1, len(places))).flatten(2)
    sums = columns.new_zeros(*columns.shape[:2], size + 1).index_add(2, places.flatten(), columns)
    return sums[..., :size].unflatten(2, image)


def deformable_conv2d(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    strides: list[int],
    dilations: list[int],
    pads: list[int],
) -> Tensor:
    """A convolution whose taps are moved by `offsets`, and weighted by `mask`."""
    (batch, channels, height, width), kernel, size = x.shape, weight.shape[2:], offsets.shape[2:]
    offsets = offsets.reshape(-1, *kernel, 2, *size)
    places = []
    for axis in (0, 1):
        taps = torch.arange(kernel[axis], device=x.device)[:, None] * dilations[axis]
        taps = taps + torch.arange(size[axis], device=x.device) * strides[axis] - pads[axis]
        taps = taps[None, :, None, :] if axis else taps[:, None, :, None]
        places.append((offsets[:, :, :, axis] + taps).flatten(1)[:, None])
    pixels, samples = x.reshape(len(offsets), -1, height * width), x.new_zeros(())
    for row in (places[0].floor(), places[0].floor() + 1):
        for column in (places[1].floor(), places[1].floor() + 1):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            share = (1 - (places[0] - row).abs()) * (1 - (places[1] - column).abs()) * inside
            sources = torch.where(inside, row.long() * width + column.long(), 0)
            samples = samples + pixels.take_along_dim(sources, 2) * share
    if mask is not None:
        samples = samples * mask.reshape(len(offsets), 1, -1)
    groups = channels // weight.shape[1]
    columns = samples.reshape(batch, groups, -1, size.numel())
    return (weight.reshape(groups, -1, columns.shape[2]) @ columns).reshape(batch, -1, *size)
