"""Each reader's way from a stored sample to the input layer."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from onnxferry.lbann.data import steps
from onnxferry.lbann.data.file_shapes import NPZ_FORMATS, array_header, data_files, file_format
from onnxferry.lbann.data.image_dims import ImageDims, enabled
from onnxferry.lbann.data.image_preprocessor import builtin_steps, image_file_steps
from onnxferry.lbann.data.jag import Jag
from onnxferry.lbann.data.jag_preprocessing import jag_sample, jag_steps
from onnxferry.lbann.data.preprocessing import Preprocessing, PreprocessingStep, StepKind
from onnxferry.lbann.data.stated_shapes import IMAGE_FILE_READERS, STATED_SHAPES, images_per_sample
from onnxferry.lbann.data.transforms import float_steps, image_steps
from onnxferry.lbann.data.unknown import UnknownShapeError
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.model.reader_messages import DataSetMetadata, Reader

_UNCHANGING_READERS = ("csv", "numpy", "numpy_npz", "numpy_npz_conduit_reader", "python", "python_dataset", "synthetic")


class _Pipeline(NamedTuple):
    sample: str
    steps: Iterable[PreprocessingStep]
    raw_dims: Dims
    dims: Dims


@dataclass(frozen=True)
class Pipelines:
    reader: Reader
    metadata: DataSetMetadata | None
    folders: Sequence[Path]
    before_0_100: bool | None

    def preprocessing(self, dims: Dims) -> Preprocessing | None:
        try:
            pipeline = self._pipeline(dims)
        except UnknownShapeError:
            return None
        if pipeline is None:
            return None
        chain = list(pipeline.steps)
        if math.prod(pipeline.dims) != math.prod(dims) or min(pipeline.dims, default=1) < 1:
            reason = f"the reader delivers the shape {list(pipeline.dims)}, but the input has {list(dims)}"
            chain.append(steps.unknown("shape", reason))
        elif pipeline.dims != dims:
            chain.append(steps.reshape(dims))
        reader = self.reader
        return Preprocessing(
            reader.place, reader.name, reader.role, pipeline.sample, tuple(chain), pipeline.raw_dims, dims
        )

    def _pipeline(self, dims: Dims) -> _Pipeline | None:
        if self.reader.name == "mnist":
            return self._mnist()
        if self.reader.name == "cifar10":
            return self._cifar10()
        if self.reader.name in IMAGE_FILE_READERS:
            return self._image_files()
        if self.reader.name == "jag_conduit":
            return self._jag()
        if file_format(self.reader) in NPZ_FORMATS and (scaling := self._int16_scaling()):
            return _Pipeline("the stored values", [scaling], dims, dims)
        has_steps = self.reader.transforms or enabled(self.reader.image_preprocessor)
        if has_steps and file_format(self.reader) in _UNCHANGING_READERS:
            return _Pipeline(
                "the values as they are: this reader ignores the preprocessing in its file", [], dims, dims
            )
        return None

    @property
    def _stated_dims(self) -> Dims:
        return STATED_SHAPES[self.reader.name](self.reader, "samples")

    def _has_old_pipeline(self) -> bool | None:
        if self.reader.transforms:
            return False
        return True if self.reader.image_preprocessor else self.before_0_100

    def _mnist(self) -> _Pipeline:
        chain: Iterable[PreprocessingStep]
        if self._has_old_pipeline() is None:
            reason = "LBANN divides by 255 here up to 0.99 and not after, so give the release with --lbann-version"
            chain = [steps.unknown("scale", reason)]
        elif self._has_old_pipeline():
            chain = builtin_steps(self.reader.image_preprocessor)
        else:
            chain = float_steps(self.reader.transforms, channels=1)
        sample = "a grey image as [1, height, width], with values from 0 (background) to 255"
        return _Pipeline(sample, chain, self._stated_dims, self._stated_dims)

    def _cifar10(self) -> _Pipeline:
        image = ImageDims(*self._stated_dims)
        # From 0.100 on, an image reader cannot run without transforms.
        if self._has_old_pipeline() is False:
            chain = list(image_steps(self.reader.transforms, image, image))
        else:
            chain = [steps.channels_first("layout"), *builtin_steps(self.reader.image_preprocessor)]
        return _Pipeline(_image_sample("an image", "RGB"), chain, (*image[1:], image.channels), tuple(image))

    def _image_files(self) -> _Pipeline | None:
        count = images_per_sample(self.reader)
        channels, height, width = self._stated_dims
        if min(count, channels, height, width) < 1:
            return None
        image = ImageDims(channels // count, height, width)
        if self._has_old_pipeline() is False:
            chain = list(image_steps(self.reader.transforms, ImageDims(), image))
        else:
            chain = list(image_file_steps(self.reader.image_preprocessor, image, self.folders))
        raw_dims, dims = (height, width, image.channels), (channels, height, width)
        if count == 1:
            return _Pipeline(_image_sample("an image", "BGR"), chain, raw_dims, dims)
        # The images of a sample go through the steps as a larger batch.
        first = next((index for index, step in enumerate(chain) if step.build), len(chain))
        apart = "take the images one by one"
        chain.insert(
            first,
            PreprocessingStep("unstack", StepKind.ARITHMETIC, apart, {}, lambda e, x: steps.reshaped(e, x, raw_dims)),
        )
        together = "join the images along the channel axis"
        chain.append(
            PreprocessingStep("stack", StepKind.ARITHMETIC, together, {}, lambda e, x: steps.reshaped(e, x, dims))
        )
        return _Pipeline(_image_sample(f"{count} images, each", "BGR"), chain, (count, *raw_dims), dims)

    def _jag(self) -> _Pipeline:
        jag = Jag(self.reader, self.metadata)
        dims = jag.dims(self.reader, "samples")
        normalization = self.metadata.normalization if self.metadata else None
        return _Pipeline(jag_sample(jag), list(jag_steps(jag, self.reader, normalization)), dims, dims)

    def _int16_scaling(self) -> PreprocessingStep | None:
        name, factor = "scaling_factor_int16", self.reader.scaling_factor_int16
        try:
            types = {array_header(path, "data").dtype for path in data_files(self.reader, self.folders)}
        except UnknownShapeError:
            if not factor:
                return None
            return steps.unknown(name, f"int16 data is multiplied by {factor:g}, and no data file told its type")
        if all(dtype.itemsize != 2 for dtype in types):
            return None
        if any(dtype != "<i2" for dtype in types):
            return steps.unknown(name, "LBANN takes any 16-bit data for int16, which not all of this data is")
        return steps.scale(name, factor)


def _image_sample(what: str, order: str) -> str:
    return f"{what} as [height, width, channel], with values from 0 to 255 and any colours in the order {order}"
