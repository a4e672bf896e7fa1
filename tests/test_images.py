"""An image as an input, where the model records how to feed it."""

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxferry
from tests.onnx_models import on_ort, parse

PHOTO = np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)
LAYOUT = "to_lbann_layout {}"


def converted(folder, *transforms, reader="imagenet", **options):
    """A model that gives back what its input layer gets."""
    blocks = " ".join(f"transforms {{ {text} }}" for text in transforms)
    (folder / "model.prototext").write_text(
        f'data_reader {{ reader {{ name: "{reader}" role: "train" num_labels: 2 {blocks} }} }}'
        'model { layer { name: "image" input { data_field: "samples" } }'
        '        layer { name: "same" parents: "image" identity {} } }'
    )
    return onnxferry.from_lbann(folder / "model.prototext", device="cpu", outputs=["same"], **options)


def fed(model, pixels, path, **options):
    Image.fromarray(pixels).save(path, **options)
    (result,) = onnxferry.run(model, path).values()
    return result[0]


def as_lbann_has_it(pixels):
    return pixels[..., ::-1].T / 255


def resized(pixels, side):
    model = parse(
        f"g (float[h, w, 3] x) => (float[{side}, {side}, 3] y) <int64[3] sizes = {{{side}, {side}, 3}}>"
        '{ y = Resize<mode = "linear">(x, "", "", sizes) }'
    )
    return on_ort(model, {"x": np.float32(pixels)})[0]


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ("center_crop { height: 4 width: 4 }", lambda: PHOTO[3:7, 5:9]),
        ("resize { height: 4 width: 4 }", lambda: resized(PHOTO, 4)),
        ("resize { height: 20 width: 20 }", lambda: resized(PHOTO, 20)),
        (
            "resized_center_crop { height: 6 width: 6 crop_height: 4 crop_width: 4 }",
            lambda: resized(PHOTO[2:8, 4:10], 4),
        ),
    ],
)
def test_an_image_goes_through_the_recorded_steps(transform, expected, folded, tmp_path):
    model = converted(tmp_path, transform, "horizontal_flip { p: 0.5 }", LAYOUT, fold_preprocessing=folded)
    # A resized pixel is rounded to a whole number.
    np.testing.assert_allclose(fed(model, PHOTO, tmp_path / "A.PNG"), as_lbann_has_it(expected()), 0, 0.501 / 255)


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # The camera was upside down.
    model = converted(tmp_path, "center_crop { height: 4 width: 4 }", LAYOUT)
    result = fed(model, PHOTO[::-1, ::-1], tmp_path / "a.png", exif=exif)
    np.testing.assert_allclose(result, as_lbann_has_it(PHOTO[3:7, 5:9]), 1e-6)


def test_a_digit_must_be_grey_and_of_its_size(tmp_path):
    model, digit = converted(tmp_path, "scale { scale: 0.5 }", reader="mnist"), np.resize(PHOTO, (28, 28))
    np.testing.assert_array_equal(fed(model, digit, tmp_path / "a.png"), digit[np.newaxis] / 2)
    with pytest.raises(onnxferry.InputError, match="has colours"):
        fed(model, np.resize(PHOTO, (28, 28, 3)), tmp_path / "a.png")
    with pytest.raises(onnxferry.InputError, match=r"has the shape \[1, 1, 20, 28\]"):
        fed(model, digit[:20], tmp_path / "a.png")


def test_a_step_that_is_not_done_is_named(tmp_path):
    model = converted(tmp_path, "resize { height: 4 width: 4 }", "adjust_contrast { factor: 2 }", LAYOUT)
    with pytest.raises(onnxferry.UnsupportedError, match=r"adjust_contrast .* scale the contrast by 2"):
        fed(model, PHOTO, tmp_path / "a.png")


def test_a_damaged_record_or_image_is_refused(tmp_path):
    model = converted(tmp_path, "resize { height: 4 width: 4 }", LAYOUT)
    onnxferry.save(model, tmp_path / "model.onnx")
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(onnxferry.InputError, match="not a whole image"):
        onnxferry.run(model, tmp_path / "cut.jpg")
    proto = onnx.load(tmp_path / "model.onnx")
    onnx.helper.set_model_props(proto, {"lbann.preprocessing.image_0": "[]"})
    with pytest.raises(onnxferry.InputError, match="preprocessing"):
        fed(proto, PHOTO, tmp_path / "a.png")
