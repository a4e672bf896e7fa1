"""Reads images between their pixels."""

import functools
import itertools

import numpy as np

from onnxferry.data import Array

# In the order of PyTorch's numbers for them.
MODES = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection")
_CUBIC = -0.75


def sample_grid(x: Array, grid: Array, mode: str, padding: str, align_corners: bool) -> Array:
    """The grid's last axis names the image's axes from last to first, each from -1 to 1."""
    places = []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid[..., -1 - axis].astype(np.promote_types(grid.dtype, np.float32)) + 1
        places.append(unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2)
    return sample(x, places, mode, padding, align_corners).astype(x.dtype)


def sample(x: Array, places: list[Array], mode: str, padding: str = "zeros", align_corners: bool = False) -> Array:
    """[N, C, ...] from images [N, C, ...] and, for each of their axes, places [N, ...] in pixels."""
    taps = []
    for place, size in zip(places, x.shape[2:], strict=True):
        padded = functools.partial(_padded, size=size, padding=padding, align_corners=align_corners)
        # `nearest` rounds before it mirrors, as ONNX Runtime does: the other order gives other pixels at ties.
        along = _taps(padded(place) if mode == "bilinear" else place, mode)
        taps.append([(padded(pixel).astype(np.int64), weight) for pixel, weight in along])
    images = np.arange(len(x)).reshape(-1, *[1] * (places[0].ndim - 1))
    total = np.zeros((*places[0].shape, x.shape[1]))
    for corner in itertools.product(*taps):
        pixels = [pixel for pixel, _ in corner]
        clipped = [pixel.clip(0, size - 1) for pixel, size in zip(pixels, x.shape[2:], strict=True)]
        weight = np.prod([weight for _, weight in corner], axis=0)[..., None]
        inside = np.asarray(np.equal(pixels, clipped).all(0))[..., None]
        total += np.where(inside, np.moveaxis(x, 1, -1)[images, *clipped] * weight, 0)
    return np.moveaxis(total, -1, 1)


def _taps(place: Array, mode: str) -> list[tuple[Array, Array]]:
    """The pixels that a place reads along one axis, with their weights."""
    if mode == "nearest":
        return [(np.rint(place), np.ones_like(place))]
    before = np.floor(place)
    if mode == "bilinear":
        return [(before, before + 1 - place), (before + 1, place - before)]
    taps = []
    for step in (-1, 0, 1, 2):
        gap = np.abs(before + step - place).astype(np.float64)
        near, far = ((_CUBIC + 2) * gap - _CUBIC - 3) * gap**2 + 1, _CUBIC * (gap - 1) * (gap - 2) ** 2
        taps.append((before + step, near if step in (0, 1) else far))
    return taps


def _padded(place: Array, size: int, padding: str, align_corners: bool) -> Array:
    if padding == "reflection" and size > 1:
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        place = low + span - np.abs((place - low) % (2 * span) - span)
    return place if padding == "zeros" else place.clip(0, size - 1)
