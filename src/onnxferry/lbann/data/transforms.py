"""The steps of a reader's `transforms`, in LBANN 0.100 and later."""

from collections.abc import Iterator, Sequence

from onnxferry.errors import listed
from onnxferry.lbann.data import steps
from onnxferry.lbann.data.image_dims import ImageDims, after_transform
from onnxferry.lbann.data.preprocessing import PreprocessingStep
from onnxferry.lbann.model.literals import spaced_floats
from onnxferry.lbann.model.reader_messages import Flip, ImageSize, Normalize, ResizedCrop, Transform

_AUGMENTATIONS = {
    "color_jitter": "it changes the colours at random",
    "cutout": "it blanks squares at random",
    "random_affine": "it rotates, shifts, scales and shears at random",
}


def float_steps(transforms: Sequence[Transform], channels: int) -> Iterator[PreprocessingStep]:
    """For a sample that is already floats, channels first."""
    for transform in transforms:
        if unreadable := _unreadable(transform):
            yield unreadable
        elif transform.scale:
            yield steps.scale("scale", transform.scale.scale)
        elif transform.normalize:
            yield from _normalize("normalize", transform.normalize, channels)
        elif transform.sample_normalize:
            yield steps.standardize_sample("sample_normalize")
        else:
            yield _misplaced(transform, "an 8-bit image", "floats")


def image_steps(transforms: Sequence[Transform], start: ImageDims, final: ImageDims) -> Iterator[PreprocessingStep]:
    """For a sample that starts as an 8-bit image, whose size may be open."""
    image = start
    for position, transform in enumerate(transforms):
        if unreadable := _unreadable(transform):
            yield unreadable
        elif transform.to_lbann_layout or transform.normalize_to_lbann_layout:
            yield from _to_floats(transform, image, final)
            yield from float_steps(transforms[position + 1 :], final.channels)
            return
        else:
            yield from _pixel_steps(transform)
            image = _true_dims(image, transform)
    yield steps.unknown("to_lbann_layout", "no transform turns the 8-bit image into floats, which LBANN requires")


def _name(transform: Transform) -> str:
    return next(iter(transform.given()))


def _unreadable(transform: Transform) -> PreprocessingStep | None:
    if transform.skipped:
        names = listed(sorted(transform.skipped))
        return steps.unknown(names, f"the transform {names} is not one of LBANN 0.100 to 0.105")
    if len(transform.given()) != 1:
        return steps.unknown("transforms", f"a transforms block holds {len(transform.given())} transforms, not one")
    return None


def _misplaced(transform: Transform, wanted: str, found: str) -> PreprocessingStep:
    return steps.unknown(_name(transform), f"{_name(transform)} needs {wanted}, but stands where the sample is {found}")


def _true_dims(image: ImageDims, transform: Transform) -> ImageDims:
    if transform.pad and image.height:
        border = 2 * transform.pad.pad
        return image._replace(height=image.height + border, width=image.width + border)
    return image._replace(channels=3) if transform.colorize else after_transform(image, transform)


def _to_floats(transform: Transform, image: ImageDims, final: ImageDims) -> Iterator[PreprocessingStep]:
    name = _name(transform)
    if any(size not in (0, wanted) for size, wanted in zip(image, final, strict=True)):
        yield steps.unknown(name, f"the transforms do not end in the shape {list(final)} that the reader announces")
    yield from steps.column_major_channels(name, final)
    yield steps.unit_scale(name)
    if transform.normalize_to_lbann_layout:
        yield from _normalize(name, transform.normalize_to_lbann_layout, final.channels)


def _normalize(name: str, normalize: Normalize, channels: int) -> Iterator[PreprocessingStep]:
    try:
        means, stddevs = spaced_floats(normalize.means), spaced_floats(normalize.stddevs)
    except ValueError:
        yield steps.unknown(name, f"the means and stddevs of {name} are not numbers with spaces between")
        return
    yield steps.subtract_by_channel(name, means, channels)
    yield steps.divide_by_channel(name, stddevs, channels)


def _pixel_steps(transform: Transform) -> Iterator[PreprocessingStep]:
    name = _name(transform)
    if flip := transform.horizontal_flip or transform.vertical_flip:
        yield from _flip(name, flip)
    elif size := transform.size:
        yield _sizing(name, size)
    elif crop := transform.resized_crop:
        yield _resized_crop(name, crop)
    elif adjust := transform.adjust_brightness or transform.adjust_contrast or transform.adjust_saturation:
        what = name.removeprefix("adjust_")
        yield steps.manual(name, f"scale the {what} by {adjust.factor:g}, rounding to whole numbers from 0 to 255")
    elif transform.pad:
        yield steps.manual(name, f"add {transform.pad.pad} black pixel(s) on every side", pad=transform.pad.pad)
    elif transform.grayscale:
        yield steps.to_grey(name)
    elif transform.colorize:
        yield steps.to_colour(name)
    elif name in _AUGMENTATIONS:
        yield steps.augmentation(name, _AUGMENTATIONS[name])
    else:
        yield _misplaced(transform, "floats", "an 8-bit image")


def _flip(name: str, flip: Flip) -> Iterator[PreprocessingStep]:
    direction = "left to right" if name == "horizontal_flip" else "top to bottom"
    if flip.p >= 1:
        yield steps.manual(name, f"mirror the image {direction}")
    elif flip.p > 0:
        yield steps.augmentation(name, f"it mirrors the image {direction} at random")


def _sizing(name: str, size: ImageSize) -> PreprocessingStep:
    pixels = f"{size.height} rows by {size.width} columns"
    if name in ("center_crop", "random_crop") and size.height != size.width:
        # It cuts a region with the sides exchanged, and OpenCV then copies that to a buffer that LBANN never reads.
        return steps.unknown(name, f"LBANN's {name} delivers uninitialized memory when the crop is not square")
    texts = {
        "resize": f"resize to {pixels}, bilinearly",
        "center_crop": f"cut out the central {pixels}, rounding the offsets up",
        "random_crop": f"cut out {pixels}; the place is random for training only, so take the centre",
        "random_resized_crop": f"resize a region to {pixels}; it is random for training only, so take a central one",
    }
    return steps.manual(name, texts[name], height=size.height, width=size.width)


def _resized_crop(name: str, crop: ResizedCrop) -> PreprocessingStep:
    text = steps.scaled_crop(crop.height, crop.width, crop.crop_height, crop.crop_width)
    if name != "resized_center_crop":
        text += " (the place is random for training only)"
    if crop.crop_height != crop.crop_width:
        text += (
            f"; but from that region's top left corner LBANN takes {crop.crop_width} z rows by "
            f"{crop.crop_height} z columns"
        )
    text += f", and resize that to {crop.crop_height} rows by {crop.crop_width} columns, bilinearly"
    return steps.manual(name, text, **{key: getattr(crop, key) for key in crop.FIELDS})
