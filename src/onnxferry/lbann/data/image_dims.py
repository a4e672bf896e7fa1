"""The image size that a reader reports, which LBANN works out from its preprocessing and never from the images."""

from typing import NamedTuple, TypeVar

from onnxferry.lbann.model.reader_messages import ImagePreprocessor, Reader, Stage, Transform

S = TypeVar("S", bound=Stage)


class ImageDims(NamedTuple):
    """Zero stands for a size that the reader leaves open."""

    channels: int = 0
    height: int = 0
    width: int = 0


def enabled(stage: S | None) -> S | None:
    return None if stage is None or stage.disable else stage


def stated_dims(reader: Reader) -> ImageDims:
    if preprocessor := enabled(reader.image_preprocessor):
        return _after_preprocessor(preprocessor)
    dims = ImageDims()
    for transform in reader.transforms:
        dims = after_transform(dims, transform)
    return dims


def after_transform(dims: ImageDims, step: Transform) -> ImageDims:
    if size := step.size:
        return dims._replace(height=size.height, width=size.width)
    if crop := step.resized_crop:
        return dims._replace(height=crop.crop_height, width=crop.crop_width)
    # LBANN overlooks `pad` and `colorize` here.
    return dims._replace(channels=1) if step.grayscale else dims


def _after_preprocessor(preprocessor: ImagePreprocessor) -> ImageDims:
    dims = ImageDims(max(preprocessor.raw_num_channels, 0), preprocessor.raw_height, preprocessor.raw_width)
    if cropper := enabled(preprocessor.cropper):
        dims = dims._replace(height=cropper.crop_height, width=cropper.crop_width)
    if resizer := enabled(preprocessor.resizer):
        dims = dims._replace(height=resizer.resized_height, width=resizer.resized_width)
    if enabled(preprocessor.colorizer):
        return dims._replace(channels=3)
    return dims._replace(channels=1) if enabled(preprocessor.decolorizer) else dims
