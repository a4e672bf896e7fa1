import itertools
import json
import statistics
from pathlib import Path

import numpy as np
import pytest

from onnxferry.errors import OnnxferryError
from onnxferry.io.lbann_metadata import preprocessing_in_words
from tests.lbann.data.sources import reader, run_folded, source, source_of, transforms

DIGITS = Path(__file__).parents[3] / "examples/digits"
MEANS, STDDEVS = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
NUMBERS = '{ means: "0.4 0.5 0.6" stddevs: "0.2 0.25 0.3" }'
RESIZE = "resize { height: 2 width: 3 }"
RAW = "raw_height: 2 raw_width: 3"
FLAGS = ("scale", "subtract_mean", "unit_variance", "z_score")


def pixels(*dims, dtype=np.float32):
    return np.random.default_rng(0).integers(0, 256, (2, *dims)).astype(dtype)


def check(data, raw, one_sample):
    """`one_sample` gives the flat vector that LBANN's reader makes of one raw sample."""
    preprocessing = data.preprocessing(data.dims("samples"))
    assert preprocessing.raw_dims == raw.shape[1:]
    expected = [one_sample(sample.astype(np.float64)) for sample in raw]
    np.testing.assert_allclose(run_folded(preprocessing, raw).reshape(len(raw), -1), expected, rtol=1e-5, atol=1e-5)


def column_major(image, means=(0, 0, 0), stddevs=(1, 1, 1)):
    height, width, channels = image.shape
    out = np.empty(image.size)
    for row, col, channel in itertools.product(range(height), range(width), range(channels)):
        value = (image[row, col, channel] / 255 - means[channel]) / stddevs[channel]
        out[channel * height * width + col * height + row] = value
    return out


def planes(image):
    height, width, channels = image.shape
    return [
        np.array([image[r, c, channel] for r in range(height) for c in range(width)]) for channel in range(channels)
    ]


def builtin_normalizer(plane, scale, subtract_mean, unit_variance, z_score):
    if z_score or (subtract_mean and unit_variance):
        deviation = statistics.pstdev(plane)
        return (plane - plane.mean()) / deviation if deviation else plane * 0
    plane = plane / 255 if scale else plane
    plane = plane - plane.mean() if subtract_mean else plane
    if unit_variance and (deviation := statistics.pstdev(plane)):
        return (plane - plane.mean()) / deviation + plane.mean()
    return plane


def opencv_normalizer(plane, scale, subtract_mean, unit_variance, z_score):
    mean, deviation = plane.mean(), statistics.pstdev(plane)
    if z_score or (subtract_mean and unit_variance):
        factor, offset = (1 / deviation, -mean / deviation) if deviation else (0, 0)
    elif unit_variance and deviation:
        factor, offset = 1 / deviation, mean / 255 - mean / deviation
    elif subtract_mean:
        factor, offset = 1 / 255, -mean / 255
    else:
        factor, offset = (1 / 255 if scale or unit_variance else 1), 0
    return factor * plane + offset


def test_digits_as_lbann_delivered_them():
    with np.load(DIGITS / "inputs.npz") as recorded:
        delivered = next(recorded[name] for name in recorded if name.startswith("image"))
    preprocessing = source_of((DIGITS / "experiment.prototext").read_text()).preprocessing((1, 28, 28))
    np.testing.assert_allclose(run_folded(preprocessing, np.round(delivered * 255)), delivered, rtol=2e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_transforms_run_in_file_order(dtype):
    def one_sample(image):
        values = image.ravel()
        return ((values - values.mean()) / statistics.pstdev(values) * 3 - 0.5) / 2

    body = transforms("sample_normalize {}", "scale { scale: 3 }", 'normalize { means: "0.5" stddevs: "2" }')
    check(source("mnist", body), pixels(1, 28, 28, dtype=dtype), one_sample)


def test_a_blank_sample_has_no_normal_form_as_in_lbann():
    preprocessing = source("mnist", transforms("sample_normalize {}")).preprocessing((1, 28, 28))
    assert np.isnan(run_folded(preprocessing, np.full((1, 1, 28, 28), 0.3, np.float32))).all()


@pytest.mark.parametrize(
    ("steps", "dims", "numbers"),
    [
        ([RESIZE, "to_lbann_layout {}"], (2, 3, 3), ()),
        ([RESIZE, "grayscale {}", "to_lbann_layout {}"], (2, 3, 1), ()),
        ([RESIZE, "colorize {}", f"normalize_to_lbann_layout {NUMBERS}"], (2, 3, 3), (MEANS, STDDEVS)),
        (
            ["center_crop { height: 4 width: 4 }", "to_lbann_layout {}", f"normalize {NUMBERS}"],
            (4, 4, 3),
            (MEANS, STDDEVS),
        ),
    ],
)
def test_image_files_are_laid_out_column_by_column(steps, dims, numbers):
    check(source("imagenet", transforms(*steps)), pixels(*dims), lambda image: column_major(image, *numbers))


def test_cifar10_with_augmentations():
    steps = ["pad { pad: 4 }", "random_crop { height: 32 width: 32 }", "horizontal_flip { p: 0.5 }"]
    data = source("cifar10", transforms(*steps, f"normalize_to_lbann_layout {NUMBERS}"))
    check(data, pixels(32, 32, 3), lambda image: column_major(image, MEANS, STDDEVS))
    text = "\n".join(preprocessing_in_words(data.preprocessing((3, 32, 32)).to_json(folded=False)))
    assert "order RGB" in text
    assert "Leave out horizontal_flip, which is for training only" in text


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)))
@pytest.mark.parametrize(
    ("name", "dims", "normalizer"),
    [("cifar10", (32, 32, 3), builtin_normalizer), ("imagenet", (2, 3, 3), opencv_normalizer)],
)
def test_old_normalizers(name, dims, normalizer, flags):
    fields = " ".join(f"{flag}: {value}" for flag, value in zip(FLAGS, flags, strict=True))
    raw = pixels(*dims)
    raw[1, :, :, 2] = 77
    data = source(name, f"image_preprocessor {{ {RAW} normalizer {{ {fields} }} }}")
    check(data, raw, lambda image: np.concatenate([normalizer(plane, *flags) for plane in planes(image)]))


@pytest.mark.parametrize(
    ("body", "before_0_100", "factor"),
    [
        ("", True, 1 / 255),
        ("", False, 1),
        ("fraction_of_data_to_use: 1", None, 1),
        ("image_preprocessor { disable: true normalizer { z_score: true } }", None, 1 / 255),
        ("image_preprocessor { normalizer { disable: true } }", None, 1 / 255),
        ('image_preprocessor { normalizer { name: "n" z_score: true } }', None, 1 / 255),
        ("image_preprocessor { normalizer {} }", None, 1),
    ],
)
def test_mnist_scaled_by_default_before_0_100(body, before_0_100, factor):
    check(source("mnist", body, before_0_100=before_0_100), pixels(1, 28, 28), lambda image: image.ravel() * factor)


def test_the_noiser_clips():
    data = source("mnist", "image_preprocessor { normalizer { scale: true subtract_mean: true } noiser { factor: 1 } }")
    check(data, pixels(1, 28, 28), lambda image: np.clip((image - image.mean()).ravel() / 255, 0, 1))


def test_a_subtractor_displaces_the_normalizer():
    def one_sample(image):
        return np.concatenate([(plane / 255 - MEANS[c]) / STDDEVS[c] for c, plane in enumerate(planes(image))])

    subtractor = f"subtractor {{ channel_mean: {list(MEANS)} channel_stddev: {list(STDDEVS)} }}"
    body = (
        f"image_preprocessor {{ cropper {{ crop_height: 2 crop_width: 3 }} {subtractor} normalizer {{ z_score: 1 }} }}"
    )
    check(source("imagenet", body), pixels(2, 3, 3), one_sample)


def test_mean_and_deviation_images(tmp_path):
    mean, deviation = np.linspace(0, 1, 18).reshape(2, 3, 3), np.arange(1, 19, dtype=np.uint8).reshape(2, 3, 3)
    mean.tofile(tmp_path / "mean-2x3x3-6.bin")
    deviation.tofile(tmp_path / "std-2x3x3-0.bin")
    subtractor = 'subtractor { image_to_sub: "mean-2x3x3-6.bin" image_to_div: "std-2x3x3-0.bin" }'
    data = source("imagenet", f"image_preprocessor {{ {RAW} {subtractor} }}", [tmp_path])
    check(data, pixels(2, 3, 3), lambda image: np.concatenate(planes((image / 255 - mean) / (deviation / 255))))


def test_each_image_of_a_sample_is_normalized_alone():
    def one_sample(images):
        return np.concatenate([opencv_normalizer(plane, 0, 0, 0, 1) for image in images for plane in planes(image)])

    data = source("triplet", f"image_preprocessor {{ {RAW} normalizer {{ z_score: true }} }}")
    check(data, pixels(3, 2, 3, 3), one_sample)


@pytest.mark.parametrize(("dtype", "factor"), [(np.int16, 0.25), (np.float32, None)])
def test_only_int16_archives_are_scaled(tmp_path, dtype, factor):
    np.savez(tmp_path / "a.npz", data=np.zeros((1, 5), dtype))
    data = source("numpy_npz", 'data_filename: "a.npz" scaling_factor_int16: 0.25', [tmp_path])
    if factor:
        check(data, pixels(5), lambda values: values * factor)
    else:
        assert data.preprocessing((5,)) is None


def test_other_readers_ignore_their_transforms():
    data = source("synthetic", 'synth_dimensions: "4" ' + transforms("scale { scale: 2 }"))
    check(data, pixels(4), lambda values: values)
    assert "ignores" in preprocessing_in_words(data.preprocessing((4,)).to_json(folded=False))[1]


def test_nothing_known():
    assert source("python").preprocessing((4,)) is None
    assert source_of("").preprocessing((4,)) is None


def test_an_input_of_another_shape_and_the_same_size():
    preprocessing = source("mnist", transforms("scale { scale: 2 }")).preprocessing((784,))
    raw = pixels(1, 28, 28)
    np.testing.assert_array_equal(run_folded(preprocessing, raw), raw.reshape(2, 784) * 2)


@pytest.mark.parametrize(
    ("roles", "factor"), [(["train", "test", "validate"], 2), (["train", "validate"], 2), (["train"], 1)]
)
def test_the_reader_that_inference_imitates(roles, factor):
    readers = [reader("mnist", transforms(f"scale {{ scale: {n} }}"), role) for n, role in enumerate(roles, start=1)]
    check(source_of(f"data_reader {{ {''.join(readers)} }}"), pixels(1, 28, 28), lambda image: image.ravel() * factor)


def old(stages):
    return f"image_preprocessor {{ {RAW} {stages} }}"


@pytest.mark.parametrize(
    ("name", "body", "reason"),
    [
        ("mnist", "", "--lbann-version"),
        ("mnist", transforms("whiten {}"), "whiten is not one of LBANN"),
        ("mnist", transforms(""), "holds 0 transforms"),
        ("mnist", transforms("to_lbann_layout {}"), "needs an 8-bit image"),
        ("mnist", transforms(f"normalize {NUMBERS}"), "one number for each of the 1 channel"),
        ("mnist", transforms('normalize { means: "0.5," stddevs: "1" }'), "not numbers"),
        ("mnist", transforms('normalize { means: "0.5" stddevs: "0" }'), "deviation of 0"),
        ("mnist", transforms("scale { scale: inf }"), "factor of scale is inf"),
        ("cifar10", transforms("scale { scale: 2 }", "to_lbann_layout {}"), "scale needs floats"),
        ("cifar10", transforms("pad { pad: 1 }", "to_lbann_layout {}"), r"do not end in the shape \[3, 32, 32\]"),
        ("imagenet", transforms(RESIZE), "no transform turns the 8-bit image into floats"),
        ("imagenet", transforms("center_crop { height: 2 width: 3 }", "to_lbann_layout {}"), "uninitialized"),
        ("imagenet", old('subtractor { image_to_sub: "mean-2x3x3-5.bin" }'), "'mean-2x3x3-5.bin'.*was not found"),
        ("imagenet", old('subtractor { image_to_sub: "mean-3x2x3-5.bin" }'), "does not fit"),
        ("imagenet", old('subtractor { image_to_sub: "mean.png" }'), "is not a raw image"),
        (
            "imagenet",
            old('subtractor { image_to_sub: "m.png" } cropper { crop_height: 1 crop_width: 1 }'),
            "comes after",
        ),
        ("imagenet", old("normalizer { whiten: true }"), "whiten is not a part"),
    ],
)
def test_folding_is_exact_or_refused(name, body, reason):
    data = source(name, body)
    preprocessing = data.preprocessing(data.dims("samples"))
    with pytest.raises(OnnxferryError, match=f"^data.prototext:1: .*{reason}.*without --fold-preprocessing"):
        preprocessing.fold(None, None)


def test_a_reader_of_another_size_is_not_folded():
    with pytest.raises(OnnxferryError, match=r"delivers the shape \[1, 28, 28\], but the input has \[3, 4\]"):
        source("mnist", transforms("scale { scale: 2 }")).preprocessing((3, 4)).fold(None, None)


IMAGENET = transforms(
    "resized_center_crop { height: 256 width: 256 crop_height: 224 crop_width: 224 }",
    f"normalize_to_lbann_layout {NUMBERS}",
)


def test_the_description_tells_every_step_and_who_does_it():
    preprocessing = source("imagenet", IMAGENET).preprocessing((3, 224, 224))
    plain, folded = (
        preprocessing_in_words(preprocessing.to_json(folded=False)),
        preprocessing_in_words(preprocessing.to_json(folded=True)),
    )
    facts = ["[3, 224, 224]", "order BGR", "224 z columns (rounded down), and resize that to 224 rows"]
    facts += ["swaps height and width", "divide by 255"]
    facts += ["subtract [0.4, 0.5, 0.6]", "divide by [0.2, 0.25, 0.3]"]
    for fact, line in zip(facts, plain, strict=True):
        assert fact in line
    assert "[224, 224, 3]" in folded[0]
    assert [line.startswith("The graph does") for line in folded] == [False] * 3 + [True] * 4


@pytest.mark.parametrize(("folded", "shape"), [(False, [3, 224, 224]), (True, [224, 224, 3])])
def test_json(folded, shape):
    stored = json.loads(source("imagenet", IMAGENET).preprocessing((3, 224, 224)).to_json(folded))
    assert (stored["reader"], stored["folded"], stored["input_shape"]) == ("imagenet", folded, shape)
    assert [step["in_graph"] for step in stored["steps"]] == [False] + [folded] * 4
    assert stored["steps"][3]["parameters"] == {"means": [0.4, 0.5, 0.6]}
