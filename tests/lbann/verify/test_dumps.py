import io
import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from onnxferry.errors import OnnxferryError
from onnxferry.lbann.verify.dumps import find_dumps

RECORDED = Path(__file__).parents[2] / "data/lbann"
VALUES = np.arange(12, dtype=np.float32).reshape(2, 2, 3)


def new_name(mode="testing", epoch=0, step=0, layer="x", index=0, owner="trainer0/model0", suffix="csv"):
    return f"{owner}/sgd.{mode}.epoch.{epoch}.step.{step}_{layer}_output{index}.{suffix}"


def old_name(mode="testing", epoch=0, step=0, layer="x", index=0, owner="model0", suffix="csv"):
    return f"{owner}-{mode}-epoch{epoch}-step{step}-{layer}-output{index}.{suffix}"


def write(folder, *names, content=b"1\n"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def saved(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


def read(folder, suffix, content):
    write(folder, new_name(suffix=suffix), content=content)
    return find_dumps(folder).batches[0].read("x", 0)


def claiming(shape):
    return saved(np.lib.format.write_array_header_1_0, {"descr": "<f4", "fortran_order": False, "shape": shape})


@pytest.mark.parametrize("case", ["v098-verify-npy", "v098-verify-tsv", "verify-csv", "verify-npy", "verify-npz"])
def test_recorded_dumps_hold_the_recorded_inputs(case):
    batches = find_dumps(RECORDED / case).batches
    (layer,) = json.loads((RECORDED / case / "case.json").read_text())["input_shapes"]
    with np.load(RECORDED / case / "inputs.npz") as inputs:
        expected = inputs[f"{layer}_0"]
    exact = "np" in case
    assert batches[0].digits(layer, 0) == (None if exact else 6)
    assert [batch.step for batch in batches] == [0, 1]
    dumped = batches[0].read(layer, 0)
    np.testing.assert_allclose(dumped, expected.reshape(len(expected), -1), rtol=0 if exact else 5e-6)


@pytest.mark.parametrize("name", [new_name, old_name])
@pytest.mark.parametrize("layer", ["a-b_c.d", "x_output1", "x-output1", "7", "g-testing-epoch1-step2-h"])
def test_awkward_layer_names(tmp_path, name, layer):
    write(tmp_path, name(layer=layer, index=12), "notes.csv")
    assert list(find_dumps(tmp_path).batches[0].files) == [(layer, 12)]


@pytest.mark.parametrize("name", [new_name, old_name])
def test_the_last_testing_pass_in_step_order(tmp_path, name):
    write(tmp_path, name("training", 9), name("validation", 10), name("testing", 9, 1))
    write(tmp_path, *(name("testing", 10, step) for step in (10, 9, 100)))
    dumps = find_dumps(tmp_path)
    assert [batch.step for batch in dumps.batches] == [9, 10, 100]
    assert dumps.label.endswith("model0, testing epoch 10")


@pytest.mark.parametrize("name", [new_name, old_name])
def test_validation_stands_in_with_a_warning(tmp_path, caplog, name):
    write(tmp_path, name("training", 1), name("validation", 1, 3), name("validation", 2, 4))
    assert [batch.step for batch in find_dumps(tmp_path).batches] == [4]
    assert "last validation pass" in caplog.text


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["weights.csv"], "no files of LBANN's dump_outputs"),
        (
            [new_name("training"), new_name("tournament")],
            'only dumps from tournament, training.*execution_modes: "test"',
        ),
        ([old_name("testing", 2), old_name("training", 2)], "training went on"),
        ([new_name(), new_name(owner="trainer1/model0")], "trainer0, trainer1.*as in: --trainer trainer0$"),
        ([old_name(owner="gan-d"), old_name(owner="gan-g")], "gan-d, gan-g.*as in: --model-name gan-d"),
        ([new_name(owner="a/t/m"), new_name(owner="b/t/m")], "several runs"),
    ],
)
def test_refusals(tmp_path, names, reason):
    write(tmp_path, *names)
    with pytest.raises(OnnxferryError, match=reason):
        find_dumps(tmp_path)


def test_a_missing_folder(tmp_path):
    with pytest.raises(OnnxferryError, match="absent: cannot look for dumps"):
        find_dumps(tmp_path / "absent")


def test_picking_a_trainer_and_a_model(tmp_path):
    write(tmp_path, *(new_name(owner=owner, step=n) for n, owner in enumerate(["t0/g", "t0/d", "t1/g", "t1/d"])))
    assert find_dumps(tmp_path, trainer="t1", model="g").batches[0].step == 2
    assert find_dumps(tmp_path / "t0/d", trainer="t0", model="d").batches[0].step == 1
    with pytest.raises(OnnxferryError, match="no dumps of a trainer named 't2', only of t0, t1"):
        find_dumps(tmp_path, trainer="t2")


def test_a_trainer_goes_by_its_number_as_for_weights(tmp_path):
    write(tmp_path, *(new_name(owner=f"trainer{n}/model0", step=n) for n in range(2)))
    assert find_dumps(tmp_path, trainer="1").batches[0].step == 1


def test_old_dumps_belong_to_any_trainer_and_macos_twins_to_none(tmp_path):
    write(tmp_path, old_name(), "._" + old_name())
    assert find_dumps(tmp_path, trainer="trainer0").label == "model0, testing epoch 0"


def test_an_exact_format_is_preferred(tmp_path):
    write(tmp_path, new_name())
    np.testing.assert_array_equal(read(tmp_path, "npy", saved(np.save, VALUES)), VALUES.reshape(2, 6))


def test_a_layer_that_was_not_dumped(tmp_path):
    write(tmp_path, new_name())
    with pytest.raises(OnnxferryError, match="no dump of output 1 of layer 'x'"):
        find_dumps(tmp_path).batches[0].read("x", 1)


@pytest.mark.parametrize(
    ("suffix", "content", "expected"),
    [
        ("csv", b"\xef\xbb\xbf1,-2.5e-07\r\n-nan,inf\r\n", [[1, -2.5e-7], [np.nan, np.inf]]),
        ("tsv", b"1\t-inf\n", [[1, -np.inf]]),
        ("csv", b"1\n2\n\n", [[1], [2]]),
        ("csv", "1,2\n".encode("utf-16"), [[1, 2]]),
        ("npy", saved(np.save, np.asfortranarray(VALUES)), [range(6), range(6, 12)]),
        ("npy", saved(np.save, VALUES.astype(">f8")), [range(6), range(6, 12)]),
        ("npz", saved(np.savez_compressed, x_output0=VALUES), [range(6), range(6, 12)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formats(tmp_path, suffix, content, expected):
    np.testing.assert_array_equal(read(tmp_path, suffix, content), np.array(expected), strict=False)


@pytest.mark.parametrize(
    ("suffix", "content", "reason"),
    [
        ("csv", b"", "is empty"),
        ("csv", b"1,2\n3\n", "csv:2: the dump has 1 values on this line and 2 on the first"),
        ("csv", b"1\n\n2\n", "csv:2: the dump has an empty line"),
        ("tsv", b"1\t2\n3\t#4\n", "tsv:2: the dump has something other than a number"),
        ("npy", b"1,2\n", "NumPy header"),
        ("npy", saved(np.save, VALUES)[:-1], "cut short"),
        ("npy", saved(np.save, VALUES) + b"1234", "more bytes"),
        ("npy", saved(np.save, np.array([{}])), "pickled"),
        ("npy", saved(np.save, np.array(["1"])), "not real numbers"),
        ("npy", saved(np.save, np.zeros((0, 3))), "no samples"),
        ("npy", b"\x93NUMPY\x01\x00\x29\x23" + b"-" * 9000 + b"1", "NumPy header"),
        ("npy", claiming((-1, -4)), "impossible shape"),
        ("npz", saved(np.savez, x_output0=VALUES)[:-9], "damaged"),
        ("npz", saved(np.savez, x_output0=VALUES).replace(VALUES.tobytes(), (-VALUES).tobytes()), "damaged"),
        ("npz", saved(np.savez, y_output0=VALUES), "no array named 'x_output0'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files(tmp_path, suffix, content, reason):
    with pytest.raises(OnnxferryError, match=reason):
        read(tmp_path, suffix, content)


def test_a_boastful_header_allocates_nothing(tmp_path):
    tracemalloc.start()
    try:
        with pytest.raises(OnnxferryError, match="needs 4,000,000,000 bytes"):
            read(tmp_path, "npy", claiming((1000, 1_000_000)))
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("csv", b"1.5,-2e-07,nan\n4,5,6\n"),
        ("npy", saved(np.save, VALUES)),
        ("npz", saved(np.savez, x_output0=VALUES)),
        ("npz", saved(np.savez_compressed, x_output0=VALUES)),
    ],
    ids=["csv", "npy", "npz", "compressed"],
)
def test_fuzzed_files_are_read_or_refused(tmp_path, suffix, content):
    rng, refused = random.Random(0), 0
    for _ in range(200):
        data = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            position = rng.randrange(len(data))
            data[position : position + rng.choice([1, 1, 1, 0, 4])] = [rng.choice([rng.randrange(256), *b"(,'9\n\r"])]
        try:
            assert read(tmp_path, suffix, bytes(data)).ndim == 2
        except OnnxferryError:
            refused += 1
    assert refused > 50
