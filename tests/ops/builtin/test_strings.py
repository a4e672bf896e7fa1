"""The string ops against the kernels of onnxruntime-extensions."""

import itertools

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from onnxferry.ops.builtin import strings
from onnxferry.ops.builtin.strings import buckets, elementwise, regex, split_join
from onnxferry.ops.builtin.strings.common import texts
from onnxferry.ops.definition import FormError
from onnxferry.ops.discovery import modules_below, ops_in
from tests.ops.builtin.quantized_support import pick, seeded
from tests.ops.support import OPSETS, check, check_example, lowered, one_node, run_numpy

OPS = [op for module in modules_below(strings) for op in ops_in(module)]
# By the length of the text, from FarmHash's own library, modulo 2**63 - 1.
FINGERPRINTS = {
    0: 1936946117179621456,
    1: 7764064956193920179,
    3: 543496924792152808,
    4: 6049637024751273265,
    7: 8991184909409368968,
    8: 217320530212772337,
    16: 5951904772576725965,
    17: 6914026231443701030,
    32: 3851909179591203131,
    33: 2947373428796991707,
    64: 4906525479544920850,
    65: 5532566459982522149,
    128: 6313772808737322533,
    129: 834795025685075198,
    300: 9141871212363794004,
}


def on_extensions(op, inputs, attributes=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(pytest.importorskip("onnxruntime_extensions").get_library_path())
    model, feeds = one_node(op, inputs, attributes)
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options).run(None, feeds)


def compare(rng, op, inputs, attributes=None, constants=()):
    form = {"opset": pick(rng, *OPSETS), "shapes": pick(rng, "static", "symbolic"), "constants": constants}
    check(op, inputs, attributes, native=False, expected=on_extensions(op, inputs, attributes), **form)


def random_texts(rng, *shape, letters="aabB  ,.\n1éЖ", longest=8):
    items = ["".join(rng.choice(list(letters), rng.integers(longest))) for _ in range(int(np.prod(shape)))]
    return texts(*items).reshape(shape)


@pytest.mark.parametrize("op", OPS, ids=str)
def test_examples(op):
    for example in op.examples:
        check_example(op, example, native=False)


@pytest.mark.parametrize("op", [elementwise.UPPER, elementwise.LOWER, elementwise.STRIP, elementwise.LENGTH], ids=str)
def test_ops_of_one_string(op):
    rng = np.random.default_rng(0)
    for x in (texts(*(f"{chr(code)}x" for code in range(1, 0x2100))), random_texts(rng, 20, 30, longest=4)):
        compare(rng, op, [x])


def test_equal_and_concat():
    for rng in seeded(10):
        x = random_texts(rng, 3, 4, letters="aé", longest=3)
        other = random_texts(rng, *pick(rng, (3, 4), (1, 4), (3, 1), (1,)), letters="aé", longest=3)
        compare(rng, elementwise.EQUAL, [x, other])
        compare(rng, elementwise.CONCAT, [x, random_texts(rng, 3, 4)])


def test_split():
    for rng in seeded(30):
        x = random_texts(rng, pick(rng, 0, 1, 6, 6), longest=pick(rng, 1, 3, 9, 9))
        inputs = [x, texts(pick(rng, " ", ",", ".")), np.array([pick(rng, True, False)])]
        compare(rng, split_join.SPLIT, inputs, constants=pick(rng, ["separator"], ["separator", "skip_empty"]))


@pytest.mark.parametrize("separator", ["", ", ", "^]-\\a"])
def test_other_separators_have_a_kernel_but_no_body(separator):
    for rng in seeded(4):
        inputs = [random_texts(rng, 9, letters="ab ,^]-\\"), texts(separator), np.array([pick(rng, True, False)])]
        for got, wanted in zip(
            run_numpy(split_join.SPLIT, inputs), on_extensions(split_join.SPLIT, inputs), strict=True
        ):
            np.testing.assert_array_equal(got, wanted, strict=True)
    with pytest.raises(FormError, match="separator: standard ops cover only"):
        lowered(split_join.SPLIT, inputs, constants=["separator"])


def test_join():
    for rng in seeded(30):
        shape = pick(rng, (), (0,), (1,), (5,), (40, 2), (2, 3, 4), (2, 3, 4))
        inputs = [random_texts(rng, *shape), texts(pick(rng, "", "é ")), np.array([rng.integers(len(shape) or 1)])]
        compare(rng, split_join.JOIN, inputs, constants=pick(rng, ["axis"], ["axis", "separator"]))


def test_regex_replace():
    patterns = ["(a*)", r"(\w)(b)?", "(^.)", "(.$)", r"(\b)", r"(\pL+)", "([[:punct:]])", r"(?i)(b|\s+)", "(|a)"]
    rng = np.random.default_rng(0)
    for pattern, rewrite, everywhere in itertools.product(patterns, ["", r"<\1\\\0é>"], [None, 0]):
        inputs = [random_texts(rng, 5, 6), texts(pattern), texts(rewrite)]
        compare(rng, regex.REPLACE, inputs, {"global_replace": everywhere})


def test_regex_split():
    rng = np.random.default_rng(0)
    for pattern, keep in itertools.product([r"(\s+)", "([,.é])", "a(b)a?", "(^a)"], [[], [""], ["[,b]"]]):
        compare(rng, regex.SPLIT, [random_texts(rng, 20), texts(pattern), texts(*keep)])


def test_hash_buckets():
    rng = np.random.default_rng(0)
    # At the other lengths, onnxruntime-extensions departs from TensorFlow.
    x = texts(*(text for text in random_texts(rng, 200, longest=40) if len(text.encode()) % 8))
    inputs = [x, np.array([2**63 - 1])]
    assert run_numpy(buckets.BUCKET, inputs)[0].tolist() == on_extensions(buckets.BUCKET, inputs)[0].tolist()


def test_hash_buckets_of_whole_words_are_tensorflows():
    (got,) = run_numpy(buckets.BUCKET, [texts("", "a" * 8, "a" * 16), np.array([2**63 - 1])])
    assert got.tolist() == [105434511174508092, 7776159882707364014, 7747249515439502270]


def test_fast_hash_buckets_are_farmhash():
    x = texts(*("".join(chr(33 + place**2 % 90) for place in range(size)) for size in FINGERPRINTS))
    assert run_numpy(buckets.BUCKET_FAST, [x, np.array([2**63 - 1])])[0].tolist() == [*FINGERPRINTS.values()]


@pytest.mark.parametrize(
    ("op", "others", "message"),
    [
        (regex.REPLACE, [texts("(?=a)"), texts("")], "pattern: RE2 cannot read"),
        (regex.REPLACE, [texts("a"), texts(r"\1")], "rewrite: a backslash"),
        (regex.SPLIT, [texts("(a*)"), texts("")], "pattern: its first group matched no text"),
        (split_join.SPLIT, [texts(""), np.array([True])], "separator: it cuts a character apart"),
        (split_join.JOIN, [texts(""), np.array([1])], "axis: it is 1"),
        (buckets.BUCKET, [np.array([0])], "num_buckets: it must be positive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(op, others, message):
    with pytest.raises(FormError, match=message):
        run_numpy(op, [texts("é"), *others])


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"),
    [
        (elementwise.EQUAL, [texts("a", ""), texts("")], {"incompatible_shape_error": 1}, np.array([False, True])),
        (split_join.JOIN, [texts(["a"], ["b"]), texts("-"), np.array([0])], {"N": 2, "separator": "-"}, texts("a-b")),
        (split_join.JOIN, [texts(["a", "b"]), texts("-"), np.array([-1])], {"keep_dims": 1}, texts("a-b")),
    ],
)
def test_nodes_as_tf2onnx_writes_them(op, inputs, attributes, expected):
    check(op, inputs, attributes, native=False, expected=[expected], constants=["axis"])
