"""The messages that describe a run's data: its readers and their metadata.

Only fields that bear on a sample's shape or values are declared, and lists that LBANN keeps in a string stay strings,
so that a fault in a reader matters only to a conversion that needs that reader.
"""

from onnxferry.lbann.model.schema import Choice, Ignored, Message, wire


class Normalize(Message, lenient=True):
    means: str = wire(1)
    stddevs: str = wire(2)


class Scale(Message, lenient=True):
    scale: float = wire(1, single_precision=True)


class Adjust(Message, lenient=True):
    factor: float = wire(1, single_precision=True)


class Flip(Message, lenient=True):
    p: float = wire(1, single_precision=True)


class Pad(Message, lenient=True):
    pad: int = wire(1)


class ImageSize(Message, lenient=True):
    height: int = wire(1)
    width: int = wire(2)


class ResizedCrop(Message, lenient=True):
    height: int = wire(1)
    width: int = wire(2)
    crop_height: int = wire(3)
    crop_width: int = wire(4)


class Transform(Message, lenient=True):
    """One preprocessing step of 0.100 and later. It holds one of these fields."""

    normalize: Normalize | None = wire(1)
    sample_normalize: Ignored | None = wire(2)
    scale: Scale | None = wire(3)
    center_crop: ImageSize | None = wire(100)
    colorize: Ignored | None = wire(101)
    grayscale: Ignored | None = wire(102)
    horizontal_flip: Flip | None = wire(103)
    normalize_to_lbann_layout: Normalize | None = wire(104)
    random_affine: Ignored | None = wire(105)
    random_crop: ImageSize | None = wire(106)
    random_resized_crop: ImageSize | None = wire(107)
    random_resized_crop_with_fixed_aspect_ratio: ResizedCrop | None = wire(108)
    resize: ImageSize | None = wire(109)
    resized_center_crop: ResizedCrop | None = wire(110)
    to_lbann_layout: Ignored | None = wire(111)
    vertical_flip: Flip | None = wire(112)
    adjust_brightness: Adjust | None = wire(113)
    adjust_contrast: Adjust | None = wire(114)
    adjust_saturation: Adjust | None = wire(115)
    color_jitter: Ignored | None = wire(116)
    cutout: Ignored | None = wire(117)
    pad: Pad | None = wire(118)

    @property
    def size(self) -> ImageSize | None:
        return self.center_crop or self.random_crop or self.random_resized_crop or self.resize

    @property
    def resized_crop(self) -> ResizedCrop | None:
        return self.resized_center_crop or self.random_resized_crop_with_fixed_aspect_ratio


class Stage(Message, lenient=True):
    """A part of an ImagePreprocessor."""

    name: str = wire()
    disable: bool = wire()


class Cropper(Stage, lenient=True):
    crop_randomly: bool = wire()
    crop_width: int = wire()
    crop_height: int = wire()
    resized_width: int = wire()
    resized_height: int = wire()
    adaptive_interpolation: bool = wire()


class Resizer(Stage, lenient=True):
    resized_width: int = wire()
    resized_height: int = wire()
    adaptive_interpolation: bool = wire()


class Augmenter(Stage, lenient=True):
    horizontal_flip: bool = wire()
    vertical_flip: bool = wire()
    rotation: float = wire()
    horizontal_shift: float = wire()
    vertical_shift: float = wire()
    shear_range: float = wire()


class Decolorizer(Stage, lenient=True):
    pick_1ch: bool = wire()


class Normalizer(Stage, lenient=True):
    scale: bool = wire()
    subtract_mean: bool = wire()
    unit_variance: bool = wire()
    z_score: bool = wire()


class Subtractor(Stage, lenient=True):
    image_to_sub: str = wire()
    image_to_div: str = wire()
    channel_mean: tuple[float, ...] = wire()
    channel_stddev: tuple[float, ...] = wire()


class Noiser(Stage, lenient=True):
    factor: float = wire()


class ImagePreprocessor(Stage, lenient=True):
    """The preprocessing of 0.99 and earlier. Its stages run in a fixed order, whatever their order in the file."""

    raw_width: int = wire()
    raw_height: int = wire()
    raw_num_channels: int = wire()
    cropper: Cropper | None = wire()
    resizer: Resizer | None = wire()
    augmenter: Augmenter | None = wire()
    decolorizer: Decolorizer | None = wire()
    colorizer: Stage | None = wire()
    subtractor: Subtractor | None = wire()
    normalizer: Normalizer | None = wire()
    noiser: Noiser | None = wire()
    patch_extractor: Ignored | None = wire()
    early_normalization: int = wire()


class Node2Vec(Message, lenient=True):
    walk_length: int = wire(3)
    num_negative_samples: int = wire(6)


class Reader(Message, lenient=True):
    name: str = wire(1)
    role: str = wire(3)
    data_filedir: str = wire(5)
    data_filename: str = wire(6)
    num_labels: int = wire(99)
    synth_dimensions: str = wire(101)
    separator: str = wire(102)
    skip_cols: int = wire(103)
    skip_rows: int = wire(104)
    disable_labels: bool = wire(108)
    disable_responses: bool = wire(109)
    format: str = wire(110)
    data_file_pattern: str = wire(111)
    num_image_srcs: int = wire(114)
    synth_response_dimensions: str = wire(115)
    scaling_factor_int16: float = wire(116, single_precision=True)
    gan_labelling: bool = wire(201)
    node2vec: Node2Vec | None = wire(502)
    transforms: tuple[Transform, ...] = wire(600)
    image_preprocessor: ImagePreprocessor | None = wire()


class DataReader(Message, lenient=True):
    reader: tuple[Reader, ...] = wire(2)


class JagSlice(Message, lenient=True):
    pieces: tuple[Choice, ...] = wire(1)


class JagSchema(Message, lenient=True):
    image_height: int = wire(11)
    image_width: int = wire(12)
    image_num_channels: int = wire(13)
    jag_image_keys: tuple[str, ...] = wire(90)
    jag_scalar_keys: tuple[str, ...] = wire(91)
    jag_input_keys: tuple[str, ...] = wire(92)
    independent: tuple[JagSlice, ...] = wire(97)
    dependent: tuple[JagSlice, ...] = wire(98)
    # The jag_conduit_hdf5 reader of 0.98 has its own four.
    scalar_keys: str = wire()
    input_keys: str = wire()
    image_views: str = wire()
    image_channels: str = wire()


class JagLinear(Message, lenient=True):
    scale: float = wire(1)
    bias: float = wire(2)


class JagNormalization(Message, lenient=True):
    jag_image_normalization_params: tuple[JagLinear, ...] = wire(86)
    jag_scalar_normalization_params: tuple[JagLinear, ...] = wire(87)
    jag_input_normalization_params: tuple[JagLinear, ...] = wire(88)


class DataSetMetadata(Message, lenient=True):
    schema: JagSchema | None = wire(1)
    normalization: JagNormalization | None = wire(2)
