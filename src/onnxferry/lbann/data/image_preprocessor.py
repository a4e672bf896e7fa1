"""The steps of a reader's `image_preprocessor`, in LBANN 0.99 and earlier.

Two separate implementations read that one message: the mnist and cifar10 readers', and the one for image files.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from onnxferry.lbann.data import steps
from onnxferry.lbann.data.image_dims import ImageDims, enabled
from onnxferry.lbann.data.mean_image import pixelwise_step
from onnxferry.lbann.data.preprocessing import PreprocessingStep, StepKind
from onnxferry.lbann.model.reader_messages import Augmenter, Cropper, ImagePreprocessor, Normalizer, Resizer, Subtractor


def builtin_steps(given: ImagePreprocessor | None) -> Iterator[PreprocessingStep]:
    """For mnist and cifar10, which skip a stage that has a name, and scale unless a normalizer says otherwise."""
    preprocessor = enabled(given) or ImagePreprocessor()
    yield from _unknown_stages(preprocessor)
    if (augmenter := enabled(preprocessor.augmenter)) and not augmenter.name:
        yield from _augment(augmenter)
    normalizer = enabled(preprocessor.normalizer)
    yield from _normalize(normalizer if normalizer and not normalizer.name else Normalizer(scale=True))
    if (noiser := enabled(preprocessor.noiser)) and not noiser.name and noiser.factor:
        yield steps.augmentation("noiser", "it adds Gaussian noise")
        yield steps.clip_to_unit_range("noiser")


def image_file_steps(
    given: ImagePreprocessor | None, image: ImageDims, folders: Sequence[Path]
) -> Iterator[PreprocessingStep]:
    preprocessor = enabled(given) or ImagePreprocessor()
    yield from _unknown_stages(preprocessor)
    geometry, colour = list(_geometry(preprocessor)), list(_colour(preprocessor))
    layout = steps.channels_first("layout")
    # A subtractor decides the order of the stages even when it is disabled.
    pixelwise = preprocessor.subtractor is not None and not _is_channelwise(preprocessor.subtractor)
    subtractor = enabled(preprocessor.subtractor)
    subtraction = list(_subtract(subtractor, image, folders, geometry)) if subtractor else []
    if pixelwise and subtraction:
        yield from [*colour, layout, *subtraction, *geometry]
    else:
        yield from [*colour, *geometry] if pixelwise else [*geometry, *colour]
        yield from [layout, *subtraction]
    # A subtractor takes the normalizer's place.
    if subtractor is None and (normalizer := enabled(preprocessor.normalizer)):
        # This implementation scales whenever it does anything at all.
        scale = normalizer.scale or normalizer.subtract_mean or normalizer.unit_variance
        yield from _normalize(normalizer.replace(scale=scale))


def _unknown_stages(preprocessor: ImagePreprocessor) -> Iterator[PreprocessingStep]:
    stages = [stage for stage in preprocessor.given().values() if getattr(stage, "disable", True) is False]
    for name in sorted(preprocessor.skipped.union(*(stage.skipped for stage in stages))):
        yield steps.unknown(name, f"{name} is not a part of the image_preprocessor of LBANN 0.98 or 0.99")


def _normalize(normalizer: Normalizer) -> Iterator[PreprocessingStep]:
    if normalizer.z_score or (normalizer.subtract_mean and normalizer.unit_variance):
        yield steps.standardize_channels("normalizer", keep_mean=False)
        return
    if normalizer.scale:
        yield steps.unit_scale("normalizer")
    if normalizer.subtract_mean:
        yield steps.centre_channels("normalizer")
    if normalizer.unit_variance:
        yield steps.standardize_channels("normalizer", keep_mean=True)


def _is_channelwise(subtractor: Subtractor) -> bool:
    has_numbers = bool(subtractor.channel_mean or subtractor.channel_stddev)
    return has_numbers and not subtractor.image_to_sub and not subtractor.image_to_div


def _subtract(
    subtractor: Subtractor, image: ImageDims, folders: Sequence[Path], later: list[PreprocessingStep]
) -> Iterator[PreprocessingStep]:
    if not (subtractor.image_to_sub or subtractor.image_to_div or _is_channelwise(subtractor)):
        return
    # Before a crop or a resize, the mean image's size is the only word on the sample's.
    expected = None if any(step.kind is StepKind.MANUAL for step in later) else image
    yield steps.unit_scale("subtractor")
    if subtractor.image_to_sub:
        yield pixelwise_step("Sub", subtractor.image_to_sub, expected, folders)
    elif subtractor.channel_mean:
        yield steps.subtract_by_channel("subtractor", subtractor.channel_mean, image.channels)
    if subtractor.image_to_div:
        yield pixelwise_step("Div", subtractor.image_to_div, expected, folders)
    elif subtractor.channel_stddev:
        yield steps.divide_by_channel("subtractor", subtractor.channel_stddev, image.channels)


def _geometry(preprocessor: ImagePreprocessor) -> Iterator[PreprocessingStep]:
    if cropper := enabled(preprocessor.cropper):
        yield _crop(cropper)
    if resizer := enabled(preprocessor.resizer):
        height, width = resizer.resized_height, resizer.resized_width
        text = f"resize to {height} rows by {width} columns, {_interpolation(resizer)}"
        yield steps.manual("resizer", text, height=height, width=width)
    if augmenter := enabled(preprocessor.augmenter):
        yield from _augment(augmenter)


def _crop(cropper: Cropper) -> PreprocessingStep:
    pixels = f"{cropper.crop_height} rows by {cropper.crop_width} columns"
    place = " (the place is random for training only)" if cropper.crop_randomly else ""
    text = f"cut out the central {pixels}{place}"
    if cropper.resized_height or cropper.resized_width:
        region = steps.scaled_crop(
            cropper.resized_height, cropper.resized_width, cropper.crop_height, cropper.crop_width
        )
        text = f"{region}{place}, and resize that to {pixels}, {_interpolation(cropper)}"
    sizes = {"height": cropper.resized_height, "width": cropper.resized_width}
    return steps.manual("cropper", text, **sizes, crop_height=cropper.crop_height, crop_width=cropper.crop_width)


def _interpolation(stage: Cropper | Resizer) -> str:
    return "bilinearly (by area when shrinking)" if stage.adaptive_interpolation else "bilinearly"


def _augment(augmenter: Augmenter) -> Iterator[PreprocessingStep]:
    if any(value for name, value in augmenter.given().items() if name != "name"):
        yield steps.augmentation("augmenter", "it mirrors, rotates, shifts or shears at random")


def _colour(preprocessor: ImagePreprocessor) -> Iterator[PreprocessingStep]:
    if decolorizer := enabled(preprocessor.decolorizer):
        yield (
            steps.to_grey("decolorizer", "by keeping its green channel")
            if decolorizer.pick_1ch
            else steps.to_grey("decolorizer")
        )
    if enabled(preprocessor.colorizer):
        yield steps.to_colour("colorizer")
