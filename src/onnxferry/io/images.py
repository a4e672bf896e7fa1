"""Makes an input of an image file, by the record of preprocessing that `from-lbann` stores in a model."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxferry.errors import InputError, UnsupportedError, listed
from onnxferry.graph.labels import label
from onnxferry.io.lbann_metadata import preprocessing_records

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP")
_READERS_OF_ONE_IMAGE = ("mnist", "cifar10", "imagenet")

Pixels = NDArray[Any]

# An arithmetic step is known by its parameter, since its name is that of the LBANN transform that it belongs to.
_ARITHMETIC: dict[str, Callable[[Pixels, Any], Pixels]] = {
    "axes": np.transpose,
    "shape": np.reshape,
    "factor": lambda x, factor: x * np.float32(factor),
    "divisor": lambda x, divisor: x * np.float32(1 / divisor),
    "means": lambda x, means: x - np.array(means, np.float32).reshape(-1, 1, 1),
    "stddevs": lambda x, stddevs: x / np.array(stddevs, np.float32).reshape(-1, 1, 1),
}


def read_image(path: Path, model: ir.Model, name: str | None) -> tuple[str, Pixels]:
    """The input that the image is for, and a batch of that one sample."""
    records = preprocessing_records(model.metadata_props)
    candidates = [value for value in model.graph.inputs if value.name in records and name in (None, value.name)]
    if not candidates:
        raise InputError(
            f"{path}: {label(model)} does not record how an image becomes {repr(name) if name else 'its input'}: its "
            "size, its order of axes and colours, and its scaling. Prepare the array yourself and give an .npy file, "
            "or convert an LBANN run together with its data reader."
        )
    if len(candidates) > 1:
        raise InputError(f"{path}: give it as NAME=FILE, for one of {listed(value.name for value in candidates)}.")
    (value,) = candidates
    try:
        sample = _prepared(path, records[str(value.name)])
    except (KeyError, TypeError, ValueError, IndexError, ArithmeticError) as error:
        raise InputError(
            f"{path}: it does not fit the preprocessing that {label(model)} records for {value.name!r}: {error}."
        ) from error
    return str(value.name), np.ascontiguousarray(sample[np.newaxis], (value.dtype or ir.DataType.FLOAT).numpy())


def _prepared(path: Path, record: Mapping[str, Any]) -> Pixels:
    if record["reader"] not in _READERS_OF_ONE_IMAGE:
        raise InputError(f"{path}: a sample of this model is not one image, but {record['sample']}.")
    x = _decoded(path)
    if record["reader"] == "mnist":
        if (x != x[..., :1]).any():
            raise InputError(f"{path}: the image has colours, and the model takes a grey one.")
        x = x[np.newaxis, ..., 0]
    elif record["reader"] == "imagenet":
        x = x[..., ::-1]
    for step in record["steps"]:
        if not step["in_graph"] and step["kind"] != "augmentation":
            x = _after_step(path, x, step)
    return x


def _decoded(path: Path) -> Pixels:
    """As [height, width, channel] in RGB or grey. Like OpenCV, which LBANN uses, it turns a photo upright."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.mode.startswith(("I", "F")):
                raise UnsupportedError(f"{path}: the image has more than 8 bits a channel, which LBANN does not read.")
            upright = ImageOps.exif_transpose(image).convert("L" if image.mode in ("1", "L") else "RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: this is not a whole image, or it is too large: {error}.") from error
    return np.atleast_3d(np.asarray(upright, np.float32))


def _after_step(path: Path, x: Pixels, step: Mapping[str, Any]) -> Pixels:
    name, given = step["name"], step["parameters"]
    if step["kind"] == "arithmetic" and len(given) == 1 and given.keys() <= _ARITHMETIC.keys():
        ((key, parameter),) = given.items()
        return _ARITHMETIC[key](x, parameter)
    if step["kind"] == "manual":
        if name in ("colorize", "colorizer"):
            return np.broadcast_to(x, (*x.shape[:2], 3))
        if name in ("grayscale", "decolorizer") and x.shape[2] == 1:
            return x
        if name == "resize":
            return _resized(path, x, given["height"], given["width"])
        if name in ("center_crop", "random_crop"):
            return _central(x, given["height"], given["width"])
        if name == "resized_center_crop" and (side := given["crop_height"]) == given["crop_width"]:
            # LBANN cuts the region out first, and computes its size in float32.
            zoom = (np.array(x.shape[:2], np.float32) / np.array([given["height"], given["width"]], np.float32)).min()
            region = int(np.float32(side) * zoom)
            return _resized(path, _central(x, region, region), side, side)
    remedy = "Convert with --fold-preprocessing, or prepare" if step["kind"] == "arithmetic" else "Prepare"
    raise UnsupportedError(
        f"{path}: the step {name} of the model's preprocessing is not done for you: {step['description']}. "
        f"{remedy} the array yourself and give an .npy file."
    )


def _central(x: Pixels, height: int, width: int) -> Pixels:
    if not (0 < height <= x.shape[0] and 0 < width <= x.shape[1]):
        raise ValueError(f"{height} by {width} pixels cannot be cut out of {x.shape[0]} by {x.shape[1]}")
    top, left = (x.shape[0] - height + 1) // 2, (x.shape[1] - width + 1) // 2
    return x[top : top + height, left : left + width]


def _resized(path: Path, x: Pixels, height: int, width: int) -> Pixels:
    """Bilinear, between the centres of pixels. Pillow's own resizing smooths when it shrinks, and OpenCV's does not."""
    if x.shape[:2] == (height, width):
        return x
    for axis, size in enumerate((height, width)):
        last = x.shape[axis] - 1
        places = np.clip((np.arange(size) + 0.5) * (last + 1) / size - 0.5, 0, last)
        before = places.astype(int)
        share = np.expand_dims(places - before, [other for other in range(3) if other != axis])
        x = x.take(before, axis) * (1 - share) + x.take(np.minimum(before + 1, last), axis) * share
    logger.info(f"{path} was resized. A pixel may differ from what LBANN's OpenCV gives by 1 of 255.")
    rounded: Pixels = np.floor(x + 0.5).astype(np.float32)
    return rounded
