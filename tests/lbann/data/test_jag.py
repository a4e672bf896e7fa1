import numpy as np
import pytest

from onnxferry.errors import OnnxferryError
from onnxferry.lbann.data import JagSizes, UnknownShapeError
from tests.lbann.data.sources import run_folded, source, source_of, transforms

SIZE = "image_height: 2 image_width: 3 image_num_channels: 4"
OLD_SIZE = "image_preprocessor { raw_height: 2 raw_width: 3 raw_num_channels: 4 normalizer { disable: true } }"
SCALARS = 'jag_scalar_keys: ["a", "b", "c"] jag_scalar_filters: ["a"]'
MAPS = """
    jag_image_normalization_params: [{scale: 2 bias: 1}, {scale: 3}, {scale: 4 bias: -1}, {scale: 5 bias: 7}]
    jag_scalar_normalization_params: [{scale: 1e-3 bias: 1}, {scale: -1 bias: 2}, {bias: 3}]
"""


def metadata(size=SIZE, scalars=SCALARS, maps=""):
    return f"""data_set_metadata {{
        schema {{
            split_jag_image_channels: true {size} {scalars}
            independent: [{{ pieces: [JAG_Image, JAG_Scalar] }}, {{ pieces: [3] }}]
            dependent: [{{ pieces: [JAG_Input] }}]
            jag_image_keys: ["front", "side"]
            jag_input_keys: ["u", "v"]
        }}
        normalization {{ {maps} }}
    }}"""


def test_the_metadata_alone_suffices():
    data = source_of(metadata())
    assert data.slice_points("independent") == (0, 51, 53)
    assert data.slice_points("dependent") == (0, 2)
    assert data.jag_sizes() == JagSizes(images=48, scalars=3, inputs=2)


def test_dims():
    data = source("jag_conduit", "gan_labelling: true", metadata=metadata())
    assert (data.dims("samples"), data.dims("labels")) == ((53,), (2,))


def test_a_transform_overrides_the_image_size():
    data = source("jag_conduit", transforms("resize { height: 5 width: 5 }"), metadata=metadata())
    assert data.jag_sizes().images == 200


def test_before_0_100_the_reader_has_the_size_and_dependent_means_independent():
    data = source("jag_conduit", OLD_SIZE, metadata=metadata(size=""))
    assert data.slice_points("independent") == data.slice_points("dependent") == (0, 51, 53)


def test_dependent_points_are_not_guessed_when_the_release_is_open():
    text = 'data_set_metadata { schema { jag_scalar_keys: "a" jag_input_keys: ["u", "v"] %s } }'
    text %= "independent { pieces: JAG_Scalar } dependent { pieces: JAG_Input }"
    with pytest.raises(UnknownShapeError, match="--lbann-version"):
        source_of(text).slice_points("dependent")
    assert source_of(text, before_0_100=True).slice_points("dependent") == (0, 1)
    assert source_of(text, before_0_100=False).slice_points("dependent") == (0, 2)


def test_the_hdf5_reader_of_0_98():
    keys = 'image_views: "(0.0, 0.0) (90.0, 78.0)" image_channels: "0 1 2" scalar_keys: "a b" input_keys: "u"'
    data = source("jag_conduit_hdf5", metadata=f"data_set_metadata {{ schema {{ {keys} }} }}")
    assert data.jag_sizes() == JagSizes(images=24576, scalars=2, inputs=1)
    assert data.dims("samples") == (24579,)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "--metadata FILE"),
        (metadata(size=""), "--reader FILE"),
        (metadata(scalars=""), "no jag_scalar_keys"),
        (metadata().replace("[3]", "[Undefined]"), "unknown piece Undefined"),
    ],
)
def test_what_is_missing_is_named(text, reason):
    with pytest.raises(UnknownShapeError, match=reason):
        source_of(text).slice_points("independent")


@pytest.mark.parametrize(("body", "size"), [("", SIZE), (OLD_SIZE, "")])
def test_folded_normalization(body, size):
    raw = np.random.default_rng(0).normal(size=(2, 53)).astype(np.float32)
    expected = raw.copy()
    for view in range(2):
        for channel, (scale, bias) in enumerate([(2, 1), (3, 0), (4, -1), (5, 7)]):
            for pixel in range(6):
                expected[:, view * 24 + channel * 6 + pixel] = raw[:, view * 24 + pixel * 4 + channel] * scale + bias
    for index, (scale, bias) in enumerate([(1e-3, 1), (-1, 2), (0, 3)], start=48):
        expected[:, index] = raw[:, index] * scale + bias
    preprocessing = source("jag_conduit", body, metadata=metadata(size, maps=MAPS)).preprocessing((53,))
    np.testing.assert_allclose(run_folded(preprocessing, raw), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "maps", "reason"),
    [
        ("", "jag_input_normalization_params { scale: 1 }", "is not 2 pairs"),
        (OLD_SIZE.replace("disable", "z_score"), "", "normalizer also works on the JAG images"),
    ],
)
def test_folding_is_refused(body, maps, reason):
    preprocessing = source("jag_conduit", body, metadata=metadata(maps=maps)).preprocessing((53,))
    with pytest.raises(OnnxferryError, match=reason):
        run_folded(preprocessing, np.zeros((1, 53), np.float32))
