import io
import sys

import numpy as np
import pytest

from onnxferry.errors import OnnxferryError
from onnxferry.lbann.weights import text
from tests.lbann.weights import writers
from tests.lbann.weights.writers import EPOCH_END, latest, put, sample


@pytest.fixture(params=[3, 64, 1 << 17, "without simdjson"])
def read(request, tmp_path, monkeypatch):
    if isinstance(request.param, int):
        monkeypatch.setattr(text, "BLOCK_BYTES", request.param)
    else:
        monkeypatch.setitem(sys.modules, "simdjson", None)

    def read(data, height, width):
        put(tmp_path / EPOCH_END / "w.txt", data)
        return latest(tmp_path).matrix("w", height, width).read("f8")

    return read


@pytest.mark.parametrize("digits", [8, 17])
@pytest.mark.parametrize("shape", [(9, 11), (70, 1)])
def test_values_equal_numpys_bit_for_bit(read, shape, digits):
    values = sample(*shape, "f8") * 10.0 ** np.random.default_rng(1).integers(-45, 38, shape)
    values.flat[:8] = [-0.0, 0.0, 1, -3, 1e8, 5e-324, -0.0, 2**63]
    data = writers.text(values, digits)
    assert read(data, *shape).tobytes() == np.loadtxt(io.BytesIO(data)).tobytes()


def test_spellings_that_json_lacks(read):
    values = read(b"nan -nan inf -inf \n.5 5. +1 007 \n-nan(ind) INF 1E2 0e-0 \n\n", 3, 4)
    nan, inf = np.nan, np.inf
    np.testing.assert_array_equal(values, [[nan, nan, inf, -inf], [0.5, 5, 1, 7], [nan, inf, 100, 0]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "layout", ["1 2.5 \r\n-3 4 \r\n\r\n", "1 2.5\n-3 4\n", "1 2.5\r-3 4", "\n  1\t 2.5\n\n-3   4 "]
)
def test_resaved_files_read_like_clean_ones(read, encoding, layout):
    assert read(layout.encode(encoding), 2, 2).tolist() == [[1, 2.5], [-3, 4]]


def test_a_file_that_ends_in_a_number_is_read_with_a_warning(read, caplog):
    assert read(b"1 2 \n3 4 ", 2, 2).tolist() == [[1, 2], [3, 4]]
    assert not caplog.text
    assert read(b"1 2 \n3 4", 2, 2).tolist() == [[1, 2], [3, 4]]
    assert "Check that its last number is whole" in caplog.text


def test_utf_16_without_its_mark_is_refused_with_the_remedy(read):
    with pytest.raises(OnnxferryError, match="save it as UTF-8"):
        read("1 2 \n".encode("utf-16-le"), 1, 2)


def test_every_cut_before_the_last_number_is_refused(read):
    data = b"1.25 2.5 \n-3.75 4.125 \n\n"
    for length in range(data.index(b"4.125") + 1):
        with pytest.raises(OnnxferryError, match=r"w\.txt"):
            read(data[:length], 2, 2)


@pytest.mark.parametrize(
    ("data", "shape", "message"),
    [
        (b"1 2 3 \n4 5 6 \n\n", (3, 2), "3 values on line 1"),
        (b"1 2 \n3 \n4 5 6 \n\n", (3, 2), "1 values on line 2"),
        (b"1 \n2 3 \n\n", (3, 1), "2 values on line 2"),
        (b"1 \n2 \n3 \n\n", (2, 1), "more than 2 values"),
        (b"1.5 \n2.5 \n\n", (3, 1), "ends after 2 values"),
        (b"1 \n" * 200, (10**9, 1), "ends after 200 values|only 600 bytes"),
    ],
)
def test_other_shapes_are_refused(read, data, shape, message):
    with pytest.raises(OnnxferryError, match=rf"w\.txt: .*({message})"):
        read(data, *shape)


@pytest.mark.parametrize("word", ["x", "1,5", "1,", "[4]", "true", "null", '"4"', "1_0", "0x1", "4\0", "1e", "-", "é"])
def test_a_word_that_is_no_number_is_refused_with_its_line(read, word):
    with pytest.raises(OnnxferryError, match=r"w\.txt:2: .* is not a number"):
        read(f"1 2 \n3 {word} \n\n".encode(), 2, 2)


@pytest.mark.parametrize("width", [1, 200])
@pytest.mark.parametrize("block_bytes", [97, 700, 1 << 17])
def test_an_edited_file_is_read_line_by_line_or_refused_with_its_line(tmp_path, monkeypatch, width, block_bytes):
    monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
    draw, path, height = np.random.default_rng(0), tmp_path / "w.txt", 4 if width > 1 else 100
    outcomes = set()
    for _ in range(60):
        words = draw.choice(["-0", "0", "1.5", "-2e-3", "7"], height * width)
        gaps = ([" "] * (width - 1) + [" \n"]) * height
        for place in width * draw.integers(1, height, 2) + draw.integers(-2, 1, 2):
            gaps[place] = draw.choice([" ", "\n", "\n ", " \n", " \n\n", "\t", " \t\n", "  "])
        path.write_text("".join(word + gap for word, gap in zip(words, gaps, strict=True)))
        lengths = [len(line.split()) for line in path.read_text().split("\n")]
        wrong = [f"{n} values on line {line}," for line, n in enumerate(lengths, 1) if n not in (0, width)]
        outcomes.add(bool(wrong))
        if wrong:
            with pytest.raises(OnnxferryError, match=wrong[0]):
                text.TextMatrix(path, height, width).read("f8")
        else:
            assert text.TextMatrix(path, height, width).read("f8").tobytes() == words.astype("f8").tobytes()
    assert outcomes == {False, True}
