import contextlib
import json
import random
import re

import numpy as np
import pytest

from onnxferry.errors import OnnxferryError
from onnxferry.io.lbann_metadata import preprocessing_in_words
from tests.lbann.data.sources import reader, source_of, transforms
from tests.lbann.data.test_jag import MAPS, metadata

BODIES = [
    transforms(
        "pad { pad: 1 }",
        "resized_center_crop { height: 4 width: 4 crop_height: 2 crop_width: 2 }",
        "vertical_flip { p: 1 }",
        "adjust_contrast { factor: 2 }",
        'normalize_to_lbann_layout { means: "1 2 3" stddevs: "1 2 3" }',
        "scale { scale: 2 }",
    ),
    """num_image_srcs: 2 image_preprocessor { raw_height: 2 raw_width: 2 raw_num_channels: 3
       resizer { resized_height: 2 resized_width: 2 } noiser { factor: 1 } augmenter { rotation: 1 }
       subtractor { image_to_sub: "m-2x2x3-0.bin" channel_stddev: [1, 2, 3] } normalizer { unit_variance: 1 } }""",
    'synth_dimensions: "2 3" num_labels: 2 node2vec { walk_length: 2 } scaling_factor_int16: 2 skip_rows: 1',
]
NAMES = ["mnist", "cifar10", "imagenet", "multi_images", "multihead_siamese", "synthetic", "node2vec", "jag_conduit"]
NAMES += ["jag_conduit_hdf5", "csv", "nci", "numpy", "numpy_npz", "numpy_npz_conduit_reader", "merge_features"]
FILES = ["a.npy", "a.npz", "a.csv", "", ".", "*", "[", r"\000", r"\377", "x" * 5000]
NUMBERS = ["0", "-1", "1", "3", "99999999999", "1e99", "nan", "-inf", ""]


def mutated(rng, text):
    return re.sub(r"\b\d+\b", lambda match: rng.choice(NUMBERS) if rng.random() < 0.04 else match[0], text)


@pytest.mark.filterwarnings("error")
def test_odd_readers_and_data_files_are_only_ever_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((2, 3)))
    np.savez_compressed(tmp_path / "a.npz", data=np.zeros((2, 3), np.int16))
    (tmp_path / "a.csv").write_text("a.npz\n1,2,3\n")
    (tmp_path / "m-2x2x3-0.bin").write_bytes(bytes(12))
    originals = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    rng, described = random.Random(0), 0
    for _ in range(500):
        path, data = rng.choice(list(originals.items()))
        position = rng.randrange(len(data))
        path.write_bytes(data[:position] + rng.randbytes(rng.randrange(2)) + data[position + 1 :])
        file = rng.choice(FILES)
        body = (
            f'data_filename: "{file}" data_file_pattern: "{file}" data_filedir: "." format: "numpy" disable_labels: 1 '
        )
        body += mutated(rng, rng.choice(BODIES))
        try:
            text = f"data_reader {{ {reader(rng.choice(NAMES), body)} }} {mutated(rng, metadata(maps=MAPS))}"
            source = source_of(text, [tmp_path])
        except OnnxferryError:
            continue
        dims = (3,)
        for field in ("responses", "labels", "samples"):
            with contextlib.suppress(OnnxferryError):
                dims = source.dims(field)
        with contextlib.suppress(OnnxferryError):
            source.slice_points("dependent")
        if preprocessing := source.preprocessing(dims):
            json.loads(preprocessing.to_json(folded=False), parse_constant=pytest.fail)
            described += len(preprocessing_in_words(preprocessing.to_json(folded=True))) > 2
            with contextlib.suppress(OnnxferryError):
                preprocessing.fold(lambda *_, **__: None, None)
    assert described > 50
